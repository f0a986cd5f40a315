//! One model of a provider.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::{
    Api, Completion, Model, ModelError, ModelInfo, Price, Provider, Request, Stream, failure, http,
    profile::Profile,
    wire::{self, Chat, Format, Messages, Reader, Responses},
};
use crate::protocol::{Sampling, Thinking};

/// How many refused schemas a model remembers.
const MAX_REFUSED: usize = 64;

/// A [`Model`] that a [`Provider`] serves. Its sizes, price and thinking levels come from the
/// built-in table unless they are set here.
#[derive(Clone)]
pub struct ProviderModel {
    provider: Provider,
    pub(super) profile: Profile,
    headers: Result<HeaderMap, ModelError>,
    /// The latest schemas that the server would not hold it to.
    refused: Arc<Mutex<Vec<Value>>>,
}

impl Provider {
    /// The model that the server knows as `id`.
    pub fn model(&self, id: &str) -> ProviderModel {
        let mut profile = Profile::new(self.id(), self.api, self.endpoint.host(), id);
        profile.info.account = self.account();
        ProviderModel {
            headers: self.fixed_headers(&profile),
            provider: self.clone(),
            refused: Arc::default(),
            profile,
        }
    }
}

impl ProviderModel {
    /// Sets how many tokens fit in one request and its reply.
    #[must_use]
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.profile.info.context_window = Some(tokens);
        self
    }

    /// Limits each reply to this many tokens.
    #[must_use]
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.profile.limit_output(tokens);
        self
    }

    /// Sets the temperature and other fields of its requests.
    #[must_use]
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.profile.add_fields(&sampling);
        self
    }

    /// Says whether it takes images. If not, it is sent a note in place of each. By default it does if it is in
    /// the built-in table, or served by Anthropic, OpenAI or Google.
    #[must_use]
    pub fn sees_images(mut self, sees: bool) -> Self {
        self.profile.sees_images = sees;
        self
    }

    /// The same for PDFs.
    #[must_use]
    pub fn sees_documents(mut self, sees: bool) -> Self {
        self.profile.sees_documents = sees;
        self
    }

    /// Sets the price.
    #[must_use]
    pub fn price(mut self, price: Price) -> Self {
        self.profile.info.price = Some(price);
        self
    }

    /// Sets the thinking levels that the model has. With none, it is never asked to think.
    #[must_use]
    pub fn thinking_levels(mut self, levels: impl IntoIterator<Item = Thinking>) -> Self {
        self.profile.set_levels(levels);
        self
    }

    fn exchange<'a, F: Format + 'a>(
        &'a self,
        mut request: Request<'a>,
        stream: &'a mut dyn Stream,
    ) -> Completion<'a> {
        let mut own = None;
        if let Some(sampling) = request.sampling {
            own.insert(Box::new(self.profile.clone()))
                .add_fields(sampling);
        }
        let profile = own.as_deref().unwrap_or(&self.profile);
        let schema = request.output.filter(|schema| {
            (request.tools.is_empty() || profile.has_schema_with_tools)
                && !self.refused.lock().contains(schema)
        });
        let body = wire::encode::<F>(profile, &mut request, schema);
        Box::pin(async move {
            let (provider, profile) = (&self.provider, own.as_deref().unwrap_or(&self.profile));
            let mut fetched = None;
            let result = async {
                let mut response = {
                    let body = body?;
                    let mut headers = self.headers.clone()?;
                    fetched = provider.fetch_key(&mut headers).await?;
                    provider.endpoint.post(headers, body).await?
                };
                let mut reader = Reader::<F>::new(profile, stream);
                http::receive(&mut response, &mut reader).await?;
                reader.finish()
            };
            result.await.map_err(|error| {
                let error = self.without_schema(error, schema);
                let secrets = provider.secrets().chain(fetched.as_deref());
                failure::publish(error, &profile.info.name, secrets)
            })
        })
    }
}

impl ProviderModel {
    /// Has a request tried again without its `schema`, if that is what the server has refused. The prompt has
    /// the schema too, and the runtime checks the answer.
    fn without_schema(&self, error: ModelError, schema: Option<&Value>) -> ModelError {
        let Some(schema) = schema.filter(|_| failure::is_about_schema(&error)) else {
            return error;
        };
        let mut refused = self.refused.lock();
        refused.insert(0, schema.clone());
        refused.truncate(MAX_REFUSED);
        ModelError::transient(error.to_string())
    }
}

impl Model for ProviderModel {
    fn info(&self) -> &ModelInfo {
        &self.profile.info
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        match self.provider.api {
            Api::ChatCompletions => self.exchange::<Chat>(request, stream),
            Api::Responses => self.exchange::<Responses>(request, stream),
            Api::Messages => self.exchange::<Messages>(request, stream),
        }
    }

    fn secrets(&self) -> Vec<Arc<str>> {
        self.provider.current_secrets().collect()
    }
}

impl fmt::Debug for ProviderModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProviderModel")
            .field("provider", &self.provider)
            .field("info", &self.profile.info)
            .finish_non_exhaustive()
    }
}
