//! `subagent sessions`, `show` and `prune`.

use serde_json::json;
use subagent::testkit::{Step, script};

use crate::{
    common::{Ran, World, write},
    rig::*,
};

#[track_caller]
fn assert_shows(ran: &Ran, parts: &[&str]) {
    assert_eq!(ran.code, Some(0), "{ran:?}");
    let mut rest = &ran.stdout[..];
    for part in parts {
        let found = rest.split_once(part);
        rest = found
            .unwrap_or_else(|| panic!("no {part:?} in:\n{}", ran.stdout))
            .1;
    }
}

#[tokio::test]
async fn a_finished_run_is_listed_and_shown_as_a_tree_a_transcript_and_a_result() {
    let world = World::new().await;
    let child = format!("Look around\n{}", says(&long_text()));
    let steps = [
        Step::spawn([("scout", child)]),
        Step::join(),
        Step::text("all \x1b[2J well"),
    ];
    world
        .run(&[
            "run",
            "--session=s",
            &format!("Survey it\n{}", script(steps)),
        ])
        .await;

    assert_shows(
        &world.run(&["sessions"]).await,
        &["SESSION", "\ns ", "closed", " 1 ", "Survey it"],
    );
    let listed = world.run(&["sessions", "--json"]).await.json_lines();
    assert_eq!(
        (&listed[0]["id"], &listed[0]["subagents"]),
        (&json!("s"), &json!(1))
    );
    let tree = [
        "session s: closed",
        "✓ main",
        "└─ ✓ sub-1 scout: Look around",
        "completed",
    ];
    assert_shows(&world.run(&["show"]).await, &tree);
    let transcript = [
        "user:\n    Survey it",
        "calls subagent:",
        "subagent returns:",
        "more bytes",
        "assistant:\n    all �[2J well",
    ];
    assert_shows(&world.run(&["show", "s", "main"]).await, &transcript);
    assert_eq!(
        world.run(&["show", "s", "sub-1", "--result"]).await.stdout,
        long_text() + "\n"
    );
}

#[tokio::test]
async fn a_session_can_be_read_while_another_process_runs_it_and_after_that_is_killed() {
    let world = World::new().await;
    let mut rpc = world.rpc(&["--session=s"]);
    let id = rpc
        .spawn(
            "scout",
            &script([Step::call("ls", json!({})), Step::hang()]),
        )
        .await;
    eventually(world.model.until(|log| log.requests.len() == 2)).await;
    let messages = [json!({"subagentId": id, "message": "turn left"})];
    rpc.item(json!({"action": "steer", "messages": messages}))
        .await;

    assert_shows(&world.run(&["sessions"]).await, &["\ns ", "open"]);
    assert_shows(
        &world.run(&["show", "s"]).await,
        &["open", "● sub-1", "running"],
    );
    assert_shows(
        &world.run(&["show", "s", &id]).await,
        &["user:", "calls ls:", "ls returns:"],
    );

    rpc.kill().await;
    // A reader plays a dead writer's log to its end, and empties it.
    let archived = || {
        let mut files = contents(&world.storage);
        files.remove(std::path::Path::new("s/commit.wal")).unwrap();
        files
    };
    let before = archived();
    assert_shows(&world.run(&["sessions"]).await, &["\ns ", "interrupted"]);
    let tree = [
        "stopped (interrupted)",
        "never got: turn left",
        "--session s --continue",
    ];
    assert_shows(&world.run(&["show", "s"]).await, &tree);
    assert_shows(
        &world.run(&["show", "s", &id]).await,
        &["user:", "calls ls:", "ls returns:"],
    );
    assert_eq!(archived(), before, "reading changes nothing");
}

#[tokio::test]
async fn a_damaged_session_is_reported_and_hides_no_other_and_a_foreign_one_is_passed_over() {
    let world = World::new().await;
    world.run(&["run", "--session=sound", "hello"]).await;
    write(
        world.storage.join("damaged/journal.jsonl"),
        "{\"format\":\"subagent.journal\"}\n",
    );
    write(world.storage.join("foreign/journal.jsonl"), "{}\n");

    let ran = world.run(&["sessions"]).await;
    assert_shows(&ran, &["\nsound"]);
    assert!(
        ran.stderr.contains("damaged/journal.jsonl") && !ran.stderr.contains("foreign"),
        "{ran:?}"
    );
}

#[tokio::test]
async fn asking_for_what_is_not_there_says_so_and_creates_nothing() {
    let world = World::new().await;
    let refuses = async |args: &[&str], words: &str| {
        let ran = world.run(args).await;
        assert!(ran.code == Some(2) && ran.stderr.contains(words), "{ran:?}");
    };
    assert!(
        world
            .run(&["sessions"])
            .await
            .stderr
            .contains("has no sessions")
    );
    assert_shows(
        &world.run(&["prune"]).await,
        &["0 runs", "(limits: 30 days, 1024 MiB)"],
    );
    refuses(&["show"], "no sessions").await;
    refuses(&["show", "s"], "has no session s").await;
    refuses(&["show", "../s"], "not a session id").await;
    assert!(!world.storage.exists());

    world.run(&["run", "--session=s", "hello"]).await;
    refuses(&["show", "s", "sub-9"], "has no sub-9; it has: main").await;
}

#[tokio::test]
async fn prune_takes_its_limits_and_its_folder_from_the_environment() {
    let mut world = World::new().await;
    world.storage = world.home.join("runs");
    world.run(&["run", "hello"]).await;
    age(&world.storage, 400);
    let prune = async |days: &str, mib: &str| {
        let mut command = world.command(&["prune"]);
        command.env("PI_SUBAGENT_STORAGE_DIR", "~/runs");
        command
            .env("PI_SUBAGENT_RETENTION_DAYS", days)
            .env("PI_SUBAGENT_MAX_STORAGE_MB", mib);
        Ran::of(command.spawn().unwrap()).await
    };

    let refused = prune("soon", "0").await;
    assert!(refused.code == Some(2) && refused.stderr.contains("PI_SUBAGENT_RETENTION_DAYS"));
    assert_shows(
        &prune("0", "0").await,
        &["0 runs and 0 sessions", "limits: none"],
    );
    assert_shows(&prune("401", "1").await, &["0 runs and 0 sessions"]);
    assert_shows(&prune("0", "0.0001").await, &["1 run and 0 sessions"]);
    assert_shows(&prune("399", "0").await, &["0 runs and 1 session "]);
}
