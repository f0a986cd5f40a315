//! Telling a final answer from a reply that only has no tool call.

use super::wire::is_commentary;
use crate::protocol::Part;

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
        mut tools: impl Iterator<Item = &'a str>,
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
            // A model without tools may have been asked to write such markup.
            let first = tools.next()?;
            let is_own = |name: &str| [first].into_iter().chain(tools).any(|tool| tool == name);
            let is_call = ends_with_markup(text) || bare_call(text).as_deref().is_some_and(is_own);
            is_call.then_some(Self::CallAsText)
        }
    }
}

fn without_reasoning(text: &str) -> &str {
    match text.trim_start().strip_prefix("<think>") {
        Some(rest) => rest.split_once("</think>").map_or("", |(_, answer)| answer),
        None => text,
    }
}

/// An answer that only talks about such markup has it in backticks, or goes on after it.
fn ends_with_markup(text: &str) -> bool {
    let is_quoted = |at: usize| text[..at].matches('`').count() % 2 == 1;
    let mut marks = CALL_MARKUP.iter().filter_map(|markup| text.rfind(markup));
    text.ends_with(['>', '}', ']']) && marks.any(|at| !is_quoted(at))
}

/// The tool's name, if all of `text` is a call in JSON.
fn bare_call(text: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Call {
        name: String,
        #[serde(rename = "arguments", alias = "parameters")]
        _arguments: serde::de::IgnoredAny,
    }
    Some(serde_json::from_str::<Call>(text).ok()?.name)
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
        ] {
            assert_eq!(judge(text), Some(NoAnswer::CallAsText), "{text}");
        }
        for text in [" \n", "<think>so it is 4</think>\n", "<think>so it is"] {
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
            "<think>hm</think>4",
        ] {
            assert_eq!(judge(text), None, "{text}");
        }
    }
}
