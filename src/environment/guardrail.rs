//! The host's say over what enters a history.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::policy::{Fault, patiently};
use crate::{
    protocol::{Content, Place, Result, SessionId, read_context},
    tools::ToolError,
};

pub(crate) type Guardrail =
    Arc<dyn Fn(Passage) -> BoxFuture<'static, Result<Content, ToolError>> + Send + Sync>;

/// Something that is about to be stored and sent to a model, as a [guardrail](crate::SupervisorBuilder::guardrail) gets it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Passage {
    /// The session.
    pub session: SessionId,
    /// The agent of the subagent that it is for.
    pub agent: Arc<str>,
    /// What it is.
    pub kind: PassageKind,
    /// What it holds, as any earlier guardrails have left it.
    pub content: Content,
    pub(crate) context: Option<Arc<serde_json::Value>>,
}

/// The kinds of [`Passage`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PassageKind {
    /// The prompt of a spawn or a follow-up at any depth, or a user's message in an imported history.
    Prompt,
    /// A steering message, or an answer to a question.
    Steer,
    /// The result of a call of this tool, be it an error, and also in an imported history.
    ToolResult(Arc<str>),
}

impl Passage {
    /// A passage for the subagent at `place`. A test can call a guardrail with it.
    pub fn new(place: &Place, kind: PassageKind, content: impl Into<Content>) -> Self {
        Self {
            session: place.session.clone(),
            agent: place.agent.clone(),
            kind,
            content: content.into(),
            context: place.context.clone(),
        }
    }

    /// The [context](crate::Task::context) of the task that it is for.
    ///
    /// # Errors
    /// If there is none, or that is no `T`.
    pub fn context<T: DeserializeOwned>(&self) -> Result<T> {
        read_context(self.context.as_deref())
    }
}

/// What the guardrails make of `passage` in turn, or why nothing of it may pass.
pub(crate) async fn guard(
    guardrails: &[Guardrail],
    mut passage: Passage,
) -> Result<Content, String> {
    for guardrail in guardrails {
        let given = passage.clone();
        passage.content = match patiently(async { guardrail(given).await }).await {
            Ok(Ok(content)) => content,
            Ok(Err(why)) => return Err(format!("a guardrail refused it: {why}")),
            // What it said may quote what it was to keep out.
            Err(Fault::Panic(_)) => return Err("a guardrail panicked".into()),
            Err(Fault::Slow(limit)) => return Err(format!("a guardrail took more than {limit:?}")),
        };
    }
    Ok(passage.content)
}
