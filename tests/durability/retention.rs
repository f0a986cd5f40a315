//! Cleanup by age and size, leases, and deleting sessions.

use std::{fs, os::unix::fs::symlink, time::Duration};

use serde_json::json;
use subagent::{Code, Report, Retention, testkit::kill_session};

use crate::{
    common::{World, write},
    rig::*,
};

fn days(days: u32) -> Retention {
    Retention {
        max_age: Some(DAY * days),
        max_bytes: None,
    }
}

fn bytes(bytes: usize) -> Retention {
    Retention {
        max_age: None,
        max_bytes: Some(bytes as u64),
    }
}

fn left<const N: usize>(runs: [&Report; N]) -> [bool; N] {
    runs.map(|run| folder(run).exists())
}

/// A run that no record needs.
async fn removed(session: &subagent::Session) -> Report {
    let (subagent, report) = complete(session, "removed").await;
    subagent.remove().await.unwrap();
    report
}

/// Opens a session under these limits, and waits until the pass that this sets off is over.
async fn clean_in_background(rig: &Rig, id: &str, retention: Retention) -> subagent::Session {
    let stamp = || fs::read(rig.storage.join(".cleanup")).unwrap_or_default();
    let before = stamp();
    let supervisor = rig.start(rig.builder().retention(retention)).await;
    let session = supervisor.session(id).await.unwrap();
    until(|| ![&before[..], b""].contains(&&stamp()[..])).await;
    session
}

#[tokio::test]
async fn old_runs_go_with_the_folders_that_they_empty_and_the_journal_goes_last() {
    let rig = Rig::new();
    let old = rig.closed_session("s", "old").await;
    let young = rig.closed_session("s", "young").await;
    age(&rig.storage, 31);
    age(folder(&young), 29);
    assert_eq!(rig.archive().prune(Retention::default()).runs, 0);

    let pruned = rig.archive().prune(days(30));
    assert_eq!(
        (pruned.runs, pruned.sessions, left([&old, &young])),
        (1, 0, [false, true])
    );
    assert!(!rig.storage.join("s/sub-1").exists() && rig.journal("s").exists());

    write(rig.storage.join("s/journal.jsonl.new"), "left by a crash");
    let pruned = rig.archive().prune(days(28));
    assert_eq!((pruned.runs, pruned.sessions), (1, 1));
    assert_eq!(walk(&rig.storage).len(), 1);
}

#[tokio::test]
async fn a_run_is_as_old_as_the_latest_run_of_its_conversation() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (subagent, first) = complete(&session, "first").await;
    let second = follow_up(&subagent, "second").await;
    session.close().await;

    age(folder(&first), 40);
    assert_eq!(rig.archive().prune(days(30)).runs, 0);
    let size = contents(folder(&second)).values().map(Vec::len).sum();
    rig.archive().prune(bytes(size));
    assert_eq!(
        left([&first, &second]),
        [false, true],
        "the latest report goes last"
    );
    age(folder(&second), 31);
    assert_eq!(rig.archive().prune(days(30)).runs, 1);
}

#[tokio::test]
async fn an_expired_run_leaves_its_summary_in_a_young_journal() {
    let rig = Rig::new();
    age(folder(&rig.closed_session("s", "summary").await), 31);
    rig.archive().prune(days(30));

    let report = sub(&rig.open("s").await, 1).join().await.unwrap();
    assert_eq!(
        (report.resumable, report.output.as_deref()),
        (false, Some("summary"))
    );
}

#[tokio::test]
async fn above_the_size_limit_superseded_runs_go_first_and_then_the_oldest() {
    let rig = Rig::new();
    let oldest = rig.closed_session("a", "oldest").await;
    let session = rig.open("b").await;
    let superseded = removed(&session).await;
    let (_, latest) = complete(&session, "latest").await;
    session.close().await;
    age(folder(&oldest), 9);
    age(folder(&superseded), 1);
    let size = |run| contents(folder(run)).values().map(Vec::len).sum::<usize>();
    let runs = [&oldest, &superseded, &latest];
    let [a, b, c] = runs.map(size);

    for (limit, expected) in [
        (a + b + c, [true, true, true]),
        (a + b + c - 1, [true, false, true]),
        (c, [false, false, true]),
    ] {
        rig.archive().prune(bytes(limit));
        assert_eq!(left(runs), expected, "{limit}");
    }
    assert!(rig.journal("a").exists(), "a journal goes only by age");
}

#[tokio::test]
async fn a_run_that_only_another_session_needs_is_not_superseded() {
    let rig = Rig::new();
    let (session, branch) = (rig.open("s").await, rig.open("branch").await);
    let (subagent, shared) = complete(&session, "shared").await;
    branch
        .restore(session.snapshot().await.unwrap())
        .await
        .unwrap();
    subagent.remove().await.unwrap();
    let superseded = removed(&session).await;
    let (_, latest) = complete(&session, "latest").await;
    tokio::join!(session.close(), branch.close());
    age(folder(&shared), 9);

    let runs = [&shared, &superseded, &latest];
    let all = runs
        .iter()
        .flat_map(|run| contents(folder(run)).into_values());
    rig.archive().prune(bytes(all.flatten().count() - 1));
    assert_eq!(left(runs), [true, false, true]);
}

#[tokio::test]
async fn an_open_session_cleans_only_what_none_of_its_records_needs() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (subagent, first) = complete(&session, "needed").await;
    let second = follow_up(&subagent, "second").await;
    let removed = removed(&session).await;
    subagent
        .resume(subagent::testkit::script([act("stuck")]))
        .await
        .unwrap();
    until(|| rig.effects().len() == 1).await;
    kill_session(&session).await;

    let session = clean_in_background(&rig, "s", bytes(1)).await;
    assert_eq!(left([&first, &second, &removed]), [true, true, false]);
    let history = rig.history(&sub(&session, 1)).await;
    assert!(
        history.contains("needed") && history.contains("outcome unknown"),
        "{history}"
    );
}

/// The paused clock stands still while a pass blocks, so any that was set off is over after this.
async fn passes_over() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_second_pass_within_five_minutes_needs_new_limits() {
    let rig = Rig::new();
    clean_in_background(&rig, "first", days(30)).await;
    let run = rig.closed_session("s", "old").await;
    age(folder(&run), 31);

    let supervisor = rig.start(rig.builder().retention(days(30))).await;
    let _session = supervisor.session("second").await.unwrap();
    passes_over().await;
    assert_eq!(left([&run]), [true]);

    clean_in_background(&rig, "third", days(29)).await;
    assert_eq!(left([&run]), [false]);
}

#[tokio::test(start_paused = true)]
async fn the_clock_sets_off_a_pass() {
    let rig = Rig::new();
    let run = rig.closed_session("s", "old").await;
    let supervisor = rig.start(rig.builder().retention(days(30))).await;
    let _session = supervisor.session("other").await.unwrap();
    passes_over().await;
    age(&rig.storage, 31);
    assert_eq!(left([&run]), [true]);

    tokio::time::sleep(Duration::from_secs(301)).await;
    assert_eq!(left([&run]), [false]);
}

#[tokio::test]
async fn each_session_that_refers_to_a_folder_has_a_lease_of_its_own_and_a_snapshot_none() {
    let rig = Rig::new();
    let origin = rig.open("origin").await;
    let empty = origin.snapshot().await.unwrap();
    let (_, run) = complete(&origin, "shared").await;
    let snapshot = origin.snapshot().await.unwrap();
    let supervisor = rig.start(rig.builder()).await;
    let (one, two) = (
        supervisor.session("one").await.unwrap(),
        supervisor.session("two").await.unwrap(),
    );
    for session in [&one, &two] {
        session.restore(snapshot.clone()).await.unwrap();
    }
    let two = rig.crash_and_reopen(&two).await;
    let survives = || {
        rig.archive().prune(bytes(1));
        folder(&run).exists()
    };

    origin.close().await;
    assert!(survives());
    one.close().await;
    assert!(survives());
    assert_refused(
        supervisor.delete_session("origin").await,
        Code::Locked,
        "in use",
    );
    two.restore(empty).await.unwrap();
    assert!(!survives());
}

#[tokio::test]
async fn leases_hold_across_processes_and_end_with_a_killed_holder() {
    let world = World::new().await;
    let mut origin = world.rpc(&["--session=origin"]);
    let id = origin.spawn("scout", &says("shared")).await;
    origin.join(&id).await;
    let snapshot = origin.call("snapshot", json!({})).await;
    let prune = async || {
        age(&world.storage.join("origin"), 31);
        world.run(&["prune"]).await.stdout
    };
    assert!(prune().await.starts_with("deleted 0 runs and 0 sessions"));

    let mut branch = world.command(&["rpc", "--session=branch"]);
    branch
        .env("PI_SUBAGENT_RETENTION_DAYS", "0")
        .env("PI_SUBAGENT_MAX_STORAGE_MB", "0");
    let mut branch = crate::common::Rpc::start(&mut branch);
    branch.call("restore", json!({"snapshot": snapshot})).await;
    origin.kill().await;
    assert!(prune().await.starts_with("deleted 0 runs and 0 sessions"));
    branch.kill().await;
    assert!(prune().await.starts_with("deleted 1 run and 1 session "));
}

#[tokio::test]
async fn cleanup_leaves_foreign_files_alone_and_follows_no_link() {
    let rig = Rig::new();
    let run = rig.closed_session("s", "ours").await;
    let outside = rig.scratch.path().join("outside");
    copy(&rig.storage.join("s"), &outside);
    let outside_run = outside.join(format!("sub-1/{}", run.run.run));
    symlink(&outside, rig.storage.join("linked")).unwrap();
    symlink(outside.join("sub-1"), rig.storage.join("s/sub-2")).unwrap();
    symlink(outside_run, rig.storage.join("s/sub-1/linked")).unwrap();
    symlink(&outside, folder(&run).join("artifacts/linked")).unwrap();
    let foreign = [
        ("theirs/journal.jsonl", r#"{"format":"other"}"#),
        ("theirs/agent/run/meta.json", r#"{"format":"other"}"#),
        ("theirs/agent/run.pruning/meta.json", "{}"),
        ("s/sub-1/untagged/result.md", "mine"),
        ("s/notes.txt", "mine"),
    ];
    for (path, text) in foreign {
        write(rig.storage.join(path), text);
    }
    age(rig.scratch.path(), 400);
    let before = contents(&outside);

    let pruned = rig.archive().prune(Retention {
        max_bytes: Some(1),
        ..days(1)
    });
    assert_eq!((pruned.runs, left([&run])), (1, [false]));
    assert_eq!(contents(&outside), before);
    for (path, text) in foreign {
        assert_eq!(fs::read_to_string(rig.storage.join(path)).unwrap(), text);
    }
    assert!(rig.archive().sessions().is_empty());
    let theirs = rig.archive().delete_session(&"theirs".parse().unwrap());
    assert_refused(theirs, Code::Archive, "another program");
}

#[tokio::test]
async fn a_run_that_a_crash_left_with_no_meta_or_half_of_one_is_still_cleaned() {
    let rig = Rig::new();
    let (none, half) = (
        rig.closed_session("s", "1").await,
        rig.closed_session("s", "2").await,
    );
    fs::remove_file(folder(&none).join("meta.json")).unwrap();
    write(folder(&half).join("meta.json"), "");
    assert_eq!(rig.archive().prune(bytes(1)).runs, 2);
}

#[tokio::test]
async fn after_an_interrupted_cleanup_a_whole_run_is_put_back_and_half_a_run_is_never_shown() {
    let rig = Rig::new();
    let whole = rig.closed_session("s", "whole").await;
    let half = rig.closed_session("s", "half").await;
    let pruning = |run| folder(run).with_extension("pruning");
    for run in [&whole, &half] {
        fs::rename(folder(run), pruning(run)).unwrap();
    }
    fs::remove_file(pruning(&half).join("events.jsonl")).unwrap();

    let session = rig.open("s").await;
    assert!(rig.history(&sub(&session, 1)).await.contains("whole"));
    assert!(!sub(&session, 2).info().await.unwrap().resumable);
    session.close().await;
    assert_eq!(rig.archive().prune(days(30)).runs, 1);
    assert_eq!(
        (left([&whole, &half]), pruning(&half).exists()),
        ([true, false], false)
    );
}

#[tokio::test]
async fn deleting_a_session_closes_it_and_touches_no_other() {
    let rig = Rig::new();
    let elsewhere = rig.open("elsewhere").await;
    let (_, kept) = complete(&elsewhere, "kept").await;
    let supervisor = rig.start(rig.builder()).await;
    let session = supervisor.session("s").await.unwrap();
    session.spawn(task([act("stuck")])).await.unwrap();

    supervisor.delete_session("s").await.unwrap();
    assert!(!rig.storage.join("s").exists());
    assert_refused(session.tree().await, Code::Closed, "closed");
    assert_refused(
        supervisor.delete_session("s").await,
        Code::NotFound,
        "no session s",
    );
    assert_refused(
        supervisor.delete_session("elsewhere").await,
        Code::Locked,
        "in use",
    );
    assert_refused(
        supervisor.delete_session("..").await,
        Code::InvalidRequest,
        "session id",
    );
    assert_eq!(left([&kept]), [true]);
    assert_eq!(rig.open("s").await.tree().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn restoring_sets_off_a_pass_and_without_limits_the_library_deletes_nothing() {
    let rig = Rig::new();
    let session = clean_in_background(&rig, "s", days(30)).await;
    let empty = session.snapshot().await.unwrap();
    let (_, run) = complete(&session, "abandoned").await;
    let other = rig.closed_session("other", "old").await;
    age(&rig.storage, 31);
    let _unlimited = rig.open("unlimited").await;
    passes_over().await;
    assert_eq!(left([&run, &other]), [true, true]);

    session.restore(empty).await.unwrap();
    passes_over().await;
    assert_eq!(left([&run, &other]), [false, false]);
}

#[tokio::test]
async fn cleanup_does_not_take_worktrees_for_a_session() {
    let rig = Rig::new();
    let report = rig.closed_session("s", "done").await;
    let sample = rig.storage.join(".worktrees/kept/sample");
    copy(folder(&report), &sample);
    age(&rig.storage, 2);
    let retention = Retention {
        max_age: Some(DAY),
        max_bytes: Some(1),
    };
    assert_eq!(rig.archive().prune(retention).runs, 1);
    assert!(sample.join("meta.json").exists());
}
