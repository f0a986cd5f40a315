//! Where definitions are looked for.

use std::path::{self, Path, PathBuf};

/// The places that a [`Config`](super::Config) reads. The default is none at all.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub(super) agent_folder: Option<PathBuf>,
    pub(super) workspace: Option<PathBuf>,
    pub(super) agent_dirs: Vec<PathBuf>,
    pub(super) overrides: Vec<(String, String)>,
    pub(super) known_tools: Vec<String>,
}

impl Sources {
    /// Reads `agents/`, `skills/` and `subagent/settings.json` in this folder, which need not
    /// exist yet. [`agent_folder`] gives the usual one.
    pub fn agent_folder(mut self, path: impl AsRef<Path>) -> Self {
        self.agent_folder = Some(absolute(path.as_ref()));
        self
    }

    /// Trusts a project: reads the nearest `.pi/agents`, `.pi/skills` and `.agents/skills` at or
    /// above `workspace`, and the `AGENTS.md` or `CLAUDE.md` of it and each of its ancestors.
    pub fn project(mut self, workspace: impl AsRef<Path>) -> Self {
        self.workspace = Some(absolute(workspace.as_ref()));
        self
    }

    /// Adds a folder of agent files, which must exist. It overrides the agent folder, the project
    /// and the folders added before it.
    pub fn agents(mut self, dir: impl AsRef<Path>) -> Self {
        self.agent_dirs.push(absolute(dir.as_ref()));
        self
    }

    /// Overrides one setting, such as `runtime.maxDepth` or `modelAliases.sonnet`.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.overrides
            .push((key.into().trim().into(), value.into()));
        self
    }

    /// Names the host's own tools, so that agent files can list them. The built-in tools,
    /// `delegate`, `subagent` and names that begin with `mcp__` are always known.
    pub fn known_tools(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.known_tools.extend(names.into_iter().map(Into::into));
        self
    }

    pub(super) fn settings_file(&self) -> Option<PathBuf> {
        Some(self.agent_folder.as_ref()?.join("subagent/settings.json"))
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.agent_folder.is_some() || self.workspace.is_some() || !self.agent_dirs.is_empty()
    }
}

/// Pins a path, so that reloading does not depend on the current directory.
fn absolute(path: &Path) -> PathBuf {
    path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.into())
}

/// The usual agent folder: `$PI_AGENT_DIR`, else `$PI_CODING_AGENT_DIR`, else `~/.pi/agent`.
///
/// ```
/// let folder = subagent::config::agent_folder(|name| std::env::var(name).ok());
/// ```
pub fn agent_folder(env: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    let named = ["PI_AGENT_DIR", "PI_CODING_AGENT_DIR"]
        .into_iter()
        .find_map(|name| env(name).filter(|value| !value.trim().is_empty()));
    let folder = expand_home(named.as_deref().map_or("~/.pi/agent", str::trim), env);
    (!folder.starts_with("~")).then_some(folder)
}

/// Replaces a leading `~` with `$HOME`. Without that variable the path stays as it is.
///
/// ```
/// let path = subagent::config::expand_home("~/runs", |_| Some("/home/ada".into()));
/// assert_eq!(path, std::path::Path::new("/home/ada/runs"));
/// ```
pub fn expand_home(path: impl AsRef<Path>, env: impl Fn(&str) -> Option<String>) -> PathBuf {
    let path = path.as_ref();
    match (path.strip_prefix("~"), env("HOME")) {
        (Ok(rest), Some(home)) if !home.is_empty() => Path::new(&home).join(rest),
        _ => path.into(),
    }
}
