//! What each complaint of a server comes to.

use std::time::{Duration, SystemTime};

use super::{
    server::{Answer, Server},
    *,
};

async fn failure(api: Api, answer: Answer) -> ModelError {
    let server = Server::start(api, [answer]).await;
    ask(&server.provider().model("m")).await.unwrap_err()
}

fn kind(error: &ModelError) -> &str {
    match error {
        ModelError::Transient { .. } => "transient",
        ModelError::Overflow(_) => "overflow",
        ModelError::Fatal(_) => "fatal",
    }
}

fn error(code: &str, message: &str) -> String {
    json!({"error": {"type": code, "code": code, "message": message}}).to_string()
}

#[tokio::test]
async fn statuses_are_classified() {
    let gemini = |message| json!([{"error": {"code": 400, "message": message}}]).to_string();
    let llama = String::from_utf8(data_file("overflow_400.json")).unwrap();
    let page = "<html><title>Bad gateway</title><p>context length</p></html>";
    #[rustfmt::skip]
    let cases = [
        (408, String::new(), "transient", "HTTP 408"),
        (409, String::new(), "transient", "HTTP 409"),
        (429, error("rate_limit_error", "Slow down."), "transient", "Slow down."),
        (429, gemini("You exceeded your current quota, check your billing."), "transient", "quota"),
        (429, error("", "The input token count per minute is too high."), "transient", "minute"),
        (503, error("", "No replica has this context length."), "transient", "replica"),
        (529, error("overloaded_error", "Overloaded"), "transient", "Overloaded"),
        (502, page.into(), "transient", "an HTML page (Bad gateway)"),
        (200, page.into(), "transient", "check the base URL"),
        (200, r#"{"choices":[]}"#.into(), "transient", "not a stream"),
        (200, String::new(), "transient", "empty"),
        (500, "long ".repeat(100_000), "transient", "long long"),
        (401, String::new(), "fatal", "set a valid one"),
        (400, gemini("API key not valid."), "fatal", "set a valid one"),
        (200, error("invalid_api_key", "No."), "fatal", "set a valid one"),
        (429, error("insufficient_quota", "No."), "fatal", "used up"),
        (400, error("invalid_request_error", "Your credit balance is too low."), "fatal", "used up"),
        (402, String::new(), "fatal", "used up"),
        (403, page.into(), "fatal", "access was denied"),
        (404, error("model_not_found", "No."), "fatal", "; check the model's id"),
        (404, String::new(), "fatal", "not found at http://127.0.0.1:"),
        (400, error("invalid_request_error", "Unknown field."), "fatal", "Unknown field."),
        (400, llama, "overflow", "5021 tokens"),
        (400, error("context_length_exceeded", "Too much."), "overflow", "Too much."),
        (400, error("invalid_request_error", "prompt is too long: 9 > 8"), "overflow", "9 > 8"),
        (400, gemini("The input token count (9) exceeds the maximum"), "overflow", "(9)"),
        (413, page.into(), "overflow", "HTTP 413"),
    ];
    for api in APIS {
        for (status, body, expected, words) in &cases {
            let error = failure(api, Answer::status(*status, "", body)).await;
            let shown = error.to_string();
            assert_eq!(kind(&error), *expected, "{shown}");
            assert!(
                shown.starts_with("test/m: ") && shown.contains(words),
                "{shown}"
            );
            assert!(shown.len() < 1100);
        }
    }
}

#[tokio::test]
async fn the_server_may_say_when_and_whether_to_retry() {
    let wait = async |headers: &str| match failure(Api::Messages, Answer::status(429, headers, ""))
        .await
    {
        ModelError::Transient { retry_after, .. } => retry_after,
        other => panic!("{other}"),
    };
    for (headers, millis) in [
        ("retry-after: 3\r\n", Some(3000)),
        ("retry-after: 0.5\r\n", Some(500)),
        ("retry-after: 3\r\nretry-after-ms: 250\r\n", Some(250)),
        ("retry-after: Sun, 06 Nov 1994 08:49:37 GMT\r\n", Some(0)),
        ("retry-after: -1\r\n", None),
        ("retry-after: NaN\r\n", None),
        ("retry-after: 1e400\r\n", None),
        ("", None),
    ] {
        assert_eq!(
            wait(headers).await,
            millis.map(Duration::from_millis),
            "{headers}"
        );
    }
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_hours(2));
    assert!(wait(&format!("retry-after: {date}\r\n")).await > Some(Duration::from_hours(1)));

    let limit = error("", "Per-minute usage limit reached.");
    let soon = Answer::status(429, "retry-after: 1\r\n", &limit);
    assert_eq!(kind(&failure(Api::Messages, soon).await), "transient");

    let never = Answer::status(500, "x-should-retry: false\r\n", "");
    assert_eq!(kind(&failure(Api::Messages, never).await), "fatal");
}

#[test]
fn an_error_inside_a_stream_breaks_it() {
    for api in APIS {
        let whole = String::from_utf8(recording(api, "text")).unwrap();
        let (start, rest) = whole.split_once("\n\n").unwrap();
        for (code, expected) in [
            ("overloaded_error", "transient"),
            ("context_length_exceeded", "overflow"),
            ("insufficient_quota", "fatal"),
            ("bio_policy", "fatal"),
        ] {
            for name in ["", "event: error\n"] {
                let body = format!("{start}\n\n{name}data: {}\n\n{rest}", error(code, "Oh."));
                let error = read_whole(api, body.as_bytes()).unwrap_err();
                assert_eq!(kind(&error), expected, "{api} {code}");
                assert!(error.to_string().contains("Oh."));
            }
        }
        let body = format!("{start}\n\ndata: {{\"cut\n\n{rest}");
        assert_eq!(
            kind(&read_whole(api, body.as_bytes()).unwrap_err()),
            "transient"
        );
    }
}

#[test]
fn only_a_good_reason_is_a_finish() {
    let chat = |delta: Value, reason: Value| {
        let body = sse([json!({"choices": [{"delta": delta, "finish_reason": reason}]})]);
        (
            Api::ChatCompletions,
            [&body[..], b"data: [DONE]\n\n"].concat(),
        )
    };
    let messages = |reason: Value| {
        let delta = json!({"type": "message_delta", "delta": {"stop_reason": reason}});
        (Api::Messages, sse([delta, json!({"type": "message_stop"})]))
    };
    let responses = |kind: &str, response: Value| {
        let begun =
            json!({"type": "response.output_item.added", "item": {"type": "function_call"}});
        let begun = response.get("begun").map(|_| begun);
        (
            Api::Responses,
            sse(begun
                .into_iter()
                .chain([json!({"type": kind, "response": response})])),
        )
    };
    let refusal = json!([{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]);
    let filtered = json!({"incomplete_details": {"reason": "content_filter"}});
    #[rustfmt::skip]
    let cases = [
        (chat(json!({"content": "Hi"}), json!("content_filter")), "fatal"),
        (chat(json!({"refusal": "No."}), json!("stop")), "fatal"),
        (chat(json!({"content": "Hi"}), json!("error")), "transient"),
        (chat(json!({"content": "Hi"}), json!(null)), "transient"),
        (messages(json!("refusal")), "fatal"),
        (messages(json!("pause_turn")), "transient"),
        (messages(json!("model_context_window_exceeded")), "overflow"),
        (messages(json!(null)), "transient"),
        (responses("response.completed", json!({"output": refusal})), "fatal"),
        (responses("response.completed", json!({"begun": true})), "transient"),
        (responses("response.incomplete", filtered), "fatal"),
        (responses("response.failed", json!({"error": {"code": "server_error"}})), "transient"),
    ];
    for ((api, body), expected) in cases {
        let shown = String::from_utf8_lossy(&body);
        assert_eq!(
            kind(&read_whole(api, &body).expect_err(&shown)),
            expected,
            "{shown}"
        );
    }
}

#[test]
fn input_without_end_is_refused_at_its_limit() {
    let much = "x".repeat(1 << 20);
    let endless = |api, start: &[u8], again: &[u8]| {
        let chunks = std::iter::once(start).chain(std::iter::repeat(again));
        match read(api, &model(api, "m"), chunks).0 {
            Err(ModelError::Fatal(why)) => why,
            other => panic!("{other:?}"),
        }
    };
    let block = sse([json!({"type": "content_block_start", "content_block": {"type": "text"}})]);
    for (api, start, delta) in [
        (
            Api::ChatCompletions,
            &[][..],
            json!({"choices": [{"delta": {"reasoning": much}}]}),
        ),
        (
            Api::Responses,
            &[],
            json!({"type": "response.output_text.delta", "delta": much}),
        ),
        (
            Api::Messages,
            &block,
            json!({"type": "content_block_delta", "delta": {"text": much}}),
        ),
    ] {
        assert!(endless(api, start, &sse([delta])).contains("reply is larger than 16 MiB"));
    }
    let api = Api::Messages;
    assert!(endless(api, b"data: ", much.as_bytes()).contains("event is larger than 16 MiB"));
    assert!(endless(api, b":", much.as_bytes()).contains("stream is larger than 256 MiB"));
    assert!(endless(api, b"", &block).contains("more than 4096 parts"));
}
