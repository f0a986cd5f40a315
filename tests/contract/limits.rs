//! What happens at each limit.

use serde_json::json;
use subagent::{
    Code, Limits, Reason, Status, Supervisor, Task,
    models::Price,
    testkit::{Fault, ScriptedModel, Step, script},
};

use crate::rig::*;

const WRAP_UP: &str = "almost out of";

/// For each request of the first subagent, how often it has been told to wrap up.
fn warnings(rig: &Rig) -> Vec<usize> {
    let requests = rig.requests(id(1));
    let warnings = requests.iter().map(|scene| {
        let texts = scene.user_messages();
        texts.filter(|text| text.contains(WRAP_UP)).count()
    });
    warnings.collect()
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let expected = json!({
        "maxConcurrentSubagents": 4, "maxConversations": 100, "maxTasksPerCall": 8, "maxDepth": 5,
        "timeoutMs": 1_800_000, "maxTurns": 100, "maxRequests": 2000, "maxTokens": null,
        "maxCostUsd": null, "maxSessionTokens": null, "maxSessionCostUsd": null,
        "completionNotify": "auto", "stallTimeoutMs": 300_000,
    });
    assert_eq!(json!(Limits::default()), expected);
}

#[tokio::test]
async fn a_limit_of_zero_is_refused_by_name() {
    let builder = Supervisor::builder().limits(limits(|limits| limits.max_depth = 0));
    assert_says(builder.start().await.unwrap_err(), "runtime.maxDepth");
}

#[tokio::test(start_paused = true)]
async fn a_full_session_names_what_can_be_removed_and_does_all_else() {
    let rig = Rig::limited(|limits| limits.max_conversations = 3).await;
    let active = rig.start([Step::hang()]).await;
    rig.finish(chain(2, Step::text("x"))).await;
    let error = rig.spawn(task([])).await.unwrap_err();
    assert_eq!(error.code, Code::Capacity);
    assert!(error.message.ends_with("removed: sub-2"), "{error}");

    active.steer("x").await.unwrap();
    rig.sub(2).resume("more").await.unwrap();
    rig.sub(2).join().await.unwrap();
    rig.sub(2).remove().await.unwrap();
    for _ in 0..9 {
        rig.run(task(chain(2, Step::text("x")))).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_nine_is_refused_whole() {
    let rig = Rig::new().await;
    let spawn = json!({"agent": "any", "prompt": "x", "label": "x"});
    for (action, field, item) in [
        ("spawn", "spawns", spawn),
        (
            "resume",
            "resumes",
            json!({"subagentId": "x", "prompt": "x"}),
        ),
        (
            "steer",
            "messages",
            json!({"subagentId": "x", "message": "x"}),
        ),
    ] {
        let batch = |size| json!({"action": action, field: vec![&item; size]});
        let refused = rig.call(Default::default(), batch(9)).await;
        assert_eq!(code(refused), Code::InvalidRequest);
        assert_eq!(
            rig.tool(batch(8)).await["results"][7]["ok"],
            action == "spawn"
        );
    }
    assert_eq!(rig.list().await.unwrap().len(), 8);
}

#[tokio::test(start_paused = true)]
async fn the_fifth_level_cannot_spawn() {
    let rig = Rig::new().await;
    rig.finish(chain(6, Step::text("too deep"))).await;
    assert_eq!(rig.tree().await.unwrap().len(), 5);
    assert_eq!(each(&rig.replies(id(5))[0], "code"), json!(["depth"]));
}

#[tokio::test(start_paused = true)]
async fn a_prompt_or_message_may_be_one_mebibyte_and_not_blank() {
    let rig = Rig::new().await;
    let active = rig.start([Step::hang()]).await;
    rig.finish([]).await;
    let most = "x".repeat(1 << 20);
    for bad in [most.clone() + "x", " \n".into()] {
        let spawned = rig.spawn(Task::new("any", &bad)).await;
        assert_eq!(code(spawned), Code::InvalidRequest);
        assert_eq!(code(active.steer(&bad).await), Code::InvalidRequest);
        assert_eq!(code(rig.sub(2).resume(&bad).await), Code::InvalidRequest);
    }
    active.steer(&most).await.unwrap();
    rig.sub(2).resume(&most).await.unwrap();
    rig.spawn(Task::new("any", most)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_spawn_can_lower_the_limits_and_not_raise_them() {
    let rig = Rig::limited(|limits| (limits.max_turns, limits.timeout_ms) = (3, 5000)).await;
    let reason = async |task: Task| rig.run(task).await.unwrap().reason;
    let turns = |count| task(vec![nap(0); count]);
    assert_eq!(reason(turns(2)).await, None);
    assert_eq!(reason(turns(2).max_turns(2)).await, Some(Reason::MaxTurns));
    assert_eq!(reason(turns(3).max_turns(9)).await, Some(Reason::MaxTurns));
    let takes = |seconds| task([nap(seconds)]);
    let late = Some(Reason::Deadline);
    assert_eq!(reason(takes(4)).await, None);
    assert_eq!(reason(takes(4).timeout(SECOND * 3)).await, late);
    assert_eq!(reason(takes(6).timeout(SECOND * 9)).await, late);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_cancels_the_children() {
    let rig = Rig::new().await;
    let task = task([child([nap(60)]), nap(60)]).timeout(SECOND);
    rig.spawn(task).await.unwrap().join().await.unwrap();
    let orphan = rig.sub(2).info().await.unwrap();
    assert_eq!(end(&orphan), (Status::Cancelled, Some(Reason::ParentEnded)));
}

#[tokio::test(start_paused = true)]
async fn a_model_is_told_to_wrap_up_before_its_last_turn() {
    let rig = Rig::limited(|limits| limits.max_turns = 3).await;
    let report = rig.finish([nap(0), nap(0), Step::text("in time")]).await;
    assert_eq!(report.status, Status::Completed);
    assert_eq!(warnings(&rig), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_model_is_told_once_to_wrap_up_after_nine_tenths_of_its_budget() {
    let rig = Rig::limited(|limits| limits.max_requests = 20).await;
    let report = rig.finish(vec![nap(0); 30]).await;
    assert_eq!(end(&report), (Status::Stopped, Some(Reason::Budget)));
    assert_eq!(warnings(&rig), [[0; 18].as_slice(), &[1, 1]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_subtree_shares_one_budget_of_requests_which_is_never_overdrawn() {
    let rig = Rig::limited(|limits| limits.max_requests = 25).await;
    let children = [(); 8].map(|()| ("any", script(vec![nap(1); 9])));
    let report = rig.finish([Step::spawn(children), Step::join()]).await;
    assert_eq!(report.reason, Some(Reason::Budget));
    assert_eq!(rig.model.log().requests.len(), 25);
}

#[tokio::test(start_paused = true)]
async fn retries_draw_on_the_budget() {
    let rig = Rig::limited(|limits| limits.max_requests = 2).await;
    let report = rig.finish([nap(0).always(Fault::ServerError)]).await;
    assert_eq!(report.reason, Some(Reason::Budget));
    assert_eq!(rig.model.log().requests.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn only_a_prompt_from_outside_opens_a_budget() {
    let rig = Rig::limited(|limits| limits.max_requests = 8).await;
    let resumes = json!([{"subagentId": "$1", "prompt": script(vec![nap(1); 9])}]);
    let resume = delegate(json!({"action": "resume", "resumes": resumes}));
    let steps = [child([]), Step::join(), resume, Step::join()];
    assert_eq!(rig.finish(steps).await.reason, Some(Reason::Budget));
    assert_eq!(rig.model.log().requests.len(), 8);

    rig.sub(1).resume(script(vec![nap(0); 7])).await.unwrap();
    assert_eq!(rig.sub(1).join().await.unwrap().status, Status::Completed);
    assert_eq!(rig.finish(vec![nap(0); 7]).await.status, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn each_prompt_to_the_main_agent_opens_a_budget_that_its_children_share() {
    let rig = Rig::limited(|limits| limits.max_requests = 5).await;
    for prompts in 1..=2 {
        let prompt = script([child(vec![nap(1); 9]), Step::join()]);
        let main = rig.prompt(Task::new("main", prompt)).await.unwrap();
        assert_eq!(main.join().await.unwrap().reason, Some(Reason::Budget));
        assert_eq!(rig.model.log().requests.len(), prompts * 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_gets_fresh_time_and_turns() {
    let rig = Rig::limited(|limits| (limits.max_turns, limits.timeout_ms) = (2, 5000)).await;
    rig.finish([nap(4)]).await;
    rig.sub(1).resume(script([nap(4)])).await.unwrap();
    assert_eq!(rig.sub(1).join().await.unwrap().status, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn tokens_and_dollars_overshoot_only_by_the_request_in_flight() {
    let dollar_a_token = Price {
        input: 1e6,
        output: 1e6,
        ..Price::default()
    };
    for limits in [
        limits(|limits| limits.max_tokens = Some(100)),
        limits(|limits| limits.max_cost_usd = Some(100.0)),
    ] {
        let model = ScriptedModel::with(|_| nap(0)).price(dollar_a_token);
        let rig = Rig::on(model, |builder| builder.limits(limits)).await;
        let (_, mut events) = rig.subscribe().await.unwrap();
        let report = rig.run(Task::new("any", "x")).await.unwrap();
        assert_eq!(report.reason, Some(Reason::Budget));
        let mut used = Vec::new();
        while used.len() < rig.model.log().requests.len() {
            let event = events.recv().await.unwrap().unwrap();
            if let subagent::EventKind::Used { usage } = event.kind {
                used.push(usage.tokens());
            }
        }
        let (total, last) = (used.iter().sum::<u64>(), used.last().unwrap());
        assert!(total >= 100 && total - last < 100, "{used:?}");
        assert_eq!(rig.usage().await.unwrap().cost, total as f64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dollar_limit_on_a_model_without_a_price_is_refused_up_front() {
    let rig = Rig::limited(|limits| limits.max_cost_usd = Some(1.0)).await;
    assert_says(rig.spawn(task([])).await.unwrap_err(), "maxCostUsd");
    assert_eq!(rig.list().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn a_model_that_always_spawns_ends_at_the_default_limits() {
    let model = ScriptedModel::with(|_| Step::spawn([("any", "again"); 2]));
    let rig = Rig::on(model, |builder| builder).await;
    assert_eq!(rig.finish([]).await.status, Status::Stopped);
    let tree = rig.tree().await.unwrap();
    assert!(tree.len() <= 100 && rig.model.log().requests.len() <= 2000);
    for info in tree {
        assert!(info.status.has_ended() && info.depth <= 5);
    }
}
