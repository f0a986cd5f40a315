//! What is written, and when.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use serde_json::{Value, json};
use subagent::{
    Agent, Status, Task,
    testkit::{Step, script},
    tool_fn,
};

use crate::{common::World, rig::*};

#[tokio::test]
async fn a_run_is_archived_whole_though_nobody_collects_it() {
    let (rig, output) = (Rig::new(), long_text());
    let session = rig.open("s").await;
    let prompt = script([act("one"), Step::text(&output)]);
    let subagent = session.spawn(Task::new("doer", &prompt)).await.unwrap();
    let ended = |line: &Value| line["type"] == "ended";
    until(|| json_lines(rig.journal("s")).iter().any(ended)).await;

    let info = subagent.info().await.unwrap();
    let run = rig.storage.join(format!("s/sub-1/{}", info.run.run));
    assert_eq!(
        (info.collected, info.archive_dir),
        (false, Some(run.clone()))
    );
    assert_eq!(fs::read_to_string(run.join("result.md")).unwrap(), output);
    assert!(run.join("artifacts").is_dir());
    let meta = &json_lines(run.join("meta.json"))[0];
    let expected = json!({
        "format": "subagent.run", "version": 2, "task": prompt, "agent": "doer",
        "model": "scripted/model", "tools": ["act", "subagent"], "cwd": "/", "status": "completed",
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&meta[field], value, "{field}");
    }
    assert!(meta["startedAt"].as_u64().unwrap() <= meta["finishedAt"].as_u64().unwrap());
    let log = json_lines(run.join("events.jsonl"));
    let kinds = [
        "format",
        "system",
        "prompt",
        "message",
        "toolStart",
        "toolResult",
        "message",
        "answered",
    ];
    assert_eq!(log.len(), kinds.len());
    assert!(
        log.iter()
            .zip(kinds)
            .all(|(line, kind)| line.get(kind).is_some())
    );
    let checkpoint = &json_lines(run.join("checkpoint.json"))[0];
    let log_bytes = fs::metadata(run.join("events.jsonl")).unwrap().len();
    assert_eq!(
        *checkpoint,
        json!({"version": 2, "after": {}, "logBytes": log_bytes})
    );
    let said = json_lines(rig.journal("s"))
        .into_iter()
        .find(|l| l["type"] == "said");
    assert!(said.unwrap()["preview"].as_str().unwrap().len() <= 2048);
}

#[tokio::test]
async fn the_programs_folders_are_0700_and_its_files_0600() {
    let world = World::new().await;
    let flood = Step::call("bash", json!({"command": "seq 100000"}));
    let prompt = script([flood, Step::text("ok")]);
    let ran = world
        .run(&["run", "--session=s", "--tools=all", &prompt])
        .await;
    assert_eq!(ran.code, Some(0), "{ran:?}");

    let paths = walk(&world.storage.join("s"));
    assert!(
        paths
            .iter()
            .any(|path| path.parent().unwrap().ends_with("artifacts"))
    );
    for path in paths.iter().chain([&world.storage]) {
        let mode = path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
}

#[tokio::test]
async fn each_change_is_on_a_slow_disk_before_its_reply() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    rig.disk.slow(Duration::from_millis(20));
    let journal_has = |kind: &str| {
        let lines = json_lines(rig.journal("s"));
        assert!(lines.iter().any(|line| line["type"] == kind), "{kind}");
    };

    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    journal_has("spawned");
    subagent.steer("left").await.unwrap();
    journal_has("steered");
    let report = subagent.cancel().await.unwrap();
    journal_has("ended");
    journal_has("collected");
    assert!(folder(&report).join("checkpoint.json").exists());
    subagent.resume(says("again")).await.unwrap();
    journal_has("resumed");
    subagent.join().await.unwrap();
    let snapshot = session.snapshot().await.unwrap();
    subagent.remove().await.unwrap();
    journal_has("removed");
    session.restore(snapshot).await.unwrap();
    assert_eq!(json_lines(rig.journal("s"))[1]["record"]["id"], "sub-1");
}

#[tokio::test]
async fn each_event_is_on_a_slow_disk_before_a_subscriber_hears_it() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    rig.disk.slow(Duration::from_millis(20));
    let (_, mut events) = session.subscribe().await.unwrap();
    session.spawn(task([act("one")])).await.unwrap();
    loop {
        let event = json!(eventually(events.recv()).await.unwrap().unwrap());
        assert!(events_in(rig.journal("s")).contains(&event), "{event}");
        if event["type"] == "ended" {
            break;
        }
    }
}

#[tokio::test]
async fn a_tool_finds_its_own_start_on_a_slow_disk() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Nothing {}
    let look = tool_fn("look", "Reads its log.", |cx, _: Nothing| async move {
        let log = cx.artifacts().unwrap().with_file_name("events.jsonl");
        Ok(json_lines(log).pop().unwrap()["toolStart"]["tool"].take())
    });
    let rig = Rig::new();
    rig.disk.slow(Duration::from_millis(20));
    let looker = Agent::new("looker", "Looks.").tools(["look"]);
    let supervisor = rig.start(rig.builder().tool(look).agent(looker)).await;

    let prompt = script([Step::call("look", json!({})), Step::text("$RESULT")]);
    let session = supervisor.new_session().await.unwrap();
    let report = session.run(Task::new("looker", prompt)).await.unwrap();
    assert_eq!(report.output.as_deref(), Some("look"));
}

#[tokio::test]
async fn stopping_work_does_not_wait_for_the_disk() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    rig.until_requests(1).await;
    rig.disk.slow(DAY);

    tokio::select! {
        biased;
        report = subagent.cancel() => panic!("told before it was written: {report:?}"),
        () = eventually(rig.model.until(|log| log.open == 0)) => {}
    }
}

#[tokio::test]
async fn a_mostly_dead_journal_is_compacted_and_forgets_nothing_that_lives() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (kept, report) = complete(&session, "kept").await;
    for _ in 0..300 {
        session.run(task([])).await.unwrap();
    }
    let (usage, long) = (
        session.usage().await.unwrap(),
        json_lines(rig.journal("s")).len(),
    );
    session.close().await;
    assert!(long > 2000);
    let lines = json_lines(rig.journal("s"));
    assert_eq!(
        (lines.len(), &lines[1]["record"]["id"]),
        (2, &json!("sub-1"))
    );

    let session = rig.open("s").await;
    assert_eq!(session.subagent(kept.id()).join().await.unwrap(), report);
    assert_eq!(session.usage().await.unwrap(), usage);
    assert_eq!(
        complete(&session, "new").await.0.id().to_string(),
        "sub-302"
    );
}

#[tokio::test]
async fn compacting_beneath_active_work_leaves_it_recoverable() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let active = session
        .spawn(task([act("one"), Step::hang()]))
        .await
        .unwrap();
    rig.until_requests(2).await;
    active.steer("pending").await.unwrap();
    // Until the journal shrinks.
    let calls = |_| {
        (0..100).fold(act("x"), |step, _| {
            step.and_call("act", json!({"name": "x"}))
        })
    };
    let mut length = 0;
    while length <= fs::metadata(rig.journal("s")).unwrap().len() {
        length = fs::metadata(rig.journal("s")).unwrap().len();
        session.run(task((0..2).map(calls))).await.unwrap();
    }

    let active = sub(&rig.crash_and_reopen(&session).await, 1);
    let info = active.info().await.unwrap();
    assert_eq!(
        (info.status, info.undelivered),
        (Status::Stopped, vec!["pending".into()])
    );
    assert!(rig.history(&active).await.contains("did one"));
}

#[tokio::test]
async fn no_session_writes_nothing_and_cleans_nothing() {
    let world = World::new().await;
    let prompt = script([
        Step::spawn([("scout", "hi")]),
        Step::join(),
        Step::text("ok"),
    ]);
    let args = ["run", "--no-session", &prompt];
    assert_eq!(world.run(&args).await.stdout, "ok\n");
    assert!(!world.storage.exists());

    world.run(&["run", "old"]).await;
    age(&world.storage, 400);
    let before = contents(&world.storage);
    assert_eq!(world.run(&args).await.stdout, "ok\n");
    assert_eq!(contents(&world.storage), before);
    assert_eq!(walk(&world.home).len() + walk(&world.workspace).len(), 2);
}

#[tokio::test]
async fn a_journal_that_threads_share_out_is_replayed_in_order() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    for _ in 0..400 {
        complete(&session, "done").await.0.remove().await.unwrap();
    }
    let (_, report) = complete(&session, "last").await;
    assert!(json_lines(rig.journal("s")).len() > 3000);
    let session = rig.crash_and_reopen(&session).await;
    assert_eq!(session.list().await.unwrap(), [report.info]);
}
