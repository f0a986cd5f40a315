//! One generation's folder: what its files hold, and reading a history from them.

use std::{
    collections::HashSet,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{fs::Access, io::Errno};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    files::{self, At},
    lock::Lease,
};
use crate::protocol::{
    Entry, FORMAT_VERSION, History, Log, LogEntry, RunEnd, RunId, Timestamp, Transcript, Version,
};

pub const FORMAT: &str = "subagent.run";
pub const LOG: &str = "events.jsonl";
pub const META: &str = "meta.json";
pub const RESULT: &str = "result.md";
pub const CHECKPOINT: &str = "checkpoint.json";
/// The extension of a run's folder while cleanup deletes it.
pub const PRUNING: &str = "pruning";

#[derive(Serialize, Deserialize)]
struct Line<E> {
    at: Timestamp,
    /// In format 1: the event of the journal without which this line does not count.
    #[serde(default, skip_serializing)]
    seq: Option<u64>,
    #[serde(flatten)]
    entry: E,
}

/// A run's history at its end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Checkpoint {
    version: Version,
    /// The history that comes before the run's own log.
    #[serde(default)]
    after: History,
    /// The length of that log, by which one that has lost its last lines is noticed.
    #[serde(default)]
    log_bytes: u64,
    /// In format 1: the whole conversation, in place of the two fields above.
    #[serde(default, skip_serializing)]
    history: Option<Transcript>,
}

pub fn push_log_header(log: &mut Vec<u8>) {
    files::push_line(log, &json!({"format": FORMAT, "version": FORMAT_VERSION}));
}

pub fn push_entries(log: &mut Vec<u8>, entries: &[(Timestamp, LogEntry)]) {
    for (at, entry) in entries {
        files::push_line(
            log,
            &Line {
                at: *at,
                seq: None,
                entry,
            },
        );
    }
}

pub fn push_checkpoint(file: &mut Vec<u8>, after: History, log_bytes: u64) {
    files::push_line(
        file,
        &Checkpoint {
            version: Version,
            after,
            log_bytes,
            history: None,
        },
    );
}

pub fn push_meta(file: &mut Vec<u8>, end: &RunEnd) {
    let (record, latest) = (&end.record, &end.record.latest);
    let meta = json!({
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "subagentId": record.id,
        "parent": record.parent,
        "generation": latest.number,
        "label": record.label,
        "task": end.task,
        "agent": record.setup.agent,
        "model": record.setup.model,
        "tools": record.setup.tools,
        "cwd": end.cwd.to_string_lossy(),
        "status": latest.status(),
        "reason": latest.reason(),
        "failure": latest.end().and_then(|outcome| outcome.failure.as_ref()),
        "startedAt": latest.started_at,
        "finishedAt": latest.finished_at,
        "usage": latest.usage,
    });
    files::push_line(file, &meta);
}

/// The folder of a run that exists, put back if a cleanup had only begun on it.
pub fn locate(storage: &Path, run: &RunId) -> io::Result<PathBuf> {
    let folder = run.folder(storage);
    folder
        .ancestors()
        .skip(1)
        .take(2)
        .try_for_each(files::check_folder)?;
    files::check_folder(&folder).or_else(|missing| {
        let pruning = folder.with_extension(PRUNING);
        if files::check_folder(&pruning).is_err() {
            return Err(missing);
        }
        // Waits out a cleanup that is still at it. The log is the first thing that one deletes.
        let _no_cleaner = Lease::share(&storage.join(run.session.as_str()))?;
        if pruning.join(LOG).exists() {
            // This fails if another reader was quicker.
            let _ = fs::rename(pruning, &folder);
        }
        files::check_folder(&folder)
    })?;
    Ok(folder)
}

/// Whether a history of format 1 holds without this log, which a full disk may have kept from being
/// begun: there is something to continue from, and the journal vouches for none of the log's lines.
fn can_spare(history: &History, log: &Log) -> bool {
    log.upto == Some(0) && history.runs().next() != Some(&log.run)
}

/// Whether the files that `history` names itself are there, without reading any. In doubt, they are.
pub fn has_history(storage: &Path, history: &History) -> bool {
    let has = |run: &RunId, name| {
        let path = run.folder(storage).join(name);
        let is_there = || rustix::fs::access(&path, Access::EXISTS) != Err(Errno::NOENT);
        is_there() || locate(storage, run).is_ok() && is_there()
    };
    history.checkpoint.iter().all(|run| has(run, CHECKPOINT))
        && (history.logs.iter()).all(|log| has(&log.run, LOG) || can_spare(history, log))
}

fn read_checkpoint(folder: &Path) -> io::Result<Checkpoint> {
    let path = folder.join(CHECKPOINT);
    serde_json::from_slice(&files::read(&path)?).map_err(|error| files::corrupt(&path, error))
}

/// The history that the run in `folder` went on from, if it has ended and needs that.
pub fn history_before(folder: &Path) -> Option<History> {
    #[derive(Deserialize)]
    struct Link {
        after: History,
    }
    let link = serde_json::from_slice::<Link>(&files::read(&folder.join(CHECKPOINT)).ok()?);
    Some(link.ok()?.after)
}

/// Reads a history as it stands, with any calls that are still open. It refuses one with a run in any
/// of the folders that are `behind` their commits.
pub fn read_history(
    storage: &Path,
    history: &History,
    behind: &[PathBuf],
) -> io::Result<Transcript> {
    // Each checkpoint names the history before it, so the parts are found from the latest back.
    // `None` is a log that can be spared.
    let (mut parts, mut visited) = (Vec::new(), HashSet::new());
    let (mut history, mut transcript) = (history.clone(), Transcript::default());
    loop {
        let is_behind = |folder: &PathBuf| behind.iter().any(|it| folder.starts_with(it));
        if let Some(folder) = history
            .runs()
            .map(|run| run.folder(storage))
            .find(is_behind)
        {
            let why = "its last commits cannot be written out";
            return Err(io::Error::new(ErrorKind::ResourceBusy, why)).at(&folder);
        }
        for log in history.logs.iter().rev() {
            parts.push(
                match locate(storage, &log.run).and_then(|it| read_part(&it, log)) {
                    Err(error)
                        if error.kind() == ErrorKind::NotFound && can_spare(&history, log) =>
                    {
                        None
                    }
                    entries => Some(entries?),
                },
            );
        }
        let Some(run) = history.checkpoint else {
            break;
        };
        let folder = locate(storage, &run)?;
        let checkpoint = read_checkpoint(&folder)?;
        if let Some(whole) = checkpoint.history {
            transcript = whole;
            break;
        } else if !visited.insert(run.run) {
            return Err(files::corrupt(
                &folder.join(CHECKPOINT),
                "it goes on from itself",
            ));
        }
        parts.push(Some(read_log(&folder, None, checkpoint.log_bytes)?));
        history = checkpoint.after;
    }
    for part in parts.into_iter().rev() {
        match part {
            Some(entries) => entries
                .into_iter()
                .for_each(|entry| transcript.apply(entry)),
            None => transcript.distrust_end(),
        }
    }
    Ok(transcript)
}

fn read_part(folder: &Path, log: &Log) -> io::Result<Vec<Entry>> {
    let mut entries = read_log(folder, log.upto, 0)?;
    if log.entries > Some(entries.len()) {
        return Err(files::corrupt(
            &folder.join(LOG),
            "it has lost its last lines",
        ));
    }
    entries.truncate(log.entries.unwrap_or(usize::MAX));
    Ok(entries)
}

/// The entries in the log of the run in `folder`, which is at least `least_bytes` long.
pub fn read_log(folder: &Path, upto: Option<u64>, least_bytes: u64) -> io::Result<Vec<Entry>> {
    let path = &folder.join(LOG);
    let bytes = files::read(path)?;
    if files::whole_lines(&bytes).nth(1).is_none() {
        return Err(io::Error::new(ErrorKind::NotFound, "it is empty")).at(path);
    } else if (bytes.len() as u64) < least_bytes {
        return Err(files::corrupt(path, "it has lost its last lines"));
    }
    let lines = files::whole_lines(&bytes)
        .skip(1)
        .map(serde_json::from_slice::<Line<Entry>>);
    lines
        .take_while(|line| {
            !line
                .as_ref()
                .is_ok_and(|line| upto.is_some() && line.seq > upto)
        })
        .map(|line| Ok(line.map_err(|error| files::corrupt(path, error))?.entry))
        .collect()
}
