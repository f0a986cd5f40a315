//! Keys reach no archive, log, error or command, however they are given.

use std::{fs, path::Path};

use super::{
    common::{Ran, World, write},
    *,
};

const KEY: &str = "made-up-key-123456";

fn files_with_key(folder: &Path) -> Vec<String> {
    let entries = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .build()
        .flatten();
    let telling = entries
        .filter(|entry| fs::read_to_string(entry.path()).is_ok_and(|text| text.contains(KEY)));
    telling
        .map(|entry| entry.path().display().to_string())
        .collect()
}

#[tokio::test]
async fn a_key_that_a_command_fetched_is_not_in_a_commands_environment() {
    let world = World::new().await;
    let provider = json!({
        "baseUrl": world.server.base_url(), "api": "openai-completions",
        "apiKey": "!printenv GATEWAY", "models": [{"id": "any"}],
    });
    write(
        world.agent_folder.join("models.json"),
        json!({"providers": {"gateway": provider}}).to_string(),
    );
    let prompt = script([
        Step::call("bash", json!({"command": "echo \"[$GATEWAY]\""})),
        Step::text("$RESULT"),
    ]);
    let mut command = world.command(&["run", "--tools", "bash", "--model", "gateway/any", &prompt]);
    let ran = Ran::of(command.env("GATEWAY", KEY).spawn().unwrap()).await;
    assert_eq!(
        (ran.stdout.as_str(), files_with_key(&world.storage)),
        ("[]\n", vec![])
    );
}

#[tokio::test]
async fn a_key_in_a_url_that_the_server_echoes_is_in_no_error() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1?key={KEY}", listener.local_addr().unwrap());
    let echo = |uri: axum::http::Uri| async move {
        (axum::http::StatusCode::NOT_FOUND, format!("no route {uri}"))
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(echo)).into_future());

    let world = World::new().await;
    let ran = Ran::of(
        world
            .command(&["run", "hello"])
            .env("OPENAI_BASE_URL", url)
            .spawn()
            .unwrap(),
    )
    .await;
    assert!(
        ran.stderr.contains("no route") && !ran.stderr.contains(KEY),
        "{}",
        ran.stderr
    );
    assert_eq!(files_with_key(&world.storage), [""; 0]);
}
