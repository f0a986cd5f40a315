//! The body of a subagent: the [`Worker`] trait, and the [`Context`] that a worker is given.
//!
//! By default the body is the [`ModelLoop`], which uses nothing that a worker of your own cannot.
//! Whatever its worker, a subagent is queued, steered, cancelled, restarted, budgeted and archived
//! in the same way. To orchestrate other agents from code, write a [function](crate::SupervisorBuilder::agent_fn) instead.

mod ask;
mod attempt;
mod calls;
mod context;
mod conversation;
pub(crate) mod delegation;
mod driver;
pub(crate) mod function;
mod inbox;
mod model_loop;
mod request;
mod run;
mod start;
mod stop;
pub(crate) mod telemetry;
mod work;

pub use context::Context;
pub(crate) use driver::{Body, drive};
pub(crate) use inbox::Inbox;
pub use model_loop::ModelLoop;
pub use request::Overflow;
pub(crate) use run::Run;
pub use stop::Stop;
pub use work::{Work, Worker};
