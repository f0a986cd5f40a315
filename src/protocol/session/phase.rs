//! What an active generation is doing, and so whether it wants a slot.

use std::{collections::BTreeMap, path::PathBuf};

use super::command::CallId;
use crate::protocol::{Timestamp, Wait};

pub enum WorkPhase {
    /// It is about to start up, or to begin a turn.
    Ready,
    /// It asks its model, or runs the calls of a reply.
    InTurn(OpenCalls),
    /// It waits out a pause that its provider has asked for.
    Paused { until: Timestamp },
    /// It has answered, and waits for children before that counts as final. Its worker's `call` is
    /// answered when that changes.
    Answered {
        call: Option<CallId>,
        is_valid: bool,
    },
    /// The session drains, and this starts nothing more.
    Drained,
    /// Its end is decided. All that follows has to be over by `deadline`.
    Stopping { deadline: Timestamp, step: StopStep },
}

/// The way from a decided end to a recorded one.
pub enum StopStep {
    /// Its actor has been asked to stop its tasks and processes.
    Asked,
    /// Those are gone. It waits for its children to end, which may work in its worktree.
    Stopped(Stopped),
    ClosingWorktree(Stopped),
}

#[derive(Clone)]
pub struct Stopped {
    pub is_late: bool,
    pub cwd: Option<PathBuf>,
}

/// The calls of a reply that have no result yet.
#[derive(Default)]
pub struct OpenCalls {
    pub count: usize,
    /// How many of them cannot begin until others are over.
    pub held_back: usize,
    /// Those that do nothing but wait, by their numbers.
    pub waits: BTreeMap<u32, Wait>,
}

/// What a phase asks of the semaphore.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    Slot,
    /// No slot, because of this wait or else a drain.
    None(Option<Wait>),
    /// It keeps a slot that it holds, since its tools may still be at work, and claims none.
    Keep,
}

impl WorkPhase {
    pub fn with_calls(count: usize) -> Self {
        Self::InTurn(OpenCalls {
            count,
            ..OpenCalls::default()
        })
    }

    pub fn demand(&self) -> Demand {
        match self {
            Self::Ready => Demand::Slot,
            Self::InTurn(calls) => calls
                .wait()
                .map_or(Demand::Slot, |it| Demand::None(Some(it))),
            &Self::Paused { until } => Demand::None(Some(Wait::Provider { until })),
            Self::Answered { .. } => Demand::None(Some(Wait::Children)),
            Self::Drained => Demand::None(None),
            Self::Stopping { .. } => Demand::Keep,
        }
    }

    /// Whether a drain waits for it. A [`Wait`] outlives the process, so a drain need not see its end.
    pub fn is_mid_turn(&self) -> bool {
        matches!(self, Self::InTurn(calls) if calls.wait().is_none())
    }

    /// Whether whatever its tasks still report comes after the deadline, and is thrown away.
    pub fn is_given_up(&self) -> bool {
        matches!(self, Self::Stopping { step, .. } if !matches!(step, StopStep::Asked))
    }

    pub fn calls(&mut self) -> Option<&mut OpenCalls> {
        match self {
            Self::InTurn(calls) => Some(calls),
            _ => None,
        }
    }
}

impl OpenCalls {
    /// What they wait for, if none of them can work. An approval is named first, since somebody has to act on it.
    fn wait(&self) -> Option<Wait> {
        let all_wait = self.waits.len() + self.held_back >= self.count;
        let mut waits = self.waits.values().copied().filter(|_| all_wait);
        let first = waits.clone().next();
        waits.find(|wait| *wait == Wait::Approval).or(first)
    }
}
