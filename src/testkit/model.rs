//! A model that does as it is told, and checks histories as a strict provider does.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use tokio::sync::watch;

use super::{Fault, Scene, Step};
use crate::{
    models::{Completion, Model, ModelError, ModelInfo, Price, Reply, Request, Stream},
    protocol::{Part, ToolCall, Usage},
};

/// What a [`ScriptedModel`] has seen.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Log {
    /// Every request, in order.
    pub requests: Vec<Arc<Scene>>,
    /// How many are open now.
    pub open: usize,
    /// The most that were ever open at once.
    pub most_open: usize,
    /// Why each request was refused that a strict provider would refuse.
    pub rejected: Vec<String>,
    attempts: HashMap<u64, usize>,
    gates: BTreeSet<String>,
}

/// A [`Model`] for tests, on the real or the paused clock. Clones share one [`Log`].
///
/// ```
/// use subagent::{Supervisor, Task, testkit::{ScriptedModel, Step, script}};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> subagent::Result<()> {
/// let model = ScriptedModel::new();
/// let supervisor = Supervisor::builder().model(model.clone()).start().await?;
/// let child = script([Step::text("42")]);
/// let parent = script([Step::spawn([("scout", child)]), Step::join(), Step::text("It is $OUTPUTS.")]);
///
/// let report = supervisor.new_session().await?.run(Task::new("lead", parent)).await?;
/// assert_eq!(report.output.as_deref(), Some("It is 42."));
/// assert_eq!(model.log().requests.len(), 4);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct ScriptedModel {
    info: ModelInfo,
    decide: Arc<Decide>,
    log: watch::Sender<Log>,
}

type Decide = dyn Fn(&Scene) -> Result<Step, String> + Send + Sync;

impl Default for ScriptedModel {
    fn default() -> Self {
        Self::new()
    }
}

impl ScriptedModel {
    /// A model called `scripted/model` that follows the latest [`script`](super::script()) in each
    /// conversation, and otherwise answers `done`.
    pub fn new() -> Self {
        Self {
            info: ModelInfo::new("scripted/model"),
            decide: Arc::new(Scene::scripted_step),
            log: watch::Sender::default(),
        }
    }

    /// A model that asks `decide` for each reply.
    pub fn with(decide: impl Fn(&Scene) -> Step + Send + Sync + 'static) -> Self {
        Self {
            decide: Arc::new(move |scene| Ok(decide(scene))),
            ..Self::new()
        }
    }

    /// Calls it `provider/id`.
    pub fn named(mut self, name: &str) -> Self {
        self.info.name = name.into();
        self
    }

    /// Gives it a context window. It counts a token for every four bytes, and refuses more.
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.info.context_window = Some(tokens);
        self
    }

    /// Gives it a price.
    pub fn price(mut self, price: Price) -> Self {
        self.info.price = Some(price);
        self
    }

    /// What it has seen so far.
    pub fn log(&self) -> Log {
        self.log.borrow().clone()
    }

    /// Waits until `condition` holds.
    pub async fn until(&self, condition: impl FnMut(&Log) -> bool) {
        let _ = self.log.subscribe().wait_for(condition).await;
    }

    /// Lets every step go on that [waits](Step::when) for this gate, now or later.
    pub fn open(&self, gate: &str) {
        self.log.send_modify(|log| log.gates.extend([gate.into()]));
    }

    /// Takes a request as far as the first byte of its reply.
    pub(super) async fn begin(&self, scene: Scene) -> Result<Performance, String> {
        let scene = Arc::new(scene);
        let mut attempt = 0;
        self.log.send_modify(|log| {
            log.requests.push(scene.clone());
            log.open += 1;
            log.most_open = log.most_open.max(log.open);
            let attempts = log.attempts.entry(scene.fingerprint()).or_default();
            attempt = std::mem::replace(attempts, *attempts + 1);
        });
        let open = Open(self.log.clone());
        let step = scene.check().and_then(|()| (self.decide)(&scene));
        let mut step =
            step.inspect_err(|why| self.log.send_modify(|log| log.rejected.push(why.clone())))?;
        if let Some(gate) = &step.gate {
            self.until(|log| log.gates.contains(gate)).await;
        }
        if let Some(delay_ms) = step.delay_ms {
            tokio::time::sleep(Duration::from_millis(delay_ms)).await;
        }

        let calls = step.tool_calls.iter_mut().enumerate().map(|(index, call)| {
            scene.fill_ids(&mut call.arguments);
            ToolCall {
                id: format!("call_{}_{index}", scene.messages.len()),
                name: call.name.clone(),
                // A string goes as it is, so that a script can hold malformed arguments.
                arguments: call
                    .arguments
                    .as_str()
                    .map_or_else(|| call.arguments.to_string(), Into::into),
                opaque: None,
            }
        });
        let (calls, text): (Vec<_>, _) = (calls.collect(), scene.fill_text(&step.text));
        let tokens = |bytes: usize| bytes.div_ceil(4) as u64;
        let usage = Usage {
            input: tokens(
                scene.system.len()
                    + scene
                        .messages
                        .iter()
                        .map(|message| message.bytes())
                        .sum::<usize>(),
            ),
            output: tokens(
                text.len() + calls.iter().map(|call| call.arguments.len()).sum::<usize>(),
            ),
            ..Usage::default()
        };
        let overflow = self
            .info
            .context_window
            .filter(|window| usage.input > *window)
            .map(|_| Fault::Overflow);
        let fault = overflow
            .or(step.faults.get(attempt).copied())
            .or(step.always);
        Ok(Performance {
            text,
            calls,
            usage,
            fault,
            pace: step.pace_ms.map(Duration::from_millis),
            _open: open,
        })
    }
}

/// A reply that is ready to be played.
pub(super) struct Performance {
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub usage: Usage,
    pub fault: Option<Fault>,
    pace: Option<Duration>,
    _open: Open,
}

/// Counts as an open request until it is dropped.
struct Open(watch::Sender<Log>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.send_modify(|log| log.open -= 1);
    }
}

impl Model for ScriptedModel {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        let scene = Scene::of(&request);
        Box::pin(async move {
            let performance = self.begin(scene).await.map_err(ModelError::Fatal)?;
            match performance.fault {
                Some(Fault::ServerError) => {
                    return Err(ModelError::transient("a scripted server error"));
                }
                Some(Fault::BadKey) => return Err(ModelError::Fatal("a scripted bad key".into())),
                Some(Fault::Overflow) => {
                    return Err(ModelError::Overflow("a scripted overflow".into()));
                }
                Some(Fault::RateLimit(seconds)) => {
                    let message = "a scripted rate limit".into();
                    let retry_after = Some(Duration::from_secs(seconds));
                    return Err(ModelError::Transient {
                        message,
                        retry_after,
                    });
                }
                _ => {}
            }
            stream.usage(performance.usage);
            for word in performance.text.split_inclusive(' ') {
                stream.text(word);
                if let Some(pace) = performance.pace {
                    tokio::time::sleep(pace).await;
                }
            }
            match performance.fault {
                Some(Fault::Hang) => std::future::pending().await,
                Some(Fault::Cut) => Err(ModelError::transient("a scripted cut in the stream")),
                Some(Fault::Panic) => super::crash("a scripted crash"),
                fault => {
                    let text = Some(Part::Text(performance.text))
                        .filter(|text| *text != Part::Text(String::new()));
                    Ok(Reply {
                        parts: text
                            .into_iter()
                            .chain(performance.calls.into_iter().map(Part::Call))
                            .collect(),
                        truncated: fault == Some(Fault::Truncate),
                    })
                }
            }
        })
    }
}

impl fmt::Debug for ScriptedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScriptedModel")
            .field("name", &self.info.name)
            .finish_non_exhaustive()
    }
}
