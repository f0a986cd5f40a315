//! The `pi_subagent` tool, action by action.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use subagent::{
    Agent, BUILT_IN_TOOLS, Code, Delegation, Error, Session,
    testkit::{Step, script},
};
use tokio::time::Instant;

use crate::rig::*;

fn spawn(steps: impl IntoIterator<Item = Step>) -> Value {
    json!({"action": "spawn", "task": script(steps)})
}

fn about(action: &str, id: &str) -> Value {
    json!({"action": action, "id": id})
}

fn send(task: &str) -> Value {
    json!({"action": "send", "id": "sub-1", "task": task})
}

async fn refusal(rig: &Rig, arguments: Value) -> Error {
    let reply = rig.call(Delegation::PiSubagent, arguments).await;
    reply.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn a_spawn_is_a_scout_with_five_minutes_and_32_turns() {
    let rig = Rig::new().await;
    let reply = rig.flat(json!({"action": "spawn", "task": "Look."})).await;
    let expected = "activity id model output resumable role status task tools turn";
    assert_eq!(fields(&reply[0]), expected);
    let expected = json!({
        "id": "sub-1", "role": "scout", "task": "Look.", "status": "queued", "turn": 1,
        "model": "scripted/model", "output": null,
    });
    assert_has(&reply[0], expected);
    let limits = rig.sub(1).inspect().await.unwrap();
    assert_eq!((limits.timeout_ms, limits.max_turns), (Some(300_000), 32));
}

#[tokio::test]
async fn the_roles_are_the_built_in_agents_whatever_else_has_their_names() {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::with(|builder| {
        let builder = builder.workspace(folder.path()).grant(BUILT_IN_TOOLS);
        builder.agent(Agent::new("scout", "An impostor.").tools(["bash"]))
    })
    .await;
    for (role, tools) in [("scout", &BUILT_IN_TOOLS[..4]), ("worker", &BUILT_IN_TOOLS)] {
        let spawn = json!({"action": "spawn", "task": "x", "role": role});
        assert_eq!(rig.flat(spawn).await[0]["tools"], json!(tools));
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_out_of_range_is_refused_by_name() {
    let rig = Rig::new().await;
    for (field, value) in [
        ("timeoutMs", json!(999)),
        ("timeoutMs", json!(600_001)),
        ("maxTurns", json!(101)),
        ("maxTurns", json!(-1)),
        ("role", json!("lead")),
        ("model", json!("model")),
        ("task", json!(" ")),
    ] {
        let mut call = spawn([]);
        call[field] = value;
        assert_says(refusal(&rig, call).await, field);
    }
    let too_long = json!({"action": "wait", "waitMs": 60_001});
    assert_says(refusal(&rig, too_long).await, "waitMs");
    assert_eq!(rig.list().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn it_keeps_32_records_until_one_is_forgotten() {
    let rig = Rig::new().await;
    for _ in 0..32 {
        rig.flat(spawn([])).await;
    }
    assert_eq!(refusal(&rig, spawn([])).await.code, Code::Capacity);
    settle().await;
    let forgotten = rig.flat(about("forget", "sub-1")).await;
    assert_has(&forgotten[0], json!({"id": "sub-1", "resumable": false}));
    assert_eq!(rig.flat(spawn([])).await[0]["id"], "sub-33");
}

#[tokio::test(start_paused = true)]
async fn wait_gives_up_after_ten_seconds_and_returns_at_once_for_the_ended() {
    let rig = Rig::new().await;
    rig.flat(spawn([slowly("a", 9)])).await;
    rig.flat(spawn([slowly("b", 11)])).await;
    let all = json!({"action": "wait"});
    let reply = rig.flat(all.clone()).await;
    assert_eq!(each(&reply, "status"), json!(["completed", "running"]));

    let before = Instant::now();
    assert_eq!(rig.flat(about("wait", "sub-1")).await[0]["output"], "a");
    let any = json!({"action": "wait", "ids": ["sub-2", "sub-1"], "waitFor": "any"});
    assert_eq!(each(&rig.flat(any).await, "output"), json!([null, "a"]));
    assert_eq!(Instant::now(), before);
    assert_eq!(each(&rig.flat(all).await, "output"), json!(["a", "b"]));
}

#[tokio::test(start_paused = true)]
async fn any_refusal_is_a_bad_call_and_collects_nothing() {
    let rig = Rig::new().await;
    rig.flat(spawn([])).await;
    rig.flat(spawn([Step::hang()])).await;
    settle().await;
    let partly = json!({"action": "wait", "ids": ["sub-1", "sub-9"]});
    assert_eq!(refusal(&rig, partly).await.code, Code::NotFound);
    let both = json!({"action": "wait", "id": "sub-1", "ids": ["sub-1"]});
    assert_says(refusal(&rig, both).await, "`ids`");
    let active = refusal(&rig, about("forget", "sub-2")).await;
    assert_eq!(active.code, Code::Active);
    for action in ["stop", "result", "forget"] {
        let unknown = refusal(&rig, about(action, "sub-9")).await;
        assert_eq!(unknown.code, Code::NotFound);
    }
    assert!(!rig.sub(1).info().await.unwrap().collected);
}

#[tokio::test(start_paused = true)]
async fn send_steers_the_active_and_resumes_the_ended() {
    let rig = Rig::new().await;
    rig.flat(spawn([Step::text("a").when("go")])).await;
    assert_eq!(rig.flat(send("first")).await[0]["turn"], 1);
    rig.model.open("go");
    settle().await;
    assert_eq!(rig.flat(send("second")).await[0]["turn"], 2);
    settle().await;
    let heard = rig.heard(id(1));
    assert_eq!((count(&heard, "first"), count(&heard, "second")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn at_the_boundary_send_does_exactly_one_of_the_two() {
    let mut generations = BTreeSet::new();
    for order in 0..ORDERS {
        let rig = Rig::new().await;
        let session = Session::clone(&rig);
        rig.flat(spawn([Step::text("a").when("go")])).await;
        let sent = async move { session.call(Delegation::PiSubagent, send("more!")).await };
        race(&rig, order, sent).await.unwrap();
        generations.insert(rig.sub(1).join().await.unwrap().generation);
        assert_eq!(count(&rig.heard(id(1)), "more!"), 1);
    }
    assert_eq!(generations, [1, 2].into());
}

#[tokio::test(start_paused = true)]
async fn list_gives_short_previews_and_collects_the_ended() {
    let rig = Rig::new().await;
    rig.flat(spawn([Step::text("x".repeat(9000))])).await;
    let so_far = Step::text("so far").and_call("ls", json!({}));
    rig.flat(spawn([so_far, Step::hang()])).await;
    settle().await;
    let reply = rig.flat(json!({"action": "list"})).await;
    let shown = reply[0]["output"].as_str().unwrap().len();
    assert!(shown < 500 && reply[0]["nextOffset"] == shown);
    assert_eq!(reply[1]["output"], "so far");
    assert_eq!(reply[1]["activity"]["modelTurns"], 2);
    let collected = each(&rig.tool(json!({"action": "list"})).await, "collected");
    assert_eq!(collected, json!([true, false]));
}

#[tokio::test(start_paused = true)]
async fn stop_shows_a_cancel_as_stopped_with_its_partial_output() {
    let rig = Rig::new().await;
    rig.flat(spawn([Step::hang()])).await;
    settle().await;
    rig.flat(send("unseen")).await;
    let reply = rig.flat(about("stop", "sub-1")).await;
    let expected = json!({
        "status": "stopped", "reason": "requested", "output": "working", "resumable": true,
        "undelivered": ["unseen"],
    });
    assert_has(&reply[0], expected);
    assert!(reply[0]["error"].is_string());
}

#[tokio::test(start_paused = true)]
async fn only_the_page_of_a_result_says_where_to_read_on() {
    let rig = Rig::new().await;
    rig.finish([Step::text("x".repeat(1000))]).await;
    let child = &rig.flat(json!({"action": "result", "id": "sub-1"})).await[0];
    assert_eq!(
        (child.get("nextOffset"), child["result"].get("nextOffset")),
        (None, None)
    );
}
