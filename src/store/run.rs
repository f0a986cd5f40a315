//! One generation's folder.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{Access, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Lease,
    files::{self, At},
};
use crate::protocol::{
    Entry, FORMAT_VERSION, History, Inline, Log, Outcome, Record, RunId, Timestamp, Transcript,
    Version,
};

pub(super) const FORMAT: &str = "subagent.run";
pub(super) const LOG: &str = "events.jsonl";
pub(super) const META: &str = "meta.json";
pub(super) const PRUNING: &str = "pruning";
pub(super) const RESULT: &str = "result.md";
const CHECKPOINT: &str = "checkpoint.json";
pub(super) const ARTIFACTS: &str = "artifacts";

#[derive(Serialize, Deserialize)]
struct Line<E> {
    at: Timestamp,
    /// The journal event without which this line does not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    seq: Option<u64>,
    #[serde(flatten)]
    entry: E,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint<T> {
    version: Version,
    history: T,
}

pub fn folder(storage: &Path, run: &RunId) -> PathBuf {
    storage.join(run.to_string())
}

pub fn artifacts(storage: &Path, run: &RunId) -> PathBuf {
    folder(storage, run).join(ARTIFACTS)
}

/// What a run's folder has yet to hold.
#[derive(Default)]
pub struct RunWrite {
    create: bool,
    log: Vec<u8>,
    pub seal: Option<Seal>,
}

/// The files that are written once, at the end.
pub struct Seal {
    pub record: Arc<Record>,
    pub outcome: Outcome,
    pub finished_at: Timestamp,
    pub task: Arc<str>,
    pub cwd: PathBuf,
    pub output: Option<Arc<str>>,
    pub checkpoint: Option<Transcript>,
}

impl RunWrite {
    /// Makes the folder, and begins its log.
    pub fn create(&mut self) {
        self.create = true;
        files::push_line(
            &mut self.log,
            &json!({"format": FORMAT, "version": FORMAT_VERSION}),
        );
    }

    pub fn log(&mut self, at: Timestamp, seq: Option<u64>, entry: &Entry) {
        files::push_line(&mut self.log, &Line { at, seq, entry });
    }

    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        let write = |name, flags, bytes: &[u8]| {
            let path = folder.join(name);
            files::open(&path, flags | OFlags::WRONLY)?
                .write_all(bytes)
                .at(&path)
        };
        let new = OFlags::CREATE | OFlags::TRUNC;
        if self.create {
            folder.parent().map(files::create_folder).transpose()?;
            files::create_folder(folder)?;
            write(LOG, new, &self.log)?;
            files::create_folder(&folder.join(ARTIFACTS))?;
        } else if !self.log.is_empty() {
            write(LOG, OFlags::APPEND, &self.log)?;
        }
        let Some(seal) = &self.seal else {
            return Ok(());
        };
        // A recovery seals runs that an earlier process made.
        folder
            .ancestors()
            .take(2)
            .try_for_each(files::check_folder)?;
        if let Some(output) = &seal.output {
            write(RESULT, new, output.as_bytes())?;
        }
        let mut line = Vec::new();
        if let Some(history) = &seal.checkpoint {
            line.reserve(history.bytes() * 9 / 8 + 1024);
            files::push_line(
                &mut line,
                &Checkpoint {
                    version: Version,
                    history,
                },
            );
            write(CHECKPOINT, new, &line)?;
            line.clear();
        }
        files::push_line(&mut line, &seal.meta());
        write(META, new, &line)
    }
}

impl Seal {
    fn meta(&self) -> impl Serialize {
        let (record, latest) = (&self.record, &self.record.latest);
        json!({
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "subagentId": record.id,
            "parent": record.parent,
            "generation": latest.number,
            "label": record.label,
            "task": self.task,
            "agent": record.setup.agent,
            "model": record.setup.model,
            "tools": record.setup.tools,
            "cwd": self.cwd.to_string_lossy(),
            "status": self.outcome.status,
            "reason": self.outcome.reason,
            "failure": self.outcome.failure,
            "startedAt": latest.started_at,
            "finishedAt": self.finished_at,
            "usage": latest.usage,
        })
    }
}

/// The folder of a run that exists, put back if a cleanup had only begun on it.
pub(super) fn locate(storage: Option<&Path>, run: &RunId) -> io::Result<PathBuf> {
    let no_archive = || io::Error::other("it is in an archive, and this session has none");
    let storage = storage.ok_or_else(no_archive)?;
    let folder = folder(storage, run);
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

/// Whether a history holds without this log, which a full disk may have kept from being begun:
/// there is something to continue from, and the journal vouches for none of the log's lines.
fn can_spare(history: &History, log: &Log) -> bool {
    log.upto == 0 && history.runs().next() != Some(&log.run)
}

/// Whether every part of a history is there, without reading any. In doubt, it is.
pub fn exists(storage: Option<&Path>, inline: &Inline, history: &History) -> bool {
    let on_disk = |run: &RunId, name| {
        storage.is_some_and(|storage| {
            let path = storage.join(format!("{run}/{name}"));
            let present = || rustix::fs::access(&path, Access::EXISTS) != Err(Errno::NOENT);
            present() || locate(Some(storage), run).is_ok() && present()
        })
    };
    let kept = |run: &RunId| {
        inline
            .get(&run.run)
            .is_some_and(|kept| kept.checkpoint.is_some())
    };
    history
        .checkpoint
        .iter()
        .all(|run| kept(run) || on_disk(run, CHECKPOINT))
        && (history.logs.iter()).all(|log| on_disk(&log.run, LOG) || can_spare(history, log))
}

/// Reads a history to continue from. `inline` is its checkpoint, if that is in memory.
pub fn load(
    storage: Option<&Path>,
    inline: Option<Transcript>,
    history: &History,
) -> io::Result<Transcript> {
    let mut transcript = read(storage, inline, history)?;
    if history.branched {
        transcript.distrust_end();
    }
    match transcript.is_valid() {
        true => Ok(transcript),
        false => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is not a valid conversation",
        )),
    }
}

/// Reads a history as it stands, with any calls that are still open.
pub(super) fn read(
    storage: Option<&Path>,
    inline: Option<Transcript>,
    history: &History,
) -> io::Result<Transcript> {
    let file = |run, name| locate(storage, run).map(|folder| folder.join(name));
    let mut transcript = match (inline, &history.checkpoint) {
        (Some(transcript), _) => transcript,
        (None, None) => Transcript::default(),
        (None, Some(run)) => {
            let path = file(run, CHECKPOINT)?;
            let checkpoint = serde_json::from_slice::<Checkpoint<Transcript>>(&files::read(&path)?);
            checkpoint
                .map_err(|error| files::corrupt(&path, error))?
                .history
        }
    };
    for log in &history.logs {
        match file(&log.run, LOG).and_then(|path| entries(&path, log.upto)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && can_spare(history, log) => {
                transcript.distrust_end()
            }
            entries => entries?
                .into_iter()
                .for_each(|entry| transcript.apply(entry)),
        }
    }
    Ok(transcript)
}

pub(super) fn entries(path: &Path, upto: u64) -> io::Result<Vec<Entry>> {
    let bytes = files::read(path)?;
    // A power cut or a full disk can leave a file's name without its contents.
    if files::whole_lines(&bytes).nth(1).is_none() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "it is empty")).at(path);
    }
    let lines = files::whole_lines(&bytes)
        .skip(1)
        .map(serde_json::from_slice::<Line<Entry>>);
    lines
        .take_while(|line| !line.as_ref().is_ok_and(|line| line.seq > Some(upto)))
        .map(|line| Ok(line.map_err(|error| files::corrupt(path, error))?.entry))
        .collect()
}
