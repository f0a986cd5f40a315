//! The typed API, for one caller. The public handles and both tools are translations of it.

use std::{future::pending, io::ErrorKind, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};

use super::{
    Subscription,
    job::Job,
    opening,
    plan::Planner,
    session::{Bound, Seen, SessionRef, State, Work},
};
use crate::{
    config::{self, Definitions},
    protocol::{
        Access, Agent, Caller, Code, Error, Event, Info, Inspection, Limits, Notice, Party, Record,
        Result, Saved, Snapshot, SubagentId, Task, Transcript, Usage, WaitFor, check_prompt, text,
    },
    store::{Lease, run},
};

#[derive(Clone)]
pub struct Client {
    pub session: SessionRef,
    pub caller: Caller,
    /// The generation and the tool call that this is, unless it is from outside.
    pub(super) within: Option<(Arc<Job>, u32)>,
}

/// The generations that a join was bound to, as they stood when its wait was over.
pub struct Waited {
    pub seen: Vec<Result<Seen>>,
    pub timed_out: bool,
}

impl Client {
    pub fn outside(session: SessionRef, party: Party) -> Self {
        Self {
            session,
            caller: Caller::outside(party),
            within: None,
        }
    }

    fn call(&self) -> Option<u32> {
        self.within.as_ref().map(|(_, call)| *call)
    }

    pub fn info(&self, seen: &Seen) -> Info {
        let env = &self.session.env;
        seen.record.info(
            seen.depth,
            self.caller,
            env.shared.clock.now(),
            env.storage(),
        )
    }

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
        })
    }

    pub async fn spawn(&self, mut task: Task) -> Result<Seen> {
        let (caller, work) = (self.caller, self.plan(None, &mut task).await?);
        self.session
            .change(move |state| state.spawn(caller, task, work))
            .await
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

    /// Gives the main agent a prompt. Its history goes on, with the agent and model of `task`.
    pub async fn prompt_main(&self, mut task: Task) -> Result<Seen> {
        let main = (task.agent == "main").then(config::main_agent);
        let (caller, mut work) = (self.caller, self.plan(main.as_ref(), &mut task).await?);
        let last = self
            .session
            .peek(|state| Ok(state.tree.get(SubagentId::MAIN).cloned()))
            .await?;
        if let Some(last) = last.filter(|last| last.latest.has_ended()) {
            let transcript = match last.history.exists() {
                true => self.history(&last).await?,
                false => Transcript::default(),
            };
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
            let wanted = state
                .tree
                .cut_off()
                .filter(|record| (record.id == SubagentId::MAIN) == main);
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
                Ok(begun
                    .filter(|begun| {
                        !matches!(
                            begun,
                            Err(Error {
                                code: Code::NotRunning,
                                ..
                            })
                        )
                    })
                    .collect())
            })
            .await
    }

    async fn followup(&self, record: Arc<Record>, prompt: Option<String>) -> Result<Work> {
        let plan = self
            .planner(&*self.definitions().await)
            .next(&record.setup)?;
        let history = Some((self.history(&record).await?, record));
        Ok(Work {
            plan,
            prompt,
            system: None,
            history,
        })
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

    pub async fn steer(&self, id: SubagentId, message: String) -> Result<Seen> {
        let caller = self.caller;
        self.session
            .change(move |state| state.steer(caller, id, &message))
            .await
    }

    /// Stops them all in one step, and waits until they have ended. Follow it with `collect`.
    pub async fn cancel(&self, ids: Vec<SubagentId>) -> Result<Vec<Result<Seen>>> {
        let caller = self.caller;
        let bound = self.session.peek(move |state| {
            let cancel = |id| {
                state
                    .rules()
                    .cancel(caller, id)
                    .and_then(|()| state.bind(caller, id, Access::Cancel))
            };
            Ok(ids.into_iter().map(cancel).collect())
        });
        Ok(self
            .until(bound.await?, WaitFor::All, pending())
            .await?
            .seen)
    }

    /// The first half of a join, which changes nothing. Follow it with `collect`.
    ///
    /// Without `ids` it is for the direct children that the caller has not collected.
    pub async fn wait(
        &self,
        ids: Option<Vec<SubagentId>>,
        wait_for: WaitFor,
        limit: Option<Duration>,
    ) -> Result<Waited> {
        let (caller, within) = (self.caller, self.within.clone());
        let bound = self.session.peek(move |state| {
            let ids = ids.unwrap_or_else(|| {
                let uncollected = state
                    .tree
                    .children(caller.id)
                    .filter(|child| !child.collected_by(caller));
                uncollected.map(|child| child.id).collect()
            });
            let bound: Vec<_> = ids
                .into_iter()
                .map(|id| state.bind(caller, id, Access::Own))
                .collect();
            if let Some((job, call)) = within.filter(|_| limit != Some(Duration::ZERO)) {
                state.awaits_children(&job, call, &bound, wait_for);
            }
            Ok(bound)
        });
        let time_is_up = async {
            match limit {
                Some(Duration::ZERO) => {}
                Some(limit) => tokio::time::sleep(limit).await,
                None => pending().await,
            }
        };
        let steered = async {
            match &self.within {
                Some((job, _)) => drop(
                    job.signals
                        .subscribe()
                        .wait_for(|signals| signals.interrupt())
                        .await,
                ),
                None => pending().await,
            }
        };
        let give_up = async {
            tokio::select! {
                biased;
                () = time_is_up => true,
                () = steered => false,
            }
        };
        self.until(bound.await?, wait_for, give_up).await
    }

    /// Waits for the ends of `bound`, or until `give_up`, which says whether time ran out.
    async fn until(
        &self,
        bound: Vec<Result<Bound>>,
        wait_for: WaitFor,
        give_up: impl Future<Output = bool>,
    ) -> Result<Waited> {
        let (mut seen, mut ends, mut any_ended) = (Vec::new(), FuturesUnordered::new(), false);
        for (index, bound) in bound.into_iter().enumerate() {
            seen.push(bound.map(|bound| {
                any_ended |= bound.end.is_none();
                ends.extend(bound.end.map(|end| async move { (index, end.await) }));
                bound.seen
            }));
        }
        let mut give_up = std::pin::pin!(give_up);
        loop {
            let satisfied = any_ended && wait_for == WaitFor::Any;
            // Even a satisfied join takes the ends that have already come.
            let (index, end) = tokio::select! {
                biased;
                next = ends.next() => match next {
                    Some(next) => next,
                    None => return Ok(Waited { seen, timed_out: false }),
                },
                () = async {}, if satisfied => return Ok(Waited { seen, timed_out: false }),
                timed_out = &mut give_up => return Ok(Waited { seen, timed_out }),
            };
            seen[index] = Ok(end.map_err(|_| self.session.closed())?);
            any_ended = true;
        }
    }

    /// The second half of a join or a cancel: reads the outputs of those that have ended, and then
    /// sets their receipts, so that a call which is abandoned meanwhile collects nothing.
    ///
    /// `shares` turns the lengths of the outputs into how much to read of each.
    pub async fn collect(
        &self,
        mut seen: Vec<Result<Seen>>,
        shares: impl FnOnce(&[usize]) -> Vec<usize>,
    ) -> Result<Vec<Result<(Info, Option<String>)>>> {
        let ended: Vec<_> = seen
            .iter()
            .map(|seen| {
                seen.as_ref()
                    .ok()
                    .filter(|seen| seen.record.latest.has_ended())
            })
            .collect();
        let lengths: Vec<_> = ended
            .iter()
            .map(|seen| seen.map_or(0, |seen| seen.record.latest.output_bytes))
            .collect();
        let mut outputs = Vec::new();
        for (seen, share) in ended.into_iter().zip(shares(&lengths)) {
            outputs.push(match seen {
                Some(seen) => self.output_start(seen, share).await,
                None => None,
            });
        }
        let (caller, call) = (self.caller, self.call());
        let uncollected = seen.clone();
        let collected = self.session.call(move |state, reply| {
            seen.iter_mut()
                .flatten()
                .for_each(|seen| state.collect(caller, call, seen));
            state.reply_if_written(reply, seen);
        });
        // Results are handed over without receipts while the journal fails, or if the session has
        // closed since they ended.
        let collected = match collected.await {
            Ok(Some(collected)) => collected,
            Err(error) if !self.session.has_closed_cleanly() => return Err(error),
            _ => uncollected,
        };
        let collected = collected.into_iter().zip(outputs);
        Ok(collected
            .map(|(seen, output)| Ok((self.info(&seen?), output)))
            .collect())
    }

    /// Up to `max_bytes` of an output from `offset`, cut between characters.
    pub async fn output(&self, seen: &Seen, offset: usize, max_bytes: usize) -> Result<String> {
        let (latest, id) = (&seen.record.latest, seen.record.id);
        let total = latest.output_bytes;
        let bad_offset = || {
            Code::InvalidRequest.with(format!("{id} has {total} bytes of output, and no character begins at {offset}: use a `nextOffset`"))
        };
        let end = total.min(offset.saturating_add(max_bytes));
        let in_memory = seen
            .output
            .as_deref()
            .or(latest.preview.as_deref())
            .unwrap_or_default();
        if offset > total {
            return Err(bad_offset());
        } else if end <= in_memory.len() {
            let rest = in_memory.get(offset..).ok_or_else(bad_offset)?;
            return Ok(text::head(rest, max_bytes).into());
        }
        let (shared, info) = (self.session.env.shared.clone(), self.info(seen));
        let read = move || {
            Some(run::output(
                shared.storage.as_deref()?,
                &info,
                offset,
                max_bytes,
            ))
        };
        let bytes = self.session.env.shared.disk.run(read).await?;
        let lost =
            |why: String| Code::Archive.with(format!("the output of {id} cannot be read: {why}"));
        let bytes =
            bytes.ok_or_else(|| lost("it is in an archive, and this session has none".into()))?;
        let bytes = bytes.map_err(|error| lost(error.to_string()))?;
        match bytes.utf8_chunks().next().map(|chunk| chunk.valid()) {
            Some("") => Err(bad_offset()),
            text => Ok(text.unwrap_or_default().into()),
        }
    }

    /// The start of an output, or its preview if the archive has lost it. `None` if it has none.
    async fn output_start(&self, seen: &Seen, max_bytes: usize) -> Option<String> {
        let preview = seen.record.latest.preview.as_deref()?;
        let output = self.output(seen, 0, max_bytes).await;
        Some(output.unwrap_or_else(|_| text::head(preview, max_bytes).into()))
    }

    pub async fn look(&self, id: SubagentId) -> Result<Seen> {
        let caller = self.caller;
        self.session.read(move |state| state.look(caller, id)).await
    }

    pub async fn inspect(&self, id: SubagentId) -> Result<Inspection> {
        let (caller, call) = (self.caller, self.call());
        self.session
            .read(move |state| state.inspect(caller, call, id))
            .await
    }

    pub async fn remove(&self, id: SubagentId) -> Result<(Seen, Vec<SubagentId>)> {
        let caller = self.caller;
        self.session
            .change(move |state| state.remove(caller, id))
            .await
    }

    /// The caller's direct children.
    pub async fn children(&self) -> Result<Vec<Seen>> {
        let id = self.caller.id;
        self.session
            .read(move |state| {
                Ok(state
                    .tree
                    .children(id)
                    .map(|child| state.seen(child))
                    .collect())
            })
            .await
    }

    /// The caller's whole subtree, depth first.
    pub async fn subtree(&self) -> Result<Vec<Info>> {
        let id = self.caller.id;
        let subtree = self
            .session
            .read(move |state| Ok(state.subtree(id)))
            .await?;
        Ok(subtree.iter().map(|seen| self.info(seen)).collect())
    }

    pub async fn subscribe(&self) -> Result<(Vec<Info>, Subscription<Arc<Event>>)> {
        let subscribed = self.session.read(|state| {
            let main = state
                .tree
                .get(SubagentId::MAIN)
                .map(|main| state.seen(main));
            Ok((main, state.subtree(SubagentId::MAIN), state.subscribe()))
        });
        let (main, subtree, events) = subscribed.await?;
        Ok((
            main.iter()
                .chain(&subtree)
                .map(|seen| self.info(seen))
                .collect(),
            events,
        ))
    }

    pub async fn notices(&self) -> Result<Vec<Notice>> {
        let caller = self.caller;
        self.session
            .change(move |state| Ok(state.rules().take_notices(caller, true)))
            .await
    }

    pub async fn stop(&self) -> Result<()> {
        let stop = |state: &mut State| {
            state.rules().shut_down("its session was stopped");
            Ok(())
        };
        self.session.peek(stop).await
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.session.read(|state| Ok(state.tree.usage())).await
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.session.change(|state| Ok(state.snapshot())).await
    }

    pub async fn restore(&self, mut snapshot: Snapshot) -> Result<()> {
        let session = self.session.clone();
        let settled = self.session.env.shared.disk.run(move || {
            let env = &session.env;
            let own_folder = env
                .storage()
                .and_then(|storage| Lease::share(&storage.join(env.id.as_str())).ok());
            let (_, leases) = opening::settle(env, &mut snapshot, Saved::Unchanged);
            (snapshot, leases, own_folder)
        });
        let (snapshot, leases, own_folder) = settled.await?;
        self.session
            .call(move |state, reply| state.restore(snapshot, leases, own_folder, reply))
            .await
    }
}
