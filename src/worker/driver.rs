//! What every subagent does around its worker: starting up, beginning turns and concluding.

use std::{convert::Infallible, sync::Arc};

use tokio::time::timeout;

use super::{
    context::Context,
    conversation::Conversation,
    function::Function,
    inbox::Inbox,
    run::{Run, TaskGuard},
    stop::Stop,
    work::Worker,
};
use crate::protocol::{
    Reason,
    session::{GRACE, Progress},
};

/// What does a subagent's work.
#[derive(Clone)]
pub enum Body {
    Worker(Arc<dyn Worker>),
    Function(Function),
}

/// Runs `body` until its generation is ending.
pub async fn drive(run: Arc<Run>, body: Body, inbox: Arc<Inbox>) {
    let Err(Stop(outcome)) = match &body {
        Body::Worker(worker) => work(&run, &**worker, inbox).await,
        Body::Function(function) => {
            Box::pin(async { function.drive(start(&run, inbox).await?).await }).await
        }
    };
    if let Some(outcome) = outcome {
        run.tell(Progress::Fail(outcome));
    }
}

async fn work(run: &Arc<Run>, worker: &dyn Worker, inbox: Arc<Inbox>) -> Result<Infallible, Stop> {
    // Boxed, so that what only a start needs is no part of every live subagent.
    let mut cx = Box::pin(async { Context::new(start(run, inbox).await?).await }).await?;
    cx.run_open_calls(true).await?;
    loop {
        cx.begin_turn().await?;
        let parts = worker.work(&mut cx).await?;
        cx.conclude(parts).await?;
    }
}

async fn start(run: &Arc<Run>, inbox: Arc<Inbox>) -> Result<(Conversation, TaskGuard), Stop> {
    let still_blocks = |_| {
        Stop::because(
            Reason::Crashed,
            "it cannot restart while a tool or model still blocks",
        )
    };
    let guard = timeout(GRACE, run.tasks.clone().lock_owned())
        .await
        .map_err(still_blocks)?;
    let mut conversation = Conversation::open(run.clone(), inbox).await?;
    if conversation.transcript.answer().is_some() {
        conversation.conclude(None).await?;
    }
    let open_calls = conversation.transcript.open_calls().count();
    run.ask(Progress::Start { open_calls }).await?;
    Ok((conversation, guard.into()))
}
