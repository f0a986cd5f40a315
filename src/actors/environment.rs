//! What the host has given a session, and what all sessions share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use dashmap::DashMap;
use tokio::{sync::Notify, time::Instant};

use super::{Disk, archivist::Backlog, policy::Policy, semaphore::Slots, toolbox::Toolbox};
use crate::{
    config::Config,
    models::{Cooldowns, Models},
    protocol::{
        Agent, BUILT_IN_TOOLS, Bound, Bounds, Code, Folders, Limits, OutputType, RestartPolicy,
        Result, SessionId, Thinking, Timestamp, names_tool,
    },
    tools::{Reach, SecretSource, Values},
};

/// A supervisor's options, which each of its sessions begins with and may change.
#[derive(Clone, Default)]
pub struct Options {
    pub models: Models,
    pub thinking: Option<Thinking>,
    pub toolbox: Toolbox,
    pub agents: BTreeMap<String, Arc<Agent>>,
    pub config: Config,
    /// Without these, those of the settings in `config` apply.
    pub limits: Option<Limits>,
    pub workspace: Option<PathBuf>,
    pub allowed_paths: Vec<PathBuf>,
    pub values: Values,
    pub policies: Vec<Policy>,
    pub lifted: Vec<Bound>,
    /// How long a key outlives its record, unless that is the default.
    pub key_lifetime: Option<Duration>,
    pub restart: RestartPolicy,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        self.limits.as_ref().map(Limits::check).transpose()?;
        self.toolbox.check()
    }
}

/// All that the sessions of one supervisor have in common.
pub struct Shared {
    pub storage: Option<PathBuf>,
    pub disk: Disk,
    pub slots: Arc<Slots>,
    pub backlog: Arc<Backlog>,
    /// The supervisor's, whose keys are hidden also from a session that has its own.
    pub models: Models,
    pub cooldowns: Cooldowns,
    /// The Rust types that tasks have asked for, by name, so that follow-ups are held to them too.
    pub output_types: DashMap<&'static str, OutputType>,
    pub cleanup: Notify,
    pub clock: Clock,
    /// For jitter.
    pub seed: u64,
}

/// The wall clock as tokio's clock carries it on: it never steps back, and a test can pause it.
pub struct Clock {
    epoch_ms: Timestamp,
    origin: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            epoch_ms: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as u64,
            origin: Instant::now(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.at(Instant::now())
    }

    pub fn at(&self, instant: Instant) -> Timestamp {
        self.epoch_ms + (instant - self.origin).as_millis() as u64
    }
}

/// One session's options, resolved. They do not change while it is open.
pub struct Environment {
    pub id: SessionId,
    pub shared: Arc<Shared>,
    pub options: Options,
    pub site: Site,
    pub values: Arc<Values>,
    pub secrets: SecretSource,
}

/// Where a subagent works.
#[derive(Clone)]
pub struct Site {
    pub cwd: PathBuf,
    /// The workspace, or its copy in a worktree. Git runs only on this folder's repository.
    pub root: Option<Arc<Path>>,
    /// The root, if any, and then the other granted paths.
    pub writable: Arc<[PathBuf]>,
}

impl Site {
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

    pub fn reach(&self, readable: Vec<PathBuf>, artifacts: Option<PathBuf>) -> Reach {
        Reach {
            cwd: self.cwd.clone(),
            writable: self.writable.clone(),
            readable,
            artifacts,
        }
    }

    /// The same site, in another of its folders. Blocks.
    pub fn enter(&self, cwd: &Path) -> Result<Self, String> {
        Ok(Self {
            cwd: self.reach(Vec::new(), None).directory(cwd)?,
            ..self.clone()
        })
    }
}

impl Environment {
    /// Blocks, to resolve the granted paths.
    pub fn new(id: SessionId, shared: Arc<Shared>, mut options: Options) -> Result<Self> {
        options.check()?;
        let refuse = |message| Code::InvalidRequest.with(message);
        let real = |path: &PathBuf| {
            path.canonicalize()
                .map_err(|error| refuse(format!("{}: {error}", path.display())))
        };
        let allowed_paths: Vec<_> = options
            .allowed_paths
            .iter()
            .map(real)
            .collect::<Result<_>>()?;
        let workspace = options.workspace.as_ref().map(real).transpose()?;
        let file_tool = BUILT_IN_TOOLS
            .into_iter()
            .find(|tool| names_tool(&options.toolbox.grant, tool));
        match (&workspace, file_tool) {
            (None, Some(tool)) => {
                return Err(refuse(format!(
                    "`{tool}` is granted, so the session needs a workspace"
                )));
            }
            (Some(path), _) if !path.is_dir() => {
                return Err(refuse(format!(
                    "the workspace {} is not a folder",
                    path.display()
                )));
            }
            _ => {}
        }
        let models = [options.models.clone(), shared.models.clone()];
        Ok(Self {
            id,
            shared,
            site: Site::new(workspace, allowed_paths),
            values: std::mem::take(&mut options.values).into(),
            secrets: Arc::new(move || models.iter().flat_map(Models::secrets).collect()),
            options,
        })
    }

    /// What the session allows under these `limits`.
    pub fn bounds(&self, limits: Limits) -> Bounds {
        let folders = Folders {
            root: self.site.root.as_deref().map(as_stored),
            paths: self
                .site
                .other_paths()
                .iter()
                .map(|path| as_stored(path))
                .collect(),
        };
        Bounds {
            tools: self.options.toolbox.grant.clone(),
            folders: Some(folders),
            limits,
            no_project: !self.options.config.has_project(),
        }
    }

    /// Where top-level work with this ceiling runs.
    pub fn site_within(&self, ceiling: Option<&Bounds>) -> Site {
        let Some(Folders { root, paths }) = ceiling.and_then(|it| it.folders.as_ref()) else {
            return self.site.clone();
        };
        let real = |stored: &PathBuf| {
            let granted = self
                .site
                .writable
                .iter()
                .find(|path| as_stored(path) == *stored);
            granted.unwrap_or(stored).clone()
        };
        Site::new(root.as_ref().map(real), paths.iter().map(real))
    }

    /// The workspace, if there is one and the archive can name it.
    pub fn workspace(&self) -> Option<&Path> {
        self.options
            .workspace
            .as_ref()
            .and(self.site.cwd.to_str())
            .map(Path::new)
    }

    pub fn storage(&self) -> Option<&Path> {
        self.shared.storage.as_deref()
    }
}

/// A path as JSON can hold it.
fn as_stored(path: &Path) -> PathBuf {
    path.to_string_lossy().into_owned().into()
}
