//! When a generation holds a slot (S4), and when its working time is up.

use super::{
    effect::Effect,
    lifecycle::Stage,
    machine::Machine,
    phase::{Demand, WorkPhase},
    slots::Priority,
    timers::Timer,
};
use crate::protocol::{Reason, SubagentId};

impl Machine {
    /// Claims or gives up the slot of `id`, as its phase now demands. Every change of phase ends here.
    pub(super) fn reschedule(&mut self, id: SubagentId) {
        let phase = &mut self
            .active
            .get_mut(&id)
            .expect("the generation is active")
            .phase;
        if let Stage::Draining(mid_turn) = &mut self.lifecycle.stage {
            // One that has answered may still complete, if its children end in time.
            if !phase.is_mid_turn() {
                mid_turn.remove(&id);
                if !matches!(
                    phase,
                    WorkPhase::Answered { .. } | WorkPhase::Stopping { .. }
                ) {
                    *phase = WorkPhase::Drained;
                }
            }
        }
        let demand = phase.demand();
        // The end may be decided a moment before the phase shows it.
        if demand == Demand::Keep || !self.latest(id).goes_on() {
            if !self.slots.holds(id) {
                self.release_slot(id);
            }
        } else if let Demand::None(wait) = demand {
            self.release_slot(id);
            self.rules().wait(id, wait);
        } else {
            self.claim_slot(id, Priority::Returning);
        }
    }

    pub(super) fn claim_slot(&mut self, id: SubagentId, priority: Priority) {
        let claim = self.slots.claim(id, priority);
        self.effects
            .extend(claim.map(|claim| Effect::Claim(claim, priority)));
    }

    pub(super) fn release_slot(&mut self, id: SubagentId) {
        self.effects
            .extend(self.slots.release(id).map(Effect::Release));
    }

    pub(super) fn announce_slots(&mut self) {
        let limit = self.settings.bounds.limits.max_concurrent_subagents;
        self.effects
            .push_back(Effect::Announce(limit, self.slots.all()));
    }

    /// Ends a generation whose working time is up, or notes when it will be if its clock runs.
    pub(super) fn watch_deadline(&mut self, id: SubagentId) {
        let record = self.record(id);
        let works = record.latest.goes_on() && record.latest.effort.working_since.is_some();
        let timeout_ms = record
            .timeout_ms(&self.settings.bounds.limits)
            .filter(|_| works);
        let left = timeout_ms.map(|it| it.saturating_sub(record.latest.worked_ms(self.now)));
        let due = left
            .filter(|left| *left > 0)
            .map(|left| self.now.saturating_add(left));
        self.timers.set(Timer::Deadline(id), due);
        if let (Some(timeout_ms), None) = (timeout_ms, due) {
            let failure = format!("it used up its {timeout_ms} ms of working time");
            self.rules().end(id, Reason::Deadline.because(failure));
        }
    }
}
