//! A real model, for those who start one: `scripts/local-model/serve`, and then
//! `cargo test --test service -- --ignored`.

use subagent::models::{Api, Provider};

use super::*;

#[tokio::test]
#[ignore = "needs scripts/local-model/serve"]
async fn a_subagent_reads_a_file_and_answers_from_it_on_each_api() {
    let workspace = tempfile::tempdir().unwrap();
    std::fs::write(
        workspace.path().join("notes.txt"),
        "The code word is pineapple.\n",
    )
    .unwrap();
    let port = std::env::var("PORT").unwrap_or("18431".into());
    for (api, path) in [
        (Api::ChatCompletions, "/v1"),
        (Api::Responses, "/v1"),
        (Api::Messages, ""),
    ] {
        let provider =
            Provider::new("local", api, &format!("http://127.0.0.1:{port}{path}")).unwrap();
        let reader = Agent::new("reader", "You are a helpful assistant.").tools(["read"]);
        let builder = Supervisor::builder()
            .model(provider.model("smol").max_tokens(200))
            .agent(reader);
        let (_supervisor, session) =
            open(builder.workspace(workspace.path()).grant(["read"])).await;
        let task = Task::new(
            "reader",
            "Read the file notes.txt and tell me the code word.",
        );
        let report = session.run(task).await.unwrap();
        assert_eq!(
            (report.status, report.activity.tool_calls),
            (Status::Completed, 1),
            "{api:?}: {report:?}"
        );
        assert!(
            report.output.as_ref().unwrap().contains("pineapple"),
            "{api:?}: {report:?}"
        );
    }
}
