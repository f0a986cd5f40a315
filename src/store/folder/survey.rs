//! Finding a session's runs, and how much each is still needed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::OFlags;

use super::{files, journal, run};
use crate::protocol::{History, Tree};

pub struct FoundRun {
    pub path: PathBuf,
    /// When it, or any later run of the same conversation, last changed.
    pub last_used: SystemTime,
}

/// The folders of a session's runs, each with its own time.
pub fn runs_in(session: &Path) -> impl Iterator<Item = FoundRun> + use<> {
    let paths = files::folders(session).flat_map(|subagent| files::folders(&subagent));
    paths.filter_map(|path| {
        let last_used = fs::symlink_metadata(&path).ok()?.modified().ok()?;
        Some(FoundRun { path, last_used })
    })
}

/// Makes each of `runs` as young as the youngest that goes on from it, since a conversation needs all its runs.
pub fn age_by_conversation(storage: &Path, tree: Option<&Tree>, runs: &mut [FoundRun]) {
    let mut times = BTreeMap::from_iter(runs.iter().map(|it| (it.path.clone(), it.last_used)));
    let mut pass_on = |from: &Path, history: &History| {
        let time = times.get(from).copied();
        for earlier in history.runs() {
            times
                .entry(earlier.folder(storage))
                .and_modify(|own| *own = time.unwrap_or(*own).max(*own));
        }
    };
    for record in tree.into_iter().flat_map(Tree::records) {
        pass_on(&record.latest.run.folder(storage), &record.history);
    }
    // A run's name sorts after those of the runs that it goes on from.
    runs.sort_by(|a, b| b.path.file_name().cmp(&a.path.file_name()));
    for later in runs.iter() {
        run::history_before(&later.path).inspect(|before| pass_on(&later.path, before));
    }
    runs.iter_mut()
        .for_each(|run| run.last_used = times[&run.path]);
}

/// The folders of the runs that the records of `tree` need, for their outputs and their histories.
pub fn needed_runs(storage: &Path, tree: &Tree) -> BTreeSet<PathBuf> {
    let named = tree.records().flat_map(|record| record.runs());
    let (mut next, mut needed) = (
        Vec::from_iter(named.map(|it| it.folder(storage))),
        BTreeSet::new(),
    );
    while let Some(folder) = next.pop() {
        if needed.insert(folder.clone())
            && let Some(before) = run::history_before(&folder)
        {
            next.extend(before.runs().map(|run| run.folder(storage)));
        }
    }
    needed
}

/// The first line of a session's journal. Until that changes, nothing has been restored, and so no
/// run that was unneeded has become needed.
pub fn journal_header(session: &Path) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let file = files::open(&session.join(journal::FILE), OFlags::RDONLY).ok()?;
    BufReader::new(file).read_until(b'\n', &mut line).ok()?;
    Some(line)
}

pub fn size(run: &Path) -> u64 {
    files_in(run).map(|(bytes, _)| bytes).sum()
}

/// The files beneath `folder`, with their sizes.
pub fn files_in(folder: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    let entries = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .build();
    entries.flatten().filter_map(|entry| {
        let bytes = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
        Some((bytes, entry.into_path()))
    })
}
