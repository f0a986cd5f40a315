//! Getting the conversation that a fork begins with.

use std::sync::Arc;

use super::calls::{Client, reply_of};
use crate::{
    protocol::{
        Code, History, OWN_AGENT, Result, Setup, Task, Transcript,
        session::{Command, Fork, Reply},
    },
    store,
};

impl Client {
    /// The caller's conversation and setup. For a caller outside the tree those are the main agent's, if any.
    pub(super) async fn fork_point(&self) -> Result<Option<(Fork, Arc<Setup>)>> {
        let Some(point) =
            reply_of!(self.call(Command::ForkPoint).await?, Reply::ForkPoint(it) => it)
        else {
            return Ok(None);
        };
        let (history, setup) = *point;
        let live =
            (self.tool_caller.as_ref()).and_then(|it| it.live_view.transcript.lock().clone());
        let transcript = match live {
            Some(transcript) => transcript,
            None => self.read_for_fork(&history).await?,
        };
        Ok(Some((
            Fork {
                history,
                transcript,
            },
            setup,
        )))
    }

    /// Forks from one point share one copy of its messages.
    async fn read_for_fork(&self, history: &History) -> Result<Arc<Transcript>> {
        let mut last = self.port.last_forked.lock().await;
        if let Some(transcript) = last.1.upgrade().filter(|_| last.0 == *history) {
            return Ok(transcript);
        }
        let read = store::read_history(&*self.port.env.store, history).await;
        let transcript = Arc::new(read.map_err(|error| {
            let code = if error.code == Code::NotFound {
                Code::NotResumable
            } else {
                error.code
            };
            code.with(format!("the conversation to fork cannot be read: {error}"))
        })?);
        *last = (history.clone(), Arc::downgrade(&transcript));
        Ok(transcript)
    }
}

/// Whether a fork's task is for the agent of its `parent`.
pub fn is_like(task: &Task, parent: &Setup) -> bool {
    ["", OWN_AGENT, &*parent.agent].contains(&&*task.agent)
}
