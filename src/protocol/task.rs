//! What a spawn asks for, and what it gets.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Agent, Code, Media, Message, Result, SUBAGENT_TOOL, Sampling, Strategy, Thinking, is_zero,
    millis, strings, text,
};

/// The most bytes in one prompt or steering message.
const MAX_PROMPT_BYTES: usize = 1 << 20;
/// The most in a task's context, which every subagent beneath it has on record.
const MAX_CONTEXT_BYTES: usize = 16 << 10;

/// Work for a new subagent.
///
/// ```
/// use std::time::Duration;
///
/// let task = subagent::Task::new("scout", "Where are retries configured?")
///     .label("retries")
///     .timeout(Duration::from_secs(60));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub(crate) agent: String,
    /// The agent's definition, if the task brings that along.
    pub(crate) definition: Option<Arc<Agent>>,
    pub(crate) prompt: String,
    pub(crate) attachments: Vec<Media>,
    pub(crate) instructions: Option<String>,
    pub(crate) history: Vec<Message>,
    pub(crate) context: Option<Result<Arc<serde_json::Value>>>,
    pub(crate) sampling: Sampling,
    pub(crate) label: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) thinking: Option<Thinking>,
    pub(crate) cwd: Option<PathBuf>,
    pub(crate) skills: Option<Vec<String>>,
    pub(crate) timeout_ms: Option<u64>,
    pub(crate) max_turns: Option<u32>,
    pub(crate) deadline_ms: Option<u64>,
    pub(crate) fork: bool,
    pub(crate) key: Option<String>,
    pub(crate) output: Option<serde_json::Value>,
    pub(crate) output_type: Option<OutputType>,
    /// Set by a function or a tool, in place of `key`.
    pub(crate) step: Option<Arc<str>>,
    /// From `pi_subagent`: the agent is a built-in one, and the session holds fewer records.
    pub(crate) flat: bool,
    /// A model has written it, and not the host's code.
    pub(crate) is_from_model: bool,
}

/// The call that both starts a subagent and waits for it. Its caller never has to remove the
/// record: once the call is over, the record goes when another spawn needs the place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Awaited {
    /// [`Session::run`](crate::Session::run).
    Run,
    /// The `delegate` call with this id, by which it finds its child again after a crash.
    Delegate(Arc<str>),
    /// [`Children::run`](crate::Children::run), in a function or a tool.
    Code,
}

/// How a function's value becomes its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Returns {
    Text,
    Json,
}

/// An idempotency key, and the [fingerprint](Task::fingerprint) of the task that it was given with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keyed {
    pub key: Arc<str>,
    pub task: u64,
}

/// The Rust type that a task asked for, which can be stricter than its schema.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutputType {
    pub name: &'static str,
    pub read: fn(&str) -> serde_json::Result<()>,
}

impl PartialEq for OutputType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Task {
    /// A task for the agent of this name. The subagent sees `prompt`, and unless it is a [fork](Self::fork),
    /// nothing of its parent.
    pub fn new(agent: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self {
            agent: agent.into(),
            prompt: prompt.into(),
            ..Self::default()
        }
    }

    /// A task whose prompt is `input` as JSON, which is what a [function](crate::SupervisorBuilder::agent_fn)
    /// takes. A string stays as it is.
    ///
    /// # Errors
    /// If JSON cannot hold `input`.
    pub fn with_input(agent: impl Into<String>, input: &impl Serialize) -> Result<Self> {
        let prompt = text::from_value(input);
        let prompt = prompt.map_err(|error| {
            Code::InvalidRequest.with(format!("the input is not JSON: {error}"))
        })?;
        Ok(Self::new(agent, prompt))
    }

    /// A [prompt](crate::Session::prompt) for the main agent, which stays the agent that it was.
    pub fn main(prompt: impl Into<String>) -> Self {
        Self::new("", prompt)
    }

    /// A task for an agent that is defined on the spot. It need not be known to the session, also not when
    /// the work is resumed or continued.
    pub fn of(agent: Agent, prompt: impl Into<String>) -> Self {
        let name = agent.name.clone();
        Self {
            definition: Some(agent.into()),
            ..Self::new(name, prompt)
        }
    }

    /// More work for a subagent that exists. Give it to [`resume_with`](crate::Subagent::resume_with).
    pub fn follow_up(prompt: impl Into<String>) -> Self {
        Self::new("", prompt)
    }

    /// Adds an image or a PDF to the prompt. This needs the feature `media`.
    pub fn attach(mut self, media: Media) -> Self {
        self.attachments.push(media);
        self
    }

    /// Adds to the agent's system prompt, for this subagent alone.
    pub fn instructions(mut self, instructions: impl Into<String>) -> Self {
        self.instructions = Some(instructions.into());
        self
    }

    /// Starts the subagent from this conversation, such as an earlier [transcript](crate::Subagent::transcript).
    /// Each tool call in it must have its result.
    pub fn history(mut self, messages: impl IntoIterator<Item = Message>) -> Self {
        self.history = messages.into_iter().collect();
        self
    }

    /// Sets a value that the tools, policies and guardrails of the subagent and all beneath it can
    /// [read](crate::Place::context), also after a restart. No model sees it.
    ///
    /// It is stored and shown with the [`Setup`], so it should hold ids, and no keys. The limit is 16 KiB of JSON.
    pub fn context(mut self, context: impl Serialize) -> Self {
        let refuse = |why| Code::InvalidRequest.with(format!("the task's context {why}"));
        self.context = Some(match serde_json::to_value(context) {
            Ok(json) if json.to_string().len() <= MAX_CONTEXT_BYTES => Ok(json.into()),
            Ok(_) => Err(refuse("has more than 16 KiB".into())),
            Err(error) => Err(refuse(format!("is not JSON: {error}"))),
        });
        self
    }

    /// Sets the temperature and other fields of its requests, over the agent's.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.sampling = sampling;
        self
    }

    /// A few words to show in lists. Default: the agent's name.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Stands for what it asks for, apart from its label and limits. Archives hold it, so the way
    /// in which it is made must not change.
    pub(crate) fn fingerprint(&self) -> u64 {
        let cwd = self.cwd.as_deref().map(Path::to_string_lossy);
        let files = Vec::from_iter(self.attachments.iter().map(|it| xxh3_64(&it.data)));
        let rare = [
            self.fork.then(|| json!("fork")),
            (!files.is_empty()).then(|| json!({"files": files})),
            self.context.as_ref().map(|it| json!({"context": it})),
            self.instructions
                .as_ref()
                .map(|it| json!({"instructions": it})),
            (!self.history.is_empty()).then(|| json!({"history": self.history})),
            self.definition
                .as_ref()
                .map(|it| json!({"agent": [it.prompt, it.tools]})),
        ];
        let usual = [json!(self.agent), json!(self.prompt.trim()), json!(cwd)];
        let asked =
            serde_json::Value::from_iter(usual.into_iter().chain(rare.into_iter().flatten()));
        // JSON numbers hold 53 bits in many languages, through which snapshots pass.
        xxh3_64(asked.to_string().as_bytes()) >> 11
    }

    /// Stands for all that makes its answer what it is. Archives hold a hash of it too.
    pub(crate) fn likeness(&self) -> String {
        let usual = json!([
            self.fingerprint(),
            self.model,
            self.thinking,
            self.skills,
            self.output
        ]);
        match self.sampling.is_empty() {
            true => usual.to_string(),
            false => json!([usual, self.sampling]).to_string(),
        }
    }

    /// Refuses what only a new subagent can be given.
    pub(crate) fn check_follow_up(&self, agent: &str) -> Result<()> {
        let given = [
            (
                "another agent",
                self.definition.is_some() || !["", agent].contains(&&*self.agent),
            ),
            ("a history", !self.history.is_empty()),
            ("a fork", self.fork),
            ("a directory", self.cwd.is_some()),
            ("a key", self.key.is_some()),
            ("a label", self.label.is_some()),
        ];
        match given.iter().find(|(_, is_given)| *is_given) {
            Some((what, _)) => Err(Code::InvalidRequest.with(format!(
                "a follow-up cannot have {what}: spawn a new subagent for that"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn keyed(&self) -> Option<Keyed> {
        let key = self.key.as_deref()?.into();
        Some(Keyed {
            key,
            task: self.fingerprint(),
        })
    }

    /// Labels a model's task with the start of its prompt, for a tool that takes no label.
    pub(crate) fn labelled_by_prompt(mut self) -> Self {
        (self.label, self.is_from_model) = (self.start_of_prompt(), true);
        self
    }

    pub(crate) fn start_of_prompt(&self) -> Option<String> {
        let first_line = self.prompt.trim().lines().next();
        first_line.map(|line| text::head(line, 60).into())
    }

    /// Overrides the agent's model.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.model = Some(model.into());
        self
    }

    /// Overrides the agent's thinking level.
    pub fn thinking(mut self, thinking: Thinking) -> Self {
        self.thinking = Some(thinking);
        self
    }

    /// The working directory, inside the granted paths. Default: the parent's.
    pub fn cwd(mut self, cwd: impl Into<PathBuf>) -> Self {
        self.cwd = Some(cwd.into());
        self
    }

    /// Uses these skills in place of the agent's.
    pub fn skills(mut self, skills: impl IntoIterator<Item: Into<String>>) -> Self {
        self.skills = Some(strings(skills));
        self
    }

    /// Lowers the session's limit on working time per generation.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout_ms = Some(millis::of(timeout));
        self
    }

    /// Sets a [deadline](crate::Agent::deadline) for each generation, or lowers the agent's.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline_ms = Some(millis::of(deadline));
        self
    }

    /// Starts the subagent from its parent's conversation, which for a host's task is the main agent's.
    ///
    /// With the parent's agent, as in `Task::main(prompt).fork()`, its requests begin as the parent's do, so
    /// the provider's cache serves them.
    pub fn fork(mut self) -> Self {
        self.fork = true;
        self
    }

    /// Lowers the session's limit on turns per generation.
    pub fn max_turns(mut self, max_turns: u32) -> Self {
        self.max_turns = Some(max_turns);
        self
    }

    /// Has the task run once, however often it is given to `spawn`, `run` or `prompt`.
    ///
    /// The same key gives the same subagent while that is on record, and its report for
    /// [a day](crate::SupervisorBuilder::remember_keys) after that, whatever the end state. The
    /// key with another agent, prompt, attachment, context, instructions, history or directory is refused. For the keys of a function's children, see
    /// [`Children`](crate::Children).
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Requires an answer that is a valid `T`. Read it with [`Report::value`](crate::Report::value).
    pub fn output<T: JsonSchema + DeserializeOwned>(mut self) -> Self {
        self.output_type = Some(OutputType {
            name: std::any::type_name::<T>(),
            read: |json| serde_json::from_str::<T>(json).map(drop),
        });
        self.output_schema(schemars::schema_for!(T).into())
    }

    /// Requires an answer that matches this JSON Schema.
    pub fn output_schema(mut self, schema: serde_json::Value) -> Self {
        self.output = Some(schema);
        self
    }
}

/// Refuses text that cannot be a prompt or a steering message.
pub(crate) fn check_prompt(what: &str, text: &str) -> Result<()> {
    let problem = match text.len() {
        bytes if bytes > MAX_PROMPT_BYTES => {
            format!("is {bytes} bytes and the limit is 1 MiB: put the bulk in a file and name it")
        }
        _ if text.trim().is_empty() => "is blank: it needs some text".into(),
        _ => return Ok(()),
    };
    Err(Code::InvalidRequest.with(format!("the {what} {problem}")))
}

/// A subagent's effective configuration. It is fixed at the spawn, except that each follow-up
/// cuts the tools to the session's grant again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Setup {
    /// The agent that it was made from.
    pub agent: Arc<str>,
    /// `provider/id`.
    pub model: Arc<str>,
    /// Its thinking level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thinking: Option<Thinking>,
    /// The fields that its agent and its task add to requests.
    #[serde(skip_serializing_if = "Sampling::is_empty")]
    pub sampling: Sampling,
    /// The [context](Task::context) of its task, or else of its parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<Arc<serde_json::Value>>,
    /// The tools that it has. An entry that ends in `*` stands for a family, such as a server's.
    pub tools: Vec<String>,
    /// The tools that its agent asks for and the session does not grant.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub withheld_tools: Vec<String>,
    /// The tools that its agent rules out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disallowed_tools: Vec<String>,
    /// Its working directory, relative to its parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<PathBuf>,
    /// The skills in its system prompt.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skills: Vec<String>,
    /// The agents that it may spawn. `None` allows any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agents: Option<Vec<String>>,
    /// Its own limit on working time, which applies where it is below the session's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// Its own limit on turns, which applies where it is below the session's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_turns: Option<u32>,
    /// The JSON Schema of its answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<serde_json::Value>,
    /// The name of the Rust type of its answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) output_type: Option<String>,
    /// The schema came after the conversation began, and giving it to the provider would cost the cached prefix.
    #[serde(skip_serializing_if = "is_zero")]
    pub(crate) has_late_output: bool,
    /// See [`Agent::locks_model`].
    #[serde(skip_serializing_if = "is_zero")]
    pub(crate) locks_model: bool,
    /// Whether it works in a git worktree of its own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub worktree: bool,
    /// How it is supervised.
    #[serde(skip_serializing_if = "is_zero")]
    pub strategy: Strategy,
    /// It works in the main agent's worktree or `cwd`, so only the main agent can give it more work.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) needs_main_agent: bool,
    /// Its body is a [`Worker`](crate::worker::Worker) of the host's, and not the model loop.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_own_worker: bool,
    /// Set if that body is a function.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) function: Option<Returns>,
    /// Its model is the session's default or the main agent's, since nobody named another.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_default_model: bool,
}

impl Setup {
    /// Whether its model has the `subagent` tool. One without could do nothing about a notice or
    /// a list of its children, and is given neither.
    pub(crate) fn manages_children(&self) -> bool {
        self.has_tool(SUBAGENT_TOOL)
    }

    /// Whether its body is a [function](crate::SupervisorBuilder::agent_fn).
    pub fn is_function(&self) -> bool {
        self.function.is_some()
    }

    /// Whether the failure of one of its children cancels the others.
    pub(crate) fn fails_together(&self) -> bool {
        self.strategy.on_child_failure == super::OnChildFailure::Cancel
    }

    /// Whether it works in another folder than its parent does.
    pub(crate) fn has_own_folder(&self) -> bool {
        self.worktree || self.cwd.is_some()
    }

    pub(crate) fn has_tool(&self, name: &str) -> bool {
        self.tools.iter().any(|tool| tool == name)
    }
}
