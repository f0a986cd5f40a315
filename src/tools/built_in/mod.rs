//! The seven built-in tools, and what only they share.

mod bash;
mod capture;
mod change;
mod edit;
mod find;
mod form;
mod grep;
mod ls;
mod read;
mod replace;
mod walk;
mod write;

use std::{fmt::Display, fs::Metadata, io, os::unix::fs::MetadataExt, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;

use super::{Tool, ToolContext, ToolError};
use crate::protocol::text;

/// The built-in tools.
pub(crate) fn built_in() -> Vec<Arc<dyn Tool>> {
    let changes = Arc::new(change::Changes::default());
    vec![
        Arc::new(read::tool()),
        Arc::new(grep::tool()),
        Arc::new(find::tool()),
        Arc::new(ls::tool()),
        Arc::new(bash::tool().in_order()),
        Arc::new(edit::tool(changes.clone()).in_order()),
        Arc::new(write::tool(changes).in_order()),
    ]
}

/// The error of a file tool. It may quote the model's arguments, which can be of any size.
fn failed(verb: &str, path: &str, why: impl Display) -> ToolError {
    let (path, why) = (text::head(path, 500), why.to_string());
    format!("cannot {verb} {path}: {}", text::head(&why, 4000)).into()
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

/// A model that copies text in which a key was masked must not save the mask as if it were the key.
fn refuse_mask(cx: &ToolContext, text: &str) -> Result<(), ToolError> {
    let why = "the text has a key that was hidden from you, and would not work with the mask in \
        its place. Use edit on the text around it";
    (!cx.secrets().has_mask(text))
        .then_some(())
        .ok_or(why.into())
}

/// The stamp of a file that is not there.
const ABSENT: u64 = 0;

/// Stands for a file's content, whose `start` has been read: by the content itself where that is
/// short, and otherwise by its size and time.
fn stamp(metadata: &Metadata, start: &[u8]) -> u64 {
    let hash = match metadata.len() < read::WINDOW {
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

/// The path that an optional argument means.
fn path_or_cwd(path: &Option<String>) -> &str {
    path.as_deref()
        .filter(|path| !path.is_empty())
        .unwrap_or(".")
}
