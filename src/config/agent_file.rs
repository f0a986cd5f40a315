//! From an agent file to an [`Agent`].
//!
//! A misreading never widens access. What cannot be understood either narrows the agent, with a
//! remark, or keeps it from loading.

use std::path::Path;

use serde_json::Value;

use super::{
    disk::Disk,
    front_matter::{Document, Field, Key},
    spelling::{fold, is_near},
    tool_list,
};
use crate::protocol::{
    ASK_TOOL, Agent, DELEGATION_TOOLS, OnChildFailure, READ_ONLY_TOOLS, Strategy, Thinking,
    names_tool, text::head,
};

const MAX_NAME_BYTES: usize = 128;

/// A file that claims a name, and the agent or the reason why there is none.
pub(super) struct AgentFile {
    pub name: String,
    pub agent: Result<Agent, String>,
}

/// Reads the file at `path`, unless it has gone or is the folder's README.
pub(super) fn read(path: &Path, host_tools: &[String], disk: &mut Disk) -> Option<AgentFile> {
    let stem = path.file_stem()?.to_string_lossy().trim().to_owned();
    let text = match disk.read_markdown(path) {
        Ok(text) => text?,
        Err(cause) => {
            return Some(AgentFile {
                name: stem,
                agent: Err(cause),
            });
        }
    };
    let document = Document::parse(&text);
    if !document.has_front_matter && stem.eq_ignore_ascii_case("readme") {
        return None;
    }
    let claimed = document
        .name()
        .and_then(|name| Some(name.lines().next()?.to_owned()));
    let name = claimed.unwrap_or(stem);
    let mut remarks = Vec::new();
    let agent = parse(&name, &document, host_tools, &mut remarks);
    for remark in remarks {
        disk.report(path, remark);
    }
    Some(AgentFile { name, agent })
}

fn parse(
    name: &str,
    document: &Document,
    host_tools: &[String],
    remarks: &mut Vec<String>,
) -> Result<Agent, String> {
    check_shape(document)?;
    let word = |key| Ok::<_, String>(document.get(key)?.and_then(Field::word));
    let list = |key| document.get(key)?.map(Field::list).transpose();

    if name.len() > MAX_NAME_BYTES || word(Key::Name)?.is_some_and(|n| n.contains(char::is_control))
    {
        return Err(format!(
            "`name` must be one line of at most {MAX_NAME_BYTES} bytes"
        ));
    }
    let description = document.get(Key::Description)?.map(Field::prose);
    let description = description.filter(|text| !text.is_empty());
    let mut agent = Agent::new(name, description.ok_or("`description` is missing")?);
    if !document.body.trim().is_empty() {
        agent.prompt = document.body.trim().into();
    }
    agent.model = word(Key::Model)?;
    agent.locks_model = match word(Key::LockModel)?.map(|it| fold(&it)).as_deref() {
        None | Some("false" | "no") => false,
        Some("true" | "yes") => true,
        Some(_) => return Err("`lockModel` must be `true` or `false`".into()),
    };
    if let Some(field) = document.get(Key::Sampling)? {
        agent.sampling = field.yaml::<Option<_>>()?.unwrap_or_default();
        agent
            .sampling
            .check()
            .map_err(|error| format!("`samplingParams`: {error}"))?;
    }
    agent.thinking = word(Key::Thinking)?.and_then(|level| {
        let level = level.parse::<Thinking>();
        level
            .inspect_err(|error| remarks.push(format!("ignored {error}")))
            .ok()
    });
    agent.skills = list(Key::Skills)?.unwrap_or_default();
    agent.agents = list(Key::Agents)?.filter(|names| names != &["*"]);
    agent.worktree = match word(Key::Isolation)?
        .map(|word| word.to_lowercase())
        .as_deref()
    {
        None | Some("none") => false,
        Some("worktree") => true,
        Some(_) => return Err("`isolation` must be `worktree` or `none`".into()),
    };
    // Other programs put prose and lists of files under this key.
    let is_fork = |field: &Field| {
        field.key == Key::Context && field.word().is_some_and(|it| fold(&it) == "fork")
    };
    agent.fork = document.fields.iter().any(is_fork);
    agent.strategy = strategy(document, remarks)?;
    remarks.extend(
        document
            .fields
            .iter()
            .filter(|it| !is_fork(it))
            .filter_map(near_miss),
    );
    if let Some(field) = document.get(Key::Output)? {
        agent.output = schema(field, remarks)?;
    }

    if let Some(tools) = tools(document, host_tools, remarks)? {
        agent.tools = tools;
    }
    let denied = list(Key::DisallowedTools)?.unwrap_or_default();
    agent.disallowed_tools = tool_list::denied(&denied, host_tools, remarks);
    agent
        .tools
        .retain(|tool| !names_tool(&agent.disallowed_tools, tool));
    if document.fields.iter().any(asks_for_read_only) {
        let reads = READ_ONLY_TOOLS
            .into_iter()
            .chain(DELEGATION_TOOLS)
            .chain([ASK_TOOL]);
        let kept = reads.filter(|tool| {
            names_tool(&agent.tools, tool) && !names_tool(&agent.disallowed_tools, tool)
        });
        agent.tools = kept.map(Into::into).collect();
    }
    Ok(agent)
}

fn strategy(document: &Document, remarks: &mut Vec<String>) -> Result<Strategy, String> {
    let word = |key| Ok::<_, String>(document.get(key)?.and_then(Field::word));
    let restart = document
        .get(Key::Restart)?
        .filter(|field| field.word().is_some());
    let milliseconds = |word: String| {
        let number = word.parse().ok().filter(|ms| *ms > 0);
        number.ok_or("`deadlineMs` must be a whole number of milliseconds above 0")
    };
    Ok(Strategy {
        restart: restart.and_then(|field| {
            let unreadable = "`restart` is not {maxRestarts, windowMs, backoffMs}, and is ignored";
            field
                .yaml()
                .inspect_err(|_| remarks.push(unreadable.into()))
                .ok()
        }),
        on_child_failure: match word(Key::OnChildFailure)?.map(|it| fold(&it)).as_deref() {
            None | Some("continue") => OnChildFailure::Continue,
            Some("cancel") => OnChildFailure::Cancel,
            Some(_) => return Err("`onChildFailure` must be `continue` or `cancel`".into()),
        },
        deadline_ms: word(Key::Deadline)?
            .filter(|it| fold(it) != "none")
            .map(milliseconds)
            .transpose()?,
    })
}

/// A remark on a field that seems meant for a fork or a strategy, and does nothing.
fn near_miss(field: &Field) -> Option<String> {
    let (key, value) = (fold(field.written), fold(&field.word().unwrap_or_default()));
    let meant = match &*key {
        _ if !matches!(field.key, Key::Unknown | Key::Context) => return None,
        _ if key == "fork" || is_near(&key, "context") && value.starts_with("fork") => {
            "context: fork"
        }
        _ if key.starts_with("deadline") || key == "strategy" && value.contains("deadline") => {
            "deadlineMs"
        }
        _ if key.starts_with("onchild")
            || key == "onfailure"
            || key == "strategy" && value.contains("onchild") =>
        {
            "onChildFailure"
        }
        "restarts" | "maxrestarts" => "restart",
        _ => return None,
    };
    Some(format!(
        "`{}` is ignored: did you mean `{meant}`?",
        field.written
    ))
}

fn check_shape(document: &Document) -> Result<(), String> {
    if !document.has_front_matter {
        Err(
            "it must begin with front matter: a `---` line, `description: …` and another `---`"
                .into(),
        )
    } else if document.is_unclosed {
        Err("the front matter has no closing `---` line".into())
    } else if let Some(line) = document.stray {
        Err(format!("`{}` is not `key: value`", head(line.trim(), 80)))
    } else if let Some(line) = document.cut_off_tools() {
        Err(format!(
            "a `---` line ends the front matter before `{}`",
            head(line, 80)
        ))
    } else {
        Ok(())
    }
}

/// The tools that the file asks for, or `None` if it says nothing about tools.
fn tools(
    document: &Document,
    host_tools: &[String],
    remarks: &mut Vec<String>,
) -> Result<Option<Vec<String>>, String> {
    let doubtful = document
        .fields
        .iter()
        .find(|field| field.key == Key::Doubtful);
    let doubt = doubtful.map(|field| format!("`{}` is not understood", field.written));
    let entries = match (document.get(Key::Tools)?, doubt) {
        (None, None) => return Ok(None),
        (None, Some(doubt)) => Err(format!("{doubt} and `tools` is missing")),
        (Some(field), doubt) => {
            remarks.extend(doubt.map(|doubt| doubt + ", and is ignored"));
            match field.word() {
                Some(_) => field.list(),
                None => Err(format!("`{}` has no value", field.written)),
            }
        }
    };
    let entries = entries.unwrap_or_else(|cause| {
        remarks.push(cause + ", so the agent has no tools");
        Vec::new()
    });
    Ok(Some(tool_list::allowed(&entries, host_tools, remarks)))
}

/// Claude Code's `permissionMode: plan`, or `readonly: true`.
fn asks_for_read_only(field: &Field) -> bool {
    let is_on = |value: String| matches!(fold(&value).as_str(), "plan" | "true" | "yes");
    field.key == Key::Mode && field.word().is_some_and(is_on)
}

fn schema(field: &Field, remarks: &mut Vec<String>) -> Result<Option<Value>, String> {
    let schema = match field.yaml()? {
        Value::Null => return Ok(None),
        Value::String(json) if json.trim_start().starts_with('{') => serde_json::from_str(&json)
            .map_err(|error| format!("`output` is not valid JSON: {error}"))?,
        schema @ Value::Object(_) => schema,
        _ => {
            // Other programs name a file here.
            remarks.push("`output` is not a JSON Schema, and is ignored".into());
            return Ok(None);
        }
    };
    jsonschema::validator_for(&schema)
        .map_err(|error| format!("`output` is not a valid JSON Schema: {error}"))?;
    Ok(Some(schema))
}
