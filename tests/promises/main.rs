//! Nothing is wrong, lost or leaked under default settings.

mod abandoning;
mod answers;
mod calls;
#[path = "../common/mod.rs"]
mod common;
mod continuing;
mod guards;
mod keys;
mod program;
mod projects;
#[allow(dead_code, reason = "each test binary uses a part")]
#[path = "../contract/rig.rs"]
mod rig;
mod stress_kit;
