//! What happens to a session as a whole: recovering, restoring, draining and closing.

use std::{collections::BTreeSet, mem::take, sync::Arc};

use super::{
    command::{CallId, Reply},
    commits::IfUnwritten,
    effect::Effect,
    lifecycle::{Stage, closed},
    machine::Machine,
    timers::Timer,
};
use crate::protocol::{
    Entry, EventKind, History, Inline, LogEntry, Record, Result, RunEnd, RunId, Saved, Snapshot,
    SubagentId,
};

impl Machine {
    /// Ends what was active when the session's last process died.
    pub(super) fn recover(&mut self) {
        self.rules().interrupt(Saved::Log);
        let facts = self.commits.next.facts.iter();
        let ended = facts.filter(|fact| matches!(fact.kind, EventKind::Ended { .. }));
        for id in Vec::from_iter(ended.map(|fact| fact.subagent_id)) {
            let record = self.record(id).clone();
            let end = self.run_end(&record, Saved::Log);
            self.commits.next.run(&record.latest.run).end = Some(end.into());
        }
    }

    /// For a run that this process did not see to its end.
    fn run_end(&self, record: &Arc<Record>, saved: Saved) -> RunEnd {
        let workspace = self.tree.workspace.as_ref().unwrap_or(&self.settings.cwd);
        RunEnd {
            saved,
            after: History::default(),
            record: record.clone(),
            task: record.latest.prompt.clone(),
            cwd: self.tree.cwd(record.id, workspace),
        }
    }

    /// Hands the store the outputs and histories that a snapshot carries, as runs of this session.
    pub(super) fn import(&mut self, mut inline: Inline) {
        let session = self.settings.session.clone();
        let carried = self
            .tree
            .records()
            .filter(|it| it.runs().any(|run| inline.contains_key(&run.run)));
        for id in Vec::from_iter(carried.map(|record| record.id)) {
            self.tree.amend(id, |record| {
                let runs = record
                    .history
                    .checkpoint
                    .iter_mut()
                    .chain([&mut record.latest.run]);
                runs.filter(|run| inline.contains_key(&run.run))
                    .for_each(|run| run.session = session.clone());
            });
            let record = self.record(id).clone();
            for run in record.runs() {
                let Some(carried) = inline.remove(&run.run) else {
                    continue;
                };
                let saved = carried
                    .checkpoint
                    .as_ref()
                    .map_or(Saved::Log, |_| Saved::Checkpoint);
                let end = self.run_end(&record, saved);
                let change = self.commits.next.run(run);
                if let Some(whole) = carried.checkpoint {
                    change.begins = true;
                    change.entries = vec![(self.now, LogEntry(Entry::Checkpoint(whole.into())))];
                }
                (change.output, change.end) = (carried.output, Some(end.into()));
            }
            self.commits.write_state();
        }
    }

    /// Stops all work. The snapshot is taken over once that has ended.
    pub(super) fn begin_restore(&mut self, call: CallId, snapshot: Box<Snapshot>) -> Result<()> {
        if self.lifecycle.stage != Stage::Open {
            return Err(closed(&self.settings.session));
        }
        self.commits.fault().cloned().map_or(Ok(()), Err)?;
        self.rules().shut_down("a snapshot was restored");
        self.lifecycle.restores.push_back((call, snapshot));
        Ok(())
    }

    fn restore(&mut self, call: CallId, mut snapshot: Snapshot) {
        snapshot.tree.interrupt(Saved::Unchanged, self.now);
        let before = Vec::from_iter(self.tree.records().flat_map(|it| it.runs()).cloned());
        for record in self.tree.restore(snapshot.tree, self.now) {
            self.keep_report(&record);
        }
        self.import(snapshot.inline);

        let needed = BTreeSet::from_iter(
            self.tree
                .records()
                .flat_map(|it| it.runs())
                .map(|run| run.run),
        );
        let released = [
            before,
            take(&mut self.commits.next.released),
            take(&mut self.snapshot_readers.1),
        ];
        self.release(
            released
                .into_iter()
                .flatten()
                .filter(|run: &RunId| !needed.contains(&run.run)),
        );
        self.commits.write_state();
        self.rules().emit(SubagentId::MAIN, EventKind::Restored);
        self.after_commit(Effect::Reply(call, Ok(Reply::Done)), IfUnwritten::Fail);
    }

    pub(super) fn close(&mut self, drain_ms: Option<u64>) {
        match (&self.lifecycle.stage, drain_ms) {
            (Stage::Open, Some(drain_ms)) => {
                self.timers
                    .set(Timer::Drain, Some(self.now.saturating_add(drain_ms)));
                let all = BTreeSet::from_iter(self.active.keys().copied());
                self.lifecycle.stage = Stage::Draining(all.clone());
                all.into_iter().for_each(|id| self.reschedule(id));
            }
            (Stage::Open | Stage::Draining(_), None) => {
                self.timers.set(Timer::Drain, None);
                self.lifecycle.stage = Stage::Stopping;
                self.rules().shut_down("its session was closed");
            }
            _ => {}
        }
    }

    /// Does the next thing that was waiting for work to stop, and says whether there was one.
    pub(super) fn advance_lifecycle(&mut self) -> bool {
        if matches!(&self.lifecycle.stage, Stage::Draining(mid_turn) if mid_turn.is_empty()) {
            self.close(None);
        } else if !self.active.is_empty() {
            return false;
        } else if let Some((call, snapshot)) = self.lifecycle.restores.pop_front() {
            self.restore(call, *snapshot);
        } else if self.lifecycle.stage == Stage::Stopping {
            self.lifecycle.stage = Stage::Committing;
            self.commits
                .prepare_to_close(&self.tree, self.end_of_grace());
            self.after_commit(Effect::Closed(Ok(())), IfUnwritten::Fail);
        } else {
            return false;
        }
        true
    }
}
