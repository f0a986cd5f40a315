//! Waking an actor whose work lies outside it, so that a restart loses none.

use std::sync::atomic::{AtomicBool, Ordering::AcqRel};

use parking_lot::Mutex;
use ractor::{ActorRef, Message};

/// Reaches whichever incarnation of an actor is the current one, with one message at a time.
///
/// A ring for a dead one is lost, so each new one must look for work as it starts.
pub struct Doorbell<M> {
    actor: Mutex<Option<ActorRef<M>>>,
    rung: AtomicBool,
}

impl<M> Default for Doorbell<M> {
    fn default() -> Self {
        Self {
            actor: Mutex::new(None),
            rung: AtomicBool::new(false),
        }
    }
}

impl<M: Message> Doorbell<M> {
    pub fn connect(&self, actor: ActorRef<M>) {
        *self.actor.lock() = Some(actor);
    }

    pub fn ring(&self, message: M) {
        if !self.rung.swap(true, AcqRel)
            && let Some(actor) = &*self.actor.lock()
        {
            let _ = actor.cast(message);
        }
    }

    #[cfg(feature = "testkit")]
    pub fn actor(&self) -> Option<ractor::ActorCell> {
        self.actor.lock().as_ref().map(ActorRef::get_cell)
    }

    /// To be called before looking for work, so that any later work rings again.
    pub fn answer(&self) {
        self.rung.swap(false, AcqRel);
    }
}
