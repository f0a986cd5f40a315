//! `subagent rpc`.

use serde_json::{Value, json};
use subagent::testkit::{Step, script};

use crate::{
    common::{Rpc, World, eventually},
    rig::{assert_has, assert_says, each, on},
};

async fn started() -> (World, Rpc) {
    let world = World::new().await;
    let rpc = world.rpc(&["--session", "s"]);
    (world, rpc)
}

fn gated() -> String {
    script([Step::text("42").when("go")])
}

async fn until_ended(rpc: &mut Rpc) -> Value {
    let event = rpc.next(|message| message["params"]["type"] == "ended");
    event.await
}

#[tokio::test]
async fn a_waiting_request_holds_up_no_other() {
    let (world, mut rpc) = started().await;
    let id = rpc.spawn("scout", &gated()).await;
    let join = rpc.send("subagent", on("join", &[&id])).await;
    assert_eq!(
        rpc.item(json!({"action": "list"})).await["collected"],
        false
    );
    world.model.open("go");
    let joined = rpc.response(join).await.unwrap();
    assert_eq!(each(&joined, "output"), json!(["42"]));
    assert_eq!(rpc.finish().await, (Some(0), vec![]));
}

#[tokio::test]
async fn both_tools_and_the_user_work_on_one_tree() {
    let (world, mut rpc) = started().await;
    rpc.call("pi_subagent", json!({"action": "spawn", "task": "x"}))
        .await;
    let joined = rpc.call("user", on("join", &["sub-1"])).await;
    let expected = json!({"initiatedBy": "model", "collected": true});
    assert_has(&joined["results"][0], expected);

    let notice = json!({"kind": "finished", "subagentId": "sub-1", "generation": 1, "status": "completed", "label": "x"});
    assert_eq!(rpc.call("notices", json!({})).await, json!([notice]));
    assert_eq!(rpc.call("notices", Value::Null).await, json!([]));
    let item = rpc.item(on("inspect", &["sub-1"])).await;
    assert_eq!(item["collected"], false);
    for folder in ["archiveDir", "artifactsDir"] {
        assert_says(&item[folder], world.storage.to_str().unwrap());
    }
}

#[tokio::test]
async fn a_snapshot_is_restored() {
    let (_world, mut rpc) = started().await;
    let id = rpc.spawn("scout", "x").await;
    let before = rpc.join(&id).await;
    let snapshot = rpc.call("snapshot", json!({})).await;
    rpc.item(on("remove", &[&id])).await;
    rpc.call("restore", json!({"snapshot": snapshot})).await;
    assert_eq!(rpc.join(&id).await, before);
}

#[tokio::test]
async fn a_bad_call_is_an_error_with_a_code_in_its_data() {
    let (_world, mut rpc) = started().await;
    for (method, params, number, code) in [
        (
            "subagent",
            json!({"action": "fly"}),
            -32602,
            "invalid_request",
        ),
        ("user", Value::Null, -32602, "invalid_request"),
        (
            "pi_subagent",
            json!({"action": "stop", "id": "x"}),
            -32000,
            "not_found",
        ),
        ("restore", json!({}), -32602, "invalid_request"),
        (
            "restore",
            json!({"snapshot": {"version": 9}}),
            -32602,
            "invalid_request",
        ),
        ("fly", json!({}), -32601, "invalid_request"),
    ] {
        let error = rpc.request(method, params).await.unwrap_err();
        assert_has(&error, json!({"code": number, "data": {"code": code}}));
        assert!(error["message"].is_string());
    }
}

#[tokio::test]
async fn a_cancelled_request_stops_nothing_and_collects_nothing() {
    let (world, mut rpc) = started().await;
    rpc.call("subscribe", json!({})).await;
    let id = rpc.spawn("scout", &gated()).await;
    let join = rpc.send("subagent", on("join", &[&id])).await;
    rpc.notify("$/cancelRequest", json!({"id": 999})).await;
    rpc.notify("$/cancelRequest", json!({"id": join})).await;
    assert_eq!(rpc.response(join).await.unwrap_err()["code"], -32800);
    world.model.open("go");
    until_ended(&mut rpc).await;
    let item = rpc.item(json!({"action": "list"})).await;
    assert_has(&item, json!({"status": "completed", "collected": false}));
}

#[tokio::test]
async fn a_subscriber_gets_the_tree_and_then_every_event() {
    let (world, mut rpc) = started().await;
    rpc.spawn("scout", &gated()).await;
    let state = rpc.call("subscribe", json!({})).await;
    assert_eq!(each(&state["subagents"], "subagentId"), json!(["sub-1"]));
    world.model.open("go");
    rpc.join("sub-1").await;
    let (_, messages) = rpc.finish().await;
    assert!(messages.iter().all(|message| message["method"] == "event"));
    let events = Vec::from_iter(messages.iter().map(|message| &message["params"]));
    for pair in events.windows(2) {
        assert_eq!(pair[1]["seq"], pair[0]["seq"].as_u64().unwrap() + 1);
    }
    assert_eq!(events.last().unwrap()["type"], "collected");
}

#[tokio::test]
async fn a_bad_line_gets_an_error_and_the_server_goes_on() {
    let (_world, mut rpc) = started().await;
    let (long, deep) = (vec![b'x'; (16 << 20) + 1], vec![b'['; 100_000]);
    for (line, number, cause) in [
        (&b"{oops"[..], -32700, "JSON"),
        (b"\"\xff\"", -32700, "JSON"),
        (&deep, -32700, "JSON"),
        (b"[]", -32600, "method"),
        (b"{\"method\": 7}", -32600, "method"),
        (&long, -32600, "16 MiB"),
    ] {
        rpc.line(line).await;
        let error = rpc.response(Value::Null).await.unwrap_err();
        assert_eq!(error["code"], number);
        assert_says(&error["message"], cause);
    }
    rpc.line(" ").await;
    rpc.notify("fly", json!({})).await;
    rpc.line("\u{feff}{\"id\": \"é\", \"method\": \"notices\"}\r")
        .await;
    assert_eq!(rpc.response("é").await, Ok(json!([])));
    assert_eq!(rpc.finish().await, (Some(0), vec![]));
}

#[tokio::test]
async fn the_end_of_input_answers_what_is_open_and_shuts_the_work_down() {
    let (world, mut rpc) = started().await;
    let id = rpc.spawn("scout", &script([Step::hang()])).await;
    eventually(world.model.until(|log| log.open == 1)).await;
    rpc.send("user", on("join", &[&id])).await;
    let (code, responses) = rpc.finish().await;
    assert_eq!(code, Some(0));
    let shut_down = json!({"status": "stopped", "reason": "shutdown"});
    assert_has(&responses[0]["result"]["results"][0], shut_down.clone());
    assert_has(&world.rpc(&["--session", "s"]).join(&id).await, shut_down);
}

#[tokio::test]
async fn a_locked_session_exits_2() {
    let (world, mut rpc) = started().await;
    rpc.call("notices", json!({})).await;
    for command in ["rpc", "mcp"] {
        let ran = world.run(&[command, "--session", "s"]).await;
        assert_eq!((ran.code, &*ran.stdout), (Some(2), ""));
    }
}

#[tokio::test]
async fn a_stream_gives_the_events_and_text_that_have_been() {
    let (_world, mut rpc) = started().await;
    let id = rpc.spawn("scout", "Go.").await;
    rpc.join(&id).await;
    let wrong = rpc
        .request("stream", json!({"since": 1}))
        .await
        .unwrap_err();
    assert_eq!(wrong["code"], -32602);
    rpc.call("stream", json!({"subagentId": id, "after": 1}))
        .await;
    let (_, messages) = rpc.finish().await;
    let updates = Vec::from_iter(messages.iter().map(|message| &message["params"]));
    assert_eq!(updates[0]["event"]["seq"], 2);
    assert!(updates.iter().any(|it| it["text"]["text"] == "done"));
    assert_eq!(updates.last().unwrap()["event"]["type"], "ended");
}
