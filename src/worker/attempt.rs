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
use tracing::{Instrument, field::Empty};

use super::run::Run;
use crate::{
    client::Delta,
    environment::Clock,
    models::{Encoded, Model, ModelError, Price, Reply, Request, Stream, compaction::estimate},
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
    /// Whether its text is the turn's, which subscribers see. A summary is nobody's.
    pub is_streamed: bool,
}

/// One request, which fails if the model stays silent for too long, or at its limit.
pub async fn attempt(
    run: &Run,
    question: &mut Question<'_>,
    clearance: Clearance,
) -> Result<(Reply, Usage), ModelError> {
    let span = tracing::info_span!(
        parent: &run.span,
        "chat",
        gen_ai.operation.name = "chat",
        gen_ai.request.model = &*run.setup.model,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    );
    let (heard, stall) = (
        AtomicBool::new(false),
        Duration::from_millis(clearance.stall_ms),
    );
    let mut listener = Listener {
        run,
        price: question.model.info().price,
        turn: question.is_streamed.then_some(clearance.turn),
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
    listener.retract();
    let Question {
        model,
        system,
        messages,
        tools,
        encoded,
        ..
    } = question;
    let request = Request::new(
        &run.place,
        system,
        messages,
        tools,
        run.setup.thinking,
        encoded,
    );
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
    let usage = listener.usage;
    span.record(
        "gen_ai.usage.input_tokens",
        usage.tokens().saturating_sub(usage.output),
    );
    span.record("gen_ai.usage.output_tokens", usage.output);
    Ok((reply?, usage))
}

/// Hears one request out. However that ends, dropping this records its usage.
struct Listener<'a> {
    run: &'a Run,
    price: Option<Price>,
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

    fn publish(&self, turn: u32, reset: bool, text: &str) {
        for feed in [&self.run.port.deltas, &self.run.live_view.deltas] {
            feed.send(|| Delta {
                subagent_id: self.run.id.subagent,
                generation: self.run.place.generation,
                turn,
                reset,
                text: text.into(),
            });
        }
    }

    /// Tells subscribers to forget a reply that broke off. It stays the output until there is more.
    fn retract(&self) {
        let mut draft = self.run.live_view.draft.lock();
        if let Some(turn) = draft.turn.take() {
            self.publish(turn, true, "");
        }
    }
}

impl Stream for Listener<'_> {
    fn text(&mut self, delta: &str) {
        self.unseen(delta.len());
        let Some(turn) = self.turn.filter(|_| !delta.is_empty()) else {
            return;
        };
        let mut draft = self.run.live_view.draft.lock();
        if draft.turn.replace(turn).is_none() {
            draft.text.clear();
        }
        draft.text.push_str(delta);
        self.publish(turn, false, delta);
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
        let mut usage = self.usage_in_full();
        if !(usage.cost.is_normal() && usage.cost > 0.0) {
            usage.cost = self.price.map_or(0.0, |price| price.of(&usage));
        }
        self.run.tell(Progress::Used(usage));
    }
}
