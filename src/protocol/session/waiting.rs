//! Waiting for children: in a join, or after an answer.

use super::{
    command::{CallId, Patience, Reply, Waited},
    joins::{PendingJoin, Target},
    machine::Machine,
    phase::WorkPhase,
    progress::Directive,
    timers::Timer,
};
use crate::protocol::{Access, AtAnswer, Caller, Entry, SubagentId, Wait, WaitFor};

impl Machine {
    /// A join that is bound to the latest generations of `ids`.
    pub(super) fn bind_join(
        &self,
        caller: Caller,
        ids: &[SubagentId],
        access: Access,
        wait_for: WaitFor,
    ) -> PendingJoin {
        let targets = ids
            .iter()
            .map(|&id| match self.tree.find(caller, id, access) {
                Ok(record) if !record.latest.has_ended() => Target::Active(id),
                found => Target::Settled(found.map(|record| self.seen(record))),
            });
        PendingJoin::new(caller, targets.collect(), wait_for)
    }

    /// Answers `join` now, or has it wait. The caller's `tool_call` then needs no slot.
    pub(super) fn begin_join(
        &mut self,
        call: CallId,
        mut join: PendingJoin,
        tool_call: Option<u32>,
        patience: Patience,
    ) {
        let (caller, is_satisfied) = (join.caller, join.is_satisfied());
        // The question of work that is stopping stays open, and its join is to see the end.
        let is_asked = |id| {
            self.latest(id).goes_on()
                && self
                    .tree
                    .questions
                    .passing(id)
                    .any(|it| self.tree.is_for(it, caller))
        };
        let is_wanted = patience.ends_at_steer && self.is_steered(caller)
            || patience.ends_at_question && join.active().any(|(_, id)| is_asked(id));
        let wait = if join.targets.is_empty() {
            Wait::Steer
        } else {
            Wait::Children
        };
        (join.tool_call, join.patience) = (tool_call, patience);
        self.joins.insert(call, join);
        if is_satisfied || patience.limit_ms == Some(0) {
            self.answer_join(call, !is_satisfied);
        } else if is_wanted {
            self.answer_join(call, false);
        } else {
            self.limit_join(call, patience);
            self.set_wait(caller, tool_call, call, Some(wait));
        }
    }

    pub(super) fn limit_join(&mut self, call: CallId, patience: Patience) {
        if let Some(limit_ms) = patience.limit_ms {
            self.timers
                .set(Timer::Join(call), Some(self.now.saturating_add(limit_ms)));
        }
    }

    /// Whether a steering message waits for `caller`, which is never so for one outside the tree.
    pub(super) fn is_steered(&self, caller: Caller) -> bool {
        let record = caller.generation.and(self.tree.get(caller.id));
        record.is_some_and(|record| !record.latest.steers.is_empty())
    }

    /// Notes what a tool call of `caller` waits for in the command `call` from now on, if anything.
    pub(super) fn set_wait(
        &mut self,
        caller: Caller,
        tool_call: Option<u32>,
        call: CallId,
        wait: Option<Wait>,
    ) {
        let calls = self
            .active_caller(caller)
            .and_then(|active| active.phase.calls());
        if let Some((calls, number)) = calls.zip(tool_call) {
            calls.set_wait(number, call, wait);
            self.reschedule(caller.id);
            // Its claim is gone, and the other parts of the same code need none.
            wait.inspect(|_| self.unpark(caller.id));
        }
    }

    /// Ends the wait of a join, unless that is over already.
    pub(super) fn answer_join(&mut self, call: CallId, timed_out: bool) {
        let Some(join) = self.joins.remove(call) else {
            return;
        };
        self.timers.set(Timer::Join(call), None);
        let seen = join
            .targets
            .into_iter()
            .take(join.named)
            .map(|target| match target {
                Target::Settled(seen) => seen,
                Target::Active(id) => Ok(self.seen(self.record(id))),
            });
        let seen = Vec::from_iter(seen);
        if let Some(active) = self
            .active_caller(join.caller)
            .filter(|_| join.patience.ends_at_steer)
        {
            let shown = seen.iter().flatten().filter_map(|it| it.question.as_ref());
            active.questions_seen.extend(shown.map(|it| it.id));
        }
        self.reply(call, Ok(Reply::Joined(Waited { seen, timed_out })));
        self.set_wait(join.caller, join.tool_call, call, None);
    }

    /// Decides what follows the answer of `id`, if it has given one and that is not yet decided.
    pub(super) fn reconsider_answer(&mut self, id: SubagentId) {
        let Some(&WorkPhase::Answered { call, is_valid }) =
            self.active.get(&id).map(|it| &it.phase)
        else {
            return;
        };
        let next = self
            .tree
            .at_answer(id, &self.settings.bounds.limits, self.now);
        self.timers.set(Timer::Notices(id), None);
        match next {
            _ if !self.latest(id).goes_on() => {}
            AtAnswer::Finish if is_valid => {
                if self.record(id).setup.is_function() {
                    self.append(id, Entry::Completed {});
                }
                self.rules().complete(id);
            }
            AtAnswer::Wait(until) => {
                let is_attended = self.settings.is_attended;
                self.timers.set(Timer::Notices(id), until);
                self.rules().pass_questions_on(id, is_attended);
            }
            AtAnswer::Finish | AtAnswer::AnotherTurn => {
                self.active(id).phase = WorkPhase::Ready;
                let is_final = next == AtAnswer::Finish;
                self.direct(
                    call,
                    if is_final {
                        Directive::AnswerAgain
                    } else {
                        Directive::AnotherTurn
                    },
                );
            }
        }
        self.reschedule(id);
    }
}
