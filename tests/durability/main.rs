//! Nothing is lost: the archive, recovery, snapshots and retention.

mod bad_input;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod forks;
mod format;
mod full_disk;
mod kills;
mod recovery;
mod retention;
mod rig;
mod snapshots;
mod waits;
