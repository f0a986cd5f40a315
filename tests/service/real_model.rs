//! A real model, for those who start one: `scripts/local-model/serve`, and then
//! `cargo test --test service real_model -- --ignored --nocapture --test-threads 1`.

use subagent::models::{Api, Provider};

use super::*;
use crate::common::{Ran, World, write};

fn server() -> String {
    let port = std::env::var("PORT").unwrap_or("18431".into());
    format!("http://127.0.0.1:{port}")
}

#[tokio::test]
#[ignore = "needs scripts/local-model/serve"]
async fn a_subagent_reads_a_file_and_answers_from_it_on_each_api() {
    let workspace = tempfile::tempdir().unwrap();
    std::fs::write(
        workspace.path().join("notes.txt"),
        "The code word is pineapple.\n",
    )
    .unwrap();
    for (api, path) in [
        (Api::ChatCompletions, "/v1"),
        (Api::Responses, "/v1"),
        (Api::Messages, ""),
    ] {
        let provider = Provider::new("local", api, &(server() + path)).unwrap();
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

/// Runs the program on each task, with a secret word in the file that the task names. Gives how
/// often a subagent at `depth` read the file and the word reached the main agent's answer.
async fn successes(depth: usize, tasks: &[(&str, &str, &str)]) -> usize {
    let mut successes = 0;
    for (task, file, word) in tasks {
        let world = World::new().await;
        write(
            world.workspace.join(file),
            format!("The secret word is {word}.\n"),
        );
        let mut command =
            world.command(&["run", "--json", "--set", "runtime.maxRequests=10", task]);
        let output = command
            .env("OPENAI_BASE_URL", server() + "/v1")
            .output()
            .await
            .unwrap();
        let ran = Ran {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::new(),
        };
        let lines = ran.json_lines();
        let reader = format!("sub-{depth}");
        let calls = lines.iter().filter(|line| line["type"] == "toolStarted");
        let calls = Vec::from_iter(
            calls.map(|it| format!("{} {} {}", it["subagentId"], it["tool"], it["arguments"])),
        );
        let is_deep = lines.iter().any(|line| {
            line["subagentId"] == reader
                && line["parent"] == if depth == 1 { "main" } else { "sub-1" }
        });
        let has_read = lines
            .iter()
            .any(|line| line["subagentId"] == reader && line["isError"] == false);
        let answer = lines.last().unwrap()["output"].to_string();
        let succeeded =
            ran.code == Some(0) && is_deep && has_read && answer.to_lowercase().contains(word);
        println!(
            "{succeeded}: {task}\n    {}\n    {answer}",
            calls.join("\n    ")
        );
        successes += usize::from(succeeded);
    }
    println!("{successes} of {} at depth {depth}", tasks.len());
    successes
}

#[tokio::test]
#[ignore = "needs scripts/local-model/serve"]
async fn the_main_agent_delegates_to_a_child_that_reads_a_file() {
    let tasks = [
        (
            "Dispatch a scout to memo.txt; I want to know the secret word.",
            "memo.txt",
            "walnut",
        ),
        (
            "Which secret word is written in plan.md? Put a scout on it.",
            "plan.md",
            "lantern",
        ),
        (
            "Let a subagent look inside data.txt and tell me the secret word.",
            "data.txt",
            "harbor",
        ),
        (
            "I need the secret word from vault.txt. Let a scout read it for you.",
            "vault.txt",
            "falcon",
        ),
        (
            "Don't read diary.txt yourself; delegate it and give me the secret word.",
            "diary.txt",
            "marble",
        ),
        (
            "Please hand this to the scout agent: read info.txt and say the secret word.",
            "info.txt",
            "cactus",
        ),
        (
            "Tell a worker to read key.txt, then tell me which secret word it found.",
            "key.txt",
            "violin",
        ),
        (
            "Delegate: which secret word does docs/hint.md contain?",
            "docs/hint.md",
            "glacier",
        ),
        (
            "Could one of your scouts look up the secret word? It is in letter.txt.",
            "letter.txt",
            "pepper",
        ),
        (
            "The file box.txt holds a secret word. Have a subagent fetch it.",
            "box.txt",
            "tunnel",
        ),
    ];
    assert!(successes(1, &tasks).await >= 5);
}

#[tokio::test]
#[ignore = "needs scripts/local-model/serve"]
async fn the_word_comes_back_through_two_levels() {
    let tasks = [
        (
            "Delegate to the lead agent with this prompt: Have a scout read memo.txt and report the secret word.",
            "memo.txt",
            "walnut",
        ),
        (
            "Ask a lead to have a scout read plan.md and report the secret word.",
            "plan.md",
            "lantern",
        ),
        (
            "Give the lead this task: \"Delegate to a scout: read data.txt and report the secret word.\"",
            "data.txt",
            "harbor",
        ),
        (
            "Have a lead delegate to a scout, who should read vault.txt and report the secret word.",
            "vault.txt",
            "falcon",
        ),
        (
            "Call delegate with agent lead and prompt \"Have a subagent find the secret word in box.txt\".",
            "box.txt",
            "tunnel",
        ),
    ];
    assert!(successes(2, &tasks).await >= 1);
}

#[tokio::test]
#[ignore = "needs scripts/local-model/serve"]
async fn structured_output_needs_no_second_try() {
    #[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
    struct Capital {
        city: String,
        #[expect(dead_code, reason = "only its shape matters")]
        is_coastal: Option<bool>,
    }
    let provider = Provider::new("local", Api::ChatCompletions, &(server() + "/v1")).unwrap();
    let model = provider
        .model("smol")
        .sampling(subagent::Sampling::new().temperature(0.0).max_tokens(100));
    let (_supervisor, session) = open(Supervisor::builder().model(model)).await;
    for (country, city) in [("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome")] {
        let agent = Agent::new("atlas", "You are a helpful assistant.").tools([""; 0]);
        let task =
            Task::of(agent, format!("What is the capital of {country}?")).output::<Capital>();
        let report = session.run(task).await.unwrap();
        assert_eq!(
            (
                &*report.value::<Capital>().unwrap().city,
                report.activity.model_turns
            ),
            (city, 1)
        );
    }
}
