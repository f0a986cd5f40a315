//! Records as callers see them.

use std::path::{Path, PathBuf};

use super::{Record, Tree};
use crate::protocol::{
    Activity, Caller, Hint, Info, Party, Phase, Steering, SubagentId, Timestamp, text,
};

impl Record {
    /// What `caller` sees of this record. `storage` is the archive's folder.
    pub fn info(
        &self,
        depth: usize,
        caller: Caller,
        now: Timestamp,
        storage: Option<&Path>,
    ) -> Info {
        let latest = &self.latest;
        let ended = latest.has_ended();
        let until = latest.finished_at.unwrap_or(now);
        let mut info = Info {
            id: self.id,
            parent: self.parent,
            depth,
            label: self.label.clone(),
            setup: self.setup.clone(),
            generation: latest.number,
            run: latest.run.clone(),
            initiated_by: latest.initiated_by,
            prompt: latest.prompt.clone(),
            status: latest.status(),
            phase: self.phase(),
            waiting_for: latest.wait.filter(|_| latest.goes_on()),
            question: None,
            reason: latest.reason(),
            failure: latest.end().and_then(|outcome| outcome.failure.clone()),
            collected: self.collected_by(caller),
            resumable: ended && self.history.exists() && !self.is_unreadable,
            continuable: latest.is_cut_off(),
            hints: Vec::new(),
            undelivered: if ended {
                latest.steers.clone()
            } else {
                Vec::new()
            },
            preview: latest.preview.clone(),
            output_bytes: latest.output_bytes,
            model: latest
                .stand_in
                .as_ref()
                .unwrap_or(&self.setup.model)
                .clone(),
            usage: latest.total_usage(),
            activity: Activity {
                started_at: latest.started_at,
                finished_at: latest.finished_at,
                last_activity_at: latest.last_activity_at,
                elapsed_ms: latest.started_at.map_or(0, |at| until.saturating_sub(at)),
                model_turns: latest.turns,
                tool_calls: latest.tool_calls,
                last_tool: latest.last_tool.clone(),
                queued_messages: if ended { 0 } else { latest.steers.len() },
                restarts: latest.restarts,
                usage: latest.usage,
            },
            worktree: self.worktree.as_deref().cloned(),
            archive_dir: storage.map(|storage| storage.join(latest.run.to_string())),
        };
        info.hint(caller, latest.receipts.contains(&latest.initiated_by));
        info
    }

    /// The model's receipt is the parent's, which is not the model further up.
    pub fn collected_by(&self, caller: Caller) -> bool {
        let own = caller.id == self.parent || caller.party == Party::User;
        own && self.latest.receipts.contains(&caller.party)
    }

    fn phase(&self) -> Phase {
        let latest = &self.latest;
        match (latest.started_at, latest.effort.working_since) {
            _ if latest.has_ended() => Phase::Ended,
            _ if !latest.goes_on() => Phase::Ending,
            (None, _) => Phase::Queued,
            (Some(_), None) => Phase::Waiting,
            (Some(_), Some(_)) => Phase::Working,
        }
    }
}

impl Info {
    /// Shows the receipt that `caller` has set since this was made.
    pub(crate) fn collect(&mut self, caller: Caller) {
        self.collected = true;
        let released = caller.party == self.initiated_by || self.hints.contains(&Hint::Resume);
        self.hint(caller, released);
    }

    /// Sets the hints. It is `released` once whoever began the generation has collected it.
    fn hint(&mut self, caller: Caller, released: bool) {
        let (owns, ended) = (caller.id == self.parent, self.status.has_ended());
        let may_cancel = owns || caller.party == Party::User;
        let hints = [
            (Hint::Resume, owns && released && self.resumable),
            (Hint::Steer, owns && !ended && self.phase != Phase::Ending),
            (Hint::Cancel, may_cancel && !ended),
            (Hint::Inspect, true),
            (Hint::Join, owns && !self.collected),
            (Hint::Remove, owns && ended && self.id != SubagentId::MAIN),
        ];
        let sensible = hints.into_iter().filter(|(_, sensible)| *sensible);
        self.hints.clear();
        self.hints.extend(sensible.map(|(hint, _)| hint));
    }
}

impl Record {
    /// Its latest steering messages, oldest first.
    pub fn steering(&self) -> Vec<Steering> {
        let latest = &self.latest;
        let waiting = if latest.has_ended() {
            "undelivered"
        } else {
            "pending"
        };
        let delivered = latest.delivered.iter().map(|text| (&**text, "delivered"));
        let steering = delivered.chain(latest.steers.iter().map(|text| (&**text, waiting)));
        let steering = steering.map(|(message, state)| Steering {
            message: text::head(message, 80).into(),
            state,
        });
        steering.collect()
    }
}

impl Tree {
    /// The working directory of `id`, as its spawn and those above it asked for it.
    pub fn cwd(&self, id: SubagentId, workspace: &Path) -> PathBuf {
        let lineage: Vec<_> = self.lineage(id).collect();
        let steps = lineage
            .iter()
            .rev()
            .flat_map(|id| &self.records[id].setup.cwd);
        steps.fold(workspace.into(), |cwd, step| cwd.join(step))
    }
}
