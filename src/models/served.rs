//! One model of a provider.

use std::{fmt, sync::Arc};

use reqwest::header::HeaderMap;

use super::{
    Api, Completion, Model, ModelError, ModelInfo, Price, Provider, Request, Stream, failure, http,
    profile::Profile,
    wire::{self, Chat, Format, Messages, Reader, Responses},
};
use crate::protocol::Thinking;

/// A [`Model`] that a [`Provider`] serves. Its sizes, price and thinking levels come from the
/// built-in table unless they are set here.
#[derive(Clone)]
pub struct ProviderModel {
    provider: Provider,
    pub(super) profile: Profile,
    headers: Result<HeaderMap, ModelError>,
}

impl Provider {
    /// The model that the server knows as `id`.
    pub fn model(&self, id: &str) -> ProviderModel {
        let mut profile = Profile::new(self.id(), self.api, self.endpoint.host(), id);
        profile.info.account = self.account();
        ProviderModel {
            headers: self.fixed_headers(&profile),
            provider: self.clone(),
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
        self.profile.info.max_tokens = Some(tokens);
        self.profile.output_limit = Some(tokens);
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
        let body = wire::encode::<F>(&self.profile, &mut request);
        Box::pin(async move {
            let Self {
                provider, profile, ..
            } = self;
            let mut fetched = None;
            let result = async {
                let mut response = {
                    let mut headers = self.headers.clone()?;
                    fetched = provider.fetch_key(&mut headers).await?;
                    provider.endpoint.post(headers, body).await?
                };
                let mut reader = Reader::<F>::new(profile, stream);
                http::receive(&mut response, &mut reader).await?;
                reader.finish()
            };
            result.await.map_err(|error| {
                let secrets = provider.secrets().chain(fetched.as_deref());
                failure::publish(error, &profile.info.name, secrets)
            })
        })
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
