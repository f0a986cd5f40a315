//! The interface between the turn loop and a language model.

use std::{pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::Deserialize;

use crate::protocol::{Message, Part, Place, Thinking, ToolDefinition, Usage};

/// What [`Model::complete`] returns. Write it as `Box::pin(async move { … })`.
pub type Completion<'a> = Pin<Box<dyn Future<Output = Result<Reply, ModelError>> + Send + 'a>>;

/// A language model. The runtime retries, times out, counts and compacts around it.
pub trait Model: Send + Sync + 'static {
    /// Its name, sizes and price.
    fn info(&self) -> &ModelInfo;

    /// Makes one request, once, and tells `stream` of the reply as it arrives.
    ///
    /// The future is dropped to cancel, which must end the request.
    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a>;

    /// Keys that this model holds, which the runtime keeps from tools.
    fn secrets(&self) -> Vec<Arc<str>> {
        Vec::new()
    }
}

impl<M: Model + ?Sized> Model for Arc<M> {
    fn info(&self) -> &ModelInfo {
        (**self).info()
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        (**self).complete(request, stream)
    }

    fn secrets(&self) -> Vec<Arc<str>> {
        (**self).secrets()
    }
}

/// Facts about a [`Model`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// `provider/id`.
    pub name: Arc<str>,
    /// Tokens that fit in one request and its reply, if known.
    pub context_window: Option<u64>,
    /// Tokens that fit in one reply, if known.
    pub max_tokens: Option<u64>,
    /// The price, if known.
    pub price: Option<Price>,
    /// Models with the same number share a rate limit: a `Retry-After` for one pauses all.
    pub account: u64,
}

impl ModelInfo {
    /// A model called `provider/id`, with unknown sizes and price and a rate limit of its own.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self {
            name: name.into(),
            context_window: None,
            max_tokens: None,
            price: None,
            account: fastrand::u64(..),
        }
    }
}

/// US dollars per million tokens of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields mirror those of `Usage`")]
pub struct Price {
    pub input: f64,
    pub output: f64,
    pub cache_read: f64,
    pub cache_write: f64,
}

impl Price {
    /// What the tokens in `usage` cost.
    pub fn of(&self, usage: &Usage) -> f64 {
        let millionths = self.input * usage.input as f64
            + self.output * usage.output as f64
            + self.cache_read * usage.cache_read as f64
            + self.cache_write * usage.cache_write as f64;
        millionths / 1e6
    }
}

/// One request to a model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// Who asks.
    pub place: &'a Place,
    /// The system prompt.
    pub system: &'a str,
    /// The history. It begins with a user message, does not end with a reply, and has a result
    /// for every tool call.
    pub messages: &'a [Arc<Message>],
    /// The tools that the model may call.
    pub tools: &'a [Arc<ToolDefinition>],
    /// `None` leaves it to the provider.
    pub thinking: Option<Thinking>,
    encoded: &'a mut Encoded,
    as_made: Shape,
}

/// Where a request's parts are, which shows whether a model that wraps another has replaced one.
type Shape = ([(usize, usize); 3], Option<Thinking>);

impl<'a> Request<'a> {
    pub(crate) fn new(
        place: &'a Place,
        system: &'a str,
        messages: &'a [Arc<Message>],
        tools: &'a [Arc<ToolDefinition>],
        thinking: Option<Thinking>,
        encoded: &'a mut Encoded,
    ) -> Self {
        let mut request = Self {
            place,
            system,
            messages,
            tools,
            thinking,
            encoded,
            as_made: Shape::default(),
        };
        request.as_made = request.shape();
        request
    }

    fn shape(&self) -> Shape {
        fn span<T>(items: &[T]) -> (usize, usize) {
            (items.as_ptr().addr(), items.len())
        }
        (
            [
                span(self.system.as_bytes()),
                span(self.messages),
                span(self.tools),
            ],
            self.thinking,
        )
    }

    /// What `model` has encoded of this conversation, unless the request is no longer part of that.
    pub(super) fn encoded_by(&mut self, model: &ModelInfo) -> Option<&mut LastBody> {
        let writer = Some((model.name.clone(), model.account));
        if self.encoded.writer != writer {
            *self.encoded = Encoded {
                writer,
                ..Encoded::default()
            };
        }
        (self.shape() == self.as_made).then_some(&mut self.encoded.last)
    }
}

/// What an adapter has encoded of a conversation so far, so that it encodes each message once.
///
/// The turn loop keeps it between requests, and starts a new one whenever anything changes other
/// than by messages being appended.
#[derive(Debug, Default)]
pub(crate) struct Encoded {
    /// The model and account that it is for. A host's model may pass requests to several.
    writer: Option<(Arc<str>, u64)>,
    pub last: LastBody,
}

#[derive(Debug, Default)]
pub(crate) struct LastBody {
    /// The last request body.
    pub body: Bytes,
    /// How much of `body` the next one begins with.
    pub prefix: usize,
    /// How many messages that part holds.
    pub messages: usize,
}

/// Hears of a reply while it arrives. Each call also resets the stall limit.
pub trait Stream: Send {
    /// More of the reply's text.
    fn text(&mut self, delta: &str);

    /// The request's usage so far, which counts even if the request then fails or is cancelled.
    /// Where `cost` is 0, the runtime works it out from the model's price. Without any report, it
    /// estimates the tokens, unless the request fails before any of the reply has come.
    fn usage(&mut self, usage: Usage);

    /// This many more bytes of the reply that are not its text, such as reasoning or a call's
    /// arguments. They go into the estimate for a request whose usage is never reported.
    fn unseen(&mut self, _bytes: usize) {
        self.alive();
    }

    /// Anything else that shows that the reply is still coming.
    fn alive(&mut self);
}

/// A whole reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// What the model said, in order.
    pub parts: Vec<Part>,
    /// The output limit cut it short. None of its tool calls will run.
    pub truncated: bool,
}

/// Why a request gave no whole reply. The message must hold no key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The same request may work later: a broken stream, a connection error, a busy server.
    #[error("{message}")]
    Transient {
        /// What went wrong.
        message: String,
        /// How long the server asked everyone on this account to wait.
        retry_after: Option<Duration>,
    },
    /// The history does not fit the context window.
    #[error("{0}")]
    Overflow(String),
    /// Retrying cannot help: a bad key, an exhausted quota, a refused request.
    #[error("{0}")]
    Fatal(String),
}

impl ModelError {
    /// A failure that is worth retrying.
    pub fn transient(message: impl Into<String>) -> Self {
        Self::Transient {
            message: message.into(),
            retry_after: None,
        }
    }
}
