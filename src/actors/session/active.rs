//! What a session holds for a generation while that is active.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use ractor::ActorRef;
use tokio::time::Instant;
use uuid::Uuid;

use super::join::Joiner;
use crate::{
    actors::{job::Job, semaphore::Slot, subagent},
    protocol::{RunId, Timestamp, Transcript},
    tools::Processes,
};

pub struct Active {
    pub job: Arc<Job>,
    /// The latest incarnation of its actor that has reported.
    pub actor: Option<ActorRef<subagent::Message>>,
    pub slot: Option<Slot>,
    /// When its working time is up, while its clock runs.
    pub deadline: Option<Timestamp>,
    pub task: Arc<str>,
    pub transcript: Transcript,
    pub output: Option<Arc<str>>,
    pub course: Course,
    /// The calls of the current turn that do nothing but wait.
    pub waits: BTreeMap<u32, Wait>,
    /// How many calls of the current turn cannot begin until others are over.
    pub held_back: usize,
    /// What each call's result will show the model, to be recorded along with that result.
    pub shown: Vec<(u32, Shown)>,
    pub last_tools: VecDeque<String>,
    pub joiners: Vec<Joiner>,
    pub stop: Option<Stop>,
    /// The git that closes its worktree, once its own processes are gone.
    pub closing_worktree: Option<Arc<Processes>>,
    pub archive_failure: Option<String>,
    /// The runs that its record needed before this generation.
    pub earlier_runs: Vec<Uuid>,
}

/// Where the turn loop stands, for whichever task takes it up.
#[derive(Default)]
pub struct Course {
    /// The pause before a restart.
    pub backoff: Duration,
    /// The model may have lost track of its children, so its next turn lists them.
    pub recap: bool,
    /// What its next turn is to tell the model. Notes cannot come between a call and its result.
    pub notes: Vec<String>,
    /// A turn has begun and has no reply yet. After a crash it is asked again, not counted again.
    pub asking: bool,
    /// The last reply was a final answer.
    pub answered: bool,
    /// What is wrong with that answer.
    pub mistakes: Option<String>,
    pub invalid_answers: u32,
    /// The last reply had neither a call nor an answer.
    pub lacked_answer: bool,
    /// How many tool calls its replies have asked for.
    pub calls: u32,
}

/// What a tool call waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Children,
    Approval,
}

pub enum Shown {
    /// A result, which sets the receipt.
    Result(RunId),
    /// An end state, which spares the notice.
    End(RunId),
}

/// The way from a decided end to a recorded one.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Asked {
        grace_until: Instant,
    },
    /// Its tasks and processes are gone or, if not `in_time`, given up on.
    Confirmed {
        in_time: bool,
        grace_until: Instant,
    },
    /// Its worktree is being closed, or its files written.
    Finishing,
}

impl Active {
    pub fn send(&self, message: subagent::Message) {
        // A dead actor's successor is told again when it reports.
        let _ = self.actor.as_ref().map(|actor| actor.cast(message));
    }

    /// Whether whatever its tasks still report comes after the grace period, and is thrown away.
    pub fn is_given_up(&self) -> bool {
        !matches!(self.stop, None | Some(Stop::Asked { .. }))
    }

    /// Whether it has unfinished calls, and all of them only wait.
    pub fn only_waits(&self) -> bool {
        !self.waits.is_empty()
            && self.waits.len() + self.held_back >= self.transcript.open_calls().count()
    }
}

impl Drop for Active {
    /// Also when the session dies: blocking tools, which cannot be aborted, watch the token.
    fn drop(&mut self) {
        self.job.cancel.cancel();
        self.job.processes.kill_now();
        self.closing_worktree.iter().for_each(|git| git.kill_now());
        self.job.deltas.close();
        self.job.signals.change(|flags| flags.over = true);
    }
}
