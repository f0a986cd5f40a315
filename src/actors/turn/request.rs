//! Getting one whole reply from a model: retries and compaction.

use std::{collections::HashSet, sync::Arc};

use tokio::time::{Instant, sleep};

use super::{
    Turns,
    attempt::{Question, attempt},
};
use crate::{
    actors::{Action, Verdict, job::Job, policy, session::Turn},
    models::{Encoded, LONGEST_PAUSE, ModelError, Reply, compaction, pauses},
    protocol::{Message, Part, Reason, Usage},
};

/// How often one turn may shorten what it sends.
const MAX_OVERFLOWS: usize = 3;

/// What one request leaves for the next.
#[derive(Default)]
pub struct Conversation {
    encoded: Encoded,
    /// The tokens of the last request and its reply, and how many messages those were.
    counted: (u64, usize),
}

impl Turns {
    /// The turn's reply, fit to enter the history. A failure ends the generation.
    pub(super) async fn ask_model(&mut self, mut turn: Turn) -> Option<Reply> {
        let job = &self.job;
        let (tokens, messages) = self.conversation.counted;
        let tokens = tokens + compaction::tokens_in(&turn.messages[messages..]);
        let model = job.plan.model.info();
        // No summary can make room for a prompt that fills the window by itself.
        let longest = compaction::longest_unseen(&turn.messages).map_or(0, |(_, bytes)| bytes);
        let is_hopeless = model
            .context_window
            .is_some_and(|it| compaction::estimate(longest) > it);
        let mut too_long =
            (compaction::is_near_window(model, tokens) && !is_hopeless).then(String::new);
        for _ in 0..=MAX_OVERFLOWS {
            if let Some(refusal) = too_long {
                if !is_hopeless && Box::pin(compact(job, &mut turn, refusal.is_empty())).await? {
                    self.conversation = Conversation::default();
                } else if !refusal.is_empty() {
                    // The first prompt outlives every summary, and may be what does not fit.
                    let shortened = job.ask(|state, job| Some(state.shorten_first_prompt(job)));
                    let Some(messages) = shortened.await? else {
                        return overflowed(job, refusal);
                    };
                    (turn.messages, self.conversation) = (messages, Conversation::default());
                }
            }
            let question = Question {
                system: &turn.system,
                messages: &turn.messages,
                tools: &self.definitions,
                encoded: &mut self.conversation.encoded,
                stall: turn.stall,
                limit: turn.limit,
                turn: Some(turn.number),
            };
            match ask(job, question, std::mem::take(&mut turn.counted)).await? {
                Ok((reply, usage)) => {
                    if usage.tokens() > 0 {
                        self.conversation.counted = (usage.tokens(), turn.messages.len());
                    }
                    return Some(tidy(reply, &turn));
                }
                Err(overflow) => {
                    too_long = Some(format!("the history does not fit the model: {overflow}"))
                }
            }
        }
        overflowed(job, too_long?)
    }
}

fn overflowed<T>(job: &Arc<Job>, failure: String) -> Option<T> {
    job.tell(move |state, job| state.overflowed(job, &failure));
    None
}

/// Replaces the turn's old messages with a summary, and says whether there were any.
///
/// A `precaution` is skipped where it would free little, or each turn would begin with one.
async fn compact(job: &Arc<Job>, turn: &mut Turn, precaution: bool) -> Option<bool> {
    let Some(keep_from) = compaction::keep_from(&turn.messages) else {
        return Some(false);
    };
    let (model, old) = (job.plan.model.info(), &turn.messages[..keep_from]);
    if precaution && compaction::tokens_in(&old[1..]) < model.context_window.unwrap_or(0) / 8 {
        return Some(false);
    }
    let mut room = compaction::room(model, old);
    for _ in 0..=MAX_OVERFLOWS {
        let question = Question {
            system: compaction::SYSTEM,
            messages: &[compaction::record(old, room).into()],
            tools: &[],
            encoded: &mut Encoded::default(),
            stall: turn.stall,
            limit: turn.limit,
            turn: None,
        };
        let asked = ask(job, question, std::mem::take(&mut turn.counted)).await?;
        // A summary that was cut short would silently lose the latest of the old turns.
        let Some((reply, _)) = asked.ok().filter(|(reply, _)| !reply.truncated) else {
            room /= 2;
            continue;
        };
        let summary = Part::text_of(&reply.parts);
        if summary.trim().is_empty() {
            break;
        }
        turn.messages = job
            .ask(move |state, job| state.compacted(job, &summary, keep_from))
            .await?;
        return Some(true);
    }
    job.fail(
        Reason::ModelError,
        "the history is too long, and the model gave no whole summary of it",
    )
}

/// Asks until there is a reply or an overflow. Any other failure ends the generation.
///
/// Each request is counted before it is sent, which the first may have been already.
async fn ask(
    job: &Arc<Job>,
    mut question: Question<'_>,
    mut counted: bool,
) -> Option<Result<(Reply, Usage), String>> {
    let (shared, model) = (&job.session.env.shared, job.plan.model.info());
    let seed = shared.seed ^ (u64::from(job.id().0) << 32) ^ question.messages.len() as u64;
    let mut pauses = pauses(seed);
    loop {
        let paused = shared.cooldowns.wait(model.account, seed).await;
        let policies = &job.session.env.options.policies;
        if !policies.is_empty() {
            let action = Action::Request {
                model: model.name.clone(),
            };
            if let Verdict::Deny(why) | Verdict::Ask(why) =
                Box::pin(policy::judge(policies, &job.place, action)).await
            {
                return job.fail(
                    Reason::ModelError,
                    format!("the host denied the request: {why}"),
                );
            }
        }
        // Others may have spent the budget while this one waited.
        let counted = std::mem::take(&mut counted);
        if !counted || paused || !policies.is_empty() {
            job.with_slot(move |state, job| state.clear_request(job, counted))
                .await?;
        } else if job.cancel.is_cancelled() {
            return None;
        }
        let began = Instant::now();
        let (message, retry_after) = match attempt(job, &mut question).await {
            Ok(reply) => return Some(Ok(reply)),
            Err(_)
                if let Some(limit) = question.limit.filter(|limit| began.elapsed() >= *limit) =>
            {
                let failure = format!(
                    "a request took more than its {} ms (runtime.timeoutMs)",
                    limit.as_millis()
                );
                return job.fail(Reason::Deadline, failure);
            }
            Err(ModelError::Overflow(message)) => return Some(Err(message)),
            Err(ModelError::Fatal(message)) => return job.fail(Reason::ModelError, message),
            Err(ModelError::Transient {
                message,
                retry_after,
            }) => (message, retry_after),
        };
        tracing::warn!(parent: &job.span, error = message, "a model request failed");
        match retry_after {
            Some(pause) if pause > LONGEST_PAUSE => {
                let failure = format!(
                    "the provider asks for a pause of {} s: {message}",
                    pause.as_secs()
                );
                return job.fail(Reason::ModelError, failure);
            }
            Some(pause) => shared.cooldowns.begin(model.account, pause),
            None => {}
        }
        match pauses.next() {
            Some(pause) => sleep(pause).await,
            None => return job.fail(Reason::ModelError, format!("{message} (after retries)")),
        }
    }
}

/// Drops what must not be sent back, and gives each call an id that the history does not have.
fn tidy(mut reply: Reply, turn: &Turn) -> Reply {
    let truncated = reply.truncated;
    reply
        .parts
        .retain(|part| !truncated || matches!(part, Part::Text(_)));
    let mut calls = reply
        .parts
        .iter_mut()
        .filter_map(|part| match part {
            Part::Call(call) => Some(call),
            _ => None,
        })
        .peekable();
    if calls.peek().is_some() {
        let earlier = turn.messages.iter().filter_map(|message| match &**message {
            Message::Results(results) => Some(results),
            _ => None,
        });
        let is_old = |id: &str| earlier.clone().flatten().any(|result| result.call_id == id);
        let mut seen = HashSet::new();
        for call in calls {
            if call.id.is_empty() || is_old(&call.id) || !seen.insert(call.id.clone()) {
                call.id = format!("call_{:016x}", fastrand::u64(..));
            }
        }
    }
    reply
}
