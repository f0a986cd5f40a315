//! The library inside a host: tenants, context, feeds, policy and typed results.

use futures::FutureExt;
use serde_json::json;
use subagent::{
    Action, Code, Missed, Reason, Status, Task, Verdict,
    testkit::{Fault, ScriptedModel, Step, script},
    tool_fn,
};

use crate::rig::*;

#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
struct Count {
    count: u32,
}

#[tokio::test(start_paused = true)]
async fn a_tenant_has_only_its_own_models_and_an_open_session_is_shared() {
    let rig = Rig::new().await;
    let own = ScriptedModel::new().named("tenant/own");
    let tenant = rig.supervisor.session("tenant").model(own).await.unwrap();
    let foreign = tenant.spawn(task([]).model("scripted/model")).await;
    assert_eq!(code(foreign), Code::UnknownModel);
    let foreign = rig.spawn(task([]).model("tenant/own")).await;
    assert_eq!(code(foreign), Code::UnknownModel);

    tenant.spawn(task([])).await.unwrap();
    let again = rig.supervisor.session("tenant").await.unwrap();
    assert_eq!(&*again.list().await.unwrap()[0].setup.model, "tenant/own");
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_stops_the_work() {
    let rig = Rig::new().await;
    let session = rig.supervisor.new_session().await.unwrap();
    session.spawn(task(chain(2, Step::hang()))).await.unwrap();
    settle().await;
    assert_eq!(rig.model.log().open, 1);
    drop(session);
    settle().await;
    assert_eq!(rig.model.log().open, 0);
}

#[tokio::test(start_paused = true)]
async fn a_tool_learns_its_place_and_the_hosts_value() {
    let whoami = tool_fn("whoami", "x", |cx, _: Count| async move {
        let (place, user) = (cx.place(), cx.get::<&str>()?);
        Ok(json!([place.subagent, place.ancestors, user]))
    });
    let rig = Rig::with(|builder| builder.tool(whoami).context("ada")).await;
    let call = Step::call("whoami", json!({"count": 1}));
    rig.finish(chain(2, call)).await;
    assert_eq!(rig.replies(id(2)), [json!(["sub-2", ["sub-1"], "ada"])]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_resets_the_deltas_and_its_usage_outlives_the_record() {
    let rig = Rig::new().await;
    let mut deltas = rig.deltas();
    let report = rig.run(task([Step::text("a b").once(Fault::Cut)])).await;
    let mut shown = String::new();
    while let Some(Some(Ok(delta))) = deltas.recv().now_or_never() {
        shown += if delta.reset { "|" } else { &delta.text };
    }
    assert_eq!(shown, "a b|a b");
    let usage = rig.usage().await.unwrap();
    assert_eq!((usage, usage.output), (report.unwrap().activity.usage, 2));
}

#[tokio::test(start_paused = true)]
async fn a_slow_subscriber_slows_nobody_and_is_told_how_much_it_missed() {
    let rig = Rig::new().await;
    let (_, mut events) = rig.subscribe().await.unwrap();
    let batch = (0..99).fold(nap(0), |step, _| {
        step.and_call("nap", json!({"seconds": 0}))
    });
    for _ in 0..350 {
        rig.run(task([batch.clone()])).await.unwrap();
    }
    let (mut next, mut missed) = (1, 0);
    while let Some(Some(event)) = tokio::task::unconstrained(events.recv()).now_or_never() {
        match event {
            Ok(event) => assert_eq!(std::mem::replace(&mut next, event.seq + 1), event.seq),
            Err(Missed(count)) => (next, missed) = (next + count, missed + count),
        }
    }
    assert!(missed > 0);
}

#[tokio::test(start_paused = true)]
async fn the_policy_judges_every_depth_and_a_question_for_nobody_is_a_denial() {
    let rig = Rig::with(|builder| {
        builder.policy(|place, action| async move {
            match (action, place.ancestors.len()) {
                (Action::Tool { name, .. }, 1) if name == "nap" => Verdict::Ask("May it?".into()),
                (Action::Request { .. }, 2) => Verdict::Deny("too deep".into()),
                _ => Verdict::Allow,
            }
        })
    })
    .await;
    rig.finish([child([nap(1), child([]), Step::join()])]).await;
    let replies = rig.replies(id(2));
    assert_says(&replies[0], "nobody to ask");
    assert_says(each(&replies[2], "failure"), "too deep");
    assert!(rig.requests(id(3)).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_typed_result_may_be_wrong_twice() {
    let rig = Rig::new().await;
    let after_mistakes = async |mistakes| {
        let mut steps = vec![Step::text(r#"{"count": "many"}"#); mistakes];
        steps.push(Step::text(r#"{"count": 3}"#));
        let task = Task::new("any", script(steps)).output::<Count>();
        rig.run(task).await.unwrap()
    };
    assert_eq!(after_mistakes(2).await.value(), Ok(Count { count: 3 }));
    assert_eq!(count(&rig.heard(id(1)), "/count"), 2);
    let failed = after_mistakes(3).await;
    assert_eq!(end(&failed), (Status::Failed, Some(Reason::InvalidOutput)));
    assert!(failed.value::<Count>().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_drain_takes_no_new_work_and_lets_the_turn_in_progress_finish() {
    let rig = Rig::new().await;
    rig.start([nap(9)]).await;
    let (_, mut events) = rig.subscribe().await.unwrap();
    settle().await;
    let meanwhile = async {
        settle().await;
        assert_eq!(code(rig.spawn(task([])).await), Code::Closed);
    };
    tokio::join!(rig.supervisor.drain(SECOND * 60), meanwhile);
    let mut kinds = Vec::new();
    while let Some(Ok(event)) = events.recv().await {
        kinds.push(json!(event)["type"].take());
    }
    assert!(
        kinds.ends_with(&["toolFinished", "waiting", "ending", "ended"].map(Into::into)),
        "{kinds:?}"
    );
    assert_eq!(rig.model.log().requests.len(), 1);
}
