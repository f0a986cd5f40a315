//! The `subagent` program. It uses only the library's public API.

mod agents;
mod archive;
mod cli;
mod demo;
mod host;
mod logging;
mod mcp;
mod rpc;
mod run;
mod setup;
mod show;
mod signals;
mod stdio;
mod stress;
mod tui;
mod variables;
mod watch;

use std::{io, process::ExitCode};

use clap::CommandFactory;

use crate::cli::{Cli, Command};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Bad usage or configuration.
const MISUSE: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::read();
    raise_file_limit();
    let ran = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let ran = runtime.block_on(dispatch(cli));
            // A read of stdin, or a tool that was given up on, may still block a thread.
            runtime.shutdown_background();
            ran
        });
    ran.unwrap_or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        _ => {
            show::note(format_args!("subagent: {error:#}"));
            ExitCode::from(MISUSE)
        }
    })
}

async fn dispatch(Cli { command, common }: Cli) -> anyhow::Result<ExitCode> {
    match command {
        None => tui::main(&common).await,
        Some(Command::Demo(args)) => demo::main(args).await,
        Some(Command::Run(args)) => run::main(&common, args).await,
        Some(Command::Rpc(args)) => rpc::main(&common, args).await,
        Some(Command::Mcp { tool }) => mcp::main(&common, &tool).await,
        Some(Command::Agents { json }) => agents::main(&common, json).await,
        Some(Command::Sessions { json }) => archive::sessions(json),
        Some(Command::Show(args)) => archive::show(&common, &args),
        Some(Command::Prune) => archive::prune(),
        Some(Command::Stress(args)) => stress::main(&args),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "subagent", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// Each working subagent holds a socket, and the usual soft limit is 1,024.
fn raise_file_limit() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit
        .current
        .max(limit.maximum.map(|most| most.min(1 << 16)));
    let _ = setrlimit(Resource::Nofile, limit);
}
