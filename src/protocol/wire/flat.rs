//! The `pi_subagent` tool: one flat call, two roles, pull only.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Target,
    fields::{Fields, invalid},
    next_offset, present, question, result_page, undelivered,
};
use crate::protocol::{Code, Info, Result, Status, Task, ToolDefinition, WaitFor, text};

/// The most records of a session in which this tool spawns.
pub const MAX_RECORDS: usize = 32;
/// How much of each output `list` shows.
const PREVIEW_BYTES: usize = 240;

const DESCRIPTION: &str = "Delegate a task to a subagent that works in the background. It sees only \
`task`, so make that complete. Actions:
spawn {task,role?,model?,timeoutMs?,maxTurns?}: start one and get its id at once. A scout only reads; a worker also edits
wait {id or ids?,waitFor?,waitMs?}: wait (10 s by default) and get outputs; without ids, for all. Wait again while a status is queued or running
send {id,task}: redirect a running one, or give an ended one a follow-up; it keeps its context
list: all, with short previews
result {id,offset?}: read a long output on from nextOffset
stop {id}: cancel
forget {id}: drop an ended one; at most 32 are kept";

const TIMEOUT_MS: RangeInclusive<u64> = 1000..=600_000;
const MAX_TURNS: RangeInclusive<u64> = 1..=100;
const WAIT_MS: RangeInclusive<u64> = 0..=60_000;

pub fn definition() -> ToolDefinition {
    let text = json!({"type": "string"});
    let within = |range: RangeInclusive<u64>| json!({"type": "integer", "minimum": range.start(), "maximum": range.end()});
    let properties = json!({
        "action": {"type": "string", "enum": ACTIONS.map(|(action, _)| action)},
        "task": text,
        "role": {"type": "string", "enum": ["scout", "worker"]},
        "model": {"type": "string", "description": "provider/id"},
        "timeoutMs": within(TIMEOUT_MS),
        "maxTurns": within(MAX_TURNS),
        "id": text,
        "ids": {"type": "array", "items": text},
        "waitFor": {"type": "string", "enum": ["all", "any"]},
        "waitMs": within(WAIT_MS),
        "offset": {"type": "integer", "minimum": 0},
    });
    ToolDefinition {
        name: "pi_subagent".into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": properties, "required": ["action"]}),
    }
}

const ACTIONS: [(&str, &[&str]); 7] = [
    ("spawn", &["task", "role", "model", "timeoutMs", "maxTurns"]),
    ("send", &["id", "task"]),
    ("wait", &["id", "ids", "waitFor", "waitMs"]),
    ("list", &[]),
    ("result", &["id", "offset"]),
    ("stop", &["id"]),
    ("forget", &["id"]),
];

#[derive(Debug, PartialEq)]
pub enum Call {
    Spawn(Box<Task>),
    Send(Target, String),
    Wait {
        targets: Vec<Target>,
        wait_for: WaitFor,
        wait: Duration,
    },
    List,
    Result(Target, usize),
    Stop(Target),
    Forget(Target),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    Scout,
    Worker,
}

pub fn parse(arguments: Value) -> Result<Call> {
    let mut fields = Fields::new(arguments)?;
    let action = fields.action(&ACTIONS)?;
    let mut target = || fields.required("id").map(Target::new);
    Ok(match action {
        "list" => Call::List,
        "send" => Call::Send(target()?, fields.required("task")?),
        "result" => Call::Result(target()?, fields.number("offset")?.unwrap_or(0) as usize),
        "stop" => Call::Stop(target()?),
        "forget" => Call::Forget(target()?),
        "spawn" => Call::Spawn(task(fields)?.into()),
        _ => Call::Wait {
            targets: match (fields.text("id")?, fields.targets("ids")?) {
                (None, ids) => ids,
                (Some(id), ids) if ids.is_empty() => vec![Target::new(id)],
                _ => return Err(invalid("give `id` or `ids`, not both")),
            },
            wait_for: fields.word("waitFor")?.unwrap_or_default(),
            wait: Duration::from_millis(within(
                "waitMs",
                fields.number("waitMs")?.unwrap_or(10_000),
                WAIT_MS,
            )?),
        },
    })
}

fn task(mut fields: Fields) -> Result<Task> {
    let prompt = fields.required("task")?;
    let model = fields.text("model")?;
    if let Some(model) = model.as_ref().filter(|model| !model.contains('/')) {
        let model = text::head(model, 80);
        return Err(Code::UnknownModel.with(format!("`model` must be provider/id, not {model:?}")));
    }
    let timeout_ms = fields.positive("timeoutMs")?.unwrap_or(300_000);
    let max_turns = fields.positive("maxTurns")?.unwrap_or(32);
    Ok(Task {
        agent: match fields.word("role")? {
            None | Some(Role::Scout) => "scout".into(),
            Some(Role::Worker) => "worker".into(),
        },
        prompt,
        model,
        timeout_ms: Some(within("timeoutMs", timeout_ms, TIMEOUT_MS)?),
        max_turns: Some(within("maxTurns", max_turns, MAX_TURNS)? as u32),
        flat: true,
        ..Task::default()
    }
    .labelled_by_prompt())
}

fn within(name: &str, number: u64, range: RangeInclusive<u64>) -> Result<u64> {
    let (least, most) = (range.start(), range.end());
    let wrong = || {
        invalid(format!(
            "`{name}` must be from {least} to {most}, not {number}"
        ))
    };
    range.contains(&number).then_some(number).ok_or_else(wrong)
}

/// The start of the output so far.
pub fn preview(info: &Info) -> Option<&str> {
    Some(text::head(info.preview.as_deref()?, PREVIEW_BYTES))
}

/// One child, with a page of its output from an offset. Only the page says where to read on.
pub fn paged(info: &Info, offset: usize, text: &str) -> Value {
    let mut child = child(info, None);
    child["output"] = preview(info).into();
    child["result"] = result_page(info, offset, text).into();
    child
}

/// One child, with the start of its output.
pub fn child(info: &Info, output: Option<&str>) -> Value {
    let status = match info.status {
        Status::Cancelled => Status::Stopped,
        status => status,
    };
    let path = |path: PathBuf| path.display().to_string();
    let mut child = present([
        ("id", json!(info.id)),
        ("role", json!(info.setup.agent)),
        ("task", json!(info.prompt)),
        ("status", json!(status)),
        ("turn", info.generation.into()),
        ("model", json!(info.setup.model)),
        ("tools", json!(info.setup.tools)),
        ("resumable", info.resumable.into()),
        (
            "nextOffset",
            output.map_or(Value::Null, |output| next_offset(info, output.len())),
        ),
        ("reason", json!(info.reason)),
        ("error", json!(info.failure)),
        ("question", question(info)),
        ("undelivered", undelivered(info)),
        ("archiveDir", json!(info.archive_dir.clone().map(path))),
        ("artifactsDir", json!(info.artifacts_dir().map(path))),
        ("activity", json!(info.activity)),
    ]);
    child.insert("output".into(), output.into());
    child.into()
}
