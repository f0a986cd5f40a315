use serde_json::{Value, json};

use super::*;
use crate::{
    config::{Settings, WidgetMode},
    protocol::CompletionNotify,
};

const FILE: &str = "home/subagent/settings.json";

#[test]
fn overrides_lie_on_top_of_the_file() {
    let scratch = Scratch::new();
    let file = json!({
        "runtime": {"maxDepth": 2, "maxTurns": 7, "maxTokens": 9, "maxCostUSD": 1},
        "modelAliases": {"sonnet": " a/b "},
        "widgetMode": " Progress ",
    });
    scratch.write(FILE, format!("\u{feff}{file:#}").replace('\n', "\r\n"));
    let all = load(
        (scratch.sources().set("runtime.maxDepth", " 3"))
            .set("runtime.maxTokens", "none")
            .set("runtime.completionNotify", "none")
            .set("modelAliases.gpt-4.1", "c/d"),
    );
    let Settings {
        runtime,
        model_aliases,
        ..
    } = &all.settings;
    assert_eq!(
        (runtime.max_depth, runtime.max_turns, runtime.max_tokens),
        (3, 7, None)
    );
    assert_eq!(runtime.completion_notify, CompletionNotify::None);
    assert_eq!(
        json!(model_aliases),
        json!({"sonnet": "a/b", "gpt-4.1": "c/d"})
    );
    assert_eq!(all.settings.widget_mode, WidgetMode::Progress);
    assert!(reports(
        &all,
        "settings.json",
        "`runtime.maxCostUSD` is not a setting"
    ));
}

#[test]
fn an_invalid_value_names_its_file_and_key() {
    for (file, cause) in [
        (r#"{"runtime": {"maxDepth": 0}}"#, "runtime.maxDepth"),
        (r#"{"runtime": {"maxTurns": -1}}"#, "runtime.maxTurns"),
        (r#"{"runtime": {"timeoutMs": "soon"}}"#, "runtime.timeoutMs"),
        (r#"{"runtime": [1]}"#, "runtime must be an object"),
        (r#"{"widgetMode": "big"}"#, "widgetMode"),
        (r#"{"modelAliases": {"a": ""}}"#, "modelAliases.a"),
        (
            r#"{"display": {"widgetMaxRowsPerSection": 0}}"#,
            "display.widgetMaxRowsPerSection",
        ),
        ("{\n,}", "line 2"),
        ("[]", "expected an object"),
    ] {
        let scratch = Scratch::new();
        scratch.write(FILE, file);
        let message = Config::load(scratch.sources()).unwrap_err().message;
        assert!(
            message.contains(FILE) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn an_invalid_override_names_its_key() {
    for (key, value) in [
        ("runtime.maxdepth", "2"),
        ("runtime.maxDepth", "x"),
        ("runtime", "{}"),
    ] {
        let message = Config::load(Scratch::new().sources().set(key, value))
            .unwrap_err()
            .message;
        assert!(
            message.contains(key) && !message.contains(FILE),
            "{message}"
        );
    }
}

#[test]
fn entries_cover_every_setting_and_can_be_set_again() {
    let changed = Sources::default()
        .set("runtime.maxCostUsd", "1.5")
        .set("modelAliases.a", "b/c");
    let settings = load(changed).settings.clone();
    let entries = settings.entries();
    let all = json!(settings);
    let leaves = |value: &Value| value.as_object().map_or(1, |object| object.len());
    assert_eq!(
        entries.len(),
        all.as_object().unwrap().values().map(leaves).sum::<usize>()
    );
    let sources =
        (entries.into_iter()).fold(Sources::default(), |all, (key, text)| all.set(key, text));
    assert_eq!(load(sources).settings, settings);
}

#[tokio::test]
async fn saving_applies_at_once_and_keeps_the_rest() {
    let scratch = Scratch::new();
    scratch.write(
        "dotfiles/s.json",
        r#"{"theme": "dark", "runtime": {"x": [1], "maxTurns": 3}}"#,
    );
    scratch.link(FILE, "../../dotfiles/s.json");
    let sources = scratch
        .sources()
        .set("runtime.maxDepth", "9")
        .set("widgetMode", "progress");
    let config = Config::load(sources).unwrap();
    config.save("runtime.maxDepth", "2").await.unwrap();
    config.save("runtime.maxTurns", "").await.unwrap();
    assert!(config.save("runtime.maxDepth", "0").await.is_err());

    let settings = &config.current().await.settings;
    assert_eq!(
        (settings.runtime.max_depth, settings.runtime.max_turns),
        (2, 100)
    );
    assert_eq!(settings.widget_mode, WidgetMode::Progress);
    let saved = fs::read_to_string(scratch.path("dotfiles/s.json")).unwrap();
    assert_eq!(
        saved.parse::<Value>().unwrap(),
        json!({"theme": "dark", "runtime": {"x": [1], "maxDepth": 2}})
    );
}

#[tokio::test]
async fn saving_creates_a_file_but_never_replaces_an_unreadable_one() {
    let scratch = Scratch::new();
    let config = Config::load(scratch.sources()).unwrap();
    config.save("widgetMode", "progress").await.unwrap();
    assert_eq!(
        load(scratch.sources()).settings.widget_mode,
        WidgetMode::Progress
    );

    scratch.write(FILE, "{oops");
    assert!(config.save("widgetMode", "summary").await.is_err());
    assert_eq!(fs::read(scratch.path(FILE)).unwrap(), b"{oops");
    assert!(
        Config::default()
            .save("widgetMode", "summary")
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_save_takes_effect_where_a_key_is_written_twice() {
    let scratch = Scratch::new();
    scratch.write(
        FILE,
        r#"{"runtime": {"maxTurns": 6}, "runtime": {"maxTurns": 7}}"#,
    );
    let config = Config::load(scratch.sources()).unwrap();
    config.save("runtime.maxTurns", "8").await.unwrap();
    let reloaded = Config::load(scratch.sources()).unwrap();
    assert_eq!(reloaded.current().await.settings.runtime.max_turns, 8);
}

#[tokio::test]
async fn comments_are_read_past_and_outlive_a_save() {
    let scratch = Scratch::new();
    let file = |runtime: &str| {
        format!(
            "// Ours.\n{{\n  \"widgetMode\": \"progress\", // Wide.\n  \"runtime\": {{\n{runtime}  }},\n}}\n"
        )
    };
    scratch.write(FILE, file("    \"maxTurns\": 7,\n    \"maxDepth\": 2,\n"));
    let config = Config::load(scratch.sources()).unwrap();
    assert_eq!(config.current().await.settings.runtime.max_turns, 7);

    for (key, value) in [("maxTurns", "8"), ("maxDepth", ""), ("maxCostUsd", "0.5")] {
        config.save(format!("runtime.{key}"), value).await.unwrap();
    }
    let saved = fs::read_to_string(scratch.path(FILE)).unwrap();
    assert_eq!(
        saved,
        file("    \"maxTurns\": 8,\n    \"maxCostUsd\": 0.5,\n")
    );
}
