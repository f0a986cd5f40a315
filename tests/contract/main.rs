//! What the library and the program promise, seen from outside.

mod agents;
mod arguments;
#[path = "../common/mod.rs"]
mod common;
mod delegate_tool;
mod flat_tool;
mod forks;
mod full_tool;
mod functions;
mod lifecycle;
mod limits;
mod mcp;
mod notices;
mod outputs;
mod ownership;
mod program;
mod questions;
mod receipts;
mod rig;
mod rpc;
mod service;
mod slots;
mod steering;
mod strategies;
