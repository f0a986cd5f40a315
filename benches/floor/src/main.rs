//! The practical limit: a bare reqwest and serde_json agent loop, and nothing else.

use bench_common::{Answer, FirstText, Peer, READ_DESCRIPTION, Result, SYSTEM_PROMPT};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize)]
struct Request<'a> {
    model: &'a str,
    stream: bool,
    stream_options: StreamOptions,
    tools: &'a Value,
    messages: &'a [Message<'a>],
}

#[derive(Serialize)]
struct StreamOptions {
    include_usage: bool,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Message<'a> {
    System {
        content: &'a str,
    },
    User {
        content: &'a str,
    },
    Assistant {
        tool_calls: Vec<ToolCall>,
    },
    Tool {
        tool_call_id: String,
        content: String,
    },
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "function")]
struct ToolCall {
    id: String,
    function: Function,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Function {
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Delta,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<String>,
    #[serde(default)]
    tool_calls: Vec<ToolCallDelta>,
}

#[derive(Deserialize)]
struct ToolCallDelta {
    index: usize,
    #[serde(default)]
    id: String,
    function: Function,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: u64,
}

#[derive(Deserialize)]
struct ReadArgs {
    path: String,
}

#[derive(Default)]
struct Turn {
    text: String,
    calls: Vec<ToolCall>,
    input_tokens: u64,
}

impl Turn {
    fn absorb(&mut self, chunk: Chunk) {
        self.input_tokens += chunk.usage.map_or(0, |usage| usage.prompt_tokens);
        for Choice { delta } in chunk.choices {
            self.text.extend(delta.content);
            for part in delta.tool_calls {
                if part.index >= self.calls.len() {
                    self.calls.resize_with(part.index + 1, ToolCall::default);
                }
                let call = &mut self.calls[part.index];
                call.id += &part.id;
                call.function.name += &part.function.name;
                call.function.arguments += &part.function.arguments;
            }
        }
    }
}

struct Floor {
    http: reqwest::Client,
    url: reqwest::Url,
    tools: Value,
}

impl Floor {
    async fn turn(&self, messages: &[Message<'_>], first: &mut FirstText) -> Result<Turn> {
        let request = self.http.post(self.url.clone()).json(&Request {
            model: "scripted",
            stream: true,
            stream_options: StreamOptions {
                include_usage: true,
            },
            tools: &self.tools,
            messages,
        });
        let mut response = request
            .bearer_auth("unused")
            .send()
            .await?
            .error_for_status()?;

        let (mut turn, mut pending) = (Turn::default(), Vec::new());
        while let Some(bytes) = response.chunk().await? {
            pending.extend_from_slice(&bytes);
            let end = pending
                .iter()
                .rposition(|&b| b == b'\n')
                .map_or(0, |at| at + 1);
            for line in str::from_utf8(&pending[..end])?.lines() {
                match line.strip_prefix("data: ") {
                    None | Some("[DONE]") => {}
                    Some(data) => turn.absorb(serde_json::from_str(data)?),
                }
            }
            pending.drain(..end);
            if !turn.text.is_empty() {
                *first = None;
            }
        }
        Ok(turn)
    }
}

impl Peer for Floor {
    const NAME: &str = "floor";

    async fn new(base_url: &str, _: usize) -> Result<Self> {
        let read = json!({
            "name": "read",
            "description": READ_DESCRIPTION,
            "parameters": bench_common::read_parameters(),
        });
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().build()?,
            url: format!("{base_url}/chat/completions").parse()?,
            tools: json!([{"type": "function", "function": read}]),
        })
    }

    async fn run(&self, prompt: &str, mut first: FirstText) -> Result<Answer> {
        let mut messages = vec![
            Message::System {
                content: SYSTEM_PROMPT,
            },
            Message::User { content: prompt },
        ];
        let mut input_tokens = 0;
        loop {
            let turn = self.turn(&messages, &mut first).await?;
            input_tokens += turn.input_tokens;
            if turn.calls.is_empty() {
                return Ok(Answer {
                    text: turn.text,
                    input_tokens,
                });
            }
            let mut results = Vec::new();
            for call in &turn.calls {
                let ReadArgs { path } = serde_json::from_str(&call.function.arguments)?;
                results.push(Message::Tool {
                    tool_call_id: call.id.clone(),
                    content: tokio::fs::read_to_string(path).await?,
                });
            }
            messages.push(Message::Assistant {
                tool_calls: turn.calls,
            });
            messages.append(&mut results);
        }
    }
}

fn main() -> Result<()> {
    bench_common::main::<Floor>()
}
