//! The steps that callers take on subagents that exist.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{State, active::Shown, handle::Reply};
use crate::{
    actors::{Delta, Feed, Subscription},
    protocol::{
        Access, Caller, History, Inspection, Notice, Record, Result, RunId, SubagentId, Transcript,
        text,
    },
};

/// A subagent at one instant.
#[derive(Clone)]
pub struct Seen {
    pub record: Arc<Record>,
    pub depth: usize,
    /// The whole output, where that is in memory.
    pub output: Option<Arc<str>>,
}

/// The call that shows a caller an end, and on which it depends whether that counts.
#[derive(Clone, Copy)]
pub enum Viewer {
    /// A tool call. It counts with the call's result.
    Call(u32),
    /// A call from outside, by its ticket. It counts unless the call is abandoned.
    Outside(u64),
}

impl State {
    pub fn seen(&self, record: &Arc<Record>) -> Seen {
        let output = match self.active.get(&record.id) {
            Some(active) => active.output.clone(),
            None => self
                .inline
                .get(&record.latest.run.run)
                .and_then(|run| run.output.clone()),
        };
        Seen {
            record: record.clone(),
            depth: self.tree.lineage(record.id).count(),
            output,
        }
    }

    pub fn look(&self, caller: Caller, id: SubagentId) -> Result<Seen> {
        Ok(self.seen(self.tree.find(caller, id, Access::Look)?))
    }

    pub fn subtree(&self, id: SubagentId) -> Vec<Seen> {
        self.tree
            .descendants(id)
            .map(|record| self.seen(record))
            .collect()
    }

    pub fn deltas_of(&self, caller: Caller, id: SubagentId) -> Result<Subscription<Delta>> {
        self.tree.find(caller, id, Access::Look)?;
        Ok(match self.active.get(&id) {
            Some(active) => active.job.deltas.subscribe(0),
            None => Feed::default().subscribe(0),
        })
    }

    /// The checkpoint of `history`, if that is in memory.
    pub fn inline_checkpoint(&self, history: &History) -> Option<Transcript> {
        self.inline
            .get(&history.checkpoint.as_ref()?.run)?
            .checkpoint
            .clone()
    }

    pub fn steer(&mut self, caller: Caller, id: SubagentId, message: &str) -> Result<Seen> {
        self.mode.accepts(caller, &self.me)?;
        self.rules().steer(caller, id, message)?;
        self.look(caller, id)
    }

    pub fn remove(&mut self, caller: Caller, id: SubagentId) -> Result<(Seen, Vec<SubagentId>)> {
        let seen = self.look(caller, id)?;
        let removed = self.rules().remove(caller, id)?;
        self.forget(&removed);
        Ok((seen, removed.iter().map(|record| record.id).collect()))
    }

    /// Frees what memory holds for records that have been removed, except for keys' reports.
    pub(super) fn forget(&mut self, removed: &[Arc<Record>]) {
        removed.iter().for_each(|record| self.keep_report(record));
        for run in removed.iter().flat_map(|record| record.runs()) {
            self.inline.remove(&run.run);
        }
    }

    /// Sets the caller's receipts on `ended`, and replies whether the journal holds them.
    pub fn collect(
        &mut self,
        caller: Caller,
        viewer: Viewer,
        ended: Vec<RunId>,
        reply: Reply<bool>,
    ) {
        for run in ended {
            self.show(caller, viewer, Shown::Result(run));
        }
        self.after_write(move |state, written| {
            let is_written = written.is_ok();
            reply.send(state.outbox.may_show(written).map(|()| is_written));
        });
    }

    pub fn take_notices(&mut self, caller: Caller, ticket: u64) -> Vec<Notice> {
        let notices = self.rules().take_notices(caller, true);
        for notice in &notices {
            let subject = (notice.subagent_id, notice.generation, caller.party);
            self.unconfirmed.hold(ticket, subject, false, [notice.kind]);
        }
        notices
    }

    fn show(&mut self, caller: Caller, viewer: Viewer, shown: Shown) {
        let call = match viewer {
            Viewer::Call(call) => call,
            Viewer::Outside(ticket) => {
                let (Shown::Result(run) | Shown::End(run)) = &shown;
                let record = self
                    .tree
                    .get(run.subagent)
                    .filter(|it| it.latest.run == *run);
                let collects = matches!(shown, Shown::Result(_));
                if let Some(record) = record.filter(|it| collects || it.parent == caller.id) {
                    self.unconfirmed
                        .hold_end(ticket, record, caller.party, collects);
                }
                return self.note_shown(caller, shown);
            }
        };
        if let Some(own) = self
            .active
            .get_mut(&caller.id)
            .filter(|own| own.job.caller() == caller)
        {
            own.shown.push((call, shown));
        }
    }

    pub fn inspect(
        &mut self,
        caller: Caller,
        viewer: Viewer,
        id: SubagentId,
    ) -> Result<Inspection> {
        let Seen { record, depth, .. } = self.look(caller, id)?;
        let env = &self.me.env;
        let info = record.info(depth, caller, self.now, env.storage());
        let mut inspection = self
            .tree
            .inspection(&record, info, &self.limits, &env.site.cwd);
        match self.active.get(&id) {
            Some(active) => {
                let (progress, draft) = (&active.job.progress, active.job.progress.draft.lock());
                let activity = &mut inspection.info.activity;
                activity.last_activity_at = activity
                    .last_activity_at
                    .max(progress.heard_at.load(Relaxed));
                inspection.last_tools = active.last_tools.iter().cloned().collect();
                if !draft.text.is_empty() {
                    inspection.latest_text = Some(text::tail(&draft.text, 2048).into());
                }
                if let Some(site) = active.job.site.get() {
                    inspection.cwd.clone_from(&site.cwd);
                }
            }
            None => self.show(caller, viewer, Shown::End(record.latest.run.clone())),
        }
        Ok(inspection)
    }

    /// The runs that cleanup must leave.
    pub fn needed_runs(&self) -> Vec<RunId> {
        self.tree
            .records()
            .flat_map(|record| record.runs())
            .cloned()
            .collect()
    }
}
