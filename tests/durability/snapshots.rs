//! Snapshots, branches and moving.

use std::fs;

use serde_json::json;
use subagent::{
    Code, Reason, Session, Snapshot, Status,
    testkit::{Step, script},
};

use crate::{common::World, rig::*};

/// A snapshot that has been through a host's own storage.
async fn stored(session: &Session) -> Snapshot {
    let json = serde_json::to_string(&session.snapshot().await.unwrap()).unwrap();
    Snapshot::from_json(&json.parse().unwrap()).unwrap()
}

#[tokio::test]
async fn restoring_gives_exactly_that_state_stops_work_and_rewinds_no_id() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (first, _) = complete(&session, &long_text()).await;
    let (snapshot, tree) = (stored(&session).await, session.tree().await.unwrap());
    first.remove().await.unwrap();
    session.spawn(task([Step::hang()])).await.unwrap();
    rig.until_requests(2).await;

    session.restore(snapshot).await.unwrap();
    assert_eq!(
        (session.tree().await.unwrap(), rig.model.log().open),
        (tree.clone(), 0)
    );
    let session = rig.crash_and_reopen(&session).await;
    assert_eq!(session.tree().await.unwrap(), tree);
    assert_eq!(sub(&session, 1).output().await.unwrap(), Some(long_text()));
    assert_eq!(complete(&session, "new").await.0.id().to_string(), "sub-3");
}

#[tokio::test]
async fn branches_never_see_each_other_in_one_session_or_two_with_an_archive_or_without() {
    let rig = Rig::new();
    let archived = (rig.open("a").await, rig.open("b").await);
    for (one, other) in [archived, (rig.in_memory().await, rig.in_memory().await)] {
        complete(&one, "trunk").await;
        let trunk = stored(&one).await;
        let mut tips = Vec::new();
        for (session, branch) in [(&one, "left"), (&one, "right"), (&other, "far")] {
            session.restore(trunk.clone()).await.unwrap();
            assert_eq!(follow_up(&sub(session, 1), branch).await.generation, 2);
            tips.push((branch, stored(session).await));
        }
        for (branch, tip) in tips {
            one.restore(tip).await.unwrap();
            follow_up(&sub(&one, 1), "tip").await;
            let request = rig.last_request();
            assert_eq!(
                Vec::from_iter(request.user_messages()),
                ["trunk", branch, "tip"].map(says)
            );
        }
    }
}

#[tokio::test]
async fn work_that_was_active_in_a_snapshot_is_stopped_and_goes_on_from_its_last_checkpoint() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (old, _) = complete(&session, "before").await;
    old.resume(script([act("during"), Step::text("after").when("go")]))
        .await
        .unwrap();
    let new = session
        .spawn(task([Step::text("after").when("go")]))
        .await
        .unwrap();
    rig.until_requests(4).await;
    let snapshot = stored(&session).await;
    rig.model.open("go");
    old.join().await.unwrap();
    new.join().await.unwrap();

    session.restore(snapshot).await.unwrap();
    let report = new.join().await.unwrap();
    assert_eq!(
        (report.status, report.reason),
        (Status::Stopped, Some(Reason::Interrupted))
    );
    assert_eq!((report.resumable, report.output), (false, None));
    assert_refused(new.resume("go on").await, Code::NotResumable, "sub-2");
    let history = rig.history(&old).await;
    assert!(
        history.contains("before") && !history.contains("during"),
        "{history}"
    );
}

#[tokio::test]
async fn a_snapshot_is_small_and_a_storage_folder_can_move() {
    let mut rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, &long_text()).await;
    let snapshot = stored(&session).await;
    session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    subagent::testkit::kill_session(&session).await;
    let json = json!(snapshot).to_string();
    assert!(
        json.len() < 4096 && !json.contains(rig.storage.to_str().unwrap()),
        "{json}"
    );

    let moved = rig.storage.with_file_name("moved");
    fs::rename(std::mem::replace(&mut rig.storage, moved), &rig.storage).unwrap();
    assert!(
        rig.history(&sub(&rig.open("s").await, 2))
            .await
            .contains("outcome unknown")
    );
    let other = rig.open("other").await;
    other.restore(snapshot).await.unwrap();
    let report = sub(&other, 1).join().await.unwrap();
    assert!(folder(&report).starts_with(&rig.storage));
    assert_eq!(report.output, Some(long_text()));
    assert!(rig.history(&sub(&other, 1)).await.contains(&long_text()));
}

#[tokio::test]
async fn a_snapshot_whose_runs_are_gone_keeps_its_summaries() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, "summary").await;
    let snapshot = stored(&session).await;
    session.close().await;
    rig.archive().delete_session(session.id()).unwrap();

    for other in [rig.open("other").await, rig.in_memory().await] {
        other.restore(snapshot.clone()).await.unwrap();
        let report = sub(&other, 1).join().await.unwrap();
        assert_eq!(
            (report.resumable, report.output.as_deref()),
            (false, Some("summary"))
        );
        assert_refused(
            sub(&other, 1).resume("more").await,
            Code::NotResumable,
            "cannot be read",
        );
    }
}

#[tokio::test]
async fn without_an_archive_a_history_is_kept_up_to_2_mb() {
    let rig = Rig::new();
    let session = rig.in_memory().await;
    // It is in the history twice: in the script, and as the answer.
    let text = "x".repeat(990_000);
    let (subagent, report) = complete(&session, &text).await;
    assert_eq!((report.resumable, report.archive_dir.clone()), (true, None));
    assert!(json!(stored(&session).await).to_string().len() > 1_980_000);

    let output = "y".repeat(20_000);
    assert!(!follow_up(&subagent, &output).await.resumable);
    assert_refused(subagent.resume("more").await, Code::NotResumable, "sub-1");
    assert!(json!(stored(&session).await).to_string().len() < 30_000);
    assert_eq!(subagent.output().await.unwrap(), Some(output));
}

#[tokio::test]
async fn an_inline_snapshot_restored_into_an_archive_survives_a_crash() {
    let rig = Rig::new();
    let in_memory = rig.in_memory().await;
    complete(&in_memory, &long_text()).await;
    let session = rig.open("s").await;
    session.restore(stored(&in_memory).await).await.unwrap();

    let subagent = sub(&rig.crash_and_reopen(&session).await, 1);
    assert_eq!(subagent.output().await.unwrap(), Some(long_text()));
    assert!(rig.history(&subagent).await.contains(&long_text()));
}

#[tokio::test]
async fn a_snapshot_carries_a_conversation_from_one_no_session_process_to_another() {
    let world = World::new().await;
    let mut first = world.rpc(&["--no-session"]);
    let id = first.spawn("scout", &says("remember me")).await;
    first.join(&id).await;
    let snapshot = first.call("snapshot", json!({})).await;
    first.kill().await;

    let mut second = world.rpc(&["--no-session"]);
    second.call("restore", json!({"snapshot": snapshot})).await;
    let resumes = [json!({"subagentId": id, "prompt": says("again")})];
    second
        .item(json!({"action": "resume", "resumes": resumes}))
        .await;
    assert_eq!(second.join(&id).await["output"], "again");
    assert_eq!(world.model.log().requests[1].messages.len(), 3);
    assert!(!world.storage.exists());
}

#[tokio::test]
async fn without_an_archive_a_snapshot_holds_the_whole_output_of_active_work() {
    let rig = Rig::new();
    let session = rig.in_memory().await;
    let stuck = Step::text(long_text()).and_call("act", json!({"name": "stuck"}));
    let subagent = session.spawn(task([stuck])).await.unwrap();
    until(|| !rig.effects().is_empty()).await;

    let other = rig.in_memory().await;
    other.restore(stored(&session).await).await.unwrap();
    assert_eq!(
        other.subagent(subagent.id()).output().await,
        Ok(Some(long_text()))
    );
}
