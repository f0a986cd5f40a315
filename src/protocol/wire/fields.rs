//! Reading arguments as models really write them.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::protocol::{Code, Error, Result, SubagentId, text};

pub fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.with(message)
}

/// An id as the caller wrote it.
#[derive(Clone, Debug, PartialEq)]
pub struct Target(pub String);

impl Target {
    /// Keeps only as much as a refusal should repeat.
    pub fn new(id: String) -> Self {
        Self(text::head(&id, 80).into())
    }

    /// Text that is no id gets one that no subagent has, and so the same `not_found` as any other.
    pub fn id(&self) -> SubagentId {
        let id = self
            .0
            .trim()
            .parse()
            .ok()
            .filter(|id| *id != SubagentId::MAIN);
        id.unwrap_or(SubagentId(u32::MAX))
    }
}

/// An object whose fields are taken one by one.
pub struct Fields {
    object: Map<String, Value>,
}

impl Fields {
    pub fn new(value: Value) -> Result<Self> {
        match unquoted(value) {
            Value::Object(object) => Ok(Self { object }),
            other => Err(invalid(format!(
                "expected a JSON object, not {}",
                shown(&other)
            ))),
        }
    }

    /// The field, unless it is absent or filler. `meaningful` is the filler that it can really be.
    fn take(&mut self, name: &str, meaningful: fn(&Value) -> bool) -> Option<Value> {
        let value = self.object.remove(name)?;
        (meaningful(&value) || !is_filler(&value)).then_some(value)
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, |_| false)
            .map(|value| as_text(name, value))
            .transpose()
    }

    pub fn required(&mut self, name: &str) -> Result<String> {
        let text = self.text(name)?.filter(|text| !text.trim().is_empty());
        text.ok_or_else(|| invalid(format!("`{name}` is missing or blank")))
    }

    /// One of the words that `T` reads, in any case.
    pub fn word<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.text(name)?
            .map(|word| as_word(name, &word))
            .transpose()
    }

    /// A number for which 0 means something.
    pub fn number(&mut self, name: &str) -> Result<Option<u64>> {
        let Some(value) = self.take(name, Value::is_number).map(unquoted) else {
            return Ok(None);
        };
        let whole = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0);
        let wrong = || {
            invalid(format!(
                "`{name}` must be a whole number, not {}",
                shown(&value)
            ))
        };
        whole.map(|n| Some(n as u64)).ok_or_else(wrong)
    }

    /// A number for which 0 is filler.
    pub fn positive(&mut self, name: &str) -> Result<Option<u64>> {
        Ok(self.number(name)?.filter(|number| *number > 0))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        match self.take(name, Value::is_boolean).map(unquoted) {
            None => Ok(None),
            Some(Value::Bool(flag)) => Ok(Some(flag)),
            Some(other) => Err(invalid(format!(
                "`{name}` must be true or false, not {}",
                shown(&other)
            ))),
        }
    }

    /// A list, which may have been sent as a JSON string or as its only item.
    pub fn list(&mut self, name: &str) -> Result<Vec<Value>> {
        match self.take(name, |_| false).map(unquoted) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => Ok(items),
            Some(Value::String(text)) if text.trim_start().starts_with(['[', '{']) => Err(invalid(
                format!("`{name}` is a string of broken JSON: send it as an array"),
            )),
            Some(item) => Ok(vec![item]),
        }
    }

    pub fn texts(&mut self, name: &str) -> Result<Vec<String>> {
        self.list(name)?
            .into_iter()
            .filter(|item| !is_filler(item))
            .map(|item| as_text(name, item))
            .collect()
    }

    pub fn targets(&mut self, name: &str) -> Result<Vec<Target>> {
        Ok(self.texts(name)?.into_iter().map(Target::new).collect())
    }

    /// Refuses, by name, each field that is neither filler nor `expected`.
    pub fn only(&self, what: &str, expected: &[&str]) -> Result<()> {
        let mut unknown = (self.object.iter())
            .filter(|(name, _)| !expected.contains(&name.as_str()))
            .filter(|(_, value)| !is_filler(&unquoted(Value::clone(value))))
            .map(|(name, _)| format!("`{}`", text::head(name, 80)))
            .peekable();
        if unknown.peek().is_none() {
            return Ok(());
        }
        let (unknown, expected) = (text::some_of(unknown), text::some_of(expected));
        Err(invalid(format!(
            "{what} has no field {unknown}; its fields: {expected}"
        )))
    }

    /// The `action`, once the other fields are known to be among those that `actions` gives it.
    pub fn action(&mut self, actions: &[(&'static str, &[&str])]) -> Result<&'static str> {
        let asked = self
            .text("action")?
            .unwrap_or_default()
            .trim()
            .to_lowercase();
        let Some((action, fields)) = actions.iter().find(|(action, _)| *action == asked) else {
            let known = text::some_of(actions.iter().map(|(action, _)| action));
            let asked = text::head(&asked, 80);
            return Err(invalid(format!(
                "`action` is {asked:?} and must be one of: {known}"
            )));
        };
        self.only(&format!("the action `{action}`"), fields)?;
        Ok(action)
    }
}

pub fn as_word<T: DeserializeOwned>(name: &str, word: &str) -> Result<T> {
    serde_json::from_value(text::head(word.trim(), 80).to_lowercase().into())
        .map_err(|error| invalid(format!("`{name}`: {error}")))
}

fn as_text(name: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        other => Err(invalid(format!(
            "`{name}` must be text, not {}",
            shown(&other)
        ))),
    }
}

/// What a string holds, if that is JSON.
fn unquoted(value: Value) -> Value {
    let inner = value
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok());
    inner.unwrap_or(value)
}

/// Whether `value` is what models put in a field that they do not use.
pub fn is_filler(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Bool(true) => false,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty() || text == "[]",
        Value::Array(items) => items.iter().all(is_filler),
        Value::Object(fields) => fields.values().all(is_filler),
    }
}

fn shown(value: &Value) -> String {
    text::head(&value.to_string(), 80).into()
}
