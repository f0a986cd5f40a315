//! Tools from MCP servers.

mod connection;
mod file;
mod server;
#[cfg(test)]
mod tests;
mod tool;

use std::{fmt, path::Path, sync::Arc};

use self::{file::File, server::Server};
use super::ToolSource;
use crate::{
    config,
    protocol::{Code, Result},
};

/// The servers of an `mcp.json` file. Their tools are named `mcp__<server>__<tool>`.
///
/// A server starts when its tools are first needed, and again after it has died. It stops when
/// this value, its sources and their tools are all dropped, and never outlives the process.
///
/// ```no_run
/// let servers = subagent::tools::McpServers::load("mcp.json")?;
/// for source in servers.sources() {
///     println!("{}*", source.prefix());
/// }
/// # Ok::<_, subagent::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct McpServers(Vec<Arc<Server>>);

impl McpServers {
    /// Reads a file in the usual `mcpServers` format, and starts nothing. A missing file has no
    /// servers.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let servers = config::file::json::<File>(path)?
            .enabled()
            .and_then(Server::all)
            .map_err(|cause| Code::InvalidRequest.with(format!("{}: {cause}", path.display())))?;
        Ok(Self(servers))
    }

    /// One source of tools for each server.
    pub fn sources(&self) -> Vec<Arc<dyn ToolSource>> {
        let source = |server: &Arc<Server>| Arc::new(tool::Source(server.clone())) as _;
        self.0.iter().map(source).collect()
    }
}

/// Shows only the names: the rest may hold keys.
impl fmt::Debug for McpServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().map(|server| &server.name);
        f.debug_list().entries(names).finish()
    }
}
