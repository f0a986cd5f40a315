//! Calling a function as the body of a subagent.

use std::{convert::Infallible, future::poll_fn, sync::Arc};

use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    context::{AgentContext, Own},
    keys::Keys,
    scope::Scope,
    steers::Steers,
    typed::{self, AgentResult},
};
use crate::{
    protocol::{
        Part, Party, Reason,
        session::{Directive, FUNCTION_CALL, FunctionProgress, Listing, Progress},
    },
    worker::{conversation::Conversation, run::TaskGuard, start, stop::Stop},
};

/// A host's function, from a prompt to an output. It refuses a prompt that is not its input.
#[derive(Clone)]
pub struct Function(Arc<Call>);

type Call = dyn Fn(AgentContext, &str) -> Result<BoxFuture<'static, AgentResult<String>>, String>
    + Send
    + Sync;

impl Function {
    pub fn new<I, O, F>(function: impl Fn(AgentContext, I) -> F + Send + Sync + 'static) -> Self
    where
        I: DeserializeOwned + JsonSchema + 'static,
        O: Serialize + 'static,
        F: Future<Output = AgentResult<O>> + Send + 'static,
    {
        Self(Arc::new(move |cx, prompt| {
            let called = function(cx, typed::input(prompt)?);
            Ok(Box::pin(async { Ok(typed::output(&called.await?)?) }))
        }))
    }

    /// Calls it once, and offers the session its value as the answer.
    pub async fn drive(
        &self,
        (mut conversation, guard): (Conversation, TaskGuard),
    ) -> Result<Infallible, Stop> {
        let output = self.call(&mut conversation, &guard).await?;
        conversation.answer(vec![Part::Text(output)]).await?;
        Err(Stop::because(
            Reason::InvalidOutput,
            "what its function returned does not match the task's schema",
        ))
    }

    async fn call(
        &self,
        conversation: &mut Conversation,
        guard: &TaskGuard,
    ) -> Result<String, Stop> {
        let (run, transcript) = (&conversation.run, &mut conversation.transcript);
        let cwd = start::directories(run, guard).await?.cwd.clone();
        let scope = Arc::new(Scope::new(
            run.clone(),
            FUNCTION_CALL,
            Keys::recorded_in(transcript),
        ));
        adopt_children(&scope).await.map_err(Stop::refused)?;
        let Directive::Enter { next_steer } =
            run.ask(Progress::Function(FunctionProgress::Enter)).await?
        else {
            unreachable!("a function is told to run");
        };
        let own = Own {
            steers: Steers::new(conversation.inbox.clone(), transcript, next_steer),
            cwd,
            busy: Arc::downgrade(guard),
            next_step: conversation.next_call.into(),
        };
        let called = (self.0)(AgentContext::new(scope.clone(), own), transcript.prompt());
        let mut called =
            called.map_err(|why| Stop::by_runtime(Reason::Replay, format!("its prompt {why}")))?;
        // If this task is aborted, the session must hear of that before the function's waits are dropped.
        let _leave = Leave(&scope);
        let failed = |error| {
            Stop::by_runtime(
                scope.setback().unwrap_or(Reason::FunctionError),
                format!("{error}"),
            )
        };
        let returned = poll_fn(|cx| {
            let polled = called.as_mut().poll(cx);
            // It has handled any error that it got, so what it drops from here on is its own choice again.
            scope.set_detached(polled.is_ready());
            polled
        });
        returned.await.map_err(failed)
    }
}

/// Finds the children of earlier calls, and lets the records go of those that no call needs any more.
async fn adopt_children(scope: &Scope) -> crate::protocol::Result<()> {
    let mut children = scope.client.list(Listing::Children).await?;
    children.retain(|it| {
        !scope.keys.lock().adopt(&it.record) && !it.record.latest.receipts.contains(&Party::Model)
    });
    match children.is_empty() {
        true => Ok(()),
        false => {
            scope
                .client
                .acknowledge(
                    children
                        .iter()
                        .map(|it| it.record.latest.run.clone())
                        .collect(),
                )
                .await
        }
    }
}

struct Leave<'a>(&'a Scope);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.set_detached(true);
        self.0.over.cancel();
    }
}
