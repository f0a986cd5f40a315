//! A session's write-ahead log, which makes a set of file writes atomic and durable with one sync.
//!
//! 1. No file is written before the record that describes the write is synced.
//! 2. Playing a record again changes nothing that it has changed before.
//! 3. The log is emptied only once every file that its records touch is written and synced.
//!
//! A record is a frame, the bytes to write, and a list of the writes in JSON. The frame is three
//! little-endian `u64`s: the XXH3 of the rest of the record, and the lengths of the two other parts.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, ErrorKind, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    files::{self, At},
    lock::{self, Lease},
};
use crate::store::disk::{Disk, DiskOp};

pub const FILE: &str = "commit.wal";
/// What a file that is replaced in one step is called until then.
pub const NEW_SUFFIX: &str = "new";
const FRAME_BYTES: usize = 24;
/// The log is emptied once it is this long and holds this many records, so that a busy session
/// seldom waits for that. Past [`MOST_BYTES`] it is emptied in any case.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_RECORDS: usize = 256;
const MOST_BYTES: u64 = 64 << 20;
/// Above this many files and folders, syncing the whole file system is quicker than syncing each.
const MOST_SYNCS: usize = 32;

/// File writes within a session's folder that are committed together.
pub struct WalRecord {
    bytes: Vec<u8>,
    writes: Vec<FileWrite>,
}

#[derive(Serialize, Deserialize)]
struct FileWrite {
    /// Relative to the session's folder.
    path: PathBuf,
    op: Op,
    /// Where in the record its bytes are.
    bytes: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Op {
    /// Makes a folder, unless it exists.
    Folder,
    /// Fails unless there is a folder, so that no later write goes through a link.
    ExpectFolder,
    /// Makes the bytes the whole file.
    Whole,
    /// The same in one step, for a file that others may be reading.
    Replace,
    /// Writes the bytes at this offset of a file that exists.
    At(u64),
    Delete,
}

/// The writes that failed, by the folder or file that they are for. All later ones within it were skipped.
pub type Failures = BTreeMap<PathBuf, io::Error>;

impl Default for WalRecord {
    fn default() -> Self {
        Self {
            bytes: vec![0; FRAME_BYTES],
            writes: Vec::new(),
        }
    }
}

impl WalRecord {
    /// Adds a write of whatever `fill` appends, and gives the length of that.
    pub fn push(&mut self, path: PathBuf, op: Op, fill: impl FnOnce(&mut Vec<u8>)) -> u64 {
        let start = self.bytes.len();
        fill(&mut self.bytes);
        let bytes = start..self.bytes.len();
        self.writes.push(FileWrite { path, op, bytes });
        (self.bytes.len() - start) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// Adds the list of writes and fills in the frame. Nothing may be pushed after this.
    pub fn finish(mut self) -> Self {
        let data_end = self.bytes.len();
        files::push_line(&mut self.bytes, &self.writes);
        let lengths = [data_end - FRAME_BYTES, self.bytes.len() - data_end];
        let lengths = lengths.map(|length| (length as u64).to_le_bytes());
        self.bytes[8..FRAME_BYTES].copy_from_slice(lengths.as_flattened());
        let checksum = xxh3_64(&self.bytes[8..]);
        self.bytes[..8].copy_from_slice(&checksum.to_le_bytes());
        self
    }

    /// The record that `log` begins with, unless that is torn or was never written.
    fn parse(log: &[u8]) -> Option<Self> {
        let (frame, _) = log.get(..FRAME_BYTES)?.as_chunks();
        let [checksum, data, list] = [0, 1, 2].map(|field| u64::from_le_bytes(frame[field]));
        let data_end = FRAME_BYTES.checked_add(data.try_into().ok()?)?;
        let bytes = log.get(..data_end.checked_add(list.try_into().ok()?)?)?;
        let list = (xxh3_64(&bytes[8..]) == checksum).then(|| &bytes[data_end..])?;
        let writes: Vec<FileWrite> = serde_json::from_slice(list).ok()?;
        // An archive may come from anywhere, and must write nothing outside its folder.
        let is_sound = |write: &FileWrite| {
            let stays_inside = write
                .path
                .components()
                .all(|it| matches!(it, Component::Normal(_)));
            stays_inside && bytes.get(write.bytes.clone()).is_some()
        };
        let bytes = bytes.to_vec();
        writes
            .iter()
            .all(is_sound)
            .then_some(Self { bytes, writes })
    }
}

impl WalRecord {
    /// The same writes, each after a look at the folders above it, which may have changed since.
    fn with_checked_folders(mut self) -> Self {
        let checked = self.writes.into_iter().flat_map(|write| {
            let folders = write
                .path
                .ancestors()
                .skip(1)
                .filter(|it| !it.as_os_str().is_empty());
            let checks = folders.map(|folder| FileWrite {
                path: folder.into(),
                op: Op::ExpectFolder,
                bytes: 0..0,
            });
            Vec::from_iter(checks).into_iter().rev().chain([write])
        });
        self.writes = checked.collect();
        self
    }
}

impl FileWrite {
    /// What fails with it: a whole run, or else its own file.
    fn owner(&self) -> PathBuf {
        self.path.components().take(2).collect()
    }
}

pub struct Wal {
    folder: PathBuf,
    disk: Disk,
    file: File,
    /// Where its last whole record ends.
    len: u64,
    records: usize,
    /// Its own name, and that of its folder, have been synced.
    is_anchored: bool,
    /// The files and folders that have changed since it was emptied, up to one more than [`MOST_SYNCS`].
    unsynced: BTreeSet<PathBuf>,
    /// Runs and files that lack a write. They get no later one until that is made up, or they would have a gap.
    behind: BTreeSet<PathBuf>,
    /// A sync has failed, after which the system may have dropped the writes that it was for.
    is_in_doubt: bool,
    /// It could not be emptied, and is not tried again before it is this long.
    retry_at: u64,
}

impl Wal {
    /// Opens the log in `folder` and plays it. Nobody else may write there meanwhile.
    pub fn open(folder: &Path, disk: Disk) -> io::Result<Self> {
        let path = folder.join(FILE);
        if !path.exists() {
            disk.before(DiskOp::Write(&path)).at(&path)?;
        }
        let mut wal = Self {
            file: files::open(&path, OFlags::CREATE | OFlags::RDWR)?,
            folder: folder.into(),
            disk,
            len: 0,
            records: 0,
            is_anchored: false,
            unsynced: BTreeSet::new(),
            behind: BTreeSet::new(),
            is_in_doubt: false,
            retry_at: 0,
        };
        let length = wal.file.metadata().at(&path)?.len();
        if length > 0 {
            // The process may have died before it synced its last record (1).
            wal.sync_log()?;
            wal.len = wal.replay(length, |_| true)?;
            wal.truncate(wal.len)?;
        }
        Ok(wal)
    }

    /// The files and runs that lack a write which could not be made.
    pub fn behind(&self) -> impl Iterator<Item = &Path> {
        self.behind.iter().map(PathBuf::as_path)
    }

    /// Makes `record` durable. After an error it may be appended again.
    pub fn append(&mut self, record: &WalRecord) -> io::Result<()> {
        let path = self.folder.join(FILE);
        self.disk.before(DiskOp::Write(&path)).at(&path)?;
        self.file.write_all_at(&record.bytes, self.len).at(&path)?;
        self.sync_log()?;
        self.len += record.bytes.len() as u64;
        self.records += 1;
        Ok(())
    }

    fn sync_log(&mut self) -> io::Result<()> {
        let path = self.folder.join(FILE);
        self.disk
            .sync(DiskOp::Sync(&path), || self.file.sync_data())
            .at(&path)?;
        if !self.is_anchored {
            self.folder
                .ancestors()
                .take(2)
                .try_for_each(|it| self.sync_path(it))?;
            self.is_anchored = true;
        }
        Ok(())
    }

    /// Makes the writes of a record that has been appended.
    pub fn apply(&mut self, record: &WalRecord) -> Failures {
        self.apply_where(record, |_| true)
    }

    fn apply_where(&mut self, record: &WalRecord, wanted: impl Fn(&Path) -> bool) -> Failures {
        let mut failures = Failures::new();
        for write in &record.writes {
            let owner = write.owner();
            if !wanted(&owner) || owner.ancestors().any(|it| failures.contains_key(it)) {
                continue;
            }
            let written = match owner.ancestors().any(|it| self.behind.contains(it)) {
                true => Err(io::Error::new(
                    ErrorKind::NotFound,
                    "it lacks an earlier write",
                ))
                .at(&owner),
                false => self.write(write, &record.bytes[write.bytes.clone()]),
            };
            failures.extend(written.err().map(|error| (owner, error)));
        }
        failures
    }

    /// Gives up for now on writes that have failed. The log keeps them, to be made up later.
    pub fn set_aside(&mut self, failures: &Failures) {
        // Nothing can be added to what somebody has deleted, and nothing is to be made up.
        let to_make_up = failures
            .iter()
            .filter(|(_, error)| error.kind() != ErrorKind::NotFound);
        self.behind
            .extend(to_make_up.map(|(owner, _)| owner.clone()));
    }

    fn write(&mut self, write: &FileWrite, bytes: &[u8]) -> io::Result<()> {
        let path = self.folder.join(&write.path);
        match write.op {
            Op::ExpectFolder => return files::check_folder(&path),
            Op::Folder => self.disk.before(DiskOp::MakeFolder(&path)).at(&path)?,
            _ => self.disk.before(DiskOp::Write(&path)).at(&path)?,
        }
        let create = |path: &Path| {
            let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::WRONLY;
            files::open(path, flags)?.write_all(bytes).at(path)
        };
        match write.op {
            Op::Folder | Op::ExpectFolder => files::create_folder(&path)?,
            Op::Whole => create(&path)?,
            Op::Replace => {
                let new = path.with_added_extension(NEW_SUFFIX);
                create(&new).and_then(|()| fs::rename(&new, &path).at(&path))?;
            }
            Op::At(offset) => files::open(&path, OFlags::WRONLY)?
                .write_all_at(bytes, offset)
                .at(&path)?,
            Op::Delete => fs::remove_file(&path).at(&path)?,
        }
        if self.unsynced.len() <= MOST_SYNCS {
            let names_changed = !matches!(write.op, Op::At(_));
            self.unsynced
                .extend(path.parent().filter(|_| names_changed).map(PathBuf::from));
            self.unsynced
                .extend((!matches!(write.op, Op::Folder | Op::Delete)).then_some(path));
        }
        Ok(())
    }

    /// Plays the records within the first `length` bytes again (2), and gives where they end.
    fn replay(&mut self, length: u64, wanted: impl Fn(&Path) -> bool) -> io::Result<u64> {
        let mut log = vec![0; length as usize];
        self.file
            .read_exact_at(&mut log, 0)
            .at(&self.folder.join(FILE))?;
        let mut end = 0;
        while let Some(record) = WalRecord::parse(&log[end..]) {
            end += record.bytes.len();
            let failures = self.apply_where(&record.with_checked_folders(), &wanted);
            self.set_aside(&failures);
        }
        Ok(end as u64)
    }

    pub fn has_writes_to_make_up(&self) -> bool {
        self.is_in_doubt || !self.behind.is_empty()
    }

    /// Makes again each write that has failed, or that the system may have dropped.
    pub fn make_up(&mut self) -> io::Result<()> {
        if self.has_writes_to_make_up() {
            let (behind, all) = (std::mem::take(&mut self.behind), self.is_in_doubt);
            let replayed = self.replay(self.len, |owner| {
                all || behind
                    .iter()
                    .any(|it| owner.starts_with(it) || it.starts_with(owner))
            });
            replayed.inspect_err(|_| self.behind = behind)?;
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        let is_long =
            self.len >= LEAST_BYTES && self.records >= LEAST_RECORDS || self.len >= MOST_BYTES;
        is_long && self.len >= self.retry_at
    }

    /// Syncs all that its records have written, and empties it (3). After an error it is as it was.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        if self.len == 0 {
            return Ok(());
        }
        self.retry_at = self.len * 2;
        self.make_up()?;
        if let Some(owner) = self.behind.first() {
            return Err(io::Error::other("it cannot be written")).at(&self.folder.join(owner));
        }
        self.is_in_doubt = true;
        self.sync_written()?;
        self.is_in_doubt = false;
        (self.unsynced, self.records, self.retry_at) = Default::default();
        self.truncate(0)
    }

    fn sync_written(&self) -> io::Result<()> {
        if self.unsynced.len() > MOST_SYNCS {
            return self
                .disk
                .sync(DiskOp::SyncAll, || sync_file_system(&self.file))
                .at(&self.folder);
        }
        let synced = self.unsynced.iter().map(|path| self.sync_path(path));
        // Cleanup may have deleted a run since it was written.
        synced
            .filter(|it| {
                !it.as_ref()
                    .is_err_and(|error| error.kind() == ErrorKind::NotFound)
            })
            .collect()
    }

    fn sync_path(&self, path: &Path) -> io::Result<()> {
        let sync = || files::open(path, OFlags::RDONLY)?.sync_all();
        self.disk.sync(DiskOp::Sync(path), sync).at(path)
    }

    /// Later records must not land on what is left of earlier ones, so the new length is synced.
    fn truncate(&mut self, len: u64) -> io::Result<()> {
        let path = self.folder.join(FILE);
        self.disk
            .before(DiskOp::Write(&path))
            .and_then(|()| self.file.set_len(len))
            .at(&path)?;
        self.len = len;
        self.sync_log()
    }
}

#[cfg(target_os = "linux")]
fn sync_file_system(file: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(file)?)
}

/// `sync` hands every file system's writes to the drives, and a full sync of any file then flushes
/// the cache of its own drive.
#[cfg(not(target_os = "linux"))]
fn sync_file_system(file: &File) -> io::Result<()> {
    rustix::fs::sync();
    file.sync_all()
}

/// Brings the files of a session that nobody has open up to its last commit, for one who only reads.
/// Where that cannot be done, as on a read-only copy, it is an error only if the journal lacks a commit.
pub fn catch_up(folder: &Path, journal: &str, disk: &Disk) -> io::Result<()> {
    let log = fs::symlink_metadata(folder.join(FILE))
        .ok()
        .filter(|log| log.len() > 0);
    let Some(last_commit) = log.and_then(|log| log.modified().ok()) else {
        return Ok(());
    };
    let caught_up = Lease::clean(folder).and_then(|hold| match hold {
        // Whoever has the folder is catching up too, or has done so.
        None => Lease::share(folder).map(drop),
        Some(_) if lock::has_writer(folder) => Ok(()),
        Some(_hold) => {
            let emptied = Wal::open(folder, disk.clone())?.checkpoint();
            // The journal's time is the session's, which reading it does not change.
            files::open(&folder.join(journal), OFlags::WRONLY)?.set_modified(last_commit)?;
            emptied
        }
    });
    let Err(error) = caught_up else {
        return Ok(());
    };
    let why = format!("its last commits are only in {FILE}, and cannot be written out: {error}");
    match has_all_writes(folder, Path::new(journal))? {
        true => Ok(()),
        false => Err(io::Error::other(why)).at(folder),
    }
}

/// Whether the file at `path` in `folder` is as the log's records leave it.
fn has_all_writes(folder: &Path, path: &Path) -> io::Result<bool> {
    let (log, file) = (
        files::read(&folder.join(FILE))?,
        files::read(&folder.join(path)).unwrap_or_default(),
    );
    let (mut rest, mut has_all) = (&log[..], true);
    while let Some(record) = WalRecord::parse(rest) {
        rest = &rest[record.bytes.len()..];
        for write in record.writes.iter().filter(|write| write.path == path) {
            let has_at = |offset| {
                file.get(offset..)
                    .is_some_and(|it| it.starts_with(&record.bytes[write.bytes.clone()]))
            };
            has_all = match write.op {
                Op::At(offset) => has_all && has_at(offset as usize),
                _ => has_at(0),
            };
        }
    }
    Ok(has_all)
}
