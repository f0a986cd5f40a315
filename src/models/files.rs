//! The files in which the Pi coding agent keeps providers, keys and its default model.

use std::{collections::BTreeMap, fs, io, num::NonZeroU64, path::Path};

use serde::{Deserialize, de::DeserializeOwned};

use super::Price;
use crate::protocol::{Code, Result, Thinking, text};

/// `models.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ModelsFile {
    pub providers: BTreeMap<String, ProviderEntry>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProviderEntry {
    pub base_url: Option<String>,
    /// Pi has more formats than we do, and one of those must not spoil the whole file.
    pub api: Option<String>,
    pub api_key: Option<String>,
    pub auth_header: bool,
    pub headers: BTreeMap<String, String>,
    pub models: Vec<ModelEntry>,
    pub model_overrides: BTreeMap<String, ModelEntry>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelEntry {
    pub id: String,
    pub r#type: Option<String>,
    pub base_url: Option<String>,
    pub api: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub context_window: Option<NonZeroU64>,
    pub max_tokens: Option<NonZeroU64>,
    pub cost: Option<Cost>,
    pub reasoning: Option<bool>,
    pub thinking_level_map: BTreeMap<Thinking, Option<String>>,
}

/// A price, of which an override may give only a part.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    input: Option<f64>,
    output: Option<f64>,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
}

impl Cost {
    /// `None` if any part is negative, which is how routers mark a price that varies.
    pub fn over(self, known: Price) -> Option<Price> {
        let part = |own: Option<f64>, known| Some(own.unwrap_or(known)).filter(|it| *it >= 0.0);
        Some(Price {
            input: part(self.input, known.input)?,
            output: part(self.output, known.output)?,
            cache_read: part(self.cache_read, known.cache_read)?,
            cache_write: part(self.cache_write, known.cache_write)?,
        })
    }
}

/// `auth.json`, by provider. Its log-ins have shapes of their own.
pub type AuthFile = BTreeMap<String, serde_json::Value>;

/// `settings.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SettingsFile {
    pub default_provider: Option<String>,
    pub default_model: Option<String>,
}

/// Reads JSON, which as in Pi may have comments and trailing commas. No file is an empty one.
pub fn read<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let invalid = |why: String| Code::InvalidRequest.with(format!("{}: {why}", path.display()));
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(|error| invalid(error.to_string()))?,
    };
    let mut json = text::decode(&bytes).into_owned();
    json_strip_comments::strip(&mut json).map_err(|error| invalid(error.to_string()))?;
    if json.trim().is_empty() {
        return Ok(T::default());
    }
    let mut reader = serde_json::Deserializer::from_str(&json);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| invalid(without_value(error.to_string())))?;
    reader.end().map_err(|error| invalid(error.to_string()))?;
    Ok(value)
}

/// Serde quotes a string that is in the wrong place, and here it may be a key.
fn without_value(message: String) -> String {
    let cut = || {
        let (before, rest) = message.split_once("string \"")?;
        Some(format!(
            "{before}string{}",
            &rest[rest.rfind("\", expected")? + 1..]
        ))
    };
    cut().unwrap_or(message)
}
