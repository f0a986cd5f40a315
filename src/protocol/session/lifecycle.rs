//! Whether a session takes new work, and what it waits to do once its work has stopped.

use std::collections::{BTreeSet, VecDeque};

use super::command::CallId;
use crate::protocol::{Caller, Code, Error, Result, SessionId, Snapshot, SubagentId};

#[derive(Default)]
pub struct Lifecycle {
    pub stage: Stage,
    /// The snapshots that are to be restored once nothing is active.
    pub restores: VecDeque<(CallId, Box<Snapshot>)>,
}

#[derive(Default, PartialEq)]
pub enum Stage {
    #[default]
    Open,
    /// These generations are in a turn that they may finish.
    Draining(BTreeSet<SubagentId>),
    /// All work has been told to stop.
    Stopping,
    /// Nothing is active, and the last changes are being committed.
    Committing,
}

impl Lifecycle {
    /// Whether `caller` may add work. A turn that a drain lets finish may: its calls must not be
    /// lost, and what it spawns stays queued for the next process.
    pub fn accepts(&self, caller: Caller, session: &SessionId) -> Result<()> {
        match self.stage {
            Stage::Draining(_) if caller.generation.is_none() => Err(closed(session)),
            Stage::Stopping | Stage::Committing => Err(closed(session)),
            _ if self.restores.is_empty() => Ok(()),
            _ => Err(Code::Busy.with("the session is restoring a snapshot: try again")),
        }
    }
}

pub fn closed(session: &SessionId) -> Error {
    Code::Closed.with(format!("the session {session} is closed"))
}
