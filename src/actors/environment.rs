//! What the host has given a session, and what all sessions share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tokio::{sync::Notify, time::Instant};

use super::{Disk, archivist::Backlog, policy::Policy, semaphore::Slots, toolbox::Toolbox};
use crate::{
    config::Config,
    models::{Cooldowns, Models},
    protocol::{
        Agent, BUILT_IN_TOOLS, Code, Limits, RestartPolicy, Result, SessionId, Thinking, Timestamp,
        names_tool,
    },
    tools::{Reach, Secrets, Values},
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
    pub policy: Option<Policy>,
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
    /// The granted paths other than the workspace.
    pub allowed_paths: Vec<PathBuf>,
    pub values: Arc<Values>,
    pub secrets: Secrets,
}

/// Where a subagent works.
#[derive(Clone)]
pub struct Site {
    pub cwd: PathBuf,
    pub writable: Arc<[PathBuf]>,
}

impl Site {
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
            writable: self.writable.clone(),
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
            site: Site {
                writable: workspace.iter().chain(&allowed_paths).cloned().collect(),
                cwd: workspace.unwrap_or_else(|| "/".into()),
            },
            allowed_paths,
            values: std::mem::take(&mut options.values).into(),
            secrets: Arc::new(move || models.iter().flat_map(Models::secrets).collect()),
            options,
        })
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
