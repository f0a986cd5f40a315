//! The `subagent` tool: batches, named agents, recursion.

pub mod reply;

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    Target,
    fields::{Fields, as_word, invalid},
};
use crate::protocol::{Result, SUBAGENT_TOOL, Status, SubagentId, Task, ToolDefinition, WaitFor};

const DESCRIPTION: &str = "Manage background jobs. To hand over a task and get the answer, use \
delegate instead if you have it. A job sees only your prompt, so make that complete. Actions:
spawn {spawns}: start them; returns at once. With fork, one starts from this conversation; agent \"self\" is then a copy of you
join {subagentIds?,waitFor?,waitMs?}: wait and get outputs (default: all uncollected). Join, don't poll
steer {messages}: redirect a running one, or answer its `question`
resume {resumes}: give a joined one a follow-up; it keeps its context
list {statuses?,collected?}
inspect, cancel, remove {subagentIds}
result {subagentIds,offset}: read on from nextOffset
agents {query?,offset?}: details of the agents";

pub fn definition() -> ToolDefinition {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let texts = json!({"type": "array", "items": text});
    let list = |properties: Value, required: &[&str]| {
        let item = json!({"type": "object", "properties": properties, "required": required});
        json!({"type": "array", "items": item})
    };
    let spawn = json!({
        "agent": text, "prompt": text, "label": text, "model": text, "thinking": text,
        "cwd": text, "skills": texts, "timeoutMs": number, "maxTurns": number, "fork": {"type": "boolean"},
    });
    let properties = json!({
        "action": {"type": "string", "enum": ACTIONS.map(|(action, _)| action)},
        "spawns": list(spawn, &["agent", "prompt", "label"]),
        "resumes": list(json!({"subagentId": text, "prompt": text}), &["subagentId", "prompt"]),
        "messages": list(json!({"subagentId": text, "message": text}), &["subagentId", "message"]),
        "subagentIds": texts,
        "waitFor": {"type": "string", "enum": ["all", "any"]},
        "waitMs": number,
        "offset": number,
        "query": text,
        "statuses": texts,
        "collected": {"type": "boolean"},
    });
    ToolDefinition {
        name: SUBAGENT_TOOL.into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": properties, "required": ["action"]}),
    }
}

const ACTIONS: [(&str, &[&str]); 10] = [
    ("agents", &["query", "offset"]),
    ("list", &["statuses", "collected"]),
    ("spawn", &["spawns"]),
    ("resume", &["resumes"]),
    ("steer", &["messages"]),
    ("cancel", &["subagentIds"]),
    ("inspect", &["subagentIds"]),
    ("join", &["subagentIds", "waitFor", "waitMs"]),
    ("result", &["subagentIds", "offset"]),
    ("remove", &["subagentIds"]),
];

/// A call. An item that cannot be read fails alone.
#[derive(Debug, PartialEq)]
pub enum Call {
    Agents {
        query: String,
        offset: usize,
    },
    List {
        statuses: Vec<Status>,
        collected: Option<bool>,
    },
    Spawn(Vec<Result<Task>>),
    Resume(Vec<Addressed>),
    Steer(Vec<Addressed>),
    Cancel(Vec<Target>),
    Inspect(Vec<Target>),
    Join {
        targets: Vec<Target>,
        wait_for: WaitFor,
        wait: Option<Duration>,
    },
    Result {
        target: Target,
        offset: usize,
    },
    Remove(Vec<Target>),
}

/// Text for one subagent.
#[derive(Debug, PartialEq)]
pub struct Addressed {
    pub target: Option<Target>,
    pub text: Result<(SubagentId, String)>,
}

/// Reads a call, and gives its action's name too.
pub fn parse(arguments: Value, max_items: usize) -> Result<(&'static str, Call)> {
    let mut fields = Fields::new(arguments)?;
    let action =
        fields
            .action(&ACTIONS)
            .map_err(|error| match error.message.ends_with("spawns") {
                true => invalid(error.message + ", a list of {agent, prompt, label}"),
                false => error,
            })?;
    let mut batch = |name| match fields.list(name)? {
        items if (1..=max_items).contains(&items.len()) => Ok(items.into_iter()),
        items => Err(invalid(format!(
            "`{name}` must hold 1 to {max_items} items, not {}",
            items.len()
        ))),
    };
    let call = match action {
        "agents" => Call::Agents {
            query: fields.text("query")?.unwrap_or_default(),
            offset: fields.number("offset")?.unwrap_or(0) as usize,
        },
        "spawn" => Call::Spawn(batch("spawns")?.map(task).collect()),
        "resume" => Call::Resume(
            batch("resumes")?
                .map(|item| addressed(item, "prompt"))
                .collect(),
        ),
        "steer" => Call::Steer(
            batch("messages")?
                .map(|item| addressed(item, "message"))
                .collect(),
        ),
        "list" => Call::List {
            statuses: (fields.texts("statuses")?.iter())
                .map(|status| as_word("statuses", status))
                .collect::<Result<_>>()?,
            collected: fields.flag("collected")?,
        },
        "join" => Call::Join {
            targets: fields.targets("subagentIds")?,
            wait_for: fields.word("waitFor")?.unwrap_or_default(),
            wait: fields.number("waitMs")?.map(Duration::from_millis),
        },
        _ => match (action, fields.targets("subagentIds")?) {
            (_, targets) if targets.is_empty() => {
                return Err(invalid(format!("`{action}` needs `subagentIds`")));
            }
            ("cancel", targets) => Call::Cancel(targets),
            ("inspect", targets) => Call::Inspect(targets),
            ("remove", targets) => Call::Remove(targets),
            (_, mut targets) if targets.len() == 1 => Call::Result {
                target: targets.remove(0),
                offset: fields.number("offset")?.unwrap_or(0) as usize,
            },
            _ => return Err(invalid("`result` takes exactly one id in `subagentIds`")),
        },
    };
    Ok((action, call))
}

fn task(item: Value) -> Result<Task> {
    let mut fields = Fields::new(item)?;
    let expected = [
        "agent",
        "prompt",
        "label",
        "model",
        "thinking",
        "cwd",
        "skills",
        "timeoutMs",
        "maxTurns",
        "fork",
    ];
    fields.only("a spawn", &expected)?;
    Ok(Task {
        agent: fields.required("agent")?.trim().into(),
        prompt: fields.required("prompt")?,
        label: Some(fields.required("label")?),
        model: fields.text("model")?,
        thinking: fields.word("thinking")?,
        cwd: fields.text("cwd")?.map(Into::into),
        skills: Some(fields.texts("skills")?).filter(|skills| !skills.is_empty()),
        timeout_ms: fields.positive("timeoutMs")?,
        max_turns: (fields.positive("maxTurns")?).map(|turns| turns.try_into().unwrap_or(u32::MAX)),
        fork: fields.flag("fork")?.unwrap_or_default(),
        is_from_model: true,
        ..Task::default()
    })
}

fn addressed(item: Value, name: &str) -> Addressed {
    let mut target = None;
    let text = Fields::new(item).and_then(|mut fields| {
        let id = fields.required("subagentId").map(Target::new);
        target = id.clone().ok();
        fields.only("this item", &["subagentId", name])?;
        Ok((id?.id(), fields.required(name)?))
    });
    Addressed { target, text }
}
