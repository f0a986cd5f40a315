//! Agents that are functions, and tools that start children, within one process.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use serde_json::json;
use subagent::{
    Agent, AgentContext, AgentResult, Code, OnChildFailure, Reason, Status, SupervisorBuilder,
    Task, Wait,
    testkit::{Fault, Step, crash, kill_subagent, script, slots_claimed},
    tool_fn,
};

use crate::rig::*;

/// One slot, and the function `f`.
async fn rig<O, F>(function: impl Fn(AgentContext) -> F + Send + Sync + 'static) -> Rig
where
    O: serde::Serialize + 'static,
    F: Future<Output = AgentResult<O>> + Send + 'static,
{
    with(1, |it| {
        it.agent_fn(Agent::new("f", "Does."), move |cx, (): ()| function(cx))
    })
    .await
}

async fn with(slots: usize, more: impl FnOnce(SupervisorBuilder) -> SupervisorBuilder) -> Rig {
    let limits = limits(|it| (it.max_concurrent_subagents, it.max_conversations) = (slots, 10));
    Rig::with(|it| {
        more(
            it.limits(limits)
                .agent(Agent::new("curious", "Asks.").tools(["ask"])),
        )
    })
    .await
}

fn f() -> Task {
    Task::new("f", "Go.")
}

fn says(text: impl ToString) -> Task {
    task([Step::text(text.to_string())])
}

fn curious() -> Task {
    Task::new(
        "curious",
        script([
            Step::call("ask", json!({"question": "Which?"})),
            Step::text("<$RESULT>"),
        ]),
    )
}

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Sum {
    terms: Vec<u32>,
}

async fn adder() -> Rig {
    let add = |_, Sum { terms }| async move { Ok(terms.iter().sum::<u32>()) };
    let shout = |_, text: String| async move { Ok(text.to_uppercase()) };
    with(1, |it| {
        it.agent_fn(Agent::new("add", "Adds."), add)
            .agent_fn(Agent::new("shout", "Shouts."), shout)
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn hosts_and_models_call_a_function_with_typed_input_and_output() {
    let rig = adder().await;
    let sum = rig
        .spawn(Task::with_input("add", &Sum { terms: vec![1, 2] }).unwrap())
        .await
        .unwrap();
    assert_eq!(sum.join().await.unwrap().value(), Ok(3));
    assert_eq!(code(sum.resume("{}").await), Code::InvalidRequest);
    sum.resume(r#"{"terms": [4]}"#).await.unwrap();
    assert_eq!(sum.join().await.unwrap().value(), Ok(4));
    for text in ["hi", "12", "\"quoted\""] {
        let shouted = rig
            .run(Task::with_input("shout", &text).unwrap())
            .await
            .unwrap();
        assert_eq!(shouted.value(), Ok(text.to_uppercase()));
    }
    assert_eq!(
        code(rig.prompt(Task::new("shout", "hi")).await),
        Code::InvalidRequest
    );
    assert_eq!(rig.model.log().requests.len(), 0);

    let calls = Step::delegate([
        ("add", r#"{"terms": [1, "2"]}"#),
        ("add", "```json\n{\"terms\": [5, 6]}\n```"),
    ]);
    let lead = rig.run(Task::new("lead", script([calls]))).await.unwrap();
    assert_says(
        &rig.last_request(lead.id).system,
        r#"add: Adds. Its prompt is JSON of this schema: {"properties":{"terms""#,
    );
    let replies = rig.replies(lead.id);
    assert_says(&replies[0], "terms[1]: invalid type");
    assert!(replies[1].as_str().unwrap().starts_with("11\n"));
}

#[tokio::test(start_paused = true)]
async fn an_error_or_a_value_against_the_schema_is_no_success() {
    let rig = rig(|_| async { Err::<(), _>("it broke".into()) }).await;
    let report = rig.run(f()).await.unwrap();
    assert_eq!(
        (end(&report), report.failure.as_deref()),
        (
            (Status::Failed, Some(Reason::FunctionError)),
            Some("it broke")
        )
    );
    let report = adder()
        .await
        .run(Task::new("shout", "x").output::<u32>())
        .await
        .unwrap();
    assert_eq!(report.reason, Some(Reason::InvalidOutput));
}

#[tokio::test(start_paused = true)]
async fn a_map_keeps_its_order_and_its_limit_and_needs_few_records() {
    let map = |cx: AgentContext, (): ()| async move {
        let reports = cx
            .map(
                (0..200).map(|n| task([slowly(&n.to_string(), 1 + n % 7)])),
                3,
            )
            .await?;
        Ok(reports
            .iter()
            .map(|it| it.value::<u32>())
            .collect::<Result<Vec<_>, _>>()?)
    };
    for (slots, at_once) in [(1, 1), (8, 3)] {
        let rig = with(slots, |it| it.agent_fn(Agent::new("f", "Maps."), map)).await;
        let function = rig.spawn(f().timeout(SECOND)).await.unwrap();
        assert_eq!(
            function.join().await.unwrap().value(),
            Ok(Vec::from_iter(0..200))
        );
        assert_eq!(
            (rig.model.log().most_open, rig.tree().await.unwrap().len()),
            (at_once, 10)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_map_wider_than_the_session_waits_for_room() {
    let rig = rig(|cx| async move { Ok(cx.map((0..60).map(says), 60).await?.len()) }).await;
    let function = rig.spawn(f()).await.unwrap();
    assert_eq!(function.join().await.unwrap().value(), Ok(60));
    assert!(rig.tree().await.unwrap().len() <= 11);
}

#[tokio::test(start_paused = true)]
async fn a_map_that_wants_all_or_none_stops_at_a_failure() {
    let tasks = || {
        (0..50).map(|n| {
            task([if n == 1 {
                Step::text("").always(Fault::BadKey)
            } else {
                Step::hang()
            }])
        })
    };
    let agent = Agent::new("f", "Maps.").on_child_failure(OnChildFailure::Cancel);
    let rig = with(4, |it| {
        it.agent_fn(agent, move |cx, (): ()| async move {
            Ok(cx.map(tasks(), 3).await?.len())
        })
    })
    .await;
    assert_says(
        rig.run(f()).await.unwrap().failure.as_ref().unwrap(),
        "did not complete",
    );
    assert!(rig.model.log().requests.len() <= 3 && rig.model.log().open == 0);
}

#[tokio::test(start_paused = true)]
async fn a_race_is_won_by_the_first_to_complete_and_its_losers_are_gone() {
    let race = |cx: AgentContext, (): ()| async move {
        let failing = || task([Step::text("").always(Fault::BadKey)]);
        let won = cx
            .race([task([Step::hang()]), failing(), task([slowly("won", 2)])])
            .await?;
        let lost = cx.race([failing(), failing()]).await?;
        cx.ask(format!("{:?} {}", won.output, lost.status)).await?;
        Ok(())
    };
    let rig = with(4, |it| it.agent_fn(Agent::new("f", "Races."), race)).await;
    let report = rig.spawn(f()).await.unwrap().join().await.unwrap();
    assert_eq!(
        &*report.question.as_ref().unwrap().text,
        "Some(\"won\") failed"
    );
    assert_eq!(
        (rig.model.log().open, rig.status(2).await),
        (0, Status::Cancelled)
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_a_wait_cancels_its_child_and_takes_its_question_back() {
    let rig = rig(|cx| async move {
        let timeouts = [
            tokio::time::timeout(SECOND, cx.run(task([Step::hang()])))
                .await
                .is_err(),
            tokio::time::timeout(SECOND, cx.ask("Anybody?"))
                .await
                .is_err(),
        ];
        cx.next_steer().await?;
        Ok(timeouts)
    })
    .await;
    let function = rig.spawn(f()).await.unwrap();
    tokio::time::sleep(SECOND * 3).await;
    assert_eq!(
        (rig.status(2).await, rig.questions().await),
        (Status::Cancelled, Ok(vec![]))
    );
    assert_eq!(
        (
            function.info().await.unwrap().waiting_for,
            slots_claimed(&rig.supervisor)
        ),
        (Some(Wait::Steer), 0)
    );
    function.steer("Go on.").await.unwrap();
    assert_eq!(function.join().await.unwrap().value(), Ok([true, true]));
}

#[tokio::test(start_paused = true)]
async fn a_wait_within_a_step_or_beside_one_deadlocks_nothing() {
    let rig = rig(|cx| async move {
        let (told, heard) = tokio::sync::oneshot::channel();
        let beside = async { Ok(told.send(cx.run(says("beside")).await?.output)) };
        let (first, _) = tokio::try_join!(cx.step("listen", async { Ok(heard.await?) }), beside)?;
        let second = cx
            .step("within", async { Ok(cx.run(says("within")).await?.output) })
            .await?;
        Ok([first, second])
    })
    .await;
    assert_eq!(
        rig.run(f()).await.unwrap().output.unwrap(),
        r#"["beside","within"]"#
    );
}

#[tokio::test(start_paused = true)]
async fn a_function_is_cancelled_timed_and_budgeted_like_any_other() {
    let rig = rig(|cx| async move { Ok(cx.run(task([Step::hang()])).await?.status) }).await;
    let function = rig.spawn(f()).await.unwrap();
    settle().await;
    assert_eq!(function.cancel().await.unwrap().status, Status::Cancelled);
    assert_eq!(
        (rig.model.log().open, rig.status(2).await),
        (0, Status::Cancelled)
    );

    let stuck = self::rig(|cx| async move {
        cx.run(says("first")).await?;
        std::future::pending::<AgentResult<()>>().await
    });
    assert_eq!(
        stuck.await.run(f()).await.unwrap().reason,
        Some(Reason::Deadline)
    );

    let map = |cx: AgentContext, (): ()| async move {
        Ok(cx.map((0..9).map(says), 1).await?.pop().unwrap().reason)
    };
    let rig = with(1, |it| {
        it.limits(limits(|it| it.max_requests = 4))
            .agent_fn(Agent::new("f", "Maps."), map)
    })
    .await;
    assert_eq!(rig.run(f()).await.unwrap().value(), Ok(Reason::Budget));
    assert_eq!(rig.model.log().requests.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_escaped_to_another_task_stops_with_its_function() {
    let alive = Arc::new(());
    let held = Arc::downgrade(&alive);
    let rig = rig(move |cx| {
        let held = held.upgrade();
        let step = async move {
            let _held = held;
            std::future::pending::<AgentResult<()>>().await
        };
        async move { Ok(tokio::spawn(async move { cx.step("forever", step).await }).await??) }
    })
    .await;
    let function = rig.spawn(f()).await.unwrap();
    settle().await;
    assert_eq!(Arc::strong_count(&alive), 2);
    assert_eq!(
        function.cancel().await.unwrap().failure.as_deref(),
        Some("cancelled by the model")
    );
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn it_reads_each_steer_once_also_across_a_restart_and_the_rest_are_undelivered() {
    let rig = rig(|cx| async move {
        let read = [cx.next_steer().await?, cx.next_steer().await?];
        tokio::time::sleep(SECOND * 5).await;
        Ok(read)
    })
    .await;
    let function = rig.spawn(f()).await.unwrap();
    for message in ["one", "two", "three"] {
        function.steer(message).await.unwrap();
        settle().await;
        assert!(kill_subagent(&rig, id(1)).await);
    }
    let report = function.join().await.unwrap();
    assert_eq!(
        (report.output.as_deref(), &report.undelivered[..]),
        (Some(r#"["one","two"]"#), &["three".into()][..])
    );
}

#[tokio::test(start_paused = true)]
async fn after_a_panic_it_has_the_same_children_and_steps() {
    let (calls, effects) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let counters = (calls.clone(), effects.clone());
    let rig = rig(move |cx| {
        let (call, effects) = (counters.0.fetch_add(1, SeqCst), counters.1.clone());
        async move {
            let first = cx
                .step("first", async { Ok(effects.fetch_add(1, SeqCst)) })
                .await?;
            let failed = cx
                .step("failing", async { Err::<(), _>(format!("{call}").into()) })
                .await
                .unwrap_err();
            let panicking = async {
                tokio::time::sleep(SECOND).await;
                if call == 0 { crash("a test") } else { Ok(()) }
            };
            let keyed = task([slowly(&format!("call {call}"), 5)]).key("slow");
            let (child, ()) = tokio::try_join!(cx.run(keyed), panicking)?;
            Ok((first, failed.to_string(), child.output))
        }
    })
    .await;
    let report = rig.run(f()).await.unwrap();
    assert_eq!(
        report.value(),
        Ok(json!([0, "the step \"failing\" failed: 0", "call 0"]))
    );
    assert_eq!(
        (
            calls.load(SeqCst),
            effects.load(SeqCst),
            rig.model.log().requests.len()
        ),
        (2, 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn it_answers_the_children_that_it_spawns_and_passes_on_the_rest() {
    let rig = rig(|cx| async move {
        let own = cx.spawn(curious()).await?;
        let question = own.join().await?.question.clone().ok_or("no question")?;
        own.steer(format!("to {}", question.text)).await?;
        let outputs = [own.join().await?.output, cx.run(curious()).await?.output];
        cx.spawn(curious()).await?;
        Ok(outputs)
    })
    .await;
    let function = rig.spawn(f()).await.unwrap();
    for asker in [3, 4] {
        assert_eq!(
            function
                .join()
                .await
                .unwrap()
                .question
                .as_ref()
                .unwrap()
                .place
                .subagent,
            id(asker)
        );
        function.steer("the host's").await.unwrap();
    }
    assert_eq!(
        function.join().await.unwrap().value(),
        Ok(json!(["<to Which?>", "<the host's>"]))
    );
    assert_eq!(rig.status(4).await, Status::Completed);
}

async fn with_tool() -> Rig {
    let fan = tool_fn("fan", "Runs children.", |cx, Sum { terms }| async move {
        let reports = cx
            .children()?
            .map(terms.iter().map(|it| task([slowly("slept", *it)])), 2)
            .await?;
        Ok(reports.len())
    });
    with(1, |it| it.tool(fan)).await
}

#[tokio::test(start_paused = true)]
async fn tools_that_wait_for_children_starve_nobody() {
    let rig = with_tool().await;
    let parents = (0..4).map(|_| {
        rig.run(task([
            Step::call("fan", json!({"terms": vec![1; 12]})),
            Step::text("$RESULT"),
        ]))
    });
    for report in futures::future::join_all(parents).await {
        let report = report.unwrap();
        assert_eq!(
            (report.output.as_deref(), report.activity.model_turns),
            (Some("12"), 2)
        );
    }
    assert_eq!(rig.model.log().most_open, 1);
}

#[tokio::test(start_paused = true)]
async fn a_tools_children_go_with_its_call() {
    for cut in ["cancel", "restart", "stop"] {
        let rig = with_tool().await;
        let parent = rig
            .start([Step::call("fan", json!({"terms": [100]}))])
            .await;
        settle().await;
        match cut {
            "cancel" => _ = parent.cancel().await.unwrap(),
            "restart" => assert!(kill_subagent(&rig, id(1)).await),
            _ => {
                rig.stop().await.unwrap();
                parent.join().await.unwrap();
                assert_eq!(rig.continue_interrupted().await.unwrap().len(), 1);
            }
        }
        parent.join().await.unwrap();
        let child = rig.sub(2).info().await.unwrap();
        assert!(
            child.status != Status::Completed && !child.continuable && rig.model.log().open == 0,
            "{cut}: {child:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_error_that_it_has_handled_a_dropped_wait_still_cancels_and_frees_its_key() {
    let rig = rig(|cx| async move {
        let step = || cx.step("twice", async { Ok(()) });
        assert_eq!(
            (step().await, code(step().await)),
            (Ok(()), Code::InvalidRequest)
        );
        tokio::time::timeout(SECOND, cx.run(task([Step::hang()]).key("child")))
            .await
            .unwrap_err();
        Ok(cx
            .ask(
                cx.run(says("second try").key("child"))
                    .await?
                    .output
                    .unwrap(),
            )
            .await?)
    })
    .await;
    let report = rig.spawn(f()).await.unwrap().join().await.unwrap();
    assert_eq!(
        (
            &*report.question.as_ref().unwrap().text,
            rig.status(2).await
        ),
        ("second try", Status::Cancelled)
    );
}
