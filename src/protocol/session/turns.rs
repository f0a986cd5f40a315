//! The steps that a generation's worker takes: turns, requests and tool calls.

use std::{mem::take, sync::Arc};

use super::{
    command::CallId,
    machine::{Machine, Shown},
    phase::{OpenCalls, WorkPhase},
    progress::{
        CallEnd, CallStart, Clearance, Directive, FUNCTION_CALL, FunctionProgress, Progress,
        RunKey, Standing, TurnStart,
    },
    slots::Claim,
};
use crate::protocol::{Caller, Entry, Estimate, EventKind, SubagentId, notes};

/// How many of the latest calls `inspect` shows.
const LAST_TOOLS: usize = 5;

impl Machine {
    pub(super) fn is_active(&self, run: RunKey) -> bool {
        self.active.contains_key(&run.subagent) && self.latest(run.subagent).run.run == run.run
    }

    /// A step of an active generation. With a `call`, its worker waits for a directive.
    pub(super) fn progress(&mut self, id: SubagentId, call: Option<CallId>, progress: Progress) {
        // A step can come after the deadline, and yet before the tick that is on its way.
        if self.latest(id).due_at.is_some_and(|due| due <= self.now) {
            self.watch_deadline(id);
        }
        // A worker waits only before it starts something, which it may not once its end is decided.
        if call.is_some() && !self.latest(id).goes_on() {
            return self.refuse(call);
        } else if !self.may_proceed(id, &progress) {
            return self.active(id).parked.push((call, progress));
        }
        match progress {
            Progress::Restart => self.restart_worker(id, call),
            Progress::Start { open_calls } => {
                if open_calls > 0 {
                    self.active(id).phase = self.running_calls(id, open_calls);
                }
                self.direct(call, Directive::Go);
            }
            Progress::PlanWorktree(worktree) => {
                self.active(id).has_worktree = true;
                let worktree = Some(worktree.into());
                self.rules().emit(id, EventKind::Worktree { worktree });
                self.direct_after_commit(call, Directive::Go);
            }
            Progress::BeginTurn(start) => self.begin_turn(id, call, start),
            Progress::Request(estimate) => self.clear_request(id, call, estimate),
            Progress::Pause(until) => self.enter(id, WorkPhase::Paused { until }),
            Progress::Used(model, usage) => self.rules().bill(id, model, usage),
            Progress::Append(entries) => entries.into_iter().for_each(|it| self.append(id, it)),
            Progress::Compacted(entries) => {
                entries.into_iter().for_each(|it| self.append(id, it));
                self.rules().emit(id, EventKind::Compacted);
            }
            Progress::Replied {
                entries,
                output,
                calls,
            } => self.replied(id, entries, output, calls),
            Progress::HoldBack(count) => {
                if let Some(calls) = self.active(id).phase.calls() {
                    calls.held_back = count;
                }
                self.reschedule(id);
            }
            Progress::Proceed(_) => self.direct(call, Directive::Go),
            Progress::StartCall(start) => self.start_call(id, call, start),
            Progress::FinishCall(end) => self.finish_call(id, end),
            Progress::Function(progress) => self.function_progress(id, call, progress),
            Progress::Conclude { is_valid } => {
                if self.record(id).setup.is_function() {
                    self.discard_awaited_children(id);
                }
                self.active(id).phase = WorkPhase::Answered { call, is_valid };
                self.reconsider_answer(id);
            }
            Progress::Fail(outcome) => self.rules().end(id, outcome),
            Progress::Crashed(cause) => {
                let policy = self
                    .record(id)
                    .setup
                    .strategy
                    .restart
                    .unwrap_or(self.settings.restart);
                let backoff = self.rules().crashed(id, &cause, &policy);
                self.active(id).backoff_ms = backoff.as_millis().try_into().unwrap_or(u64::MAX);
            }
            Progress::Hibernated => self.hibernated(id),
            Progress::Woke(task) => _ = self.active(id).task.get_or_insert(task),
            Progress::Stopped(report) => self.stopped(id, report),
            Progress::WorktreeClosed(kept) => self.worktree_closed(id, kept),
        }
    }

    /// A step that starts work needs a slot (S4), and then starts the clock. Any other may always be taken.
    fn may_proceed(&mut self, id: SubagentId, progress: &Progress) -> bool {
        use FunctionProgress::{BeginStep, Enter};
        let is_suspended = self.is_suspended(id);
        let phase = &mut self.active(id).phase;
        let is_at_work =
            |phase: &mut WorkPhase, number| phase.calls().is_some_and(|it| it.is_at_work(number));
        match progress {
            Progress::Start { .. } | Progress::BeginTurn(_) | Progress::Function(Enter) => {
                *phase = WorkPhase::Ready
            }
            Progress::Request(_) if matches!(phase, WorkPhase::Paused { .. }) => {
                *phase = WorkPhase::asking()
            }
            Progress::Request(_) | Progress::StartCall(_) => {}
            Progress::Function(BeginStep { .. })
            | Progress::Replied { .. }
            | Progress::Conclude { .. }
            | Progress::Fail(_)
                if is_suspended =>
            {
                return false;
            }
            Progress::Function(BeginStep { .. }) if is_at_work(phase, FUNCTION_CALL) => {}
            Progress::Proceed(number) if is_at_work(phase, *number) => {}
            _ => return true,
        }
        self.reschedule(id);
        let may_work = self.slots.holds(id) && !matches!(self.active(id).phase, WorkPhase::Drained);
        if may_work {
            self.rules().work(id);
        }
        may_work
    }

    pub(super) fn granted(&mut self, claim: Claim) {
        if self.slots.grant(claim) {
            self.unpark(claim.subagent);
        }
    }

    /// Tries the steps of `id` again that were waiting for a slot.
    pub(super) fn unpark(&mut self, id: SubagentId) {
        for (call, progress) in take(&mut self.active(id).parked) {
            self.progress(id, call, progress);
        }
    }

    fn running_calls(&self, id: SubagentId, count: usize) -> WorkPhase {
        WorkPhase::InTurn(OpenCalls::new(self.active[&id].next_call, count))
    }

    /// Refuses every step that the worker of `id` waits on, and puts it in `phase`.
    pub(super) fn interrupt_worker(&mut self, id: SubagentId, phase: WorkPhase) {
        let active = self.active(id);
        let (parked, left) = (
            take(&mut active.parked),
            std::mem::replace(&mut active.phase, phase),
        );
        if let WorkPhase::Answered { call, .. } = left {
            self.refuse(call);
        }
        parked.into_iter().for_each(|(call, _)| self.refuse(call));
    }

    /// Moves a generation on within its turn, unless it is draining or stopping.
    fn enter(&mut self, id: SubagentId, next: WorkPhase) {
        let phase = &mut self.active(id).phase;
        if matches!(phase, WorkPhase::InTurn(_) | WorkPhase::Paused { .. }) {
            *phase = next;
            self.reschedule(id);
        }
    }

    pub(super) fn caller(&self, id: SubagentId) -> Caller {
        Caller::inside(id, self.latest(id).number)
    }

    fn restart_worker(&mut self, id: SubagentId, call: Option<CallId>) {
        self.interrupt_worker(id, WorkPhase::Ready);
        self.reschedule(id);
        let record = self.record(id).clone();
        let mut history = record.history.clone();
        history.push_log(&record.latest.run);
        let active = self.active(id);
        // The turn that was cut off begins again.
        active.turns_begun = active.turns_begun.saturating_sub(1);
        active.shown.clear();
        let standing = Standing {
            history,
            turns: record.latest.turns,
            next_call: active.next_call,
            backoff_ms: take(&mut active.backoff_ms),
            has_hibernated: take(&mut active.has_hibernated),
        };
        self.direct_after_commit(call, Directive::Recover(standing));
    }

    /// Puts the waiting steering messages and notices into the history, along with the facts that
    /// say so (S5).
    fn begin_turn(&mut self, id: SubagentId, call: Option<CallId>, start: TurnStart) {
        let latest = self.latest(id);
        let (waiting, accepted) = (latest.steers.len(), latest.live.steers_accepted);
        if start.steers.len() != waiting {
            return self.direct(
                call,
                Directive::FetchSteers(accepted - waiting as u32..accepted),
            );
        }
        let is_idle = start.after_answer || start.recap || latest.turns == 0;
        let active = self.active(id);
        active.turns_begun += 1;
        let (is_new, begun) = (!active.is_asking, active.turns_begun);
        let Some(delivery) = self.rules().begin_turn(id, is_idle, is_new, begun) else {
            return self.refuse(call);
        };
        self.rules().close_questions(id);
        let lists_children = start.recap && self.record(id).setup.manages_children();
        let own_notes = [
            lists_children
                .then(|| notes::roster(self.tree.children(id)))
                .flatten(),
            (!delivery.notices.is_empty()).then(|| notes::notices(&delivery.notices)),
            self.note_of_questions(id, start.after_answer),
            delivery.wrap_up.then(|| notes::WRAP_UP.into()),
            start.after_answer.then(|| notes::REPLACES_ANSWER.into()),
        ];
        let notes = notes::marked(
            start
                .notes
                .into_iter()
                .chain(own_notes.into_iter().flatten()),
        );
        let mut entries = Vec::from_iter(notes.map(Entry::user));
        entries.iter().for_each(|it| self.append(id, it.clone()));
        // The log has these already. The worker's copy may have some of them, if it has read that.
        if let attached @ [_, ..] = &take(&mut self.active(id).attached)[..] {
            self.append(id, Entry::Delivered {});
            entries.push(Entry::Detached {});
            entries.extend(attached.iter().cloned().map(Entry::user));
        }
        for steer in start
            .steers
            .into_iter()
            .map(notes::unmarked)
            .map(Entry::user)
        {
            self.append(id, steer.clone());
            entries.push(steer);
        }
        self.active(id).phase = WorkPhase::asking();
        self.direct(call, Directive::Turn(entries));
    }

    /// The request is counted in the store before it is sent, so that no crash can lose it (S2).
    fn clear_request(&mut self, id: SubagentId, call: Option<CallId>, estimate: Estimate) {
        let begins_turn = !std::mem::replace(&mut self.active(id).is_asking, true);
        if self.rules().request(id, begins_turn, estimate).is_none() {
            return self.refuse(call);
        }
        let (record, limits) = (self.record(id), &self.settings.bounds.limits);
        let clearance = Clearance {
            turn: record.latest.turns,
            stall_ms: limits.stall_timeout_ms,
            limit_ms: record.step_timeout_ms(limits),
        };
        self.direct_after_commit(call, Directive::Send(clearance));
    }

    fn replied(&mut self, id: SubagentId, entries: Vec<Entry>, output: Arc<str>, calls: usize) {
        if !self.active(id).phase.is_given_up() {
            self.say(id, output, entries.is_empty());
            entries.into_iter().for_each(|entry| self.append(id, entry));
            self.active(id).is_asking = false;
            self.enter(id, self.running_calls(id, calls));
        }
    }

    /// The tool runs only once its start is in the store, so that a recovery knows of it (S2).
    fn start_call(&mut self, id: SubagentId, call: Option<CallId>, start: CallStart) {
        let CallStart {
            number,
            call_id,
            tool,
            arguments,
            wait,
        } = start;
        self.append(
            id,
            Entry::ToolStart {
                call_id,
                tool: tool.clone(),
                wait,
            },
        );
        self.begin_call(id, number, tool, arguments);
        let limit_ms = self
            .record(id)
            .step_timeout_ms(&self.settings.bounds.limits);
        self.direct_after_commit(call, Directive::Call { limit_ms });
    }

    /// Shows the start of a tool call or a step.
    pub(super) fn begin_call(
        &mut self,
        id: SubagentId,
        call: u32,
        tool: Arc<str>,
        arguments: Arc<str>,
    ) {
        let active = self.active(id);
        active.next_call = active.next_call.max(call + 1);
        if active.last_tools.len() == LAST_TOOLS {
            active.last_tools.pop_front();
        }
        active.last_tools.push_back(format!("{tool} {arguments}"));
        self.rules().emit(
            id,
            EventKind::ToolStarted {
                call,
                tool,
                arguments,
            },
        );
    }

    fn finish_call(&mut self, id: SubagentId, end: CallEnd) {
        let CallEnd {
            number, was_wait, ..
        } = end;
        let (caller, is_ending) = (self.caller(id), !self.latest(id).goes_on());
        let active = self.active(id);
        // A wait that ends because its own generation is stopping has not had its answer.
        if active.phase.is_given_up() || is_ending && was_wait {
            return;
        }
        active.next_call = active.next_call.max(number + 1);
        if let Some(calls) = active.phase.calls() {
            calls.finish(number);
        }
        let shown = Vec::from_iter(active.shown.extract_if(.., |(by, _)| *by == number));
        let (tool, is_error) = (end.tool.clone(), end.result.is_error);
        self.rules().emit(
            id,
            EventKind::ToolFinished {
                call: number,
                tool,
                is_error,
            },
        );
        end.into_entries().for_each(|entry| self.append(id, entry));
        shown
            .into_iter()
            .for_each(|(_, shown)| self.note_shown(caller, shown));
        self.reschedule(id);
    }

    pub(super) fn note_shown(&mut self, caller: Caller, shown: Shown) {
        match shown {
            Shown::Result(run) => self.rules().collect(caller, &run),
            Shown::State(run) => self.rules().make_aware(caller, &run),
        }
    }
}
