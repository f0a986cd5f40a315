mod discovery;
mod failures;
mod fields;
mod media;
mod names;
mod replies;
mod requests;
mod server;
mod strict;
mod transport;

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::{
    Api, Collector, Encoded, Model, ModelError, Provider, ProviderModel, Reply, Request,
    wire::{self, Chat, Format, Messages, Reader, Responses},
};
use crate::protocol::{Message, Part, Place, SubagentId, Thinking, ToolDefinition, Usage};

const APIS: [Api; 3] = [Api::ChatCompletions, Api::Responses, Api::Messages];

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    }
}

/// A model that no request is sent to.
fn model(api: Api, id: &str) -> ProviderModel {
    Provider::new("test", api, "http://127.0.0.1/v1")
        .unwrap()
        .model(id)
}

fn data_file(name: &str) -> Vec<u8> {
    std::fs::read(format!(
        "{}/tests/data/wire/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

fn recording(api: Api, name: &str) -> Vec<u8> {
    let format = match api {
        Api::ChatCompletions => "chat",
        Api::Responses => "responses",
        Api::Messages => "messages",
    };
    data_file(&format!("{format}_{name}.sse"))
}

fn sse(events: impl IntoIterator<Item = Value>) -> Vec<u8> {
    let event = |data: Value| match data["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    events.into_iter().map(event).collect::<String>().into()
}

type Outcome = Result<Reply, ModelError>;

/// Reads a response's body, which arrives as `chunks`.
fn read<'a>(
    api: Api,
    model: &ProviderModel,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> (Outcome, Collector) {
    fn run<'a, F: Format>(
        mut reader: Reader<F>,
        chunks: impl IntoIterator<Item = &'a [u8]>,
    ) -> Outcome {
        chunks
            .into_iter()
            .try_for_each(|chunk| reader.feed(chunk))?;
        reader.finish()
    }
    let (profile, mut heard) = (&model.profile, Collector::default());
    let outcome = match api {
        Api::ChatCompletions => run::<Chat>(Reader::new(profile, &mut heard), chunks),
        Api::Responses => run::<Responses>(Reader::new(profile, &mut heard), chunks),
        Api::Messages => run::<Messages>(Reader::new(profile, &mut heard), chunks),
    };
    (outcome, heard)
}

fn read_whole(api: Api, body: &[u8]) -> Outcome {
    read(api, &model(api, "m"), [body]).0
}

/// The name and arguments of each call.
fn calls(reply: &Reply) -> Vec<(&str, &str)> {
    Part::calls_of(&reply.parts)
        .map(|call| (&*call.name, &*call.arguments))
        .collect()
}

/// What the turn loop keeps between requests.
struct Conversation {
    place: Place,
    messages: Vec<Arc<Message>>,
    tools: Vec<Arc<ToolDefinition>>,
    thinking: Option<Thinking>,
    encoded: Encoded,
}

impl Conversation {
    fn new(prompt: &str) -> Self {
        let read = ToolDefinition {
            name: "read".into(),
            description: "Read a file.".into(),
            parameters: json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}),
        };
        Self {
            place: Place {
                session: "test".parse().unwrap(),
                subagent: SubagentId::MAIN,
                ancestors: Vec::new(),
                agent: "scout".into(),
                generation: 1,
                context: None,
            },
            messages: vec![Arc::new(Message::User(prompt.into()))],
            tools: vec![Arc::new(read)],
            thinking: None,
            encoded: Encoded::default(),
        }
    }

    fn push(&mut self, message: Message) {
        self.messages.push(Arc::new(message));
    }

    fn request(&mut self) -> Request<'_> {
        let mut request = Request::new(&self.place, "You are a helpful assistant.", &self.messages);
        (request.tools, request.thinking) = (&self.tools, self.thinking);
        request.continuing(&mut self.encoded)
    }

    fn body(&mut self, api: Api, model: &ProviderModel) -> bytes::Bytes {
        let encode = match api {
            Api::ChatCompletions => wire::encode::<Chat>,
            Api::Responses => wire::encode::<Responses>,
            Api::Messages => wire::encode::<Messages>,
        };
        encode(&model.profile, &mut self.request(), None).unwrap()
    }

    /// The body, which a strict server accepts.
    fn json(&mut self, api: Api, model: &ProviderModel) -> Value {
        let body = serde_json::from_slice(&self.body(api, model)).unwrap();
        assert_eq!(strict::check(api, &body), Ok(()), "{body}");
        body
    }

    async fn ask(&mut self, model: &dyn Model) -> Outcome {
        model
            .complete(self.request(), &mut Collector::default())
            .await
    }
}

async fn ask(model: &dyn Model) -> Outcome {
    Conversation::new("Hello.").ask(model).await
}
