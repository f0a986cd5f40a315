//! The steering messages that a subagent's actor has received, until its worker takes them.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Inbox {
    /// By number. A message that is sent again, as after a restart, takes its own place.
    steers: Mutex<BTreeMap<u32, Arc<str>>>,
    received: Notify,
}

impl Inbox {
    pub fn put(&self, number: u32, text: Arc<str>) {
        self.steers.lock().insert(number, text);
        self.received.notify_waiters();
    }

    pub fn get(&self, number: u32) -> Option<Arc<str>> {
        self.steers.lock().get(&number).cloned()
    }

    /// Waits for the messages with these numbers. They stay, since the worker may crash before it
    /// has delivered them.
    pub async fn read(&self, numbers: Range<u32>) -> Vec<Arc<str>> {
        self.until(|| numbers.clone().map(|it| self.get(it)).collect())
            .await
    }

    /// Waits until `found` gives something, and tries it again after each message.
    pub async fn until<T>(&self, mut found: impl FnMut() -> Option<T>) -> T {
        loop {
            let received = self.received.notified();
            match found() {
                Some(found) => return found,
                None => received.await,
            }
        }
    }

    /// The messages before `number` are in the history.
    pub fn acknowledge(&self, number: u32) {
        self.steers.lock().retain(|other, _| *other >= number);
    }
}
