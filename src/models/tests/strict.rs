//! What the hosted APIs refuse in a request.

use serde_json::Value;

use crate::models::Api;

type Verdict = Result<(), &'static str>;

fn need(condition: bool, complaint: &'static str) -> Verdict {
    condition.then_some(()).ok_or(complaint)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn has_text(value: &Value) -> bool {
    value.as_str().is_some_and(|text| !text.trim().is_empty())
}

fn is_identifier(value: &Value) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    value
        .as_str()
        .is_some_and(|it| (1..=64).contains(&it.len()) && it.chars().all(allowed))
}

fn function(call: &Value) -> Verdict {
    need(is_identifier(&call["name"]), "a bad tool name")?;
    let arguments = serde_json::from_str::<Value>(call["arguments"].as_str().unwrap_or_default());
    need(
        arguments.is_ok_and(|it| it.is_object()),
        "arguments are no object",
    )
}

/// The calls that have no result yet.
#[derive(Default)]
struct Open<'a>(Vec<&'a Value>);

impl Open<'_> {
    fn answer(&mut self, id: &Value, content: &Value) -> Verdict {
        let at = self.0.iter().position(|open| *open == id);
        self.0.remove(at.ok_or("a result without a call")?);
        need(has_text(content), "an empty result")
    }

    fn none(&self) -> Verdict {
        need(self.0.is_empty(), "a call without a result")
    }
}

pub fn check(api: Api, body: &Value) -> Verdict {
    need(
        has_text(&body["model"]) && body["stream"] == true,
        "no model or no stream",
    )?;
    need(
        body.get("tools").is_none_or(|it| !items(it).is_empty()),
        "an empty list of tools",
    )?;
    let mut open = Open::default();
    match api {
        Api::ChatCompletions => chat(body, &mut open),
        Api::Responses => responses(body, &mut open),
        Api::Messages => messages(body, &mut open),
    }?;
    open.none()
}

fn chat<'a>(body: &'a Value, open: &mut Open<'a>) -> Verdict {
    for message in items(&body["messages"]) {
        if message["role"] == "tool" {
            open.answer(&message["tool_call_id"], &message["content"])?;
            continue;
        }
        open.none()?;
        let calls = items(&message["tool_calls"]);
        need(
            has_text(&message["content"])
                || !items(&message["content"]).is_empty()
                || !calls.is_empty(),
            "an empty message",
        )?;
        need(
            message.get("tool_calls").is_none() || !calls.is_empty(),
            "an empty list of calls",
        )?;
        for call in calls {
            function(&call["function"])?;
            open.0.push(&call["id"]);
        }
    }
    Ok(())
}

fn responses<'a>(body: &'a Value, open: &mut Open<'a>) -> Verdict {
    let input = items(&body["input"]);
    for (at, item) in input.iter().enumerate() {
        match item["type"].as_str() {
            Some("function_call") => {
                function(item)?;
                open.0.push(&item["call_id"]);
            }
            Some("function_call_output") => open.answer(&item["call_id"], &item["output"])?,
            Some("reasoning") => {
                need(
                    has_text(&item["encrypted_content"]),
                    "reasoning that was not stored",
                )?;
                let led_to = |next: &Value| next["role"] != "user" && next.get("output").is_none();
                need(
                    input.get(at + 1).is_some_and(led_to),
                    "reasoning without its item",
                )?;
            }
            _ if item["role"] == "user" => open.none()?,
            _ => need(item["role"] == "assistant", "an unknown item")?,
        }
    }
    Ok(())
}

fn messages<'a>(body: &'a Value, open: &mut Open<'a>) -> Verdict {
    let limit = body["max_tokens"].as_u64().ok_or("no max_tokens")?;
    let budget = body["thinking"]["budget_tokens"].as_u64();
    need(
        budget.is_none_or(|it| (1024..limit).contains(&it)),
        "a bad thinking budget",
    )?;
    for message in items(&body["messages"]) {
        let blocks = items(&message["content"]);
        let last = blocks.last().ok_or("an empty message")?;
        need(
            last["type"] != "thinking",
            "a message that ends in thinking",
        )?;
        if last["type"] != "tool_result" {
            open.none()?;
        }
        for block in blocks {
            match block["type"].as_str() {
                Some("text") => need(has_text(&block["text"]), "a blank text block")?,
                Some("tool_result") => open.answer(&block["tool_use_id"], &block["content"])?,
                Some("tool_use") => {
                    let named = is_identifier(&block["id"]) && is_identifier(&block["name"]);
                    need(named && block["input"].is_object(), "a bad tool_use block")?;
                    open.0.push(&block["id"]);
                }
                Some("thinking") => need(has_text(&block["signature"]), "unsigned thinking")?,
                kind => need(kind == Some("redacted_thinking"), "an unknown block")?,
            }
        }
    }
    Ok(())
}
