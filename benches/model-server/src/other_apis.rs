//! The same scripts behind Anthropic's Messages and OpenAI's Responses, streamed and unchecked.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::script::{Script, Step};

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow, alias = "input")]
    messages: Vec<Item<'a>>,
}

#[derive(Deserialize)]
struct Item<'a> {
    role: Option<&'a str>,
    #[serde(rename = "type")]
    kind: Option<&'a str>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

/// The step that the script in the first user message has reached, with one call a turn.
pub fn step(body: &[u8]) -> Result<(Step, usize), String> {
    let request: Request = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let is_reply =
        |item: &&Item| item.role == Some("assistant") || item.kind == Some("function_call");
    let replies = request.messages.iter().filter(is_reply).count();
    let first = request
        .messages
        .iter()
        .find(|item| item.role == Some("user"));
    let content: Value = serde_json::from_str(
        first
            .and_then(|item| item.content)
            .ok_or("no prompt")?
            .get(),
    )
    .unwrap_or_default();
    let prompt = content
        .as_str()
        .or(content[0]["text"].as_str())
        .ok_or("no prompt")?;
    let script = prompt
        .lines()
        .find_map(|line| line.strip_prefix("SCRIPT "))
        .ok_or("no script")?;
    let script: Script =
        serde_json::from_str(script).map_err(|error| format!("bad SCRIPT: {error}"))?;
    Ok((script.into_step(replies), replies))
}

fn event(kind: &str, mut data: Value) -> Bytes {
    data["type"] = kind.into();
    format!("event: {kind}\ndata: {data}\n\n").into()
}

pub fn messages(step: &Step, turn: usize, input_tokens: usize) -> Vec<Bytes> {
    let (block, deltas, stop_reason) = match step.tool_calls.first() {
        Some(call) => (
            json!({"type": "tool_use", "id": format!("call_{turn}"), "name": call.name, "input": {}}),
            vec![json!({"type": "input_json_delta", "partial_json": call.arguments()})],
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            step.content()
                .iter()
                .map(|text| json!({"type": "text_delta", "text": text}))
                .collect(),
            "end_turn",
        ),
    };
    let usage = json!({"input_tokens": input_tokens, "output_tokens": deltas.len()});
    let mut events = vec![
        event(
            "message_start",
            json!({"message": {"role": "assistant", "usage": usage}}),
        ),
        event(
            "content_block_start",
            json!({"index": 0, "content_block": block}),
        ),
    ];
    events.extend(
        deltas
            .iter()
            .map(|delta| event("content_block_delta", json!({"index": 0, "delta": delta}))),
    );
    events.extend([
        event("content_block_stop", json!({"index": 0})),
        event(
            "message_delta",
            json!({"delta": {"stop_reason": stop_reason}, "usage": usage}),
        ),
        event("message_stop", json!({})),
    ]);
    events
}

pub fn responses(step: &Step, turn: usize, input_tokens: usize) -> Vec<Bytes> {
    let (id, words) = (format!("item_{turn}"), step.content());
    let item = match step.tool_calls.first() {
        Some(call) => {
            json!({"type": "function_call", "id": id, "call_id": format!("call_{turn}"), "name": call.name, "arguments": call.arguments()})
        }
        None => {
            json!({"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": words.concat()}]})
        }
    };
    let delta = |word| {
        event(
            "response.output_text.delta",
            json!({"item_id": id, "output_index": 0, "content_index": 0, "delta": word}),
        )
    };
    let usage = json!({"input_tokens": input_tokens, "output_tokens": words.len()});
    let mut events = vec![event(
        "response.created",
        json!({"response": {"status": "in_progress"}}),
    )];
    events.extend(words.iter().map(delta));
    events.extend([
        event(
            "response.output_item.done",
            json!({"output_index": 0, "item": item}),
        ),
        event(
            "response.completed",
            json!({"response": {"status": "completed", "output": [item], "usage": usage}}),
        ),
    ]);
    events
}
