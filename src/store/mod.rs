//! The archive on disk: journals, run folders, locks and retention. Blocking I/O, no actors.

mod archive;
mod files;
mod folder;
mod journal;
mod lock;
mod output;
pub(crate) mod reports;
mod retention;
pub(crate) mod run;
mod spread;

pub use archive::{Archive, ArchivedSession, SessionEntry};
pub(crate) use files::create_storage;
pub(crate) use folder::{Batch, Folder, Written};
pub(crate) use journal::JournalWrite;
pub(crate) use lock::Lease;
pub(crate) use output::Output;
pub(crate) use retention::{CLEANUP_INTERVAL, Cleanup};
pub use retention::{Pruned, Retention};
pub(crate) use spread::spread;
