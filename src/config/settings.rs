//! Settings: their keys, their file, and overrides given as text.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Write},
    path::Path,
};

use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Problem, Sources, disk::Disk, file};
use crate::protocol::{Code, Limits, Result};

const ALIASES: &str = "modelAliases";
const SECTIONS: [&str; 2] = ["runtime", "display"];
const KEYS: [&str; 16] = [
    "runtime.maxConcurrentSubagents",
    "runtime.maxConversations",
    "runtime.maxTasksPerCall",
    "runtime.maxDepth",
    "runtime.timeoutMs",
    "runtime.maxTurns",
    "runtime.maxRequests",
    "runtime.maxTokens",
    "runtime.maxCostUsd",
    "runtime.maxSessionTokens",
    "runtime.maxSessionCostUsd",
    "runtime.completionNotify",
    "runtime.stallTimeoutMs",
    ALIASES,
    "widgetMode",
    "display.widgetMaxRowsPerSection",
];

type Object = Map<String, Value>;

/// The contents of `subagent/settings.json` in the agent folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Settings {
    /// The limits of each session.
    pub runtime: Limits,
    /// Other names for models, such as `sonnet`.
    pub model_aliases: BTreeMap<String, String>,
    /// How much the terminal UI's widget shows.
    pub widget_mode: WidgetMode,
    /// Sizes in the terminal UI.
    pub display: DisplaySettings,
}

/// How much the terminal UI's widget shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WidgetMode {
    /// One line.
    #[default]
    Summary,
    /// A row for each active subagent.
    Progress,
}

/// Sizes in the terminal UI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct DisplaySettings {
    /// The rows that a section of the widget may take. Default: 6.
    pub widget_max_rows_per_section: usize,
}

impl Default for DisplaySettings {
    fn default() -> Self {
        Self {
            widget_max_rows_per_section: 6,
        }
    }
}

impl Settings {
    /// Each key with its value, written as [`Config::save`](super::Config::save) takes it.
    pub fn entries(&self) -> Vec<(&'static str, String)> {
        let all = serde_json::json!(self);
        let text = |key: &str| match key.split('.').fold(&all, |value, name| &value[name]) {
            Value::Null => "none".into(),
            Value::String(text) => text.clone(),
            value => value.to_string(),
        };
        KEYS.into_iter().map(|key| (key, text(key))).collect()
    }

    /// The settings in `object` with `overrides` on top. An error names the key.
    fn from_json(mut object: Object, overrides: &[(String, String)]) -> Result<Self, String> {
        for (key, text) in overrides {
            put(&mut object, key, text)?;
        }
        for name in SECTIONS {
            section(&mut object, name)?;
        }
        let mut all = Value::Object(object);
        for choice in ["/widgetMode", "/runtime/completionNotify"] {
            if let Some(Value::String(word)) = all.pointer_mut(choice) {
                *word = word.trim().to_lowercase();
            }
        }
        let mut settings: Self = file::typed(all)?;
        settings.runtime.check().map_err(|error| error.message)?;
        if settings.display.widget_max_rows_per_section == 0 {
            return Err("display.widgetMaxRowsPerSection must be above 0".into());
        }
        for (alias, model) in &mut settings.model_aliases {
            *model = model.trim().into();
            if model.is_empty() {
                return Err(format!("{ALIASES}.{alias} must name a model"));
            }
        }
        Ok(settings)
    }
}

/// The defaults with the overrides alone, so that a bad override is not blamed on the file.
pub(super) fn overridden(sources: &Sources) -> Result<Settings> {
    Settings::from_json(Object::new(), &sources.overrides).map_err(|e| Code::InvalidRequest.with(e))
}

/// The settings that `sources` give. A blank file is probably being saved, and means `current`.
pub(super) fn read(
    sources: &Sources,
    current: Settings,
    disk: &mut Disk,
) -> Result<Settings, Problem> {
    let Some(path) = sources.settings_file() else {
        return Ok(current);
    };
    let blame = |cause| Problem::new(&path, cause);
    let object = match disk.read(&path).map_err(blame)? {
        Some(text) if text.trim().is_empty() => return Ok(current),
        text => file::parse(&text.unwrap_or_default()).map_err(blame)?,
    };
    for key in unknown_keys(&object) {
        disk.report(&path, format!("{key} is not a setting, and is ignored"));
    }
    Settings::from_json(object, &sources.overrides).map_err(blame)
}

/// Writes one setting to the file, and drops the overrides that would hide it.
pub(super) fn save(sources: &mut Sources, key: &str, text: &str) -> Result<()> {
    let invalid = |cause| Code::InvalidRequest.with(cause);
    Settings::from_json(Object::new(), &[(key.into(), text.into())]).map_err(invalid)?;
    let path = (sources.settings_file())
        .ok_or_else(|| invalid("there is no agent folder to save settings in".into()))?;

    let mut overrides = sources.overrides.clone();
    overrides.retain(|(other, _)| !overlap(key, other));
    let update = || -> Result<(), Box<dyn std::error::Error>> {
        // A linked file stays linked.
        let path = fs::canonicalize(&path).unwrap_or_else(|_| path.clone());
        let dir = path.parent().unwrap_or(&path);
        fs::create_dir_all(dir)?;
        // Keeps another process's save from coming between the read and the write.
        let lock = fs::File::open(dir)?;
        lock.lock()?;
        let old = file::text(&path)?.unwrap_or_default();
        let mut object = file::parse(&old)?;
        put(&mut object, key, text)?;
        Settings::from_json(object.clone(), &overrides)?;
        let document = CstRootNode::parse(&old, &file::JSON)?;
        amend(&document.object_value_or_set(), &object);
        Ok(replace(&path, dir, &document.to_string())?)
    };
    update().map_err(|cause| invalid(format!("{}: {cause}; nothing was saved", path.display())))?;
    sources.overrides = overrides;
    Ok(())
}

/// Whether the keys are the same, or one is part of the other.
fn overlap(a: &str, b: &str) -> bool {
    a == b || (a == ALIASES && b.starts_with(a)) || (b == ALIASES && a.starts_with(b))
}

fn replace(path: &Path, dir: &Path, text: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    writeln!(file, "{}", text.trim_end())?;
    if let Ok(old) = fs::metadata(path) {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

/// Makes `node` say what `wanted` does, and leaves the rest as it is: order, layout and comments.
fn amend(node: &CstObject, wanted: &Object) {
    // Of two fields with one name, the last is the one that is read.
    let mut kept = BTreeSet::new();
    for field in node.properties().into_iter().rev() {
        let name = field.decoded_name();
        if !name.is_some_and(|name| wanted.contains_key(&name) && kept.insert(name)) {
            field.remove();
        }
    }
    for (name, value) in wanted {
        match (node.get(name), value) {
            (None, _) => drop(node.append(name, as_input(value))),
            (Some(field), Value::Object(wanted)) => amend(&field.object_value_or_set(), wanted),
            (Some(field), _) if field.to_serde_value().as_ref() == Some(value) => {}
            (Some(field), _) => field.set_value(as_input(value)),
        }
    }
}

fn as_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.iter().map(as_input).collect()),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(name, value)| (name.clone(), as_input(value)));
            CstInputValue::Object(fields.collect())
        }
    }
}

/// Sets `key` from text as a person types it. Empty text removes the key.
fn put(object: &mut Object, key: &str, text: &str) -> Result<(), String> {
    let text = text.trim();
    let (object, name) = match key.split_once('.') {
        Some((ALIASES, alias)) => (section(object, ALIASES)?, alias),
        _ if !KEYS.contains(&key) => {
            return Err(format!(
                "`{key}` is not a setting; use one of {}",
                KEYS.join(", ")
            ));
        }
        Some((parent, name)) => (section(object, parent)?, name),
        None => (object, key),
    };
    match text {
        "" => object.remove(name),
        "none" if key.ends_with("Tokens") || key.ends_with("CostUsd") => {
            object.insert(name.into(), Value::Null)
        }
        _ => object.insert(name.into(), text.parse().unwrap_or_else(|_| text.into())),
    };
    Ok(())
}

fn section<'a>(object: &'a mut Object, name: &str) -> Result<&'a mut Object, String> {
    let section = object.entry(name).or_insert_with(|| Object::new().into());
    section
        .as_object_mut()
        .ok_or_else(|| format!("{name} must be an object"))
}

fn unknown_keys(object: &Object) -> Vec<String> {
    let mut unknown = Vec::new();
    for (name, value) in object {
        if SECTIONS.contains(&name.as_str()) {
            let inner = value.as_object().into_iter().flat_map(Map::keys);
            let keys = inner.map(|key| format!("{name}.{key}"));
            unknown.extend(
                keys.filter(|key| !KEYS.contains(&key.as_str()))
                    .map(|key| format!("`{key}`")),
            );
        } else if name.contains('.') {
            unknown.push(format!("`{name}` (nest it, without the dot)"));
        } else if !KEYS.contains(&name.as_str()) && name != "$schema" {
            unknown.push(format!("`{name}`"));
        }
    }
    unknown
}
