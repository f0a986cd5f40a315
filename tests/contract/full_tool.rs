//! The `subagent` tool, action by action.

use serde_json::{Value, json};
use subagent::{
    Delegation,
    testkit::{Fault, Step, script},
};

use crate::rig::*;

fn spawn(spawns: Value) -> Value {
    json!({"action": "spawn", "spawns": spawns})
}

#[test]
fn both_definitions_are_small_and_plain() {
    for (tool, name, actions) in [
        (Delegation::Subagent, "subagent", 10),
        (Delegation::PiSubagent, "pi_subagent", 7),
    ] {
        let it = tool.definition();
        let whole =
            json!({"name": it.name, "description": it.description, "parameters": it.parameters});
        let whole = whole.to_string();
        assert_eq!(it.name, name);
        assert!(whole.len() < 2000, "{name}: {} bytes", whole.len());
        for keyword in ["anyOf", "oneOf", "$ref"] {
            assert!(!whole.contains(keyword));
        }
        assert!(jsonschema::meta::is_valid(&it.parameters));
        let listed = it.parameters["properties"]["action"]["enum"].as_array();
        assert_eq!(listed.unwrap().len(), actions);
        for action in listed.unwrap() {
            assert_says(&it.description, action.as_str().unwrap());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn agents_lists_each_definition() {
    let reply = Rig::new().await.tool(json!({"action": "agents"})).await;
    assert_eq!(
        each(&reply, "name"),
        json!(["any", "lead", "scout", "worker"])
    );
    let sources = json!(["host", "builtin", "builtin", "builtin"]);
    assert_eq!(each(&reply, "source"), sources);
    let scout = &reply["results"][2];
    let expected = "description model name ok skills source thinking tools";
    assert_eq!(fields(scout), expected);
    assert_eq!(scout["tools"], json!(["read", "grep", "find", "ls"]));
}

#[tokio::test(start_paused = true)]
async fn spawn_returns_at_once() {
    let rig = Rig::new().await;
    let item = json!({"agent": "any", "prompt": script([Step::hang()]), "label": "slow"});
    let expected = json!({"action": "spawn", "results": [{
        "ok": true, "subagentId": "sub-1", "label": "slow", "agent": "any", "generation": 1,
        "initiatedBy": "model", "status": "queued", "collected": false,
        "actionHints": ["steer", "cancel", "inspect", "join"],
    }]});
    assert_eq!(rig.tool(spawn(json!([item]))).await, expected);
}

#[tokio::test(start_paused = true)]
async fn items_fail_alone_in_input_order_and_use_no_capacity() {
    let rig = Rig::limited(|limits| limits.max_conversations = 2).await;
    let with = |field: &str, value: Value| {
        let mut item = json!({"agent": "any", "prompt": "x", "label": "same"});
        item[field] = value;
        item
    };
    let good = with("prompt", json!("y"));
    let reply = rig.tool(spawn(json!([
        with("agent", json!("nobody")),
        good,
        with("model", json!("no/such")),
        with("skills", json!(["juggling"])),
        with("label", json!(" ")),
        {},
        good,
        good,
    ])));
    let reply = reply.await;
    let codes = json!([
        "unknown_agent",
        null,
        "unknown_model",
        "unknown_skill",
        "invalid_request",
        "invalid_request",
        null,
        "capacity"
    ]);
    assert_eq!(each(&reply, "code"), codes);
    assert_eq!(reply["results"][6]["subagentId"], "sub-2");
    assert_eq!(fields(&reply["results"][0]), "code error ok");
    assert_says(&reply["results"][0]["error"], "lead, scout, worker");
    assert_says(&reply["results"][2]["error"], "scripted/model");
}

#[tokio::test(start_paused = true)]
async fn list_nests_descendants_and_filters_children() {
    let rig = Rig::new().await;
    rig.start(chain(3, Step::hang())).await;
    settle().await;
    rig.finish([]).await;
    rig.start([]).await;
    settle().await;
    let ids = async |mut filter: Value| {
        filter["action"] = "list".into();
        each(&rig.tool(filter).await, "subagentId")
    };
    assert_eq!(ids(json!({})).await, json!(["sub-1", "sub-4", "sub-5"]));
    assert_eq!(ids(json!({"collected": true})).await, json!(["sub-4"]));
    let unread = json!({"statuses": ["completed", "failed"], "collected": false});
    assert_eq!(ids(unread).await, json!(["sub-5"]));

    let nested = |id, descendants| json!([{"subagentId": id, "label": "child", "agent": "any", "status": "running", "descendants": descendants}]);
    let first = rig.item(json!({"action": "list"})).await;
    assert_eq!(
        first["descendants"],
        nested("sub-2", nested("sub-3", json!([])))
    );
}

#[tokio::test(start_paused = true)]
async fn join_without_ids_takes_the_children_that_are_not_collected() {
    let rig = Rig::new().await;
    let join = json!({"action": "join"});
    rig.finish([]).await;
    rig.start([slowly("slow", 200)]).await;
    rig.start([Step::text("").always(Fault::BadKey)]).await;
    let reply = rig.tool(join.clone()).await;
    assert_eq!(fields(&reply), "action results");
    assert_eq!(each(&reply, "output"), json!(["slow", null]));
    let failed =
        json!({"ok": true, "status": "failed", "reason": "model_error", "collected": true});
    assert_has(&reply["results"][1], failed);
    assert_says(&reply["results"][1]["failure"], "bad key");
    assert_eq!(
        rig.tool(join).await,
        json!({"action": "join", "results": []})
    );
}

#[tokio::test(start_paused = true)]
async fn join_polls_times_out_or_takes_the_first_and_collects_only_what_has_ended() {
    let rig = Rig::new().await;
    rig.start([slowly("slow", 60)]).await;
    rig.start([slowly("quick", 9)]).await;
    for wait_ms in [0, 1000] {
        let reply = rig.tool(json!({"action": "join", "waitMs": wait_ms})).await;
        assert_eq!(reply["timedOut"], true);
        assert_eq!(each(&reply, "collected"), json!([false, false]));
    }
    let reply = rig.tool(json!({"action": "join", "waitFor": "any"})).await;
    assert_eq!(reply.get("timedOut"), None);
    assert_eq!(each(&reply, "output"), json!([null, "quick"]));
    assert_eq!(each(&reply, "collected"), json!([false, true]));

    let poll = json!({"action": "join", "subagentIds": ["sub-2"], "waitMs": 0});
    assert_eq!(rig.tool(poll).await.get("timedOut"), None);
}

#[tokio::test(start_paused = true)]
async fn steer_resume_cancel_and_remove_answer_for_each_id() {
    let rig = Rig::new().await;
    rig.start([Step::hang()]).await;
    rig.finish(chain(2, Step::text("x"))).await;
    let ids = ["sub-1", "sub-2", "sub-9"];
    let codes = async |call| {
        let reply = rig.tool(call).await;
        assert_eq!(each(&reply, "subagentId"), json!(ids));
        each(&reply, "code")
    };
    let messages = ids.map(|id| json!({"subagentId": id, "message": "x"}));
    let steered = codes(json!({"action": "steer", "messages": messages})).await;
    assert_eq!(steered, json!([null, "not_running", "not_found"]));
    let resumes = ids.map(|id| json!({"subagentId": id, "prompt": script([Step::hang()])}));
    let resumed = codes(json!({"action": "resume", "resumes": resumes})).await;
    assert_eq!(resumed, json!(["active", null, "not_found"]));
    let refused = codes(on("remove", &ids)).await;
    assert_eq!(refused, json!(["active", "active", "not_found"]));
    let cancelled = codes(on("cancel", &ids)).await;
    assert_eq!(cancelled, json!([null, null, "not_found"]));
    let removed = each(&rig.tool(on("remove", &ids)).await, "removedIds");
    assert_eq!(removed, json!([["sub-1"], ["sub-2", "sub-3"], null]));
}

#[tokio::test(start_paused = true)]
async fn inspect_shows_the_configuration_the_activity_and_earlier_generations() {
    let rig = Rig::new().await;
    let first = task(chain(2, Step::text("old output"))).max_turns(7);
    let subagent = rig.spawn(first).await.unwrap();
    subagent.join().await.unwrap();
    subagent
        .resume(script([nap(2), Step::hang()]))
        .await
        .unwrap();
    settle().await;
    subagent.steer("seen").await.unwrap();
    tokio::time::sleep(SECOND * 2).await;
    subagent.steer("unseen").await.unwrap();

    let item = rig.item(on("inspect", &["sub-1"])).await;
    let expected = json!({
        "phase": "working", "model": "scripted/model", "tools": ["nap", "subagent"], "maxTurns": 7,
        "timeoutMs": 1_800_000, "generation": 2, "latestText": "working",
        "steering": [{"message": "seen", "state": "delivered"}, {"message": "unseen", "state": "pending"}],
    });
    assert_has(&item, expected);
    assert_says(&item["lastTools"], "nap");
    assert_eq!(each(&item["history"], "status"), json!(["completed"]));
    assert_eq!(item["history"][0].get("output"), None);

    let activity = &item["activity"];
    let expected = json!({
        "modelTurns": 2, "toolCalls": 1, "lastTool": "nap", "queuedMessages": 1, "restarts": 0,
        "finishedAt": null, "elapsedMs": 3000,
    });
    assert_has(activity, expected);
    assert!(activity["startedAt"].as_u64() < activity["lastActivityAt"].as_u64());
    let usage = "cacheRead cacheWrite cost input output";
    assert_eq!(fields(&activity["usage"]), usage);
    assert_eq!(item["subtreeUsage"], json!(rig.usage().await.unwrap()));
}

#[tokio::test(start_paused = true)]
async fn inspect_stays_small_whatever_the_subagent_was_given_or_wrote() {
    let rig = Rig::new().await;
    let bulk = "x".repeat(100_000);
    let subagent = rig.start([Step::text(&bulk).always(Fault::Hang)]).await;
    settle().await;
    for _ in 0..9 {
        subagent.steer(&bulk).await.unwrap();
    }
    for action in ["inspect", "cancel", "inspect"] {
        let bytes = rig.tool(on(action, &["sub-1"])).await.to_string().len();
        assert!(bytes < 10_000, "{action}: {bytes}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_subagent_gets_compact_json_and_can_correct_a_bad_call() {
    let rig = Rig::new().await;
    let malformed = delegate(json!("{\"action\": "));
    let steps = [malformed, delegate(json!({"action": "fly"})), Step::join()];
    assert_eq!(rig.finish(steps).await.output.unwrap(), "done");
    for reply in &rig.replies(id(1))[..2] {
        assert_has(reply, json!({"ok": false, "code": "invalid_request"}));
    }
    let scene = rig.last_request(id(1));
    let last = scene.results().last();
    assert_eq!(last, Some(r#"{"action":"join","results":[]}"#));
}
