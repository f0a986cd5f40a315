//! Keeping definitions in step with the disk.
//!
//! The watcher only counts changes. Whoever finds the snapshot behind that count reloads: a caller
//! of [`Config::current`] at once, or else a background task a moment later.

use std::{
    fmt, panic,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use notify::RecommendedWatcher;
use tokio::sync::{Mutex, watch};

use super::{
    Definitions, Sources,
    disk::{Disk, Footprint},
    settings, watcher,
};
use crate::protocol::{Code, Result};

/// How long the background task gives an editor to finish saving.
const SETTLE: Duration = Duration::from_millis(50);

/// A handle to the current [`Definitions`]. Clones share them.
///
/// The default has the built-in agents and default settings, and does no I/O.
#[derive(Clone)]
pub struct Config(Arc<Shared>);

struct Shared {
    snapshot: watch::Sender<Arc<Definitions>>,
    /// The number of changes heard of.
    changes: watch::Sender<u64>,
    /// How many of them the snapshot reflects.
    applied: AtomicU64,
    on_disk: bool,
    has_project: bool,
    loader: Arc<Mutex<Loader>>,
}

/// What only one reload or save at a time may use.
#[derive(Default)]
struct Loader {
    sources: Sources,
    footprint: Footprint,
    live: bool,
    watcher: Option<RecommendedWatcher>,
}

impl Config {
    /// Reads `sources` once, blocking while it does.
    ///
    /// An invalid setting or a missing [`Sources::agents`] folder is an error. Anything else that
    /// is wrong is listed in [`Definitions::problems`].
    pub fn load(sources: Sources) -> Result<Self> {
        Self::open(sources, false)
    }

    /// Like [`load`](Self::load), then follows edits until the last clone is dropped.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn watch(sources: Sources) -> Result<Self> {
        let live = sources.is_on_disk();
        let config = Self::open(sources, live)?;
        if live {
            tokio::spawn(follow(
                Arc::downgrade(&config.0),
                config.0.changes.subscribe(),
            ));
            // The first reload starts the watcher, which keeps that cost out of start-up.
            count_change(&config.0.changes);
        }
        Ok(config)
    }

    fn open(sources: Sources, live: bool) -> Result<Self> {
        if let Some(dir) = sources.agent_dirs.iter().find(|dir| !dir.is_dir()) {
            let message = format!("there is no folder of agents at {}", dir.display());
            return Err(Code::InvalidRequest.with(message));
        }
        let mut disk = Disk::default();
        let settings = settings::read(&sources, settings::overridden(&sources)?, &mut disk)
            .map_err(|problem| Code::InvalidRequest.with(problem.to_string()))?;
        let definitions = Definitions::read(&sources, settings, &mut disk);
        let loader = Loader {
            sources,
            footprint: disk.footprint,
            live,
            watcher: None,
        };
        Ok(Self::new(definitions, loader))
    }

    fn new(definitions: Definitions, loader: Loader) -> Self {
        Self(Arc::new(Shared {
            snapshot: watch::Sender::new(Arc::new(definitions)),
            changes: watch::Sender::new(0),
            applied: AtomicU64::new(0),
            on_disk: loader.sources.is_on_disk(),
            has_project: loader.sources.workspace.is_some(),
            loader: Arc::new(Mutex::new(loader)),
        }))
    }

    pub(crate) fn has_project(&self) -> bool {
        self.0.has_project
    }

    /// The definitions, with every edit that has been heard of. Nearly free when there is none.
    pub async fn current(&self) -> Arc<Definitions> {
        if self.0.is_stale() {
            self.with_loader(|shared, loader| {
                if shared.is_stale() {
                    shared.reload(loader);
                }
            })
            .await;
        }
        self.0.snapshot.borrow().clone()
    }

    /// Reads everything again, whether or not an edit has been heard of.
    pub async fn reload(&self) -> Arc<Definitions> {
        if self.0.on_disk {
            self.with_loader(Shared::reload).await;
        }
        self.0.snapshot.borrow().clone()
    }

    /// A receiver that wakes whenever the definitions differ from those before.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Definitions>> {
        self.0.snapshot.subscribe()
    }

    /// Writes one setting to the agent folder's settings file and applies it, in place of any
    /// [`Sources::set`] of that key. An empty value restores the default.
    ///
    /// The file's other keys are kept. After an error the file is as it was.
    pub async fn save(&self, key: impl Into<String>, value: impl Into<String>) -> Result<()> {
        let (key, value) = (key.into(), value.into());
        self.with_loader(move |shared, loader| {
            settings::save(&mut loader.sources, key.trim(), &value)?;
            shared.reload(loader);
            Ok(())
        })
        .await
        .unwrap_or_else(|| Err(Code::Closed.with("the runtime is shutting down")))
    }

    /// Runs `work` off the async threads. Once begun it finishes, even if the future is dropped.
    /// Gives `None` if the runtime shut down first.
    async fn with_loader<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &mut Loader) -> T + Send + 'static,
    ) -> Option<T> {
        let shared = self.0.clone();
        let mut loader = shared.loader.clone().lock_owned().await;
        match tokio::task::spawn_blocking(move || work(&shared, &mut loader)).await {
            Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            result => result.ok(),
        }
    }
}

impl Shared {
    fn is_stale(&self) -> bool {
        self.applied.load(Ordering::Acquire) != *self.changes.borrow()
    }

    /// Watches first and reads second, so that no edit falls between the two.
    fn reload(&self, loader: &mut Loader) {
        let heard = *self.changes.borrow();
        let mut disk = Disk::default();
        if loader.live && heard != self.applied.load(Ordering::Acquire) {
            let changes = self.changes.clone();
            loader.watcher =
                watcher::watch(loader.footprint.clone(), move || count_change(&changes))
                    .inspect_err(
                        |error| tracing::warn!(%error, "cannot watch agent files and settings"),
                    )
                    .ok();
        }

        let last_good = self.snapshot.borrow().settings.clone();
        let settings = settings::read(&loader.sources, last_good.clone(), &mut disk)
            .unwrap_or_else(|mut problem| {
                problem.message += "; the last good settings stay";
                disk.problems.push(problem);
                last_good
            });
        let definitions = Definitions::read(&loader.sources, settings, &mut disk);
        if **self.snapshot.borrow() != definitions {
            self.snapshot.send_replace(Arc::new(definitions));
        }

        if loader.live && loader.footprint != disk.footprint {
            // Part of what was read is not watched yet.
            loader.footprint = disk.footprint;
            count_change(&self.changes);
        }
        // With no watcher the snapshot stays stale, so that each use reads the files afresh.
        if loader.watcher.is_some() {
            self.applied.store(heard, Ordering::Release);
        }
    }
}

fn count_change(changes: &watch::Sender<u64>) {
    changes.send_modify(|count| *count += 1);
}

/// Reloads for the sake of subscribers.
async fn follow(shared: Weak<Shared>, mut changes: watch::Receiver<u64>) {
    while changes.changed().await.is_ok() {
        tokio::time::sleep(SETTLE).await;
        let Some(shared) = shared.upgrade() else {
            return;
        };
        Config(shared).current().await;
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Definitions::default(), Loader::default())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").finish_non_exhaustive()
    }
}
