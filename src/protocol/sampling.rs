//! The fields that a host adds to model requests.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Code, Result};

/// The fields that make a request what the runtime needs it to be, in any wire format.
const RESERVED: [&str; 13] = [
    "background",
    "conversation",
    "functions",
    "input",
    "instructions",
    "messages",
    "model",
    "n",
    "previous_response_id",
    "store",
    "stream",
    "system",
    "tools",
];
const MAX_BYTES: usize = 64 << 10;

/// Fields for the body of each request, such as its temperature. In JSON it is an object of them.
///
/// A task's go over its agent's, and those over the model's, field by field. `max_tokens` and `stop` get
/// the name that each wire format has for them, and any other field is sent as it is.
///
/// ```
/// let sampling = subagent::Sampling::new().temperature(0.2).max_tokens(500).field("seed", 7);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use]
pub struct Sampling(Map<String, Value>);

impl Sampling {
    /// No field.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `temperature`.
    pub fn temperature(self, temperature: f64) -> Self {
        self.number("temperature", temperature)
    }

    /// Sets `top_p`.
    pub fn top_p(self, share: f64) -> Self {
        self.number("top_p", share)
    }

    /// JSON would make `null` of what is no number, and that would take the field back in silence.
    fn number(self, name: &str, number: f64) -> Self {
        match number.is_finite() {
            true => self.field(name, number),
            false => self.field(name, number.to_string()),
        }
    }

    /// Limits each reply to this many tokens.
    pub fn max_tokens(self, tokens: u64) -> Self {
        self.field("max_tokens", tokens)
    }

    /// Ends a reply at any of these texts.
    pub fn stop(self, texts: impl IntoIterator<Item: Into<String>>) -> Self {
        self.field(
            "stop",
            Vec::<String>::from_iter(texts.into_iter().map(Into::into)),
        )
    }

    /// Sets any field. An object is merged with one that the runtime sends, and must not change a value in that.
    /// `null` takes back a field of the agent or the model.
    pub fn field(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    /// The fields, for a [`Model`](crate::models::Model) of your own.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// These fields, and those of `base` that these lack.
    pub(crate) fn over(&self, base: &Self) -> Self {
        Self(Map::from_iter(
            base.0.clone().into_iter().chain(self.0.clone()),
        ))
    }

    /// The limit on a reply.
    pub(crate) fn output_limit(&self) -> Option<u64> {
        self.0.get("max_tokens")?.as_u64()
    }

    /// Refuses what is wrong for any model.
    pub(crate) fn check(&self) -> Result<()> {
        let is_set = |name| self.0.get(name).is_some_and(|value| !value.is_null());
        let problem = if let Some(name) = RESERVED.iter().find(|name| self.0.contains_key(**name)) {
            format!("the request field `{name}` is the runtime's own, and cannot be set")
        } else if let Some(name) = ["temperature", "top_p"]
            .into_iter()
            .find(|it| is_set(*it) && !self.0[*it].is_number())
        {
            format!("the request field `{name}` must be a number")
        } else if is_set("max_tokens") && self.output_limit().is_none_or(|it| it == 0) {
            "the request field `max_tokens` must be a whole number above 0".into()
        } else if !self.is_empty() && serde_json::json!(self).to_string().len() > MAX_BYTES {
            "the request fields have more than 64 KiB".into()
        } else {
            return Ok(());
        };
        Err(Code::InvalidRequest.with(problem))
    }
}
