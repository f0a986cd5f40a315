//! The turn loop, which the main agent and every subagent run.
//!
//! It keeps nothing that matters: the session holds the history and makes each decision, so the
//! task can be aborted at any await, or panic, and a new one carries on.

mod attempt;
mod calls;
mod request;
mod start;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::OwnedMutexGuard,
    time::{sleep, timeout},
};

use super::{
    job::Job,
    session::{AfterAnswer, GRACE, OpenCall, Replied},
    toolbox::Offered,
};
use crate::{
    models::NoAnswer,
    protocol::{Message, Part, Reason, ToolDefinition},
    tools::Scope,
};

/// What the loop works with once it has started up.
struct Turns {
    job: Arc<Job>,
    /// Shared with each tool call. See [`Job::busy`].
    busy: Arc<OwnedMutexGuard<()>>,
    scope: Arc<Scope>,
    tools: Vec<Offered>,
    definitions: Vec<Arc<ToolDefinition>>,
    conversation: request::Conversation,
}

/// Takes turns until the generation is ending or its session drains, which is what `None` means
/// throughout this module.
pub async fn run(job: Arc<Job>) -> Option<()> {
    let Ok(busy) = timeout(GRACE, job.busy.clone().lock_owned()).await else {
        return job.fail(
            Reason::Crashed,
            "it cannot restart while a tool or model still blocks",
        );
    };
    let busy = Arc::new(busy);
    let (backoff, answered) = job.ask(|state, job| state.take_up(job)).await?;
    if !backoff.is_zero() {
        sleep(backoff).await;
    }
    if answered {
        after_answer(&job).await?;
    }
    let open = job.with_slot(|state, job| state.open_calls(job)).await?;
    let mut turns = match Box::pin(Turns::start(job.clone(), busy.clone())).await {
        Ok(turns) => turns,
        Err(failure) => return job.fail(Reason::Startup, failure),
    };
    turns.run_calls(open).await?;

    loop {
        let turn = job.with_slot(|state, job| state.begin_turn(job)).await?;
        let first_call = turn.first_call;
        let reply = turns.ask_model(turn).await?;
        let mut text = Part::text_of(&reply.parts);
        let replied = if reply.truncated {
            Replied::CutShort
        } else if Part::calls_of(&reply.parts).next().is_some() {
            Replied::Calls
        } else if let Some(why) = NoAnswer::of(
            &reply.parts,
            &text,
            turns.definitions.iter().map(|it| &*it.name),
        ) {
            Replied::NoAnswer(why)
        } else {
            let mistakes = job.plan.check_answer(&job.session.env, &mut text);
            Replied::Answer { mistakes }
        };
        let calls = (first_call..).zip(Part::calls_of(&reply.parts));
        let calls = Vec::from_iter(calls.map(|(number, call)| OpenCall {
            number,
            call: call.clone(),
            resumed: None,
        }));
        let (message, kind) = (Message::Assistant(reply.parts).into(), replied.clone());
        job.tell(move |state, job| state.replied(job, message, text, kind));
        match replied {
            Replied::CutShort => return None,
            Replied::NoAnswer(_) => {}
            Replied::Calls => turns.run_calls(calls).await?,
            Replied::Answer { .. } => after_answer(&job).await?,
        }
    }
}

/// Returns when the final answer turns out not to be final.
async fn after_answer(job: &Arc<Job>) -> Option<()> {
    loop {
        match job.ask(|state, job| state.conclude(job)).await? {
            AfterAnswer::AnotherTurn => return Some(()),
            AfterAnswer::Wait { flags, at_most } => {
                let _ = timeout(
                    at_most.unwrap_or(Duration::MAX),
                    job.signals.until(|now| now != flags),
                )
                .await;
            }
        }
    }
}
