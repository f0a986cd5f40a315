//! Finding the models that a user has set up, in the environment and the agent folder.

use std::{mem, path::Path};

use super::{
    Models,
    files::{self, AuthFile, ModelEntry, ModelsFile, SettingsFile},
    provider::HOSTED,
    setup::{Setup, filled},
};
use crate::protocol::{Code, Error, Result};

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
        let settings_path = agent_folder.join("settings.json");
        let settings: SettingsFile = files::read(&settings_path)?;
        let auth: AuthFile = files::read(&agent_folder.join("auth.json"))?;
        let ModelsFile { mut providers } = files::read(&agent_folder.join("models.json"))?;
        for hosted in HOSTED {
            providers.entry(hosted.id.into()).or_default();
        }
        let mut search = Search::default();
        for (id, entry) in &providers {
            search.add(&Setup::new(id.trim(), entry, &auth, agent_folder, &env));
        }
        search.finish(&settings, &settings_path)
    }
}

#[derive(Default)]
struct Search {
    models: Models,
    /// The models that could be the default.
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
    fn add(&mut self, setup: &Setup) {
        if !setup.is_present() {
            return;
        }
        let id = setup.id;
        let shared = setup.provider(&ModelEntry::default());
        if setup.takes_any_id() {
            match &shared {
                Ok(provider) => self.change(|models| models.with_provider(provider.clone())),
                Err(error) => return self.refuse(id, id.into(), error.clone()),
            }
            let rank = match setup.has_own_server() {
                true => Rank::OwnServer,
                false => Rank::Hosted(HOSTED.iter().position(|hosted| hosted.id == id)),
            };
            self.candidates
                .push((rank, format!("{id}/{}", setup.usual_model())));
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
        for entry in setup.listed() {
            let name = format!("{id}/{}", entry.id.trim());
            match setup.model(&shared, entry) {
                Ok(model) => {
                    self.change(|models| models.with(model));
                    self.candidates.push((Rank::Listed, name));
                }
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

    fn finish(mut self, settings: &SettingsFile, settings_path: &Path) -> Result<Models> {
        self.candidates.sort_by_key(|(rank, _)| *rank);
        let Some((_, best)) = self.candidates.first() else {
            return (self.problems.pop()).map_or(Ok(self.models), |(_, error)| Err(error));
        };
        if let Some(name) = &self.named {
            return self.models.with_default(name);
        }
        let Some(name) = self.preferred(settings) else {
            return self.models.with_default(best);
        };
        self.models.with_default(&name).map_err(|error| {
            let path = settings_path.display();
            Code::UnknownModel.with(format!("{path}: the default model: {error}"))
        })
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
