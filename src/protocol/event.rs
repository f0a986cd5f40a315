//! What subscribers are told of a session.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Answer, NoticeKind, Outcome, Party, Question, QuestionId, RunId, Setup, SubagentId, Timestamp,
    Usage, Wait,
};

/// Something that happened in a session, as [`Session::subscribe`](crate::Session::subscribe) tells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// Counts up by one through the whole life of the session, reopenings included.
    pub seq: u64,
    /// The time at which it happened.
    pub at: Timestamp,
    /// The subagent that it happened to.
    pub subagent_id: SubagentId,
    /// The generation of that subagent.
    pub generation: u32,
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
    /// With [`EventKind::Waiting`]: what the generation waits for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<Wait>,
    /// With [`EventKind::Used`]: the model that was billed, as `provider/id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
    /// With [`EventKind::Said`]: the [turn](crate::Delta::turn) whose text it is. It has none where continued
    /// work takes over the answer that it had given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<u32>,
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
        /// The subagent that spawned it, or [`SubagentId::MAIN`] at the top level.
        parent: SubagentId,
        /// A few words to show in lists.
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
        /// The new generation.
        #[serde(flatten)]
        start: Box<Start>,
    },
    /// It has a slot, and its clock runs.
    Working,
    /// It gave up its slot to wait, and its clock stands. [`Event::wait`] says for what.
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
    /// A request to [`Event::model`] is over, whether it succeeded or not.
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
    /// A tool call is about to run. A function's step counts as a call of `step`, with its key as the arguments.
    ToolStarted {
        /// Counts the calls of the generation, from 0.
        call: u32,
        /// The name of the tool.
        tool: Arc<str>,
        /// The start of its arguments.
        arguments: Arc<str>,
    },
    /// A tool call has its result.
    ToolFinished {
        /// The number of the call. One that was refused has no start.
        call: u32,
        /// The name of the tool.
        tool: Arc<str>,
        /// Whether the result is an error.
        is_error: bool,
    },
    /// A steering message was accepted.
    Steered {
        /// The party that sent the message.
        by: Party,
        /// The whole message.
        message: Arc<str>,
    },
    /// The waiting steering messages, and any notices, entered its history. For a function, it is those that it read.
    Delivered,
    /// These steering messages were not delivered after all. Only journals of format 1 have this.
    Returned {
        /// The messages.
        messages: Vec<Arc<str>>,
        /// The last event for which its log still counts.
        upto: u64,
    },
    /// It has a question, or a call that needs an approval. This comes again, with the same id, if the
    /// question is passed on to somebody further up.
    Asked {
        /// The question.
        question: Arc<Question>,
    },
    /// The model that its question is for would have finished without answering, and was reminded.
    Reminded {
        /// The id of the question.
        question_id: QuestionId,
    },
    /// Its question was answered or declined.
    Answered {
        /// The id of the question.
        question_id: QuestionId,
        /// The answer.
        answer: Box<Answer>,
    },
    /// It has no more use for a question, whether or not that had an answer.
    QuestionClosed {
        /// The id of the question.
        question_id: QuestionId,
    },
    /// Its old turns were replaced by a summary.
    Compacted,
    /// Its history grew, and no other event tells of that.
    Noted,
    /// It crashed, and goes on from its last finished message.
    Restarted {
        /// What crashed.
        cause: String,
    },
    /// Its end is decided. From now on it starts nothing.
    Ending {
        /// How it will end.
        outcome: Outcome,
    },
    /// It has ended: nothing of it or beneath it is at work.
    Ended {
        /// How it ended.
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
        /// The party whose call it was.
        party: Party,
        /// Whether the receipt is taken back.
        receipt: bool,
        /// The notices that are pending again.
        notices: Vec<NoticeKind>,
    },
    /// Its history could not be read, so it cannot be resumed unless the files come back.
    HistoryLost,
    /// A party got its notice, or learned of the end by inspecting.
    Told {
        /// The party that has heard of it.
        party: Party,
    },
    /// A party's receipt was set.
    Collected {
        /// The party that has collected it.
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
    /// The party that began the generation.
    pub initiated_by: Party,
    /// The subagent at the top whose budget the generation draws on.
    pub payer: SubagentId,
    /// The start of its prompt.
    pub prompt: Arc<str>,
    /// Its configuration.
    pub setup: Arc<Setup>,
    /// The session's workspace, if that is not the one in which the last generation began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<PathBuf>,
}

/// Where an ended generation left the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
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
    /// The folder that it is checked out in.
    pub path: PathBuf,
    /// Its branch.
    pub branch: String,
    /// The commit that it began from.
    pub base: String,
    /// A summary of the changes, as of the latest end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<String>,
}
