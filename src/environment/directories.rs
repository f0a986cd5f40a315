//! Where a subagent works.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::tools::PathGrant;

/// A subagent's working directory, and the folders that it may write in. Its children begin with the same.
#[derive(Clone)]
pub struct Directories {
    pub cwd: PathBuf,
    /// The workspace, or its copy in a worktree. Git runs only on this folder's repository.
    pub root: Option<Arc<Path>>,
    /// The root, if any, and then the other granted paths.
    pub writable: Arc<[PathBuf]>,
}

impl Directories {
    pub fn new(root: Option<PathBuf>, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self {
            writable: root.iter().cloned().chain(paths).collect(),
            cwd: root.clone().unwrap_or_else(|| "/".into()),
            root: root.map(Into::into),
        }
    }

    /// The granted paths other than the root.
    pub fn other_paths(&self) -> &[PathBuf] {
        &self.writable[usize::from(self.root.is_some())..]
    }

    pub fn grant(&self, readable: Vec<PathBuf>, artifacts: Option<PathBuf>) -> PathGrant {
        PathGrant {
            cwd: self.cwd.clone(),
            writable: self.writable.clone(),
            readable,
            artifacts,
        }
    }

    /// The same, with another of its folders as the working directory. Blocks.
    pub fn enter(&self, cwd: &Path) -> Result<Self, String> {
        Ok(Self {
            cwd: self.grant(Vec::new(), None).directory(cwd)?,
            ..self.clone()
        })
    }
}
