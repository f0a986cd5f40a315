//! Calls as models really write them.

use serde_json::{Value, json};
use subagent::{
    Code,
    Delegation::{self, PiSubagent, Subagent},
    testkit::Step,
};

use crate::rig::*;

/// The reply of a fresh session with one ended subagent, less the times in it.
async fn reply(tool: Delegation, arguments: Value) -> Value {
    let rig = Rig::new().await;
    rig.finish([Step::text("output")]).await;
    let reply = rig.call(tool, arguments.clone()).await;
    let mut reply = reply.unwrap_or_else(|error| panic!("{arguments}: {error}"));
    for child in reply.as_array_mut().into_iter().flatten() {
        child["activity"].take();
    }
    reply
}

#[tokio::test(start_paused = true)]
async fn filler_in_every_unused_field_is_the_same_as_the_clean_call() {
    let spawn = json!({"agent": "any", "prompt": "x", "label": "x"});
    for (tool, clean) in [
        (Subagent, json!({"action": "spawn", "spawns": [spawn]})),
        (Subagent, json!({"action": "agents"})),
        (Subagent, on("join", &["sub-1"])),
        (Subagent, on("result", &["sub-1"])),
        (Subagent, on("remove", &["sub-1"])),
        (PiSubagent, json!({"action": "spawn", "task": "x"})),
        (PiSubagent, json!({"action": "wait", "id": "sub-1"})),
        (PiSubagent, json!({"action": "wait", "ids": ["sub-1"]})),
        (PiSubagent, json!({"action": "result", "id": "sub-1"})),
    ] {
        let (expected, schema) = (
            reply(tool, clean.clone()).await,
            tool.definition().parameters,
        );
        let fill = |object: &mut Value, schema: &Value, filler: &Value| {
            for name in schema["properties"].as_object().unwrap().keys() {
                let object = object.as_object_mut().unwrap();
                object.entry(name).or_insert(filler.clone());
            }
        };
        for filler in json!([null, "", [], 0, false, "[]"]).as_array().unwrap() {
            let mut sloppy = clean.clone();
            if let Some(item) = sloppy.pointer_mut("/spawns/0") {
                fill(item, &schema["properties"]["spawns"]["items"], filler);
            }
            fill(&mut sloppy, &schema, filler);
            assert_eq!(reply(tool, sloppy.clone()).await, expected, "{sloppy}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn arrays_and_numbers_in_strings_are_read() {
    let spawns = json!([{"agent": "any", "prompt": "x", "label": "x", "maxTurns": "3"}]);
    for (clean, sloppy) in [
        (
            json!({"action": "spawn", "spawns": spawns}),
            json!({"action": "spawn", "spawns": spawns.to_string(), "waitMs": "0"}),
        ),
        (
            json!({"action": "result", "subagentIds": ["sub-1"], "offset": 2}),
            json!({"action": "result", "subagentIds": "[\"sub-1\"]", "offset": "2"}),
        ),
        (
            json!({"action": "join", "subagentIds": ["sub-1"], "waitFor": "any", "waitMs": 5}),
            json!({"action": " Join", "subagentIds": "sub-1", "waitFor": "ANY", "waitMs": 5.0}),
        ),
        (
            json!({"action": "list", "collected": false}),
            json!({"action": "list", "collected": "false"}),
        ),
    ] {
        assert_eq!(reply(Subagent, sloppy).await, reply(Subagent, clean).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_call_is_refused_by_name_and_changes_nothing() {
    let rig = Rig::new().await;
    rig.start([]).await;
    settle().await;
    let before = rig.snapshot().await.unwrap();
    for (tool, call, named) in [
        (Subagent, json!(null), "object"),
        (Subagent, json!([1]), "object"),
        (Subagent, json!({}), "agents, list, spawn"),
        (Subagent, json!({"action": "wait"}), "join"),
        (Subagent, json!({"action": "join", "id": "sub-1"}), "`id`"),
        (Subagent, json!({"action": "join", "offset": 3}), "`offset`"),
        (Subagent, json!({"action": "join", "waitMs": -1}), "waitMs"),
        (
            Subagent,
            json!({"action": "join", "waitMs": "soon"}),
            "waitMs",
        ),
        (
            Subagent,
            json!({"action": "join", "waitFor": "most"}),
            "`any`",
        ),
        (
            Subagent,
            json!({"action": "list", "statuses": ["done"]}),
            "`completed`",
        ),
        (Subagent, json!({"action": "spawn"}), "spawns"),
        (
            Subagent,
            json!({"action": "spawn", "prompt": "x"}),
            "`prompt`",
        ),
        (
            Subagent,
            json!({"action": "spawn", "spawns": "[{\"agent\": "}),
            "spawns",
        ),
        (
            Subagent,
            json!({"action": "join", "subagentIds": [{"id": 1}]}),
            "subagentIds",
        ),
        (Subagent, on("cancel", &[]), "subagentIds"),
        (Subagent, on("result", &["sub-1", "sub-1"]), "one"),
        (PiSubagent, json!({"action": "join"}), "wait"),
        (PiSubagent, json!({"action": "stop"}), "`id`"),
        (
            PiSubagent,
            json!({"action": "stop", "ids": ["sub-1"]}),
            "`ids`",
        ),
        (
            PiSubagent,
            json!({"action": "send", "id": "sub-1"}),
            "`task`",
        ),
    ] {
        let Err(error) = rig.call(tool, call.clone()).await else {
            panic!("{call} was accepted");
        };
        assert_eq!(error.code, Code::InvalidRequest, "{call}");
        assert_says(error, named);
    }
    assert_eq!(rig.snapshot().await.unwrap(), before);
}

#[tokio::test(start_paused = true)]
async fn a_bad_field_of_an_item_is_refused_by_name() {
    let rig = Rig::new().await;
    for (field, value) in [
        ("tools", json!(["bash"])),
        ("thinking", json!("hard")),
        ("maxTurns", json!(1.5)),
        ("prompt", json!({"text": "x"})),
        ("label", json!(null)),
    ] {
        let mut spawn = json!({"agent": "any", "prompt": "x", "label": "x"});
        spawn[field] = value;
        let item = rig
            .item(json!({"action": "spawn", "spawns": [spawn]}))
            .await;
        assert_eq!(item["code"], "invalid_request");
        assert_says(&item["error"], field);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_does_not_echo_a_huge_argument() {
    let (rig, huge) = (Rig::new().await, "x".repeat(100_000));
    let mut calls = vec![
        json!({"action": huge}),
        json!({"action": "list", &huge: 1}),
        json!({"action": "list", "statuses": huge}),
        json!({"action": "steer", "messages": [{"subagentId": huge, "message": "x"}]}),
        on("join", &[&huge]),
    ];
    for field in ["agent", "model", "thinking", "cwd", "skills", "label"] {
        let mut spawn = json!({"agent": "any", "prompt": "x", "label": "x"});
        spawn[field] = huge.as_str().into();
        calls.push(json!({"action": "spawn", "spawns": [spawn]}));
    }
    for call in calls {
        let reply = format!("{:?}", rig.call(Subagent, call).await);
        assert!(reply.len() < 2000, "{reply:.400}");
    }
}
