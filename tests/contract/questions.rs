//! Questions and approvals within one process. Every test has one slot.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use subagent::{
    Action, Agent, Answer, Code, Delegation, EventKind, Question, Status, SupervisorBuilder, Task,
    Verdict, Wait,
    testkit::{Step, script, slots_claimed},
    tool_fn,
};

use crate::{common::World, rig::*};

async fn rig(more: impl FnOnce(SupervisorBuilder) -> SupervisorBuilder) -> Rig {
    Rig::with(|builder| {
        let builder = builder
            .limits(limits(|it| {
                (it.max_concurrent_subagents, it.timeout_ms) = (1, 60_000)
            }))
            .agent(Agent::new("any", "Steers.").tools(["*", "subagent", "delegate", "ask"]))
            .agent(Agent::new("plain", "Cannot steer.").tools(["*", "delegate", "ask"]));
        more(builder)
    })
    .await
}

fn ask(question: &str) -> Step {
    Step::call("ask", json!({"question": question}))
}

fn asks() -> Vec<Step> {
    vec![ask("Which?"), Step::text("<$RESULT>")]
}

fn steer(id: &str, message: &str) -> Step {
    delegate(json!({"action": "steer", "messages": [{"subagentId": id, "message": message}]}))
}

/// One that cannot steer, and passes on what its asking child says.
fn middle() -> String {
    script([
        Step::delegate([("plain", script(asks()))]),
        Step::text("$RESULT"),
    ])
}

async fn only_question(rig: &Rig) -> Arc<Question> {
    settle().await;
    let mut open = rig.questions().await.unwrap();
    assert_eq!(open.len(), 1, "{open:?}");
    open.remove(0)
}

#[tokio::test(start_paused = true)]
async fn the_hosts_join_returns_with_the_question_and_a_steer_answers_it_days_later() {
    let rig = rig(|it| it).await;
    let (_, mut events) = rig.subscribe().await.unwrap();
    let asker = rig.start(asks()).await;
    let report = asker.join().await.unwrap();
    let question = report.question.clone().unwrap();
    assert_eq!(
        (report.status, &*question.text, question.to),
        (Status::Running, "Which?", None)
    );
    assert_says(report.value::<String>().unwrap_err(), "Which?");

    tokio::time::sleep(SECOND * 86_400 * 3).await;
    assert_eq!(asker.info().await.unwrap().waiting_for, Some(Wait::Answer));
    assert_eq!(slots_claimed(&rig.supervisor), 0);
    asker.steer("This.").await.unwrap();
    assert_eq!(asker.join().await.unwrap().output.unwrap(), "<This.>");
    assert_eq!((rig.requests(id(1)).len(), rig.heard(id(1))), (2, vec![]));

    rig.close().await;
    let mut told = Vec::new();
    while let Some(Ok(event)) = events.recv().await {
        match &event.kind {
            EventKind::Asked { question } => told.push(("asked", question.id)),
            EventKind::Answered { question_id, .. } => told.push(("answered", *question_id)),
            EventKind::QuestionClosed { question_id } => told.push(("closed", *question_id)),
            _ => {}
        }
    }
    assert_eq!(
        told,
        ["asked", "answered", "closed"].map(|it| (it, question.id))
    );
}

#[tokio::test(start_paused = true)]
async fn a_parent_gets_the_question_on_its_childs_item_from_any_depth() {
    for (prompt, asker, steered) in [
        (script(asks()), Value::Null, "$1"),
        (middle(), json!("sub-3"), "$1"),
        (middle(), json!("sub-3"), "sub-3"),
    ] {
        let rig = rig(|it| it).await;
        let steps = [
            Step::spawn([("plain", prompt)]),
            Step::join(),
            steer(steered, "That."),
            Step::join(),
            Step::text("$OUTPUTS"),
        ];
        assert_eq!(rig.finish(steps).await.output.unwrap(), "<That.>");
        let item = &rig.replies(id(1))[1]["results"][0];
        assert_has(
            item,
            json!({"subagentId": "sub-2", "question": "Which?", "askedBy": asker, "status": "running"}),
        );
        assert_eq!(
            rig.heard(id(1)),
            [""; 0],
            "it has seen the question, and needs no note"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_question_ends_a_delegate_call_and_one_that_waits_for_room() {
    let rig = rig(|it| {
        it.limits(limits(|it| {
            (it.max_concurrent_subagents, it.max_conversations) = (1, 2)
        }))
    })
    .await;
    let both = Step::delegate([("plain", script(asks())), ("plain", "x".into())]);
    let report = rig
        .finish([
            both,
            steer("sub-2", "That."),
            Step::join(),
            Step::text("$OUTPUTS"),
        ])
        .await;
    assert_eq!(report.output.unwrap(), "<That.>");
    let replies = rig.replies(id(1));
    assert_says(&replies[0], "sub-2 asks: \\\"Which?\\\"");
    assert_says(&replies[1], "not started");
}

#[tokio::test(start_paused = true)]
async fn a_busy_parent_hears_of_it_at_its_next_turn() {
    let rig = rig(|it| it.limits(limits(|it| it.max_concurrent_subagents = 2))).await;
    let report = rig
        .finish([
            child(asks()),
            nap(5),
            nap(5),
            steer("$1", "That."),
            Step::join(),
            Step::text("$OUTPUTS"),
        ])
        .await;
    assert_eq!(report.output.unwrap(), "<That.>");
    assert_eq!(count(&rig.heard(id(1)), "sub-2 asks: \"Which?\""), 1);
}

#[tokio::test(start_paused = true)]
async fn a_parent_that_would_finish_is_reminded_once_and_then_passed_over() {
    let rig = rig(|it| it).await;
    let parent = rig
        .start([
            child(asks()),
            Step::join(),
            Step::text("first"),
            Step::text("second"),
            Step::join(),
            Step::text("$OUTPUTS"),
        ])
        .await;
    let question = parent.join().await.unwrap().question.clone().unwrap();
    assert_eq!((question.place.subagent, question.to), (id(2), None));
    assert_eq!(count(&rig.heard(id(1)), "sub-2 asks"), 1);
    rig.answer(question.id, "That.").await.unwrap();
    assert_eq!(parent.join().await.unwrap().output.unwrap(), "<That.>");
}

#[tokio::test(start_paused = true)]
async fn with_nobody_to_answer_the_child_is_told_at_once() {
    let rig = rig(|it| it).await;
    let began = tokio::time::Instant::now();
    let ran = rig.run(Task::new("plain", middle())).await.unwrap();
    assert_says(ran.output.unwrap(), "nobody is there to answer");
    let delegated = rig
        .call(
            Delegation::Delegate,
            json!({"agent": "plain", "prompt": middle()}),
        )
        .await;
    assert_says(delegated.unwrap(), "nobody is there to answer");
    let ignoring = task([
        child(asks()),
        Step::text("first"),
        Step::text("second"),
        Step::join(),
        Step::text("$OUTPUTS"),
    ]);
    assert_says(
        rig.run(ignoring).await.unwrap().output.unwrap(),
        "nobody is there to answer",
    );
    assert!(began.elapsed() < SECOND, "no limit has ended a wait");
}

#[tokio::test(start_paused = true)]
async fn in_an_attended_session_a_run_waits_for_the_answer() {
    let rig = rig(|it| it.attended()).await;
    let answering = async {
        rig.answer(only_question(&rig).await.id, "That.")
            .await
            .unwrap()
    };
    let (ran, ()) = tokio::join!(rig.run(Task::new("plain", middle())), answering);
    assert_eq!(ran.unwrap().output.unwrap(), "<That.>");
}

#[tokio::test(start_paused = true)]
async fn an_outside_model_with_both_tools_is_asked() {
    let rig = rig(|it| it).await;
    let offer = rig.offer([Delegation::Delegate, Delegation::Subagent]);
    let reply = offer
        .call(
            "delegate",
            json!({"agent": "plain", "prompt": script(asks())}),
        )
        .await;
    assert_says(reply.unwrap(), "Steer sub-1 with your answer");
}

#[tokio::test(start_paused = true)]
async fn a_wrong_answer_is_refused_and_changes_nothing() {
    let rig = rig(|it| it).await;
    let asker = rig.start(asks()).await;
    let question = only_question(&rig).await.id;
    for wrong in [Answer::Allow, " ".into(), "x".repeat(2 << 20).into()] {
        assert_eq!(
            code(rig.answer(question, wrong).await),
            Code::InvalidRequest
        );
    }
    let unknown = rig.answer("q-999".parse().unwrap(), "x").await.unwrap_err();
    assert_eq!(unknown.code, Code::NotFound);
    assert_says(unknown, &format!("the open questions: {question}"));
    rig.answer(question, "First.").await.unwrap();
    assert_eq!(code(rig.answer(question, "Second.").await), Code::NotFound);
    assert_eq!(asker.join().await.unwrap().output.unwrap(), "<First.>");
}

#[tokio::test(start_paused = true)]
async fn a_cancel_takes_the_question_along_and_a_restore_does_not_bring_it_back() {
    let rig = rig(|it| it).await;
    let asker = rig.spawn(Task::new("plain", middle())).await.unwrap();
    let question = only_question(&rig).await.id;
    let snapshot = rig.snapshot().await.unwrap();
    assert_eq!(asker.cancel().await.unwrap().question, None);
    assert_eq!(code(rig.answer(question, "Late.").await), Code::NotFound);
    rig.restore(snapshot).await.unwrap();
    assert_eq!(rig.questions().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn two_questions_in_one_reply_are_answered_in_any_order() {
    let rig = rig(|it| it).await;
    let asker = rig
        .start([ask("One?").and_call("ask", json!({"question": "Two?"}))])
        .await;
    settle().await;
    for question in rig.questions().await.unwrap().iter().rev() {
        rig.answer(question.id, format!("to {}", question.text))
            .await
            .unwrap();
        settle().await;
    }
    asker.join().await.unwrap();
    assert_eq!(rig.replies(id(1)), ["to One?", "to Two?"]);
}

#[tokio::test(start_paused = true)]
async fn ask_is_not_part_of_a_star_and_gives_way_to_a_hosts_tool() {
    let rig = Rig::new().await;
    assert!(!rig.finish([]).await.setup.tools.contains(&"ask".into()));
    let own = tool_fn("ask", "The host's.", |_, _: Value| async { Ok("own") });
    let rig = Rig::with(|it| it.tool(own)).await;
    assert_eq!(rig.finish(asks()).await.output.unwrap(), "<own>");
}

/// `nap` needs an approval, unless it is over a minute, which is denied. Gives what the hook has seen.
async fn gated() -> (Rig, Arc<Mutex<Vec<String>>>) {
    let seen = Arc::<Mutex<Vec<String>>>::default();
    let noted = seen.clone();
    let policy = move |_, action| {
        std::future::ready(match action {
            Action::Tool { arguments, .. } => {
                noted.lock().unwrap().push(arguments.clone());
                match arguments.parse::<Value>().unwrap()["seconds"].as_u64() {
                    Some(61..) => Verdict::Deny("too long".into()),
                    _ => Verdict::Ask("May it?".into()),
                }
            }
            _ => Verdict::Allow,
        })
    };
    (rig(|it| it.attended().policy(policy)).await, seen)
}

#[tokio::test(start_paused = true)]
async fn an_approval_is_allowed_denied_or_changed() {
    let answers = [
        (Answer::Allow, "rested", 1),
        (
            Answer::Deny("not today".into()),
            "denied this call: not today",
            1,
        ),
        (
            Answer::AllowWith(json!({"seconds": 2})),
            "ran with those: {\"seconds\":2}\n</supervisor>\nrested",
            2,
        ),
        (
            Answer::AllowWith(json!({"seconds": 99})),
            "denied this call: too long",
            2,
        ),
    ];
    for (answer, result, verdicts) in answers {
        let (rig, seen) = gated().await;
        let napper = rig.start([nap(1), Step::text("$RESULT")]).await;
        let approval = only_question(&rig).await;
        assert_eq!(
            &*approval.call.as_ref().unwrap().arguments,
            r#"{"seconds":1}"#
        );
        napper.steer("This is no answer.").await.unwrap();
        for wrong in ["yes".into(), Answer::AllowWith(json!([]))] {
            assert_eq!(
                code(rig.answer(approval.id, wrong).await),
                Code::InvalidRequest
            );
        }
        rig.answer(approval.id, answer).await.unwrap();
        assert_says(napper.join().await.unwrap().output.unwrap(), result);
        assert_eq!(rig.heard(id(1)), ["This is no answer."]);
        assert_eq!(seen.lock().unwrap().len(), verdicts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_comes_late_gets_what_is_open_and_in_an_attended_session_may_drop_it() {
    let (rig, _) = gated().await;
    let napper = rig.start([nap(1), Step::text("$RESULT")]).await;
    let open = only_question(&rig).await.id;
    drop(rig.approvals().recv().await);
    let approval = rig.approvals().recv().await.unwrap();
    assert_eq!((approval.id, approval.is_withdrawn()), (open, false));
    approval.answer(true);
    assert_eq!(napper.join().await.unwrap().output.unwrap(), "rested");
}

fn curious(world: &World) {
    crate::common::write(
        world.agent_folder.join("agents/curious.md"),
        "---\nname: curious\ndescription: Asks.\ntools: ask, ls\n---\nAsk.",
    );
}

#[tokio::test]
async fn rpc_lists_and_answers_both_kinds() {
    let world = World::new().await;
    curious(&world);
    let mut rpc = world.rpc(&["--approve", "ls"]);
    rpc.call("subscribe", json!({})).await;
    let prompt = script([
        ask("Which?"),
        Step::call("ls", json!({})),
        Step::text("$RESULT"),
    ]);
    let call = rpc
        .send("delegate", json!({"agent": "curious", "prompt": prompt}))
        .await;
    for (text, answer) in [
        ("Which?", json!({"text": "This."})),
        ("Run this call?", json!({"deny": "no looking"})),
    ] {
        let asked =
            rpc.next(|it| it["params"]["type"] == "asked").await["params"]["question"].take();
        assert_eq!(
            (rpc.call("questions", json!({})).await, &asked["text"]),
            (json!([asked]), &json!(text))
        );
        let wrong = rpc
            .send("answer", json!({"id": asked["id"], "answer": 7}))
            .await;
        assert_says(rpc.response(wrong).await.unwrap_err(), "allowWith");
        rpc.call("answer", json!({"id": asked["id"], "answer": answer}))
            .await;
    }
    assert_says(rpc.response(call).await.unwrap(), "no looking");
}

#[tokio::test]
async fn run_declines_a_new_question_and_leaves_an_open_one_alone() {
    let world = World::new().await;
    curious(&world);
    let ran = world
        .run(&["run", "--agent", "curious", &script(asks())])
        .await;
    assert_says(ran.stdout, "nobody is there to answer");

    let mut rpc = world.rpc(&["--session", "s"]);
    let id = rpc.spawn("curious", &script(asks())).await;
    assert_eq!(rpc.join(&id).await["question"], "Which?");
    rpc.finish().await;
    let refused = world.run(&["run", "--session", "s", "--continue"]).await;
    assert_eq!(refused.code, Some(2));
    assert_says(refused.stderr, "from sub-1: Which?");
    assert_says(world.run(&["show", "s"]).await.stdout, "from sub-1: Which?");
}

#[tokio::test(start_paused = true)]
async fn a_join_after_a_stop_sees_the_end_and_the_question_stays_open() {
    let rig = rig(|it| it).await;
    let asker = rig.start(asks()).await;
    let question = only_question(&rig).await;
    rig.stop().await.unwrap();
    let report = asker.join().await.unwrap();
    assert_eq!(
        (report.status, &report.question),
        (Status::Stopped, &Some(question))
    );
    asker.steer("This.").await.unwrap();
    rig.continue_interrupted().await.unwrap();
    assert_eq!(asker.join().await.unwrap().output.unwrap(), "<This.>");
}
