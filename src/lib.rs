//! Runs LLM subagents as a supervision tree of actors.

pub mod config;
pub mod models;
mod protocol;
pub mod tools;

pub use protocol::*;
