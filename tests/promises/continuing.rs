//! Continuing never widens what work may do, and never undoes an end that was decided.

use std::{fs, path::Path, time::Duration};

use serde_json::json;
use subagent::{
    Agent, Bound, Code, EventKind, Limits, Reason, Session, SessionBuilder, Status, Supervisor,
    Task,
    config::{Config, Sources},
    models::Model,
    testkit::{FaultyDisk, ScriptedModel, Step, kill_session, script},
    tool_fn,
};
use tempfile::TempDir;

use crate::{common::eventually, rig::*};

struct Host {
    model: ScriptedModel,
    disk: FaultyDisk,
    supervisor: Supervisor,
    scratch: TempDir,
}

impl Host {
    async fn new() -> Self {
        let (model, disk, scratch) = (
            ScriptedModel::new(),
            FaultyDisk::new(),
            TempDir::new().unwrap(),
        );
        for folder in ["project/app", "other"] {
            fs::create_dir_all(scratch.path().join(folder)).unwrap();
        }
        let builder = (disk.under(Supervisor::builder()).model(model.clone()))
            .tool(tool_fn("tick", "Takes no time.", |_, (): ()| async {
                Ok("tock")
            }))
            .agent(Agent::new("any", "Does anything.").tools(["*", "delegate", "subagent"]))
            .archive(scratch.path().join("archive"));
        Self {
            supervisor: builder.start().await.unwrap(),
            model,
            disk,
            scratch,
        }
    }

    fn at(&self, workspace: &str) -> SessionBuilder {
        self.supervisor
            .session("s")
            .workspace(self.scratch.path().join(workspace))
    }

    async fn open(&self) -> Session {
        self.at("project").await.unwrap()
    }

    fn has(&self, file: impl AsRef<Path>) -> bool {
        self.scratch.path().join(file).exists()
    }

    /// Kills the session once the model has had so many requests.
    async fn kill(&self, session: Session, requests: usize) {
        eventually(self.model.until(|log| log.requests.len() >= requests)).await;
        session.tree().await.unwrap();
        kill_session(&session).await;
    }

    async fn finish(&self, session: &Session) -> subagent::Report {
        for continued in session.continue_interrupted().await.unwrap() {
            continued.unwrap();
        }
        self.model.open("go");
        eventually(session.subagent(id(1)).join()).await.unwrap()
    }
}

fn write(path: &str) -> Step {
    Step::call("write", json!({"path": path, "content": "x"}))
}

/// After the gate `go`, it has a new worker take `steps`.
fn later(steps: impl IntoIterator<Item = Step>) -> Task {
    task([Step::delegate([("worker", script(steps))]).when("go")])
}

#[tokio::test]
async fn children_that_continued_work_starts_get_no_more_tools_unless_those_are_lifted() {
    for (lifted, writes) in [
        (None, false),
        (Some(Bound::Paths), false),
        (Some(Bound::Tools), true),
    ] {
        let host = Host::new().await;
        let session = host.at("project").grant(["read"]).await.unwrap();
        session.spawn(later([write("made")])).await.unwrap();
        host.kill(session, 1).await;
        let session = host
            .at("project")
            .grant(["read", "write"])
            .lift(lifted)
            .await
            .unwrap();
        host.finish(&session).await;
        assert_eq!(host.has("project/made"), writes, "{lifted:?}");

        // A new prompt is not continued work.
        session
            .run(Task::new("worker", script([write("new")])))
            .await
            .unwrap();
        assert!(host.has("project/new"));
    }
}

#[tokio::test]
async fn work_that_was_once_continued_with_less_stays_at_less() {
    let host = Host::new().await;
    let session = host.at("project").grant(["write"]).await.unwrap();
    session.spawn(later([write("made")])).await.unwrap();
    host.kill(session, 1).await;
    let session = host.open().await;
    session.continue_interrupted().await.unwrap();
    host.kill(session, 2).await;
    host.finish(&host.at("project").grant(["write"]).await.unwrap())
        .await;
    assert!(!host.has("project/made"));
}

#[tokio::test]
async fn continued_work_keeps_its_folder_and_gains_no_path() {
    let host = Host::new().await;
    let session = host.at("project/app").grant(["write"]).await.unwrap();
    let writes = ["here", "../above", "../../other/beside"].map(write);
    session.spawn(later(writes)).await.unwrap();
    host.kill(session, 1).await;

    let elsewhere = host.at("other").grant(["write"]).await.unwrap();
    let refused = elsewhere.continue_interrupted().await.unwrap().remove(0);
    assert_says(refused.unwrap_err(), "project/app");
    elsewhere.close().await;

    let wider = host
        .at("project")
        .grant(["write"])
        .allow_path(host.scratch.path().join("other"));
    host.finish(&wider.await.unwrap()).await;
    let made = [
        "project/app/here",
        "project/here",
        "project/above",
        "other/beside",
    ];
    assert_eq!(made.map(|file| host.has(file)), [true, false, false, false]);
}

#[tokio::test]
async fn continued_work_has_only_what_was_left_of_its_limits() {
    type Limit = fn(&mut Limits);
    let cases: [(Limit, _, _); 2] = [
        (|it| it.max_turns = 4, Reason::MaxTurns, 5),
        (|it| it.max_requests = 4, Reason::Budget, 4),
    ];
    for (limit, reason, requests) in cases {
        let host = Host::new().await;
        let session = host.at("project").limits(limits(limit)).await.unwrap();
        let tick = || Step::call("tick", json!({}));
        let steps = [tick(), tick(), tick().when("go")]
            .into_iter()
            .chain(vec![tick(); 20]);
        session.spawn(task(steps)).await.unwrap();
        host.kill(session, 3).await;
        let report = host.finish(&host.open().await).await;
        assert_eq!(
            (report.reason, host.model.log().requests.len()),
            (Some(reason), requests)
        );
    }
}

#[tokio::test]
async fn a_cancel_of_interrupted_work_is_final_at_every_level() {
    let host = Host::new().await;
    let session = host.open().await;
    session.spawn(task(chain(3, Step::hang()))).await.unwrap();
    host.kill(session, 5).await;

    let session = host.open().await;
    assert!(session.subagent(id(1)).info().await.unwrap().continuable);
    let report = session.subagent(id(1)).cancel().await.unwrap();
    assert_eq!(
        (end(&report), report.continuable),
        ((Status::Cancelled, Some(Reason::Requested)), false)
    );
    kill_session(&session).await;

    let session = host.open().await;
    assert_eq!(session.continue_interrupted().await.unwrap(), []);
    assert_eq!(
        end(&session.tree().await.unwrap()[2]),
        (Status::Cancelled, Some(Reason::ParentEnded))
    );
}

#[tokio::test]
async fn a_cancel_that_cannot_be_written_is_an_error() {
    let host = Host::new().await;
    let session = host.open().await;
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    host.disk.fail(u32::MAX);
    assert_eq!(code(subagent.cancel().await), Code::Archive);
}

#[tokio::test]
async fn what_a_parent_has_moved_on_from_is_not_continued_with_it_later() {
    let host = Host::new().await;
    let session = host.open().await;
    session.spawn(task(chain(2, Step::hang()))).await.unwrap();
    host.kill(session, 3).await;

    let session = host.open().await;
    let parent = session.subagent(id(1));
    parent.join().await.unwrap();
    parent
        .resume(script([Step::text("other work").when("go")]))
        .await
        .unwrap();
    host.kill(session, 4).await;

    let session = host.open().await;
    assert_eq!(
        host.finish(&session).await.output.as_deref(),
        Some("other work")
    );
    let child = session.subagent(id(2)).info().await.unwrap();
    assert_eq!(
        (child.generation, child.reason, child.continuable),
        (1, Some(Reason::Interrupted), false)
    );
}

#[tokio::test]
async fn an_answer_that_waits_for_a_child_is_not_asked_for_again() {
    let host = Host::new().await;
    let quiet = limits(|it| it.completion_notify = subagent::CompletionNotify::None);
    let session = host.at("project").limits(quiet).await.unwrap();
    let (_, mut events) = session.subscribe().await.unwrap();
    let steps = [
        child([Step::text("late").when("go")]),
        Step::text("REPORT"),
        Step::text("again"),
    ];
    session.spawn(task(steps)).await.unwrap();
    while eventually(events.recv()).await.unwrap().unwrap().kind != EventKind::Waiting {}
    host.kill(session, 3).await;

    let report = host
        .finish(&host.at("project").limits(quiet).await.unwrap())
        .await;
    assert_eq!(
        (report.status, report.output.as_deref()),
        (Status::Completed, Some("REPORT"))
    );
    assert_eq!(host.model.log().requests.len(), 4);
}

#[tokio::test]
async fn a_request_that_a_kill_cuts_off_is_counted_at_an_estimate() {
    let host = Host::new().await;
    let session = host.open().await;
    let prompt = format!("{}\n{}", "word ".repeat(8000), script([Step::hang()]));
    session.spawn(Task::new("scout", prompt)).await.unwrap();
    host.kill(session, 1).await;
    let usage = host.open().await.usage().await.unwrap();
    assert!(
        (10_000..11_000).contains(&usage.input) && usage.estimated == usage.input,
        "{usage:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn working_time_is_not_given_back_by_a_stop() {
    let rig = Rig::new().await;
    let subagent = rig
        .spawn(task([nap(6), nap(6)]).timeout(10 * SECOND))
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_secs(5)).await;
    rig.stop().await.unwrap();
    subagent.join().await.unwrap();
    rig.continue_interrupted().await.unwrap();
    assert_eq!(
        subagent.join().await.unwrap().reason,
        Some(Reason::Deadline)
    );
}

#[tokio::test]
async fn a_prompt_that_goes_with_continuing_widens_nothing() {
    let host = Host::new().await;
    let session = host.at("project").grant(["read"]).await.unwrap();
    session
        .prompt(Task::main(script([Step::hang()])))
        .await
        .unwrap();
    host.kill(session, 1).await;
    let session = host.at("project").grant(["read", "write"]).await.unwrap();
    session.continue_interrupted().await.unwrap();
    for writes in [false, true] {
        let main = session.prompt(Task::main(script([write("made")]))).await;
        main.unwrap().join().await.unwrap();
        assert_eq!(host.has("project/made"), writes);
    }
}

#[tokio::test]
async fn work_that_began_without_a_projects_files_does_not_go_on_with_them() {
    let host = Host::new().await;
    let session = host.open().await;
    session.spawn(later([])).await.unwrap();
    host.kill(session, 1).await;
    let config = Config::load(Sources::default().project(host.scratch.path())).unwrap();
    for lifted in [None, Some(Bound::Project)] {
        let session = host
            .at("project")
            .config(config.clone())
            .lift(lifted)
            .await
            .unwrap();
        let continued = session.continue_interrupted().await.unwrap().remove(0);
        assert_eq!(continued.is_ok(), lifted.is_some(), "{continued:?}");
        session.close().await;
    }
}

#[tokio::test]
async fn lifting_the_model_moves_only_the_work_that_had_the_default_one() {
    let host = Host::new().await;
    let session = host.open().await;
    let first = host.model.info().name.clone();
    session.spawn(later([])).await.unwrap();
    session.spawn(later([]).model(&*first)).await.unwrap();
    host.kill(session, 2).await;
    let other = ScriptedModel::new().named("other/model");
    let builder = host.at("project").model(other).model(host.model.clone());
    let session = builder.lift([Bound::Model]).await.unwrap();
    let continued = session.continue_interrupted().await.unwrap().into_iter();
    let models = Vec::from_iter(continued.map(|it| it.unwrap().setup.model.clone()));
    assert_eq!(models, ["other/model".into(), first]);
}

#[tokio::test]
async fn cancelling_a_main_agent_stops_the_children_that_went_on_without_it() {
    let host = Host::new().await;
    let session = host.open().await;
    let waits = Step::delegate([("scout", script([Step::hang()]))]);
    session.prompt(Task::main(script([waits]))).await.unwrap();
    host.kill(session, 2).await;
    let session = host.open().await;
    session.continue_interrupted().await.unwrap();
    session.main_agent().cancel().await.unwrap();
    let child = session.subagent(id(1)).info().await.unwrap();
    assert_eq!(end(&child), (Status::Cancelled, Some(Reason::ParentEnded)));
}

#[tokio::test]
async fn a_follow_up_that_a_snapshot_cut_off_is_not_answered_with_the_answer_before() {
    let host = Host::new().await;
    let session = host.open().await;
    let child = session.spawn(task([Step::text("first")])).await.unwrap();
    child.join().await.unwrap();
    child.resume(script([Step::hang()])).await.unwrap();
    session
        .restore(session.snapshot().await.unwrap())
        .await
        .unwrap();
    assert_eq!(session.continue_interrupted().await.unwrap(), []);
    assert_eq!(
        child.join().await.unwrap().reason,
        Some(Reason::Interrupted)
    );
}
