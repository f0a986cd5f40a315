//! Finding the models that a user has set up, in the environment and the agent folder.

use std::{collections::BTreeMap, mem, path::Path, sync::Arc};

use super::{
    Model, Models,
    files::{AuthFile, ModelEntry, ModelsFile, ProviderEntry, SettingsFile},
    http::{bare_key, names_secret},
    provider::HOSTED,
    setup::{ProviderSetup, filled, stored_key},
    value::{Env, KeyCommand, expand},
};
use crate::{
    config::file,
    protocol::{Code, Error, Result},
};

impl Models {
    /// The models that the usual variables set up, and `models.json`, `auth.json` and
    /// `settings.json` in `agent_folder`.
    ///
    /// ```no_run
    /// # use subagent::models::Models;
    /// let models = Models::discover("agent".as_ref(), |name| std::env::var(name).ok())?;
    /// # Ok::<(), subagent::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a file cannot be read. A model that cannot be used says why when it is asked for, and
    /// so does [`default_model`](Self::default_model).
    pub fn discover(agent_folder: &Path, env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let env = |name: &str| env(name).as_deref().and_then(filled).map(String::from);
        let settings: SettingsFile = file::json(&agent_folder.join("settings.json"))?;
        let auth: AuthFile = file::json(&agent_folder.join("auth.json"))?;
        let ModelsFile { mut providers } = file::json(&agent_folder.join("models.json"))?;
        for hosted in HOSTED {
            providers.entry(hosted.id.into()).or_default();
        }
        let mut search = Search::default();
        for (id, entry) in &providers {
            search.add(&ProviderSetup::new(
                id.trim(),
                entry,
                &auth,
                agent_folder,
                &env,
            ));
        }
        let default = search.default_model(&settings, agent_folder);
        Ok(search.models.found(default, keys(&providers, &auth, &env)))
    }
}

/// Every key that the files name, also those that no model uses.
fn keys(providers: &BTreeMap<String, ProviderEntry>, auth: &AuthFile, env: Env) -> Vec<Arc<str>> {
    let written = providers.values().flat_map(|provider| {
        let own = provider.models.iter().flat_map(|model| &model.headers);
        let headers = provider.headers.iter().chain(own);
        let secret = headers.filter(|(name, _)| names_secret(name));
        secret.map(|(_, value)| value).chain(&provider.api_key)
    });
    let all = written
        .map(String::as_str)
        .chain(auth.values().filter_map(stored_key));
    let all = all.filter(|key| KeyCommand::parse(key).is_none());
    all.filter_map(|key| bare_key(&expand(key, env).ok()?).map(Arc::from))
        .collect()
}

#[derive(Default)]
struct Search {
    models: Models,
    /// The models that could be the default. Those that cannot be used count too, or else one
    /// unset key would send prompts to another server.
    candidates: Vec<(Rank, String)>,
    /// A default that a variable names.
    named: Option<String>,
    /// Each with its provider.
    problems: Vec<(String, Error)>,
}

/// The lowest is the default. What took more effort to set up is more likely to be meant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Listed,
    OwnServer,
    Hosted(Option<usize>),
}

impl Search {
    fn add(&mut self, setup: &ProviderSetup) {
        if !setup.is_present() {
            return;
        }
        let id = setup.id;
        let shared = setup.provider(&ModelEntry::default());
        if setup.takes_any_id() {
            let rank = match setup.has_own_server() {
                true => Rank::OwnServer,
                false => Rank::Hosted(HOSTED.iter().position(|hosted| hosted.id == id)),
            };
            self.candidates
                .push((rank, format!("{id}/{}", setup.usual_model())));
            match &shared {
                Ok(provider) => self.change(|models| models.with_provider(provider.clone())),
                Err(error) => return self.refuse(id, id.into(), error.clone()),
            }
            // Unlike the listed models below, these are no candidates for the default.
            for model in setup.overridden_ids() {
                let entry = ModelEntry {
                    id: model.clone(),
                    ..ModelEntry::default()
                };
                if let Ok(model) = setup.model(&shared, &entry) {
                    self.change(|models| models.with(model));
                }
            }
        }
        if !setup.takes_any_id() && setup.listed().next().is_none() {
            let error = setup.blame("models.json", r#"it needs "models": [{"id": "…"}]"#);
            self.refuse(id, id.into(), error);
        }
        for entry in setup.listed() {
            let name = format!("{id}/{}", entry.id.trim());
            self.candidates.push((Rank::Listed, name.clone()));
            match setup.model(&shared, entry) {
                Ok(model) => self.change(|models| models.with(model)),
                Err(error) => self.refuse(id, name, error),
            }
        }
        let named = setup.variable("MODEL").map(|model| format!("{id}/{model}"));
        self.named = self.named.take().or(named);
    }

    fn change(&mut self, change: impl FnOnce(Models) -> Models) {
        self.models = change(mem::take(&mut self.models));
    }

    fn refuse(&mut self, provider: &str, name: String, error: Error) {
        self.change(|models| models.with_unusable(name, error.message.clone()));
        self.problems.push((provider.into(), error));
    }

    fn default_model(&mut self, settings: &SettingsFile, folder: &Path) -> Result<Arc<dyn Model>> {
        self.candidates.sort_by_key(|(rank, _)| *rank);
        let Some((_, best)) = self.candidates.first() else {
            return Err(self
                .problems
                .pop()
                .map_or_else(|| no_model(folder), |(_, error)| error));
        };
        match (&self.named, self.preferred(settings)) {
            (Some(name), _) => self.models.resolve(name),
            (None, None) => self.models.resolve(best),
            (None, Some(name)) => self.models.resolve(&name).map_err(|error| {
                let path = folder.join("settings.json");
                Code::UnknownModel.with(format!("{}: the default model: {error}", path.display()))
            }),
        }
    }

    /// The default in `settings.json`, unless it is of a provider that is not set up here at all:
    /// Pi may be logged in to one that only it can use.
    fn preferred(&self, settings: &SettingsFile) -> Option<String> {
        let model = settings.default_model.as_deref().and_then(filled);
        let Some(provider) = settings.default_provider.as_deref().and_then(filled) else {
            return model.map(String::from);
        };
        let prefix = format!("{provider}/");
        let mut names = self.candidates.iter().map(|(_, name)| name);
        let usual = names.find(|name| name.starts_with(&prefix));
        let is_set_up = usual.is_some() || self.problems.iter().any(|(id, _)| id == provider);
        match model {
            Some(model) => is_set_up.then(|| prefix + model),
            None => usual.cloned(),
        }
    }
}

fn no_model(agent_folder: &Path) -> Error {
    Code::UnknownModel.with(format!(
        "no model is configured. Do one of these:
  - set ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY or OPENROUTER_API_KEY
  - set OPENAI_BASE_URL (and OPENAI_MODEL) for a server that speaks OpenAI's API
  - describe a provider in {}",
        agent_folder.join("models.json").display()
    ))
}
