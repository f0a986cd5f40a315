//! A session as a pure machine: it takes an [`Input`] and the time, and gives [`Effect`]s.
//!
//! The session's actor only runs those effects, so all of this is tested with no runtime. On top
//! of what [the tree's rules](super::tree) keep true, the machine keeps these:
//!
//! - **S1.** Every call gets exactly one reply, unless the session closes first.
//! - **S2.** No reply or event shows what is not committed, and no request is sent and no tool is
//!   started before that is. Stopping work never waits for a commit.
//! - **S3.** One batch is with the store at a time, and it is given again until it is committed.
//! - **S4.** A generation claims a slot unless its [phase](phase::WorkPhase) says that it only waits, and
//!   starts nothing without one. So whoever holds a slot waits for nobody who needs one.
//! - **S5.** A steering message goes to its subagent once it is committed, and enters the history
//!   in the same batch as the fact that says so.
//! - **S6.** A generation ends only after its actor has confirmed that its work has stopped.

mod askers;
mod asking;
mod begin;
mod calls;
mod closing;
mod command;
mod commits;
mod effect;
mod ending;
mod function;
mod hibernation;
mod joins;
mod lifecycle;
mod machine;
mod phase;
mod progress;
mod queue;
mod receipts;
mod room;
mod scheduling;
mod slots;
mod step;
#[cfg(test)]
mod tests;
mod timers;
mod turns;
mod waiting;

pub(crate) use command::*;
pub(crate) use effect::*;
pub(crate) use ending::GRACE;
pub(crate) use lifecycle::closed;
pub(crate) use machine::{Machine, Settings};
pub(crate) use progress::*;
pub(crate) use slots::{Claim, ClaimState, Priority};
