//! Getting one whole reply from a model: pauses, policies, the budget and retries.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    attempt::{Question, attempt},
    run::Run,
    stop::Stop,
};
use crate::{
    environment::{Action, Verdict, judge},
    models::{LONGEST_PAUSE, ModelError, Reply, compaction, pauses},
    protocol::{
        Estimate, Part, Reason, Usage,
        session::{Clearance, Directive, Progress},
    },
};

/// A request did not fit the model's context window. It holds what the provider said.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Overflow(pub String);

/// Asks until there is a reply or an overflow. Any other failure ends the generation.
pub async fn ask(
    run: &Run,
    mut question: Question<'_>,
) -> Result<Result<(Reply, Usage), Overflow>, Stop> {
    let shared = &run.port.env.shared;
    let seed = shared.seed ^ (u64::from(run.id.subagent.0) << 32) ^ question.messages.len() as u64;
    let mut pauses = pauses(seed);
    let failed = |failure: String| Stop::because(Reason::ModelError, failure);
    loop {
        let (clearance, began) = (clear(run, &question, seed).await?, Instant::now());
        let (message, retry_after) = match attempt(run, &mut question, clearance).await {
            Ok((mut reply, usage)) => {
                // A call that was cut short must not run, and neither may one that comes before it.
                let truncated = reply.truncated;
                reply
                    .parts
                    .retain(|part| !truncated || matches!(part, Part::Text(_)));
                return Ok(Ok((reply, usage)));
            }
            Err(_)
                if let Some(limit) = clearance
                    .limit_ms
                    .filter(|it| began.elapsed() >= Duration::from_millis(*it)) =>
            {
                let failure =
                    format!("a request took more than its {limit} ms (runtime.timeoutMs)");
                return Err(Stop::because(Reason::Deadline, failure));
            }
            Err(ModelError::Overflow(message)) => return Ok(Err(Overflow(message))),
            Err(ModelError::Fatal(message)) => return Err(failed(message)),
            Err(ModelError::Transient {
                message,
                retry_after,
            }) => (message, retry_after),
        };
        question.attempt += 1;
        tracing::warn!(parent: &run.span, error = message, "a model request failed");
        match retry_after {
            Some(pause) if pause > LONGEST_PAUSE => {
                return Err(failed(format!(
                    "the provider asks for a pause of {} s: {message}",
                    pause.as_secs()
                )));
            }
            Some(pause) => shared.cooldowns.begin(question.model.info().account, pause),
            None => {}
        }
        // It keeps its slot meanwhile, or a short outage would let every queued subagent fail at once.
        sleep(
            pauses
                .next()
                .ok_or_else(|| failed(format!("{message} (after retries)")))?,
        )
        .await;
    }
}

/// Waits until the provider, the host's policies and the session all let a request go out.
async fn clear(run: &Run, question: &Question<'_>, seed: u64) -> Result<Clearance, Stop> {
    let (env, model) = (&run.port.env, question.model.info());
    while let Some(until) = env.shared.cooldowns.paused_until(model.account, seed) {
        run.tell(Progress::Pause(env.shared.clock.timestamp(until)));
        Box::pin(sleep_until(until)).await;
    }
    if !env.options.policies.is_empty() {
        let action = Action::Request {
            model: model.name.clone(),
        };
        if let Verdict::Deny(why) | Verdict::Ask(why) =
            Box::pin(judge(&env.options.policies, &run.place, action)).await
        {
            return Err(Stop::because(
                Reason::Denied,
                format!("the host denied the request: {why}"),
            ));
        }
    }
    match run.ask(Progress::Request(estimate(question))).await? {
        Directive::Send(clearance) => Ok(clearance),
        other => unreachable!("a request was cleared with {other:?}"),
    }
}

/// What the request would cost at the least.
fn estimate(question: &Question) -> Estimate {
    let input = compaction::estimate(question.bytes);
    let usage = Usage {
        input,
        ..Usage::default()
    };
    Estimate(
        input,
        question
            .model
            .info()
            .price
            .map_or(0.0, |price| price.of(&usage)),
    )
}
