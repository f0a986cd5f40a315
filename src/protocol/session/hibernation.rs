//! A model that only waits for a person may wait for days, so it gives up its actor and its copy of the
//! history. On waking it reads that from the store, as it would after a crash.

use super::{effect::Effect, machine::Machine, phase::WorkPhase, timers::Timer};
use crate::protocol::{PREVIEW_BYTES, SubagentId};

/// A program that answers by itself is quicker than this, and so costs nobody a reading of the history.
const IDLE_MS: u64 = 250;

impl Machine {
    /// Waking calls the worker anew, which only the model loop is sure not to notice. And a parent's actor has to
    /// stay, to supervise its children.
    fn may_hibernate(&self, id: SubagentId) -> bool {
        (self.active.get(&id)).is_some_and(|it| it.phase.waits_only_for_answers())
            && !self.record(id).setup.has_own_worker
            && !self.supervises(id)
    }

    fn supervises(&self, id: SubagentId) -> bool {
        id != SubagentId::MAIN && self.tree.active_children(id).next().is_some()
    }

    pub(super) fn watch_idleness(&mut self, id: SubagentId) {
        if self.may_hibernate(id) {
            self.timers
                .set(Timer::Hibernate(id), Some(self.now + IDLE_MS));
        }
    }

    pub(super) fn hibernate(&mut self, id: SubagentId) {
        let Some(wait) = self.may_hibernate(id).then(|| self.latest(id).wait) else {
            return;
        };
        // Its calls are about to be dropped, and must not go on in the meantime.
        for question in self.tree.questions.asked_by(id) {
            self.askers.unlink(question);
        }
        let active = self.active(id);
        (active.phase, active.has_hibernated) = (WorkPhase::Hibernating(wait), true);
        active.task.take_if(|it| it.len() > PREVIEW_BYTES);
        active.output.take_if(|it| it.len() > PREVIEW_BYTES);
        active._inherited = None;
        self.effects.push_back(Effect::Hibernate(id));
    }

    pub(super) fn hibernated(&mut self, id: SubagentId) {
        self.active(id).has_actor = false;
        self.provide_actor(id);
    }

    /// One of the questions of `id` has its answer.
    pub(super) fn wake(&mut self, id: SubagentId) {
        if let Some(active) = self.active.get_mut(&id)
            && matches!(active.phase, WorkPhase::Hibernating(_))
        {
            active.phase = WorkPhase::Ready;
            self.reschedule(id);
            self.provide_actor(id);
        }
    }

    /// Starts an actor for a generation that has none, if it has work to do, to stop or to supervise.
    pub(super) fn provide_actor(&mut self, id: SubagentId) {
        if let Some(active) = self.active.get(&id).filter(|it| !it.has_actor)
            && (!matches!(active.phase, WorkPhase::Hibernating(_)) || self.supervises(id))
        {
            self.active(id).has_actor = true;
            self.effects.push_back(Effect::StartAgain(id));
        }
    }
}
