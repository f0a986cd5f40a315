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
                    WorkPhase::Answered { .. }
                        | WorkPhase::Hibernating(_)
                        | WorkPhase::Stopping { .. }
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
            self.watch_idleness(id);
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

    /// Ends a generation whose deadline has passed or whose working time is up, or notes when the first of those will be.
    pub(super) fn watch_deadline(&mut self, id: SubagentId) {
        let (record, now) = (self.record(id), self.now);
        let (latest, timeout_ms) = (
            &record.latest,
            record.timeout_ms(&self.settings.bounds.limits),
        );
        let worked_out = timeout_ms
            .filter(|_| latest.effort.working_since.is_some())
            .map(|it| now.saturating_add(it.saturating_sub(latest.worked_ms(now))));
        let due = worked_out
            .into_iter()
            .chain(latest.due_at)
            .min()
            .filter(|_| latest.goes_on());
        let failure = due.filter(|due| *due <= now).map(|_| {
            match (record.setup.strategy.deadline_ms, timeout_ms) {
                (Some(ms), _) if latest.due_at == due => {
                    format!("its deadline of {ms} ms has passed")
                }
                (_, ms) => format!(
                    "it used up its {} ms of working time",
                    ms.unwrap_or_default()
                ),
            }
        });
        self.timers
            .set(Timer::Deadline(id), due.filter(|due| *due > now));
        if let Some(failure) = failure {
            self.rules().end(id, Reason::Deadline.because(failure));
        }
    }
}
