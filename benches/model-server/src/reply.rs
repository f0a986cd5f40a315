//! Rendering steps as chat completions, streamed or whole.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::{
    StatusCode,
    body::{Body, Frame},
    header::{CONTENT_TYPE, HeaderValue},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{request::ChatRequest, script::Step, stats::InFlight};

const CREATED: u64 = 1_700_000_000;
const ARGUMENT_FRAGMENTS: usize = 3;

pub type Response = hyper::Response<Either<Full<Bytes>, Events>>;

pub fn json(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).expect("replies have only string keys");
    respond("application/json", Either::Left(body.into()))
}

pub fn error(status: StatusCode, message: &str) -> Response {
    let (kind, code) = match status.as_u16() {
        429 => ("rate_limit_error", Some("rate_limit_exceeded")),
        500.. => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    let error = json!({"message": message, "type": kind, "param": null, "code": code});
    let mut response = json(&json!({"error": error}));
    *response.status_mut() = status;
    response
}

fn respond(content_type: &'static str, body: Either<Full<Bytes>, Events>) -> Response {
    let mut response = Response::new(body);
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

/// The answer to one request.
pub struct Completion<'a> {
    step: &'a Step,
    model: &'a str,
    /// Position in the conversation, which makes ids both repeatable and distinct within it.
    position: usize,
    prompt_tokens: usize,
}

impl<'a> Completion<'a> {
    pub fn new(request: &'a ChatRequest, step: &'a Step, request_bytes: usize) -> Self {
        Self {
            step,
            model: &request.model,
            position: request.message_count(),
            prompt_tokens: request_bytes / 4,
        }
    }

    pub fn whole(&self) -> Response {
        let content = self.step.content();
        let text = (!content.is_empty()).then(|| content.concat());
        let mut message = json!({"role": "assistant", "content": text});
        if !self.step.tool_calls.is_empty() {
            let calls = self.step.tool_calls.iter().enumerate();
            message["tool_calls"] = calls
                .map(|(index, call)| self.tool_call(index, &call.name, &call.arguments()))
                .collect();
        }
        json(&json!({
            "id": format!("chatcmpl-{}", self.position),
            "object": "chat.completion",
            "created": CREATED,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": self.step.finish_reason()}],
            "usage": self.usage(self.deltas().len()),
        }))
    }

    pub fn streamed(&self, in_flight: InFlight) -> Response {
        let head = self.chunk_head();
        let deltas = self.deltas();
        let usage = self.usage(deltas.len());
        let finish = Value::from(self.step.finish_reason()).to_string();

        let mut events = vec![chunk(&head, r#"{"role":"assistant","content":""}"#, "null")];
        events.extend(deltas.iter().map(|delta| chunk(&head, delta, "null")));
        events.push(chunk(&head, "{}", &finish));
        events.push(format!("{head}\"choices\":[],\"usage\":{usage}}}\n\n").into());
        events.push(Bytes::from_static(b"data: [DONE]\n\n"));
        Events::respond(events, self.step, in_flight)
    }

    /// A stream that sends one chunk and then stays open until the client leaves.
    pub fn stalled(&self, in_flight: InFlight) -> Response {
        let delta = json!({"role": "assistant", "content": self.step.content().first()});
        let event = chunk(&self.chunk_head(), &delta.to_string(), "null");
        Events::respond(vec![event], self.step, in_flight)
    }

    /// The start that all of this answer's events share, rendered once.
    fn chunk_head(&self) -> String {
        format!(
            r#"data: {{"id":"chatcmpl-{}","object":"chat.completion.chunk","created":{CREATED},"model":{},"#,
            self.position,
            Value::from(self.model),
        )
    }

    /// The content and tool call deltas, as JSON text.
    fn deltas(&self) -> Vec<String> {
        let content = self.step.content().into_iter();
        let mut deltas: Vec<String> = content
            .map(|text| format!(r#"{{"content":{}}}"#, Value::from(text)))
            .collect();
        for (index, call) in self.step.tool_calls.iter().enumerate() {
            let mut opening = self.tool_call(index, &call.name, "");
            opening["index"] = index.into();
            deltas.push(json!({"tool_calls": [opening]}).to_string());

            let arguments: Vec<char> = call.arguments().chars().collect();
            let size = arguments.len().div_ceil(ARGUMENT_FRAGMENTS).max(1);
            for fragment in arguments.chunks(size).map(String::from_iter) {
                let part = json!({"index": index, "function": {"arguments": fragment}});
                deltas.push(json!({"tool_calls": [part]}).to_string());
            }
        }
        deltas
    }

    fn tool_call(&self, index: usize, name: &str, arguments: &str) -> Value {
        json!({
            "id": format!("call_{}_{index}", self.position),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        })
    }

    fn usage(&self, completion_tokens: usize) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
        })
    }
}

/// One event. `delta` and `finish` are JSON text.
fn chunk(head: &str, delta: &str, finish: &str) -> Bytes {
    let choices = r#""choices":[{"index":0,"delta":"#;
    [
        head,
        choices,
        delta,
        r#","finish_reason":"#,
        finish,
        "}]}\n\n",
    ]
    .concat()
    .into()
}

/// A server-sent event body, one HTTP chunk per event.
pub struct Events {
    events: std::vec::IntoIter<Bytes>,
    hang: bool,
    pace: Option<tokio::time::Interval>,
    _in_flight: InFlight,
}

impl Events {
    pub fn respond(events: Vec<Bytes>, step: &Step, in_flight: InFlight) -> Response {
        let body = Self {
            events: events.into_iter(),
            hang: step.hang,
            pace: (step.pace_ms > 0)
                .then(|| tokio::time::interval(Duration::from_millis(step.pace_ms))),
            _in_flight: in_flight,
        };
        respond("text/event-stream", Either::Right(body))
    }
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if let Some(pace) = &mut self.pace {
            ready!(pace.poll_tick(cx));
        }
        match self.events.next() {
            Some(event) => Poll::Ready(Some(Ok(Frame::data(event)))),
            // Never woken: hyper drops the body when the client disconnects.
            None if self.hang => Poll::Pending,
            None => Poll::Ready(None),
        }
    }
}
