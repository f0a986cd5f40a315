//! The built-in tools on large inputs, each timed as a whole task.

use std::{env, path::Path, process::Command};

use serde_json::{Value, json};
use subagent::{BUILT_IN_TOOLS, Task};

use crate::{
    Figures, Result, median,
    model::{builder, completed},
    timed,
};

/// The median time of a task that makes this one call.
async fn call(workspace: &Path, tool: &str, arguments: Value) -> Result<f64> {
    let storage = tempfile::tempdir()?;
    let supervisor = builder()
        .workspace(workspace)
        .grant(BUILT_IN_TOOLS)
        .archive(storage.path())
        .start()
        .await?;
    let (session, mut times) = (supervisor.new_session().await?, Vec::new());
    for _ in 0..5 {
        let (ms, report) =
            timed(session.run(Task::new("any", format!("call {tool} {arguments}")))).await?;
        completed(report)?;
        times.push(ms);
    }
    supervisor.shutdown().await;
    Ok(median(times))
}

async fn shell(workspace: &Path, command: &str) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..5 {
        let (ms, output) = timed(async {
            Command::new("bash")
                .args(["-c", command])
                .current_dir(workspace)
                .output()
        })
        .await?;
        assert!(output.stderr.is_empty(), "{output:?}");
        times.push(ms);
    }
    Ok(median(times))
}

/// A command that prints `megabytes`.
pub async fn bash(megabytes: usize) -> Result<Figures> {
    let workspace = tempfile::tempdir()?;
    let command = format!("yes a line of output | head -c {megabytes}000000");
    Ok(vec![
        (
            "`bash`, ms",
            call(workspace.path(), "bash", json!({"command": command})).await?,
        ),
        (
            "the same piped to a file, ms",
            shell(workspace.path(), &format!("{command} | cat > $RANDOM.log")).await?,
        ),
    ])
}

/// Searches this many tenths of the tree, for something rare, so that all of it is read.
pub async fn search(tenths: usize) -> Result<Figures> {
    let workspace = tempfile::tempdir()?;
    let mut folders: Vec<_> = std::fs::read_dir(env::var("BENCH_TREE")?)?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    folders.sort();
    let share = folders
        .iter()
        .enumerate()
        .filter(|(index, _)| index % 10 < tenths)
        .map(|(_, folder)| folder);
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(share)
            .arg(workspace.path())
            .status()?
            .success()
    );
    let (workspace, pattern) = (workspace.path(), r"unsafe impl\S* Quux\w+");
    Ok(vec![
        (
            "`grep`, ms",
            call(workspace, "grep", json!({"pattern": pattern})).await?,
        ),
        (
            "ripgrep, ms",
            shell(
                workspace,
                &format!("rg --hidden --no-require-git '{pattern}' ."),
            )
            .await?,
        ),
        (
            "`find`, ms",
            call(workspace, "find", json!({"pattern": "*.proto"})).await?,
        ),
        (
            "ripgrep --files, ms",
            shell(
                workspace,
                "rg --hidden --no-require-git --files -g '*.proto' .",
            )
            .await?,
        ),
    ])
}
