//! `subagent run`: one task, to its end.

use std::{
    fs::File,
    io::{self, BufRead, IsTerminal, Read},
    path::Path,
    process::ExitCode,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use subagent::{
    Answer, Joined, Media, Report, Session, SessionId, Status, SubagentId, Task, WaitFor,
};

use crate::{
    cli::{Common, RunArgs},
    host::{self, Host},
    setup::{DefaultGrant, Startup},
    show,
    signals::Signals,
    variables,
    watch::{Style, Watcher},
};

/// More than any prompt may be.
const MOST_STDIN: u64 = 2 << 20;
/// More than any attachment may be.
const MOST_ATTACHMENT: u64 = 51 << 20;
/// How long after `--timeout` the process ends even if nobody reads its output.
const LAST_WORDS: Duration = Duration::from_secs(10);
/// How long a pipe may stay silent before the task goes without it. Many programs leave their
/// children a stdin that they never write to.
const SILENT_PIPE: Duration = Duration::from_secs(3);

pub async fn main(common: &Common, args: RunArgs) -> Result<ExitCode> {
    ensure!(
        args.task.is_some() || common.carry_on,
        "say what to do: subagent run \"TASK\""
    );
    ensure!(
        args.task.is_some() || args.agent.is_none(),
        "--agent needs a task: continued work goes on as the agent that it was"
    );
    let deadline =
        (args.timeout).and_then(|it| Instant::now().checked_add(Duration::from_secs(it)));
    let task = args
        .task
        .clone()
        .map(|prompt| task(prompt, &args, deadline))
        .transpose()?;
    let is_stored = |id: &SessionId| {
        variables::storage()
            .is_ok_and(|storage| storage.join(id.as_str()).try_exists().unwrap_or(true))
    };
    let is_new = !common.session.as_ref().is_some_and(is_stored);
    let host = Host::open(
        common,
        Startup::resolve(common, DefaultGrant::AllButBash).await?,
    )
    .await?;
    let style = if args.json {
        Style::Json
    } else {
        Style::for_stderr()
    };
    let ran = async {
        let watcher = Watcher::new(&host.session, style).await?;
        let signals = Signals::listen(&host)?;
        if let Some(deadline) = deadline {
            // A task of its own, since this one may be stuck in a write that nobody reads.
            let (session, supervisor) = (host.session.clone(), host.supervisor.clone());
            tokio::spawn(async move {
                tokio::time::sleep_until(deadline.into()).await;
                session.expire().await.ok();
                tokio::time::sleep(LAST_WORDS).await;
                supervisor.shutdown().await;
                std::process::exit(1)
            });
        }
        host.refuse_if_waiting(common, |it| it.to.is_none()).await?;
        let subagents = host.carry_on(common).await?;
        if task.is_none() && common.thinking.is_some() {
            show::note(
                "warning: continued work keeps its thinking level; give a task to change it",
            );
        }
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
    let is_empty = async || {
        host.session
            .subscribe()
            .await
            .is_ok_and(|(all, _)| all.is_empty())
    };
    if ran.is_err() && is_new && is_empty().await {
        let _ = host
            .supervisor
            .delete_session(host.session.id().as_str())
            .await;
    }
    host.shut_down(ran).await
}

fn task(prompt: String, args: &RunArgs, deadline: Option<Instant>) -> Result<Task> {
    let prompt = match &*prompt {
        "-" => read_stdin(None, deadline)?,
        _ if io::stdin().is_terminal() => prompt,
        _ => match read_stdin(Some(SILENT_PIPE), deadline)? {
            piped if piped.trim().is_empty() => prompt,
            piped => format!("{prompt}\n\n{piped}"),
        },
    };
    let task = match &args.agent {
        Some(agent) => Task::new(agent, prompt),
        None => Task::main(prompt),
    };
    args.attach.iter().try_fold(task, |task, path| {
        let media = attachment(path).with_context(|| format!("--attach {}", path.display()))?;
        Ok(task.attach(media))
    })
}

fn attachment(path: &Path) -> io::Result<Media> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MOST_ATTACHMENT)
        .read_to_end(&mut bytes)?;
    Ok(Media::file(
        &path.file_name().unwrap_or_default().to_string_lossy(),
        bytes,
    ))
}

/// All of stdin, or nothing if it has only white space for longer than `patience`.
fn read_stdin(patience: Option<Duration>, deadline: Option<Instant>) -> Result<String> {
    let ((begun, has_begun), (read, has_read)) = (mpsc::channel::<()>(), mpsc::channel());
    thread::spawn(move || {
        let (mut stdin, mut bytes) = (io::stdin().lock().take(MOST_STDIN), Vec::new());
        let read_all = || {
            while let blank @ [_, ..] = stdin.fill_buf()?
                && blank.trim_ascii().is_empty()
            {
                bytes.extend(blank);
                let length = blank.len();
                stdin.consume(length);
            }
            drop(begun);
            stdin.read_to_end(&mut bytes).map(|_| bytes)
        };
        read.send(read_all())
    });
    if let Some(patience) = patience
        && has_begun.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout)
    {
        show::note(format_args!(
            "warning: nothing came on stdin in {patience:?}, so the task goes without it; \
             `-` as the task waits for it, and </dev/null does not wait at all"
        ));
        return Ok(String::new());
    }
    let left = deadline.map_or(Duration::MAX, |it| {
        it.saturating_duration_since(Instant::now())
    });
    let read = has_read.recv_timeout(left).ok();
    let bytes = read
        .context("stdin was still open when --timeout ran out")?
        .context("stdin")?;
    ensure!(
        (bytes.len() as u64) < MOST_STDIN,
        "stdin has over 2 MiB, and the limit on a prompt is 1 MiB: put the bulk in a file and name it"
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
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
            biased;
            code = signals.next() => {
                host.session.stop().await.ok();
                (user.join(ids.clone(), WaitFor::All, None).await, Some(code))
            }
            joined = join_alone(&user, &ids) => (joined, None),
        }
    };
    let (joined, signalled) = watcher.during(ended).await;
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

    let lost = reports
        .iter()
        .find(|it| it.output.as_ref().map_or(0, String::len) < it.output_bytes);
    if let Some(report) = lost {
        let (id, bytes) = (report.id, report.output_bytes);
        show::note(format_args!(
            "the archive has only the start of the {bytes} bytes that {id} wrote"
        ));
    }
    let succeeded = worst.status == Status::Completed && lost.is_none();

    if json {
        warn_if_unprinted(show::print_json(&json!({
            "type": "result", "session": host.session.id(), "status": worst.status, "reason": worst.reason,
            "failure": worst.failure, "output": output, "usage": usage, "worktree": worst.worktree,
        })));
    } else {
        warn_if_unprinted(output.as_deref().map_or(Ok(()), print_answer));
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
    Ok(signalled.unwrap_or(ExitCode::from(u8::from(!succeeded))))
}

/// Waits for the ends of `ids`. Nobody sits at this command, so it declines their questions.
async fn join_alone(user: &Session, ids: &[SubagentId]) -> subagent::Result<Joined> {
    loop {
        let joined = user.join(ids.iter().copied(), WaitFor::All, None).await?;
        let mut active = joined
            .reports
            .iter()
            .flatten()
            .filter(|it| !it.status.has_ended())
            .peekable();
        if active.peek().is_none() {
            return Ok(joined);
        }
        for question in Vec::from_iter(active.filter_map(|it| it.question.as_ref().map(|it| it.id)))
        {
            match user
                .answer(
                    question,
                    Answer::Deny(
                        "nobody is there to answer, since the task runs unattended".into(),
                    ),
                )
                .await
            {
                Err(error) if error.code != subagent::Code::NotFound => return Err(error),
                _ => {}
            }
        }
    }
}

/// The exit status is the run's, whatever becomes of stdout.
fn warn_if_unprinted(printed: io::Result<()>) {
    if let Some(error) = printed
        .err()
        .filter(|it| it.kind() != io::ErrorKind::BrokenPipe)
    {
        show::note(format_args!(
            "warning: the result could not be written to stdout: {error}"
        ));
    }
}

/// The answer ends with one line end, whether or not the model wrote one.
fn print_answer(answer: &str) -> io::Result<()> {
    let answer = show::plain(answer);
    show::print(answer.strip_suffix('\n').unwrap_or(&answer))
}
