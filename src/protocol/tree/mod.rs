//! The facts of one session.
//!
//! [`Rules`] turns a request into facts, and [`Tree::apply`] is the only thing that changes a
//! tree, both live and when a journal is replayed. The rules keep these true:
//!
//! 1. A generation gets one `Ending` and then one `Ended`.
//! 2. When a generation is ending, so is everything that depends on it.
//! 3. A generation ends only after everything that depends on it has.
//! 4. A parent's id is lower than its children's.
//! 5. A receipt is set only on an ended generation.
//! 6. A final end is never changed, and work that was withdrawn is never continued.
//! 7. A question is open only while the work that asks it goes on, or can be continued.

mod asking;
mod calls;
mod keys;
mod questions;
mod record;
mod rules;
mod state;
#[cfg(test)]
mod tests;
mod turns;
mod views;

pub(crate) use calls::{Access, Followup, NewSubagent};
pub(crate) use keys::{KeyHash, KnownKey, hash_key};
pub(crate) use record::{Generation, Record};
pub(crate) use rules::Rules;
pub(crate) use state::Tree;
pub(crate) use turns::{AtAnswer, PREVIEW_BYTES};
