//! The models that a session may use, by name.

use std::{collections::HashMap, fmt, sync::Arc};

use parking_lot::RwLock;

use super::{Model, Provider, table};
use crate::protocol::{Code, Error, Result, text};

/// A model that spawns can make up any number of ids, so only this many are remembered.
const MAX_REMEMBERED: usize = 256;

/// A set of models, and a default among them. Cheap to clone.
///
/// ```
/// use subagent::models::{Models, Provider};
///
/// let models = Models::default()
///     .with_provider(Provider::anthropic("key"))
///     .with(Provider::openai("key").model("gpt-6-luna"))
///     .with_default("claude-sonnet-5-6")?;
/// assert_eq!(&*models.resolve("gpt-6-luna")?.info().name, "openai/gpt-6-luna");
/// assert!(models.resolve("openai/gpt-6.2-sol").is_err());
/// # Ok::<(), subagent::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Models(Arc<Inner>);

#[derive(Clone, Default)]
struct Inner {
    listed: Vec<Arc<dyn Model>>,
    open: Vec<Arc<Open>>,
    /// The one that was chosen, or why a search found none.
    default: Option<Result<Arc<dyn Model>>>,
    /// What is configured and cannot be used, each with the reason.
    unusable: Vec<(String, String)>,
    /// Keys that were found, whether or not a model uses them.
    keys: Vec<Arc<str>>,
}

/// A provider that takes any id.
struct Open {
    provider: Provider,
    made: RwLock<HashMap<Box<str>, Arc<dyn Model>>>,
}

impl Open {
    fn model(&self, id: &str) -> Arc<dyn Model> {
        if let Some(model) = self.made.read().get(id) {
            return model.clone();
        }
        let model: Arc<dyn Model> = Arc::new(self.provider.model(id));
        let mut made = self.made.write();
        if made.len() < MAX_REMEMBERED {
            made.insert(id.into(), model.clone());
        }
        model
    }

    fn known_ids(&self) -> impl Iterator<Item = &'static str> {
        table::of_provider(self.provider.id())
            .iter()
            .map(|row| row.id)
    }
}

impl Models {
    /// Adds a model, in place of any of the same name. If there is no default yet, it becomes that.
    #[must_use]
    pub fn with(mut self, model: impl Model) -> Self {
        let model: Arc<dyn Model> = Arc::new(model);
        let inner = Arc::make_mut(&mut self.0);
        let same = |other: &&mut Arc<dyn Model>| other.info().name == model.info().name;
        if let Some(default) = inner.default.iter_mut().flatten().find(same) {
            *default = model.clone();
        }
        if matches!(inner.default, Some(Err(_))) {
            inner.default = Some(Ok(model.clone()));
        }
        match inner.listed.iter_mut().find(same) {
            Some(listed) => *listed = model,
            None => inner.listed.push(model),
        }
        self
    }

    /// Adds every model of `provider`, as `provider/id`. If no other default is given, a hosted
    /// provider's usual model is the default.
    #[must_use]
    pub fn with_provider(mut self, provider: Provider) -> Self {
        let open = &mut Arc::make_mut(&mut self.0).open;
        let made = RwLock::default();
        let new = Arc::new(Open { provider, made });
        match open
            .iter_mut()
            .find(|it| it.provider.id() == new.provider.id())
        {
            Some(old) => *old = new,
            None => open.push(new),
        }
        self
    }

    /// Makes the model that `name` resolves to the default.
    pub fn with_default(mut self, name: &str) -> Result<Self> {
        let model = self.resolve(name)?;
        Arc::make_mut(&mut self.0).default = Some(Ok(model));
        Ok(self)
    }

    /// Notes why a provider, or one `provider/id`, is missing, for whoever asks for it.
    pub(super) fn with_unusable(mut self, name: String, why: String) -> Self {
        Arc::make_mut(&mut self.0).unusable.push((name, why));
        self
    }

    /// Notes what a search has come to.
    pub(super) fn found(mut self, default: Result<Arc<dyn Model>>, keys: Vec<Arc<str>>) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        (inner.default, inner.keys) = (Some(default), keys);
        self
    }

    /// The model for work that names none.
    ///
    /// # Errors
    ///
    /// If there is none, saying how to set one up.
    pub fn default_model(&self) -> Result<Arc<dyn Model>> {
        let Inner {
            default,
            listed,
            open,
            ..
        } = &*self.0;
        let usual = |open: &Arc<Open>| Some(open.model(open.known_ids().next()?));
        let first = || {
            listed
                .first()
                .cloned()
                .or_else(|| open.iter().find_map(usual))
        };
        let none = || Code::UnknownModel.with("the session has no default model: configure one");
        default.clone().unwrap_or_else(|| first().ok_or_else(none))
    }

    /// The model called `provider/id`, or the only one with this bare id.
    ///
    /// # Errors
    ///
    /// [`Code::UnknownModel`], with the choices.
    pub fn resolve(&self, name: &str) -> Result<Arc<dyn Model>> {
        let name = name.trim();
        let Inner {
            listed,
            open,
            unusable,
            ..
        } = &*self.0;
        if let Some(model) = listed.iter().find(|model| *model.info().name == *name) {
            return Ok(model.clone());
        }
        let (provider, id) = name.split_once('/').unwrap_or_default();
        if let Some((_, why)) = unusable.iter().find(|(it, _)| it == name || it == provider) {
            return Err(Code::UnknownModel.with(why));
        }
        if let Some(open) = open.iter().find(|open| open.provider.id() == provider)
            && is_id(id)
        {
            return Ok(open.model(id));
        }
        self.resolve_bare(name)
    }

    /// The models that are known to have this bare id.
    pub(crate) fn with_id(&self, id: &str) -> Vec<Arc<dyn Model>> {
        let Inner {
            listed,
            open,
            default,
            ..
        } = &*self.0;
        let mut found: Vec<_> = listed
            .iter()
            .chain(default.iter().flatten())
            .filter(|model| has_id(&model.info().name, id))
            .cloned()
            .collect();
        let knowing = open
            .iter()
            .filter(|open| open.known_ids().any(|it| it == id));
        found.extend(knowing.map(|open| open.model(id)));
        found.sort_by(|a, b| a.info().name.cmp(&b.info().name));
        found.dedup_by(|a, b| a.info().name == b.info().name);
        found
    }

    fn resolve_bare(&self, id: &str) -> Result<Arc<dyn Model>> {
        let Inner {
            listed,
            open,
            unusable,
            ..
        } = &*self.0;
        if let Some((_, why)) = unusable.iter().find(|(name, _)| has_id(name, id)) {
            return Err(Code::UnknownModel.with(why));
        }
        let found = self.with_id(id);
        match (&found[..], &open[..]) {
            ([model], _) => Ok(model.clone()),
            // Nobody but this server knows its ids, and no other could be meant.
            ([], [only])
                if listed.is_empty()
                    && !only.provider.is_hosted()
                    && is_id(id)
                    && !id.contains('/') =>
            {
                Ok(only.model(id))
            }
            ([], _) => Err(self.unknown(id)),
            _ => Err(Code::UnknownModel.with(format!(
                "more than one provider has the model {id:?}; use one of: {}",
                text::some_of(found.iter().map(|model| &model.info().name))
            ))),
        }
    }

    fn unknown(&self, name: &str) -> Error {
        Code::UnknownModel.with(format!(
            "no model is called {:?}; the choices are: {}",
            text::head(name, 200),
            text::some_of(self.choices())
        ))
    }

    fn choices(&self) -> impl Iterator<Item = String> {
        let open = self.0.open.iter().map(|open| {
            let provider = open.provider.id();
            match open
                .known_ids()
                .next()
                .filter(|_| open.provider.is_hosted())
            {
                Some(usual) => format!("{provider}/{usual} or any other {provider}/<id>"),
                None => format!("any {provider}/<id>"),
            }
        });
        open.chain(
            self.0
                .listed
                .iter()
                .map(|model| model.info().name.to_string()),
        )
    }

    /// Every fixed key and secret header value.
    pub(crate) fn secrets(&self) -> Vec<Arc<str>> {
        let open = self
            .0
            .open
            .iter()
            .flat_map(|open| open.provider.current_secrets());
        let listed = self.0.listed.iter().chain(self.0.default.iter().flatten());
        let mut secrets: Vec<_> = listed.flat_map(|model| model.secrets()).collect();
        secrets.extend(open.chain(self.0.keys.iter().cloned()));
        secrets.sort();
        secrets.dedup();
        secrets
    }
}

fn has_id(name: &str, id: &str) -> bool {
    name.split_once('/').is_some_and(|(_, own)| own == id)
}

fn is_id(id: &str) -> bool {
    (1..=256).contains(&id.len()) && !id.contains(char::is_control)
}

impl fmt::Debug for Models {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.choices()).finish()
    }
}
