//! The two delegation tools, as translations onto [`Client`].

mod flat;
mod full;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde::Serialize;
use serde_json::Value;

use super::{Client, job::Job, toolbox::Offered};
use crate::{
    protocol::{
        Code, Info, Result, SubagentId, ToolDefinition,
        wire::{self, PAGE_BYTES, Target},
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
            Self::Subagent => wire::full::definition(),
            Self::PiSubagent => wire::flat::definition(),
        }
    }

    /// Makes a call that could wait for longer than `limit` time out then, for a client that
    /// gives up on slow calls. Any other call stays as it is.
    pub fn cap_wait(self, arguments: &mut Value, limit: Duration) {
        let wait = match self {
            Self::Subagent => match wire::full::parse(arguments.clone(), 0) {
                Ok((_, wire::full::Call::Join { wait, .. })) => wait.unwrap_or(Duration::MAX),
                _ => return,
            },
            Self::PiSubagent => match wire::flat::parse(arguments.clone()) {
                Ok(wire::flat::Call::Wait { wait, .. }) => wait,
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
            LazyLock::new(|| wire::full::definition().into());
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
                Ok(reply) => Ok(serde_json::to_string(&reply)?),
                Err(error) => {
                    Err(serde_json::to_string(&wire::full::reply::bad(None, error))?.into())
                }
            }
        })
    }
}

fn ids(targets: &[Target]) -> Vec<SubagentId> {
    targets.iter().map(Target::id).collect()
}

impl Client {
    pub async fn delegate(
        &self,
        tool: Delegation,
        arguments: Value,
    ) -> Result<impl Serialize + use<>> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Reply {
            Full(wire::full::reply::Reply),
            Flat(Vec<Value>),
        }
        Ok(match tool {
            Delegation::Subagent => Reply::Full(self.full(arguments).await?),
            Delegation::PiSubagent => Reply::Flat(self.flat(wire::flat::parse(arguments)?).await?),
        })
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
