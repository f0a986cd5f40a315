//! The usual body of a subagent: ask the model, run its calls, and go on until it answers.

use super::{
    context::Context,
    request::Overflow,
    stop::Stop,
    work::{Work, Worker},
};
use crate::{
    models::{ModelInfo, NoAnswer, Reply, compaction},
    protocol::{Part, Reason, notes},
};

/// How often one turn may shorten what it sends.
const MAX_OVERFLOWS: usize = 3;
/// A message of this length is not why a history overflows.
const HARMLESS_MESSAGE_BYTES: usize = 2000;

/// The worker of every agent that has none of its own. It summarises a history that grows too long,
/// and asks once more for a last reply that holds no answer.
///
/// A worker of your own can wrap it, to do something before or after.
#[derive(Clone, Copy, Debug, Default)]
pub struct ModelLoop;

impl Worker for ModelLoop {
    fn work<'a>(&'a self, cx: &'a mut Context) -> Work<'a> {
        Box::pin(async move {
            let mut lacked_answer = false;
            loop {
                let Reply { parts, truncated } = ask_within_window(cx).await?;
                if truncated {
                    cx.reply(parts).await?;
                    let failure = "the reply was cut short by the model's output limit";
                    return Err(Stop::because(Reason::OutputLimit, failure));
                } else if Part::calls_of(&parts).next().is_some() {
                    lacked_answer = false;
                    cx.reply(parts).await?;
                } else if let Some(why) = why_no_answer(cx, &parts) {
                    Box::pin(ask_for_answer(cx, parts, why, lacked_answer)).await?;
                    lacked_answer = true;
                } else {
                    return Ok(parts);
                }
                cx.next_turn().await?;
            }
        })
    }
}

fn why_no_answer(cx: &Context, parts: &[Part]) -> Option<NoAnswer> {
    NoAnswer::of(
        parts,
        &Part::text_of(parts),
        cx.tools().iter().map(|it| &*it.name),
    )
}

/// Tells the model what was wrong with its reply, unless it has been told `already`.
async fn ask_for_answer(
    cx: &mut Context,
    parts: Vec<Part>,
    why: NoAnswer,
    already: bool,
) -> Result<(), Stop> {
    match why {
        NoAnswer::Commentary => cx.reply(parts).await?,
        // Markup and reasoning go into the history, for the model to see, but are no output.
        NoAnswer::Blank | NoAnswer::CallAsText => cx.reject(parts),
    }
    let (note, failure) = match why {
        NoAnswer::CallAsText => (
            notes::CALL_AS_TEXT,
            "the model wrote a tool call as text, also when asked again",
        ),
        _ => (
            notes::NO_ANSWER,
            "the model gave no answer, also when asked again",
        ),
    };
    cx.note(note);
    if already {
        Err(Stop::because(Reason::EmptyReply, failure))
    } else {
        Ok(())
    }
}

/// The turn's reply, after making room in the history if the window is nearly full or overflows.
async fn ask_within_window(cx: &mut Context) -> Result<Reply, Stop> {
    let is_near_window = cx
        .model()
        .is_some_and(|model| compaction::is_near_window(model, cx.tokens()));
    if is_near_window {
        Box::pin(summarise(cx, true)).await?;
    }
    let mut overflows = 0;
    loop {
        let Overflow(refusal) = match cx.ask().await? {
            Ok(reply) => return Ok(reply),
            Err(overflow) => overflow,
        };
        overflows += 1;
        if overflows > MAX_OVERFLOWS
            || !(Box::pin(summarise(cx, false)).await? || shorten_first_prompt(cx))
        {
            // The message that is the cause must not fail all later generations too.
            let longest = compaction::longest_unseen(cx.messages());
            if let Some((index, _)) = longest.filter(|(_, bytes)| *bytes > HARMLESS_MESSAGE_BYTES) {
                cx.shorten(index);
            }
            let failure = format!("the history does not fit the model: {refusal}");
            return Err(Stop::because(Reason::ModelError, failure));
        }
    }
}

/// The first prompt outlives every summary, and may be what does not fit. Says whether it was cut.
fn shorten_first_prompt(cx: &mut Context) -> bool {
    let mut lengths = cx
        .messages()
        .iter()
        .filter(|it| it.is_callers())
        .map(|it| it.bytes());
    let first = lengths.next().unwrap_or_default();
    let is_cause =
        cx.task_index() > 0 && first > HARMLESS_MESSAGE_BYTES && lengths.all(|it| it <= first);
    if is_cause {
        cx.shorten(0);
    }
    is_cause
}

/// Replaces the old turns with a summary, and says whether it has.
///
/// A `precaution` is skipped where it would free little, or each turn would begin with one.
async fn summarise(cx: &mut Context, precaution: bool) -> Result<bool, Stop> {
    let Some((model, keep_from)) = cx
        .model()
        .zip(compaction::keep_from(cx.messages(), precaution))
    else {
        return Ok(false);
    };
    let old = cx.messages()[..keep_from].to_vec();
    let frees_little = compaction::tokens_in(&old[1..]) < model.context_window.unwrap_or(0) / 8;
    if precaution && frees_little || is_hopeless(cx, model) {
        return Ok(false);
    }
    let mut room = compaction::room(model, &old);
    for _ in 0..=MAX_OVERFLOWS {
        let asked = cx
            .ask_aside(compaction::SYSTEM, compaction::record(&old, room))
            .await?;
        // A summary that was cut short would silently lose the latest of the old turns.
        let Some(reply) = asked.ok().filter(|reply| !reply.truncated) else {
            room /= 2;
            continue;
        };
        let summary = Part::text_of(&reply.parts);
        if summary.trim().is_empty() {
            break;
        }
        return cx.compact(&summary, keep_from).await.map(|()| true);
    }
    Err(Stop::because(
        Reason::ModelError,
        "the history is too long, and the model gave no whole summary of it",
    ))
}

/// No summary can make room for a prompt that fills the window by itself.
fn is_hopeless(cx: &Context, model: &ModelInfo) -> bool {
    let longest = compaction::longest_unseen(cx.messages()).map_or(0, |(_, bytes)| bytes);
    model
        .context_window
        .is_some_and(|window| compaction::estimate(longest) > window)
}
