//! Calling a session. The public handles and the delegation tools are translations of [`Client`].
//!
//! A client does the slow parts of a call, such as planning and reading from the store, before or
//! after the one [command](crate::protocol::session::Command) in which the session decides.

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

pub use approvals::{Approval, Approvals};
pub(crate) use begin::Begun;
pub(crate) use calls::{Client, ToolCaller};
pub(crate) use feed::Feed;
pub use feed::{Missed, Subscription};
pub use live::Delta;
pub(crate) use live::LiveView;
pub(crate) use port::SessionPort;
