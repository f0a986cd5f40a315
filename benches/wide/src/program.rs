//! The program's start-up, and round trips over MCP.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

use crate::{Figures, Result, median};

/// Starts `subagent mcp` `n` times in one storage folder. No model is asked.
pub async fn round_trips(n: usize) -> Result<Figures> {
    let (home, mut starts, mut calls) = (tempfile::tempdir()?, Vec::new(), Vec::new());
    for _ in 0..n {
        let began = Instant::now();
        let mut command = Command::new(env::var("BENCH_PROGRAM")?);
        command
            .arg("mcp")
            .current_dir(home.path())
            .env_clear()
            .env("HOME", home.path())
            .env("ANTHROPIC_API_KEY", "unused");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut stdin = child.stdin.take().ok_or("no stdin")?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no stdout")?).lines();
        let mut ask = |id: usize, method: &str, params: Value| -> Result<()> {
            stdin.write_all(
                format!(
                    "{}\n",
                    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
                )
                .as_bytes(),
            )?;
            let reply = lines.next().ok_or("no reply")??;
            if reply.contains("\"result\"") {
                Ok(())
            } else {
                Err(reply.into())
            }
        };
        ask(
            0,
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "0"}}),
        )?;
        starts.push(began.elapsed().as_secs_f64() * 1e3);
        for id in 1..=20 {
            let began = Instant::now();
            ask(
                id,
                "tools/call",
                json!({"name": "subagent", "arguments": {"action": "list"}}),
            )?;
            calls.push(began.elapsed().as_secs_f64() * 1e3);
        }
        drop(stdin);
        assert!(child.wait()?.success());
    }
    Ok(vec![
        ("start to first reply, ms", median(starts)),
        ("MCP round trip, ms", median(calls)),
    ])
}
