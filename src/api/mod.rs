//! The handles that a host holds.

mod builder;
mod handle;
mod offer;
mod root;
mod session;
mod subagent;
mod supervisor;

pub use builder::{SessionBuilder, SupervisorBuilder};
pub use handle::Joined;
pub use offer::Offer;
pub use session::Session;
pub use subagent::Subagent;
pub use supervisor::Supervisor;
