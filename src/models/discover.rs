//! Finding the models that a user has set up, in the environment and the agent folder.

use std::path::Path;

use super::{
    Api, Model, Models, Provider, ProviderModel,
    files::{self, AuthFile, ModelEntry, ModelsFile, ProviderEntry, SettingsFile},
    provider::{ANTHROPIC, GEMINI, Hosted, OPENAI, OPENROUTER},
    table,
    value::{Env, KeyCommand, expand},
};
use crate::protocol::{Code, Result};

/// The hosted providers, in order of preference, and how their variables begin.
const HOSTED: [(Hosted, &str); 4] = [
    (ANTHROPIC, "ANTHROPIC"),
    (OPENAI, "OPENAI"),
    (GEMINI, "GEMINI"),
    (OPENROUTER, "OPENROUTER"),
];

/// Provider, variable, header, and what precedes the value.
const HEADER_VARIABLES: [(&str, &str, &str, &str); 3] = [
    (
        ANTHROPIC.id,
        "ANTHROPIC_AUTH_TOKEN",
        "authorization",
        "Bearer ",
    ),
    (OPENAI.id, "OPENAI_ORG_ID", "openai-organization", ""),
    (OPENAI.id, "OPENAI_PROJECT_ID", "openai-project", ""),
];

/// What a server without a key is asked for when no model is named. Most serve only one.
const ANY_MODEL: &str = "default";

impl Models {
    /// The models that the usual variables set up, and `models.json`, `auth.json` and
    /// `settings.json` in `agent_folder`. Empty if they set up none.
    ///
    /// ```no_run
    /// # use subagent::models::Models;
    /// let models = Models::discover("agent".as_ref(), |name| std::env::var(name).ok())?;
    /// # Ok::<(), subagent::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a file cannot be read, or the default model or all of them cannot be used. Any other
    /// provider that cannot be used says why when one of its models is asked for.
    pub fn discover(agent_folder: &Path, env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let env = |name: &str| env(name).as_deref().and_then(filled).map(String::from);
        let file: ModelsFile = files::read(&agent_folder.join("models.json"))?;
        let settings: SettingsFile = files::read(&agent_folder.join("settings.json"))?;
        let mut search = Search {
            folder: agent_folder,
            env: &env,
            auth: files::read(&agent_folder.join("auth.json"))?,
            models: Self::default(),
            found: Vec::new(),
            problems: Vec::new(),
        };
        let mut entries = file.providers;
        for (hosted, _) in &HOSTED {
            entries.entry(hosted.id.into()).or_default();
        }
        for (id, entry) in entries {
            search.add(id.trim(), entry);
        }
        search.with_default(&settings)
    }
}

fn filled(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}

struct Search<'a> {
    folder: &'a Path,
    env: Env<'a>,
    auth: AuthFile,
    models: Models,
    found: Vec<Found>,
    /// Each with its provider.
    problems: Vec<(String, String)>,
}

/// A provider that can be used.
struct Found {
    /// The lowest gives the default model.
    rank: usize,
    provider: String,
    usual_model: String,
}

/// A provider's entry in `models.json`, and what other places add to it.
struct Source<'a> {
    id: &'a str,
    entry: &'a ProviderEntry,
    /// Its place in [`HOSTED`].
    hosted: Option<usize>,
}

impl Search<'_> {
    fn add(&mut self, id: &str, entry: ProviderEntry) {
        let hosted = HOSTED.iter().position(|(hosted, _)| hosted.id == id);
        let source = &Source {
            id,
            entry: &entry,
            hosted,
        };
        let is_chat = |model: &&ModelEntry| model.r#type.as_ref().is_none_or(|it| it == "chat");
        let listed: Vec<_> = entry.models.iter().filter(is_chat).collect();
        let shared = self.provider(source, &ModelEntry::default());
        let own_server = entry.base_url.is_some() || self.variable(source, "BASE_URL").is_some();
        let has_key = self.has_credentials(source);
        if hosted.is_some() && !own_server && !has_key {
            return;
        }

        let mut models = listed.clone();
        let open = hosted.filter(|_| listed.is_empty() || entry.base_url.is_none());
        let overridden = entry.model_overrides.keys().filter(|_| open.is_some());
        let overridden = overridden.filter(|id| listed.iter().all(|model| model.id != **id));
        let overridden: Vec<_> = overridden
            .map(|id| ModelEntry {
                id: id.clone(),
                ..ModelEntry::default()
            })
            .collect();
        models.extend(&overridden);

        if let Some(position) = open {
            let provider = match &shared {
                Ok(provider) => provider.clone(),
                Err(why) => return self.refuse(id, id.into(), why.clone()),
            };
            self.models = std::mem::take(&mut self.models).with_provider(provider);
            self.found.push(Found {
                rank: if own_server { 1 } else { 2 + position },
                provider: id.into(),
                usual_model: if has_key {
                    table::of_provider(id)[0].id
                } else {
                    ANY_MODEL
                }
                .into(),
            });
        }
        for (at, model) in models.into_iter().enumerate() {
            let has_own =
                model.base_url.is_some() || model.api.is_some() || !model.headers.is_empty();
            let provider = if has_own {
                self.provider(source, model)
            } else {
                shared.clone()
            };
            match provider.and_then(|provider| self.model(&provider, &entry, model)) {
                Ok(made) => {
                    self.models = std::mem::take(&mut self.models).with(made);
                    self.found.extend((at < listed.len()).then(|| Found {
                        rank: 0,
                        provider: id.into(),
                        usual_model: model.id.trim().into(),
                    }));
                }
                Err(why) => self.refuse(id, format!("{id}/{}", model.id.trim()), why),
            }
        }
    }

    fn refuse(&mut self, provider: &str, name: String, why: String) {
        self.models = std::mem::take(&mut self.models).with_unusable(name, why.clone());
        self.problems.push((provider.into(), why));
    }

    fn variable(&self, source: &Source, suffix: &str) -> Option<String> {
        (self.env)(&format!("{}_{suffix}", HOSTED[source.hosted?].1))
    }

    fn stored_key(&self, provider: &str) -> Option<&str> {
        let stored = self
            .auth
            .get(provider)
            .filter(|it| it["type"] == "api_key")?;
        stored["key"].as_str().and_then(filled)
    }

    fn has_credentials(&self, source: &Source) -> bool {
        self.stored_key(source.id).is_some()
            || source.entry.api_key.is_some()
            || self.variable(source, "API_KEY").is_some()
            || (source.id == ANTHROPIC.id && (self.env)("ANTHROPIC_AUTH_TOKEN").is_some())
    }

    /// Words a problem with `provider` in the file `name`.
    fn blame(&self, name: &str, provider: &str, why: &str) -> String {
        let path = self.folder.join(name);
        format!("{}: provider {provider:?}: {why}", path.display())
    }

    /// The provider of `model`, which may have a URL, format and headers of its own.
    fn provider(&self, source: &Source, model: &ModelEntry) -> Result<Provider, String> {
        let Source { id, entry, .. } = *source;
        let mut provider = self.server(source, model)?;
        for (_, variable, name, prefix) in HEADER_VARIABLES.iter().filter(|row| row.0 == id) {
            if let Some(value) = (self.env)(variable) {
                let header = provider.header(name, &format!("{prefix}{value}"));
                provider = header.map_err(|error| format!("{variable}: {error}"))?;
            }
        }
        provider = self.with_key(source, provider)?;
        for (name, value) in entry.headers.iter().chain(&model.headers) {
            let value = match KeyCommand::parse(value) {
                Some(_) => Err("only a key can come from a command".into()),
                None => expand(value, self.env),
            };
            let value = value
                .map_err(|why| self.blame("models.json", id, &format!("header {name}: {why}")))?;
            provider = provider
                .header(name, &value)
                .map_err(|error| self.in_models_file(error))?;
        }
        Ok(provider)
    }

    fn in_models_file(&self, error: crate::protocol::Error) -> String {
        format!("{}: {error}", self.folder.join("models.json").display())
    }

    fn server(&self, source: &Source, model: &ModelEntry) -> Result<Provider, String> {
        let Source { id, entry, .. } = *source;
        let blame = |why: &str| self.blame("models.json", id, why);
        let hosted = source.hosted.map(|at| &HOSTED[at]);
        let written_url = model.base_url.as_ref().or(entry.base_url.as_ref());
        let variable_url = self
            .variable(source, "BASE_URL")
            .filter(|_| written_url.is_none());
        let api = match (model.api.as_ref().or(entry.api.as_ref()), hosted) {
            (Some(api), _) => serde_json::from_value(api.trim().into())
                .map_err(|error| blame(&format!("api: {error}")))?,
            // Servers that copy OpenAI all have this format, and few have its newer one.
            (None, Some(_)) if id == OPENAI.id && variable_url.is_some() => Api::ChatCompletions,
            (None, Some((hosted, _))) => hosted.api,
            (None, None) => Api::ChatCompletions,
        };
        match (written_url, variable_url, hosted) {
            (Some(url), ..) => {
                Provider::new(id, api, url).map_err(|error| self.in_models_file(error))
            }
            (None, url, Some((hosted, prefix))) => {
                Provider::new(id, api, url.as_deref().unwrap_or(hosted.base_url))
                    .map_err(|error| format!("{prefix}_BASE_URL: {error}"))
            }
            (None, _, None) => Err(blame("baseUrl is missing")),
        }
    }

    /// As in Pi, `auth.json` goes before `models.json`, and that before the environment.
    fn with_key(&self, source: &Source, provider: Provider) -> Result<Provider, String> {
        let Source { id, entry, .. } = *source;
        let provider = if entry.auth_header {
            provider.bearer()
        } else {
            provider
        };
        let stored = self.stored_key(id).map(|key| ("auth.json", key));
        let written = entry.api_key.as_deref().map(|key| ("models.json", key));
        let Some((file, key)) = stored.or(written) else {
            return Ok(provider.key(self.variable(source, "API_KEY").unwrap_or_default()));
        };
        if let Some(command) = KeyCommand::parse(key) {
            return Ok(provider.key_fn(move || command.clone().key()));
        }
        let key =
            expand(key, self.env).map_err(|why| self.blame(file, id, &format!("key: {why}")))?;
        Ok(provider.key(key))
    }

    fn model(
        &self,
        provider: &Provider,
        entry: &ProviderEntry,
        listed: &ModelEntry,
    ) -> Result<ProviderModel, String> {
        let id = filled(&listed.id)
            .ok_or_else(|| self.blame("models.json", provider.id(), "a model has no id"))?;
        let layers = [Some(listed), entry.model_overrides.get(id)];
        Ok(layers.into_iter().flatten().fold(provider.model(id), apply))
    }

    fn with_default(mut self, settings: &SettingsFile) -> Result<Models> {
        let invalid = |message: String| Code::InvalidRequest.with(message);
        self.found.sort_by_key(|found| found.rank);
        let Some(first) = self.found.first() else {
            let problem = self.problems.into_iter().next();
            return problem.map_or(Ok(self.models), |(_, why)| Err(invalid(why)));
        };
        let found = |id: &str| self.found.iter().find(|found| found.provider == id);
        let usual = |found: &Found| format!("{}/{}", found.provider, found.usual_model);

        let from_variable = self.found.iter().find_map(|Found { provider, .. }| {
            let (_, prefix) = HOSTED.iter().find(|(hosted, _)| hosted.id == provider)?;
            let variable = format!("{prefix}_MODEL");
            Some((format!("{provider}/{}", (self.env)(&variable)?), variable))
        });
        let provider = settings.default_provider.as_deref().and_then(filled);
        let model = settings.default_model.as_deref().and_then(filled);
        let from_settings = match (provider, model) {
            // Pi may be logged in to a provider that only it can use.
            (Some(id), _) if found(id).is_none() && self.problems.iter().all(|it| it.0 != id) => {
                None
            }
            (Some(id), Some(model)) => Some(format!("{id}/{model}")),
            (Some(id), None) => found(id).map(usual),
            (None, model) => model.map(String::from),
        };
        let settings_path = self.folder.join("settings.json").display().to_string();
        let (name, place) = from_variable
            .or(from_settings.map(|name| (name, settings_path)))
            .unwrap_or_else(|| (usual(first), "the default model".into()));
        let models = self.models.with_default(&name);
        models.map_err(|error| error.code.with(format!("{place}: {error}")))
    }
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
