//! Questions, and agents that are functions. All of it is archived.

use std::time::Duration;

use subagent::{Agent, AgentContext, Supervisor, Task};

use crate::{
    Figures, Result, heap_kb,
    model::{builder, completed},
    sessions::many,
    timed,
};

/// `n` subagents that wait for an answer, with a short history and with one of 100 KB.
pub async fn waiters(n: usize) -> Result<Figures> {
    let mut figures = Vec::new();
    for (name, bytes) in [
        ("heap for each, KB", 0),
        ("the same with 100 KB of history, KB", 100_000),
    ] {
        let storage = tempfile::tempdir()?;
        let supervisor = builder().archive(storage.path()).start().await?;
        let (session, prompt) = (
            supervisor.session("waiters").await?,
            format!("ask {}", "x".repeat(bytes)),
        );
        let before = heap_kb();
        let ask = |_| async {
            Ok(session
                .spawn(Task::new("any", &prompt))
                .await?
                .join()
                .await
                .map(drop)?)
        };
        many(n, ask).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        figures.push((name, (heap_kb() - before) / n as f64));

        let questions = session.questions().await?;
        let answer = |index: usize| {
            let (session, question) = (&session, &questions[index]);
            async move {
                session.answer(question.id, "main").await?;
                completed(session.subagent(question.place.subagent).join().await?).map(drop)
            }
        };
        let (ms, ()) = timed(many(n, answer)).await?;
        figures.push(("each answered and ended, ms", ms / n as f64));
        supervisor.shutdown().await;
    }
    Ok(figures)
}

/// A function that maps over `n` items, 64 at once, and then asks. Its session is closed there, and called again.
pub async fn map(n: usize) -> Result<Figures> {
    run_and_replay(n, |cx, n| async move {
        let tasks = (0..n).map(|item| Task::new("any", format!("say 100 {item}")));
        cx.map(tasks, 64).await?;
        Ok(cx.ask("Done?").await?)
    })
    .await
}

/// The same with `n` steps, one after the other.
pub async fn steps(n: usize) -> Result<Figures> {
    run_and_replay(n, |cx, n| async move {
        for step in 0..n {
            cx.step(step.to_string(), async { Ok(step) }).await?;
        }
        Ok(cx.ask("Done?").await?)
    })
    .await
}

async fn run_and_replay<F>(n: usize, function: fn(AgentContext, usize) -> F) -> Result<Figures>
where
    F: Future<Output = subagent::AgentResult<String>> + Send + 'static,
{
    let storage = tempfile::tempdir()?;
    let builder = builder().limits(subagent::Limits {
        max_conversations: 100,
        ..crate::model::limits()
    });
    let supervisor = builder
        .agent_fn(Agent::new("f", "Works."), function)
        .archive(storage.path())
        .start()
        .await?;
    let task = Task::with_input("f", &n)?.key("once");
    let (session, before) = (supervisor.session("function").await?, heap_kb());
    let (first, report) = timed(async { session.spawn(task.clone()).await?.join().await }).await?;
    let (held, question) = (
        heap_kb() - before,
        report.question.as_ref().ok_or("it has not asked")?.id,
    );
    session.close().await;
    let (again, _) = timed(replay(&supervisor, task, question)).await?;
    supervisor.shutdown().await;
    Ok(vec![
        ("each, ms", first / n as f64),
        ("heap while it asks, KB", held),
        ("reopened and replayed, ms", again),
    ])
}

async fn replay(
    supervisor: &Supervisor,
    task: Task,
    question: subagent::QuestionId,
) -> Result<String> {
    let session = supervisor.session("function").await?;
    session.answer(question, "yes").await?;
    completed(session.run(task).await?)
}
