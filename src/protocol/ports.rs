//! The mailbox of a session's actor. Everything that talks to a session sends one of these.
//!
//! It is defined here, beneath its senders, because the tree is recursive: a session starts
//! subagents, whose workers call the session again.

use ractor::ActorCell;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    Result,
    session::{Call, CallId, Directive, Input, Progress, Reply, RunKey},
};

pub enum ToSession {
    /// A caller's command. The permit bounds how many callers are in the mailbox or wait for a commit.
    Command(
        Call,
        oneshot::Sender<Result<Reply>>,
        Option<OwnedSemaphorePermit>,
    ),
    /// A step of a generation's work that waits for the session's word.
    Ask(RunKey, CallId, Progress, oneshot::Sender<Result<Directive>>),
    /// Any input of the session's machine that needs no reply.
    Input(Input),
    /// The actor of a generation has started, or has been restarted.
    SubagentStarted(RunKey, ActorCell),
    /// A new semaphore has taken the place of one that died.
    SemaphoreRestarted(ActorCell),
    /// A new archivist has.
    ArchivistRestarted(ActorCell),
    #[cfg(feature = "testkit")]
    FindActor(super::SubagentId, oneshot::Sender<ActorCell>),
}

/// Lets a type be an actor's message, which ractor's `cluster` feature stops doing by itself.
macro_rules! local_message {
    ($name:ty) => {
        #[cfg(feature = "cluster")]
        impl ractor::Message for $name {}
    };
}
pub(crate) use local_message;

local_message!(ToSession);
