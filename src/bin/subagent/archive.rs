//! `subagent sessions`, `show` and `prune`.

use std::{io, process::ExitCode, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use subagent::{Archive, ArchivedSession, Info, Message, Part, Status, SubagentId};

use crate::{
    cli::{Common, ShowArgs},
    logging, show, variables,
};

/// How much of each tool result a transcript shows.
const RESULT_LINES: usize = 12;
const RESULT_BYTES: usize = 1000;

pub fn sessions(as_json: bool) -> Result<ExitCode> {
    let storage = variables::storage()?;
    let archive = Archive::new(&storage);
    let entries = archive.sessions();
    let width = entries
        .iter()
        .map(|entry| entry.id.as_str().len())
        .fold(7, usize::max);
    match (as_json, entries.is_empty()) {
        (true, _) => {}
        (false, true) => show::note(format_args!("{} has no sessions", storage.display())),
        (false, false) => show::print(format_args!(
            "{:width$}  {:>7}  {:11}  {:>9}  {:>7}  TASK",
            "SESSION", "AGE", "STATE", "SUBAGENTS", "TOKENS"
        ))?,
    }
    for entry in entries {
        let (id, session) = (&entry.id, archive.session(&entry.id));
        let Ok(session) = session.inspect_err(|error| show::note(format_args!("warning: {error}")))
        else {
            continue;
        };
        let tree = session.tree();
        let state = state(&session, &tree);
        let subagents = tree.iter().filter(|info| info.depth > 0).count();
        let task = tree.first().map_or("", |first| &first.prompt);
        if as_json {
            let modified = entry
                .modified
                .duration_since(SystemTime::UNIX_EPOCH)?
                .as_millis() as u64;
            show::print_json(
                &json!({"id": id, "modifiedAt": modified, "state": state, "subagents": subagents, "usage": session.usage(), "task": task}),
            )?;
        } else {
            let age =
                show::duration(entry.modified.elapsed().unwrap_or_default().as_millis() as u64);
            let tokens = show::count(session.usage().tokens());
            let task = show::one_line(task, 40);
            show::print(format_args!(
                "{id:width$}  {age:>7}  {state:11}  {subagents:>9}  {tokens:>7}  {task}"
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn state(session: &ArchivedSession, tree: &[Info]) -> &'static str {
    match session.is_open() {
        true => "open",
        false if tree.iter().any(show::is_cut_off) => "interrupted",
        false => "closed",
    }
}

pub fn show(common: &Common, args: &ShowArgs) -> Result<ExitCode> {
    ensure!(
        args.session.is_none() || common.session.is_none(),
        "name the session once: with --session, or after `show`"
    );
    let archive = Archive::new(variables::storage()?);
    let id = args
        .session
        .clone()
        .or(common.session.clone())
        .or_else(|| Some(archive.sessions().into_iter().next()?.id));
    let id = id.context("there are no sessions")?;
    let session = archive.session(&id)?;
    match (args.subagent, args.result) {
        (subagent, true) => {
            let subagent = subagent.unwrap_or(SubagentId::MAIN);
            match session.output(subagent)? {
                Some(output) => show::print(output)?,
                None => show::note(format_args!("{subagent} has no output")),
            }
        }
        (Some(subagent), false) => print_transcript(&session.transcript(subagent)?)?,
        (None, false) => print_tree(&id, &session)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print_tree(id: &subagent::SessionId, session: &ArchivedSession) -> io::Result<()> {
    let tree = session.tree();
    show::print(format_args!(
        "session {id}: {}, {}\n",
        state(session, &tree),
        show::usage_in_full(&session.usage())
    ))?;
    if tree.is_empty() {
        show::print("no subagents")?;
    }
    show::tree(&tree).iter().try_for_each(show::print)?;
    for info in &tree {
        if let Some(failure) = info
            .failure
            .as_ref()
            .filter(|_| info.status == Status::Failed)
        {
            show::print(format_args!("\n{} failed: {failure}", info.id))?;
        }
        for message in &info.undelivered {
            let message = show::one_line(message, 60);
            show::print(format_args!("\n{} never got: {message}", info.id))?;
        }
        if let Some(worktree) = &info.worktree {
            show::print(format_args!(
                "\n{} has the branch {} in {}",
                info.id,
                worktree.branch,
                worktree.path.display()
            ))?;
        }
    }
    for question in session.questions() {
        show::print(format_args!("\nopen: {}", show::question(&question)))?;
    }
    if !session.is_open() && session.questions().iter().any(|it| it.to.is_none()) {
        show::print(format_args!(
            "\nto answer: subagent --session {id} --continue"
        ))?;
    } else if state(session, &tree) == "interrupted" {
        show::print(format_args!("\n{}", show::how_to_carry_on(id)))?;
    }
    Ok(())
}

fn print_transcript(messages: &[Arc<Message>]) -> io::Result<()> {
    // The tools of the calls that have no result so far.
    let mut open = Vec::new();
    for message in messages {
        match &**message {
            Message::User(text) => print_block("user", text)?,
            Message::Assistant(parts) => {
                for part in parts {
                    match part {
                        Part::Text(text) => print_block("assistant", text)?,
                        Part::Call(call) => {
                            open.push(&call.name);
                            print_block(&format!("calls {}", call.name), &call.arguments)?;
                        }
                        Part::Opaque(_) => {}
                    }
                }
            }
            Message::Results(results) => {
                for (tool, result) in open.drain(..).zip(results) {
                    let verb = if result.is_error { "fails" } else { "returns" };
                    print_block(&format!("{tool} {verb}"), &abridged(&result.content))?;
                }
            }
        }
    }
    match open.is_empty() {
        true => Ok(()),
        false => show::print("(these calls have not all returned)"),
    }
}

/// Indented, so that nothing in a message can pass for the heading of another.
fn print_block(heading: &str, text: &str) -> io::Result<()> {
    show::print(format_args!("{}:", show::one_line(heading, 80)))?;
    text.lines()
        .try_for_each(|line| show::print(format_args!("    {line}")))?;
    show::print("")
}

fn abridged(result: &str) -> String {
    let lines = result.split_inclusive('\n').take(RESULT_LINES);
    let end = RESULT_BYTES.min(lines.map(str::len).sum());
    match result.split_at(result.floor_char_boundary(end)) {
        (all, "") => all.into(),
        (start, rest) => format!("{}\n… {} more bytes", start.trim_end(), rest.len()),
    }
}

pub fn prune() -> Result<ExitCode> {
    let (storage, retention) = (variables::storage()?, variables::retention()?);
    let _log = storage.exists().then(|| logging::start(&storage));
    let pruned = Archive::new(&storage).prune(retention);
    let days = retention
        .max_age
        .map(|age| rounded(age.as_secs_f64() / 86_400.0));
    let mib = retention
        .max_bytes
        .map(|bytes| rounded(bytes as f64 / 1_048_576.0));
    let limits = [
        days.map(|days| show::counted(days, "day")),
        mib.map(|mib| format!("{mib} MiB")),
    ];
    let limits = limits.into_iter().flatten().reduce(|a, b| a + ", " + &b);
    show::print(format_args!(
        "deleted {}{} and {} from {} (limits: {})",
        match pruned.logs {
            0 => String::new(),
            logs => show::counted(logs, "command log") + ", ",
        },
        show::counted(pruned.runs, "run"),
        show::counted(pruned.sessions, "session"),
        storage.display(),
        limits.as_deref().unwrap_or("none")
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
