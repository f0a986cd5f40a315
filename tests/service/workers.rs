//! Subagents with a body of their own, and content that is more than text.

use std::time::Duration;

use subagent::{
    Message, Part, ToolCall, testkit,
    worker::{Context, ModelLoop, Stop, Work, Worker},
};

use super::*;

/// A worker that is this function.
struct Body(for<'a> fn(&'a mut Context) -> Work<'a>);

impl Worker for Body {
    fn work<'a>(&'a self, cx: &'a mut Context) -> Work<'a> {
        self.0(cx)
    }
}

fn own(builder: SupervisorBuilder, body: Body) -> SupervisorBuilder {
    builder.worker(
        Agent::new("own", "Is written in Rust.").tools(["*", "delegate"]),
        body,
    )
}

fn answer(text: impl Into<String>) -> Result<Vec<Part>, Stop> {
    Ok(vec![Part::Text(text.into())])
}

/// Calls a tool unless the history has its result already, and gives that.
async fn call_once(
    cx: &mut Context,
    tool: &str,
    arguments: serde_json::Value,
) -> Result<String, Stop> {
    let result = |cx: &Context| {
        cx.messages().iter().find_map(|message| match &**message {
            Message::Results(results) => Some(results[0].content.to_string()),
            _ => None,
        })
    };
    if result(cx).is_none() {
        let call = ToolCall {
            id: String::new(),
            name: tool.into(),
            arguments: arguments.to_string(),
            opaque: None,
        };
        cx.reply(vec![Part::Call(call)]).await?;
    }
    Ok(result(cx).unwrap())
}

#[tokio::test]
async fn a_worker_needs_no_model_and_is_restarted_without_repeating_a_call() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let body = Body(|cx| {
        Box::pin(async {
            let count = call_once(cx, "count", json!({})).await?;
            if TRIES.fetch_add(1, SeqCst) == 0 {
                testkit::crash("once");
            }
            answer(count)
        })
    });
    let (count, runs) = counter();
    let (_supervisor, session) = open(own(Supervisor::builder().tool(count), body)).await;
    let report = session.run(Task::new("own", "Count.")).await.unwrap();
    assert_completed(&report, "1");
    assert_eq!((report.activity.restarts, runs()), (1, 1));
}

#[tokio::test]
async fn a_worker_delegates_with_one_slot_and_its_child_is_cancelled_with_it() {
    let body = Body(|cx| {
        Box::pin(async {
            let prompt = cx.messages()[0].typed().unwrap().to_owned();
            answer(call_once(cx, "delegate", json!({"agent": "any", "prompt": prompt})).await?)
        })
    });
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(own(builder(&model), body).max_concurrent(1)).await;
    let report = session
        .run(Task::new("own", script([Step::text("leaf")])))
        .await
        .unwrap();
    assert_completed(&report, "leaf");

    let parent = session
        .spawn(Task::new("own", script([Step::hang()])))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 2).await;
    assert_eq!(parent.cancel().await.unwrap().status, Status::Cancelled);
    assert_eq!(model.log().open, 0);
}

#[tokio::test]
async fn a_worker_that_wraps_the_model_loop_gets_each_steer_once_though_its_actor_is_killed() {
    let body = Body(|cx| {
        Box::pin(async {
            ModelLoop.work(cx).await?;
            let typed = cx.messages().iter().filter_map(|message| message.typed());
            answer(Vec::from_iter(typed.skip(1)).join(", "))
        })
    });
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(own(builder(&model), body)).await;
    let prompt = script([Step::text("first").when("go")]);
    let subagent = session.spawn(Task::new("own", prompt)).await.unwrap();
    model.until(|log| log.open == 1).await;
    subagent.steer("left").await.unwrap();
    assert!(testkit::kill_subagent(&session, subagent.id()).await);
    subagent.steer("right").await.unwrap();
    model.open("go");
    assert_completed(&subagent.join().await.unwrap(), "left, right");
}

#[tokio::test]
async fn a_worker_can_fail_but_cannot_pass_for_cancelled_or_ask_a_model_that_it_lacks() {
    let bodies = [
        (
            Body(|_| Box::pin(async { Err(Stop::because(Reason::Budget, "too dear")) })),
            Reason::Budget,
            "too dear",
        ),
        (
            Body(|_| Box::pin(async { Err(Stop::because(Reason::Requested, "a lie")) })),
            Reason::Crashed,
            "a lie",
        ),
        (
            Body(|cx| ModelLoop.work(cx)),
            Reason::ModelError,
            "its session has none",
        ),
    ];
    for (body, reason, failure) in bodies {
        let (_supervisor, session) = open(own(Supervisor::builder(), body)).await;
        assert_ended(
            &session.run(Task::new("own", "Try.")).await.unwrap(),
            reason,
            failure,
        );
    }
}

#[tokio::test]
async fn a_worker_that_returns_each_reply_of_its_model_has_the_calls_run() {
    let body = Body(|cx| Box::pin(async { Ok(cx.ask().await?.unwrap().parts) }));
    let (count, runs) = counter();
    let (_supervisor, session) = open(own(builder(&ScriptedModel::new()).tool(count), body)).await;
    let steps = [
        Step::text("I will count.").and_call("count", json!({})),
        Step::text("$RESULT"),
    ];
    assert_completed(
        &session.run(Task::new("own", script(steps))).await.unwrap(),
        "1",
    );
    assert_eq!(runs(), 1);
}

#[tokio::test]
async fn a_reply_ends_a_turn_and_turns_count_though_no_model_is_asked() {
    let chatty = Body(|cx| {
        Box::pin(async {
            cx.reply(answer("Let me think.")?).await?;
            ModelLoop.work(cx).await
        })
    });
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(own(builder(&model), chatty)).await;
    assert_completed(
        &session.run(Task::new("own", "Hello.")).await.unwrap(),
        "done",
    );
    assert!(
        !model.log().requests[0]
            .user_messages()
            .any(|it| it.contains("restart"))
    );

    let endless = Body(|cx| {
        Box::pin(async {
            loop {
                cx.reply(answer("progress")?).await?;
            }
        })
    });
    let (_supervisor, session) = open(own(Supervisor::builder(), endless)).await;
    let report = session
        .run(Task::new("own", "Loop.").max_turns(10))
        .await
        .unwrap();
    assert_ended(&report, Reason::MaxTurns, "10 turns");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_drops_a_step_fails_and_its_call_is_not_run_again() {
    let body = Body(|cx| {
        Box::pin(async {
            let _ = tokio::time::timeout(Duration::from_secs(1), ModelLoop.work(cx)).await;
            cx.reply(Vec::new()).await?;
            answer("too slow")
        })
    });
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let slow = tool_fn("slow", "Never returns.", move |_, (): ()| {
        counted.fetch_add(1, SeqCst);
        std::future::pending::<Result<(), _>>()
    });
    let (_supervisor, session) = open(own(builder(&ScriptedModel::new()).tool(slow), body)).await;
    let report = session
        .run(Task::new("own", script([call("slow")])))
        .await
        .unwrap();
    assert_ended(&report, Reason::Crashed, "had been dropped");
    assert_eq!(runs.load(SeqCst), 1);
}
