//! One request to a model: its stream, its usage and the stall limit.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, Span};

use super::{run::Run, telemetry};
use crate::{
    client::Channel,
    environment::Clock,
    models::{
        Encoded, Model, ModelError, ModelInfo, Price, Reply, Request, Stream, compaction::estimate,
    },
    protocol::{
        Message, Part, ToolDefinition, Usage,
        session::{Clearance, Progress},
    },
};

/// What to ask a model.
pub struct Question<'a> {
    pub model: &'a dyn Model,
    pub system: &'a str,
    pub messages: &'a [Arc<Message>],
    pub tools: &'a [Arc<ToolDefinition>],
    /// The length of the system prompt, the messages' text and the tools together.
    pub bytes: usize,
    pub encoded: &'a mut Encoded,
    /// Whether it is the turn's own, which subscribers see and the task's fields and schema are for. A summary is not.
    pub is_turn: bool,
    /// How many tries at it have failed.
    pub attempt: u32,
}

/// One request, which fails if the model stays silent for too long, or at its limit.
pub async fn attempt(
    run: &Run,
    question: &mut Question<'_>,
    clearance: Clearance,
) -> Result<(Reply, Usage), ModelError> {
    let model = question.model.info();
    let span = telemetry::request_span(&run.span, &run.place, &model.name);
    let (heard, stall) = (
        AtomicBool::new(false),
        Duration::from_millis(clearance.stall_ms),
    );
    let mut listener = Listener {
        run,
        span: &span,
        model: model.name.clone(),
        price: model.price,
        began: Instant::now(),
        turn: question.is_turn.then_some(clearance.turn),
        heard: &heard,
        usage: Usage::default(),
        sent: question.bytes,
        received: 0,
        end: End::Cut,
    };
    let limit = Clock::later(
        Instant::now(),
        clearance
            .limit_ms
            .map_or(Duration::MAX, Duration::from_millis),
    );
    run.live_view.retract(&run.port.audience, &run.place);
    let (setup, model) = (&run.setup, question.model);
    let mut request = Request::new(&run.place, question.system, question.messages);
    (request.tools, request.thinking, request.attempt) =
        (question.tools, setup.thinking, question.attempt);
    if question.is_turn {
        request.sampling = Some(&setup.sampling).filter(|it| !it.is_empty());
        request.output = setup.output.as_ref().filter(|_| !setup.has_late_output);
    }
    let request = request.continuing(question.encoded);
    let mut was_silent = false;
    let reply = {
        let mut completion = model.complete(request, &mut listener);
        let (clock, mut heard_at) = (&run.port.env.shared.clock, Instant::now());
        let mut silence = pin!(sleep_until(Clock::later(heard_at, stall).min(limit)));
        let watched = poll_fn(|cx| {
            if let Poll::Ready(reply) = completion.as_mut().poll(cx) {
                return Poll::Ready(reply);
            }
            if heard.load(Relaxed) {
                heard.store(false, Relaxed);
                heard_at = Instant::now();
                run.live_view
                    .heard_at
                    .store(clock.timestamp(heard_at), Relaxed);
            }
            // Moving the timer only when it fires is far cheaper than for each token.
            while silence.as_mut().poll(cx).is_ready() {
                match Clock::later(heard_at, stall).min(limit) {
                    due if due > silence.deadline() => silence.as_mut().reset(due),
                    _ => {
                        was_silent = true;
                        return Poll::Ready(Err(ModelError::transient(format!(
                            "the model was silent for {stall:?}"
                        ))));
                    }
                }
            }
            Poll::Pending
        });
        watched.instrument(span.clone()).await
    };
    match &reply {
        Ok(reply) => {
            listener.end = End::Whole;
            listener.received = listener
                .received
                .max(reply.parts.iter().map(Part::bytes).sum());
        }
        Err(_) if listener.end == End::Cut && !was_silent => listener.end = End::Refused,
        Err(_) => {}
    }
    if let Err(error) = &reply {
        let kind = match error {
            ModelError::Transient { .. } if was_silent => "timeout",
            ModelError::Transient {
                retry_after: Some(_),
                ..
            } => "rate_limit",
            ModelError::Transient { .. } => "transient",
            ModelError::Overflow(_) => "overflow",
            ModelError::Fatal(_) => "fatal",
        };
        telemetry::fail(&span, kind, &error.to_string());
    }
    listener.bill(if reply.is_ok() { "ok" } else { "error" });
    Ok((reply?, listener.usage))
}

/// Hears one request out. However that ends, dropping this records its usage.
struct Listener<'a> {
    run: &'a Run,
    span: &'a Span,
    /// The model that has the request, its price, and since when.
    model: Arc<str>,
    price: Option<Price>,
    began: Instant,
    turn: Option<u32>,
    heard: &'a AtomicBool,
    /// What the server has reported.
    usage: Usage,
    /// How many bytes the request has.
    sent: usize,
    /// How many bytes of the reply have come.
    received: usize,
    end: End,
}

/// How a request would be over if it were dropped now.
#[derive(Clone, Copy, PartialEq)]
enum End {
    /// Before any of the reply.
    Cut,
    CutInReply,
    /// With an error in place of a reply, which providers do not bill.
    Refused,
    Whole,
    /// It is over, and its usage is on record.
    Billed,
}

impl Listener<'_> {
    /// The usage as reported, with an estimate for what was not.
    fn usage_in_full(&self) -> Usage {
        let mut usage = self.usage;
        if self.end == End::Refused {
            return usage;
        }
        let is_unreported = usage.tokens() == 0;
        if usage.tokens() == usage.output {
            usage.input = estimate(self.sent);
            usage.estimated += usage.input;
        }
        if is_unreported || self.end != End::Whole {
            let more = estimate(self.received).saturating_sub(usage.output);
            usage.output += more;
            usage.estimated += more;
        }
        usage
    }

    fn bill(&mut self, outcome: &str) {
        let mut usage = self.usage_in_full();
        if !(usage.cost.is_normal() && usage.cost > 0.0) {
            usage.cost = self.price.map_or(0.0, |price| price.of(&usage));
        }
        telemetry::request_ended(self.span, &self.model, outcome, &usage, self.began);
        self.run.tell(Progress::Used(self.model.clone(), usage));
        self.end = End::Billed;
    }

    fn write(&mut self, channel: Channel, delta: &str) {
        self.unseen(delta.len());
        if let Some(turn) = self.turn.filter(|_| !delta.is_empty()) {
            let Run {
                live_view,
                port,
                place,
                ..
            } = self.run;
            live_view.write(&port.audience, place, turn, channel, delta);
        }
    }
}

impl Stream for Listener<'_> {
    fn text(&mut self, delta: &str) {
        self.write(Channel::Text, delta);
    }

    fn reasoning(&mut self, delta: &str) {
        self.write(Channel::Reasoning, delta);
    }

    fn model(&mut self, model: &ModelInfo) {
        // One that has said nothing has cost nothing.
        if self.end == End::CutInReply {
            self.bill("error");
            self.run
                .live_view
                .retract(&self.run.port.audience, &self.run.place);
        }
        (self.model, self.price, self.began) = (model.name.clone(), model.price, Instant::now());
        (self.usage, self.received, self.end) = (Usage::default(), 0, End::Cut);
        self.heard.store(true, Relaxed);
    }

    fn usage(&mut self, usage: Usage) {
        self.alive();
        self.usage = usage;
    }

    fn unseen(&mut self, bytes: usize) {
        self.alive();
        self.received += bytes;
    }

    fn alive(&mut self) {
        self.end = End::CutInReply;
        self.heard.store(true, Relaxed);
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        if self.end != End::Billed {
            self.bill("cut");
        }
    }
}
