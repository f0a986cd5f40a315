//! The `subagent` tool: batches, named agents, recursion.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Map, Value, json};

use super::{
    Target,
    fields::{Fields, as_word, invalid},
    next_offset, page, present, result_page, undelivered, unless_empty,
};
use crate::protocol::{
    Agent, DELEGATION_TOOL, Error, Info, Inspection, Report, Result, Status, SubagentId, Task,
    ToolDefinition, WaitFor,
};

const DESCRIPTION: &str = "Delegate to subagents. They run in parallel and see only your prompt, so \
make it complete. Actions:
agents: list the agents to choose from (built in: scout reads, worker edits, lead delegates)
spawn {spawns}: start them; returns at once
join {subagentIds?,waitFor?,waitMs?}: wait and get outputs (default: all uncollected). Join, don't poll
steer {messages}: redirect a running one
resume {resumes}: give a joined one a follow-up; it keeps its context
list {statuses?,collected?}
inspect, cancel, remove {subagentIds}
result {subagentIds,offset}: read on from nextOffset";

pub fn definition() -> ToolDefinition {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let texts = json!({"type": "array", "items": text});
    let list = |properties: Value, required: &[&str]| {
        let item = json!({"type": "object", "properties": properties, "required": required});
        json!({"type": "array", "items": item})
    };
    let spawn = json!({
        "agent": text, "prompt": text, "label": text, "model": text, "thinking": text,
        "cwd": text, "skills": texts, "timeoutMs": number, "maxTurns": number,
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
        "statuses": texts,
        "collected": {"type": "boolean"},
    });
    ToolDefinition {
        name: DELEGATION_TOOL.into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": properties, "required": ["action"]}),
    }
}

const ACTIONS: [(&str, &[&str]); 10] = [
    ("agents", &[]),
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
    Agents,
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
        "agents" => Call::Agents,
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

pub type Item = Map<String, Value>;

pub fn reply(action: &str, results: Vec<Item>, timed_out: bool) -> Value {
    let mut reply = present([("action", action.into()), ("results", results.into())]);
    reply.extend(timed_out.then(|| ("timedOut".into(), true.into())));
    reply.into()
}

pub fn bad(target: Option<&Target>, error: Error) -> Item {
    present([
        ("ok", false.into()),
        ("code", json!(error.code)),
        ("error", error.message.into()),
        ("subagentId", json!(target.map(|target| &target.0))),
    ])
}

pub fn good(info: &Info) -> Item {
    present([
        ("ok", true.into()),
        ("subagentId", json!(info.id)),
        ("label", json!(info.label)),
        ("agent", json!(info.setup.agent)),
        ("generation", info.generation.into()),
        ("initiatedBy", json!(info.initiated_by)),
        ("status", json!(info.status)),
        ("collected", info.collected.into()),
        ("actionHints", json!(info.hints)),
        ("reason", json!(info.reason)),
        ("failure", json!(info.failure)),
        ("undelivered", undelivered(info)),
        ("worktree", json!(info.worktree)),
    ])
}

fn good_with(info: &Info, more: Item) -> Item {
    let mut item = good(info);
    item.extend(more);
    item
}

pub fn agent(agent: &Agent) -> Item {
    let mut item = present([
        ("ok", true.into()),
        ("name", json!(agent.name)),
        ("description", json!(agent.description)),
        ("source", json!(agent.source)),
        ("tools", json!(agent.tools)),
        ("skills", json!(agent.skills)),
    ]);
    item.insert("model".into(), json!(agent.model));
    item.insert("thinking".into(), json!(agent.thinking));
    item
}

pub fn started(info: &Info) -> Item {
    good_with(
        info,
        present([("withheldTools", unless_empty(&info.setup.withheld_tools))]),
    )
}

/// The top level of `subtree`, which is in depth-first order, each with what is beneath it.
pub fn listed(subtree: &[Info], parent: SubagentId, wanted: impl Fn(&Info) -> bool) -> Vec<Item> {
    let mut beneath: BTreeMap<SubagentId, Vec<Value>> = BTreeMap::new();
    let mut items = Vec::new();
    for info in subtree.iter().rev() {
        let mut descendants = beneath.remove(&info.id).unwrap_or_default();
        descendants.reverse();
        if info.parent != parent {
            let mut nested = present([
                ("subagentId", json!(info.id)),
                ("label", json!(info.label)),
                ("agent", json!(info.setup.agent)),
                ("status", json!(info.status)),
            ]);
            nested.insert("descendants".into(), descendants.into());
            beneath.entry(info.parent).or_default().push(nested.into());
        } else if wanted(info) {
            items.push(good_with(
                info,
                present([("descendants", descendants.into())]),
            ));
        }
    }
    items.reverse();
    items
}

pub fn inspected(inspection: &Inspection) -> Item {
    let setup = &inspection.setup;
    let path = |path: &std::path::Path| path.display().to_string();
    let details = present([
        ("phase", json!(inspection.phase)),
        ("model", json!(setup.model)),
        ("thinking", json!(setup.thinking)),
        ("tools", json!(setup.tools)),
        ("skills", json!(setup.skills)),
        ("cwd", path(&inspection.cwd).into()),
        ("timeoutMs", json!(inspection.timeout_ms)),
        ("maxTurns", inspection.max_turns.into()),
        ("prompt", json!(inspection.prompt)),
        ("resumable", inspection.resumable.into()),
        ("activity", json!(inspection.activity)),
        ("subtreeUsage", json!(inspection.subtree_usage)),
        ("latestText", json!(inspection.latest_text)),
        ("lastTools", json!(inspection.last_tools)),
        ("steering", json!(inspection.steering)),
        (
            "archiveDir",
            json!(inspection.archive_dir.as_deref().map(path)),
        ),
        (
            "artifactsDir",
            json!(inspection.artifacts_dir().as_deref().map(path)),
        ),
        ("history", json!(inspection.history)),
    ]);
    good_with(inspection, details)
}

pub fn joined(Report { info, output }: &Report) -> Item {
    let output = output.as_deref().map(page);
    let next = output.map_or(Value::Null, |output| next_offset(info, output.len()));
    let mut item = good_with(info, present([("nextOffset", next)]));
    item.insert("output".into(), output.into());
    item
}

pub fn paged(info: &Info, offset: usize, text: &str) -> Item {
    good_with(info, result_page(info, offset, text))
}

pub fn removed(info: &Info, ids: &[SubagentId]) -> Item {
    good_with(
        info,
        present([("actionHints", json!([])), ("removedIds", json!(ids))]),
    )
}
