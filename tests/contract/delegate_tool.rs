//! The `delegate` tool, and the list of agents that a model chooses from.

use serde_json::json;
use subagent::{
    Agent, Code, Delegation, Limits, Reason, Status, SubagentId, SupervisorBuilder, Task,
    config::{Config, Sources},
    testkit::{Fault, Step, script},
};

use crate::{common::write, rig::*};

/// Adds the agents `only`, which has `delegate`, and `both`, which has `subagent` too.
fn delegators(builder: SupervisorBuilder) -> SupervisorBuilder {
    builder
        .agent(Agent::new("only", "Delegates.").tools(["delegate"]))
        .agent(Agent::new("both", "Manages.").tools(["delegate", "subagent"]))
}

async fn rig(change: impl FnOnce(&mut Limits)) -> Rig {
    Rig::with(|builder| delegators(builder).limits(limits(change))).await
}

fn ask(steps: impl IntoIterator<Item = Step>) -> Step {
    Step::delegate([("only", script(steps))])
}

fn parent(agent: &str, first: Step) -> Task {
    Task::new(agent, script([first, Step::text("$RESULT")]))
}

#[tokio::test(start_paused = true)]
async fn a_three_level_tree_costs_each_parent_two_requests_on_any_number_of_slots() {
    for slots in [1, 4] {
        let rig = rig(|limits| limits.max_concurrent_subagents = slots).await;
        let leaves = [1, 2, 3].map(|n| ("scout", script([slowly(&format!("leaf {n}"), 1)])));
        let middle = script([Step::delegate(leaves), Step::text("<$RESULT>")]);
        let top = parent(
            "only",
            Step::delegate([("only", &middle), ("only", &middle)]),
        );
        let report = rig.spawn(top).await.unwrap().join().await.unwrap();
        assert_eq!(report.output.as_deref(), Some("<leaf 3>"));
        let tree = rig.tree().await.unwrap();
        assert_eq!(tree.len(), 9);
        for info in tree {
            let expected = if info.depth == 3 { 1 } else { 2 };
            assert_eq!(rig.requests(info.id).len(), expected, "{}", info.id);
        }
        assert_eq!(rig.model.log().most_open, slots);
        assert_eq!(rig.replies(id(2)), ["leaf 1", "leaf 2", "leaf 3"]);
    }
}

#[tokio::test(start_paused = true)]
async fn any_other_end_is_an_error_with_the_status_the_failure_and_the_partial_output() {
    let rig = rig(|_| ()).await;
    let cut = script([Step::text("half an ans").always(Fault::Truncate)]);
    let error = rig
        .call(
            Delegation::Delegate,
            json!({"agent": "scout", "prompt": cut}),
        )
        .await
        .unwrap_err();
    assert_eq!(error.code, Code::NotCompleted);
    for part in ["failed (output_limit)", "cut short", "half an ans"] {
        assert_says(&error, part);
    }

    let top = rig
        .spawn(parent("both", ask([Step::hang()])))
        .await
        .unwrap();
    settle().await;
    rig.user().subagent(id(3)).cancel().await.unwrap();
    let told = top.join().await.unwrap().output.unwrap();
    assert_says(
        &told,
        "sub-3 did not complete. Status: cancelled (requested)",
    );
    assert_says(&told, "working");
    let last = rig.last_request(top.id()).messages.last().cloned();
    assert_eq!(json!(last)["results"][0]["isError"], true);
}

#[tokio::test(start_paused = true)]
async fn bad_input_starts_nothing_and_says_how_to_correct_the_call() {
    let rig = rig(|_| ()).await;
    let names = "lead, scout, worker, any, both, only";
    for (arguments, expected, says) in [
        (
            json!({"agent": "scoot", "prompt": "x"}),
            Code::UnknownAgent,
            names,
        ),
        (json!({"prompt": "x"}), Code::UnknownAgent, names),
        (
            json!({"agent": "scout", "prompt": " \n"}),
            Code::InvalidRequest,
            "`prompt`",
        ),
        (
            json!({"agent": "scout", "task": "x"}),
            Code::InvalidRequest,
            "no field `task`",
        ),
    ] {
        let error = rig.call(Delegation::Delegate, arguments).await.unwrap_err();
        assert_eq!(error.code, expected);
        assert_says(error, says);
    }
    assert_eq!(
        (rig.tree().await.unwrap(), rig.model.log().requests.len()),
        (vec![], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn it_is_under_the_limits_on_depth_and_requests() {
    let deep = rig(|limits| limits.max_depth = 1).await;
    let report = deep.run(parent("only", ask([]))).await.unwrap();
    assert_says(report.output.unwrap(), "may be 1 deep");

    let poor = rig(|limits| limits.max_requests = 2).await;
    let report = poor.run(parent("only", ask([]))).await.unwrap();
    assert_eq!(end(&report), (Status::Stopped, Some(Reason::Budget)));
}

#[tokio::test(start_paused = true)]
async fn it_never_runs_into_the_record_limit() {
    for records in [1, 3] {
        let rig = rig(|limits| {
            (limits.max_conversations, limits.max_concurrent_subagents) = (records, 1);
        })
        .await;
        let leaves = || Step::delegate(vec![("scout", script([Step::text("leaf")])); 5]);
        let middle = script([leaves(), leaves(), Step::text("$RESULT")]);
        let wide = || Step::delegate(vec![("only", &middle); 6]);
        let top = Task::new("only", script([wide(), wide(), Step::text("done")]));
        let top = rig.spawn(top).await.unwrap();
        assert_eq!(top.join().await.unwrap().status, Status::Completed);
        assert_eq!(rig.replies(top.id()), ["leaf"; 12]);
        assert_eq!(rig.model.log().requests.len(), 3 + 12 * 13);
        assert!(rig.tree().await.unwrap().len() <= 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_collected_child_stays_until_its_place_is_needed_unless_it_was_resumed() {
    let rig = rig(|limits| limits.max_conversations = 2).await;
    let offer = rig.offer([Delegation::Delegate, Delegation::Subagent]);
    for expected in ["done\n\n[sub-1]", "done\n\n[sub-2]"] {
        let reply = offer.call("delegate", json!({"agent": "scout", "prompt": "x"}));
        assert_eq!(reply.await.unwrap(), expected);
    }
    rig.sub(1).resume("more").await.unwrap();
    rig.sub(1).join().await.unwrap();
    rig.finish([]).await;
    let ids = rig.list().await.unwrap().into_iter().map(|info| info.id);
    assert_eq!(Vec::from_iter(ids), [id(1), id(3)]);
    assert_eq!(code(rig.spawn(task([])).await), Code::Capacity);
}

#[tokio::test(start_paused = true)]
async fn a_steer_ends_the_wait_only_of_a_parent_that_can_join_later() {
    for (agent, first_result) in [("both", "sub-2 goes on"), ("only", "late")] {
        let rig = rig(|limits| limits.max_concurrent_subagents = 1).await;
        // It is steered before its call begins to wait, and again while it waits.
        let first = ask([slowly("late", 10)]).after(2 * SECOND);
        let top = rig.spawn(parent(agent, first)).await.unwrap();
        for _ in 0..2 {
            settle().await;
            top.steer("hurry").await.unwrap();
            settle().await;
        }
        assert_eq!(top.join().await.unwrap().status, Status::Completed);
        assert_says(&rig.replies(top.id())[0], first_result);
        assert_eq!(count(&rig.heard(top.id()), "hurry"), 2);
        assert_eq!(rig.status(2).await, Status::Completed);
    }
    let rig = rig(|_| ()).await;
    let top = rig
        .spawn(parent("both", ask([Step::hang()])))
        .await
        .unwrap();
    settle().await;
    top.steer("hurry").await.unwrap();
    settle().await;
    assert_says(&rig.replies(top.id())[0], "sub-2 goes on");
}

#[tokio::test(start_paused = true)]
async fn a_parent_without_subagent_is_never_told_to_join() {
    let rig = rig(|_| ()).await;
    let top = rig
        .spawn(parent("only", ask([Step::hang()])))
        .await
        .unwrap();
    settle().await;
    top.cancel().await.unwrap();
    top.resume(script([Step::text("again")])).await.unwrap();
    assert_eq!(top.join().await.unwrap().output.as_deref(), Some("again"));
    assert_eq!(rig.requests(top.id()).len(), 2);
    assert_eq!(count(&rig.heard(top.id()), "sub-2"), 0);
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_call_cancels_its_child_unless_the_caller_can_still_reach_that() {
    use Delegation::{Delegate, Subagent};
    for (tools, expected) in [
        (&[Delegate][..], Status::Cancelled),
        (&[Delegate, Subagent], Status::Running),
    ] {
        let rig = rig(|_| ()).await;
        let offer = rig.offer(tools.iter().copied());
        let call = offer.call(
            "delegate",
            json!({"agent": "scout", "prompt": script([Step::hang()])}),
        );
        tokio::time::timeout(SECOND, call).await.unwrap_err();
        settle().await;
        assert_eq!(rig.status(1).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_output_is_cut_and_says_where_to_read_on() {
    let rig = rig(|_| ()).await;
    let long = "é".repeat(5000);
    let offer = rig
        .offer([Delegation::Delegate, Delegation::Subagent])
        .max_bytes(2001);
    let call = json!({"agent": "scout", "prompt": script([Step::text(&long)])});
    let reply = offer.call("delegate", call).await.unwrap();
    let (start, note) = reply.as_str().unwrap().split_once("\n\n").unwrap();
    assert!(start.len() + note.len() < 2001);
    assert_says(note, format!("sub-1, from offset {}", start.len()).as_str());
    let rest =
        rig.item(json!({"action": "result", "subagentIds": ["sub-1"], "offset": start.len()}));
    assert_eq!(
        format!("{start}{}", rest.await["text"].as_str().unwrap()),
        long
    );
}

fn many(count: usize) -> impl FnOnce(SupervisorBuilder) -> SupervisorBuilder {
    move |builder| {
        (0..count).fold(delegators(builder), |builder, n| {
            let description = format!("Knows topic{n}.\n- fake: {}", "Très long. ".repeat(60));
            builder.agent(Agent::new(format!("specialist-number-{n}"), description))
        })
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_request_lists_the_agents_within_8_kb_however_many_there_are() {
    for (agents, listed) in [
        (2, "- specialist-number-1: Knows topic1. - fake"),
        (200, "- specialist-number-199"),
        (200, "- specialist-number-1: Knows topic1."),
        (5000, "more."),
    ] {
        let rig = Rig::with(many(agents)).await;
        rig.run(Task::new("only", "x")).await.unwrap();
        let system = rig.last_request(id(1)).system.clone();
        assert!(system.len() <= 8100, "{agents}: {}", system.len());
        assert_says(&system, listed);
        assert_says(
            &system,
            "- scout: Finds and reads files to answer a question. Changes nothing.\n",
        );
        assert!(!system.contains("\n- fake"));

        let definitions = rig
            .offer([Delegation::Delegate, Delegation::Subagent])
            .definitions()
            .await;
        assert_says(&definitions[0].description, listed);
        assert_eq!(definitions[1], Delegation::Subagent.definition());
        let unknown = rig
            .call(Delegation::Delegate, json!({"agent": "?", "prompt": "x"}))
            .await;
        assert!(unknown.unwrap_err().message.len() <= 8100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_is_shown_only_the_agents_that_it_may_use_and_only_if_it_can_delegate() {
    let narrow = Agent::new("narrow", "Has one helper.")
        .tools(["delegate"])
        .agents(["scout"]);
    let rig = Rig::with(|builder| builder.agent(narrow)).await;
    for (number, agent, lines) in [(1, "narrow", 1), (2, "scout", 0)] {
        rig.run(Task::new(agent, "x")).await.unwrap();
        assert_eq!(
            rig.last_request(id(number)).system.matches("\n- ").count(),
            lines
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_agents_action_comes_in_pages_of_8_kb_and_can_search() {
    let rig = Rig::with(many(200)).await;
    let (mut names, mut offset) = (Vec::new(), json!(0));
    while !offset.is_null() {
        let mut page = rig
            .tool(json!({"action": "agents", "offset": offset}))
            .await;
        assert!(page.to_string().len() <= 8100);
        names.extend(each(&page, "name").as_array().unwrap().clone());
        offset = page["nextOffset"].take();
    }
    assert_eq!(
        names,
        Vec::from_iter(rig.agents().await.iter().map(|it| json!(it.name)))
    );
    let found = rig
        .tool(json!({"action": "agents", "query": "TOPIC123. knows"}))
        .await;
    assert_eq!(each(&found, "name"), json!(["specialist-number-123"]));
}

#[tokio::test]
async fn a_new_agent_is_announced_once_and_leaves_the_cached_prefix_alone() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::load(Sources::default().agent_folder(folder.path())).unwrap();
    let rig = Rig::with(|builder| builder.config(config.clone())).await;
    let lead = rig.spawn(Task::new("lead", "first")).await.unwrap();
    lead.join().await.unwrap();
    rig.prompt(Task::main("first"))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();

    write(
        folder.path().join("agents/critic.md"),
        "---\ndescription: Finds fault\n---\n",
    );
    config.reload().await;
    for _ in 0..2 {
        lead.resume("next").await.unwrap();
        lead.join().await.unwrap();
        rig.prompt(Task::main("next"))
            .await
            .unwrap()
            .join()
            .await
            .unwrap();
    }
    for id in [lead.id(), SubagentId::MAIN] {
        let requests = rig.requests(id);
        assert_eq!(requests[0].system, requests[2].system);
        assert!(requests[2].messages.starts_with(&requests[0].messages));
        assert_eq!(count(&rig.heard(id), "- critic: Finds fault"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_steer_ends_the_wait_for_a_place_too_and_starts_nothing_more() {
    let rig = rig(|limits| limits.max_conversations = 2).await;
    let calls = Step::delegate(vec![("scout", script([slowly("late", 100)])); 3]);
    let top = rig.spawn(parent("both", calls)).await.unwrap();
    settle().await;
    top.steer("stop").await.unwrap();
    settle().await;
    let replies = rig.replies(top.id());
    assert_says(&replies[0], "sub-2 goes on");
    assert_says(&replies[2], "not started");
    assert_eq!(rig.tree().await.unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_outside_call_that_is_repeated_takes_up_its_child_but_two_at_once_do_not_share_one() {
    let rig = rig(|_| ()).await;
    let offer = rig.offer([Delegation::Delegate]);
    let arguments = json!({"agent": "scout", "prompt": script([slowly("late", 25)])});
    let impatient = offer.clone().max_wait(10 * SECOND);
    for _ in 0..2 {
        let error = impatient
            .call("delegate", arguments.clone())
            .await
            .unwrap_err();
        assert_says(error, "call `delegate` again");
    }
    let call = || offer.call("delegate", arguments.clone());
    assert_eq!(
        tokio::join!(call(), call()),
        (Ok("late".into()), Ok("late".into()))
    );
    assert_eq!(rig.tree().await.unwrap().len(), 2);
    call().await.unwrap();
    assert_eq!(rig.tree().await.unwrap().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_spawn_that_is_refused_all_the_same_removes_nothing() {
    let rig = rig(|_| ()).await;
    rig.call(
        Delegation::Delegate,
        json!({"agent": "scout", "prompt": "x"}),
    )
    .await
    .unwrap();
    for _ in 0..32 {
        rig.finish([]).await;
    }
    let spawn = rig.call(
        Delegation::PiSubagent,
        json!({"action": "spawn", "task": "x"}),
    );
    assert_eq!(code(spawn.await), Code::Capacity);
    assert_eq!(rig.tree().await.unwrap().len(), 33);
}
