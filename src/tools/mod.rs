//! Tools: the [`Tool`] trait, and the built-in ones.

mod arguments;
mod built_in;
mod context;
mod function;
#[cfg(feature = "mcp")]
mod mcp;
pub(crate) mod media;
mod output;
mod path_grant;
mod process_table;
mod processes;
mod secrets;
mod source;
#[cfg(test)]
mod tests;
mod tool;
mod worktree;

#[cfg(feature = "testkit")]
pub(crate) use arguments::BadArguments;
pub(crate) use arguments::plain_schema;
pub(crate) use built_in::built_in;
pub(crate) use context::{Stamps, ToolEnvironment, Values};
pub use context::{ToolContext, ToolError};
pub use function::tool_fn;
#[cfg(feature = "mcp")]
pub use mcp::McpServers;
pub(crate) use output::fit;
pub(crate) use path_grant::PathGrant;
pub(crate) use processes::Processes;
pub(crate) use secrets::{SecretSource, Secrets};
pub use source::{Listing, ToolSource};
pub use tool::{InOrder, Limited, Tool, ToolFuture};
pub(crate) use worktree::{Git, Worktree};
