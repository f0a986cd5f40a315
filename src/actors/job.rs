//! One generation's resources. They outlive its actor and its turn task, which may both restart.

use std::sync::{Arc, OnceLock, atomic::AtomicU64};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::{Feed, environment::Site, plan::Plan, session::SessionRef, signals::Signals};
use crate::{
    protocol::{self, Caller, Place, RunId, SubagentId},
    tools::{Processes, Scope, Worktree},
};

pub struct Job {
    pub place: Place,
    pub run: RunId,
    pub plan: Plan,
    pub session: SessionRef,
    /// Whose site it works in, unless that is the session's.
    pub parent: Option<Arc<Job>>,
    pub span: Span,
    /// Cancelled in the very step that decides its end.
    pub cancel: CancellationToken,
    /// Locked for as long as a turn task or any of its tool calls exists, so getting the lock
    /// confirms that they are gone.
    pub busy: Arc<tokio::sync::Mutex<()>>,
    pub signals: Signals,
    pub progress: Arc<Progress>,
    pub deltas: Feed<Delta>,
    pub site: OnceCell<Site>,
    pub scope: OnceLock<Arc<Scope>>,
    /// Its commands, and the git that makes its worktree.
    pub processes: Arc<Processes>,
    pub isolation: Mutex<Isolation>,
}

impl Job {
    pub fn id(&self) -> SubagentId {
        self.place.subagent
    }

    pub fn caller(&self) -> Caller {
        Caller::inside(self.id(), self.place.generation)
    }
}

/// A generation's git worktree.
#[derive(Default)]
pub struct Isolation {
    /// What the session has on record.
    pub known: Option<protocol::Worktree>,
    /// The worktree while it is in use.
    pub open: Option<Worktree>,
}

/// What changes too fast to be an event.
#[derive(Default)]
pub struct Progress {
    pub draft: Mutex<Draft>,
    /// When the model last sent anything.
    pub heard_at: AtomicU64,
}

/// The reply that is streaming in, or that last broke off.
#[derive(Default)]
pub struct Draft {
    pub text: String,
    /// The turn that `text` belongs to, until it is retracted.
    pub turn: Option<u32>,
}

/// A piece of a model's text, as it streams in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Delta {
    /// Whose.
    pub subagent_id: SubagentId,
    /// In which generation.
    pub generation: u32,
    /// In which turn, from 1. Each turn's text is a message of its own.
    pub turn: u32,
    /// The request is being retried: throw away this turn's text so far.
    pub reset: bool,
    /// What to append.
    pub text: Arc<str>,
}
