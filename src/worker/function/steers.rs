//! The steering messages of one call of a function.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::scope::Scope;
use crate::{
    protocol::{
        Message, Result, Transcript,
        session::{FunctionProgress, Progress},
    },
    worker::inbox::Inbox,
};

pub struct Steers {
    inbox: Arc<Inbox>,
    /// Those that earlier calls have read, and the number of the first in the inbox that none has.
    unread: Mutex<(VecDeque<String>, u32)>,
}

impl Steers {
    pub fn new(inbox: Arc<Inbox>, transcript: &Transcript, next: u32) -> Self {
        let since_prompt = transcript.messages().iter().skip(transcript.task() + 1);
        let earlier = since_prompt.filter_map(|it| match &**it {
            Message::User(text) => Some(text.to_string()),
            _ => None,
        });
        Self {
            inbox,
            unread: (earlier.collect(), next).into(),
        }
    }

    /// The next one, if it has come. From now on it is in the history (S5).
    pub fn take(&self, scope: &Scope) -> Option<String> {
        let (earlier, next) = &mut *self.unread.lock();
        earlier.pop_front().or_else(|| {
            let steer = self
                .inbox
                .get(*next)
                .filter(|_| !scope.over.is_cancelled())?;
            *next += 1;
            self.inbox.acknowledge(*next);
            scope
                .run
                .tell(Progress::Function(FunctionProgress::TookSteer));
            Some(steer.to_string())
        })
    }

    /// Takes it only after the last await, so that dropping the future loses nothing.
    pub async fn next(&self, scope: &Scope) -> Result<String> {
        loop {
            if let Some(steer) = self.take(scope) {
                return Ok(steer);
            }
            let has_come = self.inbox.until(|| self.inbox.get(self.unread.lock().1));
            let waited = async {
                tokio::select! {
                    biased;
                    _ = has_come => Ok(()),
                    refused = scope.client.await_steer() => refused,
                }
            };
            scope.wait(waited).await?;
        }
    }
}
