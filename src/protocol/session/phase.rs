//! What an active generation is doing, and so whether it wants a slot.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use super::{command::CallId, progress::FUNCTION_CALL};
use crate::protocol::{Timestamp, Wait};

pub enum WorkPhase {
    /// It is about to start up, or to begin a turn.
    Ready,
    /// It asks its model, or runs the calls of a reply.
    InTurn(OpenCalls),
    /// Its function runs.
    InFunction(Box<RunningFunction>),
    /// Its calls only wait for answers, and it has been told to give up its actor.
    Hibernating(Option<Wait>),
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
    count: usize,
    /// How many of them cannot begin until others are over.
    pub held_back: usize,
    /// The number of the reply's first call, and those that have their results.
    first: u32,
    finished: BTreeSet<u32>,
    /// The commands in which each call waits, by its number. Code can wait in several at once.
    waits: BTreeMap<u32, BTreeMap<CallId, Wait>>,
    by_kind: BTreeSet<(Wait, CallId)>,
}

/// A function counts as one call. So it holds no slot while any part of it waits, and nothing that
/// its other parts do can keep a child from getting one (S4).
pub struct RunningFunction {
    calls: OpenCalls,
    /// The steps that are under way, by their numbers, with whether each is safe to repeat.
    pub steps: BTreeMap<u32, bool>,
    /// See [`FunctionProgress::Detach`](super::FunctionProgress::Detach).
    pub is_detached: bool,
}

impl Default for RunningFunction {
    fn default() -> Self {
        Self {
            calls: OpenCalls::new(FUNCTION_CALL, 1),
            steps: BTreeMap::new(),
            is_detached: false,
        }
    }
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
    /// It is in a turn that has no reply yet.
    pub fn asking() -> Self {
        Self::InTurn(OpenCalls::default())
    }

    pub fn demand(&self) -> Demand {
        let of_calls = |calls: &OpenCalls| {
            calls
                .wait()
                .map_or(Demand::Slot, |it| Demand::None(Some(it)))
        };
        match self {
            Self::Ready => Demand::Slot,
            Self::InTurn(calls) => of_calls(calls),
            Self::InFunction(function) => of_calls(&function.calls),
            &Self::Hibernating(wait) => Demand::None(wait),
            &Self::Paused { until } => Demand::None(Some(Wait::Provider { until })),
            Self::Answered { .. } => Demand::None(Some(Wait::Children)),
            Self::Drained => Demand::None(None),
            Self::Stopping { .. } => Demand::Keep,
        }
    }

    /// Whether a drain waits for it. A [`Wait`] outlives the process, so a drain need not see its end, and
    /// neither that of a function, which is called again.
    pub fn is_mid_turn(&self) -> bool {
        match self {
            Self::InTurn(calls) => calls.wait().is_none(),
            // A step that is safe to repeat may be the very part that waits.
            Self::InFunction(function) => function
                .steps
                .values()
                .any(|is_repeatable| !is_repeatable || function.calls.wait().is_none()),
            _ => false,
        }
    }

    pub fn waits_only_for_answers(&self) -> bool {
        matches!(self, Self::InTurn(calls)
            if calls.wait().is_some() && calls.by_kind.iter().rev().all(|(wait, _)| matches!(wait, Wait::Approval | Wait::Answer)))
    }

    /// Whether whatever its tasks still report comes after the deadline, and is thrown away.
    pub fn is_given_up(&self) -> bool {
        matches!(self, Self::Stopping { step, .. } if !matches!(step, StopStep::Asked))
    }

    pub fn calls(&mut self) -> Option<&mut OpenCalls> {
        match self {
            Self::InTurn(calls) => Some(calls),
            Self::InFunction(function) => Some(&mut function.calls),
            _ => None,
        }
    }

    pub fn function(&mut self) -> Option<&mut RunningFunction> {
        match self {
            Self::InFunction(function) => Some(function),
            _ => None,
        }
    }
}

impl OpenCalls {
    pub fn new(first: u32, count: usize) -> Self {
        Self {
            first,
            count,
            ..Self::default()
        }
    }

    /// Whether this call is one of them. A tool may have handed its context to a task that outlives the call.
    fn is_open(&self, number: u32) -> bool {
        self.count > 0 && number >= self.first && !self.finished.contains(&number)
    }

    /// Whether this call needs a slot to go on.
    pub fn is_at_work(&self, number: u32) -> bool {
        self.is_open(number) && !self.waits.contains_key(&number)
    }

    /// Notes what the call `number` waits for in `command` from now on, if anything.
    pub fn set_wait(&mut self, number: u32, command: CallId, wait: Option<Wait>) {
        let mut own = self.waits.remove(&number).unwrap_or_default();
        own.remove(&command)
            .inspect(|old| _ = self.by_kind.remove(&(*old, command)));
        if let Some(wait) = wait.filter(|_| self.is_open(number)) {
            own.insert(command, wait);
            self.by_kind.insert((wait, command));
        }
        self.waits
            .extend((!own.is_empty()).then_some((number, own)));
    }

    pub fn finish(&mut self, number: u32) {
        self.count = self.count.saturating_sub(1);
        self.finished.extend((self.count > 0).then_some(number));
        for (command, wait) in self.waits.remove(&number).unwrap_or_default() {
            self.by_kind.remove(&(wait, command));
        }
    }

    /// What they wait for, if none of them can work.
    fn wait(&self) -> Option<Wait> {
        let all_wait = self.waits.len() + self.held_back >= self.count;
        self.by_kind
            .first()
            .filter(|_| all_wait)
            .map(|(wait, _)| *wait)
    }
}
