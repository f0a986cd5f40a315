//! What a service does with each request. All of it is archived.

use subagent::{Message, Task, Update, Updates};

use crate::{
    Figures, Result,
    model::{builder, completed},
    sessions::many,
    timed,
};

async fn text_of(mut updates: Updates) -> Result<()> {
    let mut bytes = 0;
    while let Some(update) = updates.recv().await {
        if let Update::Text(delta) = update {
            bytes += delta.text.len();
        }
    }
    Ok((bytes == 4000).then_some(()).ok_or("a stream lost text")?)
}

/// `n` tasks of one session: joined, joined through a guardrail, streamed, and streamed again when all are over.
pub async fn streams(n: usize) -> Result<Figures> {
    let storage = tempfile::tempdir()?;
    let supervisor = builder().archive(storage.path()).start().await?;
    let task = || Task::new("any", "say 4000");
    let guarded = supervisor
        .session("guarded")
        .guardrail(|it| async move { Ok(it.content.map_text(str::to_lowercase)) });
    let mut figures = Vec::new();
    for (name, session) in [
        ("each, joined, ms", supervisor.session("plain").await?),
        ("with a guardrail, ms", guarded.await?),
    ] {
        let join = |_| async { completed(session.spawn(task()).await?.join().await?).map(drop) };
        figures.push((name, timed(many(n, join)).await?.0 / n as f64));
    }

    let session = supervisor.session("streamed").await?;
    let stream = |_| async { text_of(session.spawn(task()).await?.stream(None).await?).await };
    figures.push((
        "each, streamed, ms",
        timed(many(n, stream)).await?.0 / n as f64,
    ));
    let oldest = session.subagent("sub-1".parse()?);
    figures.push((
        "the oldest stream again, ms",
        timed(oldest.stream(None)).await?.0,
    ));
    supervisor.shutdown().await;
    Ok(figures)
}

/// A task with a history of `n` messages of 1 KB.
pub async fn history(n: usize) -> Result<Figures> {
    let storage = tempfile::tempdir()?;
    let supervisor = builder().archive(storage.path()).start().await?;
    let session = supervisor.session("history").await?;
    let turn = [
        Message::user("q".repeat(1000)),
        Message::assistant("a".repeat(1000)),
    ];
    let task = Task::new("any", "say 10").history(turn.into_iter().cycle().take(n));
    let (import, subagent) = timed(session.spawn(task)).await?;
    completed(subagent.join().await?)?;
    let (export, _) = timed(subagent.transcript()).await?;
    supervisor.shutdown().await;
    Ok(vec![
        ("the spawn, ms", import),
        ("the transcript, ms", export),
    ])
}
