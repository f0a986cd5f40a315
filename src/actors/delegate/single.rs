//! The `delegate` tool: a spawn and a join in one call.

use serde_json::Value;

use crate::{
    actors::{Client, session::Awaiting},
    protocol::{Awaited, Result, wire},
    tools::ToolContext,
};

/// What the caller of a delegation tool can do with a reply.
#[derive(Clone, Copy)]
pub struct Audience {
    /// It has the `subagent` tool, and so can join, cancel or resume a child by its id.
    pub manages_children: bool,
    pub max_bytes: usize,
}

impl Audience {
    pub fn new(manages_children: bool) -> Self {
        Self {
            manages_children,
            max_bytes: wire::REPLY_BYTES,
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
        }: Audience,
    ) -> Result<String> {
        let mut task = wire::delegate::parse(arguments)?;
        let call = cx.map_or_else(|| uuid::Uuid::now_v7().to_string(), ToolContext::call_id);
        task.awaited = Some(Awaited::Delegate(call.into()));
        let how = Awaiting {
            again: cx.is_some_and(ToolContext::is_resumed),
            ends_at_steer: manages_children,
            cancels_if_abandoned: cx.is_none() && !manages_children,
        };
        let seen = self.spawn_and_wait(task, how).await?;
        let child = self.collect(seen, |_| vec![max_bytes]).await?.remove(0)?;
        wire::delegate::reply(&child, manages_children, max_bytes)
    }
}
