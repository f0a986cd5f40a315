//! What the test kit gives a host for its own tests.

use subagent::{
    Action, Place, Verdict,
    models::{Api, Provider},
    testkit::{Recording, ToolHarness},
};

use super::*;

#[tokio::test]
async fn a_tool_and_a_policy_can_be_called_without_a_supervisor() {
    let note = tool_fn("note", "Notes.", |cx, (): ()| async move {
        let text = format!("{} {}", cx.get::<u8>()?, cx.context::<String>()?);
        cx.blocking(|cx| Ok(std::fs::write(cx.writable("note")?, text)?))
            .await?;
        Ok("Noted.")
    });
    let folder = tempfile::tempdir().unwrap();
    let harness = ToolHarness::new().context(7_u8).task_context("user");
    assert!(
        harness.call(&note, json!({})).await.is_err(),
        "it has no workspace"
    );
    assert_eq!(
        harness
            .workspace(folder.path())
            .call(&note, json!({}))
            .await
            .unwrap(),
        "Noted."
    );
    assert_eq!(stored(folder.path()), "7 user");

    let policy =
        async |place: Place, _: Action| place.context().map_or(Verdict::Allow, Verdict::Deny);
    let action = Action::Request {
        model: "a/b".into(),
    };
    assert_eq!(
        policy(Place::new("any").with_context("no"), action).await,
        Verdict::Deny("no".into())
    );
}

#[tokio::test]
async fn a_recording_replays_a_tree_without_its_server_or_its_key() {
    const KEY: &str = "sk-a-very-secret-key";
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("traffic.jsonl");
    let work = || {
        let children = ["left", "right"].map(|it| ("any", script([call("count"), Step::text(it)])));
        task([
            Step::delegate(children),
            Step::text(format!("Both, and {KEY}.")),
        ])
    };
    let run = async |model: Recording, task: Task| {
        let any = Agent::new("any", "Does.").tools(["count", "delegate"]);
        let (_supervisor, session) = open(
            Supervisor::builder()
                .model(model)
                .agent(any)
                .tool(counter().0),
        )
        .await;
        session.run(task).await.unwrap()
    };
    let server = ScriptedModel::new().serve().await.unwrap();
    let real = Provider::new("real", Api::ChatCompletions, server.base_url())
        .unwrap()
        .key(KEY)
        .model("gpt-4o");
    let recorded = run(Recording::record(&file, real).unwrap(), work()).await;
    drop(server);
    assert!(!stored(folder.path()).contains(KEY));

    let replayed = run(Recording::replay(&file).unwrap(), work()).await;
    assert_completed(&replayed, "Both, and [hidden]************.");
    assert_eq!(
        (replayed.usage.tokens(), &replayed.model),
        (recorded.usage.tokens(), &recorded.model)
    );
    let changed = run(
        Recording::replay(&file).unwrap(),
        work().instructions("Be brief."),
    )
    .await;
    assert_ended(&changed, Reason::ModelError, "the recording has no reply");
}
