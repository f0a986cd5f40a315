//! Stamps, by which a change notices that a file is no longer as the model last saw it.

use std::{fs::Metadata, os::unix::fs::MetadataExt};

use xxhash_rust::xxh3::xxh3_64;

use crate::tools::output::{MAX_BYTES, MAX_LINES};

/// More than a page, even if every other byte is the CR of a CRLF.
pub const WINDOW: u64 = (MAX_BYTES + MAX_LINES + 4) as u64;
/// The stamp of a file that is not there.
pub const ABSENT: u64 = 0;

/// Stands for a file's content, whose `start` has been read: by the content itself where that is
/// short, and otherwise by its size and time.
pub fn stamp(metadata: &Metadata, start: &[u8]) -> u64 {
    let hash = match metadata.len() < WINDOW {
        true => xxh3_64(start),
        false => xxh3_64(
            format!(
                "{} {} {}",
                metadata.len(),
                metadata.mtime(),
                metadata.mtime_nsec()
            )
            .as_bytes(),
        ),
    };
    // JSON numbers hold 53 bits in many languages, through which snapshots pass.
    hash >> 11
}
