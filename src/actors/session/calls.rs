//! The steps that callers take on subagents that exist.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tokio::sync::oneshot;

use super::{
    State,
    active::{Shown, Wait},
    handle::Reply,
};
use crate::{
    actors::{Delta, Feed, Subscription, job::Job},
    protocol::{
        Access, Caller, History, Inspection, Record, Result, RunId, SubagentId, Transcript,
        WaitFor, text,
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

/// One generation, and the way to hear of its end if it is active.
pub struct Bound {
    pub seen: Seen,
    pub end: Option<oneshot::Receiver<Seen>>,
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
        for run in removed.iter().flat_map(|record| record.runs()) {
            self.inline.remove(&run.run);
        }
        Ok((seen, removed.iter().map(|record| record.id).collect()))
    }

    /// Binds to the latest generation of `id`.
    pub fn bind(&mut self, caller: Caller, id: SubagentId, access: Access) -> Result<Bound> {
        let seen = self.seen(self.tree.find(caller, id, access)?);
        let end = self.active.get_mut(&id).map(|active| {
            let (joiner, end) = oneshot::channel();
            active.joiners.retain(|joiner| !joiner.is_closed());
            active.joiners.push(joiner);
            end
        });
        Ok(Bound { seen, end })
    }

    /// A tool call of `job` is about to wait for `bound`, which may free its slot.
    pub fn awaits_children(
        &mut self,
        job: &Job,
        call: u32,
        bound: &[Result<Bound>],
        wait_for: WaitFor,
    ) {
        let (ended, open): (Vec<_>, Vec<_>) = bound
            .iter()
            .flatten()
            .partition(|bound| bound.end.is_none());
        let any = wait_for == WaitFor::Any;
        let steered = self
            .tree
            .get(job.id())
            .is_some_and(|own| !own.latest.steers.is_empty());
        if self.is_active(job) && !steered && !open.is_empty() && (ended.is_empty() || !any) {
            let open: BTreeSet<_> = open.iter().map(|bound| bound.seen.record.id).collect();
            self.active(job.id())
                .waits
                .insert(call, Wait::Children { open, any });
            self.rebalance(job.id());
        }
    }

    /// Sets the caller's receipts on those of `seen` that have ended, and brings the others up to
    /// date as far as they are still active.
    pub fn collect(&mut self, caller: Caller, call: Option<u32>, seen: &mut Seen) {
        let run = seen.record.latest.run.clone();
        let has_ended = seen.record.latest.has_ended();
        if has_ended {
            self.show(caller, call, Shown::Result(run.clone()));
        }
        let current = self.tree.get(run.subagent);
        if let Some(current) =
            current.filter(|r| r.latest.run == run && r.latest.has_ended() == has_ended)
        {
            seen.record = current.clone();
        }
        if has_ended && !seen.record.latest.receipts.contains(&caller.party) {
            Arc::make_mut(&mut seen.record)
                .latest
                .receipts
                .push(caller.party);
        }
    }

    /// Replies with `value` once this step is written, or with `None` if the journal fails.
    pub fn reply_if_written<T: Send + 'static>(&mut self, reply: Reply<Option<T>>, value: T) {
        self.after_write(move |state, written| {
            let value = written.is_ok().then_some(value);
            reply.send(state.outbox.may_show(written).map(|()| value));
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
