//! Large sessions, many sessions and large archives. All of it is archived.

use std::{fs, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use subagent::{Delegation, Retention, Session, Supervisor, Task};
use tempfile::TempDir;

use crate::{
    Figures, Result, descriptors, heap_kb, median,
    model::{builder, completed},
    timed,
};

async fn start() -> Result<(TempDir, Supervisor)> {
    let storage = tempfile::tempdir()?;
    let supervisor = builder().archive(storage.path()).start().await?;
    Ok((storage, supervisor))
}

/// Does `work` `n` times, 64 at once.
pub async fn many<F: Future<Output = Result<()>>>(
    n: usize,
    work: impl FnMut(usize) -> F,
) -> Result<()> {
    stream::iter(0..n)
        .map(work)
        .buffer_unordered(64)
        .try_collect()
        .await
}

fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}

async fn run_one(session: &Session) -> Result<()> {
    completed(session.run(Task::new("any", "say 100")).await?).map(drop)
}

/// A session of `n` ended subagents with 20 KB of output each, and every action on it.
pub async fn records(n: usize) -> Result<Figures> {
    let (storage, supervisor) = start().await?;
    let (session, before) = (supervisor.session("large").await?, heap_kb());
    many(n, |_| async {
        completed(
            session
                .spawn(Task::new("any", "say 20000"))
                .await?
                .join()
                .await?,
        )
        .map(drop)
    })
    .await?;
    let mut figures = vec![(
        "heap per ended subagent, KB",
        (heap_kb() - before) / n as f64,
    )];
    // A copy of the journal is what a kill would leave: closing compacts it.
    let copy = storage.path().join("killed");
    fs::create_dir(&copy)?;
    fs::copy(
        storage.path().join("large/journal.jsonl"),
        copy.join("journal.jsonl"),
    )?;
    figures.push((
        "open after a kill, ms",
        timed(supervisor.session("killed")).await?.0,
    ));
    let (mut session, mut opens) = (session, Vec::new());
    for _ in 0..5 {
        session.close().await;
        let open;
        (open, session) = timed(supervisor.session("large")).await?;
        opens.push(open);
    }
    figures.extend([
        ("slowest open, ms", slowest(&opens)),
        ("median open, ms", median(opens)),
    ]);

    let (id, new) = (format!("sub-{}", n / 2), format!("sub-{}", n + 1));
    for (figure, arguments) in [
        ("list, ms", json!({"action": "list"})),
        (
            "inspect, ms",
            json!({"action": "inspect", "subagentIds": [id]}),
        ),
        (
            "result, ms",
            json!({"action": "result", "subagentIds": [id]}),
        ),
        (
            "resume, ms",
            json!({"action": "resume", "resumes": [{"subagentId": id, "prompt": "say 1"}]}),
        ),
        (
            "cancel, ms",
            json!({"action": "cancel", "subagentIds": [id]}),
        ),
        (
            "spawn, ms",
            json!({"action": "spawn", "spawns": [{"agent": "any", "label": "one", "prompt": "say 1"}]}),
        ),
        ("join, ms", json!({"action": "join"})),
        (
            "remove, ms",
            json!({"action": "remove", "subagentIds": [new]}),
        ),
    ] {
        let (ms, reply) = timed(session.call(Delegation::Subagent, arguments)).await?;
        assert_eq!(reply["results"][0]["ok"], true, "{figure}");
        figures.push((figure, ms));
    }
    let (snapshot_ms, snapshot) = timed(session.snapshot()).await?;
    figures.extend([
        ("snapshot, ms", snapshot_ms),
        ("restore, ms", timed(session.restore(snapshot)).await?.0),
    ]);
    supervisor.shutdown().await;
    Ok(figures)
}

/// Runs `work` a few times to warm up, and then `n` times, and says what that left behind.
async fn flat<F: Future<Output = Result<()>>>(
    n: usize,
    work: impl Fn(usize) -> F,
) -> Result<Figures> {
    many(500, |index| work(n + index)).await?;
    let (heap, open) = (heap_kb(), descriptors()?);
    let (ms, ()) = timed(many(n, work)).await?;
    Ok(vec![
        ("each, ms", ms / n as f64),
        ("heap growth in all, KB", heap_kb() - heap),
        ("descriptor growth in all", descriptors()? - open),
    ])
}

/// `n` tasks through one session.
pub async fn tasks(n: usize) -> Result<Figures> {
    let (_storage, supervisor) = start().await?;
    let session = supervisor.new_session().await?;
    let figures = flat(n, |_| run_one(&session)).await;
    supervisor.shutdown().await;
    figures
}

/// `n` sessions, each opened for one task and closed.
pub async fn churn(n: usize) -> Result<Figures> {
    let (_storage, supervisor) = start().await?;
    let figures = flat(n, |_| async {
        let session = supervisor.new_session().await?;
        run_one(&session).await?;
        session.close().await;
        Ok(())
    });
    let figures = figures.await;
    supervisor.shutdown().await;
    figures
}

/// `n` open sessions with ten tasks each.
pub async fn side_by_side(n: usize) -> Result<Figures> {
    let (_storage, supervisor) = start().await?;
    let before = heap_kb();
    let sessions =
        futures::future::try_join_all((0..n).map(|_| supervisor.new_session().into_future()))
            .await?;
    let heap = (heap_kb() - before) / n as f64;
    let all = sessions
        .iter()
        .flat_map(|session| (0..10).map(|_| run_one(session)));
    let (ms, _) = timed(futures::future::try_join_all(all)).await?;
    supervisor.shutdown().await;
    Ok(vec![
        ("heap per open session, KB", heap),
        ("each task, ms", ms / (10 * n) as f64),
    ])
}

/// A tree that is 5 deep and has `n` leaves.
pub async fn tree(n: usize) -> Result<Figures> {
    let (_storage, supervisor) = start().await?;
    let session = supervisor.new_session().await?;
    let top = async {
        session
            .spawn(Task::new("any", format!("tree {} 10 10 10", n / 1000)))
            .await?
            .join()
            .await
    };
    let (ms, report) = timed(top).await?;
    completed(report)?;
    let tree = session.tree().await?;
    assert_eq!(
        tree.iter()
            .filter(|info| info.depth == 5 && info.reason.is_none())
            .count(),
        n
    );
    supervisor.shutdown().await;
    Ok(vec![("each subagent, ms", ms / tree.len() as f64)])
}

/// Spawns while a cleanup deletes `n` runs.
pub async fn cleanup(n: usize) -> Result<Figures> {
    let (storage, supervisor) = start().await?;
    let old = supervisor.session("old").await?;
    many(n, |_| run_one(&old)).await?;
    let quiet = spawn_times(&old, |spawns| spawns < 500).await?;
    supervisor.shutdown().await;

    let retention = Retention {
        max_age: Some(Duration::ZERO),
        max_bytes: None,
    };
    let supervisor = builder()
        .archive(storage.path())
        .retention(retention)
        .start()
        .await?;
    let session = supervisor.new_session().await?;
    let (ms, during) = timed(spawn_times(&session, |_| {
        fs::exists(storage.path().join("old")).unwrap_or(false)
    }))
    .await?;
    supervisor.shutdown().await;
    Ok(vec![
        ("each deleted run, ms", ms / n as f64),
        ("slowest spawn before, ms", slowest(&quiet)),
        ("slowest spawn during, ms", slowest(&during)),
        ("median spawn before, ms", median(quiet)),
        ("median spawn during, ms", median(during)),
    ])
}

async fn spawn_times(session: &Session, goes_on: impl Fn(usize) -> bool) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    while goes_on(times.len()) {
        let (ms, subagent) = timed(session.spawn(Task::new("any", "say 100"))).await?;
        subagent.join().await?;
        subagent.remove().await?;
        times.push(ms);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(times)
}

/// `n` forks of a main agent whose history has 400 KB.
pub async fn forks(n: usize) -> Result<Figures> {
    let (storage, supervisor) = start().await?;
    let session = supervisor.session("forks").await?;
    for _ in 0..20 {
        completed(
            session
                .prompt(Task::new("any", "say 20000"))
                .await?
                .join()
                .await?,
        )?;
    }
    session.close().await;
    let (session, before) = (
        supervisor.session("forks").await?,
        bytes_in(storage.path())?,
    );
    let fork = |_| async { completed(session.run(Task::main("say 100").fork()).await?).map(drop) };
    let (ms, ()) = timed(many(n, fork)).await?;
    supervisor.shutdown().await;
    let added = bytes_in(storage.path())? - before;
    Ok(vec![
        ("each fork, ms", ms / n as f64),
        ("disk for each, KB", added as f64 / 1024.0 / n as f64),
    ])
}

fn bytes_in(path: &std::path::Path) -> Result<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?
            .map(|entry| bytes_in(&entry?.path()))
            .sum(),
        false => Ok(path.metadata()?.len()),
    }
}
