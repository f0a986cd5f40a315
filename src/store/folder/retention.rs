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
    files::{self, At},
    journal,
    lock::{self, Lease},
    reports, run,
    survey::{self, FoundRun, runs_in},
    wal,
};
use crate::{
    protocol::{ARTIFACTS, SessionId, Tree},
    store::disk::Disk,
};

/// The least time between two passes under the same limits.
pub const CLEANUP_INTERVAL: Duration = Duration::from_secs(300);
/// Holds the limits of the last whole pass, and has its time.
const STAMP: &str = ".cleanup";
/// Runs deleted under one hold of a folder, which whoever opens that session has to wait out.
const RUNS_PER_HOLD: usize = 200;
const TOO_LARGE: &str = "the archive was over its size limit";

/// When runs are deleted from an archive. By default, never.
///
/// Runs that an open session needs are always kept. A run is as old as the latest run of its conversation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The age at which a run goes, and a session's journal after its last run.
    pub max_age: Option<Duration>,
    /// The size of the runs that may be deleted, above which some go: first logs among
    /// the artifacts, then runs that no record needs, then the oldest.
    pub max_bytes: Option<u64>,
}

/// What a cleanup deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The folders of runs.
    pub runs: usize,
    /// Logs and other bulky artifacts, from runs that otherwise stay.
    pub logs: usize,
    /// Whole sessions.
    pub sessions: usize,
}

/// One pass over a storage folder.
pub struct Cleanup<'a> {
    pub storage: &'a Path,
    pub disk: &'a Disk,
    pub retention: Retention,
    /// Whether a session that has a writer is open in the store that is cleaning.
    pub is_own: &'a dyn Fn(&SessionId) -> bool,
    pub stopped: &'a dyn Fn() -> bool,
}

/// The runs that an open session needs, as of the journal with this first line.
#[derive(Default)]
struct Protected {
    header: Option<Vec<u8>>,
    runs: BTreeSet<PathBuf>,
    /// The folders of its subagents, in which a run may be about to begin.
    subagents: BTreeSet<PathBuf>,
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
            // A journal that lacks its last commits does not say which runs are needed.
            if wal::catch_up(&session, journal::FILE, self.disk).is_err() {
                continue;
            }
            let mut runs = Vec::from_iter(runs_in(&session));
            let is_doomed = |run: &FoundRun| self.expired(run.last_used) || is_pruning(&run.path);
            if runs.iter().any(is_doomed) {
                survey::age_by_conversation(self.storage, tree_of(&session).as_ref(), &mut runs);
                let old = Vec::from_iter(
                    runs.iter()
                        .filter(|it| is_doomed(it))
                        .map(|it| it.path.clone()),
                );
                pruned.runs += self.delete(&session, &old, "it was too old").len();
            }
            if self.delete_if_spent(&session) {
                pruned.sessions += 1;
            } else if self.retention.max_bytes.is_some() {
                let runs = runs_in(&session).take_while(|_| !(self.stopped)());
                sized.extend(
                    runs.filter(|run| is_ours(&run.path))
                        .map(|run| (survey::size(&run.path), run)),
                );
            }
        }
        if let Some(max_bytes) = self
            .retention
            .max_bytes
            .filter(|it| excess(&sized, *it) > 0)
        {
            let mut sized = self.unprotected(sized);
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

    /// Those of `runs` that may be deleted, each as old as its conversation. Protected runs are not
    /// counted, or they would push everything else out.
    fn unprotected(&self, runs: Vec<(u64, FoundRun)>) -> Vec<(u64, FoundRun)> {
        let sizes = BTreeMap::from_iter(runs.iter().map(|(bytes, run)| (run.path.clone(), *bytes)));
        let mut runs = Vec::from_iter(runs.into_iter().map(|(_, run)| run));
        let mut unprotected = BTreeSet::new();
        for runs in runs.chunk_by_mut(|a, b| session_of(&a.path) == session_of(&b.path)) {
            let (session, mut protected) =
                (session_of(&runs[0].path).to_owned(), Protected::default());
            if !(self.stopped)() && self.enter(&session, &mut protected).is_some() {
                survey::age_by_conversation(self.storage, tree_of(&session).as_ref(), runs);
                let paths = runs.iter().map(|run| run.path.clone());
                unprotected.extend(paths.filter(|path| !protected.runs.contains(path)));
            }
        }
        runs.retain(|run| unprotected.contains(&run.path));
        runs.into_iter()
            .map(|run| (sizes[&run.path], run))
            .collect()
    }

    /// Deletes the oldest logs among the artifacts until `runs` fit, since those are most of the
    /// bytes and the least of the value. A run that could never fit loses all its artifacts first.
    fn delete_bulk(&self, runs: &mut [(u64, FoundRun)], max_bytes: u64) -> usize {
        let (mut excess, mut deleted) = (excess(runs, max_bytes), 0);
        let mut protected = BTreeMap::<_, Protected>::new();
        runs.sort_by_key(|(bytes, run)| (*bytes <= max_bytes, run.last_used));
        for (bytes, run) in runs.iter_mut().take_while(|_| !(self.stopped)()) {
            if excess == 0 {
                break;
            }
            let (logs, session) = (bulk(&run.path, *bytes > max_bytes), session_of(&run.path));
            let protected = protected.entry(session.to_owned()).or_default();
            let hold = (!logs.is_empty())
                .then(|| self.enter(session, protected))
                .flatten();
            if hold.is_none() || protected.runs.contains(&run.path) {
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

    fn shrink(&self, mut runs: Vec<(u64, FoundRun)>, max_bytes: u64) -> usize {
        let mut excess = excess(&runs, max_bytes);
        if excess == 0 {
            return 0;
        }
        // Every journal counts: a session with no run of its own may have restored another's.
        let trees = self.sessions().filter_map(|session| tree_of(&session));
        let current =
            BTreeSet::from_iter(trees.flat_map(|tree| survey::needed_runs(self.storage, &tree)));
        // The runs of a conversation are all of one age, and their names sort from the first to the latest.
        runs.sort_by_cached_key(|(_, run)| {
            (
                current.contains(&run.path),
                run.last_used,
                run.path.file_name().map(ToOwned::to_owned),
            )
        });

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
        let (mut deleted, mut protected) = (Vec::new(), Protected::default());
        for some in runs.chunks(RUNS_PER_HOLD).take_while(|_| !(self.stopped)()) {
            let Some(_hold) = self.enter(session, &mut protected) else {
                break;
            };
            for path in some {
                if protected.runs.contains(&path.with_extension("")) || !is_ours(path) {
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
                    .filter(|owner| !protected.subagents.contains(*owner))
                    .map(fs::remove_dir);
            }
        }
        deleted
    }

    /// The right to clean a session's folder. It brings up to date what is `protected` in there.
    fn enter(&self, session: &Path, protected: &mut Protected) -> Option<Lease> {
        let hold = Lease::clean(session).ok()??;
        if !lock::has_writer(session) {
            *protected = Protected::default();
        } else if !(self.is_own)(&files::session_id(session)?) {
            return None;
        } else if let header = Some(survey::journal_header(session)?)
            && header != protected.header
        {
            let tree = tree_of(session)?;
            *protected = Protected {
                header,
                runs: survey::needed_runs(self.storage, &tree),
                subagents: tree
                    .records()
                    .map(|it| session.join(it.id.to_string()))
                    .collect(),
            };
            // A run's folder is made a moment before the journal tells of it.
            let has_ended = |run: &FoundRun| run.path.join(run::META).exists();
            let active = runs_in(session).filter(|run| !has_ended(run) && !is_pruning(&run.path));
            protected.runs.extend(active.map(|run| run.path));
        }
        Some(hold)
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
    // First, or playing it would bring back what is deleted next.
    let _ = fs::remove_file(session.join(wal::FILE));
    for run in runs_in(session).filter(|run| is_ours(&run.path)) {
        delete_run(&run.path)?;
        let _ = run.path.parent().map(fs::remove_dir);
    }
    let _ = fs::remove_dir_all(session.join(reports::FOLDER));
    let _ = fs::remove_file(journal.with_added_extension(wal::NEW_SUFFIX));
    fs::remove_file(&journal).at(&journal)?;
    let _ = fs::remove_file(session.join(lock::WRITER_LOCK));
    let _ = fs::remove_dir(session);
    tracing::info!(path = %session.display(), "deleted a session");
    Ok(())
}

fn excess(runs: &[(u64, FoundRun)], max_bytes: u64) -> u64 {
    let bytes: u64 = runs.iter().map(|(bytes, _)| bytes).sum();
    bytes.saturating_sub(max_bytes)
}

/// The artifacts of a run that are logs, or with `all` every one, with their sizes.
fn bulk(run: &Path, all: bool) -> Vec<(u64, PathBuf)> {
    let artifacts = run.join(ARTIFACTS);
    let is_bulk = |path: &Path| all || path.extension().is_some_and(|it| it == "log");
    let files = files::check_folder(&artifacts).map(|()| survey::files_in(&artifacts));
    let files = files.into_iter().flatten();
    files.filter(|(_, path)| is_bulk(path)).collect()
}

fn tree_of(session: &Path) -> Option<Tree> {
    Some(journal::replay(session).ok()?.session.state.tree)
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
