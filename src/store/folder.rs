//! An open session's folder, as its one writer holds it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    JournalWrite, Lease,
    files::archive_error,
    journal::{Journal, Replayed},
    reports::{self, KeptReport},
    run::{self, RunWrite},
};
use crate::protocol::{Code, KeyHash, Result, RunId, SessionId};

/// Writes that have gathered while the archivist was busy.
#[derive(Default)]
pub struct Batch {
    pub runs: BTreeMap<RunId, RunWrite>,
    /// Reports to keep, or with `None` to delete.
    pub reports: BTreeMap<KeyHash, Option<KeptReport>>,
    pub journal: JournalWrite,
}

/// What became of a [`Batch`].
pub struct Written {
    pub failed_runs: Vec<(RunId, String)>,
    pub journal: Result<()>,
}

pub struct Folder {
    storage: PathBuf,
    path: PathBuf,
    journal: Journal,
    /// Runs whose logs lack a line. Nothing more is written to them, so that there is no gap.
    broken: BTreeSet<RunId>,
    _writer: Lease,
}

impl Folder {
    pub fn open(storage: &Path, session: &SessionId) -> Result<(Self, Replayed)> {
        let path = storage.join(session.as_str());
        let locked = || {
            Code::Locked.with(format!(
                "the session {session} is locked: it is open elsewhere"
            ))
        };
        let writer = Lease::write(&path)
            .map_err(archive_error)?
            .ok_or_else(locked)?;
        let (journal, replayed) = Journal::open(&path).map_err(archive_error)?;
        let folder = Self {
            storage: storage.into(),
            path,
            journal,
            broken: BTreeSet::new(),
            _writer: writer,
        };
        Ok((folder, replayed))
    }

    /// Writes the run files and then the journal, which therefore never speaks of a file that is
    /// not there. `fault` is asked before each, and lets a test fail it.
    pub fn write(&mut self, batch: Batch, fault: impl Fn() -> io::Result<()>) -> Written {
        let mut failed_runs = Vec::new();
        for (id, write) in batch.runs {
            if !self.broken.contains(&id)
                && let Err(error) =
                    fault().and_then(|()| write.write(&run::folder(&self.storage, &id)))
            {
                self.broken.insert(id.clone());
                failed_runs.push((id.clone(), error.to_string()));
            }
            if write.seal.is_some() {
                self.broken.remove(&id);
            }
        }
        for (key, report) in batch.reports {
            // The key is in the journal, so its task still does not run again.
            if let Err(error) = fault().and_then(|()| reports::write(&self.path, key, report)) {
                tracing::error!(%error, "the report of a keyed task could not be written");
            }
        }
        Written {
            failed_runs,
            journal: self
                .journal
                .write(batch.journal, fault)
                .map_err(archive_error),
        }
    }

    /// The journal, if it needs syncing. That is slow, so it is done without holding the folder.
    pub fn take_unsynced(&mut self) -> Option<Arc<File>> {
        self.journal.take_unsynced()
    }
}
