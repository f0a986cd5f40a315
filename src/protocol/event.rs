//! Everything that can happen in a session.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Awaited, Bounds, Keyed, NoticeKind, Outcome, Party, RunId, Setup, SubagentId, Timestamp, Usage,
};

/// One fact. The same events change the tree, fill the journal and reach subscribers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// Counts up by one through the whole life of the session, reopenings included.
    pub seq: u64,
    /// When.
    pub at: Timestamp,
    /// To whom.
    pub subagent_id: SubagentId,
    /// In which of its generations.
    pub generation: u32,
    /// What.
    #[serde(flatten)]
    pub kind: EventKind,
    /// With `Requested`: what to count for the request if the process dies before it is over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) estimate: Option<Estimate>,
}

/// The tokens and dollars of a request's prompt, as guessed from its length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Estimate(pub u64, pub f64);

impl From<Estimate> for Usage {
    fn from(Estimate(input, cost): Estimate) -> Self {
        Self {
            input,
            estimated: input,
            cost,
            ..Self::default()
        }
    }
}

impl Event {
    /// The session's workspace, if this begins a generation in another than the last.
    pub(crate) fn new_workspace(&self) -> Option<&PathBuf> {
        match &self.kind {
            EventKind::Spawned { start, .. } | EventKind::Resumed { start, .. } => {
                start.workspace.as_ref()
            }
            _ => None,
        }
    }
}

/// The kinds of [`Event`]. In JSON, the kind is the field `type`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
#[non_exhaustive]
pub enum EventKind {
    /// A subagent was accepted, and its first generation is queued.
    Spawned {
        /// Who spawned it.
        parent: SubagentId,
        /// Its label.
        label: Arc<str>,
        /// Its idempotency key.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<Arc<str>>,
        /// Its first generation.
        #[serde(flatten)]
        start: Box<Start>,
    },
    /// A further generation is queued.
    Resumed {
        /// It carries on interrupted work, under that work's budget and subscription.
        continued: bool,
        /// The generation.
        #[serde(flatten)]
        start: Box<Start>,
    },
    /// It has a slot, and its clock runs.
    Working,
    /// It gave up its slot to wait for children or an approval, and its clock stands.
    Waiting,
    /// Its git worktree was made, changed or, having no changes, deleted.
    Worktree {
        /// The worktree as it is now.
        worktree: Option<Box<Worktree>>,
    },
    /// A model request is about to be sent.
    Requested {
        /// It begins a turn, rather than retrying or compacting.
        turn: bool,
    },
    /// Its model was told to wrap up.
    Warned,
    /// A model request is over, whether it succeeded or not.
    Used {
        /// What the provider counted, or else an estimate.
        usage: Usage,
    },
    /// Its model wrote text, which is now the generation's output.
    Said {
        /// The first 2 KiB.
        preview: Arc<str>,
        /// The length of the whole.
        bytes: usize,
    },
    /// A tool call is about to run.
    ToolStarted {
        /// Counts the calls of the generation, from 0.
        call: u32,
        /// The tool.
        tool: Arc<str>,
        /// The start of its arguments.
        arguments: Arc<str>,
    },
    /// A tool call has its result.
    ToolFinished {
        /// The number of the call. One that was refused has no start.
        call: u32,
        /// The tool.
        tool: Arc<str>,
        /// Whether the result is an error.
        is_error: bool,
    },
    /// A steering message was accepted.
    Steered {
        /// From whom.
        by: Party,
        /// The whole message.
        message: Arc<str>,
    },
    /// Every waiting steering message, and any notices, entered its history.
    Delivered,
    /// These steering messages were not delivered after all, since its log could not be written.
    Returned {
        /// The messages.
        messages: Vec<Arc<str>>,
        /// The last event for which its log still counts.
        upto: u64,
    },
    /// Its old turns were replaced by a summary.
    Compacted,
    /// It crashed, and goes on from its last finished message.
    Restarted {
        /// What crashed.
        cause: String,
    },
    /// Its end is decided. From now on it starts nothing.
    Ending {
        /// How it will end, unless its archive fails or the process dies first.
        outcome: Outcome,
    },
    /// It has ended: nothing of it or beneath it is at work.
    Ended {
        /// How.
        #[serde(flatten)]
        outcome: Outcome,
        /// Where a follow-up finds its history.
        history: Saved,
    },
    /// On reopening, a generation whose archive had failed now counts as interrupted.
    Reopened,
    /// Nobody wants its interrupted work any more, so that is never continued.
    Withdrawn {
        /// Its end from now on, if a cancel is the cause.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outcome: Option<Outcome>,
    },
    /// The main agent has steered it, and so waits for it as for work that it began.
    Followed,
    /// The call that set a receipt or took notices was abandoned, so that is undone.
    Unseen {
        /// Whose call it was.
        party: Party,
        /// Whether the receipt is taken back.
        receipt: bool,
        /// The notices that are pending again.
        notices: Vec<NoticeKind>,
    },
    /// Its history turned out to be missing or corrupt, so it cannot be resumed.
    HistoryLost,
    /// A party got its notice, or learned of the end by inspecting.
    Told {
        /// Which.
        party: Party,
    },
    /// A party's receipt was set.
    Collected {
        /// Whose.
        party: Party,
    },
    /// It was removed, with its subtree.
    Removed,
    /// A snapshot replaced the whole tree. Read the tree again.
    Restored,
}

/// The beginning of a generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Start {
    /// Its folder in the archive.
    pub run: RunId,
    /// Who began it.
    pub initiated_by: Party,
    /// Whose outside prompt it draws on.
    pub payer: SubagentId,
    /// The start of its prompt.
    pub prompt: Arc<str>,
    /// Its configuration.
    pub setup: Arc<Setup>,
    /// The session's workspace, if that is not the one in which the last generation began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) awaited: Option<Awaited>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) keyed: Option<Keyed>,
    /// The session's bounds, if those are not the ones under which the last generation began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) bounds: Option<Arc<Bounds>>,
    /// The bounds of continued work, and of all that it starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ceiling: Option<Arc<Bounds>>,
}

/// Where an ended generation left the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Saved {
    /// In its checkpoint.
    Checkpoint,
    /// In the history that it began with, plus its own log.
    Log,
    /// As it was before the generation.
    Unchanged,
    /// Nowhere: it was too large to keep in memory.
    Lost,
}

/// A subagent's git worktree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Worktree {
    /// Makes its folder and branch unique.
    pub id: Uuid,
    /// Where it is.
    pub path: PathBuf,
    /// Its branch.
    pub branch: String,
    /// The commit that it began from.
    pub base: String,
    /// A summary of the changes, as of the latest end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<String>,
}
