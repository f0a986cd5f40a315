//! What an active generation shows of itself that changes too fast to be an event.

use std::sync::{Arc, atomic::AtomicU64};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OnceCell;

use super::feed::Feed;
use crate::{
    environment::Directories,
    protocol::{SubagentId, Transcript},
};

/// Its worker writes it, and callers read it without a message to any actor.
#[derive(Default)]
pub struct LiveView {
    pub draft: Mutex<Draft>,
    /// When the model last sent anything.
    pub heard_at: AtomicU64,
    pub deltas: Feed<Delta>,
    /// Its history, while it runs calls that may make a fork.
    pub transcript: Mutex<Option<Arc<Transcript>>>,
    /// Where it works, once that is set up.
    pub directories: OnceCell<Directories>,
}

/// The reply that is streaming in, or that last broke off.
#[derive(Default)]
pub struct Draft {
    pub text: String,
    /// The turn that `text` belongs to, until it is retracted.
    pub turn: Option<u32>,
}

/// A piece of a model's text, as it streams in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Delta {
    /// The subagent whose model writes.
    pub subagent_id: SubagentId,
    /// The generation of that subagent.
    pub generation: u32,
    /// The turn within the generation, from 1. Each turn's text is a message of its own.
    pub turn: u32,
    /// The request is being retried: throw away this turn's text so far.
    pub reset: bool,
    /// The text to append.
    pub text: Arc<str>,
}
