//! From a prompt to an end state, and what can follow it.

use futures::FutureExt;
use serde_json::json;
use subagent::{
    Code, CompletionNotify, EventKind, Phase, Reason, Status, Task, WaitFor,
    testkit::{Fault, Step, script, slots_claimed},
};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_generation_is_queued_then_running_then_completed() {
    let rig = Rig::limited(|limits| limits.max_concurrent_subagents = 1).await;
    rig.start([Step::text("a").when("first")]).await;
    let second = rig.start([Step::text("b").when("second")]).await;
    settle().await;
    assert_eq!(rig.status(2).await, Status::Queued);
    rig.model.open("first");
    settle().await;
    assert_eq!(rig.status(2).await, Status::Running);
    rig.model.open("second");
    let report = second.join().await.unwrap();
    assert_eq!(end(&report), (Status::Completed, None));
    assert_eq!((report.generation, &report.failure), (1, &None));
}

#[tokio::test(start_paused = true)]
async fn each_failure_has_its_reason_and_can_be_resumed() {
    let rig = Rig::new().await;
    let broken = |fault| Step::text("half").always(fault);
    for (step, reason) in [
        (broken(Fault::ServerError), Reason::ModelError),
        (broken(Fault::BadKey), Reason::ModelError),
        (broken(Fault::Cut), Reason::ModelError),
        (broken(Fault::Truncate), Reason::OutputLimit),
        (broken(Fault::Panic), Reason::Crashed),
        (Step::text(" \n"), Reason::EmptyReply),
    ] {
        let report = rig.finish([step]).await;
        assert_eq!(end(&report), (Status::Failed, Some(reason)));
        assert!(report.failure.as_ref().is_some_and(|why| !why.is_empty()));

        let subagent = rig.subagent(report.id);
        subagent.resume(script([Step::text("ok")])).await.unwrap();
        let report = subagent.join().await.unwrap();
        assert_eq!((report.status, report.generation), (Status::Completed, 2));
    }
    assert_eq!(rig.model.log().rejected, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_output_is_the_last_text_that_is_not_blank() {
    let rig = Rig::new().await;
    let saying = |text| Step::text(text).and_call("nap", json!({"seconds": 0}));
    let report = rig
        .finish([
            saying("a"),
            saying("b"),
            Step::text(" ").always(Fault::Truncate),
        ])
        .await;
    assert_eq!(report.status, Status::Failed);
    assert_eq!(report.output.as_deref(), Some("b"));
}

#[tokio::test(start_paused = true)]
async fn text_of_an_earlier_generation_neither_completes_nor_is_the_output() {
    let rig = Rig::new().await;
    rig.finish([Step::text("first")]).await;
    rig.sub(1).resume(script([Step::text("")])).await.unwrap();
    let report = rig.sub(1).join().await.unwrap();
    assert_eq!(report.reason, Some(Reason::EmptyReply));
    assert_eq!(report.output, None);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_keeps_half_streamed_text_and_the_context() {
    let rig = Rig::new().await;
    let subagent = rig.start([nap(0), Step::hang()]).await;
    settle().await;
    let report = subagent.cancel().await.unwrap();
    assert_eq!(end(&report), (Status::Cancelled, Some(Reason::Requested)));
    assert_eq!(report.output.as_deref(), Some("working"));

    subagent.resume(script([])).await.unwrap();
    subagent.join().await.unwrap();
    assert_eq!(rig.replies(id(1)), ["rested"]);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_of_ended_work_reports_it_and_changes_nothing() {
    let rig = Rig::new().await;
    let completed = rig.finish([Step::text("a")]).await;
    assert_eq!(rig.sub(1).cancel().await.unwrap(), completed);
    let hanging = rig.start([Step::hang()]).await;
    let cancelled = hanging.cancel().await.unwrap();
    settle().await;
    assert_eq!(hanging.cancel().await.unwrap(), cancelled);
}

#[tokio::test(start_paused = true)]
async fn cancelled_queued_work_never_starts_but_its_prompt_is_in_the_history() {
    let rig = Rig::limited(|limits| limits.max_concurrent_subagents = 1).await;
    let busy = rig.start([slowly("a", 9)]).await;
    let queued = rig.spawn(Task::new("any", " first\n")).await.unwrap();
    let report = queued.cancel().await.unwrap();
    assert_eq!((report.activity.started_at, &report.output), (None, &None));
    busy.join().await.unwrap();
    assert!(rig.requests(id(2)).is_empty());

    queued.resume("second").await.unwrap();
    queued.join().await.unwrap();
    let scene = rig.last_request(id(2));
    let prompts: Vec<_> = scene.user_messages().collect();
    assert_eq!(prompts, [" first\n", "second"]);
}

#[tokio::test(start_paused = true)]
async fn a_child_sees_its_prompt_and_nothing_of_its_parent() {
    let rig = Rig::new().await;
    rig.finish([Step::spawn([("scout", "Look.")]), Step::join()])
        .await;
    let scene = rig.last_request(id(2));
    assert_eq!(scene.messages.len(), 1);
    assert_eq!(scene.user_messages().next(), Some("Look."));
}

#[tokio::test]
async fn a_start_up_failure_leaves_the_history_as_it_was() {
    let workspace = tempfile::tempdir().unwrap();
    let folder = workspace.path().join("part");
    std::fs::create_dir(&folder).unwrap();
    let rig = Rig::with(|builder| builder.workspace(workspace.path())).await;
    let subagent = rig.spawn(task([]).cwd("part")).await.unwrap();
    subagent.join().await.unwrap();

    std::fs::remove_dir(&folder).unwrap();
    subagent.resume("lost").await.unwrap();
    let report = subagent.join().await.unwrap();
    assert_eq!(end(&report), (Status::Failed, Some(Reason::Startup)));

    std::fs::create_dir(&folder).unwrap();
    subagent.resume("found").await.unwrap();
    subagent.join().await.unwrap();
    assert_eq!(rig.heard(id(1)), ["found"]);
}

#[tokio::test(start_paused = true)]
async fn no_orphan_spends_once_a_cancel_has_returned() {
    let rig = Rig::new().await;
    let top = rig.start(chain(5, Step::hang())).await;
    settle().await;
    assert_eq!(rig.model.log().open, 1);
    let (_, mut events) = rig.subscribe().await.unwrap();

    top.cancel().await.unwrap();
    let log = rig.model.log();
    assert_eq!(log.open, 0);
    for info in &rig.tree().await.unwrap()[1..] {
        assert_eq!(end(info), (Status::Cancelled, Some(Reason::ParentEnded)));
    }
    tokio::time::sleep(SECOND * 3600).await;
    assert_eq!(rig.model.log().requests.len(), log.requests.len());
    assert_eq!(slots_claimed(&rig.supervisor), 0);

    let mut ended = Vec::new();
    while let Some(Some(Ok(event))) = events.recv().now_or_never() {
        if matches!(event.kind, EventKind::Ended { .. }) {
            ended.push(event.subagent_id);
        }
    }
    assert_eq!(ended, [5, 4, 3, 2, 1].map(id));
}

#[tokio::test(start_paused = true)]
async fn a_failure_takes_the_subtree_along_and_spares_the_siblings() {
    let rig = Rig::new().await;
    rig.start([slowly("sibling", 9)]).await;
    let failing = slowly("", 1).always(Fault::BadKey);
    let report = rig.finish([child([Step::hang()]), failing]).await;
    assert_eq!(report.status, Status::Failed);
    let orphan = rig.sub(3).info().await.unwrap();
    assert_eq!(end(&orphan), (Status::Cancelled, Some(Reason::ParentEnded)));
    assert_eq!(rig.sub(1).join().await.unwrap().status, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_stops_every_level_alike() {
    let rig = Rig::new().await;
    let top = rig.start(chain(3, Step::hang())).await;
    settle().await;
    rig.stop().await.unwrap();
    top.join().await.unwrap();
    for info in rig.tree().await.unwrap() {
        assert_eq!(end(&info), (Status::Stopped, Some(Reason::Shutdown)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_final_answer_waits_for_children_and_is_replaced_after_their_notice() {
    let rig = Rig::new().await;
    let steps = [
        child([slowly("x", 60)]),
        Step::text("early"),
        Step::text("late"),
    ];
    let parent = rig.start(steps).await;
    settle().await;
    assert_eq!(parent.info().await.unwrap().phase, Phase::Waiting);
    assert_eq!(parent.join().await.unwrap().output.unwrap(), "late");
    assert_eq!(rig.status(2).await, Status::Completed);
    assert_eq!(count(&rig.heard(id(1)), "replaces"), 1);
}

#[tokio::test(start_paused = true)]
async fn without_notices_a_final_answer_waits_for_children_and_stands() {
    let rig = Rig::limited(|limits| limits.completion_notify = CompletionNotify::None).await;
    let steps = [child([slowly("x", 60)]), Step::text("early")];
    assert_eq!(rig.finish(steps).await.output.unwrap(), "early");
    assert_eq!(rig.status(2).await, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn a_notice_with_no_turn_left_stops_the_parent_and_keeps_its_answer() {
    let rig = Rig::new().await;
    let task = task([child([slowly("x", 9)]), Step::text("early")]);
    let report = rig.run(task.max_turns(2)).await.unwrap();
    assert_eq!(end(&report), (Status::Stopped, Some(Reason::MaxTurns)));
    assert_eq!(report.output.unwrap(), "early");
}

#[tokio::test(start_paused = true)]
async fn removing_takes_an_ended_subtree_for_good_and_frees_no_id() {
    let rig = Rig::new().await;
    let top = rig.start(chain(3, slowly("x", 9))).await;
    settle().await;
    assert_eq!(code(top.remove().await), Code::Active);
    tokio::time::sleep(SECOND * 60).await;
    let before = rig.snapshot().await.unwrap();

    assert_eq!(top.remove().await.unwrap(), [1, 2, 3].map(id));
    assert_eq!(code(top.join().await), Code::NotFound);
    assert_eq!(code(rig.sub(3).info().await), Code::NotFound);
    assert_eq!(rig.notices().await.unwrap(), []);
    assert_eq!(rig.finish([]).await.id, id(4));

    rig.restore(before).await.unwrap();
    assert_eq!(top.join().await.unwrap().output.unwrap(), "x");
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_join_stops_nothing_and_collects_nothing() {
    let rig = Rig::new().await;
    let subagent = rig.start([slowly("x", 9)]).await;
    let dropped = tokio::time::timeout(SECOND, subagent.join()).await;
    assert!(dropped.is_err());
    let joined = rig.join([id(1)], WaitFor::All, Some(SECOND)).await.unwrap();
    assert!(joined.timed_out);

    tokio::time::sleep(SECOND * 60).await;
    let info = subagent.info().await.unwrap();
    assert_eq!((info.status, info.collected), (Status::Completed, false));
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_cancel_is_not_undone_and_collects_nothing() {
    let rig = Rig::new().await;
    let subagent = rig.start([Step::hang()]).await;
    assert!(subagent.cancel().now_or_never().is_none());
    settle().await;
    let info = subagent.info().await.unwrap();
    assert_eq!((info.status, info.collected), (Status::Cancelled, false));
}

#[tokio::test(start_paused = true)]
async fn the_same_key_gives_the_same_subagent_also_once_its_record_is_gone() {
    let rig = Rig::new().await;
    let keyed = async || rig.spawn(task([]).key("order-88")).await.unwrap().id();
    assert_eq!([keyed().await, keyed().await], [id(1); 2]);
    assert_eq!(rig.run(task([]).key("order-88")).await.unwrap().id, id(1));
    assert_eq!(keyed().await, id(1));
}

#[tokio::test(start_paused = true)]
async fn a_closed_session_refuses_every_call() {
    let rig = Rig::new().await;
    rig.finish([]).await;
    rig.close().await;
    assert_eq!(code(rig.spawn(task([])).await), Code::Closed);
    for action in ["join", "cancel", "inspect", "result", "remove"] {
        let call = rig.call(Default::default(), on(action, &["sub-1"]));
        assert_eq!(code(call.await), Code::Closed, "{action}");
    }
}
