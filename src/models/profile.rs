//! What a wire format needs to know about one model.

use std::collections::BTreeMap;

use super::{
    Api, ModelInfo,
    table::{self, Style},
};
use crate::protocol::{Opaque, Sampling, Thinking};

/// Where servers of Chat Completions differ in what they accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Only the fields that every copy knows.
    Common,
    /// Refuses `max_tokens`, and takes a cache key.
    OpenAi,
    /// Caches only when asked.
    OpenRouterClaude,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub info: ModelInfo,
    /// The model's id on the wire.
    pub id: String,
    /// Marks the opaque parts that this model made. No other can verify their signatures.
    pub origin: String,
    /// The limit that the user set. A built-in one is not sent where the API can do without:
    /// servers refuse a request whose limit does not fit in what is left of the window.
    pub output_limit: Option<u64>,
    /// The thinking levels that the model has, and the provider's word for each.
    pub levels: BTreeMap<Thinking, String>,
    pub style: Style,
    pub dialect: Dialect,
    pub sees_images: bool,
    pub sees_documents: bool,
    /// Whether it can be held to a schema in a request that has tools. Most servers then allow no call.
    pub has_schema_with_tools: bool,
    /// Whether documents go as images do, which is how Gemini takes them.
    pub takes_documents_as_images: bool,
    /// The fields that the user has added.
    pub sampling: Sampling,
}

impl Profile {
    pub fn new(provider: &str, api: Api, host: &str, id: &str) -> Self {
        use Thinking::{High, Low, Medium};

        let row = table::find(id);
        let mut info = ModelInfo::new(format!("{provider}/{id}"));
        info.context_window = row.map(|row| row.context_window);
        info.max_tokens = row.map(|row| row.max_tokens);
        info.price = row.map(|row| row.price);
        let style = match row {
            Some(row) => row.style,
            None if is_newer_claude(id) => Style::Adaptive,
            None => Style::Budget,
        };
        let is_openai = host.ends_with(".openai.com")
            || host.ends_with(".openai.azure.com")
            || (row.is_some() && id.starts_with("gpt-"));
        let dialect = match host {
            "openrouter.ai" if id.contains("anthropic/") => Dialect::OpenRouterClaude,
            _ if is_openai => Dialect::OpenAi,
            _ => Dialect::Common,
        };
        let (is_anthropic, is_gemini) = (
            host == "api.anthropic.com",
            host == "generativelanguage.googleapis.com",
        );
        // A server that cannot see refuses every later request of a history with an image in it.
        let sees = row.is_some() || is_openai || is_anthropic || is_gemini;
        let mut profile = Self {
            sees_images: sees,
            sees_documents: sees,
            has_schema_with_tools: is_openai
                || is_anthropic
                || row.is_some() && id.starts_with("claude-") && api == Api::Messages,
            takes_documents_as_images: is_gemini,
            sampling: Sampling::new(),
            origin: format!("{api} {}", info.name),
            info,
            id: id.into(),
            output_limit: None,
            levels: BTreeMap::new(),
            style,
            dialect,
        };
        let levels = row.map_or(&[Low, Medium, High][..], |row| row.levels);
        profile.set_levels(levels.iter().copied());
        profile
    }

    pub fn set_levels(&mut self, levels: impl IntoIterator<Item = Thinking>) {
        self.levels = levels.into_iter().map(|it| (it, word(it))).collect();
    }

    pub fn limit_output(&mut self, tokens: u64) {
        (self.info.max_tokens, self.output_limit) = (Some(tokens), Some(tokens));
    }

    /// Adds request fields, over those that it has.
    pub fn add_fields(&mut self, sampling: &Sampling) {
        self.sampling = sampling.over(&self.sampling);
        if let Some(tokens) = sampling.output_limit() {
            self.limit_output(tokens);
        }
    }

    pub fn reasons(&self) -> bool {
        !self.levels.is_empty()
    }

    /// The level to ask for, and its word: the lowest that is at least `wanted`, else the highest.
    pub fn effort(&self, wanted: Option<Thinking>) -> Option<(Thinking, &str)> {
        let wanted = wanted?;
        let (&level, word) =
            (self.levels.range(wanted..).next()).or_else(|| self.levels.last_key_value())?;
        // An unknown model may not think at all, and then `low` would be refused or turn it on.
        let unknown = || table::find(&self.id).is_none();
        (wanted != Thinking::Off || level == wanted || !unknown()).then_some((level, word))
    }

    pub fn opaque(&self, json: impl ToString) -> Opaque {
        Opaque {
            origin: self.origin.clone(),
            json: json.to_string(),
        }
    }
}

/// What providers call `level`.
fn word(level: Thinking) -> String {
    match level {
        Thinking::Off => "none".into(),
        level => level.to_string(),
    }
}

/// From the fifth generation on, Claude takes no token budget.
fn is_newer_claude(id: &str) -> bool {
    let version = |name: &str| {
        name.split(['-', '.'])
            .find_map(|word| word.parse::<u32>().ok())
    };
    (id.split_once("claude-")).is_some_and(|(_, name)| version(name).is_none_or(|major| major >= 5))
}
