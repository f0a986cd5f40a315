//! The handles that a host holds.

mod builder;
mod offer;
mod session;
mod subagent;
mod supervisor;

pub use builder::{SessionBuilder, SupervisorBuilder};
pub use offer::Offer;
pub use session::{Joined, Session};
pub use subagent::Subagent;
pub use supervisor::Supervisor;
