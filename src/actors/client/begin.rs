//! Beginning generations: the slow work of planning, and of reading a history, comes before the
//! one step in which the session accepts.

use std::{io::ErrorKind, pin::pin, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::Client;
use crate::{
    actors::{
        plan::{Plan, Planner},
        session::{AwaitedSpawn, Awaiting, Seen, Work},
    },
    config::{self, Definitions},
    protocol::{
        Agent, Code, Error, Limits, Record, Result, SubagentId, Task, Transcript, catalogue,
        check_prompt,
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
    async fn plan(&self, agent: Option<&Agent>, task: &mut Task) -> Result<Work> {
        check_prompt("prompt", &task.prompt)?;
        let plan = |definitions: Arc<Definitions>| {
            let planner = self.planner(&definitions);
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

    pub async fn spawn(&self, mut task: Task) -> Result<Seen> {
        let (caller, work) = (self.caller, self.plan(None, &mut task).await);
        self.session
            .change(move |state| state.spawn(caller, task, work))
            .await
    }

    /// A spawn and the first half of a join, in one step, so that nobody can remove the subagent
    /// in between. In a full session it may wait for room first.
    pub async fn spawn_and_wait(&self, mut task: Task, how: Awaiting) -> Result<Vec<Result<Seen>>> {
        let (reply, joining) = oneshot::channel();
        let spawn = AwaitedSpawn {
            caller: self.caller,
            within: self.within.clone(),
            work: self.plan(None, &mut task).await,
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
        let give_up = async {
            tokio::select! {
                biased;
                () = time_is_up => true,
                () = self.steered(), if how.ends_at_steer => false,
            }
        };
        Ok(joining.until(give_up).await?.seen)
    }

    pub async fn resume(&self, id: SubagentId, prompt: String) -> Result<Seen> {
        let caller = self.caller;
        let record = self
            .session
            .read(move |state| state.tree.resumable(caller, id).cloned())
            .await?;
        check_prompt("prompt", &prompt)?;
        let work = self.followup(record, Some(prompt)).await?;
        self.session
            .change(move |state| state.resume(caller, id, work))
            .await
    }

    /// Gives the main agent a prompt. Its history goes on, and so do its agent, model and thinking
    /// level unless `task` names others.
    pub async fn prompt_main(&self, mut task: Task) -> Result<Seen> {
        let last = self
            .session
            .peek(|state| Ok(state.tree.get(SubagentId::MAIN).cloned()))
            .await?;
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
        let (caller, mut work) = (self.caller, self.plan(main.as_ref(), &mut task).await?);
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
        self.session
            .change(move |state| state.prompt_main(caller, work))
            .await
    }

    /// Carries on the work that was cut off: the main agent's if `main`, else the subagents'.
    ///
    /// All begin in one step, so that no parent finds a child that is about to go on ended.
    pub async fn carry_on(&self, main: bool) -> Result<Vec<Result<Seen>>> {
        let cut_off = self.session.peek(move |state| {
            let wanted = state.tree.cut_off().filter(|record| match record.id {
                SubagentId::MAIN => main && record.history.exists(),
                _ => !main,
            });
            Ok(Vec::from_iter(wanted.cloned()))
        });
        let (caller, mut works) = (self.caller, Vec::new());
        for record in cut_off.await? {
            works.push((record.id, self.followup(record, None).await));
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

    async fn followup(&self, record: Arc<Record>, prompt: Option<String>) -> Result<Work> {
        record.require_history()?;
        let plan = self
            .planner(&*self.definitions().await)
            .next(&record.setup)?;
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
