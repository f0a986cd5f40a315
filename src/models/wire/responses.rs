//! OpenAI Responses, with nothing stored on the server.

use std::mem;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    Format, Progress,
    body::{Body, arguments, cache_key, content, file_name, identifier, non_blank},
    draft::{Draft, Fault, OpenAiUsage, Text, argument_text, field, unfinished},
};
use crate::{
    models::{ModelError, Request, failure, profile::Profile},
    protocol::{ContentPart, Opaque, Part, ToolCall, ToolResult, Usage},
};

/// How the opaque part begins that holds the id and phase of the text after it.
const LABEL: &str = r#"{"status":"completed""#;

/// Whether `part` marks the text after it as an aside on the way to the answer.
pub fn is_commentary(part: &Part) -> bool {
    matches!(part, Part::Opaque(it) if it.json.starts_with(LABEL) && it.json.contains(r#""phase":"commentary""#))
}

#[derive(Default)]
pub struct Responses {
    /// From finished items, which are complete where their deltas need not be.
    parts: Vec<Part>,
    /// The text of the item in progress.
    text: String,
    calls_begun: usize,
    refusal: Option<String>,
}

impl Format for Responses {
    const EVENTS: &[&str] = &["response."];
    const STOP: Option<&str> = None;

    fn options(body: &mut Body, request: &Request) {
        let profile = body.profile;
        body.put(r#"{"model":"#, &profile.id)
            .raw(r#","stream":true,"store":false"#)
            .put(r#","prompt_cache_key":"#, &cache_key(request));
        if profile.reasons() {
            body.raw(r#","include":["reasoning.encrypted_content"]"#);
        }
        if let Some((_, effort)) = profile.effort(request.thinking) {
            body.put(r#","reasoning":{"effort":"#, effort).raw("}");
        }
        if let Some(limit) = profile.output_limit {
            body.put(r#","max_output_tokens":"#, &limit);
        }
    }

    fn output(schema: Value) -> Value {
        json!({"text": {"format": {"type": "json_schema", "name": "answer", "strict": true, "schema": schema}}})
    }

    fn head(body: &mut Body, request: &Request) {
        if let Some(system) = non_blank(request.system) {
            body.put(r#","instructions":"#, system);
        }
        // Left to itself this API is strict, which makes every optional argument required.
        body.array("tools", request.tools, |body, tool| {
            body.put(r#"{"type":"function","strict":false,"name":"#, &tool.name)
                .put(r#","description":"#, &tool.description)
                .put(r#","parameters":"#, &tool.parameters)
                .raw("}");
        });
        body.raw(r#","input":["#);
    }

    fn user(body: &mut Body, text: &str) {
        body.element();
        body.put(r#"{"role":"user","content":"#, text).raw("}");
    }

    fn part(body: &mut Body, part: &ContentPart) {
        match part {
            ContentPart::Text(text) => body.put(r#"{"type":"input_text","text":"#, text),
            ContentPart::Image(media) => body.data_url(
                r#"{"type":"input_image","detail":"auto","image_url":"#,
                media,
            ),
            ContentPart::Document(media) => body
                .put(r#"{"type":"input_file","filename":"#, &file_name(media))
                .data_url(r#","file_data":"#, media),
        }
        .raw("}");
    }

    fn assistant(body: &mut Body, parts: &[Part]) {
        let mut label = None;
        for part in parts {
            match part {
                Part::Opaque(opaque) => match body.own(opaque) {
                    Some(json) if json.starts_with(LABEL) => label = Some(opaque),
                    Some(item) => drop(body.element().raw(item)),
                    None => {}
                },
                Part::Text(text) => message(body, text, label.take()),
                Part::Call(call) => {
                    body.element()
                        .put(r#"{"type":"function_call","call_id":"#, &call.id)
                        .put(r#","name":"#, &identifier(&call.name))
                        .put(r#","arguments":"#, arguments(call))
                        .fields(call.opaque.as_ref())
                        .raw("}");
                }
            }
        }
    }

    fn results(body: &mut Body, results: &[ToolResult]) {
        for result in results {
            body.element()
                .raw(r#"{"type":"function_call_output""#)
                .put(r#","call_id":"#, &result.call_id);
            match body.parts(&result.content) {
                Some(parts) => body.array("output", &parts, Self::part),
                None => body.put(r#","output":"#, content(result)),
            }
            .raw("}");
        }
    }

    fn event(&mut self, data: &str, draft: &mut Draft) -> Result<(), Fault> {
        let event: Event = serde_json::from_str(data)?;
        match &*event.r#type {
            "response.output_text.delta" => {
                draft.say(&mut self.text, &field::<Text>(event.delta)?)?;
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                draft.think(&field::<Text>(event.delta)?)?;
            }
            "response.output_item.added" => {
                let item: Item = field(event.item)?;
                self.calls_begun += usize::from(&*item.r#type == "function_call");
            }
            "response.output_item.done" => self.item(field(event.item)?, draft)?,
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.end(&event.r#type, field(event.response)?, draft)?;
            }
            kind if kind == "error" || event.error.is_some() => {
                return Err(failure::in_stream(data).into());
            }
            _ => {}
        }
        Ok(())
    }

    fn parts(mut self, _: &Profile) -> Result<Vec<Part>, ModelError> {
        if let Some(refusal) = self.refusal {
            return Err(failure::refused(&refusal));
        }
        self.parts.push(Part::Text(self.text));
        Ok(self.parts)
    }
}

fn message(body: &mut Body, text: &str, label: Option<&Opaque>) {
    if label.is_none() && non_blank(text).is_none() {
        return;
    }
    body.element();
    body.raw(r#"{"type":"message","role":"assistant","content":"#);
    match label {
        Some(_) => body
            .put(r#"[{"type":"output_text","annotations":[],"text":"#, text)
            .raw("}]"),
        None => body.put("", text),
    };
    body.fields(label).raw("}");
}

impl Responses {
    fn item(&mut self, json: &RawValue, draft: &mut Draft) -> Result<(), Fault> {
        draft.count_part()?;
        draft.count(json.get().len().saturating_sub(self.text.len()))?;
        let item: Item = serde_json::from_str(json.get())?;
        let profile = draft.profile;
        // The server pairs reasoning with what follows it by these ids.
        let mut kept = Map::new();
        for (key, value) in [("id", &*item.id), ("phase", &*item.phase)] {
            if !value.is_empty() {
                kept.insert(key.into(), value.into());
            }
        }
        let kept = (!kept.is_empty()).then(|| Value::from(kept).to_string());
        match &*item.r#type {
            "reasoning" => self.parts.push(Part::Opaque(profile.opaque(json))),
            "function_call" => self.parts.push(Part::Call(ToolCall {
                id: item.call_id.to_owned(),
                name: item.name.to_owned(),
                arguments: argument_text(item.arguments)?.to_owned(),
                opaque: kept.map(|json| profile.opaque(json)),
            })),
            "message" => {
                let streamed = !self.text.is_empty();
                let contents: Option<Vec<Content>> = field(item.content)?;
                for content in contents.into_iter().flatten() {
                    match &*content.r#type {
                        "refusal" => self.refusal = Some(content.refusal.to_owned()),
                        "output_text" if !streamed => draft.say(&mut self.text, &content.text)?,
                        _ => {}
                    }
                }
                if let Some(kept) = kept.filter(|_| !self.text.is_empty()) {
                    let label = format!("{LABEL},{}", &kept[1..]);
                    self.parts.push(Part::Opaque(profile.opaque(label)));
                }
                self.parts.push(Part::Text(mem::take(&mut self.text)));
            }
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, event: &str, response: Response, draft: &mut Draft) -> Result<(), Fault> {
        let usage = response.usage.map(Usage::from);
        if let Some(usage) = usage {
            draft.stream.usage(usage);
        }
        if event == "response.failed" || &*response.status == "failed" {
            let error = response.error.map_or("the response failed", RawValue::get);
            return Err(failure::in_stream(error).into());
        }
        if self.parts.is_empty() {
            for item in response.output.into_iter().flatten() {
                self.item(item, draft)?;
            }
        }
        if event == "response.incomplete" || &*response.status == "incomplete" {
            let reason = response.incomplete_details.unwrap_or_default().reason;
            draft.stop(non_blank(&reason).unwrap_or("max_output_tokens"))?;
        } else if self.looks_cut(usage.unwrap_or_default(), draft.profile) {
            draft.truncated = true;
        }
        if !draft.truncated && Part::calls_of(&self.parts).count() < self.calls_begun {
            return Err(unfinished().into());
        }
        draft.progress = Progress::Closed;
        Ok(())
    }

    /// llama.cpp calls a reply completed even when a limit cut it.
    fn looks_cut(&self, usage: Usage, profile: &Profile) -> bool {
        let stops_midway = |json| {
            non_blank(json).is_some()
                && serde_json::from_str::<IgnoredAny>(json).is_err_and(|error| error.is_eof())
        };
        let info = &profile.info;
        info.max_tokens.is_some_and(|limit| usage.output >= limit)
            || info.context_window == Some(usage.tokens())
            || matches!(self.parts.last(), Some(Part::Call(call)) if stops_midway(&call.arguments))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    r#type: Text<'a>,
    delta: Option<&'a RawValue>,
    item: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item<'a> {
    #[serde(borrow)]
    r#type: Text<'a>,
    id: Text<'a>,
    phase: Text<'a>,
    call_id: Text<'a>,
    name: Text<'a>,
    arguments: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Content<'a> {
    #[serde(borrow)]
    r#type: Text<'a>,
    text: Text<'a>,
    refusal: Text<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Response<'a> {
    #[serde(borrow)]
    status: Text<'a>,
    output: Option<Vec<&'a RawValue>>,
    usage: Option<OpenAiUsage>,
    error: Option<&'a RawValue>,
    incomplete_details: Option<Incomplete<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Incomplete<'a> {
    #[serde(borrow)]
    reason: Text<'a>,
}
