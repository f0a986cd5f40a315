//! Tenants, context, events, deploys, policy and typed results.

use std::{future::pending, time::Duration};

use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use subagent::{
    Action, Code, Limits, Phase, Verdict,
    testkit::{self, Fault},
};
use tokio::sync::mpsc;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_tenant_can_name_neither_anothers_model_nor_its_subagents() {
    let (supervisor, first) = open(builder(&ScriptedModel::new().named("first/model"))).await;
    let second = supervisor
        .session("second")
        .model(ScriptedModel::new().named("second/model"))
        .await
        .unwrap();
    let theirs = first.spawn(task([Step::hang()])).await.unwrap();

    let refusal = second
        .spawn(task([]).model("first/model"))
        .await
        .unwrap_err();
    assert_eq!(refusal.code, Code::UnknownModel);
    assert_eq!(
        second
            .subagent(theirs.id())
            .cancel()
            .await
            .unwrap_err()
            .code,
        Code::NotFound
    );
    assert_eq!(
        &*second.run(task([])).await.unwrap().setup.model,
        "second/model"
    );
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_queued_tasks_do_not_starve_another_tenants_one() {
    let model = ScriptedModel::new();
    let limits = Limits {
        max_conversations: 10_000,
        ..Limits::default()
    };
    let (supervisor, busy) = open(builder(&model).limits(limits).max_concurrent(2)).await;
    let step = || Step::text("fine").after(Duration::from_secs(1));
    for _ in 0..10_000 {
        busy.spawn(task([step()])).await.unwrap();
    }
    let quiet = supervisor.session("quiet").await.unwrap();
    assert_completed(&quiet.run(task([step()])).await.unwrap(), "fine");
    assert!(model.log().requests.len() <= 6);
}

#[tokio::test(start_paused = true)]
async fn run_serves_past_the_record_limit_and_usage_outlives_the_records() {
    let limits = Limits {
        max_conversations: 1,
        ..Limits::default()
    };
    let (_supervisor, session) = open(builder(&ScriptedModel::new()).limits(limits)).await;
    for _ in 0..5 {
        assert_completed(
            &session.run(task([Step::text("fine")])).await.unwrap(),
            "fine",
        );
    }
    assert_eq!(
        (
            session.list().await.unwrap().len(),
            session.usage().await.unwrap().output
        ),
        (0, 5)
    );
}

#[tokio::test]
async fn a_key_gives_the_same_subagent_and_usage_survives_reopening() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, session) = open(builder(&model).archive(storage.path())).await;
    let keyed = || task([Step::text("fine")]).key("order-88");
    let (first, second) = tokio::try_join!(session.spawn(keyed()), session.spawn(keyed())).unwrap();
    assert_eq!(first.id(), second.id());
    first.join().await.unwrap();
    session.close().await;

    let session = supervisor.session("test").await.unwrap();
    assert_eq!(session.run(keyed()).await.unwrap().id, first.id());
    assert_eq!(
        (
            model.log().requests.len(),
            session.usage().await.unwrap().output
        ),
        (1, 1)
    );
    assert_eq!(session.run(keyed()).await.unwrap().id, first.id());
}

#[tokio::test(start_paused = true)]
async fn an_open_session_is_shared_and_dropping_the_last_handle_or_the_supervisor_stops_its_work() {
    let model = ScriptedModel::new();
    let (supervisor, session) = open(builder(&model)).await;
    session.spawn(task([Step::hang()])).await.unwrap();
    assert_eq!(
        supervisor
            .session("test")
            .await
            .unwrap()
            .list()
            .await
            .unwrap()
            .len(),
        1
    );
    model.until(|log| log.open == 1).await;
    drop(session);
    model.until(|log| log.open == 0).await;
    assert_eq!(
        model.log().requests.len(),
        1,
        "it was stopped, and did not stall"
    );

    let session = supervisor.session("test").await.unwrap();
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    let (joined, ()) = tokio::join!(subagent.join(), async { drop(supervisor) });
    assert_ended(&joined.unwrap(), Reason::Shutdown, "closed");
    session.closed().await;
    assert_eq!(
        session.spawn(task([])).await.unwrap_err().code,
        Code::Closed
    );
}

#[tokio::test(start_paused = true)]
async fn a_tool_learns_its_place_and_its_tenants_value_and_a_missing_one_fails_only_the_call() {
    struct Tenant(&'static str);
    let whoami = tool_fn("whoami", "Says who calls.", |cx, (): ()| async move {
        let place = cx.place();
        Ok(format!(
            "{} {} {:?} {}",
            cx.get::<Tenant>()?.0,
            place.session,
            place.ancestors,
            place.subagent
        ))
    });
    let (supervisor, bare) = open(builder(&ScriptedModel::new()).tool(whoami)).await;
    let acme = supervisor
        .session("a")
        .context(Tenant("acme"))
        .await
        .unwrap();
    let asks = || task(delegating([call("whoami"), Step::text("$RESULT")]));
    assert_completed(&acme.run(asks()).await.unwrap(), "acme a [sub-1] sub-2");
    assert!(
        bare.run(asks())
            .await
            .unwrap()
            .output
            .unwrap()
            .contains("no context value of type")
    );
}

#[tokio::test(start_paused = true)]
async fn the_library_grants_nothing_by_itself_and_refuses_a_grant_that_makes_no_sense() {
    let model = ScriptedModel::new();
    let (supervisor, session) = open(builder(&model)).await;
    let report = session.run(Task::new("worker", "work")).await.unwrap();
    assert_eq!(
        (report.setup.tools.len(), report.setup.withheld_tools.len()),
        (0, 7)
    );
    let unplaced = supervisor.session("a").grant(["read"]).await.unwrap_err();
    let misspelt = supervisor.session("b").grant(["reed"]).await.unwrap_err();
    assert!(
        unplaced.message.contains("needs a workspace") && misspelt.message.contains("\"reed\"")
    );
}

#[tokio::test]
async fn a_subscriber_gets_the_state_and_then_every_event_with_no_gap() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (_supervisor, session) = open(builder(&model).archive(storage.path())).await;
    let (_, mut from_start) = session.subscribe().await.unwrap();
    session
        .spawn(task(delegating([Step::text("fine").when("go")])))
        .await
        .unwrap();
    let (state, mut from_middle) = session.subscribe().await.unwrap();
    model.open("go");
    session.subagent(sub(1)).join().await.unwrap();
    session.close().await;

    let (mut all, mut rest) = (Vec::new(), Vec::new());
    for (events, into) in [(&mut from_start, &mut all), (&mut from_middle, &mut rest)] {
        while let Some(event) = events.recv().await {
            into.push(event.unwrap());
        }
    }
    assert!(all.iter().map(|event| event.seq).eq(1..=all.len() as u64) && all.ends_with(&rest));
    let spawned_later = rest
        .iter()
        .filter(|event| matches!(event.kind, EventKind::Spawned { .. }));
    assert_eq!(state.len() + spawned_later.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn deltas_are_reset_when_a_request_is_retried_and_end_with_their_generation() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let subagent = session
        .spawn(task([Step::text("all fine").once(Fault::Cut).when("go")]))
        .await
        .unwrap();
    let (mut deltas, mut seen) = (subagent.deltas().await.unwrap(), Vec::new());
    model.open("go");
    while let Some(Ok(delta)) = deltas.recv().await {
        seen.push(if delta.reset {
            "RESET".into()
        } else {
            delta.text.to_string()
        });
    }
    assert_eq!(seen, ["all ", "fine", "RESET", "all ", "fine"]);
}

#[tokio::test]
async fn a_drain_lets_turns_finish_and_the_next_process_loses_and_repeats_no_call() {
    let (storage, (count, runs)) = (tempfile::tempdir().unwrap(), counter());
    let (model, count) = (ScriptedModel::new(), Arc::new(count));
    let start = || open(builder(&model).archive(storage.path()).tool(count.clone()));
    let (supervisor, session) = start().await;
    let child = script([
        call("count").when("draining"),
        call("count"),
        Step::text("counted $RESULT"),
    ]);
    let joining = next_event(&session, |kind| *kind == EventKind::Waiting).await;
    session
        .spawn(task([
            Step::spawn([("any", child)]),
            Step::join(),
            Step::text("$OUTPUTS"),
        ]))
        .await
        .unwrap();
    joining.await;
    model.until(|log| log.requests.len() == 3).await;

    tokio::join!(supervisor.drain(Duration::from_secs(600)), async {
        while session
            .subagent(sub(9))
            .steer("anyone?")
            .await
            .unwrap_err()
            .code
            != Code::Closed
        {}
        model.open("draining");
    });
    assert_eq!((runs(), model.log().requests.len()), (1, 3));

    let (_supervisor, session) = start().await;
    assert_eq!(session.continue_interrupted().await.unwrap().len(), 2);
    assert_completed(&session.subagent(sub(1)).join().await.unwrap(), "counted 2");
    assert!(!model.log().requests.iter().any(|scene| {
        scene
            .results()
            .any(|result| result.contains("outcome unknown"))
    }));
}

#[tokio::test(start_paused = true)]
async fn a_drain_gives_up_on_a_turn_that_outlasts_it() {
    let model = ScriptedModel::new();
    let (supervisor, session) = open(builder(&model)).await;
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    model.until(|log| log.open == 1).await;
    let (joined, ()) = tokio::join!(subagent.join(), supervisor.drain(Duration::from_secs(10)));
    assert_ended(&joined.unwrap(), Reason::Shutdown, "");
}

#[tokio::test(start_paused = true)]
async fn the_policy_sees_every_depth_and_a_hook_that_fails_denies_only_that_call() {
    let (count, runs) = counter();
    let hook = |place: subagent::Place, action| async move {
        match action {
            Action::Tool { arguments, .. } if place.ancestors.len() == 1 => {
                match arguments.as_str() {
                    r#"{"how":"panic"}"# => testkit::crash("oops"),
                    r#"{"how":"hang"}"# => pending().await,
                    r#"{"how":"ask"}"# => Verdict::Ask("May it?".into()),
                    _ => Verdict::Deny("not down here".into()),
                }
            }
            Action::Request { .. } if place.agent.as_ref() == "scout" => {
                Verdict::Deny("no scouts".into())
            }
            _ => Verdict::Allow,
        }
    };
    let (_supervisor, session) =
        open(builder(&ScriptedModel::new()).tool(count).policy(hook)).await;
    for (how, says) in [
        ("deny", "not down here"),
        ("panic", "panicked: oops"),
        ("hang", "no verdict"),
        ("ask", "nobody to ask"),
    ] {
        let steps = delegating([
            Step::call("count", json!({"how": how})),
            Step::text("$RESULT"),
        ]);
        let report = session.run(task(steps)).await.unwrap();
        assert!(report.output.as_ref().unwrap().contains(says), "{report:?}");
    }
    assert_eq!(runs(), 0);
    assert_ended(
        &session.run(Task::new("scout", "look")).await.unwrap(),
        Reason::Denied,
        "no scouts",
    );
}

#[tokio::test(start_paused = true)]
async fn a_grandchilds_question_reaches_the_host_and_holds_neither_slot_nor_clock() {
    let (count, runs) = counter();
    let hook = |_, action| async move {
        match action {
            Action::Tool { name, .. } if name == "count" => Verdict::Ask("May it count?".into()),
            _ => Verdict::Allow,
        }
    };
    let limits = Limits {
        max_concurrent_subagents: 1,
        timeout_ms: 1000,
        ..Limits::default()
    };
    let (_supervisor, session) = open(
        builder(&ScriptedModel::new())
            .tool(count)
            .policy(hook)
            .limits(limits),
    )
    .await;
    let mut approvals = session.approvals();
    let top = session
        .spawn(task(delegating(delegating([
            call("count"),
            call("count"),
            Step::text("$RESULT"),
        ]))))
        .await
        .unwrap();

    let first = approvals.recv().await.unwrap();
    assert_eq!(
        (first.place.subagent, first.question.as_str()),
        (sub(3), "May it count?")
    );
    tokio::time::advance(Duration::from_secs(3600)).await;
    assert_completed(
        &session.run(task([Step::text("meanwhile")])).await.unwrap(),
        "meanwhile",
    );
    assert_eq!(
        session.subagent(sub(3)).info().await.unwrap().phase,
        Phase::Waiting
    );
    first.answer(true);
    drop(approvals.recv().await);
    assert_completed(
        &top.join().await.unwrap(),
        "The host denied this call: it was not approved",
    );
    assert_eq!(runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_never_returns_meets_the_deadline() {
    let never = tool_fn("never", "Hangs.", |_, (): ()| pending::<Result<(), _>>());
    let (_supervisor, session) = open(builder(&ScriptedModel::new()).tool(never)).await;
    assert_ended(
        &session.run(task([call("never")])).await.unwrap(),
        Reason::Deadline,
        "working time",
    );
}

#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
struct Verdicts {
    late: bool,
}

#[tokio::test(start_paused = true)]
async fn a_typed_result_is_valid_after_at_most_two_corrections() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let answers = |last| {
        task(["It is late.", r#"{"late": "yes"}"#, last].map(Step::text)).output::<Verdicts>()
    };

    let report = session
        .run(answers("```json\n{\"late\": true}\n```"))
        .await
        .unwrap();
    assert_completed(&report, r#"{"late": true}"#);
    assert_eq!(report.value(), Ok(Verdicts { late: true }));
    let last = model.log().requests.pop().unwrap();
    assert!(
        last.system.contains("\"late\"") && last.user_messages().last().unwrap().contains("/late")
    );

    let report = session.run(answers("{}")).await.unwrap();
    assert_ended(
        &report,
        Reason::InvalidOutput,
        "\"late\" is a required property",
    );
    assert!(report.value::<Verdicts>().is_err());

    let refusal = session
        .spawn(task([]).output_schema(json!({"type": "nonsense"})))
        .await
        .unwrap_err();
    assert!(refusal.code == Code::InvalidRequest && refusal.message.contains("schema"));
}

/// A host's own actor, which reports the children that end.
struct Host(mpsc::UnboundedSender<ractor::ActorCell>);

struct Nothing;
#[cfg(feature = "cluster")]
impl ractor::Message for Nothing {}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Host {
    type Msg = Nothing;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Nothing>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Nothing>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        if let SupervisionEvent::ActorTerminated(child, ..) = event {
            self.0.send(child)?;
        }
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_linked_supervisor_reports_to_the_hosts_actor_and_dies_with_it() {
    let (model, (ends, mut ended)) = (ScriptedModel::new(), mpsc::unbounded_channel());
    let host = Actor::spawn(None, Host(ends), ()).await.unwrap().0;
    let first = builder(&model).link(host.get_cell()).start().await.unwrap();
    first.shutdown().await;
    assert_eq!(ended.recv().await, Some(first.actor()));

    let (second, session) = open(builder(&model).link(host.get_cell())).await;
    session
        .spawn(task(delegating([Step::hang()])))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 3).await;
    host.stop(None);
    session.closed().await;
    model.until(|log| log.open == 0).await;
    assert_eq!(
        (
            second.session("later").await.unwrap_err().code,
            model.log().requests.len()
        ),
        (Code::Closed, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_outlives_the_last_handle_and_frees_slots_for_an_approved_call() {
    let (model, (count, runs)) = (ScriptedModel::new(), counter());
    let hook = |place: subagent::Place, action| async move {
        match action {
            Action::Tool { .. } if place.subagent == sub(1) => Verdict::Ask("May it?".into()),
            _ => Verdict::Allow,
        }
    };
    let (supervisor, session) =
        open(builder(&model).tool(count).policy(hook).max_concurrent(1)).await;
    let mut approvals = session.approvals();
    session.spawn(task([call("count")])).await.unwrap();
    let approval = approvals.recv().await.unwrap();
    session
        .spawn(task([call("count").after(Duration::from_secs(5))]))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 2).await;
    approval.answer(true);

    tokio::join!(supervisor.drain(Duration::from_secs(60)), async {
        drop(session)
    });
    assert_eq!((runs(), model.log().requests.len()), (2, 2));
}

#[tokio::test]
async fn running_a_key_again_after_a_crash_continues_its_work() {
    let (model, storage, (count, runs)) = (
        ScriptedModel::new(),
        tempfile::tempdir().unwrap(),
        counter(),
    );
    let (supervisor, session) = open(builder(&model).archive(storage.path()).tool(count)).await;
    let keyed = || task([call("count"), Step::text("fine").when("go")]).key("once");
    session.spawn(keyed()).await.unwrap();
    model.until(|log| log.requests.len() == 2).await;
    session.list().await.unwrap();
    testkit::kill_session(&session).await;

    let session = supervisor.session("test").await.unwrap();
    let (first, second, ()) = tokio::join!(session.run(keyed()), session.run(keyed()), async {
        session.list().await.unwrap();
        model.open("go");
    });
    assert_completed(&first.unwrap(), "fine");
    assert_completed(&second.unwrap(), "fine");
    assert_eq!(runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_fits_the_schema_and_not_the_type_is_invalid() {
    let (_supervisor, session) = open(builder(&ScriptedModel::new())).await;
    let report = session
        .run(task(["4294967296", "7"].map(Step::text)).output::<u32>())
        .await
        .unwrap();
    assert_eq!(report.value(), Ok(7_u32));
}

#[tokio::test]
async fn the_changes_of_one_turn_land_in_call_order_also_around_a_denied_one() {
    let workspace = tempfile::tempdir().unwrap();
    let hook = |_, action| async move {
        match action {
            Action::Tool { name, .. } if name == "write" => Verdict::Ask("May it?".into()),
            Action::Tool { arguments, .. } if arguments.contains("denied") => {
                Verdict::Deny("no".into())
            }
            _ => Verdict::Allow,
        }
    };
    let builder = builder(&ScriptedModel::new())
        .workspace(workspace.path())
        .grant(["edit", "write"]);
    let (_supervisor, session) = open(builder.policy(hook)).await;
    let edit =
        |old: &str, new: &str| json!({"path": "a", "edits": [{"oldText": old, "newText": new}]});
    let step = Step::call("write", json!({"path": "a", "content": "1"}));
    let step = step
        .and_call("edit", edit("1", "denied"))
        .and_call("edit", edit("1", "2"))
        .and_call("edit", edit("2", "3"));
    let mut approvals = session.approvals();
    let subagent = session.spawn(task([step])).await.unwrap();
    approvals.recv().await.unwrap().answer(true);
    subagent.join().await.unwrap();
    assert_eq!(
        std::fs::read_to_string(workspace.path().join("a")).unwrap(),
        "3"
    );
}

#[tokio::test(start_paused = true)]
async fn a_known_key_gives_its_subagent_even_if_the_task_could_not_start_again() {
    let (_supervisor, session) = open(builder(&ScriptedModel::new())).await;
    let first = session.spawn(task([]).key("k")).await.unwrap();
    let again = session.spawn(task([]).model("no/such").key("k")).await;
    assert_eq!(again.unwrap().id(), first.id());
    let other = session.spawn(task([]).model("no/such").key("other")).await;
    assert_eq!(other.unwrap_err().code, Code::UnknownModel);
}

#[tokio::test(start_paused = true)]
async fn the_main_agent_keeps_its_model_until_a_prompt_names_another() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model).model(model.named("cheap/model"))).await;
    for (task, expected) in [
        (Task::main("One.").model("cheap/model"), "cheap/model"),
        (Task::main("Two."), "cheap/model"),
        (
            Task::main("Three.").model("scripted/model"),
            "scripted/model",
        ),
    ] {
        let report = session.prompt(task).await.unwrap().join().await.unwrap();
        assert_eq!(&*report.setup.model, expected);
    }
}

fn with_write(workspace: &std::path::Path) -> subagent::SupervisorBuilder {
    let write = tool_fn("write", "Writes.", |_, _: serde_json::Value| async {
        Ok("written")
    });
    builder(&ScriptedModel::new())
        .workspace(workspace)
        .tool(write)
}

fn two_writes() -> Task {
    let both = call("write").and_call("write", json!({"second": true}));
    task([both, Step::text("$RESULT")])
}

#[tokio::test(start_paused = true)]
async fn a_change_that_queues_behind_a_question_holds_no_slot_either() {
    let workspace = tempfile::tempdir().unwrap();
    let builder = with_write(workspace.path());
    let (_supervisor, session) = open(builder.policy(|_, action| async move {
        match action {
            Action::Tool { arguments, .. } if arguments == "{}" => Verdict::Ask("First?".into()),
            _ => Verdict::Allow,
        }
    }))
    .await;
    let mut approvals = session.approvals();
    let subagent = session.spawn(two_writes()).await.unwrap();
    let first = approvals.recv().await.unwrap();
    tokio::time::sleep(Duration::from_secs(3600)).await;
    assert_eq!(subagent.info().await.unwrap().phase, Phase::Waiting);
    first.answer(true);
    assert_completed(&subagent.join().await.unwrap(), "written");
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_kept_between_the_changes_of_one_reply() {
    let workspace = tempfile::tempdir().unwrap();
    let builder = with_write(workspace.path()).max_concurrent(1);
    let (_supervisor, session) = open(builder.policy(|_, _| async { Verdict::Allow })).await;
    let writer = session.spawn(two_writes());
    let hog = session.spawn(task([Step::text("never").when("never")]));
    let (writer, _hog) = tokio::try_join!(writer, hog).unwrap();
    let report = tokio::time::timeout(Duration::from_secs(60), writer.join()).await;
    assert_completed(&report.unwrap().unwrap(), "written");
}

#[tokio::test(start_paused = true)]
async fn a_tools_child_does_not_wait_for_the_place_of_one_that_has_asked_its_parent() {
    let fan_out = tool_fn("fan_out", "Runs one.", |cx, (): ()| async move {
        Ok(cx.children()?.run(task([Step::text("ran")])).await?.output)
    });
    let any = Agent::new("any", "Does.").tools(["fan_out", "delegate", "subagent", "ask"]);
    let limits = subagent::Limits {
        max_conversations: 2,
        ..Default::default()
    };
    let (_supervisor, session) = open(
        builder(&ScriptedModel::new())
            .tool(fan_out)
            .agent(any)
            .limits(limits),
    )
    .await;
    let asks = script([Step::call("ask", json!({"question": "Well?"}))]);
    let work = session.run(task([Step::delegate([("any", asks)]), call("fan_out")]));
    let report = tokio::time::timeout(std::time::Duration::from_secs(60), work).await;
    assert_completed(&report.unwrap().unwrap(), "done");
}
