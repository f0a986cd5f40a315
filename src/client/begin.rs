//! Beginning generations: planning and reading a history come before the one command in which the
//! session accepts.

use std::sync::Arc;

use uuid::Uuid;

use super::{
    calls::{Client, reply_of},
    fork,
};
use crate::{
    config::{self, Definitions},
    environment::{Parent, Planner},
    protocol::{
        Agent, Bound, Bounds, Code, Error, KeyHash, Keyed, Limits, Record, Report, Result, Setup,
        SubagentId, Task, Transcript, catalogue, check_prompt, notes,
        ports::ToSession,
        session::{
            Command, Input, PastWork, Plan, Precedent, Precedents, Reply, Seen, Spawn, SpawnJoin,
        },
        wire::flat,
    },
    store,
};

/// What a task comes to: work on record, or work that its key had done earlier.
pub enum Begun {
    OnRecord(Seen),
    Earlier(KeyHash),
}

/// What a first generation's setup is made from.
#[derive(Clone, Copy)]
enum Origin<'a> {
    /// The agent that its task names.
    Named,
    BuiltInMain,
    /// The setup of the parent that it is a fork of.
    Like(&'a Setup),
}

impl From<Reply> for Begun {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Earlier(key) => Self::Earlier(key),
            reply => reply_of!(reply, Reply::One(seen) => Self::OnRecord(seen)),
        }
    }
}

impl Client {
    /// Plans within `ceiling`, or else within the caller's own.
    pub(super) fn planner<'a>(
        &'a self,
        definitions: &'a Definitions,
        ceiling: Option<&'a Arc<Bounds>>,
    ) -> Planner<'a> {
        let own = self.tool_caller.as_ref();
        Planner {
            env: &self.port.env,
            definitions,
            parent: own.map(|own| Parent {
                setup: &own.setup,
                is_main_agent: self.caller.id == SubagentId::MAIN,
            }),
            ceiling: ceiling.or(own.and_then(|own| own.ceiling.as_ref())),
        }
    }

    pub(super) async fn definitions(&self) -> Arc<Definitions> {
        self.port.env.options.config.current().await
    }

    pub async fn limits(&self) -> Limits {
        match self.port.env.options.limits {
            Some(limits) => limits,
            None => self.definitions().await.settings.runtime,
        }
    }

    pub async fn agents(&self) -> Vec<Arc<Agent>> {
        self.planner(&*self.definitions().await, None).agents()
    }

    /// For a task without a key.
    pub async fn spawn(&self, task: Task) -> Result<Seen> {
        Ok(reply_of!(self.send_spawn(task, None).await?, Reply::One(seen) => seen))
    }

    pub async fn spawn_once(&self, task: Task) -> Result<Begun> {
        self.send_spawn(task, None).await.map(Begun::from)
    }

    /// Spawns and joins, and reads up to `max_bytes` of the output. In a full session it may wait
    /// for room first.
    pub async fn spawn_and_join(
        &self,
        task: Task,
        join: SpawnJoin,
        max_bytes: usize,
    ) -> Result<Report> {
        match self.send_spawn(task, Some(join)).await? {
            Reply::Earlier(key) => self.earlier_report(key).await,
            reply => {
                let seen = reply_of!(reply, Reply::Joined(waited) => waited.seen);
                self.collect(seen, |_| vec![max_bytes]).await?.remove(0)
            }
        }
    }

    /// Spawns and waits, for a task without a key. It collects nothing.
    pub async fn spawn_and_wait(&self, task: Task, join: SpawnJoin) -> Result<Seen> {
        reply_of!(self.send_spawn(task, Some(join)).await?, Reply::Joined(mut waited) => waited.seen.remove(0))
    }

    async fn send_spawn(&self, mut task: Task, join: Option<SpawnJoin>) -> Result<Reply> {
        let keyed = task.keyed();
        self.continue_keyed(keyed.as_ref()).await?;
        let spawn = Box::new(Spawn {
            work: self.plan_spawn(&mut task).await,
            max_records: task.flat.then_some(flat::MAX_RECORDS),
            label: task.label.unwrap_or(task.agent),
            keyed,
            step: task.step,
            join,
        });
        drop(task.prompt);
        let _caller = spawn
            .work
            .as_ref()
            .map(|it| self.port.note_caller(it.run))
            .ok();
        self.call(Command::Spawn(spawn)).await
    }

    async fn plan_spawn(&self, task: &mut Task) -> Result<Plan> {
        let mut agent = self.planner(&*self.definitions().await, None).find(task);
        if agent.is_none() && !task.fork {
            // The file may be new. An agent that is still unknown is refused here, or planning would read the files again.
            check_prompt("prompt", &task.prompt)?;
            let definitions = self.port.env.options.config.reload().await;
            agent = Some(self.planner(&definitions, None).agent(task)?);
        }
        // Boxed, so that the rare fork does not enlarge every spawn.
        let point =
            match task.fork || task.history.is_empty() && agent.is_some_and(|agent| agent.fork) {
                true => Box::pin(self.fork_point()).await?,
                false => None,
            };
        let Some((fork, parent)) = point else {
            return match task.fork {
                true => Err(Code::InvalidRequest
                    .with("there is no conversation to fork: the session's main agent has none")),
                false => self.plan_first(Origin::Named, None, task).await,
            };
        };
        if !task.history.is_empty() {
            return Err(Code::InvalidRequest.with("a fork cannot have a history of its own"));
        }
        let origin = if fork::is_like(task, &parent) {
            Origin::Like(&parent)
        } else {
            Origin::Named
        };
        let mut plan = Box::pin(self.plan_first(origin, None, task)).await?;
        plan.notes.insert(0, notes::FORKED.into());
        (task.agent, plan.fork) = (plan.setup.agent.to_string(), Some(fork));
        Ok(plan)
    }

    async fn plan_first(
        &self,
        origin: Origin<'_>,
        ceiling: Option<&Arc<Bounds>>,
        task: &mut Task,
    ) -> Result<Plan> {
        let like = match origin {
            Origin::Like(parent) => Some(parent),
            _ => None,
        };
        self.admit_prompt(like, task).await?;
        let plan = |definitions: Arc<Definitions>| {
            let planner = self.planner(&definitions, ceiling);
            let anew = |(setup, system)| (setup, Some(system), Vec::new());
            let (setup, system, notes) = match origin {
                Origin::Named => planner.first(&*planner.agent(task)?, task).map(anew)?,
                Origin::BuiltInMain => planner.first(&config::main_agent(), task).map(anew)?,
                Origin::Like(parent) => planner
                    .like(parent, task)
                    .map(|(setup, notes)| (setup, None, notes))?,
            };
            Ok(Plan {
                run: Uuid::now_v7(),
                setup,
                ceiling: planner.ceiling.cloned(),
                prompt: Some(task.prompt.as_str().into()),
                attachments: task.attachments.clone(),
                system,
                notes,
                past: None,
                fork: None,
            })
        };
        let env = &self.port.env;
        let mut work = match plan(self.definitions().await) {
            // The file may be so new that the watcher has not spoken yet.
            Err(Error {
                code: Code::UnknownAgent | Code::UnknownSkill,
                ..
            }) => plan(env.options.config.reload().await),
            planned => planned,
        }?;
        if !task.history.is_empty() {
            let imported =
                self.admit_history((&*work.setup).into(), std::mem::take(&mut task.history));
            work.fork = Some(Box::pin(imported).await?);
        }
        if let Some(cwd) = task.cwd.clone() {
            let own = self
                .tool_caller
                .as_ref()
                .and_then(|it| it.live_view.directories.get());
            let directories = own.unwrap_or(&env.directories).clone();
            let entered = env.shared.disk.run(move || directories.enter(&cwd)).await?;
            entered.map_err(|why| Code::InvalidRequest.with(format!("cwd: {why}")))?;
        }
        Ok(work)
    }

    async fn precedents(&self, which: Precedents) -> Result<Vec<Precedent>> {
        Ok(reply_of!(self.call(Command::Precedents(which)).await?, Reply::Precedents(all) => all))
    }

    pub async fn resume(&self, id: SubagentId, mut task: Task) -> Result<Seen> {
        let last = self.precedents(Precedents::OfResume(id)).await?.remove(0);
        let setup = &last.record.setup;
        task.check_follow_up(&setup.agent)?;
        self.admit_prompt(Some(setup), &mut task).await?;
        let work = self.plan_next(last, Some(task)).await?;
        let _caller = self.port.note_caller(work.run);
        Ok(reply_of!(self.call(Command::Resume(id, work.into())).await?, Reply::One(seen) => seen))
    }

    /// Gives the main agent a prompt. Its history goes on, and so do its agent, model and thinking
    /// level unless `task` names others.
    pub async fn prompt_main(&self, task: Task) -> Result<Begun> {
        // The same words for a subagent are another task.
        let keyed = task.keyed().map(|keyed| Keyed {
            task: keyed.task ^ 1,
            ..keyed
        });
        self.continue_keyed(keyed.as_ref()).await?;
        let work = self.plan_main(task).await;
        let _caller = work.as_ref().map(|it| self.port.note_caller(it.run)).ok();
        self.call(Command::Prompt(keyed, work.into()))
            .await
            .map(Begun::from)
    }

    async fn plan_main(&self, mut task: Task) -> Result<Plan> {
        let last = self.precedents(Precedents::OfPrompt).await?.pop();
        let (last, ceiling) = last.map(|it| (it.record, it.ceiling)).unzip();
        let setup = last.as_ref().map(|last| &last.setup);
        if task.agent.is_empty() {
            task.agent = setup.map_or("main", |setup| &setup.agent).into();
        }
        if let Some(setup) = setup.filter(|setup| *setup.agent == task.agent) {
            let is_there = self.port.env.options.models.resolve(&setup.model).is_ok()
                || self
                    .planner(&*self.definitions().await, None)
                    .alias(&setup.model)
                    .is_some();
            task.model = task.model.or(is_there.then(|| setup.model.to_string()));
            task.thinking = task.thinking.or(setup.thinking);
        }
        let origin = if task.agent == "main" && task.definition.is_none() {
            Origin::BuiltInMain
        } else {
            Origin::Named
        };
        let ceiling = ceiling.transpose()?.flatten();
        if last.is_some() && !task.history.is_empty() {
            let why =
                "the main agent has a conversation, so a history needs a new session or a subagent";
            return Err(Code::InvalidRequest.with(why));
        }
        let mut work = self.plan_first(origin, ceiling.as_ref(), &mut task).await?;
        if work.setup.is_function() {
            let message = format!(
                "{} is a function, and so cannot be the main agent: spawn it",
                task.agent
            );
            return Err(Code::InvalidRequest.with(message));
        }
        let Some(last) = last.filter(|last| last.latest.has_ended()) else {
            return Ok(work);
        };
        let transcript = match (last.history.exists(), last.has_begun()) {
            (true, _) => self.read_history(&last).await,
            (false, true) => Err(Code::NotResumable.with("the history of the main agent is gone")),
            (false, false) => Ok(Transcript::default()),
        };
        let transcript = transcript.map_err(|error| match error.code {
            Code::NotResumable => error.code.with(format!("{error}; start a new session")),
            _ => error,
        })?;
        // A change to the list of agents alone is not worth the provider's cached prefix.
        let is_same =
            |system: &str| catalogue::strip(system) == catalogue::strip(&transcript.system);
        if work.system.take_if(|system| is_same(system)).is_some() {
            work.notes = self.changed_agents(&work.setup, &transcript).await;
        }
        work.past = Some(past_work(&last, transcript));
        Ok(work)
    }

    /// Giving a key again asks for its work, so that goes on if it was cut off.
    async fn continue_keyed(&self, keyed: Option<&Keyed>) -> Result<()> {
        let Some(keyed) = keyed.cloned() else {
            return Ok(());
        };
        match Box::pin(self.continue_work(Precedents::CutOffKey(keyed)))
            .await?
            .into_iter()
            .next()
        {
            // `Busy` means that another caller has just continued it.
            Some(Err(error)) if error.code != Code::Busy => Err(error),
            _ => Ok(()),
        }
    }

    /// Gives each new generation of the work that was cut off, or why it could not start.
    pub async fn continue_work(&self, which: Precedents) -> Result<Vec<Result<Seen>>> {
        let (mut works, mut callers) = (Vec::new(), Vec::new());
        for last in self.precedents(which).await? {
            let (id, is_payer) = (last.record.id, last.record.latest.payer == last.record.id);
            let work = self.plan_next(last, None).await;
            // The spans of the others lie under their parents'.
            callers.extend(
                work.iter()
                    .filter(|_| is_payer)
                    .map(|it| self.port.note_caller(it.run)),
            );
            works.push((id, work));
        }
        if works.is_empty() {
            return Ok(Vec::new());
        }
        Ok(reply_of!(self.call(Command::Continue(works)).await?, Reply::Each(begun) => begun))
    }

    /// Plans a follow-up, or without a task the continuation of work that was cut off.
    async fn plan_next(
        &self,
        Precedent { record, ceiling }: Precedent,
        task: Option<Task>,
    ) -> Result<Plan> {
        let ceiling = ceiling?;
        record.require_history()?;
        let (options, mut last) = (&self.port.env.options, Setup::clone(&record.setup));
        let follows_default = last.has_default_model || record.id == SubagentId::MAIN;
        if task.is_none() && follows_default && options.lifted.contains(&Bound::Model) {
            last.model = options.models.default_model()?.info().name.clone();
        }
        let definitions = self.definitions().await;
        let planner = self.planner(&definitions, ceiling.as_ref());
        let (setup, mut notes) = match &task {
            Some(task) => planner.amend(last, task)?,
            None => (planner.next(&last)?, Vec::new()),
        };
        let (prompt, attachments) = task
            .map(|it| (Arc::<str>::from(it.prompt), it.attachments))
            .unzip();
        let transcript = self.read_history(&record).await?;
        let input = planner.signature(&setup).zip(prompt.as_ref());
        let is_same_input = input
            .is_some_and(|(signature, prompt)| (signature.is_same)(prompt, transcript.prompt()));
        notes.extend(self.changed_agents(&setup, &transcript).await);
        Ok(Plan {
            run: Uuid::now_v7(),
            notes,
            attachments: attachments.unwrap_or_default(),
            setup,
            ceiling: planner.ceiling.cloned(),
            prompt,
            system: None,
            past: Some(PastWork {
                is_same_input,
                ..past_work(&record, transcript)
            }),
            fork: None,
        })
    }

    /// The list of agents, unless the history has it as it is now.
    async fn changed_agents(&self, setup: &Setup, transcript: &Transcript) -> Vec<String> {
        let list = self
            .planner(&*self.definitions().await, None)
            .catalogue(setup);
        Vec::from_iter(list.filter(|list| !catalogue::is_known(list, transcript)))
    }

    /// An error is for this call alone: the next one reads the store again.
    async fn read_history(&self, record: &Record) -> Result<Transcript> {
        let read = store::read_history(&*self.port.env.store, &record.history).await;
        read.map_err(|error| {
            let message = format!("the history of {} cannot be read: {error}", record.id);
            if error.code != Code::NotFound {
                return error.code.with(message);
            }
            self.port.send(ToSession::Input(Input::Unreadable(
                record.latest.run.clone(),
            )));
            Code::NotResumable.with(message + "; this may pass, if what is missing comes back")
        })
    }
}

fn past_work(record: &Record, transcript: Transcript) -> PastWork {
    PastWork {
        run: record.latest.run.clone(),
        history: record.history.clone(),
        transcript,
        is_same_input: false,
    }
}
