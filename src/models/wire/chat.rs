//! OpenAI Chat Completions, and the servers that copy it.

use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    Format, Progress,
    body::{Body, arguments, cache_key, file_name, identifier, non_blank},
    calls::{Calls, Fragment},
    draft::{Draft, Fault, OpenAiUsage, Text, argument_text, unfinished},
};
use crate::{
    models::{
        ModelError, Request, failure,
        profile::{Dialect, Profile},
    },
    protocol::{ContentPart, Part, ToolResult},
};

#[derive(Default)]
pub struct Chat {
    text: String,
    refusal: String,
    calls: Calls,
    /// Fields of the message that go back as they came.
    kept: Map<String, Value>,
}

impl Format for Chat {
    const EVENTS: &[&str] = &[];
    const STOP: Option<&str> = Some("stop");

    fn options(body: &mut Body, request: &Request) {
        let profile = body.profile;
        body.put(r#"{"model":"#, &profile.id);
        body.raw(r#","stream":true,"stream_options":{"include_usage":true}"#);
        match (profile.output_limit, profile.dialect) {
            (Some(limit), Dialect::OpenAi) => body.put(r#","max_completion_tokens":"#, &limit),
            (Some(limit), _) => body.put(r#","max_tokens":"#, &limit),
            (None, _) => body,
        };
        if let Some((_, effort)) = profile.effort(request.thinking) {
            body.put(r#","reasoning_effort":"#, effort);
        }
        match profile.dialect {
            Dialect::OpenAi => body.put(r#","prompt_cache_key":"#, &cache_key(request)),
            Dialect::OpenRouterClaude => body.raw(r#","cache_control":{"type":"ephemeral"}"#),
            Dialect::Common => body,
        };
    }

    fn output(schema: Value) -> Value {
        let format = json!({"name": "answer", "strict": true, "schema": schema});
        json!({"response_format": {"type": "json_schema", "json_schema": format}})
    }

    fn head(body: &mut Body, request: &Request) {
        body.array("tools", request.tools, |body, tool| {
            body.put(r#"{"type":"function","function":"#, tool).raw("}");
        });
        body.raw(r#","messages":["#);
        if let Some(system) = non_blank(request.system) {
            body.put(r#"{"role":"system","content":"#, system).raw("}");
        }
    }

    fn user(body: &mut Body, text: &str) {
        body.element();
        body.put(r#"{"role":"user","content":"#, text).raw("}");
    }

    fn part(body: &mut Body, part: &ContentPart) {
        match part {
            ContentPart::Text(text) => body.put(r#"{"type":"text","text":"#, text).raw("}"),
            ContentPart::Document(media) if !body.profile.takes_documents_as_images => body
                .put(r#"{"type":"file","file":{"filename":"#, &file_name(media))
                .data_url(r#","file_data":"#, media)
                .raw("}}"),
            ContentPart::Image(media) | ContentPart::Document(media) => body
                .data_url(r#"{"type":"image_url","image_url":{"url":"#, media)
                .raw("}}"),
        };
    }

    fn assistant(body: &mut Body, parts: &[Part]) {
        let text = Part::text_of(parts);
        body.element();
        body.put(r#"{"role":"assistant","content":"#, &non_blank(&text));
        for part in parts {
            if let Part::Opaque(opaque) = part {
                body.fields(Some(opaque));
            }
        }
        body.array("tool_calls", Part::calls_of(parts), |body, call| {
            body.put(r#"{"type":"function","id":"#, &call.id)
                .put(r#","function":{"name":"#, &identifier(&call.name))
                .put(r#","arguments":"#, arguments(call))
                .raw("}")
                .fields(call.opaque.as_ref())
                .raw("}");
        });
        body.raw("}");
    }

    // A tool's message holds only text, so any images and documents follow in a user's.
    fn results(body: &mut Body, results: &[ToolResult]) {
        let mut attached = Vec::new();
        for result in results {
            let text = body.text_of(result, &mut attached);
            body.element()
                .put(r#"{"role":"tool","tool_call_id":"#, &result.call_id)
                .put(r#","content":"#, &text)
                .raw("}");
        }
        if !attached.is_empty() {
            Self::user_parts(body, &attached);
        }
    }

    fn event(&mut self, data: &str, draft: &mut Draft) -> Result<(), Fault> {
        if data.trim_end() == "[DONE]" {
            // Gateways send this even when the stream behind them broke.
            if draft.progress == Progress::Open {
                return Err(unfinished().into());
            }
            draft.progress = Progress::Closed;
            return Ok(());
        }
        let chunk: Chunk = serde_json::from_str(data)?;
        if let Some(usage) = chunk.usage {
            draft.stream.usage((*usage).into());
        }
        if chunk.error.is_some() {
            return Err(failure::in_stream(data).into());
        }
        for choice in chunk.choices.into_iter().flatten() {
            if let Some(delta) = choice.delta {
                self.delta(delta, draft)?;
            }
            if !choice.finish_reason.is_empty() {
                draft.stop(&choice.finish_reason)?;
                draft.progress = Progress::Whole;
            }
        }
        Ok(())
    }

    fn parts(mut self, profile: &Profile) -> Result<Vec<Part>, ModelError> {
        if !self.refusal.is_empty() {
            return Err(failure::refused(&self.refusal));
        }
        // OpenRouter's `reasoning` is only a readable copy of the details.
        if self.kept.contains_key("reasoning_details") {
            self.kept.remove("reasoning");
        }
        let kept = (!self.kept.is_empty()).then(|| profile.opaque(Value::from(self.kept)));
        let parts = kept.map(Part::Opaque).into_iter();
        let parts = parts.chain([Part::Text(self.text)]);
        Ok(parts.chain(self.calls.finish().map(Part::Call)).collect())
    }
}

impl Chat {
    fn delta(&mut self, delta: Delta, draft: &mut Draft) -> Result<(), Fault> {
        draft.say(&mut self.text, &delta.content)?;
        draft.append(&mut self.refusal, &delta.refusal)?;
        for (name, text) in [
            ("reasoning_content", &*delta.reasoning_content),
            ("reasoning", &*delta.reasoning),
        ] {
            if !text.is_empty() {
                // Some servers send the same under both names.
                match name == "reasoning" && !delta.reasoning_content.is_empty() {
                    true => draft.count(text.len())?,
                    false => draft.think(text)?,
                }
                extend(&mut self.kept, name, text);
            }
        }
        for piece in delta.reasoning_details.into_iter().flatten() {
            self.block("reasoning_details", piece, draft)?;
        }
        for piece in delta.thinking_blocks.into_iter().flatten() {
            self.block("thinking_blocks", piece, draft)?;
        }
        if let Some(extra) = delta.extra_content {
            let extra = serde_json::from_str(extra.get())?;
            self.kept.insert("extra_content".into(), extra);
        }
        for call in delta.tool_calls.into_iter().flatten() {
            let function = call.function.unwrap_or_default();
            let extra = |json| format!(r#"{{"extra_content":{json}}}"#);
            let extra = call.extra_content.map(extra);
            let fragment = Fragment {
                index: call.index,
                id: &call.id,
                name: &function.name,
                arguments: &argument_text(function.arguments)?,
                opaque: extra.map(|json| draft.profile.opaque(json)),
            };
            self.calls.add(fragment, draft)?;
        }
        Ok(())
    }

    /// Gateways stream a block of reasoning in pieces, and want it back in one, in this `field`.
    fn block(&mut self, field: &str, json: &RawValue, draft: &mut Draft) -> Result<(), Fault> {
        draft.count(json.get().len())?;
        let detail: Map<String, Value> = serde_json::from_str(json.get())?;
        let details = self.kept.entry(field);
        let details = details.or_insert(Value::Array(Vec::new())).as_array_mut();
        let details = details.expect("only an array is put here");
        let in_pieces = !detail.contains_key("data");
        let goes_on = |last: &&mut Map<_, _>| {
            let same = |key: &str| last.get(key) == detail.get(key);
            let signed = last.get("signature").is_some_and(is_filled);
            in_pieces && same("type") && same("index") && !signed
        };
        let last = details.last_mut().and_then(Value::as_object_mut);
        let Some(last) = last.filter(goes_on) else {
            draft.count_part()?;
            details.push(detail.into());
            return Ok(());
        };
        for (key, value) in detail {
            match (key.as_str(), value.as_str()) {
                ("text" | "summary" | "thinking", Some(text)) => extend(last, &key, text),
                _ if is_filled(&value) => drop(last.insert(key, value)),
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_filled(value: &Value) -> bool {
    !value.is_null() && value != ""
}

fn extend(object: &mut Map<String, Value>, key: &str, more: &str) {
    match object.get_mut(key) {
        Some(Value::String(text)) => text.push_str(more),
        _ => drop(object.insert(key.into(), more.into())),
    }
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Box<OpenAiUsage>>,
    error: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Text<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Text<'a>,
    refusal: Text<'a>,
    tool_calls: Option<Vec<CallDelta<'a>>>,
    /// DeepSeek, llama.cpp.
    reasoning_content: Text<'a>,
    /// Ollama, vLLM.
    reasoning: Text<'a>,
    /// OpenRouter.
    reasoning_details: Option<Vec<&'a RawValue>>,
    /// LiteLLM.
    thinking_blocks: Option<Vec<&'a RawValue>>,
    /// Gemini's thought signature.
    extra_content: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallDelta<'a> {
    index: Option<i64>,
    #[serde(borrow)]
    id: Text<'a>,
    function: Option<Function<'a>>,
    extra_content: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Function<'a> {
    #[serde(borrow)]
    name: Text<'a>,
    arguments: Option<&'a RawValue>,
}
