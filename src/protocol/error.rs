//! The one error type of the API.

use serde::{Deserialize, Serialize};

/// The result of any call into the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call. A subagent that fails is not an error: its [`Status`](crate::Status) says so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// What kind of refusal it is. Stable, so match on this.
    pub code: Code,
    /// The cause, and how to correct the call.
    #[serde(rename = "error")]
    pub message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// An argument or setting is missing, malformed or out of range.
    InvalidRequest,
    /// No agent that the caller may use has this name.
    UnknownAgent,
    /// No model of the session has this name.
    UnknownModel,
    /// No skill has this name.
    UnknownSkill,
    /// The caller's subtree has no such subagent.
    NotFound,
    /// The subagent is not a direct child of the caller.
    NotOwner,
    /// The subagent has ended.
    NotRunning,
    /// The subagent is still at work.
    Active,
    /// The subagent is ending, or has too many messages waiting.
    Busy,
    /// Whoever began the latest generation has not joined it yet.
    NotCollected,
    /// The history is missing, corrupt or was too large to keep.
    NotResumable,
    /// The session holds as many subagents as it may.
    Capacity,
    /// The tree is as deep as it may be.
    Depth,
    /// The subagent of a `delegate` call did not complete. The message is for the model: it has
    /// the status, the failure and the partial output.
    NotCompleted,
    /// A question was declined, or nobody is there to answer it.
    Unanswered,
    /// A function's step returned an error, whose message this has.
    StepFailed,
    /// A function's step was cut off, and may or may not have taken effect.
    OutcomeUnknown,
    /// A [guardrail](crate::SupervisorBuilder::guardrail) has refused a prompt or a message, or has failed.
    Denied,
    /// The archive cannot be read or written.
    Archive,
    /// Another supervisor has the session open.
    Locked,
    /// The session or the supervisor is closed or closing.
    Closed,
}

impl Code {
    /// An error of this kind.
    pub fn with(self, message: impl Into<String>) -> Error {
        Error {
            code: self,
            message: message.into(),
        }
    }
}
