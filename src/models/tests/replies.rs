//! Streams that are read into replies.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use super::*;

const RECORDINGS: [&str; 4] = ["text", "tool_auto", "length", "tool_length"];

#[test]
fn recordings_read_the_same_in_every_format() {
    for api in APIS {
        let model = model(api, "m");
        let (reply, heard) = read(api, &model, [&*recording(api, "text")]);
        let reply = reply.unwrap();
        assert_eq!(heard.text, "The capital of France is Paris.");
        assert_eq!(
            (Part::text_of(&reply.parts), reply.truncated),
            (heard.text, false)
        );
        let Usage {
            input,
            output,
            cache_read,
            ..
        } = heard.usage;
        assert_eq!((input + cache_read, output), (27, 8));
        assert!(cache_read > 0);

        let reply = read_whole(api, &recording(api, "tool_auto")).unwrap();
        assert_eq!(calls(&reply), [("read", r#"{"path": "notes.txt"}"#)]);
        assert!(!reply.truncated);
    }
}

#[test]
fn cut_recordings_are_truncated() {
    for api in APIS {
        assert!(
            read_whole(api, &recording(api, "tool_length"))
                .unwrap()
                .truncated
        );
        // Over Responses only the token count gives this one away.
        let models = [
            model(api, "m").max_tokens(3),
            model(api, "m").context_window(28),
        ];
        for model in models {
            let reply = read(api, &model, [&*recording(api, "length")]).0.unwrap();
            assert_eq!(
                (&*Part::text_of(&reply.parts), reply.truncated),
                ("In the year", true)
            );
        }
    }
    let cut = json!({"incomplete_details": {"reason": "max_output_tokens"}});
    let body = sse([json!({"type": "response.incomplete", "response": cut})]);
    assert!(read_whole(Api::Responses, &body).unwrap().truncated);
}

#[test]
fn a_stream_cut_at_any_byte_is_broken() {
    for api in APIS {
        let (model, body) = (model(api, "m"), recording(api, "tool_length"));
        let text = std::str::from_utf8(&body).unwrap();
        let closing = text
            .rfind(r#""finish_reason":"length""#)
            .unwrap_or(text.len() - 2);
        let whole_at = closing + text[closing..].find("\n\n").unwrap() + 2;
        let whole = read_whole(api, &body);
        for end in 0..body.len() {
            let outcome = read(api, &model, [&body[..end]]).0;
            match end < whole_at {
                true => assert!(
                    matches!(outcome, Err(ModelError::Transient { .. })),
                    "{api} {end}"
                ),
                false => assert_eq!(outcome, whole),
            }
        }
    }
}

#[test]
fn unknown_events_comments_and_line_ends_change_nothing() {
    let noise = concat!(
        "\n\n: comment\n\nevent: ping\ndata: not JSON\n\ndata:\n\n",
        "event: new\ndata: {\"type\":\"new\",\"delta\":[1],\"item\":2,\"message\":3}\n\n",
    );
    for api in APIS {
        let clean = String::from_utf8(recording(api, "tool_auto")).unwrap();
        let noisy = format!(
            "\u{feff}{}",
            clean.replace("\n\n", noise).replace('\n', "\r\n")
        );
        let expected = read_whole(api, clean.as_bytes()).unwrap();
        assert_eq!(read_whole(api, noisy.as_bytes()), Ok(expected));
    }
}

fn chat(deltas: impl IntoIterator<Item = Value>) -> Vec<u8> {
    let chunks = deltas
        .into_iter()
        .map(|delta| json!({"choices": [{"delta": delta}]}));
    sse(chunks.chain([json!({"choices": [{"finish_reason": "stop"}]})]))
}

fn fragment(index: Option<usize>, id: &str, name: &str, arguments: impl Into<Value>) -> Value {
    let function = json!({"name": name, "arguments": arguments.into()});
    json!({"tool_calls": [{"index": index, "id": id, "function": function}]})
}

#[test]
fn odd_fragments_give_each_call_once() {
    let (zero, one) = (Some(0), Some(1));
    let (a, b) = (r#"{"n":1}"#, r#"{"n":2}"#);
    #[rustfmt::skip]
    let cases = [
        ("interleaved", vec![(zero, "x", "f", r#"{"n""#), (one, "y", "f", r#"{"n""#), (zero, "", "", ":1}"), (one, "", "", ":2}")], vec![("f", a), ("f", b)]),
        ("interleaved by id", vec![(None, "x", "f", r#"{"n""#), (None, "y", "f", r#"{"n""#), (None, "x", "", ":1}"), (None, "y", "", ":2}")], vec![("f", a), ("f", b)]),
        ("a new id for each fragment", vec![(zero, "x", "f", r#"{"n""#), (zero, "y", "", ":1}"), (zero, "z", "", "")], vec![("f", a)]),
        ("a name in pieces", vec![(zero, "x", "re", ""), (zero, "", "ad", a)], vec![("read", a)]),
        ("sent again whole", vec![(zero, "x", "f", a), (zero, "x", "f", a)], vec![("f", a)]),
        ("named again at the end", vec![(zero, "x", "f", a), (zero, "x", "f", "")], vec![("f", a)]),
        ("twins without ids", vec![(None, "", "f", a), (None, "", "f", a)], vec![("f", a), ("f", a)]),
        ("no arguments", vec![(zero, "x", "f", ""), (zero, "y", "f", "")], vec![("f", "{}"), ("f", "{}")]),
        ("invalid arguments", vec![(zero, "x", "f", "{oops")], vec![("f", "{oops")]),
        ("a huge index", vec![(Some(1 << 60), "x", "f", a)], vec![("f", a)]),
    ];
    for (case, fragments, expected) in cases {
        let deltas = fragments
            .into_iter()
            .map(|(index, id, name, json)| fragment(index, id, name, json));
        let reply = read_whole(Api::ChatCompletions, &chat(deltas)).unwrap();
        assert_eq!(calls(&reply), expected, "{case}");
    }
}

#[test]
fn arguments_may_be_an_object() {
    let input = json!({"n": 1});
    let item = json!({"type": "function_call", "name": "f", "arguments": input});
    let block = json!({"type": "tool_use", "name": "f", "input": input});
    let bodies = [
        chat([fragment(None, "", "f", input)]),
        sse([json!({"type": "response.completed", "response": {"output": [item]}})]),
        sse([
            json!({"type": "content_block_start", "content_block": block}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
            json!({"type": "message_stop"}),
        ]),
    ];
    for (api, body) in APIS.into_iter().zip(bodies) {
        assert_eq!(
            calls(&read_whole(api, &body).unwrap()),
            [("f", r#"{"n":1}"#)]
        );
    }
}

#[test]
fn usage_is_counted_the_same_everywhere() {
    let details = json!({"cached_tokens": 60, "cache_write_tokens": 30});
    let responses =
        json!({"input_tokens": 100, "output_tokens": 7, "input_tokens_details": details});
    let messages = json!({"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30});
    // Gemini leaves reasoning out of the completion.
    let chat = json!({"prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 107, "prompt_tokens_details": details});
    let bodies = [
        sse([json!({"usage": chat})]),
        sse([json!({"type": "response.failed", "response": {"usage": responses}})]),
        sse([
            json!({"type": "message_start", "message": {"usage": messages}}),
            json!({"type": "message_delta", "usage": {"input_tokens": null, "output_tokens": 7}}),
        ]),
    ];
    let expected = Usage {
        input: 10,
        output: 7,
        cache_read: 60,
        cache_write: 30,
        ..Usage::default()
    };
    for (api, body) in APIS.into_iter().zip(bodies) {
        let (outcome, heard) = read(api, &model(api, "m"), [&*body]);
        assert!(
            outcome.is_err(),
            "and it counts although the request failed"
        );
        assert_eq!(heard.usage, expected, "{api}");
    }
    let api = Api::ChatCompletions;
    let body = sse([json!({"usage": {"cost": 0.25}})]);
    assert_eq!(read(api, &model(api, "m"), [&*body]).1.usage.cost, 0.25);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn where_a_stream_is_split_changes_nothing(
        api in select(&APIS[..]),
        name in select(&RECORDINGS[..]),
        size in 1..300usize,
    ) {
        let body = String::from_utf8(recording(api, name)).unwrap();
        let body = body.replace("Paris", r"Pâris \n 🗼").into_bytes();
        let model = model(api, "m");
        let whole = read(api, &model, [&*body]);
        prop_assert!(whole.0.is_ok());
        prop_assert_eq!(read(api, &model, body.chunks(size)), whole);
    }

    #[test]
    fn a_damaged_stream_fails_or_gives_the_text_that_was_heard(
        api in select(&APIS[..]),
        name in select(&RECORDINGS[..]),
        damage in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut body = recording(api, name);
        for (at, byte) in damage {
            *at.get_mut(&mut body) = byte;
        }
        if let (Ok(reply), heard) = read(api, &model(api, "m"), [&*body]) {
            prop_assert_eq!(Part::text_of(&reply.parts), heard.text);
        }
    }

    #[test]
    fn calls_in_a_row_come_out_once_however_they_are_labelled(
        wanted in vec((select(&["read", "ls"][..]), "[a-z{}\"é]{0,6}"), 1..5),
        indexes in select(&["counted", "same", "none"][..]),
        ids in select(&["distinct", "same", "none"][..]),
        labels_repeat: bool,
        size in 1..30usize,
    ) {
        let wanted: Vec<_> = (wanted.iter().enumerate())
            .map(|(n, (name, text))| (*name, json!({"n": n, "o": {"text": text}}).to_string()))
            .collect();
        let mut deltas = Vec::new();
        for (n, (name, arguments)) in wanted.iter().enumerate() {
            let index = (indexes != "none").then_some(if indexes == "same" { 0 } else { n });
            let id = match ids {
                "distinct" => format!("call_{n}"),
                "same" => "call".into(),
                _ => String::new(),
            };
            deltas.push(fragment(index, &id, name, ""));
            let (id, name) = if labels_repeat { (&*id, *name) } else { ("", "") };
            for piece in arguments.chars().collect::<Vec<_>>().chunks(size) {
                deltas.push(fragment(index, id, name, String::from_iter(piece)));
            }
        }
        let reply = read_whole(Api::ChatCompletions, &chat(deltas)).unwrap();
        let wanted: Vec<_> = wanted.iter().map(|(name, json)| (*name, &**json)).collect();
        prop_assert_eq!(calls(&reply), wanted);
    }
}
