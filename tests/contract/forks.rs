//! Subagents that start from their parent's conversation.

use std::sync::Arc;

use serde_json::{Value, json};
use subagent::{
    Agent, Code, Status, SubagentId, Task, Thinking,
    testkit::{Scene, Step, script},
};

use crate::rig::*;

fn fork(agent: &str, steps: impl IntoIterator<Item = Step>) -> Value {
    json!({"agent": agent, "label": "fork", "prompt": script(steps), "fork": true})
}

fn spawn(spawns: impl IntoIterator<Item = Value>) -> Step {
    delegate(json!({"action": "spawn", "spawns": Vec::from_iter(spawns)}))
}

/// Whether `child` begins with the very messages of `parent`, and then has only its prompt.
fn shares_messages(child: &Scene, parent: &Scene) -> bool {
    let mut pairs = child.messages.iter().zip(&parent.messages);
    child.messages.len() == parent.messages.len() + 1 && pairs.all(|(a, b)| Arc::ptr_eq(a, b))
}

#[tokio::test(start_paused = true)]
async fn a_fork_with_its_parents_agent_begins_as_the_parents_last_request_did() {
    let rig = Rig::new().await;
    let forks = [
        fork("self", [Step::text("one")]),
        fork("any", [Step::text("two")]),
    ];
    let steps = [nap(1), spawn(forks), Step::join(), Step::text("$OUTPUTS")];
    let parent = rig
        .spawn(task(steps).thinking(Thinking::High))
        .await
        .unwrap();
    assert_eq!(parent.join().await.unwrap().output.unwrap(), "one\ntwo");

    let last = rig.requests(parent.id())[1].clone();
    for child in [2, 3].map(|number| rig.last_request(id(number))) {
        assert_eq!(
            (&child.system, &child.tools, child.thinking),
            (&last.system, &last.tools, last.thinking)
        );
        assert!(shares_messages(&child, &last));
        assert_says(child.user_messages().next_back().unwrap(), "You are a fork");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fork_with_another_agent_has_that_ones_prompt_and_tools() {
    let critic = Agent::new("critic", "Criticises.").tools(["read"]).fork();
    let any = Agent::new("any", "Delegates.").tools(["nap", "delegate"]);
    let rig = Rig::with(|builder| builder.agent(critic).agent(any)).await;
    rig.finish([nap(1), Step::delegate([("critic", script([]))])])
        .await;

    let (parent, child) = (rig.requests(id(1))[1].clone(), rig.last_request(id(2)));
    assert!(shares_messages(&child, &parent));
    assert_eq!((&*child.system, child.tools.len()), ("Criticises.", 0));

    let alone = rig
        .run(Task::new("critic", "Nobody has spoken."))
        .await
        .unwrap();
    assert_eq!(rig.last_request(alone.id).messages.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_no_way_around_the_agents_that_its_parent_may_spawn() {
    let narrow = Agent::new("any", "Spawns scouts.")
        .tools(["subagent"])
        .agents(["scout"]);
    let rig = Rig::with(|builder| builder.agent(narrow)).await;
    let report = rig
        .finish([spawn([fork("self", [])]), Step::text("$RESULT")])
        .await;
    assert_says(report.output.unwrap(), "unknown_agent");
}

#[tokio::test(start_paused = true)]
async fn a_host_forks_the_main_agent_at_work_or_at_rest() {
    let rig = Rig::new().await;
    let task = || Task::main(script([Step::text("forked")])).fork();
    assert_eq!(code(rig.spawn(task()).await), Code::InvalidRequest);

    let main = rig
        .prompt(Task::main(script([
            nap(0),
            Step::text("answer").when("go"),
        ])))
        .await
        .unwrap();
    settle().await;
    let early = rig.run(task()).await.unwrap();
    let (child, parent) = (
        rig.last_request(early.id),
        rig.last_request(SubagentId::MAIN),
    );
    assert_eq!(child.messages[..child.messages.len() - 1], parent.messages);

    rig.model.open("go");
    main.join().await.unwrap();
    let late = rig.run(task()).await.unwrap();
    let (child, parent) = (
        rig.last_request(late.id),
        rig.last_request(SubagentId::MAIN),
    );
    assert_eq!(
        (late.status, child.messages.len()),
        (Status::Completed, parent.messages.len() + 2)
    );
    assert_eq!(
        (&child.system, &child.tools),
        (&parent.system, &parent.tools)
    );
}

#[test]
fn the_definition_of_the_subagent_tool_stays_small() {
    let bytes = json!(subagent::Delegation::Subagent.definition())
        .to_string()
        .len();
    assert!(bytes < 2400, "{bytes}");
}
