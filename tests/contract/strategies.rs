//! An agent's own restart policy, its deadline, and children that fail together.

use serde_json::json;
use subagent::{
    Agent, Code, CompletionNotify, OnChildFailure, Reason, RestartPolicy, Status, Task,
    testkit::{Fault, Step, script},
};

use crate::rig::*;

fn own() -> Agent {
    Agent::new("own", "Has a strategy.").tools(["*", "delegate", "subagent"])
}

fn own_task(steps: impl IntoIterator<Item = Step>) -> Task {
    Task::new("own", script(steps))
}

fn fails() -> (&'static str, String) {
    (
        "any",
        script([Step::text("half").after(SECOND).always(Fault::BadKey)]),
    )
}

fn hangs() -> (&'static str, String) {
    ("any", script([nap(1000)]))
}

#[tokio::test(start_paused = true)]
async fn an_agents_restart_policy_replaces_the_sessions_for_it_alone() {
    let never = RestartPolicy {
        max_restarts: 0,
        ..RestartPolicy::default()
    };
    let rig = Rig::with(|builder| builder.agent(own().restart(never))).await;
    let crashes = || [Step::text("fine").once(Fault::Panic)];
    assert_eq!(
        rig.run(own_task(crashes())).await.unwrap().reason,
        Some(Reason::Crashed)
    );
    assert_eq!(rig.finish(crashes()).await.status, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_counts_waiting_and_queueing_and_begins_anew_with_each_prompt() {
    let one_slot = limits(|limits| limits.max_concurrent_subagents = 1);
    let rig =
        Rig::with(|builder| builder.limits(one_slot).agent(own().deadline(SECOND * 10))).await;
    let waits = rig
        .spawn(own_task([Step::delegate([hangs()])]))
        .await
        .unwrap();
    settle().await;
    let queued = rig.spawn(own_task([]).deadline(SECOND * 5)).await.unwrap();
    let cannot_raise = rig
        .spawn(own_task([nap(20)]).deadline(SECOND * 60))
        .await
        .unwrap();

    for (subagent, ms) in [(&queued, 5000), (&waits, 10_000), (&cannot_raise, 10_000)] {
        let report = subagent.join().await.unwrap();
        assert_eq!(end(&report), (Status::Stopped, Some(Reason::Deadline)));
        assert_says(
            report.failure.as_ref().unwrap(),
            &format!("deadline of {ms} ms"),
        );
    }
    assert_eq!(rig.status(2).await, Status::Cancelled);
    assert!(rig.requests(queued.id()).is_empty());

    waits.resume(script([nap(9)])).await.unwrap();
    assert_eq!(waits.join().await.unwrap().status, Status::Completed);
    let at_once = own_task([]).deadline(std::time::Duration::ZERO);
    assert_eq!(code(rig.spawn(at_once).await), Code::InvalidRequest);
}

#[tokio::test(start_paused = true)]
async fn continued_work_keeps_its_deadline() {
    let rig = Rig::with(|builder| builder.agent(own().deadline(SECOND * 10))).await;
    let subagent = rig
        .spawn(own_task([Step::text("late").when("never")]))
        .await
        .unwrap();
    settle().await;
    rig.stop().await.unwrap();
    tokio::time::sleep(SECOND * 11).await;

    rig.continue_interrupted().await.unwrap();
    let report = subagent.join().await.unwrap();
    assert_eq!(
        (report.generation, report.reason),
        (2, Some(Reason::Deadline))
    );
    assert_eq!(rig.requests(subagent.id()).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_failed_child_cancels_its_siblings_only_where_the_parent_says_so() {
    for (then, sibling) in [
        (OnChildFailure::Cancel, Some(Reason::SiblingFailed)),
        (OnChildFailure::Continue, None),
    ] {
        let rig = Rig::with(|builder| builder.agent(own().on_child_failure(then))).await;
        let children = [fails(), hangs(), ("any", script([Step::text("early")]))];
        let parent = rig
            .spawn(own_task([
                Step::spawn(children),
                Step::join(),
                Step::text("$RESULT"),
            ]))
            .await
            .unwrap();
        let bystander = rig.start([nap(1000)]).await;

        let joined: serde_json::Value = parent
            .join()
            .await
            .unwrap()
            .output
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!(
            each(&joined["results"], "reason"),
            json!([Reason::ModelError, sibling, null])
        );
        assert_eq!(bystander.join().await.unwrap().status, Status::Completed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_child_is_no_failure() {
    let rig =
        Rig::with(|builder| builder.agent(own().on_child_failure(OnChildFailure::Cancel))).await;
    let cancel = delegate(on("cancel", &["$1"]));
    rig.spawn(own_task([
        Step::spawn([hangs(), hangs()]),
        cancel,
        Step::join(),
    ]))
    .await
    .unwrap()
    .join()
    .await
    .unwrap();
    assert_eq!(
        [rig.status(2).await, rig.status(3).await],
        [Status::Cancelled, Status::Completed]
    );
}

#[tokio::test(start_paused = true)]
async fn a_parent_at_work_hears_of_a_failure_at_its_next_turn_whatever_the_setting() {
    let silent = limits(|limits| limits.completion_notify = CompletionNotify::None);
    let rig = Rig::with(|builder| {
        builder
            .limits(silent)
            .agent(own().on_child_failure(OnChildFailure::Cancel))
    })
    .await;
    let steps = [Step::spawn([fails(), hangs()]), nap(5), nap(1)];
    let parent = rig.spawn(own_task(steps)).await.unwrap();
    parent.join().await.unwrap();
    let third = rig.requests(parent.id())[2].clone();
    let notices = third.user_messages().next_back().unwrap();
    assert!(
        notices.contains("is failed") && notices.contains("is cancelled"),
        "{notices}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_delegate_call_that_waits_for_a_place_never_starts_after_a_failure() {
    let small = limits(|limits| limits.max_conversations = 2);
    let rig = Rig::with(|builder| {
        builder
            .limits(small)
            .agent(own().on_child_failure(OnChildFailure::Cancel))
    })
    .await;
    let report = rig
        .run(own_task([
            Step::delegate([fails(), hangs()]),
            Step::text("$RESULT"),
        ]))
        .await
        .unwrap();
    assert_says(
        report.output.unwrap(),
        "not started: its sibling sub-2 did not complete",
    );
}
