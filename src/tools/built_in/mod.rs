//! The seven built-in tools, and what only they share.

mod bash;
mod capture;
mod change;
mod edit;
mod find;
mod grep;
mod ls;
mod read;
mod replace;
mod walk;
mod write;

use std::{fmt::Display, fs::Metadata, io, sync::Arc};

use super::{Tool, ToolError};
use crate::protocol::text;

/// The built-in tools. Changes to one file are kept apart only among the tools of one such set.
pub(crate) fn built_in() -> Vec<Arc<dyn Tool>> {
    let changes = Arc::new(change::Changes::default());
    vec![
        Arc::new(read::tool()),
        Arc::new(grep::tool()),
        Arc::new(find::tool()),
        Arc::new(ls::tool()),
        Arc::new(bash::tool()),
        Arc::new(edit::tool(changes.clone())),
        Arc::new(write::tool(changes)),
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

/// The path that an optional argument means.
fn path_or_cwd(path: &Option<String>) -> &str {
    path.as_deref()
        .filter(|path| !path.is_empty())
        .unwrap_or(".")
}
