//! Planning a fork: a subagent that begins with its parent's conversation.

use std::sync::Arc;

use super::calls::{Client, reply_of};
use crate::{
    protocol::{
        Code, History, Result, Setup, Task, Transcript, catalogue, notes,
        session::{Command, Fork, Plan, Reply},
    },
    store,
};

/// What a fork's spawn calls its parent's agent, whose name a model may not know.
const OWN_AGENT: &str = "self";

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

/// Gives a task for the agent of `parent` all else that its requests begin with, unless it names other
/// things. Says whether it is for that agent.
pub fn take_after(task: &mut Task, parent: &Setup) -> bool {
    if !["", OWN_AGENT, &*parent.agent].contains(&&*task.agent) {
        return false;
    }
    task.agent = parent.agent.to_string();
    task.model = task
        .model
        .take()
        .or(Some(parent.model.to_string()).filter(|it| !it.is_empty()));
    task.thinking = task.thinking.or(parent.thinking);
    task.skills = task.skills.take().or_else(|| Some(parent.skills.clone()));
    task.output = task.output.take().or_else(|| parent.output.clone());
    true
}

impl Plan {
    /// Has a first generation begin with `fork`. Its system prompt is replaced only where that says
    /// something else, since a change to the list of agents alone is not worth the provider's cache.
    pub fn begin_with(&mut self, fork: Fork) {
        let inherited = &fork.transcript.system;
        self.system
            .take_if(|system| catalogue::strip(system) == catalogue::strip(inherited));
        self.notes.push(notes::FORKED.into());
        self.fork = Some(fork);
    }
}
