//! Where a subagent's conversation is stored.

use serde::{Deserialize, Serialize};

use super::RunId;

/// The runs whose entries make up a conversation: a checkpoint, and then the logs of any runs that
/// were cut off after it.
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
}

impl History {
    /// The last run that ended with [`Saved::Checkpoint`](crate::Saved::Checkpoint). Read the history
    /// that its [`RunEnd::after`](crate::store::RunEnd::after) names first, and then its own entries.
    pub fn checkpoint(&self) -> Option<&RunId> {
        self.checkpoint.as_ref()
    }

    /// The runs after the checkpoint, oldest first. Each stands for its own entries alone.
    pub fn logs(&self) -> impl Iterator<Item = &RunId> {
        self.logs.iter().map(|log| &log.run)
    }

    pub(crate) fn at(checkpoint: RunId) -> Self {
        Self {
            checkpoint: Some(checkpoint),
            ..Self::default()
        }
    }

    /// Adds what `run` has logged, unless that is there already.
    pub(crate) fn push_log(&mut self, run: &RunId) {
        if self.logs().last() != Some(run) {
            let run = run.clone();
            self.logs.push(Log { run, upto: None });
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.runs().next().is_some()
    }

    /// The checkpoint, and then the logs.
    pub fn runs(&self) -> impl Iterator<Item = &RunId> {
        self.checkpoint.iter().chain(self.logs())
    }
}
