//! One session on a scripted model, in process.

use std::{future::poll_fn, ops::Deref, sync::Arc, task::Poll, time::Duration};

use futures::FutureExt;
use serde_json::{Value, json};
use subagent::{
    Agent, Code, Delegation, Limits, Reason, Report, Session, Status, Subagent, SubagentId,
    Supervisor, SupervisorBuilder, Task,
    testkit::{Scene, ScriptedModel, Step, script},
    tool_fn,
};

pub const SECOND: Duration = Duration::from_secs(1);

/// Besides the built-in agents it has `any`, with every granted tool, `nap` and `subagent`.
pub struct Rig {
    pub model: ScriptedModel,
    pub supervisor: Supervisor,
    session: Session,
}

impl Deref for Rig {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Nap {
    seconds: u64,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    pub async fn limited(change: impl FnOnce(&mut Limits)) -> Self {
        Self::with(|builder| builder.limits(limits(change))).await
    }

    pub async fn with(configure: impl FnOnce(SupervisorBuilder) -> SupervisorBuilder) -> Self {
        Self::on(ScriptedModel::new(), configure).await
    }

    pub async fn on(
        model: ScriptedModel,
        configure: impl FnOnce(SupervisorBuilder) -> SupervisorBuilder,
    ) -> Self {
        let nap = tool_fn("nap", "Takes time.", |_, Nap { seconds }| async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            Ok("rested")
        });
        let any = Agent::new("any", "Does anything.").tools(["*", "subagent"]);
        let builder = Supervisor::builder().model(model.clone());
        let supervisor = configure(builder.tool(nap).agent(any)).start().await;
        let supervisor = supervisor.unwrap();
        Self {
            model,
            session: supervisor.new_session().await.unwrap(),
            supervisor,
        }
    }

    /// Spawns one that takes these steps.
    pub async fn start(&self, steps: impl IntoIterator<Item = Step>) -> Subagent {
        self.spawn(task(steps)).await.unwrap()
    }

    /// Spawns and joins one that takes these steps.
    pub async fn finish(&self, steps: impl IntoIterator<Item = Step>) -> Report {
        self.start(steps).await.join().await.unwrap()
    }

    pub fn sub(&self, number: u32) -> Subagent {
        self.subagent(id(number))
    }

    pub async fn status(&self, number: u32) -> Status {
        self.sub(number).info().await.unwrap().status
    }

    /// The reply of the `subagent` tool.
    pub async fn tool(&self, arguments: Value) -> Value {
        self.call(Delegation::Subagent, arguments).await.unwrap()
    }

    /// The first item in the reply of the `subagent` tool.
    pub async fn item(&self, arguments: Value) -> Value {
        self.tool(arguments).await["results"][0].take()
    }

    /// The reply of the `pi_subagent` tool.
    pub async fn flat(&self, arguments: Value) -> Value {
        self.call(Delegation::PiSubagent, arguments).await.unwrap()
    }

    /// The model requests of one subagent.
    pub fn requests(&self, id: SubagentId) -> Vec<Arc<Scene>> {
        let mut requests = self.model.log().requests;
        requests.retain(|scene| scene.place.as_ref().unwrap().subagent == id);
        requests
    }

    pub fn last_request(&self, id: SubagentId) -> Arc<Scene> {
        self.requests(id).pop().expect("it has sent no request")
    }

    /// What a subagent's model has been told since its first prompt.
    pub fn heard(&self, id: SubagentId) -> Vec<String> {
        let scene = self.last_request(id);
        scene.user_messages().skip(1).map(String::from).collect()
    }

    /// The tool results that a subagent's model has seen, as JSON where they are that.
    pub fn replies(&self, id: SubagentId) -> Vec<Value> {
        let parse = |result: &str| result.parse().unwrap_or_else(|_| result.into());
        self.last_request(id).results().map(parse).collect()
    }
}

pub fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

pub fn id(number: u32) -> SubagentId {
    format!("sub-{number}").parse().unwrap()
}

pub fn task(steps: impl IntoIterator<Item = Step>) -> Task {
    Task::new("any", script(steps))
}

/// Spawns one child that takes these steps.
pub fn child(steps: impl IntoIterator<Item = Step>) -> Step {
    Step::spawn([("any", script(steps))])
}

pub fn delegate(arguments: Value) -> Step {
    Step::call("subagent", arguments)
}

pub fn nap(seconds: u64) -> Step {
    Step::call("nap", json!({"seconds": seconds}))
}

/// Answers with this text after so many seconds.
pub fn slowly(text: &str, seconds: u32) -> Step {
    Step::text(text).after(SECOND * seconds)
}

/// A line of `levels` subagents, each of which joins the next and passes on its output.
pub fn chain(levels: usize, last: Step) -> Vec<Step> {
    match levels {
        1 => vec![last],
        _ => vec![
            child(chain(levels - 1, last)),
            Step::join(),
            Step::text("$OUTPUTS"),
        ],
    }
}

/// The arguments of an action on these subagents.
pub fn on(action: &str, ids: &[&str]) -> Value {
    json!({"action": action, "subagentIds": ids})
}

/// Lets a second pass on the paused clock, and so everything happen that waits for less.
pub async fn settle() {
    tokio::time::sleep(SECOND).await;
}

/// How many orders [`race`] can try.
pub const ORDERS: usize = 20;

/// Opens the gate `go` and makes `call`, which comes well before in order 0 and well after in the last.
pub async fn race<T: Send + 'static>(
    rig: &Rig,
    order: usize,
    call: impl Future<Output = T> + Send + 'static,
) -> T {
    settle().await;
    let model = rig.model.clone();
    tokio::spawn(hops(ORDERS / 4).map(move |()| model.open("go")));
    tokio::spawn(hops(order).then(|()| call)).await.unwrap()
}

/// Goes to the back of the run queue so many times. `yield_now` would wait until that is empty.
fn hops(mut count: usize) -> impl Future<Output = ()> {
    poll_fn(move |cx| {
        if count == 0 {
            return Poll::Ready(());
        }
        count -= 1;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

pub fn code<T: std::fmt::Debug>(result: subagent::Result<T>) -> Code {
    result.unwrap_err().code
}

pub fn end(info: &subagent::Info) -> (Status, Option<Reason>) {
    (info.status, info.reason)
}

/// One field of each item of an array, or of a reply's `results`.
pub fn each(items: &Value, field: &str) -> Value {
    let items = items.get("results").unwrap_or(items).as_array().unwrap();
    items.iter().map(|item| item[field].clone()).collect()
}

/// The names of an object's fields, in alphabetical order.
pub fn fields(object: &Value) -> String {
    let names = object.as_object().unwrap().keys();
    let mut names: Vec<_> = names.map(String::as_str).collect();
    names.sort_unstable();
    names.join(" ")
}

pub fn count(texts: &[String], part: &str) -> usize {
    texts.iter().map(|text| text.matches(part).count()).sum()
}

/// Asserts that `object` has these fields, whatever else it has.
#[track_caller]
pub fn assert_has(object: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&object[name], value, "`{name}` of {object}");
    }
}

/// Asserts that a text, or the text in a JSON value, holds `part`.
#[track_caller]
pub fn assert_says(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}
