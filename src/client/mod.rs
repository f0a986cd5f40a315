//! Calling a session. The public handles and the delegation tools are translations of [`Client`].
//!
//! A client does the slow parts of a call, such as planning and reading from the store, before or
//! after the one [command](crate::protocol::session::Command) in which the session decides.

mod admission;
mod approvals;
mod begin;
mod calls;
mod feed;
mod fork;
mod join;
mod live;
mod open_approvals;
mod output;
mod port;
mod updates;

pub use approvals::{Approval, Approvals};
pub(crate) use begin::Begun;
pub(crate) use calls::{Client, ToolCaller};
pub use feed::{Missed, Subscription};
pub(crate) use live::{Channel, LiveView};
pub use live::{Delta, Update};
pub(crate) use port::SessionPort;
pub use updates::Updates;
