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
        self.received.notify_one();
    }

    /// Waits for the messages with these numbers. They stay, since the worker may crash before it
    /// has delivered them.
    pub async fn read(&self, numbers: Range<u32>) -> Vec<Arc<str>> {
        loop {
            let read = self
                .steers
                .lock()
                .range(numbers.clone())
                .map(|(_, it)| it.clone())
                .collect::<Vec<_>>();
            if read.len() == numbers.len() {
                return read;
            }
            self.received.notified().await;
        }
    }

    /// The messages before `number` are in the history.
    pub fn acknowledge(&self, number: u32) {
        self.steers.lock().retain(|other, _| *other >= number);
    }
}
