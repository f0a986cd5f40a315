//! Nothing is lost: the archive, recovery, snapshots and retention.

mod bad_input;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod forks;
mod format;
mod full_disk;
mod functions;
mod kills;
mod questions;
mod recovery;
mod retention;
mod review_example;
mod rig;
mod snapshots;
mod waits;
