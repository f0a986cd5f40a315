//! Limits on working time. One timer serves all of a session's generations.

use std::{collections::BTreeSet, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::State;
use crate::protocol::{Reason, SubagentId, Timestamp};

#[derive(Default)]
pub struct Deadlines {
    due: BTreeSet<(Timestamp, SubagentId)>,
    /// It fires at this time, which is no later than the first of `due`.
    timer: Option<(Timestamp, AbortOnDropHandle<()>)>,
}

impl State {
    /// Ends a generation whose working time is up, or notes when it will be if its clock runs.
    pub(super) fn watch_deadline(&mut self, id: SubagentId) {
        if let Some(due) = self.active(id).deadline.take() {
            self.deadlines.due.remove(&(due, id));
        }
        let record = self.record_of(id);
        let works = record.latest.goes_on() && record.latest.effort.working_since.is_some();
        let Some(timeout_ms) = record.timeout_ms(&self.limits).filter(|_| works) else {
            return;
        };
        match timeout_ms.saturating_sub(record.latest.worked_ms(self.now)) {
            0 => {
                let failure = format!("it used up its {timeout_ms} ms of working time");
                self.rules().end(id, Reason::Deadline.because(failure));
            }
            left => {
                let due = self.now.saturating_add(left);
                self.active(id).deadline = Some(due);
                self.deadlines.due.insert((due, id));
                self.wake_by(due);
            }
        }
    }

    fn wake_by(&mut self, due: Timestamp) {
        if self
            .deadlines
            .timer
            .as_ref()
            .is_none_or(|(at, _)| due < *at)
        {
            let timer = self.after(Duration::from_millis(due - self.now), Self::pass_deadlines);
            self.deadlines.timer = Some((due, timer));
        }
    }

    fn pass_deadlines(&mut self) {
        self.deadlines.timer = None;
        while let Some(&(due, id)) = self.deadlines.due.first() {
            if due > self.now {
                return self.wake_by(due);
            }
            self.watch_deadline(id);
        }
    }
}
