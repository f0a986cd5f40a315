//! Where sessions are kept: the [`Store`] trait, and stores in memory and in a folder.
//!
//! A session commits its changes in [`Batch`]es. A batch is the one commit point: its facts, the
//! entries of its runs' logs and its outputs are all kept, or none is. To write a store of your own,
//! read [`MemoryStore`], which uses only the public API, and check yours with `testkit::check_store`.

mod contract;
mod disk;
mod folder;
mod guard;
mod memory;
mod reading;

pub use contract::{Store, StoreFuture, Writer};
pub(crate) use disk::Disk;
#[cfg(feature = "testkit")]
pub(crate) use disk::{DiskOp, Schedule, SimulatedDisk};
pub use folder::{Archive, ArchivedSession, FolderStore, Pruned, Retention, SessionEntry};
pub(crate) use guard::{Guarded, guarded};
pub use memory::MemoryStore;
pub(crate) use reading::{missing_histories, read_history, with_inline_runs};

#[doc(no_inline)]
pub use uuid::Uuid;

pub use crate::protocol::{
    Batch, Committed, Fact, History, KeptReport, LogEntry, OutputRange, RunChange, RunEnd,
    StoredSession, Transcript,
};
