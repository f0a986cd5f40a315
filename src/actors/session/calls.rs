//! The steps that callers take on subagents that exist.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{State, active::Shown, handle::Reply};
use crate::{
    actors::{Delta, Feed, Subscription},
    protocol::{
        Access, Caller, History, Inspection, Record, Result, RunId, SubagentId, Transcript, text,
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

    /// Frees what memory holds for records that have been removed.
    pub(super) fn forget(&mut self, removed: &[Arc<Record>]) {
        for run in removed.iter().flat_map(|record| record.runs()) {
            self.inline.remove(&run.run);
        }
    }

    /// Sets the caller's receipts on `ended`, and replies whether the journal holds them.
    pub fn collect(
        &mut self,
        caller: Caller,
        call: Option<u32>,
        ended: Vec<RunId>,
        reply: Reply<bool>,
    ) {
        for run in ended {
            self.show(caller, call, Shown::Result(run));
        }
        self.after_write(move |state, written| {
            let is_written = written.is_ok();
            reply.send(state.outbox.may_show(written).map(|()| is_written));
        });
    }

    /// What a tool call shows its model takes effect with that call's result, and not without it.
    fn show(&mut self, caller: Caller, call: Option<u32>, shown: Shown) {
        let Some(call) = call else {
            return self.note_shown(caller, shown);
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
        call: Option<u32>,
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
            None => self.show(caller, call, Shown::End(record.latest.run.clone())),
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
