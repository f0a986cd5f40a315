//! Writes that fail.

use std::{fs, process::Stdio};

use serde_json::json;
use subagent::{
    Code, Reason, Status,
    testkit::{Step, kill_session, kill_supervisor, script},
};
use tokio::process::Command;

use crate::{
    common::{Ran, Rpc, World},
    rig::*,
};

/// Waits until the session has managed to write what it failed to.
async fn recovered(session: &subagent::Session) {
    let polling = async {
        while session.snapshot().await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    eventually(polling).await;
}

#[tokio::test]
async fn a_run_whose_files_cannot_be_written_fails_alone_and_they_are_made_up_later() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let steps = [
        act("one"),
        Step::text(long_text())
            .and_call("act", json!({"name": "never"}))
            .when("unlucky"),
    ];
    let unlucky = session.spawn(task(steps)).await.unwrap();
    let sibling = session
        .spawn(task([Step::text("fine").when("go")]))
        .await
        .unwrap();
    rig.until_requests(3).await;
    session.tree().await.unwrap();
    let log = folder_of(&unlucky).await.join("events.jsonl");
    let aside = log.with_extension("aside");
    fs::rename(&log, &aside).unwrap();
    fs::create_dir(&log).unwrap();
    rig.model.open("unlucky");

    let report = eventually(unlucky.join()).await.unwrap();
    assert_eq!(
        (report.status, report.reason),
        (Status::Failed, Some(Reason::Archive))
    );
    assert!(
        report.failure.as_ref().unwrap().contains("events.jsonl"),
        "{report:?}"
    );
    assert_eq!(report.output, Some(long_text()));
    rig.model.open("go");
    assert_eq!(sibling.join().await.unwrap().status, Status::Completed);

    fs::remove_dir(&log).unwrap();
    fs::rename(&aside, &log).unwrap();
    let unlucky = sub(&rig.crash_and_reopen(&session).await, 1);
    assert_eq!(unlucky.output().await.unwrap(), Some(long_text()));
    let history = rig.history(&unlucky).await;
    assert!(history.contains("did one") && history.contains("never"));
    assert_eq!(rig.effects(), ["one"]);
}

#[tokio::test]
async fn a_log_that_a_replay_cannot_complete_is_not_continued_from_until_it_can() {
    let rig = Rig::new();
    let supervisor = rig.start(rig.builder()).await;
    let session = supervisor.session("s").await.unwrap();
    let subagent = session
        .spawn(task([act("one"), Step::hang()]))
        .await
        .unwrap();
    rig.until_requests(2).await;
    let log = folder_of(&subagent).await.join("events.jsonl");
    kill_supervisor(&supervisor).await;
    fs::remove_file(&log).unwrap();
    fs::create_dir(&log).unwrap();

    let session = rig.open("s").await;
    let refused = session.continue_interrupted().await.unwrap().remove(0);
    assert_refused(refused, Code::Archive, "cannot be written out");
    fs::remove_dir(&log).unwrap();
    session
        .continue_interrupted()
        .await
        .unwrap()
        .remove(0)
        .unwrap();
    rig.until_requests(3).await;
    assert_eq!(Vec::from_iter(rig.last_request().results()), ["did one"]);
    assert_eq!(rig.effects(), ["one"]);
}

#[tokio::test]
async fn closing_keeps_a_commit_that_only_the_write_ahead_log_has_whole() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session
        .spawn(task([Step::text("precious").when("go")]))
        .await
        .unwrap();
    rig.until_requests(1).await;
    let checkpoint = folder_of(&subagent).await.join("checkpoint.json");
    rig.disk.fill_at(&checkpoint);
    rig.model.open("go");
    assert_refused(subagent.join().await, Code::Archive, "checkpoint.json");
    assert_refused(session.try_close().await, Code::Archive, "checkpoint.json");

    rig.disk.fail(0);
    assert!(
        rig.history(&sub(&rig.open("s").await, 1))
            .await
            .contains("precious")
    );
}

#[tokio::test]
async fn a_tool_whose_start_cannot_be_written_does_not_run() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session
        .spawn(task([act("never").when("go")]))
        .await
        .unwrap();
    rig.until_requests(1).await;
    session.tree().await.unwrap();
    rig.disk.fail(u32::MAX);
    rig.model.open("go");

    let report = eventually(subagent.join()).await.unwrap();
    assert_eq!(
        (report.reason, rig.effects()),
        (Some(Reason::Archive), vec![])
    );
}

#[tokio::test]
async fn a_full_disk_refuses_changes_until_it_has_room_and_leaves_no_gap() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (kept, report) = complete(&session, "kept").await;
    let snapshot = session.snapshot().await.unwrap();
    rig.disk.fail(u32::MAX);
    assert_refused(
        session.spawn(task([act("never")])).await,
        Code::Archive,
        "no storage space",
    );
    assert_refused(kept.resume("more").await, Code::Archive, "commit.wal");
    assert_refused(kept.remove().await, Code::Archive, "commit.wal");
    assert_refused(session.restore(snapshot).await, Code::Archive, "commit.wal");
    assert_eq!(kept.join().await.unwrap(), report);

    rig.disk.fail(0);
    recovered(&session).await;
    let (last, report) = complete(&session, "room again").await;
    let session = rig.crash_and_reopen(&session).await;
    assert_eq!(session.subagent(last.id()).join().await.unwrap(), report);
    assert_eq!(rig.effects(), [""; 0]);
}

#[tokio::test]
async fn a_follow_up_that_cannot_be_written_costs_no_earlier_history() {
    for reopens in [false, true] {
        let rig = Rig::new();
        let mut session = rig.open("s").await;
        let (subagent, _) = complete(&session, "precious").await;
        rig.disk.fail(u32::MAX);
        assert_refused(
            subagent.resume(says("lost")).await,
            Code::Archive,
            "no storage space",
        );

        if reopens {
            kill_session(&session).await;
        }
        rig.disk.fail(0);
        if reopens {
            session = rig.open("s").await;
        }
        recovered(&session).await;
        assert!(rig.history(&sub(&session, 1)).await.contains("precious"));
    }
}

#[tokio::test]
async fn a_receipt_that_cannot_be_written_is_not_given() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, "done").await;
    rig.disk.fail(u32::MAX);
    let told = sub(&session.user(), 1)
        .join()
        .await
        .is_ok_and(|report| report.collected);
    kill_session(&session).await;
    rig.disk.fail(0);

    let info = sub(&rig.open("s").await.user(), 1).info().await.unwrap();
    assert_eq!(info.collected, told);
}

#[tokio::test]
async fn however_many_writes_fail_each_steer_is_delivered_once_or_reported() {
    for failures in [1, 3, 4, 6] {
        let rig = Rig::new();
        let session = rig.open("s").await;
        let subagent = session
            .spawn(task([Step::text("one").when("go")]))
            .await
            .unwrap();
        rig.until_requests(1).await;
        subagent.steer("turn left").await.unwrap();
        rig.disk.fail(failures);
        rig.model.open("go");
        let reason = eventually(subagent.join()).await.unwrap().reason;
        assert_eq!(
            reason,
            (failures > 3).then_some(Reason::Archive),
            "after {failures} failures"
        );
        rig.disk.fail(0);
        session.close().await;

        let session = rig.open("s").await;
        let undelivered = sub(&session, 1).info().await.unwrap().undelivered.len();
        let delivered = rig
            .history(&sub(&session, 1))
            .await
            .matches("turn left")
            .count();
        assert_eq!(undelivered + delivered, 1, "after {failures} failures");
    }
}

/// The program, none of whose files may grow past 100 blocks, of 512 or 1,024 bytes.
fn with_small_files(world: &World, args: &[&str]) -> Command {
    let program = world.command(&[]);
    let program = program.as_std();
    let variables = program
        .get_envs()
        .filter_map(|(name, value)| Some((name, value?)));
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$0\" \"$@\""])
        .arg(program.get_program())
        .args(args)
        .current_dir(&world.workspace)
        .env_clear()
        .envs(variables)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    limited
}

#[tokio::test]
async fn a_new_session_that_fills_the_disk_is_kept_and_can_be_continued() {
    let world = World::new().await;
    let append = Step::call("bash", json!({"command": "echo once >> effect"}));
    let flood = Step::call("bash", json!({"command": "printf %040000d 0"}));
    let prompt = script([
        append,
        flood.clone(),
        flood.clone(),
        flood,
        Step::text("ok"),
    ]);
    let mut full = with_small_files(&world, &["run", "--session=s", "--tools=all", &prompt]);
    let ran = Ran::of(full.spawn().unwrap()).await;
    assert!(
        ran.code == Some(1) && ran.stderr.contains("not archived"),
        "{ran:?}"
    );

    let ran = world
        .run(&["run", "--session=s", "--tools=all", "--continue"])
        .await;
    assert_eq!((ran.code, &*ran.stdout), (Some(0), "ok\n"), "{ran:?}");
    assert_eq!(
        fs::read_to_string(world.workspace.join("effect")).unwrap(),
        "once\n"
    );
}

#[tokio::test]
async fn the_program_outlives_a_write_that_the_kernel_refuses() {
    let world = World::new().await;
    let mut rpc = Rpc::start(&mut with_small_files(&world, &["rpc", "--session=s"]));

    let small = rpc.spawn("scout", &says("fine")).await;
    assert_eq!(rpc.join(&small).await["output"], "fine");
    let flood = Step::call("grep", json!({"pattern": "x"}));
    crate::common::write(
        world.workspace.join("wide"),
        ("x".repeat(200) + "\n").repeat(1000),
    );
    let large = rpc
        .spawn("scout", &script(std::iter::repeat_n(flood, 20)))
        .await;
    let failed = rpc.join(&large).await;
    assert_eq!(failed["reason"], "archive");
    assert!(
        failed["failure"].as_str().unwrap().contains("too large"),
        "{failed}"
    );
    assert_eq!(
        rpc.finish().await.0,
        Some(1),
        "its last changes are not archived"
    );

    let list = world
        .rpc(&["--session=s"])
        .call("subagent", json!({"action": "list"}))
        .await;
    assert_eq!(list["results"][0]["status"], "completed");
    assert_eq!(list["results"][1]["reason"], "interrupted");
}
