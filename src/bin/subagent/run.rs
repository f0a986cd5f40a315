//! `subagent run`: one task, to its end.

use std::{
    io::{self, Read},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use subagent::{Report, SessionId, Status, SubagentId, Task, WaitFor};

use crate::{
    cli::{Common, RunArgs},
    host::{self, Host},
    setup::DefaultGrant,
    show,
    signals::Signals,
    variables,
    watch::{Style, Watcher},
};

/// More than any prompt may be, so that the library refuses the excess by name.
const MOST_STDIN: u64 = 2 << 20;

pub async fn main(common: &Common, args: RunArgs) -> Result<ExitCode> {
    ensure!(
        args.task.is_some() || common.carry_on,
        "say what to do: subagent run \"TASK\""
    );
    let task = args
        .task
        .clone()
        .map(|prompt| task(prompt, &args))
        .transpose()?;
    let is_stored = |id: &SessionId| {
        variables::storage()
            .is_ok_and(|storage| storage.join(id.as_str()).try_exists().unwrap_or(true))
    };
    let is_new = !common.session.as_ref().is_some_and(is_stored);
    let host = Host::open(common, DefaultGrant::AllButBash).await?;
    let style = if args.json {
        Style::Json
    } else {
        Style::for_stderr()
    };
    let ran = async {
        let watcher = Watcher::new(&host.session, style).await?;
        let signals = Signals::listen()?;
        let subagents = host.carry_on(common).await?;
        let main = match task {
            Some(task) => Some(host.session.prompt(host.choice.apply(task)).await?),
            None => host.session.continue_main_agent().await?,
        };
        if let Some(main) = &main {
            host::warn_of_withheld_tools(&main.info().await?);
        }
        let ids = if main.is_some() || subagents.is_empty() {
            vec![SubagentId::MAIN]
        } else {
            subagents
        };
        finish(&host, watcher, signals, ids, args.json).await
    };
    let ran = ran.await;
    // A start that failed leaves no empty session behind.
    if ran.is_err() && is_new && host.session.main_agent().info().await.is_err() {
        let _ = host
            .supervisor
            .delete_session(host.session.id().as_str())
            .await;
    }
    host.supervisor.shutdown().await;
    ran
}

fn task(mut prompt: String, args: &RunArgs) -> Result<Task> {
    if prompt == "-" {
        let mut bytes = Vec::new();
        io::stdin()
            .take(MOST_STDIN)
            .read_to_end(&mut bytes)
            .context("stdin")?;
        prompt = encoding_rs::UTF_8.decode(&bytes).0.into();
    }
    let task = match &args.agent {
        Some(agent) => Task::new(agent, prompt),
        None => Task::main(prompt),
    };
    Ok(args
        .timeout
        .map(Duration::from_secs)
        .into_iter()
        .fold(task, Task::timeout))
}

/// Shows progress until `ids` have ended or a signal comes, and then what they came to.
pub async fn finish(
    host: &Host,
    mut watcher: Watcher,
    mut signals: Signals,
    ids: Vec<SubagentId>,
    json: bool,
) -> Result<ExitCode> {
    let user = host.session.user();
    let ended = async {
        tokio::select! {
            joined = user.join(ids.clone(), WaitFor::All, None) => (joined, None),
            code = signals.next() => {
                host.session.stop().await.ok();
                (user.join(ids.clone(), WaitFor::All, None).await, Some(code))
            }
        }
    };
    let (joined, signalled) = match watcher.during(ended).await {
        // Nobody reads the events any more, so the work is stopped: quietly, and not as a success.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::FAILURE),
        ended => ended?,
    };
    let reports = joined?
        .reports
        .into_iter()
        .collect::<Result<Vec<Report>, _>>();
    let reports = reports
        .ok()
        .context("the session has nothing to continue: give a task")?;
    let usage = host.session.usage().await?;
    let worst = reports
        .iter()
        .find(|report| report.status != Status::Completed)
        .unwrap_or(&reports[0]);
    let output = reports
        .iter()
        .filter_map(|report| report.output.clone())
        .reduce(|all, next| all + "\n\n" + &next);

    if json {
        show::print_json(&json!({
            "type": "result", "session": host.session.id(), "status": worst.status, "reason": worst.reason,
            "failure": worst.failure, "output": output, "usage": usage, "worktree": worst.worktree,
        }))?;
    } else {
        output.as_deref().map(print_answer).transpose()?;
        if let Some(failure) = &worst.failure {
            show::note(format_args!("{}: {failure}", show::standing(worst).1));
        }
        for worktree in reports.iter().filter_map(|report| report.worktree.as_ref()) {
            let path = worktree.path.display();
            let changes = worktree.changes.as_deref().unwrap_or_default();
            show::note(format_args!(
                "the branch {} in {path} has the changes:\n{changes}",
                worktree.branch
            ));
        }
        show::note(format_args!("usage: {}", show::usage_in_full(&usage)));
    }
    if signalled.is_some() && host.archived {
        show::note(show::how_to_carry_on(host.session.id()));
    }
    Ok(signalled.unwrap_or(ExitCode::from(u8::from(worst.status != Status::Completed))))
}

/// The answer ends with one line end, whether or not the model wrote one.
fn print_answer(answer: &str) -> io::Result<()> {
    let answer = show::plain(answer);
    show::print(answer.strip_suffix('\n').unwrap_or(&answer))
}
