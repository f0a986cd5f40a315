//! Finding a model by its name.

use super::*;
use crate::{models::Models, protocol::Code};

fn name(models: &Models, name: &str) -> String {
    models.resolve(name).unwrap().info().name.to_string()
}

fn refusal(models: &Models, name: &str) -> String {
    let error = models.resolve(name).err().expect(name);
    assert_eq!(error.code, Code::UnknownModel);
    error.message
}

#[test]
fn a_bare_id_must_be_unambiguous() {
    let models = Models::default()
        .with(model(Api::Responses, "org/big"))
        .with(model(Api::Responses, "gpt-5.5"))
        .with_provider(Provider::openai("key"));
    assert_eq!(name(&models, "org/big"), "test/org/big");
    assert_eq!(name(&models, " test/org/big "), "test/org/big");
    assert_eq!(name(&models, "gpt-6-luna"), "openai/gpt-6-luna");
    assert_eq!(name(&models, "openai/ft:any/thing"), "openai/ft:any/thing");
    assert!(refusal(&models, "gpt-5.5").ends_with("openai/gpt-5.5, test/gpt-5.5"));
    for unknown in ["", "big", "openai/", "test/other", "other/gpt-5.5"] {
        let message = refusal(&models, unknown);
        assert!(
            message.contains("openai/<id>") && message.contains("test/org/big"),
            "{message}"
        );
    }
}

#[test]
fn a_lone_private_server_takes_any_bare_id() {
    let local = Provider::new("local", Api::ChatCompletions, "http://127.0.0.1/v1").unwrap();
    let models = Models::default().with_provider(local);
    assert_eq!(name(&models, "qwen3:8b"), "local/qwen3:8b");
    assert!(models.default_model().is_err());
    refusal(&models, "anthropic/claude-opus-5-6");
    refusal(
        &Models::default().with_provider(Provider::openai("key")),
        "qwen3:8b",
    );
}

#[test]
fn the_default_is_the_chosen_one_else_the_first() {
    let default = |models: &Models| models.default_model().unwrap().info().name.to_string();
    let models = Models::default().with_provider(Provider::anthropic("key"));
    assert_eq!(default(&models), "anthropic/claude-opus-5-6");
    let models = models
        .with(model(Api::Messages, "a"))
        .with(model(Api::Messages, "b"));
    assert_eq!(
        default(&models.clone().with_default("b").unwrap()),
        "test/b"
    );
    assert_eq!(default(&models), "test/a");
    assert!(models.with_default("c").is_err());
    assert!(Models::default().default_model().is_err());
}

#[test]
fn a_provider_makes_each_model_once() {
    let models = Models::default().with_provider(Provider::gemini("key"));
    let [one, two] =
        ["google/gemini-4-argon", "gemini-4-argon"].map(|it| models.resolve(it).unwrap());
    assert!(Arc::ptr_eq(&one, &two));
    assert!(one.info().price.is_some() && one.info().context_window.is_some());
}

#[test]
fn secrets_are_keys_and_telling_headers() {
    let gateway = (Provider::openai("one")
        .header("X-Auth", "Bearer two")
        .unwrap())
    .header("X-Title", "public")
    .unwrap();
    let models = Models::default()
        .with_provider(gateway)
        .with(Arc::new(Provider::gemini("three").model("m")));
    assert_eq!(models.secrets(), ["one", "three", "two"].map(Arc::from));
}
