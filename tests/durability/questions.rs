//! Questions and approvals outlive their process.

use serde_json::json;
use subagent::{
    Action, Agent, Answer, Session, Status, Supervisor, Task, Verdict,
    testkit::{Step, kill_session, kill_subagent, script},
};

use crate::rig::*;

/// `verdict` is what the policy says to each call of `act` and `delegate`.
async fn open(rig: &Rig, verdict: Verdict) -> (Supervisor, Session) {
    let policy = move |_, action| {
        std::future::ready(match action {
            Action::Tool { name, .. } if name != "ask" => verdict.clone(),
            _ => Verdict::Allow,
        })
    };
    let curious = Agent::new("curious", "Asks.").tools(["act", "ask", "delegate"]);
    let supervisor = rig
        .start(rig.builder().agent(curious).attended().policy(policy))
        .await;
    let session = supervisor.session("s").await.unwrap();
    (supervisor, session)
}

fn asks() -> Verdict {
    Verdict::Ask("May it?".into())
}

async fn until_open(session: &Session, count: usize) -> Vec<subagent::QuestionId> {
    eventually(async {
        loop {
            let open = session.questions().await.unwrap();
            if open.len() == count {
                return open.iter().map(|it| it.id).collect();
            }
        }
    })
    .await
}

#[tokio::test]
async fn both_wait_through_any_cut_and_then_cost_no_request() {
    for cut in ["kill", "close", "drain", "actor"] {
        for answers_first in [false, true] {
            let rig = Rig::new();
            let (mut supervisor, mut session) = open(&rig, asks()).await;
            let both = Step::call("ask", json!({"question": "Which?"}))
                .and_call("act", json!({"name": "draft"}));
            session
                .spawn(Task::new("curious", script([both])))
                .await
                .unwrap();
            let ids = until_open(&session, 2).await;
            for round in 0..2 {
                match cut {
                    "kill" => kill_session(&session).await,
                    "close" => session.close().await,
                    "drain" => eventually(supervisor.drain(DAY)).await,
                    _ => _ = kill_subagent(&session, sub(&session, 1).id()).await,
                }
                if cut != "actor" {
                    assert_eq!(
                        rig.archive()
                            .session(session.id())
                            .unwrap()
                            .questions()
                            .len(),
                        2
                    );
                    (supervisor, session) = open(&rig, asks()).await;
                }
                if round == 0 || !answers_first {
                    session.continue_interrupted().await.unwrap();
                }
                assert_eq!(until_open(&session, 2).await, ids, "{cut}");
            }
            for question in session.questions().await.unwrap() {
                let answer = question.call.as_ref().map_or("This.".into(), |_| {
                    Answer::AllowWith(json!({"name": "final"}))
                });
                session.answer(question.id, answer).await.unwrap();
            }
            session.continue_interrupted().await.unwrap();
            assert_eq!(
                eventually(sub(&session, 1).join()).await.unwrap().status,
                Status::Completed
            );
            assert_eq!(
                (rig.effects(), rig.requests()),
                (vec!["final".into()], 2),
                "{cut}"
            );
            assert_eq!(rig.last_request().results().next(), Some("This."));
        }
    }
}

#[tokio::test]
async fn the_next_process_heeds_both_the_answer_and_its_own_policy() {
    let cases = [
        (Verdict::Allow, Answer::Deny("no".into())),
        (Verdict::Deny("no".into()), Answer::Allow),
    ];
    for (verdict, answer) in cases {
        let rig = Rig::new();
        let (_, session) = open(&rig, asks()).await;
        session
            .spawn(Task::new(
                "curious",
                script([act("pay"), Step::text("$RESULT")]),
            ))
            .await
            .unwrap();
        let id = until_open(&session, 1).await[0];
        kill_session(&session).await;
        let (_, session) = open(&rig, verdict).await;
        session.continue_interrupted().await.unwrap();
        session.answer(id, answer).await.unwrap();
        let report = eventually(sub(&session, 1).join()).await.unwrap();
        assert_eq!(
            (report.output.as_deref(), rig.effects()),
            (Some("The host denied this call: no"), vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_waits_gives_up_its_actor_and_its_history_and_loses_nothing() {
    for is_answered in [true, false] {
        let rig = Rig::new();
        let (_, session) = open(&rig, asks()).await;
        let asking = Step::text(long_text()).and_call("ask", json!({"question": "Which?"}));
        let prompt = script([asking, Step::text("$RESULT")]);
        let asker = session.spawn(Task::new("curious", &prompt)).await.unwrap();
        asker.join().await.unwrap();
        tokio::time::sleep(DAY).await;
        let first = rig.last_request().messages[0].clone();
        assert_eq!(
            std::sync::Arc::strong_count(&first),
            2,
            "only the model's log and this have it"
        );
        assert!(!kill_subagent(&session, asker.id()).await);
        assert_eq!(asker.output().await.unwrap(), Some(long_text()));
        if !is_answered {
            assert_eq!(asker.cancel().await.unwrap().output, Some(long_text()));
            continue;
        }
        asker.steer("This.").await.unwrap();
        let report = asker.join().await.unwrap();
        assert_eq!(
            (report.output.as_deref(), report.activity.restarts),
            (Some("This."), 0)
        );
        session.close().await;
        assert_eq!(
            json_lines(folder(&report).join("meta.json"))[0]["task"],
            prompt
        );
    }
}

#[tokio::test]
async fn a_question_survives_the_journals_giving_way_to_a_state() {
    let rig = Rig::new();
    let (_, session) = open(&rig, asks()).await;
    session
        .spawn(Task::new("curious", script([act("pay")])))
        .await
        .unwrap();
    let open_before = until_open(&session, 1).await;
    for _ in 0..250 {
        session.run(Task::new("curious", "x")).await.unwrap();
    }
    session.close().await;
    assert!(json_lines(rig.journal("s")).len() < 10);
    assert_eq!(
        until_open(&open(&rig, asks()).await.1, 1).await,
        open_before
    );
}

#[tokio::test]
async fn an_approval_is_not_spent_by_a_process_that_lacks_its_tool() {
    let rig = Rig::new();
    let (_, session) = open(&rig, asks()).await;
    session
        .spawn(Task::new("curious", script([act("pay")])))
        .await
        .unwrap();
    let id = until_open(&session, 1).await[0];
    session.close().await;
    let session = rig
        .start(rig.builder().grant_only([""; 0]))
        .await
        .session("s")
        .await
        .unwrap();
    session.answer(id, Answer::Allow).await.unwrap();
    assert_refused(
        session.continue_interrupted().await.unwrap().remove(0),
        subagent::Code::InvalidRequest,
        "a call of act",
    );
    session.close().await;
    let (_, session) = open(&rig, asks()).await;
    session.continue_interrupted().await.unwrap();
    eventually(sub(&session, 1).join()).await.unwrap();
    assert_eq!(rig.effects(), ["pay"]);
}

#[tokio::test]
async fn a_delegate_call_that_is_made_again_replaces_a_child_that_was_not_continued() {
    let rig = Rig::new();
    let arguments = json!({"agent": "curious", "prompt": script([act("pay")])});
    let mut ids = Vec::new();
    for _ in 0..2 {
        let (_, session) = open(&rig, asks()).await;
        let asked = async {
            while until_open(&session, 1).await == ids {}
            ids = until_open(&session, 1).await;
            kill_session(&session).await;
        };
        assert!(
            tokio::join!(
                session.call(subagent::Delegation::Delegate, arguments.clone()),
                asked
            )
            .0
            .is_err()
        );
    }
    assert_eq!(
        open(&rig, asks())
            .await
            .1
            .continue_interrupted()
            .await
            .unwrap()
            .len(),
        1
    );
}
