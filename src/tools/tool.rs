//! The interface between a worker and a tool.

use std::{pin::Pin, sync::Arc};

use super::{ToolContext, ToolError};
use crate::protocol::ToolDefinition;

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

    /// Whether a call may change what other calls see. If so, it runs after the calls that the model
    /// wrote before it in the same reply, and before those after it. Other calls run side by side.
    fn changes_things(&self) -> bool {
        false
    }

    /// The most bytes of a result's text that reach the model. `None` is 50 KiB or 2,000 lines.
    fn max_output_bytes(&self) -> Option<usize> {
        None
    }

    /// This tool, with its own [limit](Self::max_output_bytes) on a result.
    fn output_limit(self, bytes: usize) -> Limited<Self>
    where
        Self: Sized,
    {
        Limited(self, bytes)
    }

    /// This tool, marked as one that [changes things](Self::changes_things).
    ///
    /// ```
    /// use subagent::{tool_fn, tools::Tool};
    ///
    /// let refund = tool_fn("refund", "Refund the order.", |_, (): ()| async { Ok("done") }).in_order();
    /// assert!(refund.changes_things());
    /// ```
    fn in_order(self) -> InOrder<Self>
    where
        Self: Sized,
    {
        InOrder(self)
    }
}

/// What [`Tool::in_order`] returns.
#[derive(Debug)]
pub struct InOrder<T>(T);

impl<T: Tool> Tool for InOrder<T> {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.0.definition()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        self.0.call(cx, arguments)
    }

    fn changes_things(&self) -> bool {
        true
    }

    fn max_output_bytes(&self) -> Option<usize> {
        self.0.max_output_bytes()
    }
}

/// What [`Tool::output_limit`] returns.
#[derive(Debug)]
pub struct Limited<T>(T, usize);

impl<T: Tool> Tool for Limited<T> {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.0.definition()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        self.0.call(cx, arguments)
    }

    fn changes_things(&self) -> bool {
        self.0.changes_things()
    }

    fn max_output_bytes(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl<T: Tool + ?Sized> Tool for Arc<T> {
    fn definition(&self) -> Arc<ToolDefinition> {
        (**self).definition()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        (**self).call(cx, arguments)
    }

    fn changes_things(&self) -> bool {
        (**self).changes_things()
    }

    fn max_output_bytes(&self) -> Option<usize> {
        (**self).max_output_bytes()
    }
}
