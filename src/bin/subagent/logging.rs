//! The rolling log under the storage folder.

use std::{
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

use tracing::Level;
use tracing_appender::{
    non_blocking::{NonBlockingBuilder, WorkerGuard},
    rolling::{Builder, Rotation},
};
use tracing_subscriber::{filter::Targets, prelude::*};

/// Flushes the log when it is dropped.
pub type Guard = WorkerGuard;

/// No session can have this name, since ids hold no dot.
const FOLDER: &str = ".logs";
/// Where each deletion is logged, which is kept at any level.
const CLEANUP: &str = "subagent::store::folder::retention";
const DAYS_KEPT: usize = 7;

/// Starts logging at the level in `SUBAGENT_LOG`, by default `warn`.
///
/// Where the folder cannot be written there is no log, and opening the session says why.
pub fn start(storage: &Path) -> Option<Guard> {
    let folder = storage.join(FOLDER);
    DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(&folder)
        .ok()?;
    let files = Builder::new()
        .rotation(Rotation::DAILY)
        .max_log_files(DAYS_KEPT);
    let files = files
        .filename_prefix("subagent")
        .filename_suffix("log")
        .build(&folder)
        .ok()?;
    // The appender has no say over modes. Files of later days are shielded by their folder.
    for file in fs::read_dir(&folder).ok()?.flatten() {
        let _ = fs::set_permissions(file.path(), Permissions::from_mode(0o600));
    }
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(4096)
        .finish(files);
    let level = std::env::var("SUBAGENT_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    let level = level.unwrap_or(Level::WARN);
    let wanted = Targets::new()
        .with_default(level)
        .with_target(CLEANUP, level.max(Level::INFO));
    let lines = tracing_subscriber::fmt::layer().with_writer(writer);
    tracing_subscriber::registry()
        .with(lines)
        .with(wanted)
        .try_init()
        .ok()?;
    Some(guard)
}
