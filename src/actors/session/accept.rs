//! Accepting a generation, and setting up what it needs.

use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    Begun, Seen, State,
    active::{Active, Course},
};
use crate::{
    actors::{
        job::{Isolation, Job},
        plan::Plan,
        semaphore::Priority,
        subagent,
    },
    protocol::{
        Caller, Code, Entry, Followup, Keyed, NewSubagent, Place, Record, Result, Status,
        SubagentId, Task, Transcript, notes, wire::flat,
    },
    store::run,
};

/// A generation that is ready to be accepted.
pub struct Work {
    pub plan: Plan,
    /// `None` carries on work that was cut off.
    pub prompt: Option<String>,
    pub system: Option<Arc<str>>,
    /// The history to go on from, and the record that it was read for.
    pub history: Option<(Transcript, Arc<Record>)>,
    /// What the runtime has to tell the model as it begins.
    pub notes: Vec<String>,
}

impl State {
    /// A known key gives its subagent, even if the task could not be planned again.
    pub fn spawn(
        &mut self,
        caller: Caller,
        task: Task,
        keyed: Option<Keyed>,
        work: Result<Work>,
    ) -> Result<Begun<Seen>> {
        if let Some(known) = self.look_up_key(keyed.as_ref())? {
            return Ok(known);
        }
        let spawned = self.accept(caller, work?, |state, first| {
            let first = Followup { keyed, ..first };
            let new = NewSubagent {
                label: task.label.as_deref().unwrap_or(&task.agent),
                max_records: if task.flat {
                    flat::MAX_RECORDS
                } else {
                    usize::MAX
                },
                awaited: task.awaited.clone(),
                first,
            };
            let (id, removed) = state.rules().spawn(caller, new)?;
            state.forget(&removed);
            Ok(id)
        });
        spawned.map(Begun::OnRecord)
    }

    pub fn resume(&mut self, caller: Caller, id: SubagentId, work: Work) -> Result<Seen> {
        self.tree.resumable(caller, id)?;
        self.accept(caller, work, |state, next| {
            state.rules().resume(caller, id, next).map(|()| id)
        })
    }

    pub fn prompt_main(
        &mut self,
        caller: Caller,
        keyed: Option<Keyed>,
        work: Result<Work>,
    ) -> Result<Begun<Seen>> {
        if let Some(known) = self.look_up_key(keyed.as_ref())? {
            return Ok(known);
        }
        let prompted = self.accept(caller, work?, |state, next| {
            let last = state.tree.get(SubagentId::MAIN).cloned();
            state.rules().prompt_main(Followup { keyed, ..next })?;
            last.inspect(|last| state.keep_report(last));
            Ok(SubagentId::MAIN)
        });
        prompted.map(Begun::OnRecord)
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
        let me = self.me.clone();
        let prompt = work.prompt.as_deref().unwrap_or(notes::CONTINUE);
        let followup = Followup {
            session: &me.env.id,
            run: Uuid::now_v7(),
            prompt,
            setup: work.plan.setup.clone(),
            workspace: me
                .env
                .workspace()
                .filter(|now| Some(*now) != self.tree.workspace.as_deref())
                .map(Into::into),
            bounds: Some(self.bounds.clone()).filter(|now| Some(now) != self.tree.bounds.as_ref()),
            ceiling: work.plan.ceiling.clone(),
            keyed: None,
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
            held_back: 0,
            shown: Vec::new(),
            last_tools: Default::default(),
            joiners: Vec::new(),
            stop: None,
            closing_worktree: None,
            archive_failure: None,
            earlier_runs: before
                .iter()
                .flat_map(|last| last.runs())
                .map(|run| run.run)
                .collect(),
        };
        self.active.insert(id, active.into());
        self.open_history(&job, work.system, work.prompt, work.notes);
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
        let parent = self
            .active
            .get(&record.parent)
            .filter(|_| record.works_for_parent())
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
            processes: Default::default(),
            isolation: Mutex::new(Isolation {
                known: record.worktree.as_deref().cloned(),
                open: None,
            }),
        })
    }

    /// A prompt is part of the history from the moment that it is accepted.
    fn open_history(
        &mut self,
        job: &Job,
        system: Option<Arc<str>>,
        prompt: Option<String>,
        mut notes: Vec<String>,
    ) {
        let (id, setup) = (job.id(), &job.plan.setup);
        if let Some(run) = self.outbox.run(&job.run) {
            run.create();
        }
        if let Some(system) = system {
            self.append(id, Entry::System(system), false);
        }
        // The main agent's files are the user's, and belong in the workspace.
        let writes = id != SubagentId::MAIN && (setup.has_tool("write") || setup.has_tool("bash"));
        let storage = self.me.env.storage().filter(|_| writes);
        notes.extend(storage.map(|storage| notes::artifacts(&run::artifacts(storage, &job.run))));
        if let Some(prompt) = prompt {
            return self.append(id, notes::prompt(prompt, notes), false);
        }
        self.append(id, Entry::Continued {}, false);
        let lost_calls = self.close_calls(id, true);
        let answer = self.active(id).transcript.answer();
        self.active(id).course.answered = answer.is_some();
        if let Some(mut answer) = answer {
            self.active(id).course.mistakes = job.plan.check_answer(&self.me.env, &mut answer);
            self.say(id, answer);
        }
        let Active {
            transcript, course, ..
        } = self.active(id);
        course.calls = transcript.last_calls().count() as u32;
        // A model that only waited, or had answered, has missed nothing and need not hear of the restart.
        if lost_calls || course.calls == 0 && !course.answered {
            notes.insert(0, notes::CONTINUE.into());
        } else {
            course.recap = false;
        }
        course.notes = notes;
    }
}
