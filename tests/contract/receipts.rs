//! Who has collected what, and what that allows.

use serde_json::json;
use subagent::{Code, Hint, Party, Session, WaitFor, testkit::Step};

use crate::rig::*;

async fn collected(session: &Session) -> [bool; 2] {
    let by = async |party: Session| party.subagent(id(1)).info().await.unwrap().collected;
    [by(session.clone()).await, by(session.user()).await]
}

#[tokio::test(start_paused = true)]
async fn join_and_cancel_set_only_the_callers_receipt() {
    let rig = Rig::new().await;
    rig.finish([]).await;
    assert_eq!(collected(&rig).await, [true, false]);
    rig.sub(1).resume("more").await.unwrap();
    assert_eq!(collected(&rig).await, [false, false]);
    rig.user().subagent(id(1)).cancel().await.unwrap();
    assert_eq!(collected(&rig).await, [false, true]);
}

#[tokio::test(start_paused = true)]
async fn listing_inspecting_and_reading_collect_nothing() {
    let rig = Rig::new().await;
    rig.start([]).await;
    settle().await;
    rig.tool(json!({"action": "list"})).await;
    rig.tool(on("inspect", &["sub-1"])).await;
    rig.tool(on("result", &["sub-1"])).await;
    assert_eq!(collected(&rig).await, [false, false]);
}

#[tokio::test(start_paused = true)]
async fn joining_again_gives_the_same_answer() {
    let rig = Rig::new().await;
    let first = rig.finish([slowly("x", 3)]).await;
    settle().await;
    assert_eq!(rig.sub(1).join().await.unwrap(), first);
    assert_eq!(rig.model.log().requests.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_resume_waits_for_the_receipt_of_whoever_began_and_no_other() {
    let rig = Rig::new().await;
    let model = rig.start([slowly("x", 3)]).await;
    let user = rig.user().subagent(model.id());
    assert_eq!(code(model.resume("more").await), Code::Active);
    user.join().await.unwrap();
    assert_eq!(code(user.resume("more").await), Code::NotCollected);
    assert_eq!(code(model.resume("more").await), Code::NotCollected);

    model.join().await.unwrap();
    user.resume("more").await.unwrap();
    let second = model.join().await.unwrap();
    assert_eq!((second.generation, second.initiated_by), (2, Party::User));
    assert_eq!(code(model.resume("more").await), Code::NotCollected);

    user.join().await.unwrap();
    model.resume("more").await.unwrap();
    let third = model.join().await.unwrap();
    assert_eq!((third.generation, third.initiated_by), (3, Party::Model));
}

#[tokio::test(start_paused = true)]
async fn of_two_resumes_at_once_one_is_accepted() {
    let rig = Rig::new().await;
    rig.finish([]).await;
    let subagent = rig.sub(1);
    let (a, b) = tokio::join!(subagent.resume("a"), subagent.resume("b"));
    assert_ne!(a.is_ok(), b.is_ok());
    assert_eq!(subagent.join().await.unwrap().generation, 2);
}

#[tokio::test(start_paused = true)]
async fn a_join_returns_the_generations_that_it_was_bound_to() {
    let rig = Rig::new().await;
    let long = "b".repeat(9000);
    let resumed = rig.start([slowly("a", 2)]).await;
    let removed = rig.start([slowly(&long, 2)]).await;
    rig.start([slowly("c", 60)]).await;
    let meanwhile = async {
        resumed.join().await.unwrap();
        resumed.resume("more").await.unwrap();
        removed.join().await.unwrap();
        removed.remove().await.unwrap();
    };
    let all = rig.join([1, 2, 3].map(id), WaitFor::All, None);
    let reports = tokio::join!(biased; all, meanwhile).0.unwrap().reports;
    let outputs = reports.into_iter().map(|report| report.unwrap().output);
    assert_eq!(Vec::from_iter(outputs.flatten()), ["a", &long, "c"]);
    let latest = resumed.info().await.unwrap();
    assert_eq!((latest.generation, latest.collected), (2, false));
}

#[tokio::test(start_paused = true)]
async fn a_subagent_resumes_its_child_only_after_joining_it() {
    let rig = Rig::new().await;
    let resumes = json!([{"subagentId": "$1", "prompt": "more"}]);
    let resume = delegate(json!({"action": "resume", "resumes": resumes}));
    let steps = [child([]), nap(1), resume.clone(), Step::join(), resume];
    rig.finish(steps).await;
    let replies = rig.replies(id(1));
    assert_eq!(each(&replies[2], "code"), json!(["not_collected"]));
    assert_eq!(each(&replies[4], "generation"), json!([2]));
}

#[tokio::test(start_paused = true)]
async fn hints_are_the_actions_that_make_sense_now() {
    use Hint::*;
    let rig = Rig::new().await;
    let hints = async |party: &Session, number| {
        let info = party.subagent(id(number)).info().await;
        info.unwrap().hints
    };
    rig.start(chain(2, slowly("x", 9))).await;
    settle().await;
    assert_eq!(hints(&rig, 1).await, [Steer, Cancel, Inspect, Join]);
    assert_eq!(hints(&rig, 2).await, [Inspect]);
    assert_eq!(hints(&rig.user(), 2).await, [Cancel, Inspect]);

    tokio::time::sleep(SECOND * 60).await;
    assert_eq!(hints(&rig, 1).await, [Inspect, Join, Remove]);
    rig.sub(1).join().await.unwrap();
    assert_eq!(hints(&rig, 1).await, [Resume, Inspect, Remove]);
    assert_eq!(hints(&rig.user(), 1).await, [Resume, Inspect, Join, Remove]);
}

#[tokio::test(start_paused = true)]
async fn a_history_too_large_for_memory_keeps_its_output_and_is_not_resumable() {
    let rig = Rig::new().await;
    let bulk = "x".repeat(800_000);
    let subagent = rig.start([Step::text("a")]).await;
    for _ in 0..3 {
        subagent.join().await.unwrap();
        subagent.resume(&bulk).await.unwrap();
    }
    let report = subagent.join().await.unwrap();
    assert!(!report.resumable && !report.hints.contains(&Hint::Resume));
    assert_eq!(report.output.unwrap(), "done");
    assert_eq!(code(subagent.resume("more").await), Code::NotResumable);
}
