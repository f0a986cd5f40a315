//! The reports of keyed tasks whose records are gone: a file for each in a session's `keys` folder.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{files, output};
use crate::protocol::{Batch, KeptReport, KeyHash, Page};

pub const FOLDER: &str = "keys";

/// Relative to the session's folder.
pub fn path(key: KeyHash) -> PathBuf {
    format!("{FOLDER}/{}.json", key.simple()).into()
}

/// A report of `batch` with its own copy of a long output, since cleanup may take the run.
pub fn with_output(storage: &Path, batch: &Batch, mut report: KeptReport) -> KeptReport {
    if let Ok(Page::Stored(all)) = Page::of(&report.record, None, 0, usize::MAX) {
        let in_batch = batch
            .runs
            .get(&report.run().run)
            .and_then(|it| it.output.clone());
        let on_disk = || String::from_utf8(output::read(storage, &all).ok()?).ok();
        report.output = in_batch.or_else(|| on_disk().map(Into::into));
    }
    report
}

pub fn read(session: &Path, key: KeyHash) -> io::Result<KeptReport> {
    let path = session.join(path(key));
    serde_json::from_slice(&files::read(&path)?).map_err(|error| files::corrupt(&path, error))
}
