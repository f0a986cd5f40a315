//! A call that its caller abandons misses no result and fills no session.

use futures::FutureExt;
use serde_json::json;
use subagent::{
    Code, NoticeKind, Status, SubagentId, Task,
    testkit::{FaultyDisk, Step, script},
};

use crate::rig::*;

/// On a slow disk, so that a receipt is set well before its reply.
async fn slow() -> (Rig, tempfile::TempDir) {
    let (disk, storage) = (FaultyDisk::new(), tempfile::tempdir().unwrap());
    let rig = Rig::with(|builder| disk.under(builder.archive(storage.path()))).await;
    let (_, mut events) = rig.subscribe().await.unwrap();
    rig.start([Step::text("the result")]).await;
    while !matches!(
        events.recv().await.unwrap().unwrap().kind,
        subagent::EventKind::Ended { .. }
    ) {}
    disk.slow(10 * SECOND);
    (rig, storage)
}

async fn abandon<T: std::fmt::Debug>(call: impl Future<Output = T>) {
    tokio::time::timeout(SECOND, call).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn whatever_is_abandoned_the_result_and_its_notice_are_still_to_be_had() {
    for call in ["join", "cancel", "inspect", "notices", "list"] {
        let (rig, _storage) = slow().await;
        match call {
            "notices" => abandon(rig.notices()).await,
            "list" => abandon(rig.flat(json!({"action": "list"}))).await,
            action => abandon(rig.tool(on(action, &["sub-1"]))).await,
        }
        let notices = rig.notices().await.unwrap();
        let notices = Vec::from_iter(notices.iter().map(|it| (it.kind, it.status)));
        assert_eq!(
            notices,
            [(NoticeKind::Finished, Status::Completed)],
            "{call}"
        );
        assert_eq!(
            rig.item(json!({"action": "join"})).await["output"],
            "the result",
            "{call}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_join_does_not_take_back_the_receipt_of_one_that_returns() {
    let (rig, _storage) = slow().await;
    let subagent = rig.sub(1);
    let ((), report) = tokio::join!(abandon(subagent.join()), subagent.join());
    assert!(report.unwrap().collected && subagent.info().await.unwrap().collected);
    assert_eq!(rig.notices().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn dropped_runs_never_fill_a_session_but_live_ones_do() {
    let rig = Rig::limited(|it| it.max_conversations = 5).await;
    for _ in 0..300 {
        abandon(rig.run(task([slowly("late", 30)]))).await;
    }
    assert_eq!(rig.run(task([])).await.unwrap().status, Status::Completed);
    tokio::time::sleep(100 * SECOND).await;
    assert!(rig.tree().await.unwrap().len() <= 5);

    let runs = futures::future::join_all((0..6).map(|_| rig.run(task([slowly("late", 30)])))).await;
    assert_eq!(
        runs.into_iter()
            .filter_map(Result::err)
            .map(|it| it.code)
            .collect::<Vec<_>>(),
        [Code::Capacity]
    );
}

#[tokio::test(start_paused = true)]
async fn the_main_agent_neither_waits_for_nor_takes_the_hosts_own_work() {
    let rig = Rig::new().await;
    rig.start([Step::hang()]).await;
    rig.start([Step::text("the host's")]).await;
    rig.user().spawn(task([Step::hang()])).await.unwrap();
    settle().await;
    let main = rig
        .prompt(Task::main(script([Step::join(), Step::text("mine")])))
        .await
        .unwrap();
    settle().await;
    assert_eq!(main.output().await.unwrap().as_deref(), Some("mine"));
    assert_eq!(main.info().await.unwrap().status, Status::Completed);
    assert_eq!(rig.replies(SubagentId::MAIN)[0]["results"], json!([]));
    assert_eq!(rig.notices().await.unwrap()[0].subagent_id, id(2));

    let steer =
        json!({"action": "steer", "messages": [{"subagentId": "sub-1", "message": "now mine"}]});
    let main = rig
        .prompt(Task::main(script([delegate(steer)])))
        .await
        .unwrap();
    settle().await;
    assert!(main.join().now_or_never().is_none() && !main.info().await.unwrap().status.has_ended());
    rig.sub(1).cancel().await.unwrap();
    assert_eq!(main.join().await.unwrap().status, Status::Completed);
}
