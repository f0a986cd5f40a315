//! The library inside a service: supervision, failing providers, tenants, policy and deploys.

#[path = "../common/mod.rs"]
mod common;
mod embedding;
mod examples;
mod fallback;
mod guardrails;
mod keys;
mod media;
mod money;
mod operations;
mod providers;
mod real_model;
mod returning;
mod stores;
mod streams;
mod supervision;
mod tasks;
mod testing;
mod workers;
mod worktrees;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use serde_json::json;
use subagent::{
    Agent, EventKind, Reason, Report, Session, Status, SubagentId, Supervisor, SupervisorBuilder,
    Task,
    testkit::{ScriptedModel, Step, script},
    tool_fn,
    tools::Tool,
};

/// Where the library's own store in memory looks for what it imports.
mod protocol {
    pub use subagent::{Code, Error, Result, RunId, Saved, SessionId, Snapshot, store::*};
}

/// A supervisor whose agent `any` has every granted tool and may delegate.
fn builder(model: &ScriptedModel) -> SupervisorBuilder {
    let any = Agent::new("any", "Does anything.").tools(["*", "subagent"]);
    Supervisor::builder().model(model.clone()).agent(any)
}

async fn open(builder: SupervisorBuilder) -> (Supervisor, Session) {
    let supervisor = builder.start().await.unwrap();
    let session = supervisor.session("test").await.unwrap();
    (supervisor, session)
}

fn task(steps: impl IntoIterator<Item = Step>) -> Task {
    Task::new("any", script(steps))
}

/// The steps of a parent that has one child take `steps`, and answers with that child's output.
fn delegating(steps: impl IntoIterator<Item = Step>) -> [Step; 3] {
    [
        Step::spawn([("any", script(steps))]),
        Step::join(),
        Step::text("$OUTPUTS"),
    ]
}

fn call(tool: &str) -> Step {
    Step::call(tool, json!({}))
}

fn sub(number: u32) -> SubagentId {
    format!("sub-{number}").parse().unwrap()
}

/// A tool called `count`, and how often it has run.
fn counter() -> (impl Tool, impl Fn() -> usize) {
    let count = Arc::new(AtomicUsize::new(0));
    let read = count.clone();
    let tool = tool_fn("count", "Counts.", move |_, (): ()| {
        std::future::ready(Ok(count.fetch_add(1, SeqCst) + 1))
    });
    (tool, move || read.load(SeqCst))
}

/// Returns a future for the next event of this kind.
async fn next_event(
    session: &Session,
    wanted: fn(&EventKind) -> bool,
) -> impl Future<Output = ()> + use<> {
    let (_, mut events) = session.subscribe().await.unwrap();
    async move { while !wanted(&events.recv().await.unwrap().unwrap().kind) {} }
}

#[track_caller]
fn assert_completed(report: &Report, output: &str) {
    assert_eq!(
        (report.status, report.output.as_deref()),
        (Status::Completed, Some(output)),
        "{:?}",
        report.failure
    );
}

#[track_caller]
fn assert_ended(report: &Report, reason: Reason, says: &str) {
    let failure = report.failure.as_deref().unwrap_or_default();
    assert_eq!(
        (report.status, report.reason),
        (reason.status(), Some(reason)),
        "{failure}"
    );
    assert!(failure.contains(says), "{failure}");
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    result: subagent::Result<T>,
    code: subagent::Code,
    says: &str,
) {
    let error = result.unwrap_err();
    assert!(
        error.code == code && error.message.contains(says),
        "{error:?}"
    );
}

/// Kills `session`, opens it again and continues its work.
async fn crash_and_continue(supervisor: &Supervisor, session: &Session) -> Session {
    subagent::testkit::kill_session(session).await;
    let session = supervisor.session("test").await.unwrap();
    session.continue_interrupted().await.unwrap();
    session
}

fn last_request(model: &ScriptedModel) -> Arc<subagent::testkit::Scene> {
    model.log().requests.pop().unwrap()
}

/// All the files beneath `folder`, end to end.
fn stored(folder: &std::path::Path) -> String {
    let paths = std::fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path());
    let contents = paths.map(|path| match path.is_dir() {
        true => stored(&path),
        false => String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned(),
    });
    contents.collect()
}
