//! What the file tools refuse, and how they say so.

use std::{fmt::Display, fs::Metadata, io};

use crate::{
    protocol::text,
    tools::{ToolContext, ToolError},
};

/// The error of a file tool. It may quote the model's arguments, which can be of any size.
pub fn failed(verb: &str, path: &str, why: impl Display) -> ToolError {
    let (path, why) = (text::head(path, 500), why.to_string());
    format!("cannot {verb} {path}: {}", text::head(&why, 4000)).into()
}

/// Refuses what is not a regular file: reading a FIFO or a device may never end.
pub fn require_file(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a directory")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Refuses what is not text, which never holds a NUL.
pub fn require_text(bytes: &[u8]) -> io::Result<()> {
    match memchr::memchr(0, bytes) {
        Some(_) => Err(io::Error::other("it is a binary file")),
        None => Ok(()),
    }
}

/// A model that copies text in which a key was masked must not save the mask as if it were the key.
pub fn refuse_mask(cx: &ToolContext, text: &str) -> Result<(), ToolError> {
    let why = "the text has a key that was hidden from you, and would not work with the mask in \
        its place. Use edit on the text around it";
    (!cx.secrets().has_mask(text))
        .then_some(())
        .ok_or(why.into())
}

/// The path that an optional argument means.
pub fn path_or_cwd(path: &Option<String>) -> &str {
    path.as_deref()
        .filter(|path| !path.is_empty())
        .unwrap_or(".")
}
