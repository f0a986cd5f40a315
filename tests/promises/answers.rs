//! Success is never false, spending is always counted, and bad input fails alone.

use serde_json::json;
use subagent::{
    Reason, Status, SubagentId, Supervisor, Task,
    models::{Api, Provider},
    testkit::{Fault, ScriptedModel, Step, script},
};

use crate::rig::*;

const MARKUP: &str = r#"<tool_call>{"name": "nap", "arguments": {"seconds": 1}}</tool_call>"#;

#[tokio::test(start_paused = true)]
async fn a_last_reply_without_an_answer_is_asked_for_once_more_and_then_fails() {
    let looking = || Step::text("Let me look.").and_call("nap", json!({"seconds": 0}));
    for nothing in ["", "<think>hm</think>", MARKUP] {
        let rig = Rig::new().await;
        let nothing = || Step::text(nothing);
        let report = rig
            .finish([looking(), nothing(), nothing(), Step::text("late")])
            .await;
        assert_eq!(
            (report.reason, report.output.as_deref()),
            (Some(Reason::EmptyReply), Some("Let me look."))
        );
        assert_eq!(count(&rig.heard(report.id), "final answer"), 1);
    }
    // A model that recovers may stumble again.
    let rig = Rig::new().await;
    let report = rig
        .finish([
            Step::text(MARKUP),
            looking(),
            Step::text(MARKUP),
            Step::text("42"),
        ])
        .await;
    assert_eq!(
        (report.status, report.output.as_deref()),
        (Status::Completed, Some("42"))
    );
}

#[tokio::test]
async fn commentary_alone_is_no_answer() {
    let reply = |phase: &str, text: &str| {
        let content = json!([{"type": "output_text", "text": text}]);
        let item = json!({"type": "message", "id": "m", "phase": phase, "content": content});
        let done = json!({"type": "response.completed", "response": {"status": "completed", "output": [item]}});
        format!("data: {done}\n\n")
    };
    let routes = axum::Router::new().fallback(move |body: String| async move {
        let events = match body.contains("held no answer") {
            true => reply("final_answer", "42"),
            false => reply("commentary", "I will look."),
        };
        ([("content-type", "text/event-stream")], events)
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let provider = Provider::new(
        "local",
        Api::Responses,
        &format!("http://{}", listener.local_addr().unwrap()),
    );
    tokio::spawn(axum::serve(listener, routes).into_future());
    let supervisor = Supervisor::builder()
        .model(provider.unwrap().model("m"))
        .start()
        .await
        .unwrap();
    let report = supervisor
        .new_session()
        .await
        .unwrap()
        .run(Task::new("scout", "?"))
        .await
        .unwrap();
    assert_eq!(
        (report.output.as_deref(), report.activity.model_turns),
        (Some("42"), 2)
    );
    // The server reported no usage.
    let usage = report.activity.usage;
    assert!(
        usage.input > 100 && usage.output > 0 && usage.estimated == usage.tokens(),
        "{usage:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_summary_that_is_cut_short_replaces_nothing() {
    let model =
        ScriptedModel::with(
            |scene| match (scene.tools.is_empty(), scene.results().count()) {
                (true, _) => Step::text("half a summ").always(Fault::Truncate),
                (false, 0..3) => nap(0),
                (false, _) => Step::text("?").always(Fault::Overflow),
            },
        );
    let rig = Rig::on(model, |builder| builder).await;
    assert_says(
        rig.finish([]).await.failure.as_ref().unwrap(),
        "no whole summary",
    );
    let requests = rig.model.log().requests;
    assert!(
        !requests
            .iter()
            .any(|scene| scene.user_messages().any(|it| it.contains("half a summ")))
    );
}

#[tokio::test]
async fn a_request_that_is_cancelled_is_estimated_and_one_that_is_refused_is_free() {
    let model = ScriptedModel::new();
    let server = model.serve().await.unwrap();
    let provider = Provider::new("local", Api::ChatCompletions, server.base_url()).unwrap();
    let supervisor = Supervisor::builder()
        .model(provider.model("m"))
        .start()
        .await
        .unwrap();
    let session = supervisor.new_session().await.unwrap();
    let refused = session.run(Task::new(
        "scout",
        script([Step::text("").always(Fault::BadKey)]),
    ));
    assert_eq!(refused.await.unwrap().activity.usage.tokens(), 0);

    let mut deltas = session.deltas();
    let long = Step::text("x".repeat(4000)).always(Fault::Hang);
    let subagent = session
        .spawn(Task::new("scout", script([long])))
        .await
        .unwrap();
    deltas.recv().await;
    let usage = subagent.cancel().await.unwrap().activity.usage;
    assert!(
        usage.input > 1000 && usage.output == 1000 && usage.estimated == usage.tokens(),
        "{usage:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_message_that_can_never_fit_fails_alone_and_costs_no_summary() {
    for place in ["first prompt", "later prompt", "steer"] {
        let rig = Rig::on(ScriptedModel::new().context_window(10_000), |builder| {
            builder
        })
        .await;
        let (ask, huge) = (
            async |text: &str| rig.prompt(Task::main(text)).await.unwrap(),
            "log ".repeat(20_000),
        );
        if place != "first prompt" {
            ask("remember this").await.join().await.unwrap();
        }
        let main = ask(&if place == "steer" {
            script([nap(1)])
        } else {
            huge.clone()
        })
        .await;
        if place == "steer" {
            main.steer(&huge).await.unwrap();
        }
        assert_says(
            main.join().await.unwrap().failure.as_ref().unwrap(),
            "does not fit",
        );
        assert_eq!(
            ask("hello").await.join().await.unwrap().status,
            Status::Completed,
            "{place}"
        );
        assert!(
            rig.model
                .log()
                .requests
                .iter()
                .all(|scene| !scene.tools.is_empty())
        );
        assert_eq!(
            count(&rig.heard(SubagentId::MAIN), "80000 bytes"),
            usize::from(place != "first prompt")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_request_and_call_of_the_main_agent_has_a_limit_but_its_waits_have_none() {
    let rig = Rig::limited(|it| it.timeout_ms = 10_000).await;
    let slow_child = Step::delegate([(
        "any",
        script([Step::delegate([("any", script([nap(8)]))]), nap(8)]),
    )]);
    let steps = [nap(8), nap(8), nap(11), slow_child, Step::hang()];
    let report = rig
        .prompt(Task::main(script(steps)))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();
    assert_eq!(report.reason, Some(Reason::Deadline));
    let replies = rig.replies(SubagentId::MAIN);
    assert_eq!(replies[..2], ["rested"; 2]);
    assert_says(&replies[2], "limit of 10000 ms");
    assert_says(&replies[3], "done");
}
