//! The reports of keyed tasks whose records are gone: a file for each in a session's `keys` folder.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{
    Output,
    files::{self, At},
};
use crate::protocol::{KeyHash, Record, SessionId};

pub(super) const FOLDER: &str = "keys";

#[derive(Clone, Serialize, Deserialize)]
pub struct KeptReport {
    pub record: Arc<Record>,
    /// The whole output, where the record's preview is not.
    pub output: Option<Arc<str>>,
}

fn path(session: &Path, key: KeyHash) -> PathBuf {
    session.join(FOLDER).join(format!("{}.json", key.simple()))
}

/// Keeps a report with its whole output, which cleanup may take from its run, or deletes one.
pub(super) fn write(session: &Path, key: KeyHash, report: Option<KeptReport>) -> io::Result<()> {
    let path = path(session, key);
    let Some(mut report) = report else {
        return fs::remove_file(&path).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error).at(&path),
        });
    };
    if let Ok(Output::OnDisk(page)) =
        Output::of(&report.record, report.output.as_deref(), 0, usize::MAX)
    {
        report.output = page.read(session.parent()).ok().map(Into::into);
    }
    let mut json = Vec::new();
    files::push_line(&mut json, &report);
    files::create_folder(&session.join(FOLDER))?;
    let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::WRONLY;
    files::open(&path, flags)?.write_all(&json).at(&path)
}

pub fn read(storage: &Path, session: &SessionId, key: KeyHash) -> io::Result<KeptReport> {
    let path = path(&storage.join(session.as_str()), key);
    serde_json::from_slice(&files::read(&path)?).map_err(|error| files::corrupt(&path, error))
}
