//! The supervision tree.
//!
//! ```text
//! supervisor
//! ├── semaphore      hands out slots
//! ├── archivist      writes journals and run files
//! └── session        owns the facts and the histories, and the top-level subagents
//!     └── subagent   owns a turn task and its child actors
//!         └── subagent
//! ```
//!
//! # Why nothing deadlocks
//!
//! 1. No handler waits for another actor, the disk, a model or a tool. Only turn tasks and callers
//!    wait, so every mailbox drains.
//! 2. A subagent can wait only for its own children, or for the host, so waits form no circle.
//! 3. A subagent holds a slot only while it has a request or a tool at work, and the session takes
//!    the slot away in the step in which that stops being so. So no holder of a slot waits for
//!    anyone who needs one.
//! 4. Stopping needs no slot, and gives up on a blocked tool after the grace period.
//!
//! # Why a restart loses nothing
//!
//! Only a session has state that matters. The semaphore's ledger and the archivist's queue outlive
//! their actors, and a subagent's actor asks its session where the generation stands.

mod archivist;
mod children;
mod cleaner;
mod client;
mod delegate;
mod disk;
mod doorbell;
mod environment;
mod feed;
mod job;
mod opening;
mod plan;
mod policy;
mod root;
mod seats;
mod semaphore;
mod session;
mod signals;
mod subagent;
mod supervisor;
mod toolbox;
mod turn;

pub(crate) use client::Client;
pub(crate) use delegate::Audience;
pub use delegate::Delegation;
pub(crate) use disk::Disk;
#[cfg(feature = "testkit")]
pub(crate) use disk::Trouble;
pub(crate) use environment::Options;
pub(crate) use feed::Feed;
pub use feed::{Missed, Subscription};
pub use job::Delta;
pub use policy::{Action, Approval, Approvals, Verdict};
pub(crate) use root::{Root, RootOptions};
pub(crate) use seats::Opened;
#[cfg(feature = "testkit")]
pub(crate) use session::GRACE;
pub(crate) use session::{Awaiting, Begun, Seen};

/// Lets a type be an actor's message, which ractor's `cluster` feature stops doing by itself.
macro_rules! local_message {
    ($name:ty) => {
        #[cfg(feature = "cluster")]
        impl ractor::Message for $name {}
    };
}
use local_message;

/// What an actor's handler returns.
type Handled<T = ()> = Result<T, ractor::ActorProcessingErr>;

/// What a panic said.
fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("a panic with no message")
}
