//! Three levels of delegation: an editor hands each chapter to a reviewer, who has its claims checked.
//!
//! `cargo run --example delegation` uses the model that your environment names, such as through
//! `ANTHROPIC_API_KEY`, and otherwise a scripted one.

use serde_json::json;
use subagent::{
    Agent, Limits, Supervisor, Task,
    models::Models,
    testkit::{ScriptedModel, Step},
    tool_fn,
};

const BOOK: &str = "Review this book.\n\
    Chapter 1: Rust 1.0 came out in 2015.\n\
    Chapter 2: Erlang was opened up in 2008.";

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Lookup {
    /// A single word, such as a language's name.
    topic: String,
}

#[tokio::main]
async fn main() -> subagent::Result<()> {
    let lookup = tool_fn(
        "lookup",
        "Look a topic up in the encyclopedia.",
        |_, args: Lookup| async move {
            match args.topic.to_lowercase().as_str() {
                "rust" => Ok("Rust 1.0 was released in 2015."),
                "erlang" => Ok("Erlang became open source in 1998."),
                _ => Err("there is no such article".into()),
            }
        },
    );

    // `delegate` among its tools lets an agent delegate. `agents` limits it and all beneath it.
    let editor = Agent::new("editor", "Reviews a book.")
        .prompt("Delegate each chapter to a reviewer, and list what they found.")
        .tools(["delegate"])
        .agents(["reviewer", "checker"]);
    let reviewer = Agent::new("reviewer", "Reviews one chapter.")
        .prompt("Delegate each claim in the chapter to a checker, and report mistakes.")
        .tools(["delegate"])
        .agents(["checker"]);
    let checker =
        Agent::new("checker", "Checks one claim against the encyclopedia.").tools(["lookup"]);

    let supervisor = Supervisor::builder()
        .models(models()?)
        .tool(lookup)
        .agent(editor)
        .agent(reviewer)
        .agent(checker)
        // One budget for the whole tree. A parent that waits gives up its slot, so two are enough.
        .limits(Limits {
            max_concurrent_subagents: 2,
            max_requests: 50,
            ..Limits::default()
        })
        .start()
        .await?;
    let session = supervisor.new_session().await?;

    let report = session
        .spawn(Task::new("editor", BOOK))
        .await?
        .join()
        .await?;
    for info in session.tree().await? {
        println!(
            "{}{} {}: {}",
            "  ".repeat(info.depth - 1),
            info.id,
            info.setup.agent,
            info.status
        );
    }
    println!(
        "\n{}",
        report.output.or(report.info.failure).unwrap_or_default()
    );
    supervisor.shutdown().await;
    Ok(())
}

fn models() -> subagent::Result<Models> {
    let variable = |name: &str| std::env::var(name).ok();
    let models = Models::discover(
        &subagent::config::agent_folder(variable).unwrap_or_default(),
        variable,
    )?;
    if models.default_model().is_ok() {
        return Ok(models);
    }
    println!("No model is configured, so this one is scripted.\n");
    Ok(models.with(ScriptedModel::with(|scene| {
        let prompt = scene.user_messages().next().unwrap_or_default();
        let agent = scene.place.as_ref().map_or("", |place| &place.agent);
        match (agent, scene.results().count()) {
            ("editor", 0) => {
                Step::delegate(prompt.lines().skip(1).map(|chapter| ("reviewer", chapter)))
            }
            ("reviewer", 0) => Step::delegate([("checker", prompt)]),
            ("checker", 0) => Step::call("lookup", json!({"topic": prompt.split(' ').nth(2)})),
            ("checker", _) => Step::text(format!("{prompt} The encyclopedia: $RESULT")),
            _ => Step::text(Vec::from_iter(scene.results()).join("\n")),
        }
    })))
}
