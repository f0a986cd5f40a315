//! Decisions about how generations end.

use std::{sync::Arc, time::Duration};

use super::{Record, Tree, record::interrupted};
use crate::protocol::{
    Event, EventKind, Limits, Outcome, Reason, RestartPolicy, RunId, Saved, SubagentId, Timestamp,
};

/// One step of a session: decisions about `tree` at the instant `now`.
///
/// A decision that is refused emits nothing. The others apply each event as they emit it, so the
/// next decision already sees it.
pub struct Rules<'a> {
    pub tree: &'a mut Tree,
    pub limits: &'a Limits,
    pub now: Timestamp,
    pub events: &'a mut Vec<Event>,
}

impl Rules<'_> {
    /// Records a fact about the latest generation of `id`.
    pub fn emit(&mut self, id: SubagentId, kind: EventKind) {
        let generation = self.tree.get(id).map_or(0, |record| record.latest.number);
        self.emit_for(id, generation, kind);
    }

    pub(super) fn emit_for(&mut self, id: SubagentId, generation: u32, kind: EventKind) {
        let event = Event {
            seq: self.tree.seq + 1,
            at: self.now,
            subagent_id: id,
            generation,
            kind,
        };
        self.tree.apply(&event);
        self.events.push(event);
    }

    /// Decides how `id` ends and cancels everything that depends on it. The first cause wins.
    pub fn end(&mut self, id: SubagentId, outcome: Outcome) {
        let mut ending = vec![(id, outcome)];
        while let Some((next, outcome)) = ending.pop() {
            if !self.tree.get(next).is_some_and(|r| r.latest.goes_on()) {
                continue;
            }
            self.emit(next, EventKind::Ending { outcome });
            let orphaned = || Reason::ParentEnded.because(format!("{id} ended early"));
            ending.extend(self.tree.dependents(next).map(|r| (r.id, orphaned())));
        }
    }

    /// Ends everything that is active, each for the same reason.
    pub fn shut_down(&mut self, why: &str) {
        for id in self.ids_where(|record| record.latest.goes_on()) {
            let outcome = Reason::Shutdown.because(why);
            self.emit(id, EventKind::Ending { outcome });
        }
    }

    /// Counts a crash. Gives the pause before the restart, or fails the generation.
    pub fn crashed(&mut self, id: SubagentId, cause: &str, policy: &RestartPolicy) -> Duration {
        let Some(record) = self.tree.get(id).filter(|r| r.latest.goes_on()) else {
            return Duration::ZERO;
        };
        let age = |at: &&Timestamp| Duration::from_millis(self.now.saturating_sub(**at));
        let restarts = record.latest.live.restarted_at.iter().rev();
        let recent = restarts.take_while(|at| age(at) < policy.window).count();
        if recent >= policy.max_restarts {
            let failure = format!("crashed after {recent} restarts: {cause}");
            self.end(id, Reason::Crashed.because(failure));
            return Duration::ZERO;
        }
        let cause = crate::protocol::text::head(cause, 600).into();
        self.emit(id, EventKind::Restarted { cause });
        policy.backoff.saturating_mul(1 << recent.min(6))
    }

    /// Ends what was active in a tree that nobody runs any more, children first.
    ///
    /// `saved` is [`Saved::Log`] after a crash, and [`Saved::Unchanged`] in a snapshot, whose
    /// logs have grown since.
    pub fn interrupt(&mut self, saved: Saved) {
        for id in self.ids_where(|record| record.latest.reason() == Some(Reason::Archive)) {
            self.emit(id, EventKind::Reopened);
        }
        let active = self.ids_where(|record| !record.latest.has_ended());
        for id in active.into_iter().rev() {
            if self.tree.records[&id].latest.goes_on() {
                let outcome = interrupted();
                self.emit(id, EventKind::Ending { outcome });
            }
            self.finish(id, interrupted(), saved);
        }
    }

    /// Records the end of a generation that [`Tree::can_finish`].
    pub fn finish(&mut self, id: SubagentId, outcome: Outcome, history: Saved) {
        self.emit(id, EventKind::Ended { outcome, history });
    }

    /// Notes that the history which `id` had after `run` cannot be read.
    pub fn lose_history(&mut self, id: SubagentId, run: &RunId) {
        if self.tree.get(id).is_some_and(|r| r.latest.run == *run) {
            self.emit(id, EventKind::HistoryLost);
        }
    }

    fn ids_where(&self, wanted: impl Fn(&Record) -> bool) -> Vec<SubagentId> {
        let records = self.tree.records().filter(|record| wanted(record));
        records.map(|record| record.id).collect()
    }
}

impl Tree {
    /// Whether the end of `id` is decided and nothing that depends on it is active.
    pub fn can_finish(&self, id: SubagentId) -> bool {
        let ending = |r: &Arc<Record>| !r.latest.goes_on() && !r.latest.has_ended();
        self.get(id).is_some_and(ending) && self.dependents(id).next().is_none()
    }
}
