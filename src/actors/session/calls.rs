//! The steps that callers take.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{
    State,
    active::{Active, Course, Shown, Wait},
    handle::Reply,
};
use crate::{
    actors::{
        Delta, Feed, Subscription,
        job::{Isolation, Job},
        plan::Plan,
        semaphore::Priority,
        subagent,
    },
    protocol::{
        Access, Caller, Code, Entry, Followup, History, Inspection, NewSubagent, Place, Record,
        Result, RunId, Status, SubagentId, Task, Transcript, WaitFor, notes, text, wire::flat,
    },
    store::run,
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

/// A generation that is ready to be accepted.
pub struct Work {
    pub plan: Plan,
    /// `None` carries on work that was cut off.
    pub prompt: Option<String>,
    pub system: Option<Arc<str>>,
    /// The history to go on from, and the record that it was read for.
    pub history: Option<(Transcript, Arc<Record>)>,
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

    pub fn spawn(&mut self, caller: Caller, task: Task, work: Work) -> Result<Seen> {
        if let Some(id) = task.key.as_deref().and_then(|key| self.tree.keyed(key)) {
            return self.look(caller, id);
        }
        self.accept(caller, work, |state, first| {
            let new = NewSubagent {
                label: task.label.as_deref().unwrap_or(&task.agent),
                key: task.key.as_deref(),
                max_records: if task.flat {
                    flat::MAX_RECORDS
                } else {
                    usize::MAX
                },
                first,
            };
            state.rules().spawn(caller, new)
        })
    }

    pub fn resume(&mut self, caller: Caller, id: SubagentId, work: Work) -> Result<Seen> {
        self.tree.resumable(caller, id)?;
        self.accept(caller, work, |state, next| {
            state.rules().resume(caller, id, next).map(|()| id)
        })
    }

    pub fn prompt_main(&mut self, caller: Caller, work: Work) -> Result<Seen> {
        self.accept(caller, work, |state, next| {
            state.rules().prompt_main(next).map(|()| SubagentId::MAIN)
        })
    }

    pub fn carry_on(&mut self, caller: Caller, id: SubagentId, work: Work) -> Result<Seen> {
        self.accept(caller, work, |state, next| {
            state.rules().carry_on(id, next).map(|()| id)
        })
    }

    /// Starts a generation, if the rule `decide` accepts it.
    fn accept(
        &mut self,
        caller: Caller,
        work: Work,
        decide: impl FnOnce(&mut Self, Followup) -> Result<SubagentId>,
    ) -> Result<Seen> {
        self.mode.accepts(caller, &self.me)?;
        work.plan.check_price(&self.limits)?;
        let (transcript, before) = work.history.unzip();
        let is_stale = |before: &Arc<Record>| {
            let now = self.tree.get(before.id);
            now.is_none_or(|now| {
                (&now.latest.run, &now.history) != (&before.latest.run, &before.history)
            })
        };
        if before.as_ref().is_some_and(is_stale) {
            return Err(Code::Busy.with("it changed while its history was read: try again"));
        }
        let (me, prompt) = (
            self.me.clone(),
            work.prompt.as_deref().unwrap_or(notes::CONTINUE),
        );
        let followup = Followup {
            session: &me.env.id,
            run: Uuid::now_v7(),
            prompt,
            setup: work.plan.setup.clone(),
        };
        let id = decide(self, followup)?;

        let record = self.record_of(id).clone();
        let job = self.job(&record, work.plan);
        self.me.progress.insert(id, job.progress.clone());
        let active = Active {
            job: job.clone(),
            actor: None,
            slot: (id != SubagentId::MAIN).then(|| self.lane.claim(Priority::New)),
            deadline: None,
            task: prompt.into(),
            transcript: transcript.unwrap_or_default(),
            output: None,
            course: Course {
                recap: before
                    .as_ref()
                    .is_some_and(|last| last.latest.status() != Status::Completed),
                ..Course::default()
            },
            waits: Default::default(),
            shown: Vec::new(),
            last_tools: Default::default(),
            joiners: Vec::new(),
            stop: None,
            archive_failure: None,
            earlier_runs: before
                .iter()
                .flat_map(|last| last.runs())
                .map(|run| run.run)
                .collect(),
        };
        self.active.insert(id, active.into());
        self.open_history(&job, work.system, work.prompt);
        match self
            .active
            .get(&record.parent)
            .filter(|_| record.parent != SubagentId::MAIN)
        {
            Some(parent) => parent.send(subagent::Message::StartChild(job)),
            None => self.to_start.push(job),
        }
        Ok(self.seen(&record))
    }

    fn job(&self, record: &Record, plan: Plan) -> Arc<Job> {
        let (id, session) = (record.id, &self.me.env.id);
        // Top-level work belongs to the main agent only if that began it.
        let began_by_parent =
            record.parent != SubagentId::MAIN || record.latest.payer == SubagentId::MAIN;
        let parent = self
            .active
            .get(&record.parent)
            .filter(|_| began_by_parent)
            .map(|parent| parent.job.clone());
        let mut ancestors: Vec<_> = self.tree.lineage(record.parent).collect();
        ancestors.reverse();
        let span = tracing::info_span!(
            parent: parent.as_ref().map_or(&self.span, |parent| &parent.span),
            "invoke_agent",
            gen_ai.operation.name = "invoke_agent",
            gen_ai.agent.name = &*plan.setup.agent,
            gen_ai.agent.id = %id,
            gen_ai.conversation.id = %session,
            generation = record.latest.number,
        );
        Arc::new(Job {
            place: Place {
                session: session.clone(),
                subagent: id,
                ancestors,
                agent: plan.setup.agent.clone(),
                generation: record.latest.number,
            },
            run: record.latest.run.clone(),
            plan,
            session: self.me.clone(),
            parent,
            span,
            cancel: Default::default(),
            busy: Default::default(),
            signals: Default::default(),
            progress: Default::default(),
            deltas: Default::default(),
            site: Default::default(),
            scope: Default::default(),
            isolation: Mutex::new(Isolation {
                known: record.worktree.as_deref().cloned(),
                open: None,
            }),
        })
    }

    /// A prompt is part of the history from the moment that it is accepted.
    fn open_history(&mut self, job: &Job, system: Option<Arc<str>>, prompt: Option<String>) {
        if let Some(run) = self.outbox.run(&job.run) {
            run.create();
        }
        if let Some(system) = system {
            self.append(job.id(), Entry::System(system), false);
        }
        let writes = job
            .plan
            .setup
            .tools
            .iter()
            .any(|tool| tool == "write" || tool == "bash");
        let storage = self.me.env.storage().filter(|_| writes);
        let artifacts = storage.map(|storage| run::artifacts(storage, &job.run));
        self.append(
            job.id(),
            notes::opening(prompt, artifacts.as_deref()),
            false,
        );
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
            let _ = reply.send(state.outbox.may_show(written).map(|()| value));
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
