//! The interface between the turn loop and a language model.

use std::{pin::Pin, slice, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::{Message, Part, Place, Sampling, Thinking, ToolDefinition, Usage};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// One request to a model. A model that wraps another can replace any of its fields.
///
/// ```
/// use subagent::{Message, Place, models::{Collector, Model, Request}};
///
/// # async fn example(model: impl Model) -> Result<(), subagent::models::ModelError> {
/// let (place, messages) = (Place::new("greeter"), [Message::user("Hello.").into()]);
/// let mut heard = Collector::default();
/// let reply = model.complete(Request::new(&place, "Be brief.", &messages), &mut heard).await?;
/// println!("{} took {} tokens", heard.text, heard.usage.tokens());
/// # Ok(())
/// # }
/// ```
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
    /// The fields that its agent and its task add.
    pub sampling: Option<&'a Sampling>,
    /// The JSON Schema that a final answer must match. The system prompt says so too, and the runtime checks it.
    pub output: Option<&'a Value>,
    /// How many tries at this reply have failed.
    pub attempt: u32,
    /// With the shape of the request that it is for.
    encoded: Option<(&'a mut Encoded, Shape)>,
}

/// Where a request's parts are, which shows whether a model that wraps another has replaced one.
type Shape = ([(usize, usize); 5], Option<Thinking>);

impl<'a> Request<'a> {
    /// A request with no tools, thinking level, further fields or schema.
    pub fn new(place: &'a Place, system: &'a str, messages: &'a [Arc<Message>]) -> Self {
        Self {
            place,
            system,
            messages,
            tools: &[],
            thinking: None,
            sampling: None,
            output: None,
            attempt: 0,
            encoded: None,
        }
    }

    /// The same request for a shorter time, so that it can be sent more than once.
    pub fn reborrow(&mut self) -> Request<'_> {
        Request {
            encoded: (self.encoded.as_mut()).map(|(encoded, shape)| (&mut **encoded, *shape)),
            ..*self
        }
    }

    /// Makes it the next request of the conversation that `encoded` is kept for.
    pub(crate) fn continuing(mut self, encoded: &'a mut Encoded) -> Self {
        self.encoded = Some((encoded, self.shape()));
        self
    }

    fn shape(&self) -> Shape {
        fn span<T>(items: &[T]) -> (usize, usize) {
            (items.as_ptr().addr(), items.len())
        }
        let spans = [
            span(self.system.as_bytes()),
            span(self.messages),
            span(self.tools),
            span(self.sampling.map_or(&[], slice::from_ref)),
            span(self.output.map_or(&[], slice::from_ref)),
        ];
        (spans, self.thinking)
    }

    /// What `model` has encoded of this conversation, unless the request is no longer part of that.
    pub(super) fn encoded_by(
        &mut self,
        model: &ModelInfo,
        has_schema: bool,
    ) -> Option<&mut LastBody> {
        let shape = self.shape();
        let (encoded, _) = self.encoded.as_mut().filter(|it| it.1 == shape)?;
        let writer = Some((model.name.clone(), model.account, has_schema));
        if encoded.writer != writer {
            **encoded = Encoded {
                writer,
                ..Encoded::default()
            };
        }
        Some(&mut encoded.last)
    }
}

/// What an adapter has encoded of a conversation so far, so that it encodes each message once.
///
/// The turn loop keeps it between requests, and starts a new one whenever anything changes other
/// than by messages being appended.
#[derive(Debug, Default)]
pub(crate) struct Encoded {
    /// The model and account that it is for, since a host's model may pass requests to several, and whether
    /// it has the schema of the answer.
    writer: Option<(Arc<str>, u64, bool)>,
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

    /// More of the model's reasoning, as far as that is readable.
    fn reasoning(&mut self, delta: &str) {
        self.unseen(delta.len());
    }

    /// The request goes to this model from now on, for a model that wraps others. What was told before is
    /// billed to the last one, and its text is taken back.
    fn model(&mut self, _model: &ModelInfo) {
        self.alive();
    }

    /// This many more bytes of the reply that no reader is shown, such as a call's
    /// arguments. They go into the estimate for a request whose usage is never reported.
    fn unseen(&mut self, _bytes: usize) {
        self.alive();
    }

    /// Anything else that shows that the reply is still coming.
    fn alive(&mut self);
}

/// A [`Stream`] that keeps what it is told, for calling a [`Model`] without the runtime.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Collector {
    /// The reply's text so far.
    pub text: String,
    /// The reasoning so far.
    pub reasoning: String,
    /// The usage as it was last reported.
    pub usage: Usage,
    /// The model that all of that is from, if a wrapper has named one.
    pub model: Option<Arc<str>>,
}

impl Stream for Collector {
    fn text(&mut self, delta: &str) {
        self.text += delta;
    }

    fn usage(&mut self, usage: Usage) {
        self.usage = usage;
    }

    fn reasoning(&mut self, delta: &str) {
        self.reasoning += delta;
    }

    fn model(&mut self, model: &ModelInfo) {
        *self = Self::default();
        self.model = Some(model.name.clone());
    }

    fn alive(&mut self) {}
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
