//! `bash`: one command, in a process group that the generation owns.

use std::{future, io, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Command};

use super::capture::Capture;
use crate::tools::{Tool, ToolContext, ToolError, output, process_table::Mark, tool_fn};

const DESCRIPTION: &str = "Run a command in a new bash shell in the working directory, with no \
    stdin. Returns the last 2000 lines or 50 KiB of stdout and stderr when the shell exits. \
    Background jobs (&) run until your task ends; send their output to a file.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    command: String,
    /// Seconds until it is killed (default: no limit)
    timeout: Option<f64>,
}

pub(super) fn tool() -> impl Tool {
    tool_fn("bash", DESCRIPTION, bash)
}

async fn bash(cx: ToolContext, args: Arguments) -> Result<String, ToolError> {
    if args.command.trim().is_empty() {
        return Err("command is empty".into());
    }
    let seconds = args.timeout.unwrap_or(0.0);
    if seconds < 0.0 {
        return Err("timeout is negative; give it in seconds, or leave it out".into());
    }
    let mut deadline = std::pin::pin!(async {
        match Duration::try_from_secs_f64(seconds) {
            Ok(limit) if seconds > 0.0 => tokio::time::sleep(limit).await,
            _ => future::pending().await,
        }
    });

    let start = || {
        let mark = Mark::new();
        let (command, pipe) = command(&cx, &args.command, mark)?;
        io::Result::Ok((cx.environment().processes.spawn(command, mark)?, pipe))
    };
    let (mut job, mut pipe) = start().map_err(|error| match error.kind() {
        io::ErrorKind::ArgumentListTooLong => {
            "command is too long; write it to a file and run that".into()
        }
        _ => format!("cannot start bash in {}: {error}", cx.cwd().display()),
    })?;

    let mut capture = Capture::default();
    let (mut open, mut timed_out) = (true, false);
    let status = loop {
        tokio::select! {
            biased;
            status = job.wait() => break status?,
            () = &mut deadline, if !timed_out => {
                timed_out = true;
                job.kill_and_wait().await;
            }
            more = capture.read(&mut pipe), if open => {
                open = more?;
                capture.make_room(&cx).await?;
            }
        }
    };
    // All that the shell wrote is in the pipe by now. Its end may never come, as a background job
    // can hold it open.
    let pending = rustix::io::ioctl_fionread(&pipe)?;
    let mut rest = (&mut pipe).take(pending);
    while capture.read(&mut rest).await? {}
    // Such a job would block on a full pipe, and die of a closed one.
    job.release(async move { _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await })
        .await;

    let text = capture.finish(&cx).await?;
    let failure = match (status.code(), status.signal()) {
        _ if timed_out => format!("Timed out after {seconds} s, and was killed."),
        (Some(0), _) if text.is_empty() => return Ok(output::with_note(text, "No output.")),
        (Some(0), _) => return Ok(text),
        (Some(code), _) => format!("Exit code {code}."),
        (None, signal) => format!("Killed by signal {}.", signal.unwrap_or_default()),
    };
    Err(output::with_note(text, &failure).into())
}

/// The shell for `script`, and the one pipe that keeps its stdout and stderr in order.
fn command(
    cx: &ToolContext,
    script: &str,
    mark: Option<Mark>,
) -> io::Result<(Command, pipe::Receiver)> {
    let (reader, writer) = io::pipe()?;
    let mut command = Command::new("bash");
    match mark {
        // The first shell only marks itself, and in POSIX mode reads no start-up file.
        Some(mark) => command.args([
            "--posix",
            "-c",
            &format!(r#"{mark}; exec "$BASH" -c -- "$0" bash"#),
            script,
        ]),
        None => command.args(["-c", "--", script]),
    };
    command
        .current_dir(cx.cwd())
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer);
    for name in cx.secrets().variables() {
        command.env_remove(name);
    }
    Ok((command, pipe::Receiver::from_owned_fd(reader.into())?))
}
