//! What the library and the program promise, seen from outside.

#[path = "../common/mod.rs"]
mod common;
mod rpc;
