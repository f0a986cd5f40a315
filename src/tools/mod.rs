//! Tools: the [`Tool`] trait, and the built-in ones.

mod tool;

pub use tool::{Tool, ToolError, ToolFuture};

/// What a tool knows about the call that it serves.
pub struct ToolContext;
