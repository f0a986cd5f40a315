//! All that a session has to do at some time, so that its actor needs only one timer.

use std::collections::{BTreeMap, BTreeSet};

use super::command::CallId;
use crate::protocol::{SubagentId, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A generation's working time is up, or its deadline passes.
    Deadline(SubagentId),
    /// A parent that has answered has waited long enough for more notices.
    Notices(SubagentId),
    /// A generation has waited for an answer long enough to hibernate.
    Hibernate(SubagentId),
    /// A join has waited as long as it would.
    Join(CallId),
    /// The turns in progress have had their time to finish.
    Drain,
}

#[derive(Default)]
pub struct Timers {
    by_timer: BTreeMap<Timer, Timestamp>,
    by_time: BTreeSet<(Timestamp, Timer)>,
}

impl Timers {
    /// Sets or moves a timer, or with `None` stops it.
    pub fn set(&mut self, timer: Timer, due: Option<Timestamp>) {
        if let Some(old) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(old, timer));
        }
        if let Some(due) = due {
            self.by_timer.insert(timer, due);
            self.by_time.insert((due, timer));
        }
    }

    pub fn next(&self) -> Option<Timestamp> {
        Some(self.by_time.first()?.0)
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<Timer> {
        let &(_, timer) = self.by_time.first().filter(|(due, _)| *due <= now)?;
        self.set(timer, None);
        Some(timer)
    }
}
