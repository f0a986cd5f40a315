//! A disk that fails, is slow, or dies along with its process.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::power::Unsynced;
use crate::{
    api::SupervisorBuilder,
    store::{Disk, DiskOp, Schedule, SimulatedDisk},
};

/// A disk that fails or is slow when told to. Clones are the same disk.
///
/// Its files are real, and it never really syncs them, which makes tests quicker.
#[derive(Clone, Debug, Default)]
pub struct FaultyDisk(Arc<Mutex<Faults>>);

#[derive(Debug, Default)]
struct Faults {
    schedule: Schedule,
    /// How many of the next writes fail.
    failures: u32,
    full_file: Option<PathBuf>,
    /// How many more writes and syncs there are before the process counts as dead.
    ops_left: Option<u32>,
    /// Fires at the operation after those. From then on every one fails.
    death: CancellationToken,
    /// Kept only for a disk whose power may be cut.
    unsynced: Option<Unsynced>,
}

impl FaultyDisk {
    /// A disk that works, for now.
    pub fn new() -> Self {
        Self::default()
    }

    /// One whose power can be cut. If `inline`, its work runs on the async thread, in an order that a
    /// paused clock makes repeatable.
    pub(super) fn volatile(inline: bool) -> Self {
        Self(Arc::new(Mutex::new(Faults {
            schedule: Schedule {
                inline,
                ..Schedule::default()
            },
            unsynced: Some(Unsynced::default()),
            ..Faults::default()
        })))
    }

    /// Puts the archive of a supervisor on this disk.
    pub fn under(&self, mut builder: SupervisorBuilder) -> SupervisorBuilder {
        builder.root.disk = Disk(Some(self.0.clone()));
        builder
    }

    /// Fails the next `writes` to the archive, as a full disk does. 0 mends it.
    ///
    /// A commit is tried four times before any caller or subagent hears of that.
    pub fn fail(&self, writes: u32) {
        let mut faults = self.0.lock();
        (faults.failures, faults.full_file) = (writes, None);
    }

    /// Fails every write to this one file in the same way, until [`fail`](Self::fail) is called.
    pub fn fill_at(&self, file: impl Into<PathBuf>) {
        self.0.lock().full_file = Some(file.into());
    }

    /// Delays each use of the disk from now on.
    pub fn slow(&self, delay: Duration) {
        self.0.lock().schedule.delay = delay;
    }

    /// Has the process count as dead after so many more writes and syncs: no later one happens.
    pub(super) fn die_after(&self, ops: u32) {
        self.0.lock().ops_left.get_or_insert(ops);
    }

    pub(super) fn is_dying(&self) -> bool {
        self.0.lock().ops_left.is_some()
    }

    pub(super) fn died(&self) -> impl Future<Output = ()> + use<> {
        self.0.lock().death.clone().cancelled_owned()
    }

    /// Loses any of the writes that have not been synced. Nothing may use the disk meanwhile.
    pub(super) fn cut_power(&self, rng: &mut Rng) {
        if let Some(unsynced) = &mut self.0.lock().unsynced {
            unsynced.lose_some(rng);
        }
    }

    /// Lets the next process write.
    pub(super) fn revive(&self) {
        let mut faults = self.0.lock();
        (faults.ops_left, faults.death) = Default::default();
    }
}

impl SimulatedDisk for Mutex<Faults> {
    fn before(&self, op: DiskOp<'_>) -> io::Result<()> {
        let faults = &mut *self.lock();
        if faults.ops_left == Some(0) {
            faults.death.cancel();
        } else if faults.failures > 0 && matches!(op, DiskOp::Write(_)) {
            faults.failures -= 1;
        } else if !matches!(op, DiskOp::Write(path) if Some(path) == faults.full_file.as_deref()) {
            faults.ops_left = faults.ops_left.map(|left| left - 1);
            faults
                .unsynced
                .iter_mut()
                .for_each(|unsynced| unsynced.note(op));
            return Ok(());
        }
        Err(io::ErrorKind::StorageFull.into())
    }

    fn schedule(&self) -> Schedule {
        self.lock().schedule
    }
}
