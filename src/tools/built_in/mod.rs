//! The seven built-in tools, and what only they share.

mod read;

use std::{fs::Metadata, io, sync::Arc};

use super::Tool;

/// The built-in tools.
pub(crate) fn built_in() -> Vec<Arc<dyn Tool>> {
    vec![Arc::new(read::tool())]
}

/// Refuses what is not a regular file: reading a FIFO or a device may never end.
fn require_file(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a directory")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Refuses what is not text, which never holds a NUL.
fn require_text(bytes: &[u8]) -> io::Result<()> {
    match memchr::memchr(0, bytes) {
        Some(_) => Err(io::Error::other("it is a binary file")),
        None => Ok(()),
    }
}
