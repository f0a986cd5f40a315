//! The `delegate` tool: a spawn and a join in one call.

use std::time::Duration;

use serde_json::Value;

use crate::{
    client::Client,
    protocol::{
        Awaited, Result, millis,
        session::{Patience, SpawnJoin},
        wire,
    },
    tools::ToolContext,
};

/// What the caller of a delegation tool can do with a reply.
#[derive(Clone, Copy)]
pub struct Audience {
    /// It has the `subagent` tool, and so can join, cancel or resume a child by its id.
    pub manages_children: bool,
    pub max_bytes: usize,
    pub max_wait: Option<Duration>,
}

impl Audience {
    pub fn new(manages_children: bool) -> Self {
        Self {
            manages_children,
            // A caller without `subagent` could not read on.
            max_bytes: if manages_children {
                wire::REPLY_BYTES
            } else {
                usize::MAX
            },
            max_wait: None,
        }
    }
}

impl Client {
    /// `cx` is the tool call that this is, unless the caller is outside the tree.
    pub(super) async fn single(
        &self,
        arguments: Value,
        cx: Option<&ToolContext>,
        Audience {
            manages_children,
            max_bytes,
            max_wait,
        }: Audience,
    ) -> Result<String> {
        let task = wire::delegate::parse(arguments)?;
        // A call from outside has no id, and is known again by what it asks for.
        let call = cx.map_or_else(
            || format!("{:016x}", task.fingerprint()),
            ToolContext::call_id,
        );
        let how = SpawnJoin {
            awaited: Awaited::Delegate(call.into()),
            again: cx.is_none_or(ToolContext::is_resumed),
            patience: Patience {
                limit_ms: max_wait.map(millis::of),
                ends_at_steer: manages_children,
                ends_at_question: manages_children,
                cancels_if_abandoned: cx.is_none() && !manages_children,
            },
        };
        let child = self.spawn_and_join(task, how, max_bytes).await?;
        if cx.is_none()
            && !child.status.has_ended()
            && !(manages_children && child.question.is_some())
        {
            return Err(wire::delegate::call_again(&child, manages_children));
        }
        wire::delegate::reply(&child, manages_children, max_bytes)
    }
}
