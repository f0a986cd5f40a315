//! From a decided end to a recorded one: ask, wait, confirm, record, tell (S6).

use std::time::Duration;

use super::{
    command::Seen,
    effect::Effect,
    machine::Machine,
    phase::{StopStep, Stopped, WorkPhase},
    progress::StopReport,
    timers::Timer,
};
use crate::protocol::{
    EventKind, History, PREVIEW_BYTES, Reason, RunEnd, Saved, SubagentId, Timestamp, Worktree,
    millis,
};

/// How long a stop waits for a tool or model that blocks. A subtree's members wait side by side.
pub const GRACE: Duration = Duration::from_secs(5);

impl Machine {
    /// When a grace period that begins now is over.
    pub(super) fn end_of_grace(&self) -> Timestamp {
        self.now + millis::of(GRACE)
    }

    pub(super) fn begin_stop(&mut self, id: SubagentId) {
        let (deadline, step) = (self.end_of_grace(), StopStep::Asked);
        self.effects.push_back(Effect::Stop(id, deadline));
        self.refuse_queued_siblings(id);
        self.interrupt_worker(id, WorkPhase::Stopping { deadline, step });
        self.timers.set(Timer::Deadline(id), None);
        self.timers.set(Timer::Notices(id), None);
        self.provide_actor(id);
        self.reschedule(id);
    }

    pub(super) fn stopped(
        &mut self,
        id: SubagentId,
        StopReport {
            is_late,
            draft,
            cwd,
        }: StopReport,
    ) {
        if let WorkPhase::Stopping {
            step: step @ StopStep::Asked,
            ..
        } = &mut self.active(id).phase
        {
            *step = StopStep::Stopped(Stopped { is_late, cwd });
            self.say(id, draft.into(), false);
            self.finish_upward(id);
        }
    }

    pub(super) fn worktree_closed(&mut self, id: SubagentId, kept: Option<Worktree>) {
        let active = self.active(id);
        if let WorkPhase::Stopping { step, .. } = &mut active.phase
            && let StopStep::ClosingWorktree(stopped) = step
        {
            (*step, active.has_worktree) = (StopStep::Stopped(stopped.clone()), false);
            let worktree = kept.map(Box::new);
            self.rules().emit(id, EventKind::Worktree { worktree });
            self.finish_upward(id);
        }
    }

    /// Ends a generation that has stopped, if its dependents have ended, and then each ancestor that
    /// was waiting only for that.
    fn finish_upward(&mut self, mut id: SubagentId) {
        while self.tree.can_finish(id)
            && let Some(active) = self.active.get_mut(&id)
            && let WorkPhase::Stopping { deadline, step } = &mut active.phase
            && let StopStep::Stopped(stopped) = step
        {
            let stopped = stopped.clone();
            if active.has_worktree {
                *step = StopStep::ClosingWorktree(stopped);
                return self.effects.push_back(Effect::CloseWorktree(id, *deadline));
            }
            let end = self.record_end(id, stopped);
            id = end.record.parent;
            self.tell_of_end(&end);
        }
    }

    fn record_end(&mut self, id: SubagentId, stopped: Stopped) -> Seen {
        let active = self
            .active
            .remove(&id)
            .expect("only this ends a generation");
        let latest = self.latest(id);
        let mut outcome = latest.outcome.clone().expect("its end is decided");
        if stopped.is_late {
            let note =
                format!("; a tool or model was still blocked after {GRACE:?}, and was abandoned");
            outcome.failure = outcome.failure.map(|failure| failure + &note);
        }
        let saved =
            if outcome.reason == Some(Reason::Startup) && latest.turns + latest.tool_calls == 0 {
                Saved::Unchanged
            } else if self
                .settings
                .max_history_bytes
                .is_some_and(|most| active.history_bytes > most)
            {
                Saved::Lost
            } else {
                Saved::Checkpoint
            };
        self.rules().finish(id, outcome.clone(), saved);
        self.effects.push_back(Effect::Retire(id, outcome));

        let record = self.record(id).clone();
        let change = self.commits.next.run(&record.latest.run);
        // A long output went to the store when it was said.
        if let Some(short) = active
            .output
            .as_ref()
            .filter(|it| it.len() <= PREVIEW_BYTES)
        {
            change.output = Some(short.clone());
        }
        change.end = Some(Box::new(RunEnd {
            saved,
            after: if saved == Saved::Checkpoint {
                active.after
            } else {
                History::default()
            },
            record: record.clone(),
            task: active.task.unwrap_or_else(|| record.latest.prompt.clone()),
            cwd: stopped.cwd.unwrap_or_else(|| self.settings.cwd.clone()),
        }));
        let is_superseded = |run: &_| record.runs().all(|needed| needed != run);
        self.release(active.earlier_runs.into_iter().filter(is_superseded));
        let seen = self.seen(&record);
        Seen {
            output: active.output.or(seen.output),
            ..seen
        }
    }

    fn tell_of_end(&mut self, end: &Seen) {
        let (id, parent) = (end.record.id, end.record.parent);
        // The parent claims its slot before this one is free, and so goes ahead of new work.
        for call in self.joins.settle(end) {
            self.answer_join(call, false);
        }
        self.reconsider_answer(parent);
        self.release_slot(id);
        self.admit_queued(parent);
        self.watch_idleness(parent);
    }
}
