//! Choosing the old turns to summarise, and asking for the summary.

use std::{fmt::Write, sync::Arc};

use super::ModelInfo;
use crate::protocol::{BYTES_PER_TOKEN, Message, Part, text};

/// A cautious guess, for text that no provider has counted yet.
const LEAST_BYTES_PER_TOKEN: u64 = 3;

pub(crate) const SYSTEM: &str = "You summarise the record of an agent's work, so that the agent \
    can carry on from your summary alone. Keep every instruction that it was given, what it found \
    out, the files that it changed, the ids of its subagents, and what is left to do. Write only \
    the summary.";

pub(crate) fn tokens_in(messages: &[Arc<Message>]) -> u64 {
    let media: usize = messages.iter().map(|it| it.media_tokens()).sum();
    (bytes_in(messages) - media * BYTES_PER_TOKEN) as u64 / LEAST_BYTES_PER_TOKEN + media as u64
}

fn bytes_in(messages: &[Arc<Message>]) -> usize {
    messages.iter().map(|message| message.bytes()).sum()
}

/// Whether a request of this many tokens leaves too little room for the reply.
pub(crate) fn is_near_window(model: &ModelInfo, tokens: u64) -> bool {
    model.context_window.is_some_and(|window| {
        let reply = model.max_tokens.unwrap_or(0).clamp(window / 8, window / 4);
        tokens > window - reply
    })
}

/// The likely number of tokens in so many bytes, where the server has not counted them.
pub(crate) fn estimate(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

/// The index and size of the longest prompt or steering message that the model has not yet seen.
pub(crate) fn longest_unseen(messages: &[Arc<Message>]) -> Option<(usize, usize)> {
    let unseen = messages.iter().enumerate().rev();
    let unseen = unseen.take_while(|(_, message)| matches!(***message, Message::User(_)));
    let callers = unseen.filter(|(_, message)| message.is_callers());
    callers
        .map(|(index, it)| (index, it.bytes()))
        .max_by_key(|(_, bytes)| *bytes)
}

/// Where the messages that stay begin, or `None` if no turn can go.
///
/// About the last quarter stays, and always the user messages that the model has not yet seen. As a
/// `precaution`, so do results with files that it has not seen, of which a summary could say nothing.
pub(crate) fn keep_from(messages: &[Arc<Message>], precaution: bool) -> Option<usize> {
    let is_user = |message: &Arc<Message>| matches!(**message, Message::User(_));
    let first_reply = messages.iter().position(|message| !is_user(message))?;
    let unseen = messages.iter().rposition(|message| !is_user(message))? + 1;
    let (mut from, mut kept, room) = (unseen, 0, bytes_in(messages) / 4);
    for index in (first_reply + 1..unseen).rev() {
        kept += messages[index].bytes();
        if kept > room {
            break;
        } else if !matches!(*messages[index], Message::Results(_)) {
            from = index;
        }
    }
    let has_unseen_files = precaution && messages[unseen - 1].media_tokens() > 0;
    Some(if has_unseen_files {
        from.min(unseen - 2)
    } else {
        from
    })
}

/// How long the record to summarise may be at first, so that it surely fits.
pub(crate) fn room(model: &ModelInfo, old: &[Arc<Message>]) -> usize {
    let half_window = model
        .context_window
        .map(|window| window / 2 * LEAST_BYTES_PER_TOKEN);
    half_window.map_or(bytes_in(old) / 2 + 4096, |bytes| bytes as usize)
}

/// `old` as plain text of at most about `room` bytes. Long passages lose their middles first.
pub(crate) fn record(old: &[Arc<Message>], room: usize) -> Message {
    let mut passages = Vec::new();
    for message in old {
        match &**message {
            Message::User(text) => passages.push(("User", text.as_str())),
            Message::Results(results) => {
                passages.extend(results.iter().map(|r| ("Result", &*r.content)))
            }
            Message::Assistant(parts) => {
                passages.extend(parts.iter().filter_map(|part| match part {
                    Part::Text(text) => Some(("Agent", text.as_str())),
                    Part::Call(call) => Some((call.name.as_str(), call.arguments.as_str())),
                    Part::Opaque(_) => None,
                }))
            }
        }
    }
    let lengths: Vec<_> = passages.iter().map(|(_, text)| text.len()).collect();
    let shares = text::shares(&lengths, room.saturating_sub(passages.len() * 12));
    let mut record = String::from("Summarise this record.\n");
    for ((who, passage), share) in passages.into_iter().zip(shares) {
        let _ = match passage.len() <= share {
            true => write!(record, "\n[{who}] {passage}"),
            false => write!(
                record,
                "\n[{who}] {}…{}",
                text::head(passage, share / 2),
                text::tail(passage, share / 2)
            ),
        };
    }
    Message::User(record.into())
}
