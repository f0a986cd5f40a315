//! Reopening a session, and carrying on its work.

use std::{fs, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use subagent::{
    Code, Limits, Message, NoticeKind, Opaque, Part, Party, Reason, Status, Supervisor, Task,
    ToolCall,
    models::{Completion, Model, ModelInfo, Reply, Request, Stream},
    testkit::{Step, kill_archivist, kill_session, kill_supervisor, script},
};

use crate::{common::World, rig::*};

#[tokio::test]
async fn a_restart_gives_the_same_results_and_receipts_with_no_request() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (_, report) = complete(&session, &long_text()).await;
    let usage = session.usage().await.unwrap();

    let session = rig.crash_and_reopen(&session).await;
    assert!(sub(&session, 1).info().await.unwrap().collected);
    assert!(!sub(&session.user(), 1).info().await.unwrap().collected);
    assert_eq!(sub(&session, 1).join().await.unwrap(), report);
    assert_eq!(session.usage().await.unwrap(), usage);
    assert_eq!(rig.requests(), 1);
}

#[tokio::test]
async fn a_follow_up_after_a_restart_has_the_whole_history_and_changes_no_earlier_run() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (subagent, first) = complete(&session, "first").await;
    let second = follow_up(&subagent, "second").await;
    let earlier = || [&first, &second].map(|run| contents(folder(run)));
    let before = earlier();

    let session = rig.crash_and_reopen(&session).await;
    assert_eq!(follow_up(&sub(&session, 1), "third").await.generation, 3);
    let request = rig.last_request();
    assert!(request.system.starts_with("Do as you are told.\n"));
    assert_eq!(
        Vec::from_iter(request.user_messages()),
        ["first", "second", "third"].map(says)
    );
    assert_eq!(earlier(), before);
}

#[tokio::test]
async fn the_archive_grows_no_faster_than_the_conversation() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(Task::new("doer", "Begin.")).await.unwrap();
    for _ in 0..400 {
        subagent.join().await.unwrap();
        subagent.resume("x".repeat(2000)).await.unwrap();
    }
    assert_eq!(subagent.join().await.unwrap().status, Status::Completed);
    assert_eq!(rig.last_request().messages.len(), 801);
    session.close().await;
    let bytes: usize = contents(&rig.storage).values().map(Vec::len).sum();
    assert!(bytes < 5_000_000, "{bytes}");
}

#[tokio::test]
async fn removed_subagents_stay_removed_and_their_ids_stay_used() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let (subagent, report) = complete(&session, "gone").await;
    subagent.remove().await.unwrap();

    let session = rig.crash_and_reopen(&session).await;
    assert_eq!(session.tree().await.unwrap(), []);
    assert_eq!(complete(&session, "new").await.0.id().to_string(), "sub-2");
    assert!(folder(&report).join("result.md").exists());
}

#[tokio::test]
async fn a_crash_in_a_tool_batch_leaves_a_history_that_a_strict_provider_accepts() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let batch = act("stuck").and_call("act", json!({"name": "quick"}));
    let subagent = session.spawn(task([batch])).await.unwrap();
    until(|| {
        json_lines(rig.journal("s"))
            .iter()
            .any(|l| l["type"] == "toolFinished")
    })
    .await;
    until(|| rig.effects().len() == 2).await;
    subagent.steer("too late").await.unwrap();

    let subagent = sub(&rig.crash_and_reopen(&session).await, 1);
    let report = subagent.join().await.unwrap();
    assert_eq!(
        (report.status, report.reason),
        (Status::Stopped, Some(Reason::Interrupted))
    );
    assert_eq!(report.undelivered, ["too late".into()]);
    assert_eq!(
        json_lines(folder(&report).join("meta.json"))[0]["reason"],
        "interrupted"
    );
    assert_eq!(rig.requests(), 1, "nothing restarts unless asked");

    assert!(!rig.history(&subagent).await.contains("too late"));
    let request = rig.last_request();
    let results: Vec<_> = request.results().collect();
    assert!(results[0].contains("outcome unknown"), "{results:?}");
    assert_eq!(
        (&results[1..], rig.effects().len()),
        (&["did quick"][..], 2)
    );
}

#[tokio::test]
async fn a_cancel_in_a_tool_batch_leaves_one_too() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    subagent.cancel().await.unwrap();

    let subagent = sub(&rig.crash_and_reopen(&session).await, 1);
    assert_eq!(
        rig.history(&subagent)
            .await
            .matches("outcome unknown")
            .count(),
        1
    );
    assert_eq!(rig.effects(), ["stuck"]);
}

#[tokio::test]
async fn crash_after_crash_keeps_each_step_and_each_steer_once() {
    let rig = Rig::new();
    let mut session = rig.open("s").await;
    complete(&session, "first").await;
    for round in 0..3 {
        let (gate, before) = (format!("gate {round}"), rig.requests());
        let steps = [act(&format!("step {round}")).when(&gate), Step::hang()];
        sub(&session, 1).resume(script(steps)).await.unwrap();
        rig.until_requests(before + 1).await;
        sub(&session, 1)
            .steer(format!("steer {round}"))
            .await
            .unwrap();
        rig.model.open(&gate);
        rig.until_requests(before + 2).await;
        session = rig.crash_and_reopen(&session).await;
        assert!(
            sub(&session, 1)
                .join()
                .await
                .unwrap()
                .undelivered
                .is_empty()
        );
    }

    let history = rig.history(&sub(&session, 1)).await;
    for round in 0..3 {
        assert_eq!(history.matches(&format!("did step {round}")).count(), 1);
        assert_eq!(history.matches(&format!("steer {round}")).count(), 1);
    }
    assert_eq!(rig.effects().len(), 3);
}

#[tokio::test]
async fn interrupted_work_keeps_its_whole_output_and_queued_work_its_prompt() {
    let rig = Rig::new();
    let limits = Limits {
        max_concurrent_subagents: 1,
        ..Limits::default()
    };
    let supervisor = rig.start(rig.builder().limits(limits)).await;
    let session = supervisor.session("s").await.unwrap();
    let talks = Step::text(long_text()).and_call("act", json!({"name": "stuck"}));
    session.spawn(task([talks])).await.unwrap();
    session
        .spawn(Task::new("doer", "never began"))
        .await
        .unwrap();
    until(|| rig.effects().len() == 1).await;
    kill_supervisor(&supervisor).await;

    let session = rig.open("s").await;
    assert_eq!(
        sub(&session, 1).join().await.unwrap().output,
        Some(long_text())
    );
    assert!(rig.history(&sub(&session, 2)).await.contains("never began"));
}

#[tokio::test]
async fn the_archivists_death_loses_no_write() {
    let rig = Rig::new();
    let supervisor = rig.start(rig.builder()).await;
    let session = supervisor.session("s").await.unwrap();
    for _ in 0..20 {
        tokio::join!(complete(&session, "done"), kill_archivist(&supervisor));
    }
    let tree = session.tree().await.unwrap();
    assert_eq!(
        rig.crash_and_reopen(&session).await.tree().await.unwrap(),
        tree
    );
}

/// A tree three deep whose leaf is stuck in a tool, and whose parents wait in a join.
fn stuck_tree() -> String {
    let parent = |child| {
        script([
            Step::spawn([("doer", child)]),
            Step::join(),
            Step::text("<$OUTPUTS>"),
        ])
    };
    parent(parent(script([
        act("stuck"),
        Step::text("leaf").when("go"),
    ])))
}

#[tokio::test]
async fn continuing_carries_on_a_whole_tree_parents_first_and_repeats_no_call() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    complete(&session, "finished").await;
    session
        .user()
        .spawn(Task::new("doer", stuck_tree()))
        .await
        .unwrap();
    let joins = |line: &&serde_json::Value| line["type"] == "waiting";
    until(|| {
        rig.effects().len() == 1 && json_lines(rig.journal("s")).iter().filter(joins).count() == 2
    })
    .await;

    let session = rig.crash_and_reopen(&session).await;
    let before = rig.requests();
    let continued = session
        .continue_interrupted()
        .await
        .unwrap()
        .into_iter()
        .flatten();
    let continued = continued.map(|info| (info.id.to_string(), info.generation, info.initiated_by));
    let expected = [
        ("sub-2", Party::User),
        ("sub-3", Party::Model),
        ("sub-4", Party::Model),
    ];
    assert_eq!(
        Vec::from_iter(continued),
        expected.map(|(id, by)| (id.into(), 2, by))
    );
    rig.until_requests(before + 1).await;
    rig.model.open("go");

    let report = eventually(sub(&session, 2).join()).await.unwrap();
    assert_eq!(report.output.as_deref(), Some("<<leaf>>"));
    assert_eq!(rig.effects(), ["stuck"]);
    assert_eq!(rig.requests(), before + 3);
    assert_eq!(session.continue_interrupted().await.unwrap(), []);
}

#[tokio::test]
async fn continuing_keeps_subscriptions_and_leaves_cancelled_work_alone() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    for party in [&session, &session.user(), &session] {
        party
            .spawn(task([Step::text("done").when("go")]))
            .await
            .unwrap();
    }
    sub(&session, 3).cancel().await.unwrap();
    session.close().await;

    let session = rig.open("s").await;
    assert_eq!(
        sub(&session, 1).info().await.unwrap().reason,
        Some(Reason::Shutdown)
    );
    assert_eq!(session.continue_interrupted().await.unwrap().len(), 2);
    rig.model.open("go");
    for number in [1, 2] {
        eventually(sub(&session.user(), number).join())
            .await
            .unwrap();
    }
    let notices = session.notices().await.unwrap().into_iter();
    let finished = notices.filter(|notice| notice.kind == NoticeKind::Finished);
    let finished = finished.map(|notice| (notice.subagent_id, notice.generation, notice.status));
    assert_eq!(
        Vec::from_iter(finished),
        [(sub(&session, 1).id(), 2, Status::Completed)]
    );
}

#[tokio::test]
async fn continuing_keeps_what_is_left_of_the_budget() {
    let rig = Rig::new();
    let limits = Limits {
        max_requests: 5,
        ..Limits::default()
    };
    let supervisor = rig.start(rig.builder().limits(limits)).await;
    let session = supervisor.session("s").await.unwrap();
    let steps = ["1", "2", "stuck", "4", "5", "6", "7"].map(act);
    session.spawn(task(steps)).await.unwrap();
    until(|| rig.effects().len() == 3).await;
    kill_session(&session).await;

    let session = supervisor.session("s").await.unwrap();
    session.continue_interrupted().await.unwrap();
    let report = eventually(sub(&session, 1).join()).await.unwrap();
    assert_eq!((report.reason, rig.requests()), (Some(Reason::Budget), 5));
}

#[tokio::test]
async fn continuing_delivers_the_steers_that_were_waiting() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(task([act("stuck")])).await.unwrap();
    until(|| rig.effects().len() == 1).await;
    subagent.steer("turn left").await.unwrap();

    let session = rig.crash_and_reopen(&session).await;
    session.continue_interrupted().await.unwrap();
    assert_eq!(
        rig.history(&sub(&session, 1))
            .await
            .matches("turn left")
            .count(),
        1
    );
}

#[tokio::test]
async fn run_continue_finishes_the_task_of_a_killed_run() {
    let world = World::new().await;
    let append = Step::call("bash", json!({"command": "echo once >> effect"}));
    let child = script([append, Step::text("leaf").when("go")]);
    let prompt = script([
        Step::spawn([("worker", child)]),
        Step::join().when("go"),
        Step::text("<$OUTPUTS>"),
    ]);
    let mut killed = world
        .command(&["run", "--session=s", "--tools=all", &prompt])
        .spawn()
        .unwrap();
    eventually(world.model.until(|log| log.requests.len() == 4)).await;
    until(|| {
        json_lines(world.storage.join("s/journal.jsonl"))
            .iter()
            .filter(|l| l["type"] == "toolFinished")
            .count()
            == 2
    })
    .await;
    killed.kill().await.unwrap();
    world.model.open("go");

    let ran = world
        .run(&["run", "--session=s", "--tools=all", "--continue"])
        .await;
    assert_eq!((ran.code, &*ran.stdout), (Some(0), "<leaf>\n"), "{ran:?}");
    assert_eq!(
        fs::read_to_string(world.workspace.join("effect")).unwrap(),
        "once\n"
    );
    assert_eq!(world.model.log().rejected, [""; 0]);
}

/// Signs its first reply, and keeps the last history that it was sent.
struct Signer(ModelInfo, Mutex<Vec<Arc<Message>>>);

fn signed_parts() -> Vec<Part> {
    let opaque = |json: &str| Opaque {
        origin: "signer".into(),
        json: json.into(),
    };
    let call = ToolCall {
        id: "call".into(),
        name: "absent".into(),
        arguments: "{ \"b\":1.50,\n\"a\":1e400 }".into(),
        opaque: Some(opaque(r#"{"z":"a\/b",  "a":"\u00e9"}"#)),
    };
    let thinking = opaque("{\"signature\":\"é\u{2028}==\",\r\n \"n\":18446744073709551616}");
    vec![Part::Opaque(thinking), Part::Call(call)]
}

impl Model for Signer {
    fn info(&self) -> &ModelInfo {
        &self.0
    }

    fn complete<'a>(&'a self, request: Request<'a>, _: &'a mut dyn Stream) -> Completion<'a> {
        *self.1.lock() = request.messages.to_vec();
        Box::pin(async move {
            match request.messages.len() {
                1 => Ok(Reply {
                    parts: signed_parts(),
                    truncated: false,
                }),
                _ => std::future::pending().await,
            }
        })
    }
}

#[tokio::test]
async fn opaque_parts_come_back_byte_for_byte_from_a_log_and_from_a_checkpoint() {
    let rig = Rig::new();
    let signer = Arc::new(Signer(ModelInfo::new("test/signer"), Mutex::default()));
    let builder = Supervisor::builder().model(signer.clone());
    let supervisor = rig.start(builder.archive(&rig.storage)).await;
    let mut session = supervisor.session("s").await.unwrap();
    session.spawn(Task::new("scout", "think")).await.unwrap();
    until(|| signer.1.lock().len() == 3).await;

    for crashes in [true, false] {
        session.tree().await.unwrap();
        match crashes {
            true => kill_session(&session).await,
            false => session.close().await,
        }
        signer.1.lock().clear();
        session = supervisor.session("s").await.unwrap();
        session.continue_interrupted().await.unwrap();
        until(|| !signer.1.lock().is_empty()).await;
        assert_eq!(*signer.1.lock()[1], Message::Assistant(signed_parts()));
    }
}

#[tokio::test]
async fn a_second_process_is_locked_out_or_waits_until_the_first_dies() {
    let world = World::new().await;
    let mut first = world.rpc(&["--session=s"]);
    let id = first.spawn("scout", &says("mine")).await;
    first.join(&id).await;

    let second = world.run(&["rpc", "--session=s"]).await;
    assert_eq!(second.code, Some(2));
    assert!(
        second.stderr.contains("the session s is locked"),
        "{second:?}"
    );
    let supervisor = Supervisor::builder()
        .archive(&world.storage)
        .start()
        .await
        .unwrap();
    let impatient = supervisor
        .session("s")
        .wait_for_lock(Duration::from_millis(1));
    assert_refused(impatient.await, Code::Locked, "open elsewhere");
    assert_eq!(first.join(&id).await["output"], "mine");

    let patient = supervisor.session("s").wait_for_lock(DAY).into_future();
    let (session, ()) = tokio::join!(eventually(patient), first.kill());
    assert_eq!(
        sub(&session.unwrap(), 1).output().await.unwrap().unwrap(),
        "mine"
    );
}

#[tokio::test]
async fn a_steer_is_delivered_on_continuing_though_the_user_has_looked() {
    let rig = Rig::new();
    let session = rig.open("s").await;
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    rig.until_requests(1).await;
    subagent.steer(says("steered")).await.unwrap();

    let session = rig.crash_and_reopen(&session).await;
    sub(&session.user(), 1).join().await.unwrap();
    session.continue_interrupted().await.unwrap();
    let report = eventually(sub(&session, 1).join()).await.unwrap();
    assert_eq!(report.output.as_deref(), Some("steered"));
}
