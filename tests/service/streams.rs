//! Streams that come late, come back, or fall behind.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use subagent::{
    Code, Part, Update, Updates,
    models::{Completion, Model, ModelInfo, Reply, Request, Stream},
    testkit::Fault,
};

use super::*;

/// What a client shows.
#[derive(Debug, Default, PartialEq)]
struct Screen {
    /// By subagent, generation and turn.
    texts: BTreeMap<(SubagentId, u32, u32), String>,
    reasoning: String,
    events: Vec<u64>,
    tools: Vec<String>,
    gaps: usize,
}

impl Screen {
    fn show(&mut self, update: Update) {
        match update {
            Update::Text(delta) => {
                let text = self
                    .texts
                    .entry((delta.subagent_id, delta.generation, delta.turn))
                    .or_default();
                if delta.reset {
                    text.clear();
                }
                text.push_str(&delta.text);
            }
            Update::Reasoning(delta) => self.reasoning += &delta.text,
            Update::Event(event) => {
                self.events.push(event.seq);
                if let EventKind::ToolStarted { tool, .. } = &event.kind {
                    self.tools.push(tool.to_string());
                }
            }
            _ => self.gaps += 1,
        }
    }

    async fn of(mut updates: Updates) -> Self {
        let mut screen = Self::default();
        while let Some(update) = updates.recv().await {
            screen.show(update);
        }
        screen
    }

    fn replies(&self) -> Vec<&str> {
        self.texts.values().map(String::as_str).collect()
    }
}

fn slowly(text: &str) -> Step {
    Step::text(text).paced(Duration::from_millis(10))
}

#[tokio::test(start_paused = true)]
async fn a_client_that_reconnects_after_any_update_ends_with_the_same_screen() {
    let long = "word ".repeat(450);
    let work = || {
        let child = script([
            slowly(&long).and_call("count", json!({})),
            slowly("the child says so").once(Fault::Cut),
        ]);
        let delegate =
            slowly("let me ask").and_call("delegate", json!({"agent": "any", "prompt": child}));
        task([delegate, slowly("and so it is")])
    };
    let any = Agent::new("any", "Does.").tools(["count", "delegate"]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let (_supervisor, session) = open(
            builder(&ScriptedModel::new())
                .agent(any.clone())
                .tool(counter().0),
        )
        .await;
        let subagent = session.spawn(work()).await.unwrap();
        session
            .spawn(task([slowly("none of its business")]))
            .await
            .unwrap();
        let steady = tokio::spawn(Screen::of(subagent.stream(None).await.unwrap()));

        let mut screen = Screen::default();
        'reconnecting: loop {
            let mut updates = subagent
                .stream(screen.events.last().copied())
                .await
                .unwrap();
            for _ in 0..rng.usize(2..30) {
                let Some(update) = updates.recv().await else {
                    break 'reconnecting;
                };
                screen.show(update);
            }
            tokio::time::advance(Duration::from_millis(rng.u64(..3000))).await;
        }
        assert_eq!(
            screen.replies(),
            ["let me ask", "and so it is", &long, "the child says so"]
        );
        assert_eq!(screen.tools, ["delegate", "count"]);
        assert_eq!(screen, steady.await.unwrap());
        assert_eq!(
            screen,
            Screen::of(subagent.stream(None).await.unwrap()).await
        );
    }
}

#[tokio::test]
async fn a_stream_goes_on_in_the_next_process() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, session) =
        open(builder(&model).tool(counter().0).archive(storage.path())).await;
    let steps = [
        Step::text("before").and_call("count", json!({})),
        Step::text("after").when("go"),
    ];
    let subagent = session.spawn(task(steps)).await.unwrap();
    let mut screen = Screen::default();
    screen.show(subagent.stream(None).await.unwrap().recv().await.unwrap());
    model.until(|log| log.requests.len() == 2).await;

    let session = crash_and_continue(&supervisor, &session).await;
    let subagent = session.subagent(sub(1));
    let updates = subagent
        .stream(screen.events.last().copied())
        .await
        .unwrap();
    model.open("go");
    let rest = Screen::of(updates).await;
    assert_eq!((rest.replies(), rest.gaps), (vec!["before", "after"], 0));
    assert!(
        (2..)
            .zip(&rest.events)
            .all(|(expected, seq)| expected == *seq),
        "{rest:?}"
    );
    assert_eq!(
        Screen::of(subagent.stream(rest.events.last().copied()).await.unwrap()).await,
        Screen::default()
    );
    assert_refused(
        subagent.stream(Some(9999)).await,
        Code::InvalidRequest,
        "no event 9999",
    );
}

#[tokio::test]
async fn what_is_no_longer_stored_is_a_gap() {
    let (_supervisor, session) = open(builder(&ScriptedModel::new())).await;
    for _ in 0..400 {
        session.run(task([])).await.unwrap();
    }
    assert_eq!(
        session.stream(Some(0)).await.unwrap().recv().await,
        Some(Update::Gap {})
    );
}

/// Thinks, writes this many letters one by one, and ends once it is let.
struct Thinker(ModelInfo, usize, tokio::sync::watch::Sender<bool>);

impl Model for Thinker {
    fn info(&self) -> &ModelInfo {
        &self.0
    }

    fn complete<'a>(&'a self, _: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        Box::pin(async move {
            stream.reasoning("Hm.");
            (0..self.1).for_each(|_| stream.text("a"));
            self.2.subscribe().wait_for(|it| *it).await.unwrap();
            stream.text("z");
            let parts = vec![Part::Text("a".repeat(self.1) + "z")];
            Ok(Reply {
                parts,
                truncated: false,
            })
        })
    }
}

#[tokio::test]
async fn a_late_subscriber_gets_the_reply_so_far_and_one_that_falls_behind_catches_up() {
    let (letters, gate) = (70_000, tokio::sync::watch::Sender::new(false));
    let model = Thinker(ModelInfo::new("a/thinker"), letters, gate.clone());
    let (_supervisor, session) = open(Supervisor::builder().model(model)).await;
    let (behind, mut deltas) = (session.stream(None).await.unwrap(), session.deltas());
    let subagent = session.spawn(Task::new("scout", "Go.")).await.unwrap();
    assert_eq!(
        &*deltas.recv().await.unwrap().unwrap().text,
        "a",
        "no reasoning is among the deltas"
    );

    let (late, mut deltas) = (
        subagent.stream(None).await.unwrap(),
        subagent.deltas().await.unwrap(),
    );
    assert_eq!(deltas.recv().await.unwrap().unwrap().text.len(), letters);
    gate.send_replace(true);
    let (whole, late) = ("a".repeat(letters) + "z", Screen::of(late).await);
    assert_eq!((late.replies(), &*late.reasoning), (vec![&*whole], "Hm."));

    let (mut behind, mut screen) = (behind, Screen::default());
    while screen.events.last() != late.events.last() {
        screen.show(behind.recv().await.unwrap());
    }
    assert_eq!(screen, late);
}

#[tokio::test]
async fn the_main_agents_stream_has_its_own_work_and_a_functions_output() {
    let function = builder(&ScriptedModel::new())
        .agent_fn(Agent::new("f", "Does."), |_, _: String| async {
            Ok("from code")
        });
    let (_supervisor, session) = open(function).await;
    let steps = [Step::delegate([("f", "Go.")]), Step::text("over")];
    let main = session.prompt(Task::main(script(steps))).await.unwrap();
    session.run(task([Step::text("the host's")])).await.unwrap();
    assert_eq!(
        Screen::of(main.stream(None).await.unwrap()).await.replies(),
        ["over", "from code"]
    );
}

#[tokio::test]
async fn an_answer_that_outlives_a_crash_is_not_given_twice() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, session) = open(builder(&model).archive(storage.path())).await;
    let said = next_event(&session, |it| matches!(it, EventKind::Said { .. })).await;
    let child = script([Step::text("late").when("go")]);
    session
        .spawn(task([Step::spawn([("any", child)]), Step::text("early")]))
        .await
        .unwrap();
    said.await;
    let session = crash_and_continue(&supervisor, &session).await;
    let updates = session.subagent(sub(1)).stream(None).await.unwrap();
    model.open("go");
    assert_eq!(
        Screen::of(updates).await.replies(),
        ["early", "done", "late"]
    );
}

#[tokio::test]
async fn a_stream_that_fell_behind_a_subagent_which_is_gone_ends_with_a_gap() {
    let gate = tokio::sync::watch::Sender::new(true);
    let (_supervisor, session) =
        open(Supervisor::builder().model(Thinker(ModelInfo::new("a/b"), 70_000, gate))).await;
    session
        .spawn(Task::new("scout", "Go."))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();
    let subagent = session.subagent(sub(1));
    let (resumed, updates) = tokio::join!(subagent.resume("Again."), subagent.stream(None));
    resumed.unwrap();
    subagent.join().await.unwrap();
    subagent.remove().await.unwrap();
    assert!(Screen::of(updates.unwrap()).await.gaps > 0);
}

#[tokio::test]
async fn an_archive_gives_the_events_after_any_seq() {
    let storage = tempfile::tempdir().unwrap();
    let (_supervisor, session) = open(builder(&ScriptedModel::new()).archive(storage.path())).await;
    for _ in 0..100 {
        session.run(task([])).await.unwrap();
    }
    for after in (0..800).step_by(37) {
        let first = session
            .stream(Some(after))
            .await
            .unwrap()
            .filter_map(async |update| match update {
                Update::Event(event) => Some(event.seq),
                other => Some(0).filter(|_| other == Update::Gap {}),
            });
        assert_eq!(
            first.take(2).collect::<Vec<_>>().await,
            [after + 1, after + 2]
        );
    }
}
