//! Files and snapshots that are damaged, foreign or from the future.

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};
use subagent::{
    Code, Reason, Snapshot, Status, Task,
    testkit::{kill_session, script},
};

use crate::{common::write, rig::*};

#[tokio::test]
async fn a_torn_or_unwritten_end_of_a_journal_is_ignored_and_written_over() {
    for tail in [
        &b"{\"seq\":99,\"at"[..],
        b"{\"seq\":99\n",
        b"\xc3",
        &[0; 5000],
    ] {
        let rig = Rig::new();
        let report = rig.closed_session("s", "kept").await;
        write(
            rig.journal("s"),
            [&fs::read(rig.journal("s")).unwrap(), tail].concat(),
        );

        let session = rig.open("s").await;
        complete(&session, "more").await;
        let session = rig.crash_and_reopen(&session).await;
        assert_eq!(sub(&session, 1).join().await.unwrap(), report);
        assert_eq!(sub(&session, 2).output().await.unwrap().unwrap(), "more");
    }
}

#[tokio::test]
async fn a_hole_from_a_power_cut_ends_the_journal() {
    let rig = Rig::new();
    rig.closed_session("s", "kept").await;
    let start = fs::read(rig.journal("s")).unwrap().len();
    rig.closed_session("s", &long_text()).await;
    let mut journal = fs::read(rig.journal("s")).unwrap();
    journal[start..(start + 1).next_multiple_of(512)].fill(0);
    write(rig.journal("s"), journal);

    assert_eq!(rig.open("s").await.tree().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_journal_that_cannot_be_trusted_is_refused_by_name_and_left_as_it_is() {
    let rig = Rig::new();
    rig.closed_session("s", "kept").await;
    let sound = fs::read_to_string(rig.journal("s")).unwrap();
    let second_line = sound.split_inclusive('\n').nth(1).unwrap();
    for (journal, words) in [
        (sound.replacen("working", "w?rking", 1), "line 3 is damaged"),
        (
            sound.replacen("spawned", "sp\0wned", 1),
            "line 2 is damaged",
        ),
        (sound.replacen(second_line, "", 1), "line 2 is damaged"),
        (
            sound.replacen("\"version\":2", "\"version\":3", 1),
            "format version 3",
        ),
        ("{\"type\":\"session\"}\n{}\n".into(), "another program"),
        ("notes with no line end".into(), "another program"),
    ] {
        write(rig.journal("s"), &journal);
        assert_refused(rig.try_open("s").await, Code::Archive, words);
        assert_refused(rig.try_open("s").await, Code::Archive, "s/journal.jsonl");
        assert_eq!(fs::read_to_string(rig.journal("s")).unwrap(), journal);
    }
    rig.closed_session("other", "unharmed").await;
}

#[tokio::test]
async fn a_torn_line_in_a_log_never_reaches_a_model() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    let log = folder_of(&subagent).await.join("events.jsonl");
    kill_session(&session).await;
    write(
        &log,
        fs::read_to_string(&log).unwrap() + r#"{"at":1,"message":{"user":"TORN"#,
    );

    let history = rig.history(&sub(&rig.open("s").await, 1)).await;
    assert!(
        history.contains("outcome unknown") && !history.contains("TORN"),
        "{history}"
    );
}

#[tokio::test]
async fn a_log_that_a_power_cut_emptied_is_reported_rather_than_skipped() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (subagent, _) = complete(&session, "before").await;
    let steps = [act("must not be forgotten"), act("stuck")];
    subagent.resume(script(steps)).await.unwrap();
    until(|| rig.effects().len() == 2).await;

    let subagent = sub(&rig.crash_and_reopen(&session).await, 1);
    write(
        folder(&subagent.join().await.unwrap()).join("events.jsonl"),
        "",
    );
    let resumed = subagent.resume("more").await;
    assert_refused(resumed, Code::NotResumable, "events.jsonl: it is empty");
}

#[tokio::test]
async fn a_missing_checkpoint_is_noticed_on_opening() {
    let rig = Rig::new();
    let lost = rig.closed_session("s", "summary").await;
    rig.closed_session("s", "unharmed").await;
    fs::remove_file(folder(&lost).join("checkpoint.json")).unwrap();

    let session = rig.open("s").await;
    let report = sub(&session, 1).join().await.unwrap();
    assert_eq!(
        (report.status, report.resumable),
        (Status::Completed, false)
    );
    assert_eq!(report.output.as_deref(), Some("summary"));
    assert_refused(
        sub(&session, 1).resume("more").await,
        Code::NotResumable,
        "sub-1",
    );
    follow_up(&sub(&session, 2), "more").await;
}

#[tokio::test]
async fn a_history_that_was_away_for_a_while_can_be_resumed_once_it_is_back() {
    let rig = Rig::new();
    let report = rig.closed_session("s", "precious").await;
    let (subagent, aside) = (
        sub(&rig.open("s").await, 1),
        rig.scratch.path().join("aside"),
    );
    fs::rename(folder(&report), &aside).unwrap();
    assert_refused(
        subagent.resume("more").await,
        Code::NotResumable,
        "may pass",
    );

    fs::rename(&aside, folder(&report)).unwrap();
    assert!(rig.history(&subagent).await.contains("precious"));
    assert!(subagent.info().await.unwrap().resumable);
}

#[tokio::test]
async fn a_journal_that_has_lost_its_end_gives_no_id_twice() {
    let rig = Rig::new();
    rig.closed_session("s", "first").await;
    let early = fs::read(rig.journal("s")).unwrap();
    rig.closed_session("s", "second").await;
    for (journal, next) in [(early, "sub-3"), (Vec::new(), "sub-4")] {
        write(rig.journal("s"), journal);
        assert_eq!(rig.closed_session("s", "new").await.id.to_string(), next);
        assert_eq!(rig.open("s").await.try_close().await, Ok(()));
    }
}

#[tokio::test]
async fn continuing_names_a_subagent_whose_history_is_gone() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let stuck = session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    let folder = folder_of(&stuck).await;
    subagent::testkit::kill_session(&session).await;
    fs::remove_file(folder.join("events.jsonl")).unwrap();

    let session = rig.open("s").await;
    let continued = session.continue_interrupted().await.unwrap().pop();
    assert_refused(
        continued.unwrap(),
        Code::NotResumable,
        "sub-1 cannot be read",
    );
}

#[tokio::test]
async fn a_corrupt_checkpoint_is_noticed_on_continuing_and_starts_no_generation() {
    let with = |messages: Value| json!({"version": 1, "history": {"system": "", "task": 0, "messages": messages}});
    let orphan = json!({"results": [{"callId": "x", "content": "", "isError": false}]});
    let unanswered =
        json!({"assistant": [{"call": {"id": "x", "name": "act", "arguments": "{}"}}]});
    for (checkpoint, words) in [
        (String::new(), "checkpoint.json"),
        (r#"{"version":1,"history":{"sys"#.into(), "checkpoint.json"),
        (r#"{"version":3}"#.into(), "format version 3"),
        (
            r#"{"version":2,"logBytes":100000}"#.into(),
            "lost its last lines",
        ),
        (with(json!([])).to_string(), "not a valid conversation"),
        (
            with(json!([{"user": "hi"}, orphan])).to_string(),
            "not a valid conversation",
        ),
        (
            with(json!([{"user": "hi"}, unanswered])).to_string(),
            "not a valid conversation",
        ),
    ] {
        let rig = Rig::new();
        let report = rig.closed_session("s", "summary").await;
        write(folder(&report).join("checkpoint.json"), checkpoint);

        let subagent = sub(&rig.open("s").await, 1);
        assert!(
            subagent.info().await.unwrap().resumable,
            "opening reads no history"
        );
        assert_refused(subagent.resume("more").await, Code::NotResumable, words);
        let after = subagent.join().await.unwrap();
        assert_eq!(
            (after.generation, after.resumable, rig.requests()),
            (1, false, 1)
        );
        assert_eq!(after.output, report.output);
    }
}

#[tokio::test]
async fn an_output_whose_files_are_gone_falls_back_to_its_preview() {
    let rig = Rig::new();
    let report = rig.closed_session("s", &long_text()).await;
    let subagent = sub(&rig.open("s").await, 1);
    write(folder(&report).join("result.md"), "half");
    assert_eq!(
        subagent.output().await.unwrap(),
        Some(long_text()),
        "the log has it too"
    );

    fs::remove_dir_all(folder(&report)).unwrap();
    assert_refused(
        subagent.output().await,
        Code::Archive,
        "the output of sub-1",
    );
    assert_eq!(
        subagent.join().await.unwrap().output.as_deref(),
        report.preview.as_deref()
    );
}

#[tokio::test]
async fn a_snapshot_from_a_later_version_or_with_a_path_in_an_id_is_refused() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, "kept").await;
    let sound = json!(session.snapshot().await.unwrap());
    for (place, value, words) in [
        ("/version", json!(3), "format version 3"),
        ("/tree", json!([]), "bad snapshot"),
        ("/tree/records/0/id", json!("../sub-1"), "not a subagent id"),
        (
            "/tree/records/0/parent",
            json!("sub-1"),
            "no place in the tree",
        ),
        (
            "/tree/records/0/latest/run/session",
            json!("../s"),
            "not a session id",
        ),
        (
            "/tree/records/0/history/checkpoint/session",
            json!("/s"),
            "not a session id",
        ),
        (
            "/tree/records/0/history/checkpoint/subagent",
            json!("sub-1/.."),
            "not a subagent id",
        ),
        (
            "/tree/records/0/history/checkpoint/run",
            json!("../run"),
            "records[0].history.checkpoint.run: UUID",
        ),
    ] {
        let mut snapshot = sound.clone();
        *snapshot.pointer_mut(place).unwrap() = value;
        assert_refused(Snapshot::from_json(&snapshot), Code::InvalidRequest, words);
    }
}

#[tokio::test]
async fn a_link_in_place_of_any_part_of_a_session_is_named_and_not_followed() {
    for levels_up in 0..5 {
        let rig = Rig::new();
        let report = rig.closed_session("s", "outside").await;
        let checkpoint = folder(&report).join("checkpoint.json");
        let journal = rig.journal("s");
        let part = checkpoint
            .ancestors()
            .take(4)
            .chain([&*journal])
            .nth(levels_up)
            .unwrap();
        let outside = rig.scratch.path().join("outside");
        fs::rename(part, &outside).unwrap();
        symlink(&outside, part).unwrap();
        let before = contents(&outside);

        let resumed = async { sub(&rig.try_open("s").await?, 1).resume("more").await };
        let error = resumed.await.unwrap_err();
        assert!(
            error
                .message
                .contains(&format!("{} is a link", part.display())),
            "{error}"
        );
        assert_eq!((contents(&outside), rig.requests()), (before, 1));
    }
}

#[tokio::test]
async fn nothing_is_written_through_a_link_by_a_new_run_or_a_recovery() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    kill_session(&session).await;
    let outside = rig.scratch.path().join("outside");
    fs::rename(rig.storage.join("s/sub-1"), &outside).unwrap();
    for name in ["s/sub-1", "s/sub-2"] {
        symlink(&outside, rig.storage.join(name)).unwrap();
    }
    let before = contents(&outside);

    let session = rig.open("s").await;
    let report = session.run(task([act("never")])).await.unwrap();
    assert_eq!(report.reason, Some(Reason::Archive));
    assert!(
        report.failure.as_ref().unwrap().contains("is a link"),
        "{report:?}"
    );
    complete(&session, "unharmed").await;
    assert_eq!(contents(&outside), before);
}

#[tokio::test]
async fn the_storage_folder_itself_may_be_a_link_but_not_a_file() {
    let rig = Rig::new();
    write(&rig.storage, "a file");
    assert_refused(
        rig.builder().start().await,
        Code::Archive,
        rig.storage.to_str().unwrap(),
    );

    fs::remove_file(&rig.storage).unwrap();
    let real = rig.storage.with_file_name("real");
    fs::create_dir(&real).unwrap();
    symlink(&real, &rig.storage).unwrap();
    assert!(folder(&rig.closed_session("s", "fine").await).starts_with(real));
}

#[tokio::test]
async fn a_damaged_record_is_not_taken_for_a_torn_line() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, "kept").await;
    session
        .restore(session.snapshot().await.unwrap())
        .await
        .unwrap();
    session.close().await;
    let journal = fs::read_to_string(rig.journal("s")).unwrap();
    let start: String = journal.split_inclusive('\n').take(2).collect();
    let mut zeroed = journal.clone();
    let sector_end = (journal.find('\n').unwrap() + 30).next_multiple_of(512);
    zeroed.replace_range(sector_end - 12..sector_end, &"\0".repeat(12));
    for damaged in [start.replace("\"label\"", "label"), zeroed] {
        fs::write(rig.journal("s"), &damaged).unwrap();
        assert_refused(rig.try_open("s").await, Code::Archive, "line 2 is damaged");
        assert_eq!(fs::read_to_string(rig.journal("s")).unwrap(), damaged);
    }
}

#[tokio::test]
async fn a_main_agent_whose_history_is_gone_does_not_start_afresh_in_silence() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let main = session.prompt(Task::main("Remember this.")).await.unwrap();
    let report = main.join().await.unwrap();
    session.close().await;
    fs::remove_file(folder(&report).join("checkpoint.json")).unwrap();

    let prompted = rig.open("s").await.prompt(Task::main("What was it?")).await;
    assert_refused(prompted, Code::NotResumable, "start a new session");
    assert_eq!(rig.requests(), 1);
}
