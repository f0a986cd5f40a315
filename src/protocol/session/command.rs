//! What callers ask of a session, and what they get. The Rust handles, the delegation tools and the
//! program's servers all send these.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::protocol::{
    Answer, Awaited, Bounds, Caller, History, KeyHash, Keyed, Media, Notice, ProposedCall,
    Question, QuestionId, Record, Result, RunId, Setup, Snapshot, SubagentId, Transcript, Usage,
    WaitFor,
};

/// Tells the calls to one session apart. The caller chooses it, so that it can abandon the call.
pub type CallId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: CallId,
    pub caller: Caller,
    /// The number of the caller's tool call that this serves, unless the caller is outside the tree.
    pub tool_call: Option<u32>,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Spawn(Box<Spawn>),
    Resume(SubagentId, Box<Plan>),
    /// A prompt for the main agent. A known key is answered even if the work could not be planned.
    Prompt(Option<Keyed>, Box<Result<Plan>>),
    /// Begins all of these in one step, so that no parent finds a child that is about to go on ended.
    Continue(Vec<(SubagentId, Result<Plan>)>),
    Steer(SubagentId, String, Vec<Media>),
    /// Stops them all in one step, and then waits as a join does.
    Cancel(Vec<SubagentId>),
    /// The first half of a join, which changes nothing.
    Join(Join),
    /// The second half: sets the caller's receipts, once it has read the outputs.
    Collect(Vec<RunId>),
    Remove(SubagentId),
    TakeNotices,
    /// Waits for the answer to a question of the caller's own.
    Ask(Box<Ask>),
    Answer(QuestionId, Answer),
    Questions,
    /// Says that the caller's function waits for a steering message, until the call is abandoned.
    AwaitSteer,
    Look(SubagentId),
    Inspect(SubagentId),
    List(Listing),
    /// Asks for the records that new work would go on from.
    Precedents(Precedents),
    /// Asks for the conversation of the caller, or for one outside the tree of the main agent, as it is now.
    ForkPoint,
    /// Asks for the conversation of a subagent that the caller may look at. The reply is that of a fork point.
    Conversation(SubagentId),
    Usage,
    /// No run is released until this call is confirmed, so that its caller can read them.
    Snapshot,
    Restore(Box<Snapshot>),
    /// Stops all work so that it can be continued.
    Stop,
    /// Stops all work for good.
    Expire,
}

impl Command {
    /// Whether its reply waits for other subagents, or for nothing, rather than for a commit.
    pub fn is_join_or_stop(&self) -> bool {
        match self {
            Self::Spawn(spawn) => spawn.join.is_some(),
            _ => matches!(
                self,
                Self::Cancel(_)
                    | Self::Join(_)
                    | Self::Ask(_)
                    | Self::AwaitSteer
                    | Self::Stop
                    | Self::Expire
            ),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    /// If the caller has asked under this key before, it gets the answer to that question.
    pub key: Arc<str>,
    /// What to ask otherwise, if anything.
    pub text: Option<Arc<str>>,
    pub call: Option<ProposedCall>,
}

/// A generation as its caller has planned it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub run: Uuid,
    pub setup: Arc<Setup>,
    /// Set for continued work, and for all that it starts.
    pub ceiling: Option<Arc<Bounds>>,
    /// `None` continues work that was cut off.
    pub prompt: Option<Arc<str>>,
    /// The images and documents of the prompt.
    pub attachments: Vec<Media>,
    /// Set if the system prompt is new or has changed.
    pub system: Option<Arc<str>>,
    /// What the runtime has to tell the model as it begins.
    pub notes: Vec<String>,
    pub past: Option<PastWork>,
    pub fork: Option<Fork>,
}

/// The conversation that a subagent begins with: where the store has it, if it does, and its messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    pub history: History,
    pub transcript: Arc<Transcript>,
}

/// The conversation that a generation goes on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastWork {
    /// The subagent's latest run and its history when `transcript` was read. If either has changed
    /// since, the work is refused.
    pub run: RunId,
    pub history: History,
    pub transcript: Transcript,
    /// The new prompt is the input that its function had.
    pub is_same_input: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spawn {
    pub label: String,
    /// A limit on records below the session's.
    pub max_records: Option<usize>,
    pub keyed: Option<Keyed>,
    /// See [`Record::step`].
    pub step: Option<Arc<str>>,
    /// A known key is answered even if the work could not be planned.
    pub work: Result<Plan>,
    /// Joins the child in the same step, so that nobody can remove it in between.
    pub join: Option<SpawnJoin>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpawnJoin {
    pub awaited: Awaited,
    /// The call may have been made before, so its child may exist already.
    pub again: bool,
    pub patience: Patience,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    /// `None` stands for the direct children that the caller has not collected.
    pub ids: Option<Vec<SubagentId>>,
    pub wait_for: WaitFor,
    pub patience: Patience,
}

/// What ends a wait for children early, and what becomes of them then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Patience {
    pub limit_ms: Option<u64>,
    /// A steering message for the caller does.
    pub ends_at_steer: bool,
    /// So does a question for the caller from one of them, or from beneath one.
    pub ends_at_question: bool,
    /// The caller has no other way to reach them, so abandoning the call cancels them.
    pub cancels_if_abandoned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Listing {
    /// The caller's direct children.
    Children,
    /// Its whole subtree, depth first.
    Subtree,
    /// The main agent, if there is one, and then every subagent.
    All,
    /// This subagent, and then all that works for it or has.
    WorkOf(SubagentId),
    /// Nothing, for a caller that wants only the `seq`.
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Precedents {
    /// The subagent, if the caller may resume it now.
    OfResume(SubagentId),
    /// The main agent, if it has had a prompt.
    OfPrompt,
    /// The subagents that were cut off and are still wanted, parents first.
    CutOff,
    /// The main agent, if it is such a one, and those that work for it.
    CutOffMain,
    /// The work of this key, if it is such a one, and those that work for it.
    CutOffKey(Keyed),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    One(Seen),
    /// The subagents as of the event with this `seq`.
    Many(u64, Vec<Seen>),
    /// One for each subagent that was to be continued.
    Each(Vec<Result<Seen>>),
    /// The key's work is over and its record is gone. The store has its report under this hash.
    Earlier(KeyHash),
    Joined(Waited),
    /// Whether the receipts are committed, which they are not while the store fails.
    Collected(bool),
    /// The subagent as it was, and the ids of all that went with it.
    Removed(Seen, Vec<SubagentId>),
    Notices(Vec<Notice>),
    /// `None` if nothing was asked.
    Answer(Option<Answer>),
    Questions(Vec<Arc<Question>>),
    Inspected(Box<Inspected>),
    Precedents(Vec<Precedent>),
    /// The history and the setup, unless there is no conversation.
    ForkPoint(Option<Box<(History, Arc<Setup>)>>),
    Usage(Usage),
    Snapshot(Box<Snapshot>),
}

/// A subagent at one instant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub record: Arc<Record>,
    pub depth: usize,
    /// The whole output, where the store may not have it yet.
    pub output: Option<Arc<str>>,
    /// See [`Info::question`](crate::Info::question).
    pub question: Option<Arc<Question>>,
}

/// The generations that a join was bound to, as they stood when its wait was over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waited {
    pub seen: Vec<Result<Seen>>,
    pub timed_out: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspected {
    pub seen: Seen,
    pub cwd: PathBuf,
    pub timeout_ms: Option<u64>,
    pub max_turns: u32,
    pub last_tools: Vec<String>,
}

/// A record that new work would go on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Precedent {
    pub record: Arc<Record>,
    /// The bounds that the new work must keep to besides the session's, or why it cannot go on here.
    pub ceiling: Result<Option<Arc<Bounds>>>,
}
