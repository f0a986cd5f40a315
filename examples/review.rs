//! A review pipeline that survives being killed: it fetches a change, has a model review each of its files,
//! asks a person, and posts once.
//!
//! ```text
//! cargo run --example review -- DATA          works until it has a question, or is done
//! cargo run --example review -- DATA yes      answers that question, whenever you like
//! ```
//!
//! It takes its model from the usual variables, such as `ANTHROPIC_API_KEY`.

use std::{fs, io::Write, path::PathBuf};

use subagent::{Agent, AgentContext, AgentResult, Code, Supervisor, Task, models::Models};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Review {
    problems: Vec<String>,
}

async fn review(cx: AgentContext, change: u32) -> AgentResult<String> {
    let data = cx.get::<PathBuf>()?;
    // Stands for a call of your code host's API, as the post does.
    let fetch = async { Ok(fs::read_to_string(data.join("files.txt"))?) };
    let files = cx.repeatable_step("fetch", fetch).await?;

    let task = |file| Task::new("reviewer", format!("Review {file}.")).output::<Review>();
    let mut problems = Vec::new();
    for report in cx.map(files.lines().map(task), 8).await? {
        problems.extend(report.value::<Review>()?.problems);
    }

    let question = format!("Post {} problems on change {change}?", problems.len());
    if cx.ask(question).await? != "yes" {
        return Ok("not posted".into());
    }
    let post = async {
        let mut posts = fs::File::options()
            .create(true)
            .append(true)
            .open(data.join("posts.txt"))?;
        Ok(posts.write_all(format!("change {change}: {}\n", problems.join("; ")).as_bytes())?)
    };
    match cx.step("post", post).await {
        Err(error) if error.code == Code::OutcomeUnknown => {
            Ok("cut off while posting: check the change".into())
        }
        posted => Ok(posted.map(|()| "posted".into())?),
    }
}

#[tokio::main]
async fn main() -> AgentResult<()> {
    let mut arguments = std::env::args().skip(1);
    let data = PathBuf::from(arguments.next().ok_or("usage: review DATA [ANSWER]")?);
    let supervisor = Supervisor::builder()
        .models(Models::discover(&data, |name| std::env::var(name).ok())?)
        .agent(Agent::new("reviewer", "Finds the problems in one file.").tools(["read"]))
        .agent_fn(Agent::new("review", "Reviews a change."), review)
        .workspace(".")
        .grant(["read"])
        .archive(data.join("archive"))
        .context(data)
        .start()
        .await?;

    // With a key, this finds the work of any earlier process, and carries it on.
    let session = supervisor.session("reviews").await?;
    let review = session
        .spawn(Task::with_input("review", &17)?.key("change 17"))
        .await?;
    let mut report = review.join().await?;
    if let Some((question, answer)) = report.question.as_ref().zip(arguments.next()) {
        session.answer(question.id, answer).await?;
        report = review.join().await?;
    }
    match &report.question {
        Some(question) => println!("{} Run again with the answer.", question.text),
        None => println!("{}", report.value::<String>()?),
    }
    Ok(supervisor.try_shutdown().await?)
}
