//! A server with an account on it, and the models that it serves.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use futures::future::BoxFuture;
use reqwest::{
    Url,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};

use super::{
    Api, ModelError,
    http::{self, Endpoint},
    profile::Profile,
    table::Style,
};
use crate::protocol::{Code, Result};

/// A provider that needs nothing but a key.
pub(super) struct Hosted {
    pub id: &'static str,
    pub api: Api,
    pub base_url: &'static str,
    /// How the names of its environment variables begin.
    pub variables: &'static str,
}

/// In order of preference.
pub(super) const HOSTED: [&Hosted; 4] = [&ANTHROPIC, &OPENAI, &GEMINI, &OPENROUTER];

pub(super) const ANTHROPIC: Hosted = Hosted {
    id: "anthropic",
    api: Api::Messages,
    base_url: "https://api.anthropic.com",
    variables: "ANTHROPIC",
};
pub(super) const OPENAI: Hosted = Hosted {
    id: "openai",
    api: Api::Responses,
    base_url: "https://api.openai.com/v1",
    variables: "OPENAI",
};
const GEMINI: Hosted = Hosted {
    id: "google",
    api: Api::ChatCompletions,
    base_url: "https://generativelanguage.googleapis.com/v1beta/openai",
    variables: "GEMINI",
};
const OPENROUTER: Hosted = Hosted {
    id: "openrouter",
    api: Api::ChatCompletions,
    base_url: "https://openrouter.ai/api/v1",
    variables: "OPENROUTER",
};

type KeyFn = dyn Fn() -> BoxFuture<'static, Result<String, String>> + Send + Sync;

#[derive(Clone)]
enum Key {
    None,
    Fixed(Arc<str>),
    Fetched(Arc<Fetcher>),
}

struct Fetcher {
    fetch: Box<KeyFn>,
    /// Stands for the account, since the key changes.
    account: u64,
    /// Kept so that it can be hidden from tools.
    last: parking_lot::Mutex<Option<Arc<str>>>,
}

/// A model server and the credentials for it.
///
/// Clones share their connections, whatever key each is then given, so make one per server:
///
/// ```
/// use subagent::models::{Api, Model, Provider};
///
/// let gateway = Provider::new("gateway", Api::ChatCompletions, "https://llm.example/v1")?;
/// let first = gateway.clone().key("first tenant's key").model("qwen3");
/// let second = gateway.key("second tenant's key").model("qwen3");
/// assert_ne!(first.info().account, second.info().account);
/// # Ok::<(), subagent::Error>(())
/// ```
#[derive(Clone)]
pub struct Provider {
    id: Arc<str>,
    pub(super) api: Api,
    /// Without its query, which may hold a key.
    base_url: Arc<str>,
    pub(super) endpoint: Arc<Endpoint>,
    key: Key,
    /// Whether the key goes in `Authorization`, or else in `x-api-key`.
    bearer: bool,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Provider {
    /// The server at `base_url`, whose models are named `id/…`.
    ///
    /// The URL is the one that the API's official SDK takes: OpenAI's formats expect its `/v1`,
    /// and Messages adds that where it is missing.
    pub fn new(id: &str, api: Api, base_url: &str) -> Result<Self> {
        let invalid = |why: &str| Code::InvalidRequest.with(format!("provider {id:?}: {why}"));
        if id.is_empty() || id.contains('/') {
            return Err(invalid("its id must not be empty or hold a slash"));
        }
        let mut url = (Url::parse(base_url.trim()).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| invalid("the base URL is not a valid http:// or https:// URL"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid(
                "credentials belong in a key or a header, not in the base URL",
            ));
        }
        let base = url.path().trim_end_matches('/');
        let base_url = (url.origin().ascii_serialization() + base).into();
        url.set_path(&match api {
            Api::ChatCompletions => format!("{base}/chat/completions"),
            Api::Responses => format!("{base}/responses"),
            Api::Messages => format!("{}/v1/messages", base.trim_end_matches("/v1")),
        });
        Ok(Self {
            id: id.into(),
            api,
            base_url,
            endpoint: Arc::new(Endpoint::new(url)),
            key: Key::None,
            bearer: api != Api::Messages,
            headers: Vec::new(),
        })
    }

    /// OpenAI, through Responses. Its models are named `openai/…`.
    pub fn openai(key: impl AsRef<str>) -> Self {
        Self::hosted(&OPENAI).key(key)
    }

    /// Anthropic. Its models are named `anthropic/…`.
    pub fn anthropic(key: impl AsRef<str>) -> Self {
        Self::hosted(&ANTHROPIC).key(key)
    }

    /// Google's Gemini API, through Chat Completions. Its models are named `google/…`.
    pub fn gemini(key: impl AsRef<str>) -> Self {
        Self::hosted(&GEMINI).key(key)
    }

    /// OpenRouter. Its models are named `openrouter/…`.
    pub fn openrouter(key: impl AsRef<str>) -> Self {
        Self::hosted(&OPENROUTER).key(key)
    }

    fn hosted(hosted: &Hosted) -> Self {
        Self::new(hosted.id, hosted.api, hosted.base_url).expect("a valid constant")
    }

    /// Sets the API key. A blank one is none.
    #[must_use]
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.key = match key.as_ref().trim() {
            "" => Key::None,
            key => Key::Fixed(key.into()),
        };
        self
    }

    /// Asks `fetch` for the key before every request, for keys that expire. It should cache them.
    /// If it fails, the request is retried like any other that could not be sent.
    #[must_use]
    pub fn key_fn<F, E>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: fmt::Display,
    {
        let fetch = move || -> BoxFuture<'static, _> {
            let key = fetch();
            Box::pin(async { key.await.map_err(|error| error.to_string()) })
        };
        self.key = Key::Fetched(Arc::new(Fetcher {
            fetch: Box::new(fetch),
            account: fastrand::u64(..),
            last: Default::default(),
        }));
        self
    }

    /// Sends this header with every request, in place of any of the same name.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let invalid = |why| Code::InvalidRequest.with(format!("provider {:?}: {why}", self.id));
        let name = HeaderName::try_from(name.trim())
            .map_err(|_| invalid("a header's name is not valid".into()))?;
        let mut value = HeaderValue::try_from(value.trim())
            .map_err(|_| invalid(format!("the value of the header {name} is not valid")))?;
        value.set_sensitive(http::names_secret(name.as_str()));
        self.headers.retain(|(other, _)| *other != name);
        self.headers.push((name, value));
        Ok(self)
    }

    /// Sends its requests with this client, for a proxy, certificates or a pool of your own.
    ///
    /// Build it with `redirect::Policy::none()`, or a redirect can take the key to another server.
    #[must_use]
    pub fn client(mut self, client: reqwest::Client) -> Self {
        self.endpoint = self.endpoint.through(client).into();
        self
    }

    pub(super) fn bearer(mut self) -> Self {
        self.bearer = true;
        self
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    /// Whether this is one of the providers whose models the built-in table lists.
    pub(super) fn is_hosted(&self) -> bool {
        HOSTED
            .iter()
            .any(|hosted| *self.base_url == *hosted.base_url)
    }

    /// The fixed key, and the values of headers whose names suggest a secret.
    pub(super) fn secrets(&self) -> impl Iterator<Item = &str> {
        let key = match &self.key {
            Key::Fixed(key) => Some(&**key),
            _ => None,
        };
        let values = self.headers.iter().map(|(_, value)| value);
        let values = values.filter(|value| value.is_sensitive());
        let tokens = values.filter_map(|value| http::bare_key(value.to_str().ok()?));
        key.into_iter().chain(tokens).chain(self.endpoint.secrets())
    }

    /// Those, and the key that was fetched last.
    pub(super) fn current_secrets(&self) -> impl Iterator<Item = Arc<str>> {
        let fetched = match &self.key {
            Key::Fetched(fetcher) => fetcher.last.lock().clone(),
            _ => None,
        };
        self.secrets().map(Arc::from).chain(fetched)
    }

    pub(super) fn account(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.base_url.hash(&mut hasher);
        self.secrets().for_each(|secret| secret.hash(&mut hasher));
        if let Key::Fetched(fetcher) = &self.key {
            fetcher.account.hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(super) fn fixed_headers(&self, profile: &Profile) -> Result<HeaderMap, ModelError> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        if self.api == Api::Messages {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        }
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
        if self.api == Api::Messages && profile.style == Style::Bound {
            let beta = HeaderValue::from_static("thinking-binding-controls-2026-08-01");
            headers.append("anthropic-beta", beta);
        }
        if let Key::Fixed(key) = &self.key {
            self.authorize(&mut headers, key)?;
        }
        Ok(headers)
    }

    /// Where keys expire: fetches one, adds it to `headers` and gives it.
    pub(super) async fn fetch_key(
        &self,
        headers: &mut HeaderMap,
    ) -> Result<Option<Arc<str>>, ModelError> {
        let Key::Fetched(fetcher) = &self.key else {
            return Ok(None);
        };
        let key = (fetcher.fetch)().await;
        let key =
            key.map_err(|error| ModelError::transient(format!("cannot get an API key: {error}")))?;
        let key = fetcher.last.lock().insert(key.trim().into()).clone();
        self.authorize(headers, &key)?;
        Ok(Some(key))
    }

    fn authorize(&self, headers: &mut HeaderMap, key: &str) -> Result<(), ModelError> {
        let (name, value) = match self.bearer {
            true => (AUTHORIZATION, format!("Bearer {key}")),
            false => (HeaderName::from_static("x-api-key"), key.into()),
        };
        let mut value = HeaderValue::try_from(value).map_err(|_| {
            ModelError::Fatal("the API key holds a line break or another control character".into())
        })?;
        value.set_sensitive(true);
        headers.entry(name).or_insert(value);
        Ok(())
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider")
            .field("id", &self.id)
            .field("api", &self.api)
            .field("base_url", &self.base_url)
            .finish_non_exhaustive()
    }
}
