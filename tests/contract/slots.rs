//! The right to work, and the clock that runs with it.

use serde_json::json;
use subagent::{
    Phase, Reason, Status, Task, Verdict, WaitFor,
    testkit::{Step, script, slots_claimed},
};
use tokio::time::Instant;

use crate::rig::*;

async fn one_slot() -> Rig {
    Rig::limited(|limits| limits.max_concurrent_subagents = 1).await
}

#[tokio::test(start_paused = true)]
async fn four_work_at_once_and_finished_work_keeps_no_slot() {
    let rig = Rig::new().await;
    for _ in 0..90 {
        rig.start([slowly("x", 1)]).await;
    }
    let joined = rig.join((1..=90).map(id), WaitFor::All, None).await;
    for report in joined.unwrap().reports {
        assert_eq!(report.unwrap().status, Status::Completed);
    }
    assert_eq!(rig.model.log().most_open, 4);
    settle().await;
    assert_eq!(slots_claimed(&rig.supervisor), 0);
}

#[tokio::test(start_paused = true)]
async fn one_slot_is_enough_for_a_deep_tree_of_joining_parents() {
    let rig = one_slot().await;
    let report = rig.finish(chain(5, slowly("deep", 1))).await;
    assert_eq!(report.output.unwrap(), "deep");
    assert_eq!(rig.model.log().most_open, 1);
}

#[tokio::test(start_paused = true)]
async fn two_joins_in_one_turn_give_up_one_slot() {
    let rig = one_slot().await;
    let children = [(); 4].map(|()| ("any", script([slowly("x", 1)])));
    let joins = delegate(on("join", &["$1"])).and_call("subagent", on("join", &["$2"]));
    let steps = [Step::spawn(children), joins, Step::join().after(SECOND)];
    rig.finish(steps).await;
    for info in rig.tree().await.unwrap() {
        assert_eq!(info.status, Status::Completed);
    }
    assert_eq!(rig.model.log().most_open, 1);
}

#[tokio::test(start_paused = true)]
async fn a_join_beside_a_working_tool_keeps_the_slot_until_that_is_done() {
    let rig = one_slot().await;
    let both = Step::join().and_call("nap", json!({"seconds": 9}));
    let parent = rig.start([child([]), both]).await;
    settle().await;
    assert_eq!(rig.status(2).await, Status::Queued);
    assert_eq!(parent.join().await.unwrap().status, Status::Completed);
}

#[tokio::test(start_paused = true)]
async fn a_parent_whose_join_timed_out_waits_for_a_slot() {
    let rig = one_slot().await;
    let poll = delegate(json!({"action": "join", "waitMs": 1000}));
    let steps = [child([slowly("x", 9)]), poll, Step::join()];
    assert_eq!(rig.finish(steps).await.status, Status::Completed);
    assert_eq!(rig.replies(id(1))[1]["timedOut"], true);
    assert_eq!(rig.model.log().most_open, 1);
}

#[tokio::test(start_paused = true)]
async fn a_parent_sends_no_request_while_it_joins() {
    let rig = Rig::new().await;
    rig.finish([child([nap(1500)]), Step::join()]).await;
    assert_eq!(rig.requests(id(1)).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_parent_that_returns_goes_ahead_of_new_work() {
    let rig = one_slot().await;
    rig.start(chain(2, slowly("x", 9))).await;
    settle().await;
    rig.finish([]).await;
    let requests = rig.model.log().requests;
    let askers = requests.iter().map(|it| it.place.clone().unwrap().subagent);
    assert_eq!(Vec::from_iter(askers), [1, 1, 2, 1, 3].map(id));
}

#[tokio::test(start_paused = true)]
async fn cancelling_a_joining_parent_needs_no_slot() {
    let rig = one_slot().await;
    let parent = rig.start([child([nap(9)]), Step::join()]).await;
    rig.start([nap(600)]).await;
    settle().await;
    assert_eq!(parent.info().await.unwrap().phase, Phase::Waiting);
    let before = Instant::now();
    assert_eq!(parent.cancel().await.unwrap().status, Status::Cancelled);
    assert_eq!(Instant::now(), before);

    parent.resume("more").await.unwrap();
    assert_eq!(parent.join().await.unwrap().status, Status::Completed);
    assert_says(rig.heard(id(1)).concat(), "is cancelled");
    assert_eq!(rig.model.log().rejected, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_clock_stands_in_the_queue_in_a_join_and_at_a_final_answer() {
    let rig = one_slot().await;
    for wait in [Step::join(), Step::text("early")] {
        rig.start([nap(60)]).await;
        let task = task([child([nap(60)]), wait]).timeout(SECOND * 10);
        assert_eq!(rig.run(task).await.unwrap().status, Status::Completed);
    }
}

#[tokio::test(start_paused = true)]
async fn working_time_adds_up_across_a_wait() {
    let rig = Rig::new().await;
    let task = task([nap(6), child([nap(60)]), Step::join(), nap(6)]);
    let report = rig.run(task.timeout(SECOND * 10)).await.unwrap();
    assert_eq!(end(&report), (Status::Stopped, Some(Reason::Deadline)));
    assert_eq!(report.activity.model_turns, 4);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_an_approval_takes_neither_slot_nor_time() {
    let rig = Rig::with(|builder| {
        builder.max_concurrent(1).policy(|_, action| async move {
            match action {
                subagent::Action::Tool { .. } => Verdict::Ask("May it?".into()),
                _ => Verdict::Allow,
            }
        })
    })
    .await;
    let mut approvals = rig.approvals();
    let asker = rig.spawn(task([nap(1)]).timeout(SECOND * 9)).await.unwrap();
    let approval = approvals.recv().await.unwrap();
    assert_eq!(
        rig.finish([slowly("x", 60)]).await.status,
        Status::Completed
    );
    approval.answer(true);
    assert_eq!(asker.join().await.unwrap().status, Status::Completed);
    assert_eq!(rig.replies(id(1)), ["rested"]);
}

#[tokio::test(start_paused = true)]
async fn the_main_agent_takes_no_slot_and_no_record_and_has_no_deadline() {
    let rig = Rig::limited(|limits| {
        limits.max_concurrent_subagents = 1;
        limits.max_conversations = 1;
    })
    .await;
    let prompt = script([child([]), nap(7200), Step::join()]);
    let main = rig.prompt(Task::new("main", prompt)).await.unwrap();
    settle().await;
    assert_eq!(rig.status(1).await, Status::Completed);
    assert_eq!(main.join().await.unwrap().status, Status::Completed);
    assert_eq!(rig.list().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn sessions_take_fair_turns_at_the_slots_of_their_supervisor() {
    let rig = Rig::with(|builder| builder.max_concurrent(1)).await;
    for _ in 0..50 {
        rig.start([slowly("x", 1)]).await;
    }
    let other = rig.supervisor.new_session().await.unwrap();
    other.run(task([slowly("y", 1)])).await.unwrap();
    assert_eq!(rig.status(10).await, Status::Queued);
    assert_eq!(rig.model.log().most_open, 1);
}
