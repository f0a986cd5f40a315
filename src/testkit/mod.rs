//! Testing agents, tools and policies without a real model, and under faults.
//!
//! - [`ScriptedModel`] gives the replies that a test asks for, in process or behind a server.
//! - [`Recording`] keeps the replies of a real model, and gives them again without it.
//! - [`ToolHarness`] calls a tool without a supervisor.
//! - [`kill_subagent`], its siblings and [`FaultyDisk`] break a running supervisor.
//! - [`Stress`] does all of that at random, with your tools, and checks the invariants.

mod conformance;
mod disk;
mod faults;
mod harness;
mod model;
mod power;
mod recording;
pub mod samples;
mod scene;
mod script;
mod server;
mod stress;

pub use conformance::check_store;
pub use disk::FaultyDisk;
pub use faults::{
    crash, kill_archivist, kill_semaphore, kill_session, kill_subagent, kill_supervisor,
    slots_claimed,
};
pub use harness::ToolHarness;
pub use model::{Log, ScriptedModel};
pub use recording::Recording;
pub use scene::Scene;
pub use script::{Fault, Step, script};
pub use server::Server;
pub use stress::{Calls, Clock, Grant, Op, Plays, Stress, StressReport, Violation};
