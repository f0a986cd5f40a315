//! A request as a scripted model sees it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde_json::Value;

use super::{Step, script};
use crate::{
    models::Request,
    protocol::{Message, Place, Sampling, Thinking, check_history},
};

/// One request that a [`ScriptedModel`](super::ScriptedModel) got.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scene {
    /// Who asked. A server cannot know.
    pub place: Option<Place>,
    /// The system prompt.
    pub system: String,
    /// The history.
    pub messages: Vec<Arc<Message>>,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// The thinking level.
    pub thinking: Option<Thinking>,
    /// The fields that the agent and the task add. A server does not tell them from others.
    pub sampling: Sampling,
    /// When it came, on tokio's clock.
    pub at: tokio::time::Instant,
}

impl Scene {
    pub(super) fn of(request: &Request) -> Self {
        Self {
            place: Some(request.place.clone()),
            system: request.system.into(),
            messages: request.messages.to_vec(),
            tools: request.tools.iter().map(|tool| tool.name.clone()).collect(),
            thinking: request.thinking,
            sampling: request.sampling.cloned().unwrap_or_default(),
            at: tokio::time::Instant::now(),
        }
    }

    /// Says why a strict provider would refuse the history.
    pub(super) fn check(&self) -> Result<(), String> {
        check_history(&self.messages)?;
        match self.messages.last().map(|message| &**message) {
            Some(Message::Assistant(_)) => Err("the history ends with a reply".into()),
            _ => Ok(()),
        }
    }

    /// The user messages, in order.
    pub fn user_messages(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.messages.iter().filter_map(|message| match &**message {
            Message::User(text) => Some(text.as_str()),
            _ => None,
        })
    }

    /// The tool results, in order.
    pub fn results(&self) -> impl DoubleEndedIterator<Item = &str> {
        let results = self.messages.iter().flat_map(|message| match &**message {
            Message::Results(results) => results.as_slice(),
            _ => &[],
        });
        results.map(|result| result.content.as_str())
    }

    /// The ids of the subagents that this conversation has spawned, in order.
    pub fn children(&self) -> Vec<String> {
        let spawned = self.results().flat_map(|result| items(result, "spawn"));
        spawned
            .filter_map(|item| Some(item["subagentId"].as_str()?.into()))
            .collect()
    }

    /// The step of the latest script in the history that comes next. Past its end, `done`.
    pub(super) fn scripted_step(&self) -> Result<Step, String> {
        let mut replies = 0;
        for message in self.messages.iter().rev() {
            match &**message {
                Message::Assistant(_) => replies += 1,
                Message::Results(_) => {}
                Message::User(text) => {
                    if let Some(steps) = script::parse(text) {
                        return Ok(steps?
                            .into_iter()
                            .nth(replies)
                            .unwrap_or(Step::text("done")));
                    }
                }
            }
        }
        Ok(Step::text("done"))
    }

    /// Is the same for each attempt at one reply.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let replies = self
            .messages
            .iter()
            .filter(|message| matches!(***message, Message::Assistant(_)));
        let asker = self
            .place
            .as_ref()
            .map(|place| (&place.session, place.subagent, place.generation));
        (asker, self.user_messages().next(), replies.count()).hash(&mut hasher);
        hasher.finish()
    }

    pub(super) fn fill_text(&self, text: &str) -> String {
        let result = self.results().next_back().unwrap_or_default();
        let outputs = || {
            items(result, "join")
                .into_iter()
                .filter_map(|item| Some(item["output"].as_str()?.to_owned()))
        };
        match text.contains('$') {
            true => text
                .replace("$OUTPUTS", &Vec::from_iter(outputs()).join("\n"))
                .replace("$RESULT", result),
            false => text.into(),
        }
    }

    pub(super) fn fill_ids(&self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.fill_ids(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.fill_ids(field)),
            Value::String(text) => {
                let index = text
                    .strip_prefix('$')
                    .and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
                if let Some(id) = index.and_then(|index| self.children().into_iter().nth(index)) {
                    *text = id;
                }
            }
            _ => {}
        }
    }
}

/// The items of a reply of the `subagent` tool, if `result` is one to `action`.
fn items(result: &str, action: &str) -> Vec<Value> {
    let reply = serde_json::from_str::<Value>(result).unwrap_or_default();
    let items = reply["results"]
        .as_array()
        .filter(|_| reply["action"] == action);
    items.cloned().unwrap_or_default()
}
