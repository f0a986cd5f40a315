//! When a generation holds a slot, and what becomes of a step that needs one.

use tokio::sync::oneshot;

use super::{State, active::Wait};
use crate::{
    actors::{
        job::Job,
        semaphore::{Granted, Priority},
    },
    protocol::{AtAnswer, SubagentId},
};

/// The reply to a step that starts work.
pub enum Gate<T> {
    Go(T),
    /// Go, once what this step recorded is in the archive.
    GoWhenWritten(T),
    /// Ask again when the slot is granted.
    NoSlot(Granted),
    Stop,
}

impl Gate<()> {
    /// The same answer, with a value if it is to go.
    pub(super) fn then<T>(self, value: impl FnOnce() -> T) -> Gate<T> {
        match self {
            Self::Go(()) => Gate::Go(value()),
            Self::GoWhenWritten(()) => Gate::GoWhenWritten(value()),
            Self::NoSlot(granted) => Gate::NoSlot(granted),
            Self::Stop => Gate::Stop,
        }
    }
}

impl<T: Send + 'static> Gate<T> {
    pub(super) fn send(
        self,
        state: &mut State,
        job: &Job,
        reply: oneshot::Sender<Result<T, Granted>>,
    ) {
        match self {
            Self::Go(value) => drop(reply.send(Ok(value))),
            Self::NoSlot(granted) => drop(reply.send(Err(granted))),
            Self::GoWhenWritten(value) => {
                let cancel = job.cancel.clone();
                state.after_write(move |_, written| {
                    // A failed write has ended the generation.
                    if written.is_ok() && !cancel.is_cancelled() {
                        drop(reply.send(Ok(value)));
                    }
                });
            }
            Self::Stop => {}
        }
    }
}

impl State {
    /// Lets a generation start up or begin a turn, once it has a slot and unless the session drains.
    pub fn admit(&mut self, job: &Job) -> Gate<()> {
        let id = job.id();
        self.in_turn.remove(&id);
        if self.mode.is_draining() {
            self.rebalance(id);
            return Gate::Stop;
        }
        self.work(id).map_or(Gate::Go(()), Gate::NoSlot)
    }

    /// Starts the clock of one that has its slot, or gives what it has to wait for.
    pub(super) fn work(&mut self, id: SubagentId) -> Option<Granted> {
        let pending = self.claim(id);
        if pending.is_none() {
            self.rules().set_working(id, true);
        }
        pending
    }

    fn claim(&mut self, id: SubagentId) -> Option<Granted> {
        let slot = &mut self
            .active
            .get_mut(&id)
            .filter(|_| id != SubagentId::MAIN)?
            .slot;
        slot.get_or_insert_with(|| self.lane.claim(Priority::Returning))
            .pending()
    }

    /// The one rule for slots: a generation claims one unless all that it does is wait.
    pub(super) fn rebalance(&mut self, id: SubagentId) {
        let goes_on = self
            .tree
            .get(id)
            .is_some_and(|record| record.latest.goes_on());
        let Some(active) = self.active.get_mut(&id).filter(|_| goes_on) else {
            return;
        };
        let waits = match active
            .course
            .answered
            .then(|| self.tree.at_answer(id, &self.limits, self.now))
        {
            Some(AtAnswer::Finish) => return,
            Some(next) => next != AtAnswer::AnotherTurn,
            None => active.only_waits(),
        };
        // A wait for children outlives the process, so a drain need not see its end.
        if waits
            && self.mode.is_draining()
            && !active.waits.values().any(|it| *it == Wait::Approval)
        {
            self.in_turn.remove(&id);
        }
        let is_drained = self.mode.is_draining() && !self.in_turn.contains(&id);
        if waits || is_drained {
            active.slot = None;
            self.rules().set_working(id, false);
        } else {
            self.claim(id);
        }
    }
}
