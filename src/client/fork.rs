//! Getting a conversation as it is now, for a fork to begin with or for the host.

use std::sync::Arc;

use super::calls::{Client, reply_of};
use crate::{
    protocol::{
        Code, History, Message, OWN_AGENT, Result, Setup, SubagentId, Task, Transcript,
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

    /// The messages of `id`, without a last reply whose calls are still at work.
    pub async fn transcript(&self, id: SubagentId) -> Result<Vec<Arc<Message>>> {
        let has_ended = self.look(id).await?.record.latest.has_ended();
        let mut transcript = self.conversation(id).await?;
        match has_ended {
            true => transcript.close(),
            false => transcript.apply(transcript.fork()),
        }
        Ok(transcript.messages().to_vec())
    }

    pub(super) async fn conversation(&self, id: SubagentId) -> Result<Transcript> {
        let point =
            reply_of!(self.call(Command::Conversation(id)).await?, Reply::ForkPoint(it) => it);
        let gone = || Code::NotResumable.with(format!("the history of {id} is gone"));
        store::read_history(&*self.port.env.store, &point.ok_or_else(gone)?.0).await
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
    task.definition.is_none() && ["", OWN_AGENT, &*parent.agent].contains(&&*task.agent)
}
