//! The files in which the Pi coding agent keeps providers, keys and its default model.

use std::{collections::BTreeMap, num::NonZeroU64};

use serde::Deserialize;

use super::Price;
use crate::protocol::{Sampling, Thinking};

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
    /// What it takes, of `text`, `image` and `pdf`.
    pub input: Option<Vec<String>>,
    pub sampling_params: Sampling,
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
