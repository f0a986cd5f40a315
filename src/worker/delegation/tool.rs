//! The delegation tools, as a model or a host calls them.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde::Serialize;
use serde_json::Value;

use super::single::Audience;
use crate::{
    client::Client,
    environment::{CallEffect, Offered},
    protocol::{DELEGATE_TOOL, Result, SUBAGENT_TOOL, ToolDefinition, wire},
    tools::{Tool, ToolContext, ToolFuture},
    worker::run::Run,
};

/// The tools through which a model delegates. All work on the same subagents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delegation {
    /// `subagent`: background work, batches, steering, follow-ups and notices.
    #[default]
    Subagent,
    /// `pi_subagent`: one flat call and two roles.
    PiSubagent,
    /// `delegate`: starts one subagent, waits for it and gives its output as plain text. It takes
    /// the fewest requests, and small models can use it.
    Delegate,
}

impl Delegation {
    /// What a model calls the tool.
    pub fn name(self) -> &'static str {
        match self {
            Self::Subagent => SUBAGENT_TOOL,
            Self::PiSubagent => "pi_subagent",
            Self::Delegate => DELEGATE_TOOL,
        }
    }

    /// What to tell a model about the tool. [`Offer::definitions`](crate::Offer::definitions) adds
    /// the agents that a session has.
    pub fn definition(self) -> ToolDefinition {
        self.definition_with(true)
    }

    pub(crate) fn definition_with(self, has_scout: bool) -> ToolDefinition {
        match self {
            Self::Delegate => wire::delegate::definition(has_scout),
            Self::Subagent => wire::full::definition(),
            Self::PiSubagent => wire::flat::definition(),
        }
    }

    /// Makes a join that could wait for longer than `limit` time out then, for a client that
    /// gives up on slow calls. Any other call stays as it is.
    pub fn cap_wait(self, arguments: &mut Value, limit: Duration) {
        let wait = match self {
            Self::Delegate => return,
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

    /// Shrinks a reply of `subagent` or `pi_subagent` to `max_bytes` of JSON, for a client with a tighter limit.
    /// Outputs are cut first, and say where `result` can read on.
    pub fn fit(reply: &mut Value, max_bytes: usize) {
        wire::fit(reply, max_bytes);
    }
}

/// The delegation tools of one generation.
pub fn tools(run: &Arc<Run>) -> impl Iterator<Item = Offered> {
    type Definitions = [(Delegation, Arc<ToolDefinition>); 2];
    static DEFINITIONS: LazyLock<[Definitions; 2]> = LazyLock::new(|| {
        let tools = [Delegation::Delegate, Delegation::Subagent];
        [true, false].map(|has_scout| tools.map(|it| (it, it.definition_with(has_scout).into())))
    });
    let definitions = &DEFINITIONS[usize::from(run.port.env.options.lacks_built_in_agents)];
    let own = definitions
        .iter()
        .filter(|(tool, _)| run.setup.has_tool(tool.name()));
    own.map(|(tool, definition)| Offered {
        effect: match tool {
            Delegation::Delegate => |_| CallEffect::Waits,
            _ => effect_of_action,
        },
        ..Offered::own(Arc::new(DelegationTool {
            run: run.clone(),
            tool: *tool,
            definition: definition.clone(),
        }))
    })
}

fn effect_of_action(arguments: &str) -> CallEffect {
    match serde_json::from_str(arguments).map(|json| wire::full::parse(json, 0)) {
        Ok(Ok((_, wire::full::Call::Join { .. }))) => CallEffect::Waits,
        _ => CallEffect::Manages,
    }
}

struct DelegationTool {
    run: Arc<Run>,
    tool: Delegation,
    definition: Arc<ToolDefinition>,
}

impl Tool for DelegationTool {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.definition.clone()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        let client = self.run.client(cx.call());
        Box::pin(async move {
            let arguments = wire::json(arguments);
            if self.tool == Delegation::Delegate {
                let audience = Audience::new(self.run.setup.manages_children());
                return Ok(client.single(arguments?, Some(&cx), audience).await?);
            }
            match async { client.full(arguments?).await }.await {
                Ok(reply) => Ok(serde_json::to_string(&reply)?),
                Err(error) => {
                    Err(serde_json::to_string(&wire::full::reply::bad(None, error))?.into())
                }
            }
        })
    }
}

impl Client {
    pub(crate) async fn delegate(
        &self,
        tool: Delegation,
        arguments: Value,
        audience: Audience,
    ) -> Result<impl Serialize + use<>> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum AnyReply {
            Full(wire::full::reply::ActionReply),
            Flat(Vec<Value>),
            Text(String),
        }
        Ok(match tool {
            Delegation::Delegate => AnyReply::Text(self.single(arguments, None, audience).await?),
            Delegation::Subagent => AnyReply::Full(self.full(arguments).await?),
            Delegation::PiSubagent => {
                AnyReply::Flat(self.flat(wire::flat::parse(arguments)?).await?)
            }
        })
    }
}
