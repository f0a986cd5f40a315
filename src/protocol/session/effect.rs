//! All that goes into a session's machine, and all that comes out.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    command::{Call, CallId, Reply},
    progress::{Directive, Progress, RunKey},
    slots::{Claim, ClaimState, Priority},
};
use crate::protocol::{
    Batch, Bounds, Committed, Limits, Outcome, Place, QuestionId, Result, RunId, Setup, SubagentId,
    Timestamp, Transcript, Worktree,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Command(Call),
    /// The caller has its reply, so the receipts and notices that the call took are used.
    Confirm(CallId),
    /// The caller has left without its reply.
    Abandon(CallId),
    /// With a call id if the sender waits for a [`Directive`].
    Progress(RunKey, Option<CallId>, Progress),
    /// The actor of a generation has started, and knows nothing that an earlier one was told.
    SubagentStarted(RunKey),
    Granted(Claim),
    /// A semaphore has started, and knows nothing of this session.
    SemaphoreStarted,
    /// The store's word on the batch that it has.
    Written(Result<Committed>),
    /// An archivist has started, and has lost any batch that an earlier one had.
    ArchivistStarted,
    /// The store lacks the histories that these runs left.
    Missing(Vec<RunId>),
    /// The store could not give the history that this run left.
    Unreadable(RunId),
    Limits(Limits),
    /// Whether anybody holds the session's [`Approvals`](crate::Approvals) from now on.
    Approver(bool),
    /// The holder has dropped this approval.
    ApprovalDropped(QuestionId),
    /// Closes the session, with `drain_ms` after the turns in progress or that long.
    Close {
        drain_ms: Option<u64>,
    },
    /// Only the time has changed.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Reply(CallId, Result<Reply>),
    Direct(CallId, Result<Directive>),

    /// Starts the actor of a new generation.
    Start(Box<Launch>),
    /// Starts the actor of an active one that has hibernated, or whose parent's actor is new.
    StartAgain(SubagentId),
    /// Has a subagent's actor drop its worker and go. Its parent's then reports [`Progress::Hibernated`].
    Hibernate(SubagentId),
    /// Hands a subagent's actor the steering message with this number.
    Steer(RunKey, u32, Arc<str>),
    /// Has a subagent's actor stop its work by this time, and answer [`Progress::Stopped`].
    Stop(SubagentId, Timestamp),
    /// Has it close its worktree by this time, and answer [`Progress::WorktreeClosed`].
    CloseWorktree(SubagentId, Timestamp),
    /// The generation has ended, so its actor is to go for good.
    Retire(SubagentId, Outcome),

    Claim(Claim, Priority),
    Release(Claim),
    /// Tells the semaphore the session's limit on slots, and all that it holds and wants.
    Announce(usize, Vec<ClaimState>),

    Commit(Arc<Batch>),
    /// Tells subscribers of the facts in a batch that is committed.
    Publish(Arc<Batch>),
    /// The session is over. An error says that its last changes are not in the store.
    Closed(Result<()>),
}

/// All that a new generation's actor needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub run: RunId,
    pub place: Place,
    pub setup: Arc<Setup>,
    pub ceiling: Option<Arc<Bounds>>,
    /// The subagent whose work it is a part of, and in whose directories it works.
    pub works_for: Option<SubagentId>,
    /// The worktree that an earlier generation has left.
    pub worktree: Option<Worktree>,
    /// Its history so far, with its prompt.
    pub transcript: Transcript,
    pub briefing: Briefing,
}

/// How a generation's first turn is to begin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Briefing {
    /// It continues work that was cut off, and so has no prompt.
    pub is_continued: bool,
    /// The generation before it ended early, so its model may have lost track of its children.
    pub recap: bool,
    /// What the runtime has to tell the model, if there was no prompt to add it to.
    pub notes: Vec<String>,
    /// The end of a provider's pause that the work was cut off in.
    pub paused_until: Option<Timestamp>,
}
