//! Tools that are only known once something has been started.

use std::{pin::Pin, sync::Arc};

use super::{Tool, ToolError};

/// What [`ToolSource::tools`] returns. Write it as `Box::pin(async move { … })`.
pub type Listing<'a> =
    Pin<Box<dyn Future<Output = Result<Vec<Arc<dyn Tool>>, ToolError>> + Send + 'a>>;

/// A family of tools that is listed when a subagent first needs it, such as an MCP server's.
pub trait ToolSource: Send + Sync + 'static {
    /// What the names of all its tools begin with.
    fn prefix(&self) -> &str;

    /// Its tools. Called at the start of each generation that may use one; an error fails that
    /// generation.
    fn tools(&self) -> Listing<'_>;
}
