//! The names of the wire formats.

use serde::{Deserialize, Serialize};

use crate::protocol::display_as_in_json;

/// A wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI Chat Completions, which most other servers copy.
    #[serde(rename = "openai-completions")]
    ChatCompletions,
    /// OpenAI Responses.
    #[serde(rename = "openai-responses")]
    Responses,
    /// Anthropic Messages.
    #[serde(rename = "anthropic-messages")]
    Messages,
}

display_as_in_json!(Api);
