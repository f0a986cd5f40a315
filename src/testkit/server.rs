//! A scripted model behind OpenAI's Chat Completions API, on loopback.

use std::{convert::Infallible, io, net::Ipv4Addr, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{Fault, Scene, ScriptedModel, model::Performance};
use crate::protocol::{Content, Message, Part, Sampling, ToolCall, ToolResult};

/// A running server. Dropping it stops it from accepting connections.
#[derive(Debug)]
pub struct Server {
    base_url: String,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl Server {
    /// What to give a [`Provider`](crate::models::Provider), or a program as `OPENAI_BASE_URL`.
    pub fn base_url(&self) -> &str {
        &self.base_url
    }
}

impl ScriptedModel {
    /// Serves this model on a free port of 127.0.0.1, under any model id.
    pub async fn serve(&self) -> io::Result<Server> {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        let routes = Router::new().route("/v1/chat/completions", post(complete));
        let app = routes
            .layer(DefaultBodyLimit::disable())
            .with_state(self.clone());
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
        let task = tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Server {
            base_url,
            _task: AbortOnDropHandle::new(task),
        })
    }
}

#[derive(Deserialize)]
struct ChatRequest {
    messages: Vec<ChatMessage>,
    #[serde(default)]
    tools: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum ChatMessage {
    #[serde(alias = "developer")]
    System {
        content: String,
    },
    User {
        content: UserContent,
    },
    Assistant {
        content: Option<String>,
        #[serde(default)]
        tool_calls: Vec<ChatCall>,
    },
    Tool {
        tool_call_id: String,
        content: String,
    },
}

/// Text, or parts of which only the text is kept.
#[derive(Deserialize)]
#[serde(untagged)]
enum UserContent {
    Text(String),
    Parts(Vec<Value>),
}

impl From<UserContent> for Content {
    fn from(content: UserContent) -> Self {
        let text = |part: &Value| {
            part["text"]
                .as_str()
                .map_or_else(|| format!("[{}]", part["type"]), Into::into)
        };
        match content {
            UserContent::Text(text) => text.into(),
            UserContent::Parts(parts) => Vec::from_iter(parts.iter().map(text)).join("\n").into(),
        }
    }
}

#[derive(Deserialize)]
struct ChatCall {
    id: String,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: String,
}

impl From<ChatRequest> for Scene {
    fn from(request: ChatRequest) -> Self {
        let (mut system, mut messages) = (String::new(), Vec::new());
        for message in request.messages {
            match message {
                ChatMessage::System { content } => system = content,
                ChatMessage::User { content } => messages.push(Message::User(content.into())),
                ChatMessage::Assistant {
                    content,
                    tool_calls,
                } => {
                    let calls = tool_calls.into_iter().map(
                        |ChatCall {
                             id,
                             function: Function { name, arguments },
                         }| {
                            Part::Call(ToolCall {
                                id,
                                name,
                                arguments,
                                opaque: None,
                            })
                        },
                    );
                    messages.push(Message::Assistant(
                        content.map(Part::Text).into_iter().chain(calls).collect(),
                    ));
                }
                ChatMessage::Tool {
                    tool_call_id: call_id,
                    content,
                } => {
                    let result = ToolResult {
                        call_id,
                        content: content.into(),
                        is_error: false,
                    };
                    match messages.last_mut() {
                        Some(Message::Results(results)) => results.push(result),
                        _ => messages.push(Message::Results(vec![result])),
                    }
                }
            }
        }
        let names = request
            .tools
            .iter()
            .filter_map(|tool| tool["function"]["name"].as_str());
        Self {
            place: None,
            system,
            messages: messages.into_iter().map(Arc::new).collect(),
            tools: names.map(String::from).collect(),
            thinking: None,
            sampling: Sampling::new(),
            at: tokio::time::Instant::now(),
        }
    }
}

async fn complete(
    State(model): State<ScriptedModel>,
    Json(request): Json<ChatRequest>,
) -> Response {
    let refuse = |status, code: &str, message: &str| {
        (
            status,
            Json(json!({"error": {"message": message, "code": code}})),
        )
    };
    let performance = match model.begin(request.into()).await {
        Ok(performance) => performance,
        Err(why) => {
            return refuse(StatusCode::BAD_REQUEST, "invalid_request_error", &why).into_response();
        }
    };
    match performance.fault {
        Some(Fault::ServerError) => refuse(
            StatusCode::INTERNAL_SERVER_ERROR,
            "server_error",
            "a scripted server error",
        )
        .into_response(),
        Some(Fault::BadKey) => refuse(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "a scripted bad key",
        )
        .into_response(),
        Some(Fault::Overflow) => refuse(
            StatusCode::BAD_REQUEST,
            "context_length_exceeded",
            "a scripted overflow",
        )
        .into_response(),
        Some(Fault::RateLimit(seconds)) => {
            let refusal = refuse(
                StatusCode::TOO_MANY_REQUESTS,
                "rate_limit_exceeded",
                "a scripted rate limit",
            );
            ([(header::RETRY_AFTER, seconds.to_string())], refusal).into_response()
        }
        _ => (
            [(header::CONTENT_TYPE, "text/event-stream")],
            events(performance),
        )
            .into_response(),
    }
}

fn events(performance: Performance) -> Body {
    let chunk = |delta: Value, finish: Option<&str>| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]});
    let words = performance
        .text
        .split_inclusive(' ')
        .map(|word| json!({"content": word}));
    let calls = performance.calls.iter().enumerate().map(|(index, call)| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]})
    });
    let mut events: Vec<_> = words
        .chain(calls)
        .map(|delta| chunk(delta, None).to_string())
        .collect();
    let finish = match performance.fault {
        None if performance.calls.is_empty() => Some("stop"),
        None => Some("tool_calls"),
        Some(Fault::Truncate) => Some("length"),
        Some(_) => None,
    };
    if finish.is_some() {
        let usage = json!({"prompt_tokens": performance.usage.input, "completion_tokens": performance.usage.output});
        events.extend([
            chunk(json!({}), finish).to_string(),
            json!({"choices": [], "usage": usage}).to_string(),
            "[DONE]".into(),
        ]);
    }
    let body: String = events
        .iter()
        .map(|event| format!("data: {event}\n\n"))
        .collect();
    let body = stream::iter([Ok::<_, Infallible>(body)]);
    match performance.fault {
        // The request counts as open until the client leaves, and the body is dropped.
        Some(Fault::Hang) => Body::from_stream(body.chain(stream::once(async move {
            let _open = performance;
            std::future::pending().await
        }))),
        _ => Body::from_stream(body),
    }
}
