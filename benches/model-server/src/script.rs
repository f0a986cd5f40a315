//! The script format.

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Script {
    steps: Vec<Step>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Step {
    repeat: Option<usize>,
    pub delay_ms: u64,
    pub pace_ms: u64,
    pub hang: bool,
    text: Option<String>,
    words: Option<usize>,
    pub tool_calls: Vec<ToolCall>,
    finish: Option<String>,
    pub status: Option<u16>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolCall {
    pub name: String,
    arguments: Option<Value>,
}

impl Script {
    /// The step at `index` once repeats are expanded, or the default step past the end.
    pub fn into_step(self, mut index: usize) -> Step {
        for step in self.steps {
            match index.checked_sub(step.repeat.unwrap_or(1)) {
                Some(rest) => index = rest,
                None => return step,
            }
        }
        Step::default()
    }
}

impl Step {
    /// The answer's text, one entry per chunk. A step with nothing else to say says `done`.
    pub fn content(&self) -> Vec<String> {
        let word = |i| format!("{}w{i}", if i == 0 { "" } else { " " });
        match (&self.text, self.words) {
            (Some(text), _) => vec![text.clone()],
            (None, Some(count)) => (0..count).map(word).collect(),
            (None, None) if self.hang => vec!["working".into()],
            (None, None) if self.tool_calls.is_empty() => vec!["done".into()],
            (None, None) => Vec::new(),
        }
    }

    pub fn finish_reason(&self) -> &str {
        match &self.finish {
            Some(reason) => reason,
            None if self.tool_calls.is_empty() => "stop",
            None => "tool_calls",
        }
    }
}

impl ToolCall {
    /// The arguments as JSON text. A string is sent as it is, to script malformed arguments.
    pub fn arguments(&self) -> String {
        match &self.arguments {
            Some(Value::String(raw)) => raw.clone(),
            Some(value) => value.to_string(),
            None => "{}".into(),
        }
    }
}
