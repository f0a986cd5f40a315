//! The steps that a generation's tool calls take.

use std::{sync::Arc, time::Duration};

use super::{
    State,
    active::{Shown, Wait},
    slots::Gate,
};
use crate::{
    actors::job::Job,
    protocol::{CallState, Caller, Entry, EventKind, SubagentId, ToolCall, ToolResult, text},
};

/// How many of the latest calls `inspect` shows.
const LAST_TOOLS: usize = 5;

/// A tool call that is to run.
pub struct OpenCall {
    /// Counts the calls of the generation.
    pub number: u32,
    pub call: ToolCall,
    /// The id under which it began to wait, if a crash or a shutdown cut that off.
    pub resumed: Option<Arc<str>>,
}

impl State {
    /// The calls that an earlier task or generation left without a result.
    pub fn open_calls(&mut self, job: &Job) -> Gate<Vec<OpenCall>> {
        let id = job.id();
        self.admit(job).then(|| {
            let active = &self.active[&id];
            let first = active.course.calls - active.transcript.last_calls().count() as u32;
            let open = active.transcript.open_calls();
            let open = Vec::from_iter(open.map(|(index, call, state)| OpenCall {
                number: first + index as u32,
                call: call.clone(),
                resumed: match state {
                    CallState::Waiting(id) => Some(id.clone()),
                    _ => None,
                },
            }));
            if !open.is_empty() {
                self.in_turn.insert(id);
            }
            open
        })
    }

    /// From now on this call does nothing but wait, until it starts its tool or has its result.
    pub fn awaits(&mut self, job: &Job, call: u32, wait: Wait) {
        self.active(job.id()).waits.insert(call, wait);
        self.rebalance(job.id());
    }

    /// From now on, this many calls of the turn wait for others to be over.
    pub fn hold_back(&mut self, job: &Job, calls: usize) {
        self.active(job.id()).held_back = calls;
        self.rebalance(job.id());
    }

    /// Gives the limit on the call's time, if it has one.
    pub fn start_tool(
        &mut self,
        job: &Job,
        call: u32,
        call_id: String,
        tool: Arc<str>,
        arguments: Arc<str>,
        wait: Option<Arc<str>>,
    ) -> Gate<Option<Duration>> {
        let id = job.id();
        if self.mode.is_draining() && !self.in_turn.contains(&id) {
            return Gate::Stop;
        }
        self.active(id).waits.remove(&call);
        if let Some(granted) = self.work(id) {
            return Gate::NoSlot(granted);
        }
        let last_tools = &mut self.active(id).last_tools;
        if last_tools.len() == LAST_TOOLS {
            last_tools.pop_front();
        }
        last_tools.push_back(format!("{tool} {arguments}"));
        self.append(
            id,
            Entry::ToolStart {
                call_id,
                tool: tool.clone(),
                wait,
            },
            false,
        );
        self.rules().emit(
            id,
            EventKind::ToolStarted {
                call,
                tool,
                arguments,
            },
        );
        Gate::GoWhenWritten(self.record_of(id).step_timeout(&self.limits))
    }

    pub fn tool_finished(
        &mut self,
        job: &Job,
        call: u32,
        tool: &str,
        result: ToolResult,
        file: Option<(String, u64)>,
    ) {
        let id = job.id();
        let is_ending = !self.goes_on(job);
        let active = self.active(id);
        let is_wait = |(_, call, state): (_, &ToolCall, &CallState)| {
            call.id == result.call_id && matches!(state, CallState::Waiting(_))
        };
        // A wait that ends because its own generation is stopping has not had its answer.
        if active.is_given_up() || is_ending && active.transcript.open_calls().any(is_wait) {
            return;
        }
        active.waits.remove(&call);
        let shown: Vec<_> = active.shown.extract_if(.., |(by, _)| *by == call).collect();
        let (tool, is_error) = (text::head(tool, 64).into(), result.is_error);
        self.rules().emit(
            id,
            EventKind::ToolFinished {
                call,
                tool,
                is_error,
            },
        );
        self.append(id, Entry::ToolResult(result), !shown.is_empty());
        if let Some((path, stamp)) = file {
            self.append(id, Entry::File { path, stamp }, false);
        }
        for (_, shown) in shown {
            self.note_shown(job.caller(), shown);
        }
        self.rebalance(id);
    }

    pub(super) fn note_shown(&mut self, caller: Caller, shown: Shown) {
        match shown {
            Shown::Result(run) => self.rules().collect(caller, &run),
            Shown::End(run) => self.rules().make_aware(caller, &run),
        }
    }

    /// Answers "outcome unknown" for each call that has no result, except for those that can run
    /// or be taken up again if the work `may_go_on`. Says whether there were any.
    pub(super) fn close_calls(&mut self, id: SubagentId, may_go_on: bool) -> bool {
        let unknown = self.active(id).transcript.unknown_outcomes(may_go_on);
        let were_any = !unknown.is_empty();
        for entry in unknown {
            self.append(id, entry, false);
        }
        were_any
    }
}
