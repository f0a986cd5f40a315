//! What may end a wait of a generation's tasks.
//!
//! This is no `watch` channel, which wakes its receivers in a random order: a seed must replay.

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Signals {
    flags: Mutex<Flags>,
    changed: Notify,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Flags {
    /// Steering messages that its actor has heard of.
    pub steers: u32,
    /// Those that have entered the history.
    pub delivered: u32,
    pub children_ended: u32,
    pub draining: bool,
    /// The generation has ended, so its actor is not to be restarted.
    pub over: bool,
}

impl Signals {
    pub fn now(&self) -> Flags {
        *self.flags.lock()
    }

    pub fn change(&self, change: impl FnOnce(&mut Flags)) {
        change(&mut self.flags.lock());
        self.changed.notify_waiters();
    }

    pub async fn until(&self, condition: impl Fn(Flags) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(self.now()) {
                return;
            }
            changed.await;
        }
    }
}
