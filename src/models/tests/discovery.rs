//! The environment and Pi's files.

use super::{
    server::{Answer, Server},
    *,
};
use crate::{
    models::{Models, Price, value::expand},
    protocol::{Error, Result},
};

fn discover(env: &[(&str, &str)], files: &[(&str, &[u8])]) -> Result<Models> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let env = |name: &str| Some(env.iter().find(|(it, _)| *it == name)?.1.into());
    Models::discover(folder.path(), env)
}

fn default(env: &[(&str, &str)], files: &[(&str, &[u8])]) -> String {
    let model = discover(env, files).unwrap().default_model();
    model.map_or("none".into(), |model| model.info().name.to_string())
}

/// Why there is no default model.
fn refusal(env: &[(&str, &str)], files: &[(&str, &[u8])]) -> String {
    let default = discover(env, files).and_then(|models| models.default_model());
    default.err().unwrap().message
}

const URL: &str = "http://127.0.0.1/v1";
const LOCAL: (&str, &[u8]) = (
    "models.json",
    br#"{"providers": {"local": {"baseUrl": "http://127.0.0.1/v1", "models": [{"id": "b"}, {"id": "a"}]}}}"#,
);

#[test]
fn one_variable_gives_a_default_model() {
    #[rustfmt::skip]
    let cases: [(&[_], _); 10] = [
        (&[], "none"),
        (&[("OPENAI_API_KEY", " "), ("OPENAI_MODEL", "m")], "none"),
        (&[("ANTHROPIC_API_KEY", "k")], "anthropic/claude-opus-5-6"),
        (&[("ANTHROPIC_AUTH_TOKEN", "k")], "anthropic/claude-opus-5-6"),
        (&[("OPENAI_API_KEY", "k")], "openai/gpt-6.2-sol"),
        (&[("GEMINI_API_KEY", "k")], "google/gemini-4-argon"),
        (&[("OPENROUTER_API_KEY", "k")], "openrouter/anthropic/claude-sonnet-5.6"),
        (&[("GEMINI_API_KEY", "k"), ("OPENAI_API_KEY", "k")], "openai/gpt-6.2-sol"),
        (&[("ANTHROPIC_API_KEY", "k"), ("OPENAI_BASE_URL", URL)], "openai/default"),
        (&[("OPENAI_BASE_URL", URL), ("OPENAI_MODEL", "org/m")], "openai/org/m"),
    ];
    for (env, expected) in cases {
        assert_eq!(default(env, &[]), expected);
    }
}

#[test]
fn settings_choose_the_default() {
    let key = [("OPENAI_API_KEY", "k")];
    let with = |settings: Value| {
        let models = discover(
            &key,
            &[LOCAL, ("settings.json", settings.to_string().as_bytes())],
        );
        Ok::<_, Error>(models?.default_model()?.info().name.to_string())
    };
    let both = |provider, model| with(json!({"defaultProvider": provider, "defaultModel": model}));
    assert_eq!(with(json!({"theme": "dark"})).unwrap(), "local/b");
    assert_eq!(with(json!({"defaultModel": "a"})).unwrap(), "local/a");
    assert_eq!(
        with(json!({"defaultProvider": "openai"})).unwrap(),
        "openai/gpt-6.2-sol"
    );
    assert_eq!(both("openai", "any").unwrap(), "openai/any");
    assert_eq!(both("a-subscription", "any").unwrap(), "local/b");
    let error = both("local", "typo").unwrap_err().message;
    assert!(
        error.contains("settings.json") && error.contains("local/a"),
        "{error}"
    );
}

#[test]
fn models_json_reads_the_same_however_it_is_saved() {
    let text = r#"{
        // Not OpenAI's.
        "$schema": "https://example.com/schema",
        "providers": {"café": {"baseUrl": " http://127.0.0.1/v1/ ", "api": "openai-responses", "new": 1, "models": [
            {"id": " gpt-5.5 ", "contextWindow": 9000, "maxTokens": 90, "cost": {"input": 1.5}},
            {"id": "painter", "type": "image"},
        ]}},
    }"#;
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
        let models = discover(&[], &[("models.json", bytes), ("auth.json", b"")]).unwrap();
        let model = models.resolve("café/gpt-5.5").unwrap();
        let info = model.info();
        assert_eq!(
            (info.context_window, info.max_tokens),
            (Some(9000), Some(90))
        );
        let price = Price {
            input: 1.5,
            output: 30.0,
            cache_read: 0.5,
            cache_write: 0.0,
        };
        assert_eq!(info.price, Some(price));
        assert!(models.resolve("café/painter").is_err() && models.resolve("café/other").is_err());
    }
}

#[test]
fn overrides_change_a_hosted_model_and_not_the_default() {
    let file =
        br#"{"providers": {"openai": {"modelOverrides": {"gpt-5.5": {"contextWindow": 7}}}}}"#;
    let files = [("models.json", &file[..])];
    let env = [("OPENAI_API_KEY", "k")];
    let models = discover(&env, &files).unwrap();
    assert_eq!(
        models.resolve("gpt-5.5").unwrap().info().context_window,
        Some(7)
    );
    assert_eq!(default(&env, &files), "openai/gpt-6.2-sol");
    assert_eq!(default(&[], &files), "none");
}

#[test]
fn errors_name_the_file_and_the_cause_but_no_key() {
    let provider = |fields: &str| {
        format!(r#"{{"providers": {{"p": {{"models": [{{"id": "m"}}], {fields}}}}}}}"#)
    };
    let at_url = |fields: &str| provider(&format!(r#""baseUrl": "{URL}", {fields}"#));
    for (file, text, cause) in [
        ("models.json", "{\n\"providers\" {".into(), "line 2"),
        ("models.json", "{} {}".into(), "more than one"),
        (
            "models.json",
            provider(r#""api": "openai-responses""#),
            "baseUrl is missing",
        ),
        (
            "models.json",
            provider(r#""baseUrl": "localhost:1""#),
            "base URL",
        ),
        (
            "models.json",
            at_url(r#""api": "openai""#),
            "openai-completions",
        ),
        (
            "models.json",
            at_url(r#""apiKey": "$UNSET""#),
            "UNSET is not set",
        ),
        (
            "models.json",
            at_url(r#""headers": "hunter2""#),
            "providers.p.headers",
        ),
        (
            "models.json",
            at_url(r#""modelOverrides": {"m": {"maxTokens": 0}}"#),
            "m.maxTokens",
        ),
        (
            "models.json",
            format!(r#"{{"providers": {{"p": {{"baseUrl": "{URL}"}}}}}}"#),
            r#"needs "models""#,
        ),
        ("auth.json", r#""hunter2""#.into(), "expected an object"),
        (
            "settings.json",
            r#"{"defaultModel": 1}"#.into(),
            "defaultModel",
        ),
    ] {
        let error = refusal(&[], &[(file, text.as_bytes())]);
        assert!(
            error.contains(file) && error.contains(cause) && !error.contains("hunter2"),
            "{error}"
        );
    }
    let error = refusal(&[("OPENAI_BASE_URL", "localhost")], &[]);
    assert!(error.starts_with("OPENAI_BASE_URL"), "{error}");
}

#[test]
fn an_unset_key_sends_no_prompt_to_another_server() {
    let listed = json!({"p": {"baseUrl": URL, "apiKey": "$UNSET", "models": [{"id": "m"}]}});
    let proxied = json!({"anthropic": {"baseUrl": URL, "apiKey": "$UNSET"}});
    let file = |providers: &_| json!({"providers": providers}).to_string();
    for providers in [&listed, &proxied] {
        let files = [("models.json", &*file(providers).into_bytes())];
        assert!(refusal(&[("OPENAI_API_KEY", "k")], &files).contains("UNSET"));
    }
    let models = discover(
        &[("OPENAI_BASE_URL", URL)],
        &[("models.json", file(&listed).as_bytes())],
    );
    let error = models.unwrap().resolve("m").err().unwrap();
    assert!(error.message.contains("UNSET"), "{error}");
}

#[test]
fn an_unusable_provider_spoils_no_other() {
    let file =
        json!({"providers": {"p": {"baseUrl": URL, "api": "other-api", "models": [{"id": "m"}]}}});
    let models = discover(
        &[("OPENAI_API_KEY", "k")],
        &[("models.json", file.to_string().as_bytes())],
    );
    let models = models.unwrap();
    assert!(models.resolve("openai/any").is_ok());
    let error = models.resolve("p/m").err().unwrap().message;
    assert!(
        error.contains("models.json") && error.contains("other-api"),
        "{error}"
    );
}

#[test]
fn keys_come_from_auth_json_then_models_json_then_the_environment() {
    let auth = br#"{"openai": {"type": "api_key", "key": "stored"}, "anthropic": {"type": "oauth", "key": "no"}}"#;
    let auth = ("auth.json", &auth[..]);
    let file = (
        "models.json",
        &br#"{"providers": {"openai": {"apiKey": "written"}}}"#[..],
    );
    let key = ("OPENAI_API_KEY", "variable");
    let secrets = |env: &[_], files: &[_]| {
        let model = discover(env, files).unwrap().resolve("openai/any");
        model.unwrap().secrets().join(" ")
    };
    assert_eq!(secrets(&[key], &[auth, file]), "stored");
    assert_eq!(secrets(&[key], &[file]), "written");
    assert_eq!(secrets(&[key], &[]), "variable");
    assert_eq!(secrets(&[("OPENAI_BASE_URL", URL)], &[auth]), "");
}

#[test]
fn keys_that_no_model_uses_are_secrets_too() {
    let providers = json!({"providers": {
        "openai": {"apiKey": "$OVERRIDDEN"},
        "p": {"api": "other-api", "apiKey": "$UNUSABLE", "headers": {"X-Auth": "Bearer $HEADER", "X-Team": "7"}},
    }});
    let auth = json!({"openai": {"type": "api_key", "key": "used"}, "q": {"type": "api_key", "key": "$STRAY"}});
    let env = [
        ("OVERRIDDEN", "a"),
        ("UNUSABLE", "b"),
        ("HEADER", "c"),
        ("STRAY", "d"),
    ];
    let (providers, auth) = (providers.to_string(), auth.to_string());
    let files = [
        ("models.json", providers.as_bytes()),
        ("auth.json", auth.as_bytes()),
    ];
    assert_eq!(
        discover(&env, &files).unwrap().secrets().join(" "),
        "a b c d used"
    );
}

#[test]
fn a_default_that_cannot_be_used_can_be_replaced() {
    let settings = (
        "settings.json",
        &br#"{"defaultProvider": "local", "defaultModel": "typo"}"#[..],
    );
    let models = discover(&[], &[LOCAL, settings]).unwrap();
    assert!(models.default_model().is_err());
    let chosen = models.with_default("a").unwrap().default_model().unwrap();
    assert_eq!(&*chosen.info().name, "local/a");
}

#[test]
fn values_name_variables_as_in_pi() {
    let env = |name: &str| ["KEY", "key"].contains(&name).then(|| "v".to_owned());
    for (value, expected) in [
        ("$KEY", "v"),
        ("KEY", "v"),
        ("key", "key"),
        ("OTHER", "OTHER"),
        ("Bearer ${KEY}x-$key.", "Bearer vx-v."),
        ("$!a$$KEY", "!a$KEY"),
        ("$1 ${ $é ${a b} $", "$1 ${ $é ${a b} $"),
    ] {
        assert_eq!(expand(value, &env).as_deref(), Ok(expected));
    }
}

#[tokio::test]
async fn what_is_configured_reaches_the_server() {
    let api = Api::Messages;
    let answers = [(); 2].map(|()| Answer::stream(&recording(api, "text")));
    let server = Server::start(api, answers).await;
    let folder = tempfile::tempdir().unwrap();
    let runs = folder.path().join("runs");
    let file = json!({"providers": {"p": {
        "baseUrl": server.url,
        "api": api,
        "apiKey": format!("!echo from-command | tee -a '{}'", runs.display()),
        "authHeader": true,
        "headers": {"X-Team": "team-$TEAM"},
        "models": [{"id": "claude-next", "maxTokens": 77, "thinkingLevelMap": {"max": "utmost"}}],
    }}});
    let models = discover(
        &[("TEAM", "7")],
        &[("models.json", file.to_string().as_bytes())],
    );
    let model = models.unwrap().default_model().unwrap();
    let mut conversation = Conversation::new("Go.");
    conversation.thinking = Some(Thinking::XHigh);
    for _ in 0..2 {
        conversation.ask(&*model).await.unwrap();
    }
    let seen = &server.seen()[1];
    assert!(
        seen.head.contains("authorization: Bearer from-command\r\n"),
        "{}",
        seen.head
    );
    assert!(seen.head.contains("x-team: team-7\r\n"));
    assert_eq!(seen.body["max_tokens"], 77);
    assert_eq!(seen.body["output_config"]["effort"], "utmost");
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "from-command\n");
}

#[tokio::test]
async fn a_base_url_alone_means_chat_completions_without_a_key() {
    let api = Api::ChatCompletions;
    let server = Server::start(api, [Answer::stream(&recording(api, "text"))]).await;
    let models = discover(&[("OPENAI_BASE_URL", &server.url)], &[]).unwrap();
    ask(&*models.resolve("qwen3").unwrap()).await.unwrap();
    let head = &server.seen()[0].head;
    assert!(head.starts_with("POST /v1/chat/completions ") && !head.contains("authorization"));
}

#[tokio::test]
async fn models_json_says_what_a_model_takes_and_adds_request_fields() {
    let api = Api::ChatCompletions;
    let server = server::Server::start(
        api,
        [(); 2].map(|()| server::Answer::stream(&recording(api, "text"))),
    )
    .await;
    let file = json!({"providers": {"p": {"baseUrl": server.url, "models": [
        {"id": "sees", "input": ["text", "image"], "samplingParams": {"top_k": 20}},
        {"id": "gpt-4o", "input": ["text"]},
        {"id": "bad", "samplingParams": {"stream": false}},
    ]}}});
    let models = discover(&[], &[("models.json", file.to_string().as_bytes())]).unwrap();
    for id in ["sees", "gpt-4o"] {
        let mut conversation = Conversation::new("Look.");
        let image = crate::Media::new("image/png", *b"PNG");
        conversation.push(Message::user(crate::Content::from_iter([image.into()])));
        conversation
            .ask(&*models.resolve(id).unwrap())
            .await
            .unwrap();
    }
    let sent = server
        .seen()
        .into_iter()
        .map(|it| json!([it.body["top_k"], it.body.to_string().contains("UE5H")]));
    assert_eq!(Value::from_iter(sent), json!([[20, true], [null, false]]));
    assert!(
        models
            .resolve("bad")
            .err()
            .unwrap()
            .message
            .contains("`stream`")
    );
}
