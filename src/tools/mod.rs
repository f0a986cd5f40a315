//! Tools: the [`Tool`] trait, and the built-in ones.

mod source;
mod tool;

pub use source::{Listing, ToolSource};
pub use tool::{Tool, ToolError, ToolFuture};

/// What a tool knows about the call that it serves.
pub struct ToolContext;
