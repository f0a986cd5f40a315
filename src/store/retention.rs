//! Deleting old runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::OFlags;

use super::{
    Lease,
    files::{self, At},
    journal, lock, reports, run,
};
use crate::protocol::{RunId, SessionId};

/// The least time between two passes under the same limits.
pub const CLEANUP_INTERVAL: Duration = Duration::from_secs(300);
/// Holds the limits of the last whole pass, and has its time.
const STAMP: &str = ".cleanup";
/// Runs deleted under one hold of a folder, which whoever opens that session has to wait out.
const RUNS_PER_HOLD: usize = 200;
const TOO_LARGE: &str = "the archive was over its size limit";

/// When runs are deleted from an archive. By default, never.
///
/// Runs that an open session needs are always kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The age at which a run goes, and a session's journal after its last run.
    pub max_age: Option<Duration>,
    /// The size of the runs that may be deleted, above which some go: first the saved output of
    /// commands, then superseded runs, then the oldest.
    pub max_bytes: Option<u64>,
}

/// What a cleanup deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// Runs.
    pub runs: usize,
    /// Logs and other bulky artifacts, from runs that otherwise stay.
    pub logs: usize,
    /// Whole sessions.
    pub sessions: usize,
}

/// One pass over a storage folder.
pub struct Cleanup<'a> {
    pub storage: &'a Path,
    pub retention: Retention,
    /// The runs that a session needs, if it is open in this supervisor.
    pub needed_by: &'a dyn Fn(&SessionId) -> Option<Vec<RunId>>,
    pub stopped: &'a dyn Fn() -> bool,
}

struct Found {
    path: PathBuf,
    modified: SystemTime,
}

impl Cleanup<'_> {
    /// Runs unless another pass is at work, or one with the same limits ended a short while ago.
    pub fn run_if_due(&self) -> io::Result<Pruned> {
        let path = self.storage.join(STAMP);
        let mut stamp = files::open(&path, OFlags::CREATE | OFlags::RDWR)?;
        let (limits, mut last) = (format!("{:?}", self.retention).into_bytes(), Vec::new());
        stamp.read_to_end(&mut last).at(&path)?;
        let age = stamp
            .metadata()
            .and_then(|meta| meta.modified())
            .at(&path)?
            .elapsed();
        if last == limits && age.is_ok_and(|age| age < CLEANUP_INTERVAL)
            || stamp.try_lock().is_err()
        {
            return Ok(Pruned::default());
        }
        let pruned = self.run();
        if !(self.stopped)() {
            stamp
                .set_len(0)
                .and_then(|()| stamp.write_all_at(&limits, 0))
                .at(&path)?;
        }
        stamp.unlock().at(&path)?;
        Ok(pruned)
    }

    pub fn run(&self) -> Pruned {
        let mut pruned = Pruned::default();
        if self.retention == Retention::default() {
            return pruned;
        }
        let mut sized = Vec::new();
        for session in self.sessions() {
            let doomed = |run: &Found| self.expired(run.modified) || is_pruning(&run.path);
            let old: Vec<_> = runs_in(&session)
                .filter(doomed)
                .map(|run| run.path)
                .collect();
            pruned.runs += self.delete(&session, &old, "it was too old").len();
            if self.delete_if_spent(&session) {
                pruned.sessions += 1;
            } else if self.retention.max_bytes.is_some()
                && let Some(needed) = self.enter(&session).map(|(_hold, needed)| needed)
            {
                // Protected runs are not counted, or they would push everything else out.
                let needed = self.folders(&needed);
                let runs = runs_in(&session).take_while(|_| !(self.stopped)());
                let runs = runs.filter(|run| !needed.contains(&run.path));
                sized.extend(
                    runs.filter(|run| is_ours(&run.path))
                        .map(|run| (size(&run.path), run)),
                );
            }
        }
        if let Some(max_bytes) = self.retention.max_bytes {
            pruned.logs = self.delete_bulk(&mut sized, max_bytes);
            pruned.runs += self.shrink(sized, max_bytes);
        }
        pruned
    }

    /// The folders that are named as sessions are, which those of worktrees and logs are not.
    fn sessions(&self) -> impl Iterator<Item = PathBuf> {
        let folders = files::folders(self.storage).take_while(|_| !(self.stopped)());
        folders.filter(|folder| files::session_id(folder).is_some())
    }

    fn expired(&self, modified: SystemTime) -> bool {
        let age = modified.elapsed().unwrap_or_default();
        self.retention.max_age.is_some_and(|max_age| age >= max_age)
    }

    fn folders(&self, runs: &[RunId]) -> BTreeSet<PathBuf> {
        runs.iter()
            .map(|id| run::folder(self.storage, id))
            .collect()
    }

    /// Deletes the oldest logs among the artifacts until `runs` fit, since those are most of the
    /// bytes and the least of the value. A run that could never fit loses all its artifacts first.
    fn delete_bulk(&self, runs: &mut [(u64, Found)], max_bytes: u64) -> usize {
        let (mut excess, mut deleted) = (excess(runs, max_bytes), 0);
        runs.sort_by_key(|(bytes, run)| (*bytes <= max_bytes, run.modified));
        for (bytes, run) in runs.iter_mut().take_while(|_| !(self.stopped)()) {
            let logs = if excess > 0 {
                bulk(&run.path, *bytes > max_bytes)
            } else {
                break;
            };
            let hold = (!logs.is_empty())
                .then(|| self.enter(session_of(&run.path)))
                .flatten();
            if hold
                .as_ref()
                .is_none_or(|(_, needed)| self.folders(needed).contains(&run.path))
            {
                continue;
            }
            for (size, log) in logs
                .into_iter()
                .filter(|(_, log)| fs::remove_file(log).is_ok())
            {
                tracing::info!(path = %log.display(), why = TOO_LARGE, "deleted an artifact");
                (*bytes, excess) = (bytes.saturating_sub(size), excess.saturating_sub(size));
                deleted += 1;
            }
        }
        deleted
    }

    fn shrink(&self, mut runs: Vec<(u64, Found)>, max_bytes: u64) -> usize {
        let mut excess = excess(&runs, max_bytes);
        if excess == 0 {
            return 0;
        }
        // Every journal counts: a session with no run of its own may have restored another's.
        let mut current = BTreeSet::new();
        for replayed in self
            .sessions()
            .flat_map(|session| journal::replay(&session))
        {
            let needed = replayed
                .state
                .tree
                .records()
                .flat_map(|record| record.runs());
            current.extend(needed.map(|id| run::folder(self.storage, id)));
        }
        runs.sort_by_cached_key(|(_, run)| (current.contains(&run.path), run.modified));

        let (mut runs, mut deleted) = (runs.into_iter().peekable(), 0);
        // Each round picks just enough. Another follows if some of those were protected.
        while excess > 0 && runs.peek().is_some() {
            let (mut picked, mut sizes, mut enough) =
                (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new(), 0);
            while let Some((bytes, run)) = runs.next_if(|_| enough < excess) {
                enough += bytes;
                sizes.insert(run.path.clone(), bytes);
                picked
                    .entry(session_of(&run.path).to_owned())
                    .or_default()
                    .push(run.path);
            }
            for path in picked
                .iter()
                .flat_map(|(session, paths)| self.delete(session, paths, TOO_LARGE))
            {
                excess = excess.saturating_sub(sizes[path]);
                deleted += 1;
            }
        }
        deleted
    }

    /// Deletes those of a session's `runs` that are ours and unprotected, and returns them.
    fn delete<'p>(&self, session: &Path, runs: &'p [PathBuf], why: &str) -> Vec<&'p PathBuf> {
        let mut deleted = Vec::new();
        for some in runs.chunks(RUNS_PER_HOLD).take_while(|_| !(self.stopped)()) {
            let Some((_hold, needed)) = self.enter(session) else {
                break;
            };
            let own = |id: &RunId| session.join(id.subagent.to_string());
            let living: BTreeSet<_> = needed.iter().map(own).collect();
            let needed = self.folders(&needed);
            for path in some {
                if needed.contains(&path.with_extension("")) || !is_ours(path) {
                    continue;
                }
                match delete_run(path) {
                    Ok(()) => {
                        tracing::info!(path = %path.display(), why, "deleted a run");
                        deleted.push(path);
                    }
                    Err(error) => tracing::warn!(%error, "a run could not be deleted"),
                }
                // This fails unless it is empty. A living subagent may be about to add a run.
                let _ = path
                    .parent()
                    .filter(|owner| !living.contains(*owner))
                    .map(fs::remove_dir);
            }
        }
        deleted
    }

    /// The right to clean a session's folder, and the runs to leave in it.
    fn enter(&self, session: &Path) -> Option<(Lease, Vec<RunId>)> {
        let hold = Lease::clean(session).ok()??;
        match lock::has_writer(session) {
            true => Some((hold, (self.needed_by)(&files::session_id(session)?)?)),
            false => Some((hold, Vec::new())),
        }
    }

    /// Deletes a closed session that is old and has no run left.
    fn delete_if_spent(&self, session: &Path) -> bool {
        let spent = || {
            let modified =
                fs::symlink_metadata(session.join(journal::FILE)).and_then(|meta| meta.modified());
            modified.is_ok_and(|modified| self.expired(modified))
                && !runs_in(session).any(|run| is_ours(&run.path))
        };
        // The second look is the one that counts: nobody can open the session during it.
        let hold = spent()
            .then(|| Lease::clean(session).ok().flatten())
            .flatten();
        hold.is_some() && !lock::has_writer(session) && spent() && delete_session(session).is_ok()
    }
}

/// Deletes what is ours in a session's folder. The caller must have the right to clean it.
pub fn delete_session(session: &Path) -> io::Result<()> {
    let journal = session.join(journal::FILE);
    if !journal::is_in(session) {
        return Err(files::corrupt(&journal, "it belongs to another program"));
    }
    for run in runs_in(session).filter(|run| is_ours(&run.path)) {
        delete_run(&run.path)?;
        let _ = run.path.parent().map(fs::remove_dir);
    }
    let _ = fs::remove_dir_all(session.join(reports::FOLDER));
    let _ = fs::remove_file(session.join(journal::NEXT_FILE));
    fs::remove_file(&journal).at(&journal)?;
    let _ = fs::remove_file(session.join(lock::WRITER_LOCK));
    let _ = fs::remove_dir(session);
    tracing::info!(path = %session.display(), "deleted a session");
    Ok(())
}

fn excess(runs: &[(u64, Found)], max_bytes: u64) -> u64 {
    let bytes: u64 = runs.iter().map(|(bytes, _)| bytes).sum();
    bytes.saturating_sub(max_bytes)
}

/// The artifacts of a run that are logs, or with `all` every one, with their sizes.
fn bulk(run: &Path, all: bool) -> Vec<(u64, PathBuf)> {
    let artifacts = run.join(run::ARTIFACTS);
    let is_bulk = |path: &Path| all || path.extension().is_some_and(|it| it == "log");
    let files = files::check_folder(&artifacts).map(|()| files_in(&artifacts));
    let files = files.into_iter().flatten();
    files.filter(|(_, path)| is_bulk(path)).collect()
}

fn runs_in(session: &Path) -> impl Iterator<Item = Found> + use<> {
    let paths = files::folders(session).flat_map(|subagent| files::folders(&subagent));
    paths.filter_map(|path| {
        let modified = fs::symlink_metadata(&path).ok()?.modified().ok()?;
        Some(Found { path, modified })
    })
}

fn session_of(run: &Path) -> &Path {
    run.ancestors().nth(2).unwrap_or(run)
}

fn is_pruning(run: &Path) -> bool {
    run.extension()
        .is_some_and(|extension| extension == run::PRUNING)
}

/// A run that was cut off has no `meta.json`, or half of one, so its log is tagged too.
fn is_ours(run: &Path) -> bool {
    let mut tags = [run::META, run::LOG]
        .into_iter()
        .filter_map(|file| files::format_of(&run.join(file)).ok());
    tags.find(|tag| !tag.is_empty())
        .is_some_and(|tag| tag == run::FORMAT)
}

/// At every step the run is either whole or visibly not, and still tagged as ours.
fn delete_run(run: &Path) -> io::Result<()> {
    let pruning = run.with_extension(run::PRUNING);
    fs::rename(run, &pruning).at(run)?;
    let (log, tag) = (pruning.join(run::LOG), pruning.join(run::META));
    match (fs::symlink_metadata(&log), files::format_of(&tag)) {
        (Ok(_), Ok(format)) if format == run::FORMAT => fs::remove_file(&log).at(&log)?,
        (Ok(_), _) => fs::rename(&log, &tag).at(&log)?,
        (Err(_), _) => {}
    }
    for entry in fs::read_dir(&pruning).at(&pruning)? {
        let entry = entry.at(&pruning)?;
        match entry.path() {
            path if path == tag => {}
            path if entry.file_type()?.is_dir() => fs::remove_dir_all(&path).at(&path)?,
            path => fs::remove_file(&path).at(&path)?,
        }
    }
    fs::remove_dir_all(&pruning).at(&pruning)
}

fn size(run: &Path) -> u64 {
    files_in(run).map(|(bytes, _)| bytes).sum()
}

fn files_in(folder: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    let entries = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .build();
    entries.flatten().filter_map(|entry| {
        let bytes = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
        Some((bytes, entry.into_path()))
    })
}
