//! The `ask` tool: one question, and its answer as plain text.

use serde_json::{Value, json};

use super::fields::{Fields, invalid};
use crate::protocol::{ASK_TOOL, Result, ToolDefinition, notes::QUESTION_BYTES};

const DESCRIPTION: &str = "Ask whoever gave you your task, and wait for the answer. Use it only for what \
you cannot find out or decide yourself. They see nothing but the question, so make that complete.";

pub fn definition() -> ToolDefinition {
    ToolDefinition {
        name: ASK_TOOL.into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}),
    }
}

pub fn parse(arguments: Value) -> Result<String> {
    let mut fields = Fields::new(arguments)?;
    fields.only("`ask`", &["question"])?;
    match fields.required("question")? {
        long if long.len() > QUESTION_BYTES => Err(invalid(format!(
            "the question is {} bytes and the limit is {QUESTION_BYTES}: ask more briefly",
            long.len()
        ))),
        question => Ok(question),
    }
}
