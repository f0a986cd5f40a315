//! An open session's folder, as its one writer holds it. Everything here blocks.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;
use uuid::Uuid;

use super::{
    files::{self, At, archive_error},
    journal,
    lock::Lease,
    reports, run,
    wal::{self, Op, Wal, WalRecord},
};
use crate::{
    protocol::{
        ARTIFACTS, Batch, Code, Committed, Result, RunChange, RunId, Saved, SessionId, Snapshot,
        StoredSession, Tree,
    },
    store::disk::{Disk, DiskOp},
};

/// How often a batch fails for the sake of one run's files before the others go on without those.
const TRIES_FOR_A_RUN: usize = 3;

pub struct FolderWriter {
    pub epoch: u64,
    storage: PathBuf,
    session: SessionId,
    disk: Disk,
    wal: Wal,
    /// 0 until a commit has written the journal's first line.
    journal_bytes: u64,
    /// The lengths of the logs of active runs.
    log_bytes: HashMap<Uuid, u64>,
    /// The batch that has failed so far, and will be given again.
    unfinished: Option<Commit>,
    /// On the folders of other sessions whose runs its records refer to.
    leases: Vec<Lease>,
    /// Last, so that the session is let go of after all else.
    _writer_lock: Lease,
}

struct Commit {
    record: WalRecord,
    is_logged: bool,
    tries: usize,
}

impl FolderWriter {
    /// With an `epoch`, it takes the place of the writer that had that one.
    pub fn open(
        storage: &Path,
        session: &SessionId,
        epoch: Option<u64>,
        disk: Disk,
    ) -> Result<(Self, StoredSession)> {
        let folder = storage.join(session.as_str());
        // The lock may still be held by a commit of the lost writer, which passes.
        let code = epoch.map_or(Code::Locked, |_| Code::Archive);
        let locked = || {
            code.with(format!(
                "the session {session} is locked: it is open elsewhere"
            ))
        };
        disk.before(DiskOp::MakeFolder(&folder))
            .at(&folder)
            .map_err(archive_error)?;
        let lock = Lease::write(&folder)
            .map_err(archive_error)?
            .ok_or_else(locked)?;
        let epoch = lock.begin_epoch(epoch).at(&folder).map_err(archive_error)?;
        let taken_over =
            || Code::Locked.with(format!("the session {session} has been opened elsewhere"));
        let mut writer = Self {
            epoch: epoch.ok_or_else(taken_over)?,
            storage: storage.into(),
            session: session.clone(),
            wal: Wal::open(&folder, disk.clone()).map_err(archive_error)?,
            disk,
            journal_bytes: 0,
            log_bytes: HashMap::new(),
            unfinished: None,
            leases: Vec::new(),
            _writer_lock: lock,
        };
        let mut stored = writer.read_journal(&folder).map_err(archive_error)?;
        writer.lease_others(&stored.state.tree);

        // A journal that has lost its end must not give out the ids of runs that are on disk.
        let ids = files::folders(&folder).filter_map(|it| it.file_name()?.to_str()?.parse().ok());
        if let Some(id) = ids.max().filter(|id| stored.state.tree.reserve_ids(*id)) {
            tracing::warn!(%session, "the journal has lost its end: it knows nothing of {id}, whose runs stay on disk");
        }
        Ok((writer, stored))
    }

    /// Replays the journal, and leaves it fit to be added to.
    fn read_journal(&mut self, folder: &Path) -> io::Result<StoredSession> {
        let path = folder.join(journal::FILE);
        if self.wal.behind().any(|it| it == Path::new(journal::FILE)) {
            return Err(io::Error::other("its last commits cannot be written to it")).at(&path);
        }
        let file = files::open(&path, OFlags::CREATE | OFlags::WRONLY)?;
        let replayed = journal::replay(folder)?;
        self.journal_bytes = replayed.bytes as u64;
        if replayed.is_outdated {
            let state = Some(replayed.session.state.clone());
            self.commit(&Batch {
                state,
                ..Batch::default()
            })?;
        } else if replayed.session.state == Snapshot::default() {
            // So that readers find the session. Its first commit writes this again, and durably.
            self.journal_bytes = 0;
            let mut header = Vec::new();
            journal::push_state(&mut header, &Snapshot::default());
            self.disk
                .before(DiskOp::Write(&path))
                .and_then(|()| fs::write(&path, header))
                .at(&path)?;
        } else if file.metadata().at(&path)?.len() > self.journal_bytes {
            file.set_len(self.journal_bytes)
                .and_then(|()| file.sync_data())
                .at(&path)?;
        }
        Ok(replayed.session)
    }

    /// A folder that cannot be leased is gone, which shows when its histories are looked for.
    fn lease_others(&mut self, tree: &Tree) {
        let sessions = tree
            .records()
            .flat_map(|it| it.runs())
            .map(|run| &run.session);
        let others = BTreeSet::from_iter(sessions.filter(|it| **it != self.session));
        let folders = others
            .into_iter()
            .map(|other| self.storage.join(other.as_str()));
        let folders = folders.inspect(|it| _ = wal::catch_up(it, journal::FILE, &self.disk));
        self.leases = folders
            .filter_map(|folder| Lease::share(&folder).ok())
            .collect();
    }

    pub fn commit(&mut self, batch: &Batch) -> io::Result<Committed> {
        // A restore can need runs again that cleanup has just found unneeded, so it waits for that.
        let own_folder = self.storage.join(self.session.as_str());
        let _no_cleaner = batch
            .state
            .as_ref()
            .map(|_| Lease::share(&own_folder))
            .transpose()?;
        let mut commit = self.unfinished.take().unwrap_or_else(|| self.begin(batch));
        match self.try_commit(&mut commit, batch) {
            Err(error) => {
                self.unfinished = Some(commit);
                Err(error)
            }
            committed => committed,
        }
    }

    fn begin(&mut self, batch: &Batch) -> Commit {
        if self.wal.is_full()
            && let Err(error) = self.wal.checkpoint()
        {
            tracing::warn!(%error, "the write-ahead log could not be emptied, and keeps what it holds");
        }
        let mut record = WalRecord::default();
        batch
            .runs
            .values()
            .for_each(|change| self.push_run(&mut record, change));
        for (key, report) in &batch.reports {
            let Some(report) = report.clone() else {
                record.push(reports::path(*key), Op::Delete, |_| ());
                continue;
            };
            let report = reports::with_output(&self.storage, batch, report);
            record.push(reports::FOLDER.into(), Op::Folder, |_| ());
            record.push(reports::path(*key), Op::Whole, |file| {
                files::push_line(file, &report)
            });
        }
        // The journal comes last, so that a reader finds in it nothing whose files are not there.
        self.push_journal(&mut record, batch);
        Commit {
            record: record.finish(),
            is_logged: false,
            tries: 0,
        }
    }

    fn try_commit(&mut self, commit: &mut Commit, batch: &Batch) -> io::Result<Committed> {
        if !commit.is_logged && !commit.record.is_empty() {
            self.wal.append(&commit.record)?;
            commit.is_logged = true;
        }
        let mut failures = self.wal.apply(&commit.record);
        commit.tries += 1;
        let holds_up_all = |owner: &PathBuf, error: &mut io::Error| match error.kind() {
            _ if owner == Path::new(journal::FILE) => true,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => true,
            ErrorKind::NotFound => false,
            _ => commit.tries < TRIES_FOR_A_RUN,
        };
        if let Some((_, error)) = failures.extract_if(.., holds_up_all).next() {
            return Err(error);
        }
        self.wal.set_aside(&failures);
        if let Some(state) = &batch.state {
            self.lease_others(&state.tree);
        }
        let broken = batch.runs.values().filter_map(|change| {
            let error = folder_of(&change.run)
                .ancestors()
                .find_map(|it| failures.get(it))?;
            tracing::error!(%error, "the files of a run could not be written");
            Some((change.run.clone(), error.to_string()))
        });
        Ok(Committed {
            broken_runs: broken.collect(),
        })
    }

    fn push_run(&mut self, record: &mut WalRecord, change: &RunChange) {
        let (id, folder) = (change.run.run, folder_of(&change.run));
        let log = folder.join(run::LOG);
        if !self.log_bytes.contains_key(&id) {
            // A run that another process began is not made anew if it is gone, since it may come back.
            let is_new = change.begins || change.output.is_some() && change.entries.is_empty();
            let op = if is_new { Op::Folder } else { Op::ExpectFolder };
            record.push(change.run.subagent.to_string().into(), op, |_| ());
            record.push(folder.clone(), op, |_| ());
        }
        let on_disk = || fs::symlink_metadata(change.run.folder(&self.storage).join(run::LOG));
        let log_bytes = (self.log_bytes.entry(id)).or_insert_with(|| match change.begins {
            true => 0,
            false => on_disk().map_or(0, |log| log.len()),
        });
        if change.begins {
            *log_bytes = record.push(log, Op::Whole, |log| {
                run::push_log_header(log);
                run::push_entries(log, &change.entries);
            });
            record.push(folder.join(ARTIFACTS), Op::Folder, |_| ());
        } else if !change.entries.is_empty() {
            *log_bytes += record.push(log, Op::At(*log_bytes), |log| {
                run::push_entries(log, &change.entries)
            });
        }
        if let Some(output) = &change.output {
            record.push(folder.join(run::RESULT), Op::Whole, |file| {
                file.extend(output.as_bytes())
            });
        }
        let Some(end) = &change.end else {
            return;
        };
        if end.saved == Saved::Checkpoint {
            let fill = |file: &mut _| run::push_checkpoint(file, end.after.clone(), *log_bytes);
            record.push(folder.join(run::CHECKPOINT), Op::Whole, fill);
        }
        record.push(folder.join(run::META), Op::Whole, |file| {
            run::push_meta(file, end)
        });
        self.log_bytes.remove(&id);
    }

    fn push_journal(&mut self, record: &mut WalRecord, batch: &Batch) {
        let path = PathBuf::from(journal::FILE);
        let push_facts = |lines: &mut _| {
            batch
                .facts
                .iter()
                .for_each(|it| files::push_line(lines, it))
        };
        self.journal_bytes = match (&batch.state, self.journal_bytes) {
            (Some(state), _) => {
                record.push(path, Op::Replace, |lines| journal::push_state(lines, state))
            }
            (None, bytes) if batch.facts.is_empty() => bytes,
            (None, 0) => record.push(path, Op::Replace, |lines| {
                journal::push_state(lines, &Snapshot::default());
                push_facts(lines);
            }),
            (None, bytes) => bytes + record.push(path, Op::At(bytes), push_facts),
        };
    }

    pub fn has_writes_to_make_up(&self) -> bool {
        self.wal.has_writes_to_make_up()
    }

    /// Makes those writes, and gives the folders of the runs that still lack one.
    pub fn make_up(&mut self) -> io::Result<Vec<PathBuf>> {
        self.wal.make_up()?;
        let folder = self.storage.join(self.session.as_str());
        Ok(self.wal.behind().map(|it| folder.join(it)).collect())
    }

    /// Leaves the session with nothing in its write-ahead log, unless that alone has a commit whole.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        match &self.unfinished {
            Some(commit) if commit.is_logged => Err(io::Error::other(
                "its last commit is only in its write-ahead log",
            )),
            _ => self.wal.checkpoint(),
        }
    }
}

/// Relative to the session's folder.
fn folder_of(run: &RunId) -> PathBuf {
    format!("{}/{}", run.subagent, run.run).into()
}
