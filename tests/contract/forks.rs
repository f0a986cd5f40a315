//! Subagents that start from their parent's conversation.

use std::sync::Arc;

use serde_json::{Value, json};
use subagent::{
    Agent, Code, Status, SubagentId, Task, Thinking,
    testkit::{Fault, Scene, Step, script},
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

#[tokio::test(start_paused = true)]
async fn a_subagent_that_is_called_main_gains_nothing_by_forking_itself() {
    let namesake = Agent::new("main", "Only manages.").tools(["subagent"]);
    let rig = Rig::with(|builder| builder.agent(namesake)).await;
    let steps = [spawn([fork("self", [])]), Step::join()];
    rig.run(Task::new("main", script(steps))).await.unwrap();
    assert_eq!(rig.last_request(id(2)).tools, ["subagent"]);
}

#[tokio::test]
async fn a_hosts_fork_has_the_main_agents_directory_and_its_schema_leaves_the_system_prompt_alone()
{
    let workspace = tempfile::tempdir().unwrap();
    crate::common::write(workspace.path().join("inner/number"), "7");
    let rig = Rig::with(|builder| builder.workspace(workspace.path()).grant(["read"])).await;
    rig.prompt(Task::main("Hello.").cwd("inner"))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();

    let steps = [
        Step::call("read", json!({"path": "number"})),
        Step::text("$RESULT"),
    ];
    let report = rig
        .run(Task::main(script(steps)).fork().output::<u8>())
        .await
        .unwrap();
    assert_eq!(report.value::<u8>().unwrap(), 7);
    let child = rig.last_request(report.id);
    assert_eq!(child.system, rig.last_request(SubagentId::MAIN).system);
    assert_says(child.user_messages().next_back().unwrap(), "JSON Schema");
}

#[tokio::test]
async fn a_fork_cannot_write_over_an_edit_from_the_reply_that_made_it() {
    let (workspace, storage) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    crate::common::write(workspace.path().join("a"), "old");
    let rig = Rig::with(|builder| {
        builder
            .workspace(workspace.path())
            .grant(["read", "write"])
            .archive(storage.path())
    })
    .await;
    let write = |content: &str| Step::call("write", json!({"path": "a", "content": content}));
    // The crash has it read its history from the archive.
    let stale = fork("self", [write("the fork's").once(Fault::Panic)]);
    let both =
        write("the parent's").and_call("subagent", json!({"action": "spawn", "spawns": [stale]}));
    rig.finish([Step::call("read", json!({"path": "a"})), both, Step::join()])
        .await;
    assert_eq!(rig.requests(id(2)).len(), 3);
    assert_eq!(
        std::fs::read_to_string(workspace.path().join("a")).unwrap(),
        "the parent's"
    );
}

#[tokio::test(start_paused = true)]
async fn a_summary_keeps_the_forks_own_first_prompt_and_not_its_parents() {
    let rig = Rig::new().await;
    rig.prompt(Task::main("The whole job."))
        .await
        .unwrap()
        .join()
        .await
        .unwrap();
    let fork = rig.spawn(Task::main("One part.").fork()).await.unwrap();
    fork.join().await.unwrap();
    let steps = [nap(0), nap(0), Step::text("done").once(Fault::Overflow)];
    fork.resume(script(steps)).await.unwrap();
    fork.join().await.unwrap();

    let last = rig.last_request(fork.id());
    let heard = Vec::from_iter(last.user_messages());
    assert!(
        heard[0].starts_with("One part.") && heard[2].contains("summary"),
        "{heard:?}"
    );
}

#[test]
fn the_definition_of_the_subagent_tool_stays_small() {
    let bytes = json!(subagent::Delegation::Subagent.definition())
        .to_string()
        .len();
    assert!(bytes < 2400, "{bytes}");
}
