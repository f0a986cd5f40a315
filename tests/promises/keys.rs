//! A keyed task runs once.

use subagent::{
    Code, Session, Status, Supervisor, Task,
    testkit::{Fault, ScriptedModel, Step, kill_session, script},
};

use crate::rig::*;

fn item(number: usize) -> Task {
    let output = format!("{number} {}", "long ".repeat(number % 3 * 500));
    Task::new("scout", script([Step::text(output)])).key(format!("item-{number}"))
}

async fn outputs(session: &Session, items: usize) -> Vec<Option<String>> {
    let mut outputs = Vec::new();
    for number in 0..items {
        outputs.push(session.run(item(number)).await.unwrap().output);
    }
    outputs
}

#[tokio::test]
async fn a_batch_that_is_run_again_after_a_kill_pays_for_each_item_once() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let builder = Supervisor::builder()
        .model(model.clone())
        .archive(storage.path());
    let supervisor = builder.start().await.unwrap();
    let session = supervisor.session("batch").await.unwrap();
    let first = outputs(&session, 240).await;
    kill_session(&session).await;
    // Cleanup may take the runs: a report keeps its own output.
    for number in 1..=240 {
        std::fs::remove_dir_all(storage.path().join(format!("batch/sub-{number}"))).unwrap();
    }

    let session = supervisor.session("batch").await.unwrap();
    assert_eq!(outputs(&session, 500).await[..240], first);
    assert_eq!(model.log().requests.len(), 500);
    session.close().await;
    let session = supervisor.session("batch").await.unwrap();
    assert_eq!(outputs(&session, 500).await[..240], first);
    assert_eq!(
        (model.log().requests.len(), session.tree().await.unwrap()),
        (500, vec![])
    );

    supervisor.delete_session("batch").await.unwrap();
    assert!(!storage.path().join("batch").exists());
}

#[tokio::test(start_paused = true)]
async fn a_key_gives_its_report_for_a_day_whatever_the_end_and_then_is_new() {
    let rig = Rig::new().await;
    let failing = || task([Step::text("no").always(Fault::BadKey)]).key("k");
    rig.run(failing()).await.unwrap();
    tokio::time::sleep(23 * 3600 * SECOND).await;
    let handle = rig.spawn(failing()).await.unwrap();
    assert_eq!(
        (handle.id(), handle.join().await.unwrap().status),
        (id(1), Status::Failed)
    );
    assert_eq!(code(handle.steer("more").await), Code::NotFound);
    assert_eq!(rig.model.log().requests.len(), 1);
    tokio::time::sleep(2 * 3600 * SECOND).await;
    assert_eq!(rig.run(failing()).await.unwrap().id, id(2));
}

#[tokio::test(start_paused = true)]
async fn a_key_with_another_task_is_refused_on_record_and_after() {
    let rig = Rig::new().await;
    let subagent = rig.spawn(item(1)).await.unwrap();
    for _ in 0..2 {
        let other = || item(2).key("item-1");
        for refused in [rig.spawn(other()).await, rig.prompt(item(1)).await] {
            assert_says(refused.unwrap_err(), "another task");
        }
        assert_eq!(code(rig.run(other()).await), Code::InvalidRequest);
        rig.run(item(1).label("again").max_turns(3)).await.unwrap();
    }
    assert_eq!(code(subagent.info().await), Code::NotFound);
    assert_eq!(rig.model.log().requests.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_is_given_again_has_its_own_answer_even_after_later_ones() {
    let rig = Rig::new().await;
    let prompt = |text: &str| Task::main(script([slowly(text, 1)])).key(text);
    for text in ["first", "first", "second", "first", "second"] {
        rig.prompt(prompt(text)).await.unwrap();
        let report = rig
            .prompt(prompt(text))
            .await
            .unwrap()
            .join()
            .await
            .unwrap();
        assert_eq!(report.output.as_deref(), Some(text));
    }
    assert_eq!(rig.model.log().requests.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn when_memory_drops_old_reports_their_tasks_still_do_not_run_again() {
    let model = ScriptedModel::with(|_| Step::text("x".repeat(1 << 20)));
    let rig = Rig::on(model, |builder| builder).await;
    outputs(&rig, 70).await;
    assert_says(rig.run(item(0)).await.unwrap_err(), "has run");
    assert_eq!(rig.run(item(69)).await.unwrap().output_bytes, 1 << 20);
    assert_eq!(rig.model.log().requests.len(), 70);
}

#[tokio::test(start_paused = true)]
async fn a_restore_does_not_rewind_a_key() {
    let rig = Rig::new().await;
    let before = rig.snapshot().await.unwrap();
    let first = rig.spawn(item(1)).await.unwrap().join().await.unwrap();
    rig.restore(before).await.unwrap();
    assert_eq!(rig.run(item(1)).await.unwrap().output, first.output);
    assert_eq!(rig.model.log().requests.len(), 1);
}
