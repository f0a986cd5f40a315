//! Tools: the [`Tool`] trait, and the built-in ones.

mod arguments;
mod built_in;
mod context;
mod function;
#[cfg(feature = "mcp")]
mod mcp;
mod output;
mod process_table;
mod processes;
mod reach;
mod source;
#[cfg(test)]
mod tests;
mod tool;
mod worktree;

pub(crate) use built_in::built_in;
pub use context::ToolContext;
pub(crate) use context::{Scope, Secrets, Values};
pub use function::tool_fn;
#[cfg(feature = "mcp")]
pub use mcp::McpServers;
pub(crate) use output::cut;
pub(crate) use processes::Processes;
pub(crate) use reach::Reach;
pub use source::{Listing, ToolSource};
pub use tool::{Tool, ToolError, ToolFuture};
pub(crate) use worktree::Worktree;
