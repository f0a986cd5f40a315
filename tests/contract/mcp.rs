//! `subagent mcp`.

use std::time::Duration;

use serde_json::{Value, json};
use subagent::{
    Delegation,
    testkit::{Step, script},
};

use crate::{
    common::{Rpc, World, eventually},
    rig::{assert_has, assert_says, each, on},
};

async fn connect(world: &World, flags: &[&str]) -> Rpc {
    let mut mcp = Rpc::start(world.command(&["mcp"]).args(flags));
    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    assert!(mcp.call("initialize", hello).await["capabilities"]["tools"].is_object());
    mcp.notify("notifications/initialized", json!({})).await;
    mcp
}

fn subagent(arguments: Value) -> Value {
    json!({"name": "subagent", "arguments": arguments})
}

fn spawn(agent: &str, prompts: &[&str]) -> Value {
    let item = |prompt| json!({"agent": agent, "prompt": prompt, "label": "x"});
    let spawns = Vec::from_iter(prompts.iter().map(item));
    subagent(json!({"action": "spawn", "spawns": spawns}))
}

/// The JSON in the first block of a tool result.
fn reply(result: &Value) -> Value {
    let text = result["content"][0]["text"].as_str();
    text.unwrap().parse().unwrap()
}

#[tokio::test]
async fn it_offers_the_one_tool_that_it_is_asked_to() {
    let world = World::new().await;
    for (flags, tool) in [
        (&[][..], Delegation::Subagent),
        (&["--tool", "pi_subagent"], Delegation::PiSubagent),
    ] {
        let (mut mcp, it) = (connect(&world, flags).await, tool.definition());
        let tools = mcp.call("tools/list", json!({})).await["tools"].take();
        assert_eq!(each(&tools, "name"), json!([it.name]));
        assert_eq!(tools[0]["inputSchema"], it.parameters);
        let other = mcp.request("tools/call", json!({"name": "bash"})).await;
        assert_says(other.unwrap_err(), &it.name);
        assert_eq!(mcp.finish().await, (Some(0), vec![]));
    }
}

#[tokio::test]
async fn the_flat_tool_delegates_and_has_no_notices() {
    let world = World::new().await;
    let mut mcp = connect(&world, &["--tool", "pi_subagent"]).await;
    let call = |arguments| json!({"name": "pi_subagent", "arguments": arguments});
    let spawn = json!({"action": "spawn", "task": script([Step::text("42")])});
    mcp.call("tools/call", call(spawn)).await;
    let wait = json!({"action": "wait", "waitMs": 60_000});
    let result = mcp.call("tools/call", call(wait)).await;
    assert_eq!(reply(&result)[0]["output"], "42");
    assert_eq!(each(&result["content"], "type"), json!(["text"]));
}

#[tokio::test]
async fn a_bad_call_is_an_error_result_and_a_failed_item_is_not() {
    let world = World::new().await;
    let mut mcp = connect(&world, &[]).await;
    let bad = mcp.call("tools/call", json!({"name": "subagent"})).await;
    assert_eq!(bad["isError"], true);
    assert_eq!(reply(&bad)["code"], "invalid_request");
    let item = mcp.call("tools/call", spawn("nobody", &["x"])).await;
    assert_eq!(item["isError"], false);
    assert_eq!(each(&reply(&item), "code"), json!(["unknown_agent"]));
}

#[tokio::test]
async fn a_bad_line_gets_an_error_under_its_id_and_the_server_goes_on() {
    let world = World::new().await;
    let mut mcp = connect(&world, &[]).await;
    mcp.line("{oops").await;
    assert_eq!(mcp.response(Value::Null).await.unwrap_err()["code"], -32700);
    mcp.line(r#"{"jsonrpc": "2.0", "id": "x", "method": 7}"#)
        .await;
    assert_eq!(mcp.response("x").await.unwrap_err()["code"], -32600);
    assert!(mcp.request("fly", json!({})).await.is_err());
    assert!(mcp.request("tools/call", json!(7)).await.is_err());
    assert_eq!(mcp.call("ping", json!({})).await, json!({}));
}

#[tokio::test]
async fn the_grant_is_read_only_unless_the_flags_say_otherwise() {
    let world = World::new().await;
    for (flags, withheld) in [
        (&[][..], json!(["bash", "edit", "write"])),
        (&["--tools", "all"], Value::Null),
    ] {
        let mut mcp = connect(&world, flags).await;
        let result = mcp.call("tools/call", spawn("worker", &["x"])).await;
        assert_eq!(reply(&result)["results"][0]["withheldTools"], withheld);
    }
}

#[tokio::test]
async fn a_notice_rides_once_on_the_next_reply() {
    let world = World::new().await;
    let mut mcp = connect(&world, &["--set", "runtime.maxConcurrentSubagents=1"]).await;
    let gated = script([Step::text("x").when("go")]);
    mcp.call("tools/call", spawn("scout", &[&gated, "x"])).await;
    world.model.open("go");
    let join = subagent(on("join", &["sub-2"]));
    let first = mcp.call("tools/call", join.clone()).await;
    assert_says(&first["content"][1]["text"], "sub-1");
    let second = mcp.call("tools/call", join).await;
    assert_eq!(second["content"].get(1), None);
}

#[tokio::test]
async fn replies_stay_under_20_000_bytes_and_page_to_the_whole_output() {
    let world = World::new().await;
    let mut mcp = connect(&world, &[]).await;
    let output = "\"é\\\u{1}".repeat(6000);
    let prompt = script([Step::text(&output)]);
    mcp.call("tools/call", spawn("scout", &[&*prompt; 8])).await;
    let mut call = async |arguments| {
        let result = mcp.call("tools/call", subagent(arguments)).await;
        let blocks = result["content"].as_array().unwrap().iter();
        let bytes = blocks.map(|block| block["text"].as_str().unwrap().len());
        assert!(bytes.sum::<usize>() < 20_000);
        reply(&result)["results"].take()
    };
    let mut page = call(json!({"action": "join"})).await[7].take();
    let mut whole = page["output"].as_str().unwrap().to_owned();
    while let Some(offset) = page.get("nextOffset") {
        let next = json!({"action": "result", "subagentIds": ["sub-8"], "offset": offset});
        page = call(next).await[0].take();
        whole += page["text"].as_str().unwrap();
    }
    assert_eq!(whole, output);
}

#[test]
fn a_cap_shortens_long_waits_and_changes_no_other_call() {
    use Delegation::{PiSubagent, Subagent};
    for (tool, mut call, wait_ms) in [
        (Subagent, json!({"action": "join"}), json!(50_000)),
        (
            Subagent,
            json!({"action": "JOIN", "waitMs": "90000"}),
            json!(50_000),
        ),
        (Subagent, json!({"action": "join", "waitMs": 0}), json!(0)),
        (Subagent, on("cancel", &["sub-1"]), Value::Null),
        (PiSubagent, json!({"action": "wait"}), Value::Null),
        (
            PiSubagent,
            json!({"action": "wait", "waitMs": 60_000}),
            json!(50_000),
        ),
        (
            PiSubagent,
            json!({"action": "wait", "waitMs": 60_001}),
            json!(60_001),
        ),
    ] {
        tool.cap_wait(&mut call, Duration::from_secs(50));
        assert_eq!(call["waitMs"], wait_ms, "{call}");
    }
}

#[tokio::test]
async fn a_long_join_sends_progress_and_can_be_cancelled() {
    let world = World::new().await;
    let mut mcp = connect(&world, &[]).await;
    let gated = script([Step::text("42").when("go")]);
    mcp.call("tools/call", spawn("scout", &[&gated])).await;
    let mut join = subagent(json!({"action": "join"}));
    join["_meta"] = json!({"progressToken": "mine"});
    let waiting = mcp.send("tools/call", join.clone()).await;
    let progress = mcp.next(|it| it["method"] == "notifications/progress");
    assert_eq!(progress.await["params"]["progressToken"], "mine");

    mcp.notify("notifications/cancelled", json!({"requestId": waiting}))
        .await;
    mcp.call("ping", json!({})).await;
    world.model.open("go");
    let result = mcp.call("tools/call", join).await;
    assert_eq!(each(&reply(&result), "output"), json!(["42"]));
}

#[tokio::test]
async fn a_client_that_leaves_in_mid_join_finds_its_tree_again() {
    let world = World::new().await;
    let mut mcp = connect(&world, &["--session", "s"]).await;
    let gated = script([Step::text("42").when("go")]);
    mcp.call("tools/call", spawn("scout", &[&gated])).await;
    eventually(world.model.until(|log| log.open == 1)).await;
    let join = subagent(json!({"action": "join"}));
    mcp.send("tools/call", join.clone()).await;
    assert_eq!(mcp.finish().await.0, Some(0));

    let mut mcp = connect(&world, &["--session", "s"]).await;
    let listed = mcp
        .call("tools/call", subagent(json!({"action": "list"})))
        .await;
    let expected = json!({"subagentId": "sub-1", "reason": "shutdown", "collected": false});
    assert_has(&reply(&listed)["results"][0], expected);
    mcp.finish().await;

    world.model.open("go");
    let mut mcp = connect(&world, &["--session", "s", "--continue"]).await;
    let joined = reply(&mcp.call("tools/call", join).await);
    assert_has(
        &joined["results"][0],
        json!({"output": "42", "generation": 2}),
    );
}

#[tokio::test]
async fn a_client_that_never_speaks_is_no_error() {
    assert_eq!(World::new().await.run(&["mcp"]).await.code, Some(0));
}

#[tokio::test]
async fn delegate_answers_in_plain_text_and_names_the_child_only_beside_subagent() {
    let world = World::new().await;
    for (tools, names, expected) in [
        ("delegate", json!(["delegate"]), "42"),
        (
            "delegate,subagent",
            json!(["delegate", "subagent"]),
            "42\n\n[sub-1]",
        ),
    ] {
        let mut mcp = connect(&world, &["--tool", tools]).await;
        let tools = mcp.call("tools/list", json!({})).await["tools"].take();
        assert_eq!(each(&tools, "name"), names);
        assert_says(&tools[0]["description"], "- scout: Finds");
        let call = |agent, text: &str| json!({"name": "delegate", "arguments": {"agent": agent, "prompt": script([Step::text(text)])}});
        let result = mcp.call("tools/call", call("scout", "42")).await;
        assert_has(
            &result,
            json!({"isError": false, "content": [{"type": "text", "text": expected}]}),
        );

        let refused = mcp.call("tools/call", call("nobody", "")).await;
        assert_eq!(refused["isError"], true);
        assert_says(&refused["content"][0]["text"], "lead, scout, worker");

        let long = mcp
            .call("tools/call", call("scout", &"x".repeat(30_000)))
            .await;
        let text = long["content"][0]["text"].as_str().unwrap();
        assert!(text.len() < 20_000);
        assert_says(text, "of 30000 bytes");
    }
}

#[tokio::test]
async fn a_delegate_call_that_its_client_leaves_is_taken_up_by_the_next() {
    let world = World::new().await;
    let arguments = json!({"agent": "scout", "prompt": script([Step::text("42").when("go")])});
    let call = json!({"name": "delegate", "arguments": arguments, "_meta": {"progressToken": 1}});
    let mut first = connect(&world, &["--tool", "delegate", "--session", "s"]).await;
    first.send("tools/call", call.clone()).await;
    eventually(world.model.until(|log| log.open == 1)).await;
    first.finish().await;

    world.model.open("go");
    let mut next = connect(
        &world,
        &["--tool", "delegate", "--session", "s", "--continue"],
    )
    .await;
    assert_eq!(
        next.call("tools/call", call).await["content"][0]["text"],
        "42"
    );
    assert!(!world.storage.join("s/sub-2").exists());
}
