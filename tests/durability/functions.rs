//! Functions across crashes, drains and changes of their code.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use subagent::{
    Agent, AgentContext, AgentResult, Code, Reason, Report, Session, Status, Supervisor, Task,
    testkit::{Step, crash, kill_session, script},
};
use tokio::sync::Notify;

use crate::rig::*;

/// Opens the session as another process would, whose function `f` is this one.
async fn open<F>(
    rig: &Rig,
    function: impl Fn(AgentContext) -> F + Send + Sync + 'static,
) -> (Supervisor, Session)
where
    F: Future<Output = AgentResult<String>> + Send + 'static,
{
    let builder = rig
        .builder()
        .agent_fn(Agent::new("f", "Does."), move |cx, _: String| function(cx));
    let supervisor = rig.start(builder).await;
    let session = supervisor.session("s").await.unwrap();
    (supervisor, session)
}

/// Starts the function, or carries it on, and joins it.
async fn go(session: &Session) -> Report {
    let function = session
        .spawn(Task::new("f", "Go.").key("once"))
        .await
        .unwrap();
    eventually(function.join()).await.unwrap()
}

#[tokio::test]
async fn a_step_that_was_cut_off_has_an_unknown_outcome_unless_it_is_repeatable() {
    let (rig, runs) = (Rig::new(), Arc::new(AtomicU32::new(0)));
    let function = |hangs: bool| {
        let runs = runs.clone();
        move |cx: AgentContext| {
            let runs = runs.clone();
            async move {
                let work = || async {
                    runs.fetch_add(1, SeqCst);
                    if hangs {
                        std::future::pending().await
                    } else {
                        Ok("ran".to_owned())
                    }
                };
                let (once, again) =
                    tokio::join!(cx.step("once", work()), cx.repeatable_step("again", work()));
                assert_eq!(once.unwrap_err().code, Code::OutcomeUnknown);
                Ok(again?)
            }
        }
    };
    let (_, session) = open(&rig, function(true)).await;
    session
        .spawn(Task::new("f", "Go.").key("once"))
        .await
        .unwrap();
    until(|| runs.load(SeqCst) == 2).await;
    kill_session(&session).await;
    let report = go(&open(&rig, function(false)).await.1).await;
    assert_eq!(
        (report.output.as_deref(), runs.load(SeqCst)),
        (Some("ran"), 3)
    );
}

#[tokio::test]
async fn a_drain_lets_a_step_finish_beside_a_wait_and_begins_no_other() {
    let (rig, gate, runs) = (
        Rig::new(),
        Arc::new(Notify::new()),
        Arc::new(AtomicU32::new(0)),
    );
    let shared = (gate.clone(), runs.clone());
    let function = move |cx: AgentContext| {
        let (gate, runs) = shared.clone();
        async move {
            let steps = async {
                let gated = async {
                    runs.fetch_add(1, SeqCst);
                    gate.notified().await;
                    Ok(())
                };
                cx.step("first", gated).await?;
                cx.step("second", async { Ok(runs.fetch_add(10, SeqCst)) })
                    .await
            };
            Ok(format!("{:?}", tokio::try_join!(steps, cx.ask("Well?"))?))
        }
    };
    let (supervisor, session) = open(&rig, function.clone()).await;
    let question = go(&session).await.question.clone().unwrap();
    until(|| runs.load(SeqCst) == 1).await;
    let open_gate = async {
        while sub(&session, 9).steer("?").await.unwrap_err().code != Code::Closed {}
        gate.notify_one();
    };
    eventually(async { tokio::join!(supervisor.drain(DAY), open_gate) }).await;
    assert_eq!(runs.load(SeqCst), 1);

    let (_, session) = open(&rig, function).await;
    session.answer(question.id, "Yes.").await.unwrap();
    assert_eq!(go(&session).await.output.unwrap(), r#"(1, "Yes.")"#);
}

#[tokio::test]
async fn code_that_does_not_fit_its_record_fails_by_name_and_loses_nothing() {
    let rig = Rig::new();
    let function = |flaw: &'static str| {
        move |cx: AgentContext| async move {
            let slow = cx.run(task([Step::text("slow").when("go")]));
            let rest = async {
                let quick = cx.run(task([Step::text("quick")])).await?;
                let number = match flaw {
                    "type" => cx.step("count", async { Ok(vec![0]) }).await?[0],
                    _ => cx.step("count", async { Ok(fastrand::u32(..)) }).await?,
                };
                if flaw == "twice" {
                    cx.step("count", async { Ok(()) }).await?;
                }
                Ok((quick, cx.ask(number.to_string()).await?))
            };
            let (slow, (quick, answer)) = tokio::try_join!(slow, rest)?;
            Ok(format!(
                "{} {} {answer}",
                slow.output.unwrap(),
                quick.output.unwrap()
            ))
        }
    };
    let (_, session) = open(&rig, function("none")).await;
    let question = go(&session).await.question.clone().unwrap();
    session.close().await;

    let flaws = [
        (
            "type",
            "the recorded value of the step \"count\" is no alloc::vec::Vec<u32>",
        ),
        ("twice", "the key of the step \"count\" is used twice"),
    ];
    for (flaw, words) in flaws {
        let (_, session) = open(&rig, function(flaw)).await;
        let report = eventually(session.run(Task::new("f", "Go.").key("once")))
            .await
            .unwrap();
        assert_eq!(
            (report.status, report.reason, report.continuable),
            (Status::Failed, Some(Reason::Replay), true)
        );
        assert!(
            report.failure.as_ref().unwrap().starts_with(words),
            "{report:?}"
        );
        session.close().await;
    }

    let (_, session) = open(&rig, function("none")).await;
    assert_eq!(go(&session).await.question, Some(question.clone()));
    session.answer(question.id, "yes").await.unwrap();
    rig.model.open("go");
    assert_eq!(go(&session).await.output.unwrap(), "slow quick yes");
    assert_eq!(session.tree().await.unwrap().len(), 3);
}

#[tokio::test]
async fn the_same_input_after_a_failure_repeats_only_what_failed() {
    let (rig, runs) = (Rig::new(), Arc::new(AtomicU32::new(0)));
    let counted = runs.clone();
    let (_, session) = open(&rig, move |cx| {
        let runs = counted.clone();
        async move {
            let output = cx.run(task([Step::text(long_text())])).await?.output;
            let post = async {
                (runs.fetch_add(1, SeqCst) > 0)
                    .then_some(())
                    .ok_or("down".into())
            };
            cx.step("post", post).await?;
            Ok(output.unwrap())
        }
    })
    .await;
    assert_eq!(go(&session).await.reason, Some(Reason::FunctionError));
    for requests in [1, 2] {
        sub(&session, 1).resume("Go.").await.unwrap();
        assert_eq!(go(&session).await.output, Some(long_text()));
        assert_eq!(
            rig.requests(),
            requests,
            "a function that has completed starts afresh"
        );
    }
}

#[tokio::test]
async fn a_race_that_was_won_is_not_run_again() {
    let rig = Rig::new();
    let function = |cx: AgentContext| async move {
        let winner = cx
            .race([task([Step::hang()]), task([Step::text("won").when("go")])])
            .await?;
        Ok(winner.output.unwrap() + &cx.ask("Well?").await?)
    };
    let (_, session) = open(&rig, function).await;
    let opening = async {
        rig.until_requests(2).await;
        rig.model.open("go");
    };
    let question = tokio::join!(go(&session), opening)
        .0
        .question
        .clone()
        .unwrap();
    kill_session(&session).await;
    let (_, session) = open(&rig, function).await;
    session.answer(question.id, "!").await.unwrap();
    assert_eq!(
        (go(&session).await.output.unwrap(), rig.requests()),
        ("won!".into(), 2)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_is_no_error_that_a_function_could_take_for_an_answer() {
    let rig = Rig::new();
    let function =
        |cx: AgentContext| async move { Ok(cx.ask("Post?").await.unwrap_or("no".into())) };
    for _ in 0..20 {
        let (_, session) = open(&rig, function).await;
        let report = go(&session).await;
        assert_eq!(
            (report.status, report.question.is_some()),
            (Status::Running, true)
        );
        session.close().await;
    }
}

#[tokio::test]
async fn a_retry_keeps_the_steps_of_a_function_that_had_returned_and_the_children_that_it_never_joined()
 {
    let (rig, posts) = (Rig::new(), Arc::new(AtomicU32::new(0)));
    let counted = posts.clone();
    let (_, session) = open(&rig, move |cx| {
        let posts = counted.clone();
        async move {
            cx.step("post", async { Ok(posts.fetch_add(1, SeqCst)) })
                .await?;
            cx.spawn(task([Step::text("quick")])).await?;
            cx.spawn(task([Step::text("slow").when("go")])).await?;
            Ok("returned".into())
        }
    })
    .await;
    let function = session.spawn(Task::new("f", "Go.")).await.unwrap();
    rig.until_requests(2).await;
    while function.output().await.unwrap().is_none()
        || !sub(&session, 2).info().await.unwrap().status.has_ended()
    {}
    function.cancel().await.unwrap();
    rig.model.open("go");
    function.resume("Go.").await.unwrap();
    assert_eq!(
        eventually(function.join()).await.unwrap().status,
        Status::Completed
    );
    assert_eq!((posts.load(SeqCst), rig.requests()), (1, 3));
}

#[tokio::test]
async fn a_question_that_was_asked_again_after_a_timeout_is_the_same_after_a_crash() {
    let rig = Rig::new();
    let function = |gives_up_once: bool| {
        move |cx: AgentContext| async move {
            if gives_up_once {
                tokio::select! { _ = cx.ask("Ship?") => {}, _ = cx.step("meanwhile", async { Ok(()) }) => {} }
            }
            cx.step("between", async { Ok(()) }).await?;
            Ok(cx.ask("Ship?").await?)
        }
    };
    let (_, session) = open(&rig, function(true)).await;
    let question = loop {
        let report = go(&session).await;
        if let Some(question) = report
            .question
            .as_ref()
            .filter(|_| report.activity.tool_calls == 2)
        {
            break question.id;
        }
    };
    kill_session(&session).await;
    let (_, session) = open(&rig, function(false)).await;
    session.answer(question, "Yes.").await.unwrap();
    assert_eq!(go(&session).await.output.unwrap(), "Yes.");
}

#[tokio::test]
async fn a_retry_reaches_into_nested_functions_and_reads_its_input_as_json() {
    let (rig, posts) = (Rig::new(), Arc::new(AtomicU32::new(0)));
    let counted = posts.clone();
    let inner = move |cx: AgentContext, (): ()| {
        let posts = counted.clone();
        async move {
            cx.step("post", async { Ok(posts.fetch_add(1, SeqCst)) })
                .await?;
            Ok((cx.ask("Go on?").await? == "yes")
                .then_some(())
                .ok_or("no")?)
        }
    };
    let outer = |cx: AgentContext, _: Vec<u32>| async move {
        let inner = cx.run(Task::new("inner", "Go.")).await?;
        cx.map((0..5).map(|_| task([])), 1).await?;
        Ok(inner.value::<()>()?)
    };
    let builder = rig.builder().limits(subagent::Limits {
        max_conversations: 3,
        ..Default::default()
    });
    let builder = builder
        .agent_fn(Agent::new("inner", "Posts."), inner)
        .agent_fn(Agent::new("outer", "Runs."), outer);
    let session = rig.start(builder).await.session("s").await.unwrap();
    let function = session.spawn(Task::new("outer", "[1,2]")).await.unwrap();
    for (answer, status) in [("no", Status::Failed), ("yes", Status::Completed)] {
        assert!(
            eventually(function.join())
                .await
                .unwrap()
                .question
                .is_some()
        );
        function.steer(answer).await.unwrap();
        assert_eq!(eventually(function.join()).await.unwrap().status, status);
        assert_eq!((posts.load(SeqCst), rig.requests()), (1, 5));
        function.resume(" [1, 2]").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_a_drain_causes_decides_nothing() {
    let rig = Rig::new();
    let function = |cx: AgentContext| async move {
        let child = task([act("first").after(DAY / 1000), Step::text("done")]);
        let ran = tokio::time::timeout(DAY / 500, cx.run(child)).await;
        Ok(ran.map_or(Ok("gave up".into()), |it| it.map(|it| it.output.unwrap()))?)
    };
    let (supervisor, session) = open(&rig, function).await;
    session
        .spawn(Task::new("f", "Go.").key("once"))
        .await
        .unwrap();
    session
        .spawn(task([Step::text("busy").after(DAY / 400)]))
        .await
        .unwrap();
    rig.until_requests(2).await;
    supervisor.drain(DAY).await;
    assert_eq!(
        go(&open(&rig, function).await.1).await.output.unwrap(),
        "done"
    );
}

#[tokio::test]
async fn a_steer_that_was_sent_answers_no_later_question() {
    let (rig, calls) = (Rig::new(), Arc::new(AtomicU32::new(0)));
    let function = move |cx: AgentContext, (): ()| {
        let is_first = calls.fetch_add(1, SeqCst) == 0;
        async move {
            let ask = |text| Step::call("ask", serde_json::json!({"question": text}));
            let child = cx
                .spawn(Task::new(
                    "curious",
                    script([ask("Read?"), ask("Delete?"), Step::text("$RESULT")]),
                ))
                .await?;
            for answer in ["yes", "no"] {
                child.join().await?;
                if is_first && answer == "no" {
                    crash("a test");
                }
                child.steer(answer).await?;
            }
            Ok(child.join().await?.output)
        }
    };
    let builder = rig
        .builder()
        .agent(Agent::new("curious", "Asks.").tools(["ask"]));
    let session = rig
        .start(builder.agent_fn(Agent::new("f", "Answers."), function))
        .await
        .session("s")
        .await
        .unwrap();
    assert_eq!(go(&session).await.value(), Ok("no".to_owned()));
}

#[tokio::test]
async fn a_child_that_was_cancelled_after_a_crash_is_not_started_again() {
    let rig = Rig::new();
    let function = |cx: AgentContext| async move {
        let report = cx.run(task([Step::hang()])).await?;
        Ok(format!("{} {}", report.id, report.status))
    };
    let (_, session) = open(&rig, function).await;
    let task = Task::new("f", "Go.").key("once");
    session.spawn(task).await.unwrap();
    rig.until_requests(1).await;
    kill_session(&session).await;
    let (_supervisor, session) = open(&rig, function).await;
    sub(&session.user(), 2).cancel().await.unwrap();
    assert_eq!(go(&session).await.output.unwrap(), "sub-2 cancelled");
}
