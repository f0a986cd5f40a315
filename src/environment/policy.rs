//! The host's say over every request and tool call.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};

use crate::protocol::{Place, text::panic_message};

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
    /// No, for this reason. A tool call gets it as its result; a request fails its generation as
    /// [`Reason::Denied`](crate::Reason::Denied).
    Deny(String),
    /// Have the call wait for an approval, with this [`Question`](crate::Question). It is denied if the action is a
    /// request, or the session is not [attended](crate::SupervisorBuilder::attended) and nobody holds its
    /// [`approvals`](crate::Session::approvals).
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
    let verdict = patiently(async { policy(place.clone(), action).await }).await;
    verdict.unwrap_or_else(|fault| {
        Verdict::Deny(match fault {
            Fault::Panic(message) => format!("the policy hook panicked: {message}"),
            Fault::Slow(limit) => format!("the policy hook gave no verdict in {limit:?}"),
        })
    })
}

/// Why a hook of the host's gave no answer.
pub(super) enum Fault {
    Panic(String),
    Slow(Duration),
}

pub(super) async fn patiently<T>(hook: impl Future<Output = T>) -> Result<T, Fault> {
    match tokio::time::timeout(PATIENCE, AssertUnwindSafe(hook).catch_unwind()).await {
        Ok(answer) => answer.map_err(|panic| Fault::Panic(panic_message(&*panic).into())),
        Err(_) => Err(Fault::Slow(PATIENCE)),
    }
}
