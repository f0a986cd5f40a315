//! Beginning generations: spawns, follow-ups, prompts and continued work.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use super::{
    command::{Plan, Reply, Seen, Spawn, SpawnJoin},
    commits::IfUnwritten,
    effect::{Briefing, Effect, Launch},
    machine::{Active, Machine, QueuedSpawn},
    phase::WorkPhase,
    slots::Priority,
    timers::Timer,
};
use crate::protocol::{
    Access, Awaited, Caller, Code, Entry, Error, Followup, History, Keyed, KnownKey, NewSubagent,
    Outcome, Record, Result, Status, SubagentId, Transcript, Wait, WaitFor, notes,
};

impl Machine {
    pub(super) fn spawn(&mut self, caller: Caller, spawn: Spawn) -> Result<Reply> {
        if let Some(known) = self.look_up_key(spawn.keyed.as_ref())? {
            return Ok(known);
        }
        let work = spawn.work?;
        let shared = work.fork.as_ref().filter(|_| self.settings.shares_runs);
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
        let prompted = self.accept(caller, work?, |machine, next| {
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
        let begun = works.into_iter().map(|(id, work)| {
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
        self.lifecycle.accepts(caller, &session)?;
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
        let past = work.past.map(|past| past.transcript);
        let mut transcript = past.or(inherited.as_deref().cloned()).unwrap_or_default();
        let forked = inherited.is_some().then(|| transcript.fork());
        let active = Active {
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

        let mut briefing = Briefing {
            is_continued: work.prompt.is_none(),
            recap: before.is_some_and(|it| it.latest.status() != Status::Completed),
            notes: work.notes,
            paused_until: match record.latest.wait {
                Some(Wait::Provider { until }) => Some(until),
                _ => None,
            },
        };
        briefing.notes.extend(self.artifacts_note(&record));
        // A prompt is part of the history from the moment that it is accepted.
        let opening = match work.prompt {
            Some(prompt) => {
                let with_notes = notes::prompt(&prompt, std::mem::take(&mut briefing.notes));
                Entry::Prompt(with_notes.map_or_else(|| prompt.into(), Into::into))
            }
            None => Entry::Continued {},
        };
        let copy = self.copy_unless_shared(&record, &transcript);
        for entry in [copy, forked, work.system.map(Entry::System), Some(opening)]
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

    /// Spawns and joins, or in a full session waits for a sibling to free a place first.
    pub(super) fn spawn_and_join(&mut self, queued: QueuedSpawn) {
        if !self.must_wait_for_room(&queued) {
            return self.start_queued(queued);
        }
        let QueuedSpawn {
            call,
            caller,
            tool_call,
            ..
        } = queued;
        self.limit_join(call, queued.how().patience);
        self.set_wait(caller, tool_call, call, Some(Wait::Children));
        self.queued_spawns
            .entry(caller.id)
            .or_default()
            .push_back(queued);
        self.refuse_queued_if_wanted(caller.id);
    }

    /// A steering message or a question ends a wait for room under `parent`, as it does the wait for a child.
    pub(super) fn refuse_queued_if_wanted(&mut self, parent: SubagentId) {
        let is_wanted = |it: &&QueuedSpawn| {
            let (patience, to) = (it.how().patience, it.caller.generation.map(|_| parent));
            patience.ends_at_steer && self.is_steered(it.caller)
                || patience.ends_at_question
                    && self.tree.questions.addressed_to(to).next().is_some()
        };
        let queue = self.queued_spawns.get(&parent).filter(|_| {
            // A function's thousands of spawns wait through both, and need not be looked at.
            self.tree
                .get(parent)
                .is_none_or(|it| !it.setup.is_function())
        });
        let wanted = BTreeSet::from_iter(
            queue
                .into_iter()
                .flatten()
                .filter(is_wanted)
                .map(|it| it.call),
        );
        if !wanted.is_empty() {
            let why =
                "not started: a message or a question for you came while it waited for a place";
            self.refuse_queued(|it| wanted.contains(&it.call), why);
        }
    }

    /// The end of `id` has been decided. If that cancels its siblings, those that wait for a place never start.
    pub(super) fn refuse_queued_siblings(&mut self, id: SubagentId) {
        let record = self.record(id);
        let parent = record.parent;
        if record
            .latest
            .outcome
            .as_ref()
            .is_some_and(Outcome::is_failure)
            && self.tree.all_or_none_parent(id).is_some()
        {
            let is_sibling =
                |it: &QueuedSpawn| it.caller.id == parent && it.caller.generation.is_some();
            self.refuse_queued(
                is_sibling,
                &format!("not started: its sibling {id} did not complete"),
            );
        }
    }

    pub(super) fn refuse_queued(&mut self, which: impl Fn(&QueuedSpawn) -> bool, why: &str) {
        let mut refused = Vec::new();
        self.queued_spawns.retain(|_, queue| {
            queue.retain(|it| {
                refused.extend(which(it).then_some((it.call, it.caller, it.tool_call)));
                !which(it)
            });
            !queue.is_empty()
        });
        for (call, caller, tool_call) in refused {
            self.timers.set(Timer::Join(call), None);
            self.reply(call, Err(Code::Busy.with(why)));
            self.set_wait(caller, tool_call, call, None);
        }
    }

    /// A child of `parent` has ended, so its spawns may no longer have to wait.
    pub(super) fn admit_queued(&mut self, parent: SubagentId) {
        let Some(mut queue) = self.queued_spawns.remove(&parent) else {
            return;
        };
        while let Some(mut next) = queue.pop_front_if(|it| !self.must_wait_for_room(it)) {
            // Its time has been running since it was queued.
            next.spawn
                .join
                .iter_mut()
                .for_each(|join| join.patience.limit_ms = None);
            self.start_queued(next);
        }
        if !queue.is_empty() {
            self.queued_spawns.insert(parent, queue);
        }
    }

    /// Whether the session is full, and a sibling at work will free a place. For a `run` that must
    /// be one which nobody waits for, since its caller may be a tool of any other.
    fn must_wait_for_room(&self, queued: &QueuedSpawn) -> bool {
        let (spawn, is_run) = (&queued.spawn, queued.how().awaited == Awaited::Run);
        let will_free = |sibling: &Arc<Record>| !is_run || !self.joins.is_joined(sibling.id);
        self.tree
            .make_room(self.settings.bounds.limits.max_conversations)
            .is_err()
            && self.tree.awaited_children(queued.caller.id).any(will_free)
            && spawn.work.is_ok()
            && self.child_of_earlier_attempt(queued).is_none()
            && (spawn.keyed.as_ref()).is_none_or(|keyed| self.tree.keys.find(keyed) == Ok(None))
    }

    fn child_of_earlier_attempt(&self, queued: &QueuedSpawn) -> Option<&Arc<Record>> {
        // Calls from outside that ask for the same thing share an id, but not a child.
        let is_left = |child: &&Arc<Record>| {
            let ends_early = |it: &Outcome| !it.is_final() || it.status == Status::Cancelled;
            let is_over =
                child.is_disposable() || child.latest.outcome.as_ref().is_some_and(ends_early);
            queued.tool_call.is_some() || !is_over && !self.joins.is_joined(child.id)
        };
        let how = Some(queued.how()).filter(|how| how.again)?;
        self.tree
            .awaited_by(queued.caller.id, &how.awaited)
            .find(is_left)
    }

    fn start_queued(&mut self, queued: QueuedSpawn) {
        let QueuedSpawn {
            call,
            caller,
            tool_call,
            ..
        } = queued;
        let patience = queued.how().patience;
        let begun = match (self.commits.fault(), self.child_of_earlier_attempt(&queued)) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Some(child)) => Ok(Reply::One(self.seen(child))),
            (None, None) => self.spawn(caller, *queued.spawn),
        };
        let Ok(Reply::One(child)) = begun else {
            self.timers.set(Timer::Join(call), None);
            self.set_wait(caller, tool_call, call, None);
            return self.after_commit(Effect::Reply(call, begun), IfUnwritten::Fail);
        };
        let join = self.bind_join(caller, &[child.record.id], Access::Own, WaitFor::All);
        self.begin_join(call, join, tool_call, patience);
    }
}

impl QueuedSpawn {
    fn how(&self) -> &SpawnJoin {
        self.spawn
            .join
            .as_ref()
            .expect("only a spawn that joins is queued")
    }
}
