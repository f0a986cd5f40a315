//! Plain data and pure rules. Nothing here does I/O or knows the time.

mod agent;
mod batch;
mod bounds;
pub mod catalogue;
mod content;
mod error;
mod event;
mod fact;
mod history;
mod id;
mod lifecycle;
mod limits;
mod message;
pub mod notes;
mod output;
pub mod ports;
mod question;
mod sampling;
pub mod session;
mod snapshot;
mod strategy;
mod task;
pub mod text;
mod transcript;
mod tree;
mod view;
pub mod wire;

pub use agent::*;
pub use batch::*;
pub use bounds::*;
pub use content::*;
pub use error::*;
pub use event::*;
pub use fact::*;
pub use history::*;
pub use id::*;
pub use lifecycle::*;
pub use limits::*;
pub use message::*;
pub use output::*;
pub use question::*;
pub use sampling::*;
pub use snapshot::*;
pub use strategy::*;
pub use task::*;
pub use transcript::*;
pub(crate) use tree::*;
pub use view::*;

/// Shows each of these enums by the word that stands for it in JSON.
macro_rules! display_as_in_json {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}
pub(crate) use display_as_in_json;
display_as_in_json!(Code, Party, Reason, Source, Status, Thinking);
