//! Beginning generations: spawns, follow-ups, prompts and continued work.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{
    command::{Plan, Reply, Seen, Spawn},
    effect::{Briefing, Effect, Launch},
    machine::{Active, Machine},
    phase::WorkPhase,
    slots::Priority,
};
use crate::protocol::{
    Caller, Code, Content, Entry, Error, Followup, History, Keyed, KnownKey, NewSubagent, Record,
    Result, Status, SubagentId, Transcript, Wait, notes,
};

impl Machine {
    pub(super) fn spawn(&mut self, caller: Caller, spawn: Spawn) -> Result<Reply> {
        if let Some(known) = self.look_up_key(spawn.keyed.as_ref())? {
            return Ok(known);
        }
        let work = spawn.work?;
        let shared = work
            .fork
            .as_ref()
            .filter(|it| self.settings.shares_runs && it.history.exists());
        let inherited = shared.map(|fork| History {
            branched: false,
            ..fork.history.clone()
        });
        let spawned = self.accept(caller, work, |machine, first| {
            let new = NewSubagent {
                label: &spawn.label,
                max_records: spawn.max_records.unwrap_or(usize::MAX),
                skips_parent: (spawn.join.as_ref()).is_some_and(|it| !it.patience.ends_at_question),
                awaited: spawn.join.map(|join| join.awaited),
                step: spawn.step,
                inherited,
                first: Followup {
                    keyed: spawn.keyed,
                    ..first
                },
            };
            let (id, removed) = machine.rules().spawn(caller, new)?;
            machine.forget(&removed);
            Ok(id)
        });
        spawned.map(Reply::One)
    }

    pub(super) fn resume(&mut self, caller: Caller, id: SubagentId, work: Plan) -> Result<Seen> {
        self.tree.resumable(caller, id)?;
        self.accept(caller, work, |machine, next| {
            machine.rules().resume(caller, id, next).map(|()| id)
        })
    }

    pub(super) fn prompt(
        &mut self,
        caller: Caller,
        keyed: Option<Keyed>,
        work: Result<Plan>,
    ) -> Result<Reply> {
        if let Some(known) = self.look_up_key(keyed.as_ref())? {
            return Ok(known);
        }
        let work = work?;
        // It was at work when this was planned, so the plan lacks its conversation, even if it has ended since.
        if work.past.is_none() && self.tree.get(SubagentId::MAIN).is_some() {
            self.accepts(caller)?;
            return Err(Code::Active.with("the main agent is at work: steer it"));
        }
        let prompted = self.accept(caller, work, |machine, next| {
            let last = machine.tree.get(SubagentId::MAIN).cloned();
            machine.rules().prompt_main(Followup { keyed, ..next })?;
            last.inspect(|last| machine.keep_report(last));
            Ok(SubagentId::MAIN)
        });
        prompted.map(Reply::One)
    }

    /// Leaves out those whose parents have moved on, which nobody wants to hear of.
    pub(super) fn continue_all(
        &mut self,
        caller: Caller,
        works: Vec<(SubagentId, Result<Plan>)>,
    ) -> Vec<Result<Seen>> {
        let lacking = |(id, work): &(_, Result<Plan>)| {
            Some((
                self.tree.get(*id)?.latest.payer,
                self.tree
                    .check_approvals(*id, &work.as_ref().ok()?.setup)
                    .err()?,
            ))
        };
        // The rest of that tree waits too, or a parent would give the work up.
        let refused = BTreeMap::from_iter(works.iter().filter_map(lacking));
        let begun = works.into_iter().map(|(id, work)| {
            if let Some(error) = self
                .tree
                .get(id)
                .and_then(|it| refused.get(&it.latest.payer))
            {
                return Err(error.clone());
            }
            self.accept(caller, work?, |machine, next| {
                machine.rules().continue_work(id, next).map(|()| id)
            })
        });
        let has_moved_on = |error: &Error| error.code == Code::NotRunning;
        begun
            .filter(|begun| !begun.as_ref().is_err_and(has_moved_on))
            .collect()
    }

    /// The reply for a task whose key is known.
    fn look_up_key(&mut self, keyed: Option<&Keyed>) -> Result<Option<Reply>> {
        let Some(keyed) = keyed else {
            return Ok(None);
        };
        let since = self.now.saturating_sub(self.settings.key_lifetime_ms);
        for key in self.tree.keys.retired.expire(since) {
            self.commits.next.reports.insert(key, None);
        }
        Ok(self.tree.keys.find(keyed)?.map(|known| match known {
            KnownKey::OnRecord(id) => Reply::One(self.seen(self.record(id))),
            KnownKey::Retired(key) => Reply::Earlier(key),
        }))
    }

    /// Starts a generation, if the rule `decide` accepts it.
    fn accept(
        &mut self,
        caller: Caller,
        work: Plan,
        decide: impl FnOnce(&mut Self, Followup) -> Result<SubagentId>,
    ) -> Result<Seen> {
        let (session, bounds) = (self.settings.session.clone(), self.settings.bounds.clone());
        self.accepts(caller)?;
        let before = work.past.as_ref().map(|past| {
            let record = self.tree.get(past.run.subagent);
            let same = record.filter(|it| it.latest.run == past.run && it.history == past.history);
            same.cloned()
                .ok_or_else(|| Code::Busy.with("it changed while its history was read: try again"))
        });
        let before = before.transpose()?;
        let workspace = self.settings.workspace.as_ref();
        let followup = Followup {
            session: &session,
            run: work.run,
            prompt: work.prompt.as_deref().unwrap_or(notes::CONTINUE),
            setup: work.setup.clone(),
            workspace: workspace
                .filter(|now| Some(*now) != self.tree.workspace.as_ref())
                .cloned(),
            bounds: Some(bounds).filter(|now| Some(now) != self.tree.bounds.as_ref()),
            ceiling: work.ceiling.clone(),
            keyed: None,
        };
        let id = decide(self, followup)?;
        self.launch(id, work, before);
        Ok(self.seen(self.record(id)))
    }

    /// Sets up a generation that has just been accepted. `before` is its record as it was.
    fn launch(&mut self, id: SubagentId, work: Plan, before: Option<Arc<Record>>) {
        let record = self.record(id).clone();
        let inherited = work.fork.map(|fork| fork.transcript);
        let is_same_input = work.past.as_ref().is_some_and(|it| it.is_same_input);
        let past = work.past.map(|past| past.transcript);
        let mut transcript = past.or(inherited.as_deref().cloned()).unwrap_or_default();
        let forked = inherited.is_some().then(|| transcript.fork());
        // Steering messages wait on only for work that is continued, and only if nobody has had them back.
        let drops_attached = !transcript.attached.is_empty() && record.latest.steers.is_empty();
        let active = Active {
            attached: if drops_attached {
                Vec::new()
            } else {
                transcript.attached.clone()
            },
            phase: WorkPhase::Ready,
            parked: Vec::new(),
            task: Some(
                work.prompt
                    .clone()
                    .unwrap_or_else(|| notes::CONTINUE.into()),
            ),
            output: None,
            after: record.history.clone(),
            entries: 0,
            history_bytes: transcript.bytes(),
            _inherited: inherited,
            earlier_runs: before
                .iter()
                .flat_map(|it| it.own_runs())
                .cloned()
                .collect(),
            is_asking: false,
            turns_begun: 0,
            next_call: 0,
            shown: Vec::new(),
            last_tools: VecDeque::new(),
            backoff_ms: 0,
            has_worktree: false,
            has_actor: true,
            has_hibernated: false,
            questions_seen: Default::default(),
        };
        self.active.insert(id, active.into());
        self.commits.next.run(&record.latest.run).begins = true;

        let is_unfinished = before.is_some_and(|it| it.latest.status() != Status::Completed);
        let mut briefing = Briefing {
            is_continued: work.prompt.is_none(),
            recap: is_unfinished,
            notes: work.notes,
            paused_until: match record.latest.wait {
                Some(Wait::Provider { until }) => Some(until),
                _ => None,
            },
        };
        briefing.notes.extend(self.artifacts_note(&record));
        // A prompt is part of the history from the moment that it is accepted.
        let opening = match work.prompt {
            Some(_) if is_unfinished && is_same_input => Entry::Retried {},
            Some(prompt) => {
                let prompt = if record.setup.is_function() {
                    prompt
                } else {
                    notes::unmarked(prompt)
                };
                let with_notes = notes::prompt(&prompt, std::mem::take(&mut briefing.notes));
                Entry::Prompt(Content::compose(
                    work.attachments,
                    with_notes.map_or(prompt, Into::into),
                ))
            }
            None => Entry::Continued {},
        };
        let copy = self.copy_unless_shared(&record, &transcript);
        for entry in [
            copy,
            drops_attached.then_some(Entry::Detached {}),
            forked,
            work.system.map(Entry::System),
            Some(opening),
        ]
        .into_iter()
        .flatten()
        {
            transcript.apply(entry.clone());
            self.append(id, entry);
        }

        let is_in_parents_work = id != SubagentId::MAIN && record.works_for_parent();
        self.claim_slot(id, Priority::New);
        self.effects.push_back(Effect::Start(Box::new(Launch {
            run: record.latest.run.clone(),
            place: self.place(&record),
            setup: work.setup,
            ceiling: work.ceiling,
            works_for: is_in_parents_work.then_some(record.parent),
            worktree: record.worktree.as_deref().cloned(),
            transcript,
            briefing,
        })));
        self.provide_actor(record.parent);
    }

    /// A history that was restored from another session is copied once, so that deleting that
    /// session costs this one nothing that it has built on. So is a fork's that its record does not refer to.
    fn copy_unless_shared(&self, record: &Record, transcript: &Transcript) -> Option<Entry> {
        let is_foreign = record
            .history
            .runs()
            .any(|run| run.session != self.settings.session);
        let is_unshared = !record.history.exists() && !transcript.messages().is_empty();
        (is_foreign || is_unshared).then(|| Entry::Checkpoint(transcript.clone().into()))
    }

    /// The main agent gets none: its files are the user's, and belong in the workspace.
    fn artifacts_note(&self, record: &Record) -> Option<String> {
        let writes = record.setup.has_tool("write") || record.setup.has_tool("bash");
        let folders = self.settings.run_folders.as_ref()?;
        let artifacts = || notes::artifacts(&record.latest.run.artifacts(folders));
        (writes && record.id != SubagentId::MAIN).then(artifacts)
    }
}
