//! What a session gives its store, and what it gets back.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Code, Fact, History, LogEntry, Record, Result, RunId, Saved, Snapshot, Timestamp};

/// Changes to one session that a [`Store`](crate::store::Store) commits as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Batch {
    /// The `seq` of the last fact before this batch. A batch may have no facts. It must be
    /// committed all the same, and committing it twice does no harm.
    pub after: u64,
    /// The next entries of the journal.
    pub facts: Vec<Fact>,
    /// The session's state after those facts, which from now on takes the place of the journal
    /// so far. A restore sets it, and so does a journal that has grown far beyond its state.
    pub state: Option<Snapshot>,
    /// What has become of each run, by its [UUID](RunId::run).
    pub runs: BTreeMap<Uuid, RunChange>,
    /// The reports of keyed tasks, by the hash of their keys. `None` deletes one.
    pub reports: BTreeMap<Uuid, Option<KeptReport>>,
    /// Runs to which no record refers any more. A later run's [history](RunEnd::after) or a
    /// host's snapshot still may, so only a store that gives each ended run its whole history, and is
    /// not [durable](crate::store::Store::is_durable), can delete them at once.
    pub released: Vec<RunId>,
}

/// What one [`Batch`] changes of one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunChange {
    /// The run that changes.
    pub run: RunId,
    /// The run begins here, with an empty log in place of any that it had.
    pub begins: bool,
    /// The next entries of its log, each with its time.
    pub entries: Vec<(Timestamp, LogEntry)>,
    /// Its output, in place of any so far.
    pub output: Option<Arc<str>>,
    /// Set if the run ends here.
    pub end: Option<Box<RunEnd>>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunEnd {
    /// What its log is needed for from now on.
    pub saved: Saved,
    /// With [`Saved::Checkpoint`]: the history that comes before the entries of this run.
    pub after: History,
    pub(crate) record: Arc<Record>,
    /// The whole prompt.
    pub(crate) task: Arc<str>,
    pub(crate) cwd: PathBuf,
}

/// The report of a keyed task whose record is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeptReport {
    pub(crate) record: Arc<Record>,
    /// The whole output. A batch leaves it out: a store that may delete the [run](Self::run) before
    /// the report copies the output here.
    pub output: Option<Arc<str>>,
}

impl KeptReport {
    /// Roughly the memory that it takes with its output.
    pub fn bytes(&self) -> usize {
        const RECORD_BYTES: usize = 1500;
        let latest = &self.record.latest;
        RECORD_BYTES + latest.output_bytes + latest.preview.as_deref().map_or(0, str::len)
    }

    /// The run that wrote the output.
    pub fn run(&self) -> &RunId {
        &self.record.latest.run
    }
}

impl Batch {
    /// The `seq` of the last fact once this batch is committed.
    pub fn last(&self) -> u64 {
        self.facts.last().map_or(self.after, Fact::seq)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.facts.is_empty()
            && self.runs.is_empty()
            && self.reports.is_empty()
            && self.released.is_empty()
    }

    pub(crate) fn run(&mut self, run: &RunId) -> &mut RunChange {
        self.runs.entry(run.run).or_insert_with(|| RunChange {
            run: run.clone(),
            begins: false,
            entries: Vec::new(),
            output: None,
            end: None,
        })
    }
}

/// What a store says of a [`Batch`] that it has committed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Committed {
    /// Runs whose changes are committed but cannot be read yet, each with the cause. The session fails
    /// those that are active, so that they spend no more.
    pub broken_runs: Vec<(RunId, String)>,
}

/// A session as it is stored: its last [state](Batch::state), if any, with the later facts applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredSession {
    pub(crate) state: Snapshot,
    /// How many facts have been applied, which tells when a new state is worth writing.
    pub(crate) facts: usize,
}

impl From<Snapshot> for StoredSession {
    fn from(state: Snapshot) -> Self {
        Self { state, facts: 0 }
    }
}

impl StoredSession {
    /// The `seq` of its last fact, or 0 for a new session.
    pub fn seq(&self) -> u64 {
        self.state.tree.seq()
    }

    /// Applies the next fact.
    ///
    /// # Errors
    /// [`Code::Archive`] if it cannot come next, as when one is missing.
    pub fn apply(&mut self, fact: &Fact) -> Result<()> {
        if !self.state.tree.admits(fact) {
            let (seq, last) = (fact.seq, self.seq());
            return Err(Code::Archive.with(format!("fact {seq} cannot follow fact {last}")));
        }
        self.state.tree.apply(fact);
        self.facts += 1;
        Ok(())
    }
}
