//! A fork refers to its parent's runs, and has no copy of them.

use std::sync::Arc;

use serde_json::json;
use subagent::{
    Code, Retention, Task,
    testkit::{Step, script},
};

use crate::rig::*;

fn fork(steps: impl IntoIterator<Item = Step>) -> Step {
    let fork = json!({"agent": "self", "label": "fork", "prompt": script(steps), "fork": true});
    Step::call("subagent", json!({"action": "spawn", "spawns": [fork]}))
}

#[tokio::test]
async fn forks_of_a_long_history_share_it_on_disk_and_in_memory() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let main = session
        .prompt(Task::new("doer", "x".repeat(400_000)))
        .await
        .unwrap();
    main.join().await.unwrap();
    let mut forks = Vec::new();
    for _ in 0..20 {
        let task = Task::main(script([Step::text("done").when("go")])).fork();
        forks.push(session.spawn(task).await.unwrap());
    }
    rig.model.open("go");
    futures::future::try_join_all(forks.iter().map(|it| it.join()))
        .await
        .unwrap();
    session.close().await;

    let requests = rig.model.log().requests;
    assert!(
        requests[1..]
            .iter()
            .all(|it| Arc::ptr_eq(&it.messages[0], &requests[1].messages[0]))
    );
    let bytes: usize = contents(&rig.storage).values().map(Vec::len).sum();
    // The prompt is in the main agent's log and in its `meta.json`.
    assert!(bytes < 2 * 400_000 + 20 * 10_000, "{bytes}");
}

#[tokio::test]
async fn after_a_crash_a_fork_has_what_its_parent_had_then_and_repeats_none_of_its_calls() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let forked = fork([act("own"), Step::text("forked").when("go")])
        .and_call("act", json!({"name": "beside"}));
    let steps = [
        act("before"),
        forked,
        act("after"),
        Step::join(),
        Step::text("$OUTPUTS"),
    ];
    session.spawn(task(steps)).await.unwrap();
    rig.until_requests(6).await;

    let session = rig.crash_and_reopen(&session).await;
    session.continue_interrupted().await.unwrap();
    rig.model.open("go");
    assert_eq!(
        eventually(sub(&session, 1).join())
            .await
            .unwrap()
            .output
            .unwrap(),
        "forked"
    );
    let of_fork =
        |it: &&Arc<subagent::testkit::Scene>| it.place.as_ref().unwrap().ancestors.len() == 1;
    let log = rig.model.log();
    assert_eq!(
        Vec::from_iter(log.requests.iter().rfind(of_fork).unwrap().results()),
        ["did before", "did own"]
    );
    assert_eq!((rig.effects().len(), log.rejected.len()), (4, 0));
}

#[tokio::test]
async fn cleanup_keeps_what_a_fork_needs() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let mut runs = Vec::new();
    for prompt in ["first", "second"] {
        let main = session
            .prompt(Task::new("doer", says(prompt)))
            .await
            .unwrap();
        runs.push(main.join().await.unwrap());
    }
    let fork = session
        .spawn(Task::main(says("forked")).fork())
        .await
        .unwrap();
    fork.join().await.unwrap();
    session.close().await;
    age(&rig.storage.join("s/main"), 40);

    let month = Retention {
        max_age: Some(DAY * 30),
        max_bytes: None,
    };
    assert_eq!(rig.archive().prune(month).runs, 0);
    let fork = sub(&rig.open("s").await, 1);
    assert!(rig.history(&fork).await.contains("first"));
    std::fs::remove_dir_all(folder(&runs[0])).unwrap();
    assert_refused(fork.resume("more").await, Code::NotResumable, "s/main/");
}
