//! Anthropic Messages.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{
    Format, Progress,
    body::{Body, arguments, identifier, non_blank},
    draft::{Draft, Fault, Text, field, unfinished},
};
use crate::{
    models::{ModelError, Request, failure, profile::Profile, table::Style},
    protocol::{ContentPart, Part, Thinking, ToolCall, ToolResult, Usage},
};

/// This API needs an output limit even where the model's is unknown.
const DEFAULT_MAX_TOKENS: u64 = 16_384;
const MIN_BUDGET: u64 = 1024;
const CACHE: &str = r#","cache_control":{"type":"ephemeral"}"#;

#[derive(Default)]
pub struct Messages {
    blocks: Vec<(Option<u64>, Block)>,
    usage: Usage,
    stopped: bool,
}

enum Block {
    Text(String),
    /// With the input that it began with, which counts if no delta follows.
    Call(ToolCall, String),
    Thinking(ThinkingBlock),
    Redacted(String),
    Unknown,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "thinking")]
struct ThinkingBlock {
    thinking: String,
    signature: String,
}

impl Format for Messages {
    const EVENTS: &[&str] = &["message_", "content_block_"];

    const STOP: Option<&str> = Some("stop_sequences");

    fn options(body: &mut Body, request: &Request) {
        let profile = body.profile;
        let max_tokens = profile.info.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        body.put(r#"{"model":"#, &profile.id)
            .put(r#","stream":true,"max_tokens":"#, &max_tokens);
        thinking(body, request.thinking, max_tokens);
        // Up here the mark follows the end of the history, so no message is ever rewritten.
        body.raw(CACHE);
    }

    fn output(schema: Value) -> Value {
        json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}})
    }

    fn head(body: &mut Body, request: &Request) {
        body.array("tools", request.tools, |body, tool| {
            body.put(r#"{"name":"#, &tool.name)
                .put(r#","description":"#, &tool.description)
                .put(r#","input_schema":"#, &tool.parameters)
                .raw("}");
        });
        // This mark ends what siblings have in common.
        body.array("system", non_blank(request.system), |body, system| {
            body.put(r#"{"type":"text","text":"#, system);
            body.raw(CACHE).raw("}");
        });
        body.raw(r#","messages":["#);
    }

    // The server joins neighbouring messages of one role.
    fn user(body: &mut Body, text: &str) {
        body.element()
            .put(r#"{"role":"user","content":[{"type":"text","text":"#, text)
            .raw("}]}");
    }

    fn part(body: &mut Body, part: &ContentPart) {
        let (kind, media) = match part {
            ContentPart::Text(text) => {
                body.put(r#"{"type":"text","text":"#, text).raw("}");
                return;
            }
            ContentPart::Image(media) => ("image", media),
            ContentPart::Document(media) => ("document", media),
        };
        body.put(r#"{"type":"#, kind)
            .put(
                r#","source":{"type":"base64","media_type":"#,
                &media.media_type,
            )
            .base64(r#","data":"#, media)
            .raw("}}");
    }

    fn assistant(body: &mut Body, parts: &[Part]) {
        body.element().raw(r#"{"role":"assistant","content":["#);
        for part in parts {
            match part {
                Part::Text(text) if non_blank(text).is_none() => {}
                Part::Text(text) => {
                    body.element();
                    body.put(r#"{"type":"text","text":"#, text).raw("}");
                }
                Part::Call(call) => {
                    body.element()
                        .put(r#"{"type":"tool_use","id":"#, &identifier(&call.id))
                        .put(r#","name":"#, &identifier(&call.name))
                        .raw(r#","input":"#)
                        .raw(arguments(call))
                        .raw("}");
                }
                Part::Opaque(opaque) => {
                    if let Some(block) = body.own(opaque) {
                        body.element().raw(block);
                    }
                }
            }
        }
        body.raw("]}");
    }

    fn results(body: &mut Body, results: &[ToolResult]) {
        let mut attached = Vec::new();
        body.element().raw(r#"{"role":"user""#);
        body.array("content", results, |body, result| {
            body.raw(r#"{"type":"tool_result""#)
                .put(r#","tool_use_id":"#, &identifier(&result.call_id));
            // An error may hold only text.
            match body.parts(&result.content).filter(|_| !result.is_error) {
                Some(parts) => body.array("content", &parts, Self::part),
                None => body.put(r#","content":"#, &body.text_of(result, &mut attached)),
            }
            .put(r#","is_error":"#, &result.is_error)
            .raw("}");
        });
        body.raw("}");
        if !attached.is_empty() {
            Self::user_parts(body, &attached);
        }
    }

    fn event(&mut self, data: &str, draft: &mut Draft) -> Result<(), Fault> {
        let event: Event = serde_json::from_str(data)?;
        match &*event.r#type {
            "content_block_delta" => self.delta(event.index, field(event.delta)?, draft)?,
            "content_block_start" => self.start(event.index, field(event.content_block)?, draft)?,
            "message_start" => self.count(field::<Event>(event.message)?.usage, draft)?,
            "message_delta" => {
                self.count(event.usage, draft)?;
                let delta: Option<Fields> = field(event.delta)?;
                if let Some(reason) = non_blank(&delta.unwrap_or_default().stop_reason) {
                    draft.stop(reason)?;
                    self.stopped = true;
                }
            }
            "message_stop" if self.stopped => draft.progress = Progress::Closed,
            "message_stop" => return Err(unfinished().into()),
            kind if kind == "error" || event.error.is_some() => {
                return Err(failure::in_stream(data).into());
            }
            _ => {}
        }
        Ok(())
    }

    fn parts(self, profile: &Profile) -> Result<Vec<Part>, ModelError> {
        let part = |(_, block)| match block {
            Block::Text(text) => Some(Part::Text(text)),
            Block::Call(mut call, input) => {
                if call.arguments.is_empty() {
                    call.arguments = input;
                }
                Some(Part::Call(call))
            }
            Block::Thinking(block) => Some(Part::Opaque(profile.opaque(json!(block)))),
            Block::Redacted(json) => Some(Part::Opaque(profile.opaque(json))),
            Block::Unknown => None,
        };
        Ok(self.blocks.into_iter().filter_map(part).collect())
    }
}

fn thinking(body: &mut Body, wanted: Option<Thinking>, max_tokens: u64) {
    let effort = body.profile.effort(wanted);
    match (effort, body.profile.style) {
        (Some((Thinking::Off, _)), _) => drop(body.raw(r#","thinking":{"type":"disabled"}"#)),
        (None, Style::Budget | Style::Adaptive) => {}
        (Some((level, _)), Style::Budget) => {
            let budget = match level {
                Thinking::Off | Thinking::Minimal => MIN_BUDGET,
                Thinking::Low => 2048,
                Thinking::Medium => 8192,
                Thinking::High => 16_384,
                Thinking::XHigh | Thinking::Max => 32_768,
            };
            // The answer comes out of the same limit.
            let budget = budget.min(max_tokens / 4 * 3);
            if budget >= MIN_BUDGET {
                body.put(r#","thinking":{"type":"enabled","budget_tokens":"#, &budget);
                body.raw("}");
            }
        }
        (_, style) => {
            body.raw(r#","thinking":{"type":"adaptive""#);
            if style == Style::Bound {
                body.raw(r#","block_binding":{"prefix_mismatch_behavior":"drop_block"}"#);
            }
            body.raw("}");
            if let Some((_, effort)) = effort {
                body.put(r#","output_config":{"effort":"#, effort).raw("}");
            }
        }
    }
}

impl Messages {
    fn start(
        &mut self,
        index: Option<u64>,
        json: &RawValue,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        draft.count_part()?;
        draft.count(json.get().len())?;
        let fields: Fields = serde_json::from_str(json.get())?;
        let block = match &*fields.r#type {
            "text" => {
                let mut text = String::new();
                draft.say(&mut text, &fields.text)?;
                Block::Text(text)
            }
            "tool_use" => {
                let call = ToolCall {
                    id: fields.id.to_owned(),
                    name: fields.name.to_owned(),
                    ..ToolCall::default()
                };
                Block::Call(call, fields.input.map_or("", RawValue::get).into())
            }
            "thinking" => Block::Thinking(ThinkingBlock {
                thinking: fields.thinking.to_owned(),
                signature: fields.signature.to_owned(),
            }),
            "redacted_thinking" => Block::Redacted(json.get().into()),
            _ => Block::Unknown,
        };
        self.blocks.push((index, block));
        Ok(())
    }

    fn delta(
        &mut self,
        index: Option<u64>,
        delta: Fields,
        draft: &mut Draft,
    ) -> Result<(), ModelError> {
        let mut blocks = self.blocks.iter_mut();
        let Some((_, block)) = blocks.rfind(|(at, _)| index.is_none() || *at == index) else {
            return Err(ModelError::transient(
                "the server went on with a block that it had not begun",
            ));
        };
        match block {
            Block::Text(text) => draft.say(text, &delta.text),
            Block::Call(call, _) => draft.append(&mut call.arguments, &delta.partial_json),
            Block::Thinking(block) => {
                draft.think(&delta.thinking)?;
                block.thinking.push_str(&delta.thinking);
                draft.append(&mut block.signature, &delta.signature)
            }
            Block::Redacted(_) | Block::Unknown => Ok(()),
        }
    }

    /// Each count is a running total, and one that is left out stands.
    fn count(&mut self, json: Option<&RawValue>, draft: &mut Draft) -> Result<(), Fault> {
        if let Some(counts) = field::<Option<Counts>>(json)? {
            let usage = &mut self.usage;
            usage.input = counts.input_tokens.unwrap_or(usage.input);
            usage.output = counts.output_tokens.unwrap_or(usage.output);
            usage.cache_read = counts.cache_read_input_tokens.unwrap_or(usage.cache_read);
            usage.cache_write = (counts.cache_creation_input_tokens).unwrap_or(usage.cache_write);
            draft.stream.usage(*usage);
        }
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    r#type: Text<'a>,
    index: Option<u64>,
    delta: Option<&'a RawValue>,
    content_block: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

/// Those of every kind of block and delta.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    #[serde(borrow)]
    r#type: Text<'a>,
    text: Text<'a>,
    thinking: Text<'a>,
    signature: Text<'a>,
    id: Text<'a>,
    name: Text<'a>,
    input: Option<&'a RawValue>,
    partial_json: Text<'a>,
    stop_reason: Text<'a>,
}

#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
}
