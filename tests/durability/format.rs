//! The archives in `tests/data`, which every release must open and resume.
//!
//! They are never changed. A new format version gets a sample of its own beside them.

use std::{fs, path::Path};

use serde_json::json;
use subagent::{
    Reason, Snapshot, Status, Task,
    testkit::{Step, kill_session, kill_supervisor},
};

use crate::rig::*;

/// The same session in each format. Format 1 has its records in the journal's first line, or a line for each.
const SAMPLES: [&str; 3] = ["archive-v1", "archive-v1-record-lines", "archive-v2"];

/// Each sample, and the last also as a power cut may leave it: with nothing but its write-ahead log.
fn rigs() -> impl Iterator<Item = Rig> {
    let bare = rig_with(SAMPLES[2]);
    let folder = bare.storage.join("sample");
    let log = fs::read(folder.join("commit.wal")).unwrap();
    fs::remove_dir_all(&folder).unwrap();
    crate::common::write(folder.join("commit.wal"), log);
    SAMPLES.map(rig_with).into_iter().chain([bare])
}

fn rig_with(sample: &str) -> Rig {
    let rig = Rig::new();
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    copy(&data.join(sample), &rig.storage);
    rig
}

#[tokio::test]
#[ignore = "makes a sample of the current format in target/tmp/archive-sample"]
async fn the_product_makes_a_sample() {
    let mut rig = Rig::new();
    rig.storage = Path::new(env!("CARGO_TARGET_TMPDIR")).join("archive-sample");
    let _ = fs::remove_dir_all(&rig.storage);
    let supervisor = rig.start(rig.builder()).await;
    let session = supervisor.session("sample").await.unwrap();
    let steps = [
        Step::spawn([("doer", "Be the child.")]),
        Step::join(),
        Step::text("Grüße"),
    ];
    session
        .spawn(task(steps))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();
    // A restore begins the journal afresh, from the tree so far.
    let snapshot = session.snapshot().await.unwrap();
    fs::write(
        rig.storage.join("snapshot.json"),
        format!("{}\n", json!(snapshot)),
    )
    .unwrap();
    session.restore(snapshot).await.unwrap();

    follow_up(&sub(&session, 1), "second").await;
    session.run(Task::new("doer", "Be removed.")).await.unwrap();
    let requests = rig.requests();
    let cut_off = session
        .user()
        .spawn(task([
            act("one")
                .and_call("act", json!({"name": "draw"}))
                .when("go"),
            act("stuck"),
        ]))
        .await
        .unwrap();
    rig.until_requests(requests + 1).await;
    cut_off.steer("delivered").await.unwrap();
    rig.model.open("go");
    until(|| rig.effects().len() == 3).await;
    cut_off.steer("undelivered").await.unwrap();
    kill_supervisor(&supervisor).await;
    fs::remove_file(rig.storage.join("sample/writer.lock")).unwrap();
    assert_ne!(
        fs::read(rig.storage.join("sample/commit.wal")).unwrap(),
        b""
    );
}

#[tokio::test]
async fn an_archive_of_each_format_opens_whole_and_goes_on_in_the_latest() {
    for rig in rigs() {
        let session = rig.open("sample").await;
        let tree = session.tree().await.unwrap();
        let facts = tree.iter().map(|info| {
            let place = format!("{}/{}", info.parent, info.id);
            (
                place,
                info.generation,
                info.status,
                info.collected,
                info.preview.as_deref(),
            )
        });
        let expected = [
            (
                "main/sub-1".into(),
                2,
                Status::Completed,
                true,
                Some("second"),
            ),
            (
                "sub-1/sub-2".into(),
                1,
                Status::Completed,
                false,
                Some("done"),
            ),
            ("main/sub-4".into(), 1, Status::Stopped, false, None),
        ];
        assert_eq!(Vec::from_iter(facts), expected);
        assert!(tree.iter().all(|info| info.resumable));
        assert_eq!(tree[2].reason, Some(Reason::Interrupted));
        assert_eq!(tree[2].undelivered, ["undelivered".into()]);
        assert!(session.usage().await.unwrap().tokens() > tree[0].activity.usage.tokens());
        assert_eq!(complete(&session, "new").await.0.id().to_string(), "sub-5");

        let tree = session.tree().await.unwrap();
        assert_eq!(json_lines(rig.journal("sample"))[0]["state"]["version"], 2);
        assert_eq!(
            rig.crash_and_reopen(&session).await.tree().await.unwrap(),
            tree
        );
    }
}

#[tokio::test]
async fn an_archive_of_each_format_resumes_from_its_checkpoints_logs_and_snapshot() {
    for rig in rigs() {
        let session = rig.open("sample").await;
        let history = rig.history(&sub(&session, 1)).await;
        assert!(
            history.contains(r#"{"text":"Grüße"}"#) && history.contains(r#"{"text":"second"}"#)
        );
        let history = rig.history(&sub(&session.user(), 4)).await;
        for part in ["did one", r#"{"user":"delivered"}"#, "outcome unknown"] {
            assert_eq!(history.matches(part).count(), 1, "{part} in {history}");
        }
        assert_eq!(rig.effects(), [""; 0]);

        let snapshot = &json_lines(rig.storage.join("snapshot.json"))[0];
        session
            .restore(Snapshot::from_json(snapshot).unwrap())
            .await
            .unwrap();
        let history = rig.history(&sub(&session, 1)).await;
        assert!(
            history.contains("Grüße") && !history.contains("second"),
            "{history}"
        );
    }
}

#[tokio::test]
async fn a_version_2_archive_gives_back_its_image() {
    let rig = rig_with(SAMPLES[2]);
    let history = rig.history(&sub(&rig.open("sample").await.user(), 4)).await;
    assert!(
        history.contains(r#"{"image":{"data":"UE5H","mediaType":"image/png"}}"#),
        "{history}"
    );
}

#[test]
fn a_reader_that_cannot_play_the_write_ahead_log_shows_no_stale_tree() {
    for is_cut in [false, true] {
        let rig = rig_with(SAMPLES[2]);
        // A folder in the place of the journal's replacement fails the replay, as a read-only disk would.
        fs::create_dir(rig.journal("sample").with_added_extension("new")).unwrap();
        if is_cut {
            let journal = fs::read_to_string(rig.journal("sample")).unwrap();
            fs::write(
                rig.journal("sample"),
                String::from_iter(journal.split_inclusive('\n').take(3)),
            )
            .unwrap();
        }
        let read = rig
            .archive()
            .session(&"sample".parse().unwrap())
            .map(|it| it.tree().len());
        match is_cut {
            true => assert_refused(read, subagent::Code::Archive, "only in commit.wal"),
            false => assert_eq!(read, Ok(3)),
        }
    }
}

#[tokio::test]
async fn a_write_ahead_log_that_is_torn_anywhere_gives_the_commits_before_the_tear() {
    let rig = rig_with(SAMPLES[2]);
    let supervisor = rig.start(rig.builder()).await;
    let path = rig.storage.join("sample/commit.wal");
    let (log, mut last_id) = (fs::read(&path).unwrap(), 0);
    for tear in (0..log.len()).step_by(97).chain([log.len()]) {
        let mut zeroed = log.clone();
        zeroed[tear..]
            .iter_mut()
            .take(512)
            .for_each(|byte| *byte = 0);
        let mut ids = Vec::new();
        for torn in [&log[..tear], &zeroed] {
            fs::remove_dir_all(path.parent().unwrap()).unwrap();
            crate::common::write(&path, torn);
            let session = supervisor.session("sample").await.unwrap();
            assert!(
                session
                    .tree()
                    .await
                    .unwrap()
                    .iter()
                    .all(|info| info.resumable),
                "at {tear}"
            );
            ids.push(
                json!(session.snapshot().await.unwrap())["tree"]["lastId"]
                    .as_u64()
                    .unwrap(),
            );
            session.close().await;
        }
        assert!(ids[0] == ids[1] && ids[0] >= last_id, "at {tear}: {ids:?}");
        last_id = ids[0];
    }
    assert_eq!(last_id, 4);
}

#[tokio::test]
async fn a_version_1_log_counts_only_as_far_as_its_journal_vouches_for_it() {
    let rig = rig_with(SAMPLES[1]);
    let journal = fs::read_to_string(rig.journal("sample")).unwrap();
    let delivery = journal.find(r#""type":"delivered""#).unwrap();
    fs::write(rig.journal("sample"), &journal[..delivery]).unwrap();

    let subagent = sub(&rig.open("sample").await.user(), 4);
    assert_eq!(
        subagent.info().await.unwrap().undelivered,
        ["delivered".into()]
    );
    let history = rig.history(&subagent).await;
    assert!(
        history.contains("did one") && !history.contains("delivered"),
        "{history}"
    );
}

#[tokio::test]
async fn the_journal_cut_at_every_byte_opens_as_of_its_last_whole_line() {
    let rig = rig_with(SAMPLES[1]);
    let supervisor = rig.start(rig.builder()).await;
    let journal = fs::read(rig.journal("sample")).unwrap();
    let mut expected = Vec::new();
    for length in 0..=journal.len() {
        let cut = &journal[..length];
        fs::remove_file(rig.journal("sample")).unwrap();
        fs::write(rig.journal("sample"), cut).unwrap();
        let session = supervisor.session("sample").await.unwrap();
        let tree = session.tree().await.unwrap();
        assert!(
            tree.iter()
                .all(|info| info.status.has_ended() && info.resumable)
        );
        if cut.ends_with(b"\n") {
            expected = tree;
            // What the recovery has appended is sound too.
            let read = rig.archive().session(session.id()).unwrap();
            assert_eq!(read.tree().len(), expected.len());
        } else {
            assert_eq!(tree, expected, "cut at {length}");
        }
        kill_session(&session).await;
    }
    assert_eq!(expected.len(), 3);
}
