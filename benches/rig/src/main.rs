//! One streamed multi-turn rig agent on a bare tokio task per subagent, sharing one client.

use bench_common::{Answer, FirstText, Peer, READ_DESCRIPTION, Result, SYSTEM_PROMPT};
use futures::StreamExt;
use rig::{
    agent::{AgentBuilder, MultiTurnStreamItem},
    providers::openai::{OpenAI, OpenAIConfig},
    streaming::{Item, StreamEvent},
    tool::{Tool, ToolContext},
};
use serde::Deserialize;

struct Read;

#[derive(Deserialize)]
struct ReadArgs {
    path: String,
}

impl Tool for Read {
    const NAME: &'static str = "read";
    type Args = ReadArgs;
    type Output = String;
    type Error = std::io::Error;

    fn description(&self) -> String {
        READ_DESCRIPTION.into()
    }

    fn parameters(&self) -> serde_json::Value {
        bench_common::read_parameters()
    }

    async fn call(&self, _: &mut ToolContext, args: ReadArgs) -> std::io::Result<String> {
        tokio::fs::read_to_string(args.path).await
    }
}

struct Rig(OpenAI);

impl Peer for Rig {
    const NAME: &str = "rig";

    async fn new(base_url: &str, _: usize) -> Result<Self> {
        Ok(Self(
            OpenAIConfig::new("unused").with_base_url(base_url).client(),
        ))
    }

    async fn run(&self, prompt: &str, mut first: FirstText) -> Result<Answer> {
        // An agent each: sharing one between concurrent runs measured up to twice the CPU.
        let mut stream = AgentBuilder::new(self.0.chat("scripted"))
            .preamble(SYSTEM_PROMPT)
            .default_max_turns(200)
            .tool(Read)
            .build()
            .prompt(prompt)
            .stream();
        let mut answer = None;
        while let Some(item) = stream.next().await {
            match item? {
                MultiTurnStreamItem::StreamAssistantItem(Item::Event(StreamEvent::Text {
                    ..
                })) => {
                    drop(first.take());
                }
                MultiTurnStreamItem::FinalResponse(response) => {
                    answer = Some(Answer {
                        text: response.output(),
                        input_tokens: response.usage().input_tokens.unwrap_or(0),
                    });
                }
                _ => {}
            }
        }
        Ok(answer.ok_or("no final response")?)
    }
}

fn main() -> Result<()> {
    bench_common::main::<Rig>()
}
