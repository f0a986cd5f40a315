//! The archives in `tests/data`, which every release must open and resume.
//!
//! They are never changed. A new format version gets a sample of its own beside them.

use std::{fs, path::Path};

use serde_json::json;
use subagent::{
    Reason, Snapshot, Status, Task,
    testkit::{Step, kill_session},
};

use crate::rig::*;

/// The same session, with its records in the journal's first line, and with a line for each.
const SAMPLES: [&str; 2] = ["archive-v1", "archive-v1-record-lines"];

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
    let session = rig.open("sample").await;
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
        .spawn(task([act("one").when("go"), act("stuck")]))
        .await
        .unwrap();
    rig.until_requests(requests + 1).await;
    cut_off.steer("delivered").await.unwrap();
    rig.model.open("go");
    until(|| rig.effects().len() == 2).await;
    cut_off.steer("undelivered").await.unwrap();
    kill_session(&session).await;
    fs::remove_file(rig.storage.join("sample/writer.lock")).unwrap();
    assert_eq!(rig.archive().session(session.id()).unwrap().tree().len(), 3);
}

#[tokio::test]
async fn a_version_1_archive_opens_whole() {
    for rig in SAMPLES.map(rig_with) {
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
    }
}

#[tokio::test]
async fn a_version_1_archive_resumes_from_its_checkpoints_logs_and_snapshot() {
    for rig in SAMPLES.map(rig_with) {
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
