//! The calls of one reply do not race, and no edit is lost.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use subagent::{
    Agent, Task,
    testkit::{Step, script},
    tool_fn,
    tools::Tool,
};

use crate::{common::write, rig::*};

type Trace = Arc<Mutex<Vec<String>>>;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Named {
    name: String,
}

/// A tool that notes when each call begins and ends.
fn traced(name: &'static str, trace: &Trace) -> impl Tool + use<> {
    let trace = trace.clone();
    tool_fn(name, "Takes a second.", move |_, Named { name }| {
        let trace = trace.clone();
        async move {
            trace.lock().push(format!("+{name}"));
            tokio::time::sleep(SECOND).await;
            trace.lock().push(format!("-{name}"));
            Ok("done")
        }
    })
}

async fn trace_of(calls: &[(&str, &str)]) -> Vec<String> {
    let trace = Trace::default();
    let (look, change) = (traced("look", &trace), traced("change", &trace).in_order());
    let rig = Rig::with(|it| {
        it.tool(look)
            .tool(change)
            .limits(limits(|it| it.max_concurrent_subagents = 1))
    })
    .await;
    let reply = calls.iter().fold(Step::default(), |step, (tool, name)| match *tool {
        "delegate" => step.and_call("delegate", json!({"agent": "any", "prompt": script([Step::call("look", json!({"name": name}))])})),
        _ => step.and_call(*tool, json!({"name": name})),
    });
    rig.prompt(Task::main(script([reply])))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();
    trace.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_call_that_changes_things_runs_alone_and_in_its_place() {
    let calls = [
        ("look", "a"),
        ("look", "b"),
        ("change", "c"),
        ("change", "d"),
        ("delegate", "e"),
        ("change", "f"),
    ];
    assert_eq!(
        trace_of(&calls).await.join(" "),
        "+a +b -a -b +c -c +d -d +e -e +f -f"
    );
}

#[tokio::test(start_paused = true)]
async fn at_most_16_calls_run_at_once() {
    let trace = trace_of(&[("look", "a"); 40]).await;
    let running = trace.iter().scan(0, |running, mark| {
        *running += if mark == "+a" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!((running.max(), trace.len()), (Some(16), 80));
}

#[tokio::test(start_paused = true)]
async fn a_change_that_waits_behind_a_child_holds_no_slot() {
    let change = tool_fn("change", "Changes.", |_, (): ()| async { Ok("changed") }).in_order();
    let boss = Agent::new("boss", "Delegates.").tools(["change", "delegate"]);
    let rig = Rig::with(|it| {
        it.tool(change)
            .agent(boss)
            .limits(limits(|it| it.max_concurrent_subagents = 1))
    })
    .await;
    let reply = Step::delegate([("scout", "x")]).and_call("change", json!({}));
    rig.run(Task::new("boss", script([reply]))).await.unwrap();
    assert_eq!(rig.replies(id(1)), ["done", "changed"]);
}

#[tokio::test(start_paused = true)]
async fn a_join_sees_the_spawn_before_it_in_the_same_reply() {
    let rig = Rig::new().await;
    let both = child([Step::text("42")]).and_call("subagent", json!({"action": "join"}));
    assert_eq!(
        rig.finish([both, Step::text("$OUTPUTS")])
            .await
            .output
            .as_deref(),
        Some("42")
    );
}

#[tokio::test]
async fn a_file_that_the_user_changed_between_two_prompts_is_not_overwritten() {
    let scratch = tempfile::tempdir().unwrap();
    let (workspace, file) = (
        scratch.path().join("work"),
        scratch.path().join("work/conf"),
    );
    write(&file, "a = 1\n");
    let rig = Rig::with(|it| {
        it.workspace(&workspace)
            .grant(["read", "write"])
            .archive(scratch.path().join("archive"))
    })
    .await;
    let (read, save) = (
        || Step::call("read", json!({"path": "./conf"})),
        || Step::call("write", json!({"path": "conf", "content": "a = 2\n"})),
    );
    let ask = async |steps: &[Step]| {
        let steps = steps.iter().cloned().chain([Step::text("$RESULT")]);
        rig.prompt(Task::main(script(steps)))
            .await
            .unwrap()
            .join()
            .await
            .unwrap()
            .output
            .unwrap()
    };
    ask(&[read()]).await;
    write(&file, "b = 1\n");
    assert_says(ask(&[save()]).await, "changed since you read it");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "b = 1\n");
    assert_says(ask(&[read(), save(), save()]).await, "Wrote");
}
