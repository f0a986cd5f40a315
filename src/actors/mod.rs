//! The supervision tree.
//!
//! ```text
//! supervisor         owns the open sessions, and restarts the two services
//! ├── semaphore      owns the queues and counts of slots
//! ├── archivist      owns the stores' writers, and their running writes
//! └── session        owns a pure machine, its callers' reply ports and one timer
//!     └── subagent   owns a worker's task, its inbox, its children, and their teardown
//!         └── subagent
//! ```
//!
//! No handler waits for another actor's reply, a store, a model or a tool. Such waits are tasks
//! that report back to the mailbox, so every mailbox drains.

mod archivist;
mod children;
mod semaphore;
mod session;
mod subagent;
mod supervisor;

#[cfg(feature = "testkit")]
pub(crate) use semaphore::SemaphoreMessage;
pub(crate) use session::Bodies;
pub(crate) use supervisor::{
    OpenRequest, OpenSession, Supervisor, SupervisorMessage, SupervisorStatus,
};
