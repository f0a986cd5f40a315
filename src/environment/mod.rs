//! What a host gives its sessions: models, tools, agents, policies and folders, and the planning of
//! a generation from those.

mod clock;
mod directories;
mod guardrail;
mod options;
mod plan;
mod policy;
mod session;
mod toolbox;

pub(crate) use clock::Clock;
pub(crate) use directories::Directories;
pub use guardrail::{Passage, PassageKind};
pub(crate) use options::{Options, Signature};
pub(crate) use plan::{Parent, Planner};
pub(crate) use policy::judge;
pub use policy::{Action, Verdict};
pub(crate) use session::{Environment, Shared};
pub(crate) use toolbox::{CallEffect, Offered};
