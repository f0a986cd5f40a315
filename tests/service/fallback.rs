//! One model that stands in for another.

use subagent::{
    Message, Part, Place,
    models::{Collector, Completion, Fallback, Model, ModelInfo, Price, Request, Stream},
    testkit::Fault,
};

use super::*;

fn model(name: &str, dollars: f64, step: Step) -> ScriptedModel {
    let price = Price {
        output: dollars * 1e6,
        ..Price::default()
    };
    ScriptedModel::with(move |_| step.clone())
        .named(name)
        .price(price)
}

async fn open_with(first: &ScriptedModel, second: &ScriptedModel) -> (Supervisor, Session) {
    open(Supervisor::builder().model(Fallback::new(first.clone()).or(second.clone()))).await
}

#[tokio::test(start_paused = true)]
async fn each_request_is_billed_to_the_model_that_had_it() {
    for (fault, first_is_billed) in [
        (Fault::ServerError, false),
        (Fault::BadKey, false),
        (Fault::Cut, true),
        (Fault::Hang, true),
    ] {
        let first = model("a/first", 1.0, Step::text("half").always(fault));
        let (_supervisor, session) =
            open_with(&first, &model("b/second", 10.0, Step::text("fine"))).await;
        let mut updates = session.stream(None).await.unwrap();
        let report = session.run(Task::new("scout", "Go.")).await.unwrap();
        assert_completed(&report, "fine");
        assert_eq!(
            (&*report.model, &*report.setup.model),
            ("b/second", "a/first")
        );
        session.close().await;

        let (mut bills, mut text) = (Vec::new(), String::new());
        while let Some(update) = updates.recv().await {
            match update {
                subagent::Update::Text(delta) if delta.reset => text = delta.text.to_string(),
                subagent::Update::Event(event) if let EventKind::Used { usage } = event.kind => {
                    bills.push(format!("{} {}", event.model.as_ref().unwrap(), usage.cost));
                }
                _ => {}
            }
        }
        assert_eq!(
            bills,
            ["a/first 1", "b/second 10"][usize::from(!first_is_billed)..],
            "{fault:?}"
        );
        assert_eq!(text, "fine");
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_that_asks_for_a_pause_is_spared_and_holds_nobody_up() {
    let first = model(
        "a/first",
        0.0,
        Step::text("first").always(Fault::RateLimit(60)),
    );
    let (_supervisor, session) =
        open_with(&first, &model("b/second", 0.0, Step::text("second"))).await;
    for _ in 0..3 {
        assert_completed(
            &session.run(Task::new("scout", "Go.")).await.unwrap(),
            "second",
        );
    }
    assert_eq!(first.log().requests.len(), 1);
    tokio::time::advance(std::time::Duration::from_secs(62)).await;
    session.run(Task::new("scout", "Go.")).await.unwrap();
    assert_eq!(first.log().requests.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn if_all_fail_the_report_has_each_cause_and_one_that_may_pass_is_retried() {
    let failing = |name, fault| model(name, 0.0, Step::text("").always(fault));
    let (first, second) = (
        failing("a/first", Fault::BadKey),
        failing("b/second", Fault::ServerError),
    );
    let (_supervisor, session) = open_with(&first, &second).await;
    let report = session.run(Task::new("scout", "Go.")).await.unwrap();
    assert_ended(
        &report,
        Reason::ModelError,
        "a scripted bad key; a scripted server error",
    );
    assert_eq!(second.log().requests.len(), 5);
}

/// Asks twice, the second time with another system prompt.
struct Twice(ScriptedModel);

impl Model for Twice {
    fn info(&self) -> &ModelInfo {
        self.0.info()
    }

    fn complete<'a>(
        &'a self,
        mut request: Request<'a>,
        stream: &'a mut dyn Stream,
    ) -> Completion<'a> {
        Box::pin(async move {
            let draft = self
                .0
                .complete(request.reborrow(), &mut Collector::default())
                .await?;
            let system = format!("Improve: {}", Part::text_of(&draft.parts));
            let mut again = request.reborrow();
            again.system = &system;
            self.0.complete(again, stream).await
        })
    }
}

#[tokio::test]
async fn a_request_can_be_built_borrowed_and_changed_without_a_supervisor() {
    let model = Twice(ScriptedModel::with(|scene| {
        Step::text(scene.system.clone())
    }));
    let (place, messages, mut heard) = (
        Place::new("any"),
        [Message::user("Go.").into()],
        Collector::default(),
    );
    model
        .complete(Request::new(&place, "Draft.", &messages), &mut heard)
        .await
        .unwrap();
    assert_eq!(heard.text, "Improve: Draft.");
}
