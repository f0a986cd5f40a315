//! A conversation, in a form that belongs to no provider.

use std::{ops::AddAssign, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Code, Content, Error};

/// One message of a history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Message {
    /// A prompt, a steering message or a notice. Several may follow each other.
    User(Content),
    /// A model's reply. Never empty.
    Assistant(Vec<Part>),
    /// One result for each call of the reply just before, in call order.
    Results(Vec<ToolResult>),
}

impl Message {
    /// What a user has said.
    pub fn user(content: impl Into<Content>) -> Self {
        Self::User(content.into())
    }

    /// A reply that is only text.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant(vec![Part::Text(text.into())])
    }

    /// About how many tokens its images and documents take.
    pub(crate) fn media_tokens(&self) -> usize {
        match self {
            Self::User(content) => content.media_tokens(),
            Self::Assistant(_) => 0,
            Self::Results(results) => results.iter().map(|it| it.content.media_tokens()).sum(),
        }
    }

    /// Whether it is a prompt or a steering message, or the files of one.
    pub(crate) fn is_callers(&self) -> bool {
        self.typed().is_some()
            || matches!(self, Self::User(content) if content.media().next().is_some())
    }

    /// What it holds other than a model's reply.
    pub(crate) fn contents_mut(&mut self) -> Vec<&mut Content> {
        match self {
            Self::User(content) => vec![content],
            Self::Assistant(_) => Vec::new(),
            Self::Results(results) => results.iter_mut().map(|it| &mut it.content).collect(),
        }
    }
}

/// One piece of a model's reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Part {
    /// Text for the reader.
    Text(String),
    /// A request to run a tool.
    Call(ToolCall),
    /// Reasoning, a signature or anything else that must go back exactly as it came.
    Opaque(Opaque),
}

impl Part {
    /// All the text in `parts`.
    pub fn text_of(parts: &[Self]) -> String {
        let texts = parts.iter().filter_map(|part| match part {
            Self::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    /// The tool calls in `parts`.
    pub fn calls_of(parts: &[Self]) -> impl Iterator<Item = &ToolCall> {
        parts.iter().filter_map(|part| match part {
            Self::Call(call) => Some(call),
            _ => None,
        })
    }
}

/// Provider data that only the adapter which made it understands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opaque {
    /// Who made it. Other adapters leave it out of their requests.
    pub origin: String,
    /// The data, as JSON text.
    pub json: String,
}

/// A model's request to run a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The provider's id. The runtime replaces one that is empty or already in the history.
    pub id: String,
    /// The name of the tool.
    pub name: String,
    /// What the model wrote, which should be a JSON object and may be anything.
    pub arguments: String,
    /// What the provider attached to this call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub opaque: Option<Opaque>,
}

/// What a tool call came to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    /// The [`ToolCall::id`] that this answers.
    pub call_id: String,
    /// The output, or the error message.
    pub content: Content,
    /// Whether the call failed.
    pub is_error: bool,
}

/// What a model is told about a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ToolDefinition {
    /// 1 to 64 of `A-Za-z0-9_-`, which is what every provider accepts.
    pub name: String,
    /// What the tool does and when to use it.
    pub description: String,
    /// A JSON Schema for the object of arguments.
    pub parameters: serde_json::Value,
}

/// Tokens and their cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Prompt tokens that were neither read from nor written to a cache.
    pub input: u64,
    /// Generated tokens, reasoning included.
    pub output: u64,
    /// Prompt tokens read from the provider's cache.
    pub cache_read: u64,
    /// Prompt tokens written to the provider's cache.
    pub cache_write: u64,
    /// US dollars. Requests to a model with no known price add nothing.
    pub cost: f64,
    /// How many of the tokens are the runtime's estimate, since the server reported none for them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub estimated: u64,
}

pub(crate) fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

impl Usage {
    /// All four kinds of token together.
    pub fn tokens(&self) -> u64 {
        [self.input, self.output, self.cache_read, self.cache_write]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        // The counts come from a server, which may send any number.
        self.input = self.input.saturating_add(other.input);
        self.output = self.output.saturating_add(other.output);
        self.cache_read = self.cache_read.saturating_add(other.cache_read);
        self.cache_write = self.cache_write.saturating_add(other.cache_write);
        self.estimated = self.estimated.saturating_add(other.estimated);
        self.cost += other.cost;
    }
}

/// How hard a model thinks. Each adapter maps this to the nearest level that its model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names are the levels")]
pub enum Thinking {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl FromStr for Thinking {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        serde_json::from_value(text.trim().to_lowercase().into())
            .map_err(|error| Code::InvalidRequest.with(format!("thinking: {error}")))
    }
}
