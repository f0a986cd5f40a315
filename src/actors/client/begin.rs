//! Beginning generations: the slow work of planning, and of reading a history, comes before the
//! one step in which the session accepts.

use std::{io::ErrorKind, pin::pin, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::Client;
use crate::{
    actors::{
        plan::{Plan, Planner},
        session::{AwaitedSpawn, Awaiting, Begun, Seen, Work},
    },
    config::{self, Definitions},
    protocol::{
        Agent, Bound, Bounds, Code, Error, Keyed, KnownKey, Limits, Record, Report, Result, Setup,
        SubagentId, Task, Transcript, catalogue, check_prompt,
    },
    store::run,
};

impl Client {
    fn planner<'a>(&'a self, definitions: &'a Definitions) -> Planner<'a> {
        let parent = self.within.as_ref().map(|(job, _)| &*job.plan.setup);
        Planner {
            env: &self.session.env,
            definitions,
            parent,
            is_main: parent.is_some() && self.caller.id == SubagentId::MAIN,
            ceiling: self
                .within
                .as_ref()
                .and_then(|(job, _)| job.plan.ceiling.as_ref()),
        }
    }

    async fn definitions(&self) -> Arc<Definitions> {
        self.session.env.options.config.current().await
    }

    pub async fn limits(&self) -> Limits {
        match self.session.env.options.limits {
            Some(limits) => limits,
            None => self.definitions().await.settings.runtime,
        }
    }

    pub async fn agents(&self) -> Vec<Arc<Agent>> {
        self.planner(&*self.definitions().await).agents()
    }

    /// Plans a first generation of `agent`, or of the one that the task names.
    async fn plan(
        &self,
        agent: Option<&Agent>,
        ceiling: Option<&Arc<Bounds>>,
        task: &mut Task,
    ) -> Result<Work> {
        check_prompt("prompt", &task.prompt)?;
        let plan = |definitions: Arc<Definitions>| {
            let mut planner = self.planner(&definitions);
            planner.ceiling = ceiling.or(planner.ceiling);
            match agent {
                Some(agent) => planner.first(agent, task),
                None => planner.first(&*planner.agent(task)?, task),
            }
        };
        let env = &self.session.env;
        let (plan, system) = match plan(self.definitions().await) {
            // The file may be so new that the watcher has not spoken yet.
            Err(Error {
                code: Code::UnknownAgent | Code::UnknownSkill,
                ..
            }) => plan(env.options.config.reload().await),
            planned => planned,
        }?;
        if let Some(cwd) = task.cwd.clone() {
            let own = self.within.as_ref().and_then(|(job, _)| job.site.get());
            let site = own.unwrap_or(&env.site).clone();
            let entered = env.shared.disk.run(move || site.enter(&cwd)).await?;
            entered.map_err(|why| Code::InvalidRequest.with(format!("cwd: {why}")))?;
        }
        let prompt = Some(std::mem::take(&mut task.prompt));
        Ok(Work {
            plan,
            prompt,
            system: Some(system),
            history: None,
            notes: Vec::new(),
        })
    }

    /// For a task without a key.
    pub async fn spawn(&self, task: Task) -> Result<Seen> {
        match self.spawn_once(task).await? {
            Begun::OnRecord(seen) => Ok(seen),
            Begun::Earlier(..) => unreachable!("only a key knows of earlier work"),
        }
    }

    pub async fn spawn_once(&self, mut task: Task) -> Result<Begun<Seen>> {
        self.continue_keyed(task.keyed()).await?;
        let (caller, keyed, work) = (
            self.caller,
            task.keyed(),
            self.plan(None, None, &mut task).await,
        );
        self.session
            .change(move |state| state.spawn(caller, task, keyed, work))
            .await
    }

    /// Spawns and joins, in one step so that nobody can remove the subagent in between, and reads
    /// up to `max_bytes` of the output. In a full session it may wait for room first.
    pub async fn spawn_and_join(
        &self,
        mut task: Task,
        how: Awaiting,
        max_bytes: usize,
    ) -> Result<Report> {
        self.continue_keyed(task.keyed()).await?;
        let (reply, joining) = oneshot::channel();
        let spawn = AwaitedSpawn {
            caller: self.caller,
            within: self.within.clone(),
            keyed: task.keyed(),
            work: self.plan(None, None, &mut task).await,
            task,
            how,
            reply,
        };
        let asked = self.session.peek(move |state| {
            state.spawn_and_join(spawn);
            Ok(())
        });
        asked.await?;
        let mut time_is_up = pin!(tokio::time::sleep(how.max_wait.unwrap_or(Duration::MAX)));
        let joining = tokio::select! {
            biased;
            joining = joining => joining.map_err(|_| self.session.closed())??,
            () = &mut time_is_up => return Err(Code::Busy.with("the session is full: try again")),
        };
        let joining = match joining {
            Begun::OnRecord(joining) => joining,
            Begun::Earlier(key, report) => return self.earlier_report(key, report).await,
        };
        let give_up = async {
            tokio::select! {
                biased;
                () = time_is_up => true,
                () = self.steered(), if how.ends_at_steer => false,
            }
        };
        let seen = joining.until(give_up).await?.seen;
        self.collect(seen, |_| vec![max_bytes]).await?.remove(0)
    }

    pub async fn resume(&self, id: SubagentId, prompt: String) -> Result<Seen> {
        let caller = self.caller;
        let record = self
            .session
            .read(move |state| state.tree.resumable(caller, id).cloned())
            .await?;
        check_prompt("prompt", &prompt)?;
        let work = self.followup(record, Some(prompt), None).await?;
        self.session
            .change(move |state| state.resume(caller, id, work))
            .await
    }

    /// Gives the main agent a prompt. Its history goes on, and so do its agent, model and thinking
    /// level unless `task` names others.
    pub async fn prompt_main(&self, task: Task) -> Result<Begun<Seen>> {
        // The same words for a subagent are another task.
        let keyed = task.keyed().map(|keyed| Keyed {
            task: keyed.task ^ 1,
            ..keyed
        });
        self.continue_keyed(keyed.clone()).await?;
        let (caller, work) = (self.caller, self.plan_main(task).await);
        self.session
            .change(move |state| state.prompt_main(caller, keyed, work))
            .await
    }

    async fn plan_main(&self, mut task: Task) -> Result<Work> {
        let last = self.session.peek(|state| {
            let last = state.tree.get(SubagentId::MAIN).cloned();
            // Where the rest of the tree has been continued, this prompt is how the main agent goes on.
            let cut_off = last
                .as_ref()
                .filter(|it| state.has_continued && it.latest.is_cut_off());
            let had = cut_off.map(|it| state.tree.bounds_before(it, &state.bounds));
            let ceiling = had.map(|had| had.continued(&state.bounds, &state.me.env.options.lifted));
            Ok((last, ceiling.transpose()?.map(Arc::new)))
        });
        let (last, ceiling) = last.await?;
        let setup = last.as_ref().map(|last| &last.setup);
        if task.agent.is_empty() {
            task.agent = setup.map_or("main", |setup| &setup.agent).into();
        }
        if let Some(setup) = setup.filter(|setup| *setup.agent == task.agent) {
            let is_there = self
                .session
                .env
                .options
                .models
                .resolve(&setup.model)
                .is_ok();
            task.model = task.model.or(is_there.then(|| setup.model.to_string()));
            task.thinking = task.thinking.or(setup.thinking);
        }
        let main = (task.agent == "main").then(config::main_agent);
        let mut work = self
            .plan(main.as_ref(), ceiling.as_ref(), &mut task)
            .await?;
        if let Some(last) = last.filter(|last| last.latest.has_ended()) {
            let transcript = if last.history.exists() {
                self.history(&last).await?
            } else if last.has_begun() {
                let message = "the history of the main agent is gone: start a new session";
                return Err(Code::NotResumable.with(message));
            } else {
                Transcript::default()
            };
            // A change to the list of agents alone is not worth the provider's cached prefix.
            let is_same =
                |system: &str| catalogue::strip(system) == catalogue::strip(&transcript.system);
            if work.system.take_if(|system| is_same(system)).is_some() {
                work.notes = self.changed_agents(&work.plan, &transcript).await;
            }
            work.history = Some((transcript, last));
        }
        Ok(work)
    }

    /// Giving a key again asks for its work, so that goes on if it was cut off.
    async fn continue_keyed(&self, keyed: Option<Keyed>) -> Result<()> {
        let Some(keyed) = keyed else {
            return Ok(());
        };
        let cut_off = self.session.peek(move |state| {
            Ok(match state.tree.keys.find(&keyed) {
                Ok(Some(KnownKey::OnRecord(id))) => state
                    .tree
                    .get(id)
                    .filter(|it| it.latest.is_cut_off())
                    .map(|it| it.id),
                _ => None,
            })
        });
        let Some(id) = cut_off.await? else {
            return Ok(());
        };
        match Box::pin(self.carry_on(Some(id))).await?.into_iter().next() {
            // `Busy` means that another caller has just continued it.
            Some(Err(error)) if error.code != Code::Busy => Err(error),
            _ => Ok(()),
        }
    }

    /// Carries on the work that was cut off: that which draws on the outside prompt of `payer`, or
    /// without one that of all subagents.
    ///
    /// All begin in one step, so that no parent finds a child that is about to go on ended.
    pub async fn carry_on(&self, payer: Option<SubagentId>) -> Result<Vec<Result<Seen>>> {
        const MAIN: SubagentId = SubagentId::MAIN;
        let cut_off = self.session.peek(move |state| {
            state.has_continued |= payer.is_none();
            let agent = state.tree.get(MAIN);
            let can_go_on = agent.is_some_and(|it| it.latest.is_cut_off() && it.history.exists());
            // Its children work in its folder or worktree, which only its own generation sets up.
            let has_own_site = agent.is_some_and(|it| it.setup.worktree || it.setup.cwd.is_some());
            let wanted = state
                .tree
                .cut_off()
                .filter(|record| match record.latest.payer {
                    other if payer.is_some_and(|payer| payer != other) => false,
                    MAIN if payer.is_some() => can_go_on,
                    MAIN => record.id != MAIN && !has_own_site,
                    _ => true,
                });
            let had = |record: &Arc<Record>| {
                (
                    record.clone(),
                    state.tree.bounds_before(record, &state.bounds),
                )
            };
            Ok((Vec::from_iter(wanted.map(had)), state.bounds.clone()))
        });
        let ((cut_off, now), lifted) = (cut_off.await?, &self.session.env.options.lifted);
        let (caller, mut works) = (self.caller, Vec::new());
        for (record, had) in cut_off {
            let id = record.id;
            let work = async {
                let ceiling = had
                    .continued(&now, lifted)
                    .map_err(|it| it.code.with(format!("{id} cannot go on: {it}")))?;
                self.followup(record, None, Some(&ceiling.into())).await
            };
            works.push((id, work.await));
        }
        self.session
            .change(move |state| {
                let begun = works
                    .into_iter()
                    .map(|(id, work)| state.carry_on(caller, id, work?));
                let parent_moved_on = |begun: &Result<Seen>| {
                    begun
                        .as_ref()
                        .is_err_and(|error| error.code == Code::NotRunning)
                };
                Ok(begun.filter(|begun| !parent_moved_on(begun)).collect())
            })
            .await
    }

    async fn followup(
        &self,
        record: Arc<Record>,
        prompt: Option<String>,
        ceiling: Option<&Arc<Bounds>>,
    ) -> Result<Work> {
        record.require_history()?;
        let definitions = self.definitions().await;
        let mut planner = self.planner(&definitions);
        planner.ceiling = ceiling.or(planner.ceiling);
        let (options, mut last) = (&self.session.env.options, Setup::clone(&record.setup));
        if prompt.is_none()
            && options.lifted.contains(&Bound::Model)
            && (last.has_default_model || record.id == SubagentId::MAIN)
        {
            last.model = options.models.default_model()?.info().name.clone();
        }
        let plan = planner.next(&last)?;
        let transcript = self.history(&record).await?;
        Ok(Work {
            notes: self.changed_agents(&plan, &transcript).await,
            plan,
            prompt,
            system: None,
            history: Some((transcript, record)),
        })
    }

    /// The list of agents, unless the history has it as it is now.
    async fn changed_agents(&self, plan: &Plan, transcript: &Transcript) -> Vec<String> {
        let list = self
            .planner(&*self.definitions().await)
            .catalogue(&plan.setup);
        Vec::from_iter(list.filter(|list| !catalogue::is_known(list, transcript)))
    }

    async fn history(&self, record: &Arc<Record>) -> Result<Transcript> {
        let (shared, history) = (self.session.env.shared.clone(), record.history.clone());
        let wanted = record.clone();
        let inline = self
            .session
            .peek(move |state| Ok(state.inline_checkpoint(&wanted.history)))
            .await?;
        let in_memory = inline.is_some() && history.logs.is_empty();
        let load = move || run::load(shared.storage.as_deref(), inline, &history);
        let loaded = if in_memory {
            load()
        } else {
            self.session.env.shared.disk.run(load).await?
        };
        loaded.map_err(|error| {
            let (id, run) = (record.id, record.latest.run.clone());
            // Any other error, such as too many open files, may pass.
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) {
                self.session
                    .tell(move |state| state.rules().lose_history(id, &run));
            }
            Code::NotResumable.with(format!("the history of {id} cannot be read: {error}"))
        })
    }
}
