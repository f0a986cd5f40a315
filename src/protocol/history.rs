//! Where a subagent's conversation is stored.

use serde::{Deserialize, Serialize};

use super::RunId;

/// The runs whose entries make up a conversation: a checkpoint, and then the logs of any runs that
/// were cut off after it. That of a fork begins with its parent's, as far as it had got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) checkpoint: Option<RunId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) logs: Vec<Log>,
    /// It came from a snapshot, so another branch may have run the calls that it shows as unstarted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) branched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Log {
    pub run: RunId,
    /// Set for a run of format 1, whose log counts only up to the line that names a later event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upto: Option<u64>,
    /// Set if a fork was made from the run when it had this many entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entries: Option<usize>,
}

impl History {
    /// The last run that ended with [`Saved::Checkpoint`](crate::Saved::Checkpoint). Read the history
    /// that its [`RunEnd::after`](crate::store::RunEnd::after) names first, and then its own entries.
    pub fn checkpoint(&self) -> Option<&RunId> {
        self.checkpoint.as_ref()
    }

    /// The checkpoint and then the runs after it, each with the most entries of its log that count.
    /// That is `usize::MAX`, except for a run from which a fork was made.
    pub fn parts(&self) -> impl Iterator<Item = (&RunId, usize)> {
        let logs = (self.logs.iter()).map(|log| (&log.run, log.entries.unwrap_or(usize::MAX)));
        self.checkpoint
            .iter()
            .map(|run| (run, usize::MAX))
            .chain(logs)
    }

    pub(crate) fn at(checkpoint: RunId) -> Self {
        Self {
            checkpoint: Some(checkpoint),
            ..Self::default()
        }
    }

    /// Adds what `run` has logged, unless that is there already.
    pub(crate) fn push_log(&mut self, run: &RunId) {
        if self.logs.last().is_none_or(|log| log.run != *run) {
            self.push_part(run, None);
        }
    }

    pub(crate) fn push_part(&mut self, run: &RunId, entries: Option<usize>) {
        self.logs.push(Log {
            run: run.clone(),
            upto: None,
            entries,
        });
    }

    pub(crate) fn exists(&self) -> bool {
        self.runs().next().is_some()
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &RunId> {
        self.parts().map(|(run, _)| run)
    }
}
