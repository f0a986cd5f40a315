//! The steps that a generation's tool calls take.

use std::{collections::BTreeSet, sync::Arc};

use super::{State, active::Shown, slots::Gate};
use crate::{
    actors::job::Job,
    protocol::{Caller, Entry, EventKind, SubagentId, ToolResult, text},
};

/// How many of the latest calls `inspect` shows.
const LAST_TOOLS: usize = 5;

impl State {
    /// From now on this call does nothing but wait, until it starts its tool or has its result.
    pub fn awaits(&mut self, job: &Job, call: u32) {
        self.active(job.id()).waits.insert(call);
        self.rebalance(job.id());
    }

    /// Each of these calls will wait until the one before it has its result.
    pub fn queue_calls(&mut self, job: &Job, calls: BTreeSet<u32>) {
        self.active(job.id()).queue = calls;
    }

    pub fn start_tool(
        &mut self,
        job: &Job,
        call: u32,
        call_id: String,
        tool: Arc<str>,
        arguments: Arc<str>,
    ) -> Gate<()> {
        let id = job.id();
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
        Gate::GoWhenWritten(())
    }

    pub fn tool_finished(&mut self, job: &Job, call: u32, tool: &str, result: ToolResult) {
        let id = job.id();
        let active = self.active(id);
        if active.is_given_up() {
            return;
        }
        active.waits.remove(&call);
        active.queue.remove(&call);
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
        for (_, shown) in shown {
            self.note_shown(job.caller(), shown);
        }
        self.rebalance(id);
    }

    pub(super) fn note_shown(&mut self, caller: Caller, shown: Shown) {
        match shown {
            Shown::Result(run) => self.rules().collect(caller.party, &run),
            Shown::End(run) => self.rules().make_aware(caller, &run),
        }
    }

    /// Answers each call that has no result with "outcome unknown".
    pub(super) fn close_calls(&mut self, id: SubagentId) {
        for entry in self.active(id).transcript.unknown_outcomes() {
            self.append(id, entry, false);
        }
    }
}
