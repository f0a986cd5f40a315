//! The store that keeps sessions in a folder, in the format that docs/archive.md describes.
//!
//! A commit is one record in the session's [write-ahead log](wal), and one sync. The journal and the
//! runs' files are written from that record afterwards, and are synced only when the log is emptied.
//! After a crash or a power cut the log is played again, so they never have to agree by themselves.

mod archive;
mod files;
mod format1;
mod journal;
mod lock;
mod output;
mod parallel;
mod reports;
mod retention;
mod run;
mod store;
mod survey;
mod wal;
mod writer;

pub use archive::{Archive, ArchivedSession, SessionEntry};
pub use retention::{Pruned, Retention};
pub use store::FolderStore;
