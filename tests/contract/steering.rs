//! Messages to a subagent at work.

use serde_json::json;
use subagent::{Code, Reason, Status, testkit::Step};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn steers_enter_in_order_after_the_tool_batch_which_they_do_not_interrupt() {
    let rig = Rig::new().await;
    let batch = nap(9).and_call("nap", json!({"seconds": 20}));
    let subagent = rig.start([batch, nap(0)]).await;
    settle().await;
    subagent.steer("one").await.unwrap();
    subagent.steer("two").await.unwrap();
    assert_eq!(subagent.info().await.unwrap().activity.queued_messages, 2);
    assert!(subagent.join().await.unwrap().undelivered.is_empty());

    let next = &rig.requests(id(1))[1];
    assert_eq!(Vec::from_iter(next.results()), ["rested"; 2]);
    assert_eq!(Vec::from_iter(next.user_messages().skip(1)), ["one", "two"]);
    assert_eq!(rig.heard(id(1)), ["one", "two"]);
}

#[tokio::test(start_paused = true)]
async fn a_queued_subagent_takes_32_steers_into_its_first_turn() {
    let rig = Rig::limited(|limits| limits.max_concurrent_subagents = 1).await;
    rig.start([slowly("x", 9)]).await;
    let queued = rig.start([]).await;
    for _ in 0..32 {
        queued.steer("more").await.unwrap();
    }
    assert_eq!(code(queued.steer("too much").await), Code::Busy);
    assert_eq!(queued.join().await.unwrap().activity.model_turns, 1);
    assert_eq!(rig.heard(id(2)), ["more"; 32]);
}

#[tokio::test(start_paused = true)]
async fn a_steer_during_the_final_answer_earns_a_turn_that_replaces_it() {
    let rig = Rig::new().await;
    let subagent = rig.start([slowly("old", 9), Step::text("new")]).await;
    settle().await;
    subagent.steer("again").await.unwrap();
    assert_eq!(subagent.join().await.unwrap().output.unwrap(), "new");
    let heard = rig.heard(id(1));
    assert_eq!((count(&heard, "replaces"), count(&heard, "again")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_steer_with_no_turn_left_is_undelivered() {
    let rig = Rig::limited(|limits| limits.max_turns = 1).await;
    let subagent = rig.start([slowly("old", 9)]).await;
    settle().await;
    subagent.steer("again").await.unwrap();
    let report = subagent.join().await.unwrap();
    assert_eq!(report.reason, Some(Reason::MaxTurns));
    assert_eq!(report.undelivered, ["again".into()]);
}

#[tokio::test(start_paused = true)]
async fn a_steer_that_a_cancel_overtakes_is_undelivered_and_stays_out_of_the_history() {
    let rig = Rig::new().await;
    let subagent = rig.start([nap(9)]).await;
    settle().await;
    subagent.steer("too late").await.unwrap();
    let item = rig.item(on("cancel", &["sub-1"])).await;
    assert_eq!(item["undelivered"], json!(["too late"]));
    assert_eq!(code(subagent.steer("later").await), Code::NotRunning);

    subagent.resume("go on").await.unwrap();
    assert!(subagent.join().await.unwrap().undelivered.is_empty());
    assert_eq!(rig.heard(id(1)), ["go on"]);
}

#[tokio::test(start_paused = true)]
async fn an_ending_subagent_is_busy() {
    let rig = Rig::new().await;
    let subagent = rig.start([Step::hang()]).await;
    settle().await;
    let (_, steered) = tokio::join!(biased; subagent.cancel(), subagent.steer("x"));
    assert_eq!(code(steered), Code::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_steer_ends_a_join_or_a_wait_at_the_final_answer_and_the_child_goes_on() {
    for wait in [Step::join(), Step::text("early")] {
        let rig = Rig::new().await;
        let parent = rig.start([child([slowly("x", 60)]), wait]).await;
        settle().await;
        parent.steer("now").await.unwrap();
        settle().await;
        assert_eq!(rig.heard(id(1)).last().unwrap(), "now");
        assert_eq!(rig.status(2).await, Status::Running);
        assert_eq!(parent.join().await.unwrap().status, Status::Completed);
        assert_eq!(rig.status(2).await, Status::Completed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_join_waits_again_once_the_steer_is_delivered() {
    let rig = Rig::new().await;
    let spawn = child([slowly("x", 60)]);
    let steps = [spawn, Step::join(), Step::join(), Step::text("$OUTPUTS")];
    let parent = rig.start(steps).await;
    settle().await;
    parent.steer("now").await.unwrap();
    assert_eq!(parent.join().await.unwrap().output.unwrap(), "x");
    let interrupted = &rig.replies(id(1))[1]["results"][0];
    assert_has(
        interrupted,
        json!({"status": "running", "collected": false}),
    );
}

#[tokio::test(start_paused = true)]
async fn a_steer_that_races_the_final_answer_is_seen_or_refused() {
    let mut outcomes = [0, 0];
    for order in 0..ORDERS {
        let rig = Rig::new().await;
        let subagent = rig.start([Step::text("answer").when("go")]).await;
        let steer = async move { subagent.steer("wait!").await };
        let accepted = usize::from(race(&rig, order, steer).await.is_ok());
        assert!(rig.sub(1).join().await.unwrap().undelivered.is_empty());
        assert_eq!(count(&rig.heard(id(1)), "wait!"), accepted);
        outcomes[accepted] += 1;
    }
    assert!(!outcomes.contains(&0), "there was no race: {outcomes:?}");
}
