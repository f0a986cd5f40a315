//! The `delegate` tool: one child, one call, and its answer as plain text.

use std::fmt::Write;

use serde_json::{Value, json};

use super::fields::Fields;
use crate::protocol::{
    Code, DELEGATE_TOOL, Error, Report, Result, Status, Task, ToolDefinition, notes, text,
};

const DESCRIPTION: &str = "Have an agent do a task, and get its answer. It sees only your \
prompt, so make that complete. Several calls in one reply run in parallel.";

/// What the notes after an output may take, beside a worktree's summary and the paths in them.
const NOTE_BYTES: usize = 300;

/// Small models choose an agent far better with an example, which only a session that `has_scout` can give.
pub fn definition(has_scout: bool) -> ToolDefinition {
    let example = if has_scout { ", such as scout" } else { "" };
    let properties = json!({
        "agent": {"type": "string", "description": format!("A name from the list of agents{example}")},
        "prompt": {"type": "string", "description": "The whole task, with the files that it concerns"},
    });
    ToolDefinition {
        name: DELEGATE_TOOL.into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": properties, "required": ["agent", "prompt"]}),
    }
}

pub fn parse(arguments: Value) -> Result<Task> {
    let mut fields = Fields::new(arguments)?;
    fields.only("`delegate`", &["agent", "prompt"])?;
    // A missing agent is an unknown one, whose error lists the names.
    let agent = fields.text("agent")?.unwrap_or_default();
    Ok(Task::new(agent.trim(), fields.required("prompt")?).labelled_by_prompt())
}

/// What an outside caller is told when its wait has run out.
pub fn call_again(child: &Report, manages_children: bool) -> Error {
    let who = if manages_children {
        &child.id.to_string()
    } else {
        "The agent"
    };
    Code::Active.with(format!(
        "{who} is still at work. To go on waiting for it, call `delegate` again with exactly the \
         same arguments; that starts nothing new."
    ))
}

/// The result of the call, in at most `max_bytes`. Only a child that completed is a success.
///
/// A caller that `manages_children` has the `subagent` tool too, and so a use for the child's id.
pub fn reply(child: &Report, manages_children: bool, max_bytes: usize) -> Result<String> {
    let (id, status) = (child.id, child.status);
    if let Some(question) = child
        .question
        .as_ref()
        .filter(|_| manages_children && !status.has_ended())
    {
        let asks = notes::asks(question);
        return Ok(format!(
            "[No answer yet: {asks}. Steer {id} with your answer, then join it.]"
        ));
    } else if !status.has_ended() {
        return Ok(format!(
            "[No answer yet: a message for you ended the wait. {id} goes on; join or cancel it.]"
        ));
    }
    let mut text = String::new();
    if let Some(reason) = child.reason {
        let who = if manages_children {
            &id.to_string()
        } else {
            "The agent"
        };
        let failure = child.failure.as_deref().unwrap_or_default();
        text = format!("{who} did not complete. Status: {status} ({reason}): {failure}\n");
        text += child
            .output
            .as_ref()
            .map_or("It wrote nothing.", |_| "Its output so far:\n");
    }
    let worktree = child.worktree.as_ref().map_or(String::new(), |worktree| {
        let (branch, path) = (&worktree.branch, worktree.path.display());
        let changes = worktree.changes.as_deref().unwrap_or_default();
        format!("\n\n[Its changes are on the branch {branch} in {path}: {changes}]")
    });
    let file = child.archive_dir.as_ref().map_or(String::new(), |folder| {
        format!(" The whole is in {}", folder.join("result.md").display())
    });
    let room = max_bytes.saturating_sub(text.len() + worktree.len() + file.len() + NOTE_BYTES);
    let output = text::head(child.output.as_deref().unwrap_or_default(), room);
    text += output;
    text += &worktree;

    let (shown, all) = (output.len(), child.output_bytes);
    let _ = match (shown < all, manages_children) {
        (true, true) => write!(
            text,
            "\n\n[Cut at {shown} of {all} bytes. Read on with `result` for {id}, from offset {shown}.]"
        ),
        (true, false) => write!(text, "\n\n[Cut at {shown} of {all} bytes.{file}]"),
        (false, true) if status == Status::Completed => write!(text, "\n\n[{id}]"),
        (false, _) => Ok(()),
    };
    match status {
        Status::Completed => Ok(text),
        _ => Err(Code::NotCompleted.with(text)),
    }
}
