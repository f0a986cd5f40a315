//! The words of a generation's life.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SubagentId;

/// Milliseconds since the Unix epoch.
pub type Timestamp = u64;

/// Where a generation stands: `Queued`, then `Running`, then one of the four end states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Accepted, and waiting for its first slot.
    Queued,
    /// Working, waiting for its children, or on its way to an end state.
    Running,
    /// The model finished by itself, with an answer.
    Completed,
    /// Something went wrong.
    Failed,
    /// A caller asked, or an ancestor ended early.
    Cancelled,
    /// The supervisor ended it.
    Stopped,
}

impl Status {
    /// Whether this is an end state.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// Why a generation did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Failed: the provider kept failing, or the request was refused.
    ModelError,
    /// Failed: a [policy](crate::SupervisorBuilder::policy) of the host denied a request.
    Denied,
    /// Failed: the output limit cut the reply short.
    OutputLimit,
    /// Failed: twice in a row, the model's last reply held no answer.
    EmptyReply,
    /// Failed: it crashed more often than the restart policy allows.
    Crashed,
    /// Failed: its directory, worktree or tools could not be set up.
    Startup,
    /// Failed: its archive could not be written.
    Archive,
    /// Failed: three answers did not match the output schema.
    InvalidOutput,
    /// Failed: its function returned an error.
    FunctionError,
    /// Failed: its function does not fit the steps on record. It can be continued once that is mended.
    Replay,
    /// Cancelled: a caller asked.
    Requested,
    /// Cancelled: an ancestor ended early.
    ParentEnded,
    /// Cancelled: a sibling failed, and its parent [wants all or none](crate::OnChildFailure::Cancel).
    SiblingFailed,
    /// Stopped: its working time ran out, or its deadline passed.
    Deadline,
    /// Stopped: it needed one turn more than it had.
    MaxTurns,
    /// Stopped: the requests, tokens or dollars of its outside prompt or its session ran out.
    Budget,
    /// Stopped: its session was closed.
    Shutdown,
    /// Stopped: its process died.
    Interrupted,
}

impl Reason {
    /// The end state that goes with this reason.
    pub fn status(self) -> Status {
        use Reason::*;
        match self {
            ModelError | Denied | OutputLimit | EmptyReply | Crashed | Startup | Archive
            | InvalidOutput | FunctionError | Replay => Status::Failed,
            Requested | ParentEnded | SiblingFailed => Status::Cancelled,
            Deadline | MaxTurns | Budget | Shutdown | Interrupted => Status::Stopped,
        }
    }

    /// Whether the work was cut off rather than finished with, so that
    /// [`Session::continue_interrupted`](crate::Session::continue_interrupted) carries it on.
    pub fn can_continue(self) -> bool {
        matches!(self, Self::Shutdown | Self::Interrupted | Self::Replay)
    }

    pub(crate) fn because(self, failure: impl AsRef<str>) -> Outcome {
        Outcome {
            status: self.status(),
            reason: Some(self),
            failure: Some(super::text::head(failure.as_ref(), 600).into()),
        }
    }
}

/// How a generation ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The end state.
    pub status: Status,
    /// The cause of that end, unless it completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The cause in words, for a person or a model to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Outcome {
    /// Whether it stands for good. Work that was cut off, or whose archive failed, may yet go on.
    pub(crate) fn is_final(&self) -> bool {
        !(self.reason).is_some_and(|reason| reason.can_continue() || reason == Reason::Archive)
    }

    /// Whether it failed or reached a limit, for good.
    pub(crate) fn is_failure(&self) -> bool {
        self.is_final() && matches!(self.status, Status::Failed | Status::Stopped)
    }

    pub(crate) const COMPLETED: Self = Self {
        status: Status::Completed,
        reason: None,
        failure: None,
    };
}

/// What a generation waits for. While it does, it holds no slot and its clock stands, and a crash
/// or a drain leaves the wait to be taken up again.
///
/// Of several at once, the first in this order is named, since somebody has to act on those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Wait {
    /// The approval of a tool call.
    Approval,
    /// The answer to a [`Question`](crate::Question).
    Answer,
    /// Subagents that it has started.
    Children,
    /// The [next steering message](crate::AgentContext::next_steer) for its function.
    Steer,
    /// The end of a pause that its model's provider has asked for.
    Provider {
        /// The time at which it will ask again.
        until: Timestamp,
    },
}

/// The two who share the root of a tree. Below the root there is only a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Party {
    /// The person.
    User,
    /// Host code, an outside model, the main agent or a subagent.
    Model,
}

/// Who makes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Caller {
    /// Its place in the tree: the parent of whatever it spawns.
    pub id: SubagentId,
    pub party: Party,
    /// The generation that it calls from, unless it calls from outside.
    pub generation: Option<u32>,
}

impl Caller {
    pub fn outside(party: Party) -> Self {
        Self {
            id: SubagentId::MAIN,
            party,
            generation: None,
        }
    }

    pub fn inside(id: SubagentId, generation: u32) -> Self {
        Self {
            id,
            party: Party::Model,
            generation: Some(generation),
        }
    }
}

/// News of a subagent for its parent. It never holds output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Notice {
    /// What happened.
    pub kind: NoticeKind,
    /// The subagent that it happened to.
    pub subagent_id: SubagentId,
    /// That subagent's label.
    pub label: Arc<str>,
    /// The generation that it happened in.
    pub generation: u32,
    /// That generation's status.
    pub status: Status,
}

/// The kinds of [`Notice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoticeKind {
    /// The generation has ended.
    Finished,
    /// The user began the generation.
    Activity,
}
