//! The host's say over every request and tool call.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::{mpsc, oneshot};

use crate::protocol::Place;

/// How long the hook may take. Waiting for a person is what [`Verdict::Ask`] is for.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) type Policy = Arc<dyn Fn(Place, Action) -> BoxFuture<'static, Verdict> + Send + Sync>;

/// What a subagent is about to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Send a request, a retry or a request for a summary.
    Request {
        /// The model that it is for, as `provider/id`.
        model: Arc<str>,
    },
    /// Call a tool.
    Tool {
        /// The name of the tool.
        name: String,
        /// The JSON text that the model wrote.
        arguments: String,
    },
}

/// What a policy hook says to an [`Action`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Go ahead.
    Allow,
    /// No, for this reason. A tool call gets it as its result; a request fails its generation.
    Deny(String),
    /// Put this question to whoever holds [`Session::approvals`](crate::Session::approvals).
    /// If nobody does, or the action is a request, it is denied.
    Ask(String),
}

/// Asks each hook, and gives the strictest verdict.
pub(crate) async fn judge(policies: &[Policy], place: &Place, action: Action) -> Verdict {
    let mut questions = Vec::new();
    for policy in policies {
        match ask(policy, place, action.clone()).await {
            Verdict::Allow => {}
            Verdict::Ask(question) => questions.push(question),
            denial @ Verdict::Deny(_) => return denial,
        }
    }
    match questions.is_empty() {
        true => Verdict::Allow,
        false => Verdict::Ask(questions.join(" ")),
    }
}

/// A hook that panics or takes too long denies.
async fn ask(policy: &Policy, place: &Place, action: Action) -> Verdict {
    let verdict = AssertUnwindSafe(async { policy(place.clone(), action).await }).catch_unwind();
    match tokio::time::timeout(PATIENCE, verdict).await {
        Ok(Ok(verdict)) => verdict,
        Ok(Err(panic)) => Verdict::Deny(format!(
            "the policy hook panicked: {}",
            crate::protocol::text::panic_message(&*panic)
        )),
        Err(_) => Verdict::Deny(format!("the policy hook gave no verdict in {PATIENCE:?}")),
    }
}

/// A tool call that waits for a yes or a no. Dropping it is a no.
#[derive(Debug)]
#[non_exhaustive]
pub struct Approval {
    /// The session and subagent that make the call.
    pub place: Place,
    /// The name of the tool.
    pub tool: String,
    /// The JSON text that the model wrote.
    pub arguments: String,
    /// What the policy hook asked.
    pub question: String,
    pub(crate) answer: oneshot::Sender<bool>,
}

impl Approval {
    /// Lets the call run, or refuses it.
    pub fn answer(self, allow: bool) {
        let _ = self.answer.send(allow);
    }

    /// Whether the call has stopped waiting, as when its subagent was cancelled.
    pub fn is_withdrawn(&self) -> bool {
        self.answer.is_closed()
    }
}

/// The questions of one session. There is at most one for each tool call that is waiting.
#[derive(Debug)]
pub struct Approvals(pub(crate) mpsc::Receiver<Approval>);

impl Approvals {
    /// The next question, or `None` once the session is closed or another has taken over.
    pub async fn recv(&mut self) -> Option<Approval> {
        self.0.recv().await
    }
}
