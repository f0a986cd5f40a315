//! A reply that is coming in, and the pieces of events that the formats share.

use std::{borrow::Cow, ops::Deref};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    models::{ModelError, Stream, failure, profile::Profile},
    protocol::Usage,
};

/// Text, reasoning and arguments together.
const MAX_CONTENT: usize = 16 << 20;
const MAX_PARTS: usize = 4096;

/// How far a reply has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// If the stream ends here, it is broken.
    Open,
    /// The reply is whole, but its usage may follow.
    Whole,
    /// Nothing more is to come.
    Closed,
}

/// What every format tracks of a reply.
pub struct Draft<'a> {
    pub profile: &'a Profile,
    pub stream: &'a mut dyn Stream,
    pub progress: Progress,
    pub truncated: bool,
    bytes: usize,
    parts: usize,
}

impl<'a> Draft<'a> {
    pub fn new(profile: &'a Profile, stream: &'a mut dyn Stream) -> Self {
        Self {
            profile,
            stream,
            progress: Progress::Open,
            truncated: false,
            bytes: 0,
            parts: 0,
        }
    }

    /// Counts content that is about to be kept, and that the reader is not shown.
    pub fn count(&mut self, bytes: usize) -> Result<(), ModelError> {
        self.stream.unseen(bytes);
        self.grow(bytes)
    }

    fn grow(&mut self, bytes: usize) -> Result<(), ModelError> {
        self.bytes += bytes;
        match self.bytes > MAX_CONTENT {
            true => Err(too_large("reply", MAX_CONTENT)),
            false => Ok(()),
        }
    }

    /// Counts a part that is about to be kept.
    pub fn count_part(&mut self) -> Result<(), ModelError> {
        self.parts += 1;
        match self.parts > MAX_PARTS {
            true => Err(ModelError::Fatal(format!(
                "the reply has more than {MAX_PARTS} parts"
            ))),
            false => Ok(()),
        }
    }

    /// Adds to something that the reader is not shown.
    pub fn append(&mut self, to: &mut String, delta: &str) -> Result<(), ModelError> {
        self.count(delta.len())?;
        to.push_str(delta);
        Ok(())
    }

    /// Adds to the reply's text.
    pub fn say(&mut self, to: &mut String, delta: &str) -> Result<(), ModelError> {
        if !delta.is_empty() {
            self.grow(delta.len())?;
            to.push_str(delta);
            self.stream.text(delta);
        }
        Ok(())
    }

    /// Counts readable reasoning that is about to be kept, and shows it.
    pub fn think(&mut self, delta: &str) -> Result<(), ModelError> {
        self.grow(delta.len())?;
        self.stream.reasoning(delta);
        Ok(())
    }

    /// Judges why the model stopped. A reason that is not known to be good is never a finish.
    pub fn stop(&mut self, reason: &str) -> Result<(), ModelError> {
        match reason.to_ascii_lowercase().as_str() {
            "stop" | "end" | "end_turn" | "eos" | "eos_token" | "stop_sequence" => {}
            "tool_calls" | "tool_use" | "function_call" => {}
            "length" | "max_tokens" | "max_output_tokens" | "model_length" => self.truncated = true,
            "model_context_window_exceeded" => {
                return Err(ModelError::Overflow(
                    "the context window filled up during the reply".into(),
                ));
            }
            reason if failure::is_refusal(reason) => return Err(failure::refused(reason)),
            _ => {
                return Err(ModelError::transient(format!(
                    "the reply stopped early: {reason}"
                )));
            }
        }
        Ok(())
    }
}

/// Why an event ends the reply.
pub enum Fault {
    Unreadable(serde_json::Error),
    Failed(ModelError),
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error)
    }
}

impl From<ModelError> for Fault {
    fn from(error: ModelError) -> Self {
        Self::Failed(error)
    }
}

pub fn unfinished() -> ModelError {
    ModelError::transient("the stream ended before the reply did")
}

pub fn too_large(what: &str, limit: usize) -> ModelError {
    ModelError::Fatal(format!(
        "the server's {what} is larger than {} MiB",
        limit >> 20
    ))
}

/// A string of an event, borrowed unless it has escapes. Missing and `null` are empty.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Option<Borrowed<'a>>);

/// Serde borrows a `Cow` only where it is a field of its own.
#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.as_ref().map_or("", |text| &text.0)
    }
}

/// Reads a field whose shape depends on the type of its event.
pub fn field<'a, T: Deserialize<'a>>(json: Option<&'a RawValue>) -> serde_json::Result<T> {
    serde_json::from_str(json.map_or("null", RawValue::get))
}

/// Arguments, which should be JSON inside a string, and from some servers are plain JSON.
pub fn argument_text(json: Option<&RawValue>) -> serde_json::Result<Text<'_>> {
    match json.map(RawValue::get) {
        Some(json) if !json.starts_with('"') => Ok(Text(Some(Borrowed(json.into())))),
        _ => field(json),
    }
}

/// Usage as both of OpenAI's formats report it, where the prompt includes cached tokens.
#[derive(Debug, Deserialize)]
pub struct OpenAiUsage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<CacheUsage>,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    input_tokens_details: Option<CacheUsage>,
    total_tokens: Option<u64>,
    /// DeepSeek's name for cache reads.
    prompt_cache_hit_tokens: Option<u64>,
    /// Dollars from OpenRouter; other shapes from others.
    cost: Option<serde_json::Value>,
}

#[derive(Debug, Default, Deserialize)]
struct CacheUsage {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
}

impl From<OpenAiUsage> for Usage {
    fn from(usage: OpenAiUsage) -> Self {
        let prompt = usage.prompt_tokens.or(usage.input_tokens).unwrap_or(0);
        let output = usage.completion_tokens.or(usage.output_tokens).unwrap_or(0);
        let cache = usage.prompt_tokens_details.or(usage.input_tokens_details);
        let cache = cache.unwrap_or_default();
        let cache_read = cache.cached_tokens.or(usage.prompt_cache_hit_tokens);
        let cache_read = cache_read.unwrap_or(0);
        let cache_write = cache.cache_write_tokens.unwrap_or(0);
        let cost = usage.cost.and_then(|cost| cost.as_f64());
        Self {
            input: prompt.saturating_sub(cache_read.saturating_add(cache_write)),
            // Gemini counts reasoning only in the total.
            output: output.max(usage.total_tokens.unwrap_or(0).saturating_sub(prompt)),
            cache_read,
            cache_write,
            cost: cost.unwrap_or(0.0).max(0.0),
            estimated: 0,
        }
    }
}
