//! A model that turns to others when it fails.

use std::{fmt, sync::Arc};

use super::{Completion, Cooldowns, Model, ModelError, ModelInfo, Request, Stream};

/// A [`Model`] that asks its models in order, until one answers. It has the name of the first.
///
/// Each request is billed to the model that had it, and [`Info::model`](crate::Info::model) names the last.
/// A model whose provider has asked for a pause goes last until that is over, and a retry, as after a
/// model has stayed silent, begins with the next.
///
/// ```
/// use subagent::models::{Fallback, Provider};
///
/// let model = Fallback::new(Provider::anthropic("key").model("claude-sonnet-5-6"))
///     .or(Provider::openai("key").model("gpt-6.2-sol"));
/// ```
pub struct Fallback {
    models: Vec<Arc<dyn Model>>,
    info: ModelInfo,
    cooldowns: Cooldowns,
}

impl Fallback {
    /// Begins with `model`.
    pub fn new(model: impl Model) -> Self {
        Self {
            info: ModelInfo {
                // A pause for one of its models is none for the others.
                account: fastrand::u64(..),
                ..model.info().clone()
            },
            models: vec![Arc::new(model)],
            cooldowns: Cooldowns::default(),
        }
    }

    /// Turns to `model` when all so far have failed. Histories are kept within the smallest context window.
    #[must_use]
    pub fn or(mut self, model: impl Model) -> Self {
        let (info, next) = (&mut self.info, model.info());
        info.context_window = info
            .context_window
            .into_iter()
            .chain(next.context_window)
            .min();
        // A limit in dollars can be kept only if every price is known.
        info.price = next.price.and(info.price);
        self.models.push(Arc::new(model));
        self
    }
}

impl Model for Fallback {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn complete<'a>(
        &'a self,
        mut request: Request<'a>,
        stream: &'a mut dyn Stream,
    ) -> Completion<'a> {
        let mut models = Vec::from_iter(&self.models);
        models.rotate_left(request.attempt as usize % self.models.len());
        models.sort_by_cached_key(|it| self.cooldowns.paused_until(it.info().account, 0));
        Box::pin(async move {
            let (mut messages, mut pauses) = (Vec::new(), Vec::new());
            for model in models {
                stream.model(model.info());
                match model.complete(request.reborrow(), stream).await {
                    Err(ModelError::Fatal(message)) => messages.push(message),
                    Err(ModelError::Transient {
                        message,
                        retry_after,
                    }) => {
                        retry_after.inspect(|it| self.cooldowns.begin(model.info().account, *it));
                        messages.push(message);
                        pauses.push(retry_after);
                    }
                    reply_or_overflow => return reply_or_overflow,
                }
            }
            let message = messages.join("; ");
            Err(match pauses.into_iter().min() {
                Some(retry_after) => ModelError::Transient {
                    message,
                    retry_after,
                },
                None => ModelError::Fatal(message),
            })
        })
    }

    fn secrets(&self) -> Vec<Arc<str>> {
        self.models.iter().flat_map(|it| it.secrets()).collect()
    }
}

impl fmt::Debug for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.models.iter().map(|it| &it.info().name);
        f.debug_tuple("Fallback")
            .field(&Vec::from_iter(names))
            .finish()
    }
}
