//! Agents that are async functions, and the children that code starts from within the tree.

mod body;
mod children;
mod context;
mod keys;
mod scope;
mod steers;
mod typed;

pub(crate) use body::Function;
pub use children::{Child, Children};
pub use context::AgentContext;
pub use typed::AgentResult;
pub(crate) use typed::{describe_input, signature};
