//! Plain data and pure rules. Nothing here does I/O or knows the time.

mod agent;
mod error;
mod id;
mod limits;
mod message;
pub mod text;

pub use agent::*;
pub use error::*;
pub use id::*;
pub use limits::*;
pub use message::*;
