//! Keeping a real model's replies in a file, and giving them again without it.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    models::{Completion, Model, ModelError, ModelInfo, Price, Reply, Request, Stream},
    protocol::{Message, Part, Usage, text},
    tools::Secrets,
};

/// A [`Model`] that records the replies of a real one, or replays them with no key and no network.
///
/// A reply is found again by the agent, context, system prompt, tools, request fields, prompts, steering messages and earlier
/// replies of its request, in whatever order subagents ask. Tool results and the runtime's notes do not count,
/// since they hold times and paths. A request that the file lacks fails its subagent, and says so.
///
/// ```no_run
/// use subagent::{models::Provider, testkit::Recording};
///
/// # fn main() -> std::io::Result<()> {
/// let model = match std::env::var("RECORD_WITH_KEY") {
///     Ok(key) => Recording::record("tests/refund.jsonl", Provider::anthropic(key).model("claude-haiku-4-5"))?,
///     Err(_) => Recording::replay("tests/refund.jsonl")?,
/// };
/// # Ok(())
/// # }
/// ```
pub struct Recording {
    info: ModelInfo,
    mode: Mode,
}

enum Mode {
    Record(Box<dyn Model>, Mutex<File>),
    /// Alike requests get their replies in turn, and the last of those again.
    Replay(Mutex<HashMap<String, VecDeque<Exchange>>>),
}

/// The first line of the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    model: Arc<str>,
    context_window: Option<u64>,
    max_tokens: Option<u64>,
    price: Option<Price>,
}

/// Each further line.
#[derive(Clone, Serialize, Deserialize)]
struct Exchange {
    /// A hash of the request.
    request: String,
    /// For whoever reads the file.
    prompt: String,
    outcome: Recorded,
    usage: Usage,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Recorded {
    Reply(Vec<Part>),
    Truncated(Vec<Part>),
    Overflow(String),
}

impl Recording {
    /// Passes requests to `model`, and writes its replies to a new file at `path`, as lines of JSON. The file
    /// has no header or address, and the model's keys are masked wherever they turn up.
    pub fn record(path: impl AsRef<Path>, model: impl Model) -> io::Result<Self> {
        let (info, mut file) = (
            model.info().clone(),
            File::create(&path).map_err(|it| named(&path, it))?,
        );
        let header = Header {
            model: info.name.clone(),
            context_window: info.context_window,
            max_tokens: info.max_tokens,
            price: info.price,
        };
        writeln!(file, "{}", json!(header))?;
        let mode = Mode::Record(Box::new(model), file.into());
        Ok(Self { info, mode })
    }

    /// Gives the replies in the file at `path`, under the name and price of the model that made them.
    pub fn replay(path: impl AsRef<Path>) -> io::Result<Self> {
        let parsed = fs::read_to_string(&path).and_then(|it| Ok(Self::parse(&it)?));
        parsed.map_err(|it| named(&path, it))
    }

    fn parse(file: &str) -> serde_json::Result<Self> {
        let mut lines = serde_json::Deserializer::from_str(file.trim_start_matches('\u{feff}'));
        let header = Header::deserialize(&mut lines)?;
        let mut exchanges = HashMap::<_, VecDeque<_>>::new();
        for exchange in lines.into_iter::<Exchange>() {
            let exchange = exchange?;
            exchanges
                .entry(exchange.request.clone())
                .or_default()
                .push_back(exchange);
        }
        let mut info = ModelInfo::new(header.model);
        (info.context_window, info.max_tokens, info.price) =
            (header.context_window, header.max_tokens, header.price);
        let mode = Mode::Replay(exchanges.into());
        Ok(Self { info, mode })
    }
}

impl Model for Recording {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        let secrets = || Secrets(self.secrets());
        let typed = request.messages.iter().rev().find_map(|it| it.typed());
        // It is masked before the cut, which could leave half of a key.
        let prompt = text::head(&secrets().mask(typed.unwrap_or_default().into()), 200).to_owned();
        let (hash, agent) = (hash(&request), request.place.agent.clone());
        Box::pin(async move {
            let exchange = match &self.mode {
                Mode::Replay(all) => {
                    let next = |alike: &mut VecDeque<Exchange>| match alike.len() {
                        1 => alike.front().cloned(),
                        _ => alike.pop_front(),
                    };
                    all.lock().get_mut(&hash).and_then(next).ok_or_else(|| {
                        ModelError::Fatal(format!(
                            "the recording has no reply to this request of {agent}, whose last prompt is {prompt:?}: \
                             if its prompts or tools have changed, record again"
                        ))
                    })?
                }
                Mode::Record(model, file) => {
                    let mut heard = Tee(Usage::default(), stream);
                    let reply = model.complete(request, &mut heard).await;
                    let outcome = match reply.clone() {
                        Ok(Reply {
                            parts,
                            truncated: false,
                        }) => Recorded::Reply(parts),
                        Ok(Reply { parts, .. }) => Recorded::Truncated(parts),
                        Err(ModelError::Overflow(message)) => Recorded::Overflow(message),
                        Err(error) => return Err(error),
                    };
                    let (request, usage) = (hash, heard.0);
                    let line = secrets().mask(
                        json!(Exchange {
                            request,
                            prompt,
                            outcome,
                            usage
                        })
                        .to_string(),
                    );
                    let unwritten = |error| {
                        ModelError::Fatal(format!("the recording cannot be written: {error}"))
                    };
                    return writeln!(file.lock(), "{line}")
                        .map_err(unwritten)
                        .and(reply);
                }
            };
            let (parts, truncated) = match exchange.outcome {
                Recorded::Reply(parts) => (parts, false),
                Recorded::Truncated(parts) => (parts, true),
                Recorded::Overflow(message) => return Err(ModelError::Overflow(message)),
            };
            Part::text_of(&parts)
                .split_inclusive(' ')
                .for_each(|word| stream.text(word));
            stream.usage(exchange.usage);
            Ok(Reply { parts, truncated })
        })
    }

    fn secrets(&self) -> Vec<Arc<str>> {
        match &self.mode {
            Mode::Record(model, _) => model.secrets(),
            Mode::Replay(_) => Vec::new(),
        }
    }
}

fn named(path: impl AsRef<Path>, error: io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("{}: {error}", path.as_ref().display()),
    )
}

/// Stands for what of a request is the same in every run of a test.
fn hash(request: &Request) -> String {
    let messages = request
        .messages
        .iter()
        .filter_map(|message| match &**message {
            Message::Assistant(parts) => {
                let calls = Part::calls_of(parts).map(|call| (&call.name, &call.arguments));
                Some(json!([Part::text_of(parts), Vec::from_iter(calls)]))
            }
            Message::User(content) if message.is_callers() => {
                let files = content.media().map(|it| xxh3_64(&it.data));
                Some(json!([message.typed(), Vec::from_iter(files)]))
            }
            _ => None,
        });
    // A skill's folder is named in full, and the project may be checked out anywhere.
    let project = std::env::current_dir().unwrap_or_default();
    let system = request.system.replace(&*project.to_string_lossy(), "");
    let options = json!([
        request.place.context,
        request.tools,
        request.thinking,
        request.sampling
    ]);
    let all = json!([
        request.place.agent,
        system,
        options,
        Vec::from_iter(messages)
    ]);
    format!("{:016x}", xxh3_64(all.to_string().as_bytes()))
}

/// Passes a reply on, and keeps its usage.
struct Tee<'a>(Usage, &'a mut dyn Stream);

impl Stream for Tee<'_> {
    fn text(&mut self, delta: &str) {
        self.1.text(delta);
    }

    fn usage(&mut self, usage: Usage) {
        self.0 = usage;
        self.1.usage(usage);
    }

    fn reasoning(&mut self, delta: &str) {
        self.1.reasoning(delta);
    }

    fn model(&mut self, model: &ModelInfo) {
        self.1.model(model);
    }

    fn unseen(&mut self, bytes: usize) {
        self.1.unseen(bytes);
    }

    fn alive(&mut self) {
        self.1.alive();
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording")
            .field("model", &self.info.name)
            .finish_non_exhaustive()
    }
}
