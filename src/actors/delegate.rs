//! The two delegation tools, as translations onto [`Client`].

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde_json::Value;

use super::{Client, job::Job, session::Seen, toolbox::Offered};
use crate::{
    protocol::{
        Code, Info, Result, SubagentId, ToolDefinition, WaitFor,
        wire::{self, PAGE_BYTES, Target, flat, full},
    },
    tools::{Tool, ToolContext, ToolFuture},
};

/// The two tools through which a model delegates. Both work on the same subagents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delegation {
    /// `subagent`: batches, named agents, recursion and notices.
    #[default]
    Subagent,
    /// `pi_subagent`: one flat call and two roles, for small models.
    PiSubagent,
}

impl Delegation {
    /// What to tell a model about the tool. Pass its calls to [`Session::call`](crate::Session::call).
    pub fn definition(self) -> ToolDefinition {
        match self {
            Self::Subagent => full::definition(),
            Self::PiSubagent => flat::definition(),
        }
    }

    /// Makes a call that could wait for longer than `limit` time out then, for a client that
    /// gives up on slow calls. Any other call stays as it is.
    pub fn cap_wait(self, arguments: &mut Value, limit: Duration) {
        let wait = match self {
            Self::Subagent => match full::parse(arguments.clone(), 0) {
                Ok((_, full::Call::Join { wait, .. })) => wait.unwrap_or(Duration::MAX),
                _ => return,
            },
            Self::PiSubagent => match flat::parse(arguments.clone()) {
                Ok(flat::Call::Wait { wait, .. }) => wait,
                _ => return,
            },
        };
        if let Some(fields) = arguments.as_object_mut().filter(|_| wait > limit) {
            fields.insert("waitMs".into(), (limit.as_millis() as u64).into());
        }
    }

    /// Shrinks a reply of either tool to `max_bytes` of JSON, for a client with a tighter limit.
    /// Outputs are cut first, and say where `result` can read on.
    pub fn fit(reply: &mut Value, max_bytes: usize) {
        wire::fit(reply, max_bytes);
    }
}

/// The `subagent` tool of one generation.
pub(super) fn tool(job: Arc<Job>) -> Offered {
    Offered::own(Arc::new(Delegate(job)))
}

struct Delegate(Arc<Job>);

impl Tool for Delegate {
    fn definition(&self) -> Arc<ToolDefinition> {
        static DEFINITION: LazyLock<Arc<ToolDefinition>> =
            LazyLock::new(|| full::definition().into());
        DEFINITION.clone()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        let client = Client {
            session: self.0.session.clone(),
            caller: self.0.caller(),
            within: Some((self.0.clone(), cx.call())),
        };
        Box::pin(async move {
            let not_json =
                |error| Code::InvalidRequest.with(format!("the arguments are not JSON: {error}"));
            let reply = async {
                client
                    .full(serde_json::from_str(arguments).map_err(not_json)?)
                    .await
            };
            match reply.await {
                Ok(reply) => Ok(reply.to_string()),
                Err(error) => Err(Value::from(full::bad(None, error)).to_string().into()),
            }
        })
    }
}

fn ids(targets: &[Target]) -> Vec<SubagentId> {
    targets.iter().map(Target::id).collect()
}

/// A failed item is data, unless the whole session is gone.
fn item(target: Option<&Target>, result: Result<full::Item>) -> Result<full::Item> {
    match result {
        Err(error) if error.code != Code::Closed => Ok(full::bad(target, error)),
        result => result,
    }
}

impl Client {
    pub async fn delegate(&self, tool: Delegation, arguments: Value) -> Result<Value> {
        match tool {
            Delegation::Subagent => self.full(arguments).await,
            Delegation::PiSubagent => self.flat(flat::parse(arguments)?).await.map(Value::from),
        }
    }

    async fn full(&self, arguments: Value) -> Result<Value> {
        let (action, call) = full::parse(arguments, self.limits().await.max_tasks_per_call)?;
        let (mut items, mut timed_out) = (Vec::new(), false);
        let started = |seen: Seen| full::started(&self.info(&seen));
        let good = |seen: Seen| full::good(&self.info(&seen));
        match call {
            full::Call::Agents => {
                items.extend(self.agents().await.iter().map(|agent| full::agent(agent)))
            }
            full::Call::List {
                statuses,
                collected,
            } => {
                let wanted = |info: &Info| {
                    (statuses.is_empty() || statuses.contains(&info.status))
                        && collected.is_none_or(|c| c == info.collected)
                };
                items = full::listed(&self.subtree().await?, self.caller.id, wanted);
            }
            full::Call::Spawn(tasks) => {
                for task in tasks {
                    items.push(item(
                        None,
                        async { self.spawn(task?).await.map(started) }.await,
                    )?);
                }
            }
            full::Call::Resume(prompts) => {
                for full::Addressed { target, text } in prompts {
                    let resumed = async { text.map(|(id, prompt)| self.resume(id, prompt))?.await };
                    items.push(item(target.as_ref(), resumed.await.map(started))?);
                }
            }
            full::Call::Steer(messages) => {
                for full::Addressed { target, text } in messages {
                    let steered =
                        async { text.map(|(id, message)| self.steer(id, message))?.await };
                    items.push(item(target.as_ref(), steered.await.map(good))?);
                }
            }
            full::Call::Cancel(targets) => {
                let ended = self
                    .collect(self.cancel(ids(&targets)).await?, no_outputs)
                    .await?;
                for (target, seen) in targets.iter().zip(ended) {
                    items.push(item(Some(target), seen.map(|(info, _)| full::good(&info)))?);
                }
            }
            full::Call::Inspect(targets) => {
                let mut found = Vec::new();
                for target in &targets {
                    found.push(self.inspect(target.id()).await);
                }
                let texts = found.iter_mut().flatten();
                wire::share_out(
                    texts
                        .filter_map(|found| found.latest_text.as_mut())
                        .collect(),
                );
                for (target, found) in targets.iter().zip(found) {
                    items.push(item(Some(target), found.map(|it| full::inspected(&it)))?);
                }
            }
            full::Call::Join {
                targets,
                wait_for,
                wait,
            } => {
                let waited = self
                    .wait((!targets.is_empty()).then(|| ids(&targets)), wait_for, wait)
                    .await?;
                timed_out = waited.timed_out;
                for (index, joined) in self
                    .collect(waited.seen, wire::shares)
                    .await?
                    .into_iter()
                    .enumerate()
                {
                    let joined = joined.map(|(info, output)| {
                        full::joined(&info, output.as_deref().map(wire::page))
                    });
                    items.push(item(targets.get(index), joined)?);
                }
            }
            full::Call::Result { target, offset } => {
                let page = self.page(target.id(), offset).await;
                items.push(item(
                    Some(&target),
                    page.map(|(info, text)| full::paged(&info, offset, &text)),
                )?);
            }
            full::Call::Remove(targets) => {
                for target in &targets {
                    let removed = self.remove(target.id()).await;
                    items.push(item(
                        Some(target),
                        removed.map(|(seen, ids)| full::removed(&self.info(&seen), &ids)),
                    )?);
                }
            }
        }
        Ok(full::reply(action, items, timed_out))
    }

    async fn flat(&self, call: flat::Call) -> Result<Vec<Value>> {
        let brief = |info: &Info| flat::child(info, flat::preview(info), None);
        match call {
            flat::Call::Spawn(task) => Ok(vec![brief(&self.info(&self.spawn(*task).await?))]),
            flat::Call::Send(target, text) => {
                let seen = self.send(target.id(), text).await?;
                Ok(vec![brief(&self.info(&seen))])
            }
            flat::Call::Forget(target) => {
                let mut info = self.info(&self.remove(target.id()).await?.0);
                info.resumable = false;
                Ok(vec![flat::child(&info, None, None)])
            }
            flat::Call::Result(target, offset) => {
                let (info, text) = self.page(target.id(), offset).await?;
                let page = Some((offset, text.as_str()));
                Ok(vec![flat::child(&info, flat::preview(&info), page)])
            }
            flat::Call::List => {
                let seen = self.children().await?.into_iter().map(Ok).collect();
                let children = self.collect(seen, no_outputs).await?.into_iter();
                children.map(|child| Ok(brief(&child?.0))).collect()
            }
            flat::Call::Stop(target) => {
                let stopped = self.cancel(vec![target.id()]).await?;
                self.with_outputs(stopped).await
            }
            flat::Call::Wait {
                targets,
                wait_for,
                wait,
            } => {
                let mut ids = ids(&targets);
                if ids.is_empty() {
                    ids.extend(self.children().await?.iter().map(|seen| seen.record.id));
                }
                // One bad id refuses the whole call, and should not wait to do so.
                let now = self.wait(Some(ids.clone()), wait_for, Some(Duration::ZERO));
                now.await?
                    .seen
                    .into_iter()
                    .try_for_each(|seen| seen.map(drop))?;
                let waited = self.wait(Some(ids), wait_for, Some(wait)).await?;
                self.with_outputs(waited.seen).await
            }
        }
    }

    /// Collects children for a reply of the flat tool.
    async fn with_outputs(&self, seen: Vec<Result<Seen>>) -> Result<Vec<Value>> {
        let children = self.collect(seen, wire::shares).await?.into_iter();
        children
            .map(|child| {
                let (info, output) = child?;
                Ok(flat::child(&info, output.as_deref().map(wire::page), None))
            })
            .collect()
    }

    /// Steers an active child, or collects and resumes an ended one: exactly one of the two.
    async fn send(&self, id: SubagentId, text: String) -> Result<Seen> {
        loop {
            match self.steer(id, text.clone()).await {
                Err(error) if error.code == Code::NotRunning => {}
                Err(error)
                    if error.code == Code::Busy
                        && !self.look(id).await?.record.latest.goes_on() => {}
                steered => return steered,
            }
            let ended = self.wait(Some(vec![id]), WaitFor::All, None).await?;
            self.collect(ended.seen, no_outputs).await?;
            match self.resume(id, text.clone()).await {
                Err(error) if error.code == Code::Active => {}
                resumed => return resumed,
            }
        }
    }

    async fn page(&self, id: SubagentId, offset: usize) -> Result<(Info, String)> {
        let seen = self.look(id).await?;
        let text = self.output(&seen, offset, PAGE_BYTES).await?;
        Ok((self.info(&seen), wire::page(&text).into()))
    }
}

/// For a reply that shows no output.
fn no_outputs(lengths: &[usize]) -> Vec<usize> {
    vec![0; lengths.len()]
}
