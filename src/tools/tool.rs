//! The interface between the turn loop and a tool.

use std::{pin::Pin, sync::Arc};

use super::ToolContext;
use crate::protocol::ToolDefinition;

/// Why a tool call failed. The model reads its message.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

/// What [`Tool::call`] returns. Write it as `Box::pin(async move { … })`.
pub type ToolFuture<'a> = Pin<Box<dyn Future<Output = Result<String, ToolError>> + Send + 'a>>;

/// Something that a model can call.
pub trait Tool: Send + Sync + 'static {
    /// What the model is told about it.
    fn definition(&self) -> Arc<ToolDefinition>;

    /// Runs one call, whose `arguments` are the JSON text that the model wrote.
    ///
    /// The future is dropped to cancel. A call is never run a second time.
    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a>;
}

impl<T: Tool + ?Sized> Tool for Arc<T> {
    fn definition(&self) -> Arc<ToolDefinition> {
        (**self).definition()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        (**self).call(cx, arguments)
    }
}
