//! Telling a final answer from a reply that only has no tool call.

use serde_json::Value;

use super::wire::is_commentary;
use crate::protocol::{Part, text};

/// How models begin a tool call in their own notations, which a server that fails to parse one
/// passes on as text.
const CALL_MARKUP: [&str; 10] = [
    "<tool_call>",
    "<function=",
    "<function_call",
    "<invoke name=",
    "[TOOL_CALLS]",
    "<|tool_call",
    "<|python_tag|>",
    "<|channel|>commentary to=",
    "<｜tool▁call",
    "<minimax:tool_call>",
];

const REASONING_TAGS: [(&str, &str); 3] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
];

/// Why a reply without tool calls is no answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NoAnswer {
    /// It is empty, or only reasoning.
    Blank,
    /// It only says what the model is about to do.
    Commentary,
    CallAsText,
}

impl NoAnswer {
    /// Judges a reply whose text is `text`, from a model that has these `tools`.
    pub fn of<'a>(
        parts: &[Part],
        text: &str,
        tools: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<Self> {
        let text = without_reasoning(text).trim();
        let is_blank = |part: &Part| matches!(part, Part::Text(text) if text.trim().is_empty());
        let mut texts = (0..parts.len())
            .filter(|&at| matches!(parts[at], Part::Text(_)) && !is_blank(&parts[at]));
        if text.is_empty() {
            Some(Self::Blank)
        } else if texts.all(|at| at > 0 && is_commentary(&parts[at - 1])) {
            Some(Self::Commentary)
        } else {
            let names_tool = |text: &str| tools.clone().any(|tool| text.contains(tool));
            let is_tool = |name: &str| tools.clone().any(|tool| tool == name);
            let is_call = match serde_json::from_str(text::unfence(text)) {
                Ok(json) => is_call(&json, &is_tool),
                Err(_) => {
                    has_markup(text, names_tool)
                        || last_json(text).is_some_and(|json| is_call(&json, &is_tool))
                }
            };
            is_call.then_some(Self::CallAsText)
        }
    }
}

fn without_reasoning(text: &str) -> &str {
    let text = text.trim();
    for (open, close) in REASONING_TAGS {
        if let Some(rest) = text.strip_prefix(open) {
            return rest.split_once(close).map_or("", |(_, answer)| answer);
        } else if text.ends_with(close) && !text.contains(open) {
            // Some chat templates put the opening tag into the prompt.
            return "";
        }
    }
    text
}

/// Whether a mark is followed by a tool's name and then closed. An answer that only talks about
/// such markup has it in backticks, or lacks one of the two.
fn has_markup(text: &str, names_tool: impl Fn(&str) -> bool) -> bool {
    let is_quoted = |at: usize| text[..at].matches('`').count() % 2 == 1;
    let is_closed = |call: &str| {
        call.ends_with(['>', '}'])
            || call.ends_with(")]")
            || call.ends_with("}]")
            || call.contains("</")
    };
    let mut marks = CALL_MARKUP.iter().filter_map(|markup| text.rfind(markup));
    marks.any(|at| !is_quoted(at) && names_tool(&text[at..]) && is_closed(&text[at..]))
}

/// The JSON that `text` ends with, if that begins a line.
fn last_json(text: &str) -> Option<Value> {
    let start = text.rfind("\n{").max(text.rfind("\n["))?;
    serde_json::from_str(&text[start..]).ok()
}

/// Whether `json` is a call, or a list of calls, as an API would have it.
fn is_call(json: &Value, is_tool: &impl Fn(&str) -> bool) -> bool {
    let has_arguments = json.get("arguments").or(json.get("parameters")).is_some();
    // With a description, it is a tool's definition.
    let is_own = json["name"].as_str().is_some_and(is_tool) && json.get("description").is_none();
    match json
        .get(0)
        .or(json.get("function"))
        .or(json.get("tool_calls"))
    {
        Some(inner) => is_call(inner, is_tool),
        None => has_arguments && is_own,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(text: &str) -> Option<NoAnswer> {
        NoAnswer::of(
            &[Part::Text(text.into())],
            text,
            ["write", "read"].into_iter(),
        )
    }

    #[test]
    fn a_call_in_any_usual_notation_is_no_answer() {
        for text in [
            "Creating it.\n<function=write>\n<parameter=path>\n`a`\n</parameter>\n</function>\n</tool_call>",
            r#"<tool_call>{"name": "read", "arguments": {}}</tool_call>"#,
            r#"Let me look.[TOOL_CALLS]read[ARGS]{"path": "a"}"#,
            r#"<function_calls><invoke name="read"></invoke></function_calls>"#,
            r#"{"name": "read", "parameters": {"path": "a"}}"#,
            "```json\n{\"name\": \"read\", \"arguments\": {}}\n```",
            r#"[{"name": "read", "arguments": {}}]"#,
            r#"{"type": "function", "function": {"name": "read", "arguments": "{}"}}"#,
            "I will look.\n{\"name\": \"read\", \"arguments\": {}}",
            "<tool_call>{\"name\": \"write\"}</tool_call>\nDone.",
        ] {
            assert_eq!(judge(text), Some(NoAnswer::CallAsText), "{text}");
        }
        for text in [
            " \n",
            "<think>so it is 4</think>\n",
            "<think>so it is",
            "so 4</think>",
            "<thinking>4</thinking>",
            "[THINK]4[/THINK]",
        ] {
            assert_eq!(judge(text), Some(NoAnswer::Blank), "{text}");
        }
    }

    #[test]
    fn an_answer_may_talk_about_such_markup() {
        for text in [
            "Qwen writes `<tool_call>` to call read, see [1]",
            "It sends:\n```\n<function=read>\n</function>\n```",
            "The parser drops <tool_call> before read runs.",
            r#"{"name": "teleport", "arguments": {}}"#,
            r#"{"name": "read", "size": 3}"#,
            r#"{"bug": "the parser drops <tool_call> tags before read"}"#,
            "It leaves <tool_call> unread, see [1]",
            r#"{"name": "read", "description": "Reads.", "parameters": {}}"#,
            "<think>hm</think>4",
        ] {
            assert_eq!(judge(text), None, "{text}");
        }
    }
}
