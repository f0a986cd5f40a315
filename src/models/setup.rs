//! Making one provider and its models from what the files and the environment say of it.

use std::{fmt::Display, path::Path};

use super::{
    Api, Model, Provider, ProviderModel,
    files::{AuthFile, ModelEntry, ProviderEntry},
    provider::{ANTHROPIC, HOSTED, Hosted, OPENAI},
    table,
    value::{Env, KeyCommand, expand},
};
use crate::protocol::{Code, Error, Result};

/// A provider, the end of a variable's name, the header that it sets, and what precedes its value.
const HEADER_VARIABLES: [(&str, &str, &str, &str); 3] = [
    (ANTHROPIC.id, "AUTH_TOKEN", "authorization", "Bearer "),
    (OPENAI.id, "ORG_ID", "openai-organization", ""),
    (OPENAI.id, "PROJECT_ID", "openai-project", ""),
];

pub struct ProviderSetup<'a> {
    pub id: &'a str,
    entry: &'a ProviderEntry,
    hosted: Option<&'static Hosted>,
    /// From `auth.json`.
    stored_key: Option<&'a str>,
    folder: &'a Path,
    env: Env<'a>,
}

impl<'a> ProviderSetup<'a> {
    pub fn new(
        id: &'a str,
        entry: &'a ProviderEntry,
        auth: &'a AuthFile,
        folder: &'a Path,
        env: Env<'a>,
    ) -> Self {
        let hosted = HOSTED.into_iter().find(|hosted| hosted.id == id);
        let mut setup = Self {
            id,
            entry,
            hosted,
            stored_key: None,
            folder,
            env,
        };
        // The key on file is for the real provider, not for a server that a variable points to.
        if setup.url_variable().is_none() {
            setup.stored_key = auth.get(id).and_then(stored_key);
        }
        setup
    }

    /// The value of a hosted provider's `PREFIX_suffix`.
    pub fn variable(&self, suffix: &str) -> Option<String> {
        (self.env)(&format!("{}_{suffix}", self.hosted?.variables))
    }

    fn url_variable(&self) -> Option<String> {
        self.variable("BASE_URL")
            .filter(|_| self.entry.base_url.is_none())
    }

    pub fn has_own_server(&self) -> bool {
        self.entry.base_url.is_some() || self.url_variable().is_some()
    }

    fn has_key(&self) -> bool {
        self.stored_key.is_some()
            || self.entry.api_key.is_some()
            || self.variable("API_KEY").is_some()
            || (self.id == ANTHROPIC.id && self.variable("AUTH_TOKEN").is_some())
    }

    pub fn is_present(&self) -> bool {
        self.hosted.is_none() || self.has_own_server() || self.has_key()
    }

    /// An entry with its own server and models is a provider of its own, whatever it is called.
    pub fn takes_any_id(&self) -> bool {
        self.hosted.is_some() && (self.entry.base_url.is_none() || self.entry.models.is_empty())
    }

    /// A server that needs no key is a local one, and most of those answer to any name.
    pub fn usual_model(&self) -> &str {
        let usual = table::of_provider(self.id)
            .first()
            .filter(|_| self.has_key());
        usual.map_or("default", |row| row.id)
    }

    pub fn listed(&self) -> impl Iterator<Item = &ModelEntry> {
        let models = self.entry.models.iter();
        models.filter(|model| model.r#type.as_ref().is_none_or(|kind| kind == "chat"))
    }

    pub fn overridden_ids(&self) -> impl Iterator<Item = &String> {
        self.entry.model_overrides.keys()
    }

    /// A model of `shared`, unless `entry` gives it a server, format or headers of its own.
    pub fn model(&self, shared: &Result<Provider>, entry: &ModelEntry) -> Result<ProviderModel> {
        let id = filled(&entry.id).ok_or_else(|| self.blame("models.json", "a model has no id"))?;
        let is_apart = entry.base_url.is_some() || entry.api.is_some() || !entry.headers.is_empty();
        let provider = if is_apart {
            self.provider(entry)
        } else {
            shared.clone()
        }?;
        let layers = [Some(entry), self.entry.model_overrides.get(id)];
        let model = layers.into_iter().flatten().fold(provider.model(id), apply);
        let checked = model.profile.sampling.check();
        checked.map_err(|why| self.blame("models.json", format!("{id}: samplingParams: {why}")))?;
        Ok(model)
    }

    pub fn provider(&self, model: &ModelEntry) -> Result<Provider> {
        let mut provider = self.with_key(self.server(model)?)?;
        for (id, suffix, name, prefix) in HEADER_VARIABLES {
            if let Some(value) = self.variable(suffix).filter(|_| id == self.id) {
                provider = provider.header(name, &format!("{prefix}{value}"))?;
            }
        }
        for (name, value) in self.entry.headers.iter().chain(&model.headers) {
            let value = match KeyCommand::parse(value) {
                Some(_) => Err("only a key can come from a command".into()),
                None => expand(value, self.env),
            };
            let value = value.map_err(|why| self.blame("models.json", format!("{name}: {why}")))?;
            provider =
                (provider.header(name, &value)).map_err(|it| self.locate("models.json", it))?;
        }
        Ok(provider)
    }

    fn server(&self, model: &ModelEntry) -> Result<Provider> {
        let variable = self.url_variable();
        let api = match (model.api.as_ref().or(self.entry.api.as_ref()), self.hosted) {
            (Some(api), _) => serde_json::from_value(api.trim().into())
                .map_err(|error| self.blame("models.json", format!("api: {error}")))?,
            (None, Some(hosted)) if hosted.api != Api::Responses || variable.is_none() => {
                hosted.api
            }
            // Every server that copies OpenAI has this format, and few have its newer one.
            (None, _) => Api::ChatCompletions,
        };
        match (
            model.base_url.as_ref().or(self.entry.base_url.as_ref()),
            self.hosted,
        ) {
            (Some(url), _) => {
                Provider::new(self.id, api, url).map_err(|it| self.locate("models.json", it))
            }
            (None, Some(hosted)) => {
                Provider::new(self.id, api, variable.as_deref().unwrap_or(hosted.base_url))
                    .map_err(|it| it.code.with(format!("{}_BASE_URL: {it}", hosted.variables)))
            }
            (None, None) => Err(self.blame("models.json", "baseUrl is missing")),
        }
    }

    /// As in Pi, `auth.json` goes before `models.json`, and that before the environment.
    fn with_key(&self, mut provider: Provider) -> Result<Provider> {
        if self.entry.auth_header {
            provider = provider.bearer();
        }
        let stored = self.stored_key.map(|key| ("auth.json", key));
        let written = self
            .entry
            .api_key
            .as_deref()
            .map(|key| ("models.json", key));
        let Some((file, key)) = stored.or(written) else {
            return Ok(provider.key(self.variable("API_KEY").unwrap_or_default()));
        };
        if let Some(command) = KeyCommand::parse(key) {
            return Ok(provider.key_fn(move || command.clone().key()));
        }
        let key = expand(key, self.env).map_err(|why| self.blame(file, format!("key: {why}")))?;
        Ok(provider.key(key))
    }

    pub fn blame(&self, file: &str, why: impl Display) -> Error {
        self.locate(file, format!("provider {:?}: {why}", self.id))
    }

    fn locate(&self, file: &str, why: impl Display) -> Error {
        Code::InvalidRequest.with(format!("{}: {why}", self.folder.join(file).display()))
    }
}

/// The key in an entry of `auth.json`, unless that is a log-in.
pub fn stored_key(entry: &serde_json::Value) -> Option<&str> {
    filled(
        entry["key"]
            .as_str()
            .filter(|_| entry["type"] == "api_key")?,
    )
}

pub fn filled(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}

fn apply(mut model: ProviderModel, entry: &ModelEntry) -> ProviderModel {
    if let Some(tokens) = entry.context_window {
        model = model.context_window(tokens.get());
    }
    if let Some(tokens) = entry.max_tokens {
        model = model.max_tokens(tokens.get());
    }
    if let Some(cost) = entry.cost {
        model.profile.info.price = cost.over(model.info().price.unwrap_or_default());
    }
    if let Some(input) = &entry.input {
        let has = |kind: &str| input.iter().any(|it| it == kind);
        // Pi's files know no `pdf`, so one that has only `image` leaves that as it was.
        let sees_documents = has("pdf") || has("image") && model.profile.sees_documents;
        model = model
            .sees_images(has("image"))
            .sees_documents(sees_documents);
    }
    model.profile.add_fields(&entry.sampling_params);
    let levels = &mut model.profile.levels;
    for (&level, word) in &entry.thinking_level_map {
        match word {
            Some(word) => levels.insert(level, word.clone()),
            None => levels.remove(&level),
        };
    }
    if entry.reasoning == Some(false) {
        levels.clear();
    }
    model
}
