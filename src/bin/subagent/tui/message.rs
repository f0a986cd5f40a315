//! What goes into the state, and what comes out of it.

use std::sync::Arc;

use subagent::{
    Answer, Delta, Event, Info, Inspection, Notice, Question, QuestionId, SubagentId, Usage,
    config::Definitions,
};

pub enum Update {
    Input(crossterm::event::Event),
    /// Of the main agent, or the spawn of a top-level subagent.
    Event(Arc<Event>),
    /// Events came faster than they were read.
    Missed,
    /// Of the main agent.
    Delta(Delta),
    Looked(Box<Look>),
    Defined(Arc<Definitions>),
    /// The main agent has begun this generation with this prompt.
    Prompted(u32, String),
    /// The whole of the main agent's reply in this turn.
    Replied(Turn, String),
    Spawned(SubagentId),
    /// A call has done this.
    Done(String),
    /// A call was refused, for this reason.
    Refused(Call, String),
}

/// One turn of the main agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub generation: u32,
    pub number: u32,
}

/// The session at one moment, as the user sees it.
pub struct Look {
    pub main: Option<Info>,
    /// Depth first.
    pub tree: Vec<Info>,
    pub usage: Usage,
    pub notices: Vec<Notice>,
    pub detail: Option<Detail>,
    pub questions: Vec<Arc<Question>>,
}

/// The selected conversation.
#[derive(Clone)]
pub struct Detail {
    pub inspection: Inspection,
    /// What is streaming in, or else the whole output.
    pub output: Arc<str>,
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Call(Call),
    Repaint,
    Exit(u8),
}

/// Something to ask of the session, as the user.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Submit(Purpose, String),
    /// Cancel the main agent, if it is at work.
    Interrupt,
    Continue,
    Cancel(SubagentId),
    Remove(SubagentId),
    /// Set the user's receipt, if it has ended.
    Collect(SubagentId),
    /// Fetch the main agent's reply in this turn, which is this long.
    ReadReply(Turn, usize),
    Answer(QuestionId, Answer),
}

/// What a text was typed for.
#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Chat,
    Steer(SubagentId),
    Resume(SubagentId),
    Spawn(String),
    Save(&'static str),
    Answer(QuestionId),
    /// The reason for denying a call.
    Refuse(QuestionId),
    /// What is to run in place of these arguments.
    Amend(QuestionId, Arc<str>),
}

/// Whether it is a top-level subagent that has ended, and the user has yet to look at it.
pub fn awaits_receipt(info: &Info) -> bool {
    info.depth == 1 && info.status.has_ended() && !info.collected
}
