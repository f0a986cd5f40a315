//! Histories that are written into requests.

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::protocol::{ToolCall, ToolResult};

fn answer(conversation: &mut Conversation, parts: Vec<Part>, content: &str) {
    let result = |call: &ToolCall| ToolResult {
        call_id: call.id.clone(),
        content: content.into(),
        is_error: content.is_empty(),
    };
    let results: Vec<_> = Part::calls_of(&parts).map(result).collect();
    conversation.push(Message::Assistant(parts));
    conversation.push(match results.is_empty() {
        true => Message::User(content.into()),
        false => Message::Results(results),
    });
}

/// The request after the reply in `events` has been archived and loaded again. Another model is
/// sent nothing of it that says `SIGNED`.
fn after_restart(api: Api, events: Vec<Value>) -> Value {
    let parts = read_whole(api, &sse(events)).unwrap().parts;
    let parts = serde_json::from_str(&serde_json::to_string(&parts).unwrap()).unwrap();
    let mut conversation = Conversation::new("Go.");
    answer(&mut conversation, parts, "Done.");
    let other = conversation.json(api, &model(api, "other")).to_string();
    assert!(!other.contains("SIGNED"), "{other}");
    conversation.encoded = Encoded::default();
    conversation.json(api, &model(api, "m"))
}

#[test]
fn thinking_blocks_go_back_unchanged() {
    let start = |index: u8, block: &Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta = |index: u8, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let redacted = json!({"type": "redacted_thinking", "data": "SIGNED+/="});
    let call = json!({"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}});
    let body = after_restart(
        Api::Messages,
        vec![
            start(
                0,
                &json!({"type": "thinking", "thinking": "", "signature": ""}),
            ),
            delta(0, json!({"type": "thinking_delta", "thinking": " Hm,\n"})),
            delta(0, json!({"type": "thinking_delta", "thinking": "\"é\" "})),
            delta(
                0,
                json!({"type": "signature_delta", "signature": "SIGNED=="}),
            ),
            start(1, &redacted),
            start(2, &call),
            json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}),
            json!({"type": "message_stop"}),
        ],
    );
    let thinking = json!({"type": "thinking", "thinking": " Hm,\n\"é\" ", "signature": "SIGNED=="});
    assert_eq!(
        body["messages"][1]["content"],
        json!([thinking, redacted, call])
    );
    assert_eq!(body["cache_control"]["type"], "ephemeral");
    assert_eq!(body["system"][0]["cache_control"]["type"], "ephemeral");
}

#[test]
fn reasoning_items_and_phases_go_back_unchanged() {
    let text = json!([{"type": "output_text", "text": "Looking.", "annotations": []}]);
    let items = [
        json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"}),
        json!({"type": "message", "id": "msg_SIGNED", "role": "assistant", "status": "completed", "phase": "commentary", "content": text}),
        json!({"type": "function_call", "id": "fc_SIGNED", "call_id": "call_1", "name": "read", "arguments": "{}"}),
    ];
    let mut events: Vec<_> = (items.iter())
        .map(|item| json!({"type": "response.output_item.done", "item": item}))
        .collect();
    events.push(json!({"type": "response.completed", "response": {"output": items}}));
    let body = after_restart(Api::Responses, events);
    assert_eq!(body["input"].as_array().unwrap()[1..4], items);
    assert_eq!(body["store"], false);
    assert_eq!(body["include"], json!(["reasoning.encrypted_content"]));
    assert_eq!(body["tools"][0]["strict"], false);
}

#[test]
fn chat_reasoning_and_signatures_go_back_unchanged() {
    let extra = json!({"google": {"thought_signature": "SIGNED"}});
    let function = json!({"name": "read", "arguments": "{}"});
    let call = json!({"type": "function", "id": "c", "function": function, "extra_content": extra});
    let detail = |text: &str, signature: Value| json!({"type": "reasoning.text", "index": 0, "text": text, "signature": signature});
    let encrypted = json!({"type": "reasoning.encrypted", "index": 0, "data": "SIGNED"});
    let block = |text: &str, signature: &str| json!({"type": "thinking", "thinking": text, "signature": signature});
    let deltas = [
        json!({"thinking_blocks": [block("One", "")]}),
        json!({"thinking_blocks": [block(", two", ""), block("", "SIGNED")]}),
        json!({"reasoning_content": "SIGNED ", "reasoning": "One", "reasoning_details": [detail("One", json!(null))]}),
        json!({"reasoning_content": "twice", "reasoning_details": [detail(", two", json!(""))]}),
        json!({"reasoning_details": [detail("", json!("SIGNED")), encrypted, encrypted]}),
        json!({"tool_calls": [call], "extra_content": extra}),
    ];
    let mut events = deltas
        .map(|delta| json!({"choices": [{"delta": delta}]}))
        .to_vec();
    events.push(json!({"choices": [{"finish_reason": "tool_calls"}]}));
    let expected = json!({
        "role": "assistant",
        "content": null,
        "reasoning_content": "SIGNED twice",
        "reasoning_details": [detail("One, two", json!("SIGNED")), encrypted, encrypted],
        "thinking_blocks": [block("One, two", "SIGNED")],
        "extra_content": extra,
        "tool_calls": [call],
    });
    assert_eq!(
        after_restart(Api::ChatCompletions, events)["messages"][2],
        expected
    );
}

fn first_request(api: Api, model: &ProviderModel, thinking: Option<Thinking>) -> Value {
    let mut conversation = Conversation::new("Go.");
    conversation.thinking = thinking;
    conversation.json(api, model)
}

#[test]
fn effort_is_the_nearest_that_the_model_has() {
    use Thinking::*;
    for (id, wanted, effort) in [
        ("gpt-6.2-sol", None, None),
        ("gpt-6.2-sol", Some(Off), Some("low")),
        ("gpt-6.2-sol", Some(Max), Some("max")),
        ("gpt-5.5-2026-04-23", Some(Off), Some("none")),
        ("gpt-5.5", Some(Minimal), Some("low")),
        ("gpt-5.5", Some(Max), Some("xhigh")),
        ("gpt-4o", Some(High), None),
        ("gemini-3.5-flash-lite", Some(Off), Some("minimal")),
        ("unknown", Some(Off), None),
        ("unknown", Some(XHigh), Some("high")),
    ] {
        let request = |api| first_request(api, &model(api, id), wanted);
        assert_eq!(
            request(Api::ChatCompletions)["reasoning_effort"],
            json!(effort),
            "{id}"
        );
        assert_eq!(
            request(Api::Responses)["reasoning"]["effort"],
            json!(effort),
            "{id}"
        );
    }
}

#[test]
fn claude_is_asked_to_think_in_its_own_way() {
    use Thinking::*;
    let api = Api::Messages;
    let claude = |id| model(api, id);
    for (model, wanted, kind, budget, effort) in [
        (
            claude("claude-opus-5-6"),
            Off,
            Some("adaptive"),
            None,
            Some("low"),
        ),
        (
            claude("claude-haiku-5-5"),
            Off,
            Some("disabled"),
            None,
            None,
        ),
        (
            claude("claude-sonnet-4-6"),
            XHigh,
            Some("adaptive"),
            None,
            Some("max"),
        ),
        (
            claude("claude-opus-9"),
            High,
            Some("adaptive"),
            None,
            Some("high"),
        ),
        (
            claude("claude-haiku-4-5-20251001"),
            Medium,
            Some("enabled"),
            Some(8192),
            None,
        ),
        (
            claude("claude-haiku-4-5").max_tokens(2000),
            Max,
            Some("enabled"),
            Some(1500),
            None,
        ),
        (
            claude("claude-haiku-4-5").max_tokens(1000),
            Max,
            None,
            None,
            None,
        ),
        (claude("unknown"), High, Some("enabled"), Some(12_288), None),
        (
            claude("unknown").thinking_levels([]),
            High,
            None,
            None,
            None,
        ),
    ] {
        let body = first_request(api, &model, Some(wanted));
        let thinking = &body["thinking"];
        let sent = json!([
            thinking["type"],
            thinking["budget_tokens"],
            body["output_config"]["effort"]
        ]);
        assert_eq!(sent, json!([kind, budget, effort]), "{model:?}");
    }
}

#[test]
fn each_server_gets_only_fields_that_it_takes() {
    let api = Api::ChatCompletions;
    let extras = |model: ProviderModel| {
        let usual = ["model", "stream", "stream_options", "tools", "messages"];
        let body = first_request(api, &model, None);
        let keys = body
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| !usual.contains(&key.as_str()));
        let mut keys: Vec<_> = keys.cloned().collect();
        keys.sort();
        keys.join(" ")
    };
    assert_eq!(extras(Provider::gemini("k").model("gemini-4-argon")), "");
    assert_eq!(extras(model(api, "qwen3").max_tokens(9)), "max_tokens");
    assert_eq!(
        extras(model(api, "gpt-5.5").max_tokens(9)),
        "max_completion_tokens prompt_cache_key"
    );
    assert_eq!(
        extras(Provider::openrouter("k").model("anthropic/claude-opus-5.6")),
        "cache_control"
    );
}

#[test]
fn a_body_grows_in_place() {
    let api = Api::ChatCompletions;
    let model = model(api, "m");
    let mut conversation = Conversation::new(&"long ".repeat(1000));
    let mut next = || {
        answer(&mut conversation, vec![Part::Text("Yes?".into())], "More.");
        conversation.body(api, &model).as_ptr()
    };
    next();
    assert_eq!(next(), next());
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof![
        Just(String::new()),
        "[ \n\t]{1,2}",
        "[a-z\\[\"\\\\é🗼\u{0}]{1,6}"
    ]
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Call(String, &'static str),
    Reasoning,
    Corrupt,
}

fn piece() -> impl Strategy<Value = Piece> {
    let arguments = &[
        "{}",
        r#" {"a": [1]} "#,
        "",
        "{\"cut",
        "[]",
        "null",
        "{}{}",
        r#"{"a":"\ud800"}"#,
    ][..];
    prop_oneof![
        text().prop_map(Piece::Text),
        (text(), select(arguments)).prop_map(|(name, json)| Piece::Call(name, json)),
        Just(Piece::Reasoning),
        Just(Piece::Corrupt),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_history_is_accepted_and_extends_the_request_before(
        api in select(&APIS[..]),
        prompt in text(),
        has_tools: bool,
        turns in vec((vec(piece(), 1..5), text(), vec(text(), 0..3)), 1..4),
    ) {
        let model = model(api, "m");
        let reasoning = match api {
            Api::ChatCompletions => json!({"reasoning_content": "Hm."}),
            Api::Responses => json!({"type": "reasoning", "encrypted_content": "x"}),
            Api::Messages => json!({"type": "thinking", "thinking": "", "signature": "x"}),
        };
        let mut conversation = Conversation::new(&prompt);
        conversation.tools.truncate(has_tools.into());
        let mut before = conversation.body(api, &model);
        for (turn, (pieces, content, steers)) in turns.into_iter().enumerate() {
            let part = |(at, piece)| match piece {
                Piece::Text(text) => Part::Text(text),
                Piece::Reasoning => Part::Opaque(model.profile.opaque(&reasoning)),
                Piece::Corrupt => Part::Opaque(model.profile.opaque("{\"cut")),
                Piece::Call(name, json) => {
                    let id = format!("functions.f:{turn}.{at}");
                    Part::Call(ToolCall { id, name, arguments: json.into(), opaque: None })
                }
            };
            answer(&mut conversation, pieces.into_iter().enumerate().map(part).collect(), &content);
            steers.into_iter().for_each(|text| conversation.push(Message::User(text.into())));

            let body = conversation.body(api, &model);
            let prefix = before.strip_suffix(b"]}").unwrap();
            prop_assert!(body.starts_with(prefix));
            prop_assert_eq!(&conversation.body(api, &model), &body, "a retry");
            conversation.encoded = Encoded::default();
            prop_assert_eq!(&conversation.body(api, &model), &body, "after a restart");
            conversation.json(api, &model);
            before = body;
        }
    }
}
