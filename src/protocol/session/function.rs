//! The steps that a function takes.

use super::{
    command::CallId,
    lifecycle::{Stage, closed},
    machine::Machine,
    phase::{RunningFunction, WorkPhase},
    progress::{Directive, FunctionProgress, Progress},
};
use crate::protocol::{Caller, Entry, EventKind, Result, StepState, SubagentId, text};

/// The tool that a step shows as.
const STEP: &str = "step";

impl Machine {
    pub(super) fn function_progress(
        &mut self,
        id: SubagentId,
        call: Option<CallId>,
        progress: FunctionProgress,
    ) {
        if self.active(id).phase.is_given_up() {
            return;
        }
        match progress {
            FunctionProgress::Enter => {
                let latest = self.latest(id);
                let next_steer = latest.live.steers_accepted - latest.steers.len() as u32;
                self.active(id).phase = WorkPhase::InFunction(RunningFunction::default().into());
                self.direct(call, Directive::Enter { next_steer });
            }
            FunctionProgress::BeginStep {
                number,
                key,
                is_repeatable,
            } => {
                let Some(function) = self.active(id).phase.function() else {
                    return self.refuse(call);
                };
                function.steps.insert(number, is_repeatable);
                self.begin_call(id, number, STEP.into(), step_name(&key).into());
                if !is_repeatable {
                    self.append(
                        id,
                        Entry::Step {
                            key,
                            state: Some(StepState::Started),
                        },
                    );
                }
                self.direct_after_commit(call, Directive::Go);
            }
            FunctionProgress::EndStep {
                number,
                is_error,
                entry,
            } => {
                entry.into_iter().for_each(|it| self.append(id, it));
                self.end_step(id, number, is_error);
            }
            FunctionProgress::TookSteer => {
                if let Some(steer) = self.latest(id).steers.first().cloned() {
                    self.append(id, Entry::user(steer));
                    self.rules().deliver(id, 1);
                }
            }
            FunctionProgress::Detach(is_detached) => {
                if let Some(function) = self.active(id).phase.function() {
                    function.is_detached = is_detached;
                }
            }
        }
    }

    fn end_step(&mut self, id: SubagentId, number: u32, is_error: bool) {
        let active = self.active(id);
        let is_this = |it: &Progress| matches!(it, Progress::Function(FunctionProgress::BeginStep { number: n, .. }) if *n == number);
        let unstarted = active.parked.extract_if(.., |(_, it)| is_this(it)).next();
        if let Some((call, _)) = unstarted {
            return self.refuse(call);
        }
        if active
            .phase
            .function()
            .is_some_and(|it| it.steps.remove(&number).is_some())
        {
            self.rules().emit(
                id,
                EventKind::ToolFinished {
                    call: number,
                    tool: STEP.into(),
                    is_error,
                },
            );
            self.reschedule(id);
        }
    }

    /// Whether `id` is a function whose choices no longer count. A drain holds up its children and steps, so its
    /// own timers would have it give them up, or return a fallback that stands. The next process calls it again.
    pub(super) fn is_suspended(&self, id: SubagentId) -> bool {
        matches!(self.lifecycle.stage, Stage::Draining(_))
            && self.tree.get(id).is_some_and(|it| it.setup.is_function())
    }

    /// Refuses new work while the session closes or restores.
    pub(super) fn accepts(&self, caller: Caller) -> Result<()> {
        match self.is_suspended(caller.id) {
            true => Err(closed(&self.settings.session)),
            false => self.lifecycle.accepts(caller, &self.settings.session),
        }
    }

    /// Whether a wait that `caller` drops now means that it wants that no more, rather than that it is going down.
    pub(super) fn gives_up_what_it_drops(&mut self, caller: Caller) -> bool {
        if caller.generation.is_none() || self.is_suspended(caller.id) {
            return caller.generation.is_none();
        }
        let is_function = self.goes_on(caller) && self.record(caller.id).setup.is_function();
        match is_function {
            true => self
                .active(caller.id)
                .phase
                .function()
                .is_some_and(|it| !it.is_detached),
            false => self.goes_on(caller),
        }
    }

    /// The function of `id` has returned, so nobody can read the results of the children that it was waiting for.
    pub(super) fn discard_awaited_children(&mut self, id: SubagentId) {
        let caller = self.caller(id);
        for child in Vec::from_iter(self.tree.awaited_children(id).map(|it| it.id)) {
            self.rules().discard(caller, child);
        }
    }
}

/// The start of a step's key, without the prefix that tells it from a child's.
fn step_name(key: &str) -> &str {
    text::head(key.split_once(':').map_or(key, |(_, name)| name), 200)
}
