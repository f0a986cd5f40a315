//! One session's options, resolved, and what all sessions of a supervisor share.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use dashmap::DashMap;

use super::{
    clock::Clock,
    directories::Directories,
    guardrail::{Passage, guard},
    options::Options,
};
use crate::{
    models::{Cooldowns, Models},
    protocol::{
        BUILT_IN_TOOLS, Bounds, Code, Content, Folders, Limits, OutputType, Result, SessionId,
        millis, names_tool, session::Settings,
    },
    store::{Disk, Store},
    tools::{SecretSource, Values, media},
};

const DEFAULT_KEY_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Shared {
    /// Without one, each session has a store in memory that ends with it.
    pub store: Option<Arc<dyn Store>>,
    /// For work that blocks.
    pub disk: Disk,
    /// The supervisor's, whose keys are hidden also from a session that has its own.
    pub models: Models,
    pub cooldowns: Cooldowns,
    /// The Rust types that tasks have asked for, by name, so that follow-ups are held to them too.
    pub output_types: DashMap<&'static str, OutputType>,
    /// Bounds how many files are decoded at once, since each may take hundreds of megabytes.
    pub decoders: tokio::sync::Semaphore,
    pub clock: Clock,
    /// For jitter.
    pub seed: u64,
    /// A gauge of the slots that sessions hold or wait for. Nothing is decided by it.
    pub slots_claimed: AtomicUsize,
}

/// It does not change while its session is open.
pub struct Environment {
    pub id: SessionId,
    pub shared: Arc<Shared>,
    pub store: Arc<dyn Store>,
    pub options: Options,
    pub directories: Directories,
    pub values: Arc<Values>,
    pub secrets: SecretSource,
}

impl Environment {
    /// Blocks, to resolve the granted paths.
    pub fn new(
        id: SessionId,
        shared: Arc<Shared>,
        store: Arc<dyn Store>,
        mut options: Options,
    ) -> Result<Self> {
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
            store,
            directories: Directories::new(workspace, allowed_paths),
            values: std::mem::take(&mut options.values).into(),
            secrets: Arc::new(move || models.iter().flat_map(Models::secrets).collect()),
            options,
        })
    }

    /// What of `passage` may enter a history: what the guardrails make of it, with any files checked and scaled.
    pub async fn admit(&self, passage: Passage) -> Result<Content> {
        let guarded = guard(&self.options.guardrails, passage).await;
        let content = guarded.map_err(|why| Code::Denied.with(why))?;
        if content.media().next().is_none() {
            return Ok(content);
        }
        let _turn = self.shared.decoders.acquire().await;
        let fitted = self.shared.disk.run(move || media::fit(&content)).await?;
        fitted.map_err(|why| Code::InvalidRequest.with(why))
    }

    /// Whether [`admit`](Self::admit) has anything to do for a passage that does or does not have files.
    pub fn screens(&self, has_media: bool) -> bool {
        has_media || !self.options.guardrails.is_empty()
    }

    /// What the session's machine needs to know, under these `limits`.
    pub fn settings(&self, limits: Limits) -> Settings {
        let (options, directories) = (&self.options, &self.directories);
        let folders = Folders {
            root: directories.root.as_deref().map(as_stored),
            paths: directories
                .other_paths()
                .iter()
                .map(|it| as_stored(it))
                .collect(),
        };
        Settings {
            session: self.id.clone(),
            bounds: Arc::new(Bounds {
                tools: options.toolbox.grant.clone(),
                folders: Some(folders),
                limits,
                no_project: !options.config.has_project(),
            }),
            lifted: options.lifted.clone(),
            workspace: directories
                .root
                .as_deref()
                .and_then(Path::to_str)
                .map(Into::into),
            cwd: as_stored(&directories.cwd),
            restart: options.restart,
            key_lifetime_ms: millis::of(options.key_lifetime.unwrap_or(DEFAULT_KEY_LIFETIME)),
            run_folders: self.store.folder().map(Into::into),
            is_attended: options.is_attended,
            shares_runs: self.store.is_durable(),
            max_history_bytes: self.store.max_history_bytes(),
        }
    }

    /// Where top-level work with this ceiling runs.
    pub fn directories_within(&self, ceiling: Option<&Bounds>) -> Directories {
        let Some(Folders { root, paths }) = ceiling.and_then(|it| it.folders.as_ref()) else {
            return self.directories.clone();
        };
        let real = |stored: &PathBuf| {
            let granted = self
                .directories
                .writable
                .iter()
                .find(|path| as_stored(path) == *stored);
            granted.unwrap_or(stored).clone()
        };
        Directories::new(root.as_ref().map(real), paths.iter().map(real))
    }
}

/// A path as JSON can hold it.
fn as_stored(path: &Path) -> PathBuf {
    path.to_string_lossy().into_owned().into()
}
