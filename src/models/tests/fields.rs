//! The user's fields, structured output, and the host's own client.

use super::{server::*, *};
use crate::protocol::Sampling;

/// The body that a server gets, or the error in its place.
async fn sent(
    api: Api,
    make: impl Fn(&Provider) -> ProviderModel,
    sampling: Sampling,
    schema: Option<Value>,
) -> Result<Value, String> {
    let server = Server::start(api, [Answer::stream(&recording(api, "text"))]).await;
    let mut conversation = Conversation::new("Hello.");
    conversation.thinking = Some(Thinking::High);
    let mut request = conversation.request();
    (request.sampling, request.output) = (Some(&sampling), schema.as_ref());
    let reply = make(&server.provider())
        .complete(request, &mut Collector::default())
        .await;
    reply
        .map(|_| server.seen()[0].body.clone())
        .map_err(|error| error.to_string())
}

fn hosted(api: Api) -> impl Fn(&Provider) -> ProviderModel {
    move |provider| {
        provider.model(if api == Api::Messages {
            "claude-sonnet-5"
        } else {
            "gpt-5.5"
        })
    }
}

#[tokio::test]
async fn a_requests_fields_go_over_its_models_under_each_formats_names() {
    for (api, limit, stop) in [
        (Api::ChatCompletions, "max_completion_tokens", "stop"),
        (Api::Messages, "max_tokens", "stop_sequences"),
    ] {
        let own = Sampling::new()
            .temperature(1.0)
            .top_p(0.5)
            .field("seed", 1)
            .max_tokens(9);
        let tasks = Sampling::new()
            .temperature(0.2)
            .max_tokens(50)
            .stop(["END"])
            .field("seed", Value::Null);
        let body = sent(api, |it| hosted(api)(it).sampling(own.clone()), tasks, None)
            .await
            .unwrap();
        let fields =
            ["temperature", "top_p", "seed", limit, stop].map(|name| body.get(name).cloned());
        assert_eq!(
            json!(fields),
            json!([0.2, 0.5, null, 50, ["END"]]),
            "{body}"
        );
        assert_eq!(strict::check(api, &body), Ok(()));
    }
}

#[tokio::test]
async fn an_object_is_merged_with_the_runtimes_and_changes_nothing_in_it() {
    let api = Api::Responses;
    let with = |name, value| sent(api, hosted(api), Sampling::new().field(name, value), None);
    assert_eq!(
        with("max_tokens", json!(50)).await.unwrap()["max_output_tokens"],
        50
    );
    let body = with("reasoning", json!({"summary": "auto"})).await.unwrap();
    assert_eq!(
        body["reasoning"],
        json!({"effort": "high", "summary": "auto"})
    );
    for (name, value, path) in [
        ("reasoning", json!({"effort": "low"}), "`reasoning.effort`"),
        ("include", json!([]), "`include`"),
        ("stop", json!("END"), "`stop`"),
        ("input", json!("Other."), "`input`"),
    ] {
        assert!(with(name, value).await.unwrap_err().contains(path));
    }
}

#[derive(schemars::JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Verdict {
    /// Why.
    reasons: Vec<Kind>,
    late: bool,
    days: Option<u32>,
}

#[derive(schemars::JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
enum Kind {
    Lost,
    Held { by: String },
}

#[tokio::test]
async fn a_schema_goes_as_structured_output_in_the_form_that_providers_take() {
    let closed = |required: Value, properties: Value| json!({"type": "object", "additionalProperties": false, "required": required, "properties": properties});
    let held = closed(
        json!(["Held"]),
        json!({"Held": closed(json!(["by"]), json!({"by": {"type": "string"}}))}),
    );
    let kinds = json!({"anyOf": [{"type": "string", "enum": ["Lost"]}, held]});
    let strict = closed(
        json!(["reasons", "late", "days"]),
        json!({
            "reasons": {"type": "array", "description": "Why.", "items": kinds},
            "late": {"type": "boolean"},
            "days": {"type": ["integer", "null"]},
        }),
    );
    let schema = Value::from(schemars::schema_for!(Verdict));
    for (api, at) in [
        (Api::ChatCompletions, "/response_format/json_schema/schema"),
        (Api::Responses, "/text/format/schema"),
        (Api::Messages, "/output_config/format/schema"),
    ] {
        let body = sent(api, hosted(api), Sampling::new(), Some(schema.clone()))
            .await
            .unwrap();
        assert_eq!(body.pointer(at), Some(&strict), "{body}");
        // Any other server would keep its model from calling the tools.
        let body = sent(
            api,
            |it| it.model("local"),
            Sampling::new(),
            Some(schema.clone()),
        )
        .await
        .unwrap();
        assert_eq!(body.pointer(at), None);
    }
    let text = chat_body(&schema);
    assert!(
        ["reasons", "late", "days"]
            .map(|it| text.find(&format!("\"{it}\":")).unwrap())
            .is_sorted(),
        "{text}"
    );
}

fn chat_body(schema: &Value) -> String {
    let (model, mut conversation) = (
        model(Api::ChatCompletions, "m"),
        Conversation::new("Hello."),
    );
    let body = wire::encode::<Chat>(&model.profile, &mut conversation.request(), Some(schema));
    String::from_utf8(body.unwrap().into()).unwrap()
}

#[test]
fn a_schema_that_cannot_be_put_so_is_left_to_the_prompt() {
    let with = |property: Value| json!({"type": "object", "required": ["a"], "properties": {"a": property}});
    assert!(chat_body(&with(json!({"type": "string"}))).contains("response_format"));
    for schema in [
        json!({"type": "array", "items": {"type": "string"}}),
        json!({"type": "object", "properties": {"optional": {"type": "string"}}}),
        with(json!({"$ref": "#"})),
        with(json!(true)),
        with(json!({"type": "object", "additionalProperties": {"type": "string"}})),
        with(json!({"type": "array", "prefixItems": [{"type": "string"}]})),
    ] {
        assert!(!chat_body(&schema).contains("response_format"), "{schema}");
    }
}

#[tokio::test]
async fn a_schema_that_the_server_refuses_is_not_sent_again() {
    let api = Api::ChatCompletions;
    let refusal = Answer::status(
        400,
        "",
        r#"{"error": {"message": "response_format is not supported"}}"#,
    );
    let server = Server::start(api, [refusal, Answer::stream(&recording(api, "text"))]).await;
    let (model, schema) = (
        server.provider().model("m"),
        schemars::schema_for!(Verdict).into(),
    );
    let (place, messages, mut encoded) = (
        Place::new("a"),
        [Message::user("Hi.").into()],
        Encoded::default(),
    );
    let mut ask = async || {
        let mut request = Request::new(&place, "", &messages);
        request.output = Some(&schema);
        model
            .complete(request.continuing(&mut encoded), &mut Collector::default())
            .await
    };
    assert!(matches!(ask().await, Err(ModelError::Transient { .. })));
    ask().await.unwrap();
    let has_schema = server
        .seen()
        .into_iter()
        .map(|it| it.body.get("response_format").is_some());
    assert_eq!(Vec::from_iter(has_schema), [true, false]);
}

#[tokio::test]
async fn the_hosts_client_sends_the_request() {
    let api = Api::ChatCompletions;
    let server = Server::start(api, [Answer::stream(&recording(api, "text"))]).await;
    let client = reqwest::Client::builder()
        .no_proxy()
        .user_agent("the-host")
        .build()
        .unwrap();
    ask(&server.provider().client(client).model("m"))
        .await
        .unwrap();
    assert!(server.seen()[0].head.contains("the-host"));
}

#[test]
fn reasoning_is_told_apart_from_text_on_each_api() {
    let chat = json!({"choices": [{"delta": {"reasoning_content": "Hm.", "reasoning": "Hm."}}]});
    let responses = json!({"type": "response.reasoning_summary_text.delta", "delta": "Hm."});
    let messages = [
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm."}}),
    ];
    for (api, body) in APIS
        .into_iter()
        .zip([sse([chat]), sse([responses]), sse(messages)])
    {
        let heard = read(api, &model(api, "m"), [&body[..]]).1;
        assert_eq!((&*heard.reasoning, &*heard.text), ("Hm.", ""));
    }
}
