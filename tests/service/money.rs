//! What a session may spend, and who is told what was spent.

use subagent::{Action, Code, Limits, Verdict, models::Price};

use super::*;

/// Each of its replies costs a dollar for every four bytes.
fn priced() -> ScriptedModel {
    ScriptedModel::new().price(Price {
        output: 1e6,
        ..Price::default()
    })
}

#[tokio::test]
async fn a_sessions_budget_holds_across_tasks_and_restarts_until_it_is_raised() {
    let dollars = |most: u8| Limits {
        max_session_cost_usd: Some(most.into()),
        ..Limits::default()
    };
    let (model, storage) = (priced(), tempfile::tempdir().unwrap());
    let supervisor = builder(&model)
        .archive(storage.path())
        .start()
        .await
        .unwrap();
    let mut completed = 0;
    for _ in 0..5 {
        let session = supervisor.session("test").limits(dollars(3)).await.unwrap();
        match session.run(task([])).await.unwrap() {
            report if report.status == Status::Completed => completed += 1,
            report => assert_ended(
                &report,
                Reason::Budget,
                "its session is spent (runtime.maxSessionCostUsd)",
            ),
        }
        subagent::testkit::kill_session(&session).await;
    }
    assert_eq!((completed, model.log().requests.len()), (3, 3));
    assert!(
        model.log().requests.iter().all(|it| it.messages.len() == 1),
        "none was told to wrap up"
    );
    let session = supervisor.session("test").limits(dollars(4)).await.unwrap();
    assert_completed(&session.run(task([])).await.unwrap(), "done");

    let (_supervisor, unpriced) = open(builder(&ScriptedModel::new()).limits(dollars(1))).await;
    assert_refused(
        unpriced.spawn(task([])).await,
        Code::InvalidRequest,
        "maxSessionCostUsd",
    );
}

#[tokio::test]
async fn a_sessions_tokens_stop_a_tree_in_mid_work() {
    let limits = Limits {
        max_session_tokens: Some(1),
        ..Limits::default()
    };
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model).limits(limits)).await;
    assert_ended(
        &session.run(task(delegating([]))).await.unwrap(),
        Reason::Budget,
        "maxSessionTokens",
    );
    assert_eq!(model.log().requests.len(), 1);
}

#[tokio::test]
async fn a_report_has_what_its_prompt_cost_in_all_also_across_a_crash() {
    let (model, storage) = (priced(), tempfile::tempdir().unwrap());
    let (supervisor, session) = open(builder(&model).archive(storage.path())).await;
    session
        .spawn(task(delegating(delegating(
            [Step::text("deep").when("go")],
        ))))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 5).await;
    let session = crash_and_continue(&supervisor, &session).await;
    model.open("go");
    let top = session.subagent(sub(1));
    let (report, all) = (top.join().await.unwrap(), session.usage().await.unwrap());
    assert!(
        report.usage == all && report.activity.usage.cost < all.cost,
        "{report:?}"
    );
    top.resume(script([])).await.unwrap();
    assert_eq!(top.join().await.unwrap().usage.cost, 1.0);
}

#[tokio::test]
async fn a_denial_is_no_model_error() {
    let denying = builder(&ScriptedModel::new()).policy(|_, action| async move {
        assert!(matches!(action, Action::Request { .. }));
        Verdict::Deny("unpaid".into())
    });
    let (_supervisor, session) = open(denying).await;
    assert_ended(
        &session.run(task([])).await.unwrap(),
        Reason::Denied,
        "unpaid",
    );
}
