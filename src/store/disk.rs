//! The way to the file system: off the async threads, and past the test kit if that is watching.

use std::{io, path::Path, sync::Arc, time::Duration};

use crate::protocol::{Code, Result};

#[derive(Clone, Default)]
pub struct Disk(pub Option<Arc<dyn SimulatedDisk>>);

/// What the test kit puts between a store and the real disk, to fail it, slow it or cut its power.
pub trait SimulatedDisk: Send + Sync {
    /// Called before each operation, which fails if this does. A sync goes no further than this.
    fn before(&self, op: DiskOp<'_>) -> io::Result<()>;

    fn schedule(&self) -> Schedule;
}

#[derive(Clone, Copy)]
#[cfg_attr(
    not(feature = "testkit"),
    expect(dead_code, reason = "only a simulated disk reads the paths")
)]
pub enum DiskOp<'a> {
    /// A folder is made, unless it exists.
    MakeFolder(&'a Path),
    /// A file is made, changed or deleted.
    Write(&'a Path),
    /// The contents of a file, or the names in a folder, become durable.
    Sync(&'a Path),
    /// Everything does.
    SyncAll,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    /// Work runs on the async thread, where a paused clock makes its order repeatable.
    pub inline: bool,
    pub delay: Duration,
}

impl Disk {
    /// Runs `work`, which may block. Once it has begun, dropping the future does not stop it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let schedule = self
            .0
            .as_ref()
            .map(|disk| disk.schedule())
            .unwrap_or_default();
        if !schedule.delay.is_zero() {
            tokio::time::sleep(schedule.delay).await;
        }
        if schedule.inline {
            tokio::task::yield_now().await;
            return Ok(work());
        }
        let done = tokio::task::spawn_blocking(work).await;
        done.map_err(|error| Code::Archive.with(error.to_string()))
    }

    pub(super) fn before(&self, op: DiskOp) -> io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |disk| disk.before(op))
    }

    /// Takes a step that makes something durable, for which `op` stands on a simulated disk.
    pub(super) fn sync(&self, op: DiskOp, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.0.as_ref().map_or_else(sync, |disk| disk.before(op))
    }
}
