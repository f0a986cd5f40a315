//! Models that fail: retries, stalls, cool-downs and compaction.

use std::time::Duration;

use subagent::{
    Limits,
    models::{Api, Completion, Model, ModelInfo, Price, Provider, ProviderModel, Request, Stream},
    testkit::Fault,
};

use super::*;

async fn run(model: &ScriptedModel, steps: impl IntoIterator<Item = Step>) -> Report {
    let (_supervisor, session) = open(builder(model)).await;
    session.run(task(steps)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_broken_reply_never_completes_and_none_of_it_runs() {
    for (fault, reason, requests) in [
        (Fault::Cut, Reason::ModelError, 5),
        (Fault::Hang, Reason::ModelError, 5),
        (Fault::Truncate, Reason::OutputLimit, 1),
    ] {
        let (model, (count, runs)) = (ScriptedModel::new(), counter());
        let (_supervisor, session) = open(builder(&model).tool(count)).await;
        let step = Step::text("half")
            .and_call("count", json!({}))
            .always(fault);
        let report = session.run(task([step])).await.unwrap();
        assert_ended(&report, reason, "");
        assert_eq!(
            (report.output.as_deref(), runs(), model.log().requests.len()),
            (Some("half"), 0, requests)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_without_text_never_completes() {
    assert_ended(
        &run(&ScriptedModel::new(), [Step::text(" \n"), Step::text("")]).await,
        Reason::EmptyReply,
        "no answer",
    );
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_really_finishes_completes_and_every_request_is_paid_for() {
    let model = ScriptedModel::new().price(Price {
        output: 1e6,
        ..Price::default()
    });
    let step = Step::text("fine")
        .once(Fault::Cut)
        .once(Fault::Hang)
        .once(Fault::ServerError);
    let report = run(&model, [step]).await;
    assert_completed(&report, "fine");
    let activity = &report.activity;
    assert_eq!(
        (
            activity.model_turns,
            activity.usage.output,
            activity.usage.cost
        ),
        (1, 3, 3.0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_bad_key_and_an_endless_pause_are_not_retried() {
    for (fault, says) in [
        (Fault::BadKey, "bad key"),
        (Fault::RateLimit(86_400), "86400 s"),
    ] {
        let model = ScriptedModel::new();
        assert_ended(
            &run(&model, [Step::text("").always(fault)]).await,
            Reason::ModelError,
            says,
        );
        assert_eq!(model.log().requests.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_outlives_an_error_that_outlasts_the_retries() {
    let (model, (count, _)) = (ScriptedModel::new(), counter());
    let (_supervisor, session) = open(builder(&model).tool(count)).await;
    let subagent = session
        .spawn(task([
            call("count"),
            Step::text("").always(Fault::ServerError),
        ]))
        .await
        .unwrap();
    assert_ended(
        &subagent.join().await.unwrap(),
        Reason::ModelError,
        "after retries",
    );
    subagent
        .resume(script([Step::text("counted $RESULT")]))
        .await
        .unwrap();
    assert_completed(&subagent.join().await.unwrap(), "counted 1");
}

#[tokio::test(start_paused = true)]
async fn retry_after_pauses_the_whole_account_and_it_comes_back_spread_out() {
    let (model, limits) = (
        ScriptedModel::new(),
        Limits {
            max_concurrent_subagents: 9,
            ..Limits::default()
        },
    );
    let (_supervisor, session) = open(builder(&model).limits(limits)).await;
    let mut subagents = Vec::new();
    for _ in 0..8 {
        subagents.push(
            session
                .spawn(task([Step::text("fine")
                    .once(Fault::RateLimit(30))
                    .when("go")]))
                .await
                .unwrap(),
        );
    }
    model.until(|log| log.open == 8).await;
    model.open("go");
    model.until(|log| log.open == 0).await;
    subagents.push(session.spawn(task([Step::text("fine")])).await.unwrap());
    for subagent in subagents {
        assert_completed(&subagent.join().await.unwrap(), "fine");
    }
    let requests = model.log().requests;
    let mut returns: Vec<_> = requests[8..]
        .iter()
        .map(|scene| scene.at - requests[0].at)
        .collect();
    assert!(
        returns.len() == 9
            && returns
                .iter()
                .all(|after| *after >= Duration::from_secs(30)),
        "{returns:?}"
    );
    returns.dedup();
    assert!(returns.len() >= 6, "{returns:?}");
}

#[tokio::test(start_paused = true)]
async fn one_tenants_rate_limit_pauses_no_other() {
    let (limited, free) = (ScriptedModel::new(), ScriptedModel::new());
    let (supervisor, session) = open(builder(&limited)).await;
    let paused = session
        .spawn(task([Step::text("fine").once(Fault::RateLimit(300))]))
        .await
        .unwrap();
    limited
        .until(|log| log.requests.len() == 1 && log.open == 0)
        .await;
    let other = supervisor.session("other").model(free).await.unwrap();
    assert_completed(
        &other.run(task([Step::text("fine")])).await.unwrap(),
        "fine",
    );
    assert_eq!(
        (
            paused.info().await.unwrap().status,
            limited.log().requests.len()
        ),
        (Status::Running, 1)
    );
}

/// A parent that spawns a child, fills its history with `turns` long results, and then cancels it.
fn talkative(turns: usize) -> ScriptedModel {
    let taken = AtomicUsize::new(0);
    ScriptedModel::with(move |scene| match scene.user_messages().next().unwrap() {
        _ if scene.tools.is_empty() => Step::text("a summary"),
        "wait" => Step::hang(),
        _ => match taken.fetch_add(1, SeqCst) {
            0 => Step::spawn([("any", "wait")]),
            turn if turn <= turns => call("long"),
            turn if turn == turns + 1 => Step::call(
                "subagent",
                json!({"action": "cancel", "subagentIds": ["sub-2"]}),
            ),
            _ => Step::text("fine"),
        },
    })
}

fn long() -> impl Tool {
    tool_fn("long", "Says a lot.", |_, (): ()| async {
        Ok("word ".repeat(400))
    })
}

#[tokio::test(start_paused = true)]
async fn near_the_window_old_turns_are_summarised_and_the_task_and_children_survive() {
    let model = talkative(30).context_window(4000);
    let (_supervisor, session) = open(builder(&model).tool(long())).await;
    let subagent = session.spawn(Task::new("any", "the task")).await.unwrap();
    assert_completed(&subagent.join().await.unwrap(), "fine");

    let log = model.log();
    let summaries = log
        .requests
        .iter()
        .filter(|scene| scene.tools.is_empty())
        .count();
    assert!(
        (3..10).contains(&summaries) && log.rejected.is_empty(),
        "{summaries} {:?}",
        log.rejected
    );
    let last: Vec<_> = log.requests.last().unwrap().user_messages().collect();
    assert_eq!(last[0], "the task");
    assert!(
        last[1].contains("a summary") && last[1].contains("sub-2 \"wait\" is running"),
        "{last:?}"
    );
    assert_eq!(
        log.requests.len(),
        1 + 33 + summaries,
        "no request overflowed"
    );
}

#[tokio::test(start_paused = true)]
async fn an_overflow_is_met_with_a_summary_unless_there_is_nothing_to_summarise() {
    let overflowed = AtomicUsize::new(0);
    let model = ScriptedModel::with(move |scene| match scene.results().count() {
        _ if scene.tools.is_empty() => Step::text("a summary"),
        _ if overflowed.load(SeqCst) > 0 => Step::text(scene.user_messages().last().unwrap()),
        0..8 => call("long"),
        _ => {
            overflowed.fetch_add(1, SeqCst);
            Step::text("").always(Fault::Overflow)
        }
    });
    let (_supervisor, session) = open(builder(&model).tool(long())).await;
    let report = session.run(Task::new("any", "the task")).await.unwrap();
    assert!(report.status == Status::Completed && report.output.unwrap().contains("a summary"));

    let hopeless = run(
        &ScriptedModel::new().context_window(10),
        [Step::text("never")],
    )
    .await;
    assert_ended(&hopeless, Reason::ModelError, "does not fit");
}

#[tokio::test]
async fn over_http_a_cancel_closes_every_connection_of_the_subtree() {
    let model = ScriptedModel::new();
    let server = model.serve().await.unwrap();
    let provider = Provider::new("local", Api::ChatCompletions, server.base_url()).unwrap();
    let (_supervisor, session) = open(
        builder(&model)
            .models(Default::default())
            .model(provider.model("any")),
    )
    .await;
    let hang = || ("any", script([Step::hang()]));
    let mut deltas = session.deltas();
    let top = session
        .spawn(task(delegating([
            Step::spawn([hang(), hang()]),
            Step::join(),
        ])))
        .await
        .unwrap();
    deltas.recv().await;
    deltas.recv().await;

    assert_ended(&top.cancel().await.unwrap(), Reason::Requested, "");
    model.until(|log| log.open == 0).await;
    assert_eq!(
        session.subagent(sub(4)).output().await.unwrap().as_deref(),
        Some("working")
    );
}

/// Sends its first request to one model, its second to another, and its third with a new prompt.
struct Router([ProviderModel; 2], AtomicUsize);

impl Model for Router {
    fn info(&self) -> &ModelInfo {
        self.0[0].info()
    }

    fn complete<'a>(
        &'a self,
        mut request: Request<'a>,
        stream: &'a mut dyn Stream,
    ) -> Completion<'a> {
        let turn = self.1.fetch_add(1, SeqCst);
        if turn == 2 {
            request.system = "another prompt";
        }
        self.0[turn.min(1)].complete(request, stream)
    }
}

#[tokio::test]
async fn a_model_that_wraps_others_may_switch_between_them_and_change_the_request() {
    let (model, (count, _)) = (ScriptedModel::new(), counter());
    let server = model.serve().await.unwrap();
    let provider = |id| {
        Provider::new(id, Api::ChatCompletions, server.base_url())
            .unwrap()
            .model("any")
    };
    let router = Router([provider("a"), provider("b")], 0.into());
    let (_supervisor, session) = open(
        builder(&model)
            .models(Default::default())
            .model(router)
            .tool(count),
    )
    .await;
    let steps = [
        call("count"),
        call("count"),
        call("count"),
        Step::text("$RESULT"),
    ];
    assert_completed(&session.run(task(steps)).await.unwrap(), "3");
    let systems: Vec<_> = model
        .log()
        .requests
        .iter()
        .map(|scene| scene.system == "another prompt")
        .collect();
    assert_eq!(systems, [false, false, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_parent_of_very_many_is_told_of_its_active_children_in_a_few_lines() {
    let model = ScriptedModel::new();
    let limits = Limits {
        max_conversations: 500,
        max_tasks_per_call: 500,
        ..Limits::default()
    };
    let (_supervisor, session) = open(builder(&model).limits(limits)).await;
    let steps = [
        Step::spawn((0..400).map(|_| ("any", "done soon"))),
        Step::join(),
        Step::spawn([(
            "any",
            script([Step::text("late").after(Duration::from_secs(60))]),
        )]),
        Step::join().once(Fault::Panic),
    ];
    session.run(task(steps)).await.unwrap();
    let last = model.log().requests.pop().unwrap();
    let roster = last
        .user_messages()
        .find(|text| text.contains("<your-subagents>"))
        .unwrap();
    assert!(
        roster.len() < 2000 && roster.contains("sub-402") && roster.contains("all 401"),
        "{roster}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waited_out_a_pause_is_not_sent_on_a_spent_budget() {
    let model = ScriptedModel::with(|scene| {
        let after = |seconds, step: Step| step.after(Duration::from_secs(seconds));
        match (scene.user_messages().next().unwrap(), scene.messages.len()) {
            ("pause", _) => after(1, Step::text("").always(Fault::RateLimit(60))),
            ("wait", _) => after(2, call("none")),
            ("spend", _) => after(3, Step::text("word ".repeat(20_000))),
            (_, 1) => Step::spawn(["pause", "wait", "spend"].map(|prompt| ("any", prompt))),
            _ => Step::join(),
        }
    });
    let limits = Limits {
        max_tokens: Some(20_000),
        ..Limits::default()
    };
    let (_supervisor, session) = open(builder(&model).limits(limits)).await;
    let report = session.run(Task::new("any", "lead")).await.unwrap();
    assert_ended(&report, Reason::Budget, "maxTokens");
    assert_eq!(model.log().requests.len(), 2 + 3);
}
