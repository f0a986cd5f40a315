//! What a generation's worker and actor tell their session, and what they are told to do.

use std::{ops::Range, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::protocol::{
    Entry, Estimate, History, Outcome, RunId, SubagentId, Timestamp, ToolResult, Usage, Worktree,
};

/// Names one generation within its session. Its number would not: a restore can repeat that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunKey {
    pub subagent: SubagentId,
    pub run: Uuid,
}

impl From<&RunId> for RunKey {
    fn from(run: &RunId) -> Self {
        Self {
            subagent: run.subagent,
            run: run.run,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// A worker takes over from one that crashed, all of whose tasks are gone. It gets
    /// [`Directive::Recover`].
    Restart,
    /// The worker is about to set itself up, and then to run this many calls that its history has open.
    Start {
        open_calls: usize,
    },
    /// A worktree is about to be made. It is on record first, so that none is ever left unknown.
    PlanWorktree(Worktree),
    /// It gets [`Directive::Turn`], or first [`Directive::FetchSteers`].
    BeginTurn(TurnStart),
    /// A request is about to be sent. It gets [`Directive::Send`].
    Request(Estimate),
    /// The provider has asked for a pause until this time.
    Pause(Timestamp),
    /// A request to this model is over.
    Used(Arc<str>, Usage),
    /// Entries that no rule depends on.
    Append(Vec<Entry>),
    /// Old turns were replaced by a summary, as these entries say.
    Compacted(Vec<Entry>),
    Replied {
        entries: Vec<Entry>,
        /// The generation's output from now on, unless it is blank.
        output: Arc<str>,
        calls: usize,
    },
    /// From now on, this many calls of the reply wait for others to be over.
    HoldBack(usize),
    /// This call has waited, and is about to work again.
    Proceed(u32),
    /// It gets [`Directive::Call`].
    StartCall(CallStart),
    FinishCall(CallEnd),
    Function(FunctionProgress),
    /// The last reply was an answer, and `is_valid` if it fits any schema. The generation completes,
    /// or the worker gets [`Directive::AnotherTurn`] or [`Directive::AnswerAgain`].
    Conclude {
        is_valid: bool,
    },
    Fail(Outcome),
    /// The worker panicked, or the subagent's actor died, for this cause.
    Crashed(String),
    /// The actor has gone, as [`Effect::Hibernate`](super::Effect::Hibernate) asked.
    Hibernated,
    /// The whole prompt, which the session let go of while the generation hibernated.
    Woke(Arc<str>),
    Stopped(StopReport),
    /// The worktree as it is kept, or `None` if it had no changes and is gone.
    WorktreeClosed(Option<Worktree>),
}

/// The number of the one call that a whole function counts as.
pub const FUNCTION_CALL: u32 = 0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FunctionProgress {
    /// The function is about to be called. It gets [`Directive::Enter`].
    Enter,
    /// A step is about to run. Its start is logged, unless it is safe to repeat.
    BeginStep {
        number: u32,
        key: Arc<str>,
        is_repeatable: bool,
    },
    /// The step has returned, or was dropped, and `entry` logs that if anything does.
    EndStep {
        number: u32,
        is_error: bool,
        entry: Option<Entry>,
    },
    /// It has read the oldest steering message that was waiting.
    TookSteer,
    /// Whether it is going down, to be called again. If so, the waits that it drops leave their children and
    /// questions as they are.
    Detach(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TurnStart {
    /// What the worker has to tell its model.
    pub notes: Vec<String>,
    /// The model had answered, and its next answer replaces that one.
    pub after_answer: bool,
    /// The model may have lost track of its children, so they are listed.
    pub recap: bool,
    /// The steering messages that the subagent's actor has received. See [`Directive::FetchSteers`].
    pub steers: Vec<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallStart {
    /// Counts the calls of the generation.
    pub number: u32,
    pub call_id: String,
    pub tool: Arc<str>,
    /// The start of its arguments.
    pub arguments: Arc<str>,
    /// Set if the call only waits: the id under which it is taken up again.
    pub wait: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallEnd {
    pub number: u32,
    pub tool: Arc<str>,
    pub result: ToolResult,
    /// The file that the call has shown or changed, with its stamp.
    pub file: Option<(String, u64)>,
    /// The call only waited.
    pub was_wait: bool,
}

impl CallEnd {
    /// What it adds to the history.
    pub fn into_entries(self) -> impl Iterator<Item = Entry> {
        let file = self.file.map(|(path, stamp)| Entry::File { path, stamp });
        [Entry::ToolResult(self.result)].into_iter().chain(file)
    }
}

/// The actor's word that a generation's tasks and processes are gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StopReport {
    /// Some were still there at the deadline, and have been given up on.
    pub is_late: bool,
    /// The text of a reply that was streaming in.
    pub draft: String,
    /// Where it worked, if it got that far.
    pub cwd: Option<PathBuf>,
}

/// The session's word on a [`Progress`]. An error in its place means that the worker must stop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Directive {
    Go,
    Recover(Standing),
    /// The steering messages with these numbers are on their way to the subagent's actor. The
    /// worker is to take them from there, and begin its turn again with them.
    FetchSteers(Range<u32>),
    /// The turn has begun, and these entries have entered the history.
    Turn(Vec<Entry>),
    Send(Clearance),
    /// The call may run, for at most this long if it has a limit.
    Call {
        limit_ms: Option<u64>,
    },
    /// The function may run. The first steering message that it has yet to read has this number.
    Enter {
        next_steer: u32,
    },
    /// A steering message or a child's end has come since the answer.
    AnotherTurn,
    /// The answer would be final, and is not valid.
    AnswerAgain,
}

/// Where a generation stands, for a worker that takes over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// Its whole history so far, all of which is committed.
    pub history: History,
    pub turns: u32,
    /// The first number that no call of the generation has had.
    pub next_call: u32,
    pub backoff_ms: u64,
    /// The worker before it did not crash, but was put away while it waited.
    pub has_hibernated: bool,
}

/// The terms on which a request may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clearance {
    /// The number of the turn, from 1.
    pub turn: u32,
    pub stall_ms: u64,
    /// The limit on the whole request, if it has one.
    pub limit_ms: Option<u64>,
}
