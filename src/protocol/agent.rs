//! Agent definitions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{OnChildFailure, RestartPolicy, Sampling, Strategy, Thinking, millis};

/// The tool that starts one child and waits for its answer.
pub const DELEGATE_TOOL: &str = "delegate";
/// The tool for background work, steering and follow-ups.
pub const SUBAGENT_TOOL: &str = "subagent";
/// The tools that let an agent delegate. They need no grant, and `*` stands for neither.
pub const DELEGATION_TOOLS: [&str; 2] = [DELEGATE_TOOL, SUBAGENT_TOOL];
/// The tool that puts a question to whoever is above. It needs no grant, and `*` does not stand for it.
/// A host's own tool of this name takes its place.
pub(crate) const ASK_TOOL: &str = "ask";

/// What a fork's spawn calls its parent's agent, whose name a model may not know.
pub(crate) const OWN_AGENT: &str = "self";
/// The built-in tools that change nothing.
pub const READ_ONLY_TOOLS: [&str; 4] = ["read", "grep", "find", "ls"];
/// All the built-in tools, which are what a worker has.
pub const BUILT_IN_TOOLS: [&str; 7] = ["read", "grep", "find", "ls", "bash", "edit", "write"];

/// A reusable definition from which subagents are made.
///
/// ```
/// let support = subagent::Agent::new("support", "Answers order questions.")
///     .prompt("Look the order up before you answer.")
///     .tools(["lookup", "delegate"]);
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Agent {
    /// What a spawn calls it.
    pub name: String,
    /// What it is for. Models choose agents by this.
    pub description: String,
    /// Where the definition came from.
    pub source: Source,
    /// The system prompt.
    #[serde(skip)]
    pub prompt: String,
    /// `provider/id`, a bare id or an alias. Without one, the parent's model.
    pub model: Option<String>,
    /// Whether a model that spawns it is refused any other model for it.
    #[serde(rename = "lockModel", skip_serializing_if = "std::ops::Not::not")]
    pub locks_model: bool,
    /// The fields that its requests have besides the runtime's.
    #[serde(rename = "samplingParams", skip_serializing_if = "Sampling::is_empty")]
    pub sampling: Sampling,
    /// Without one, the parent's level.
    pub thinking: Option<Thinking>,
    /// The tools that it asks for; it gets those that the session grants. An entry that ends in
    /// `*` stands for every granted tool that begins so, but never for `delegate` or `subagent`.
    pub tools: Vec<String>,
    /// Tools that it never gets, even where `tools` matches them. Entries may end in `*` too.
    #[serde(rename = "disallowedTools", skip_serializing_if = "Vec::is_empty")]
    pub disallowed_tools: Vec<String>,
    /// The skills that join its system prompt.
    pub skills: Vec<String>,
    /// The agents that it and all beneath it may spawn. `None` allows any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agents: Option<Vec<String>>,
    /// A JSON Schema that its final answer must match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<serde_json::Value>,
    /// Whether each subagent works in a git worktree of its own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub worktree: bool,
    /// Whether each subagent starts from its parent's conversation, where there is one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fork: bool,
    /// How its subagents are supervised.
    #[serde(flatten)]
    pub strategy: Strategy,
}

/// Where an [`Agent`] was defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Shipped with the library.
    Builtin,
    /// A file in the user's agent folder.
    User,
    /// A file in the project.
    Project,
    /// The host's code, or a folder that the host named.
    Host,
}

impl Agent {
    /// An agent with a worker's tools, whose system prompt is its description.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        let description = description.into();
        Self {
            name: name.into(),
            prompt: description.clone(),
            description,
            source: Source::Host,
            model: None,
            locks_model: false,
            sampling: Sampling::new(),
            thinking: None,
            tools: strings(BUILT_IN_TOOLS),
            disallowed_tools: Vec::new(),
            skills: Vec::new(),
            agents: None,
            output: None,
            worktree: false,
            fork: false,
            strategy: Strategy::default(),
        }
    }

    /// Sets the system prompt.
    pub fn prompt(mut self, prompt: impl Into<String>) -> Self {
        self.prompt = prompt.into();
        self
    }

    /// Sets the model.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.model = Some(model.into());
        self
    }

    /// Refuses a model that spawns it with another model. The host's own tasks can still name one.
    pub fn lock_model(mut self) -> Self {
        self.locks_model = true;
        self
    }

    /// Sets the temperature and other fields of its requests. Its children do not inherit them.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.sampling = sampling;
        self
    }

    /// Sets the thinking level.
    pub fn thinking(mut self, thinking: Thinking) -> Self {
        self.thinking = Some(thinking);
        self
    }

    /// Sets the tools. List `delegate`, `subagent` or both to let it delegate, and `ask` to let it ask questions.
    pub fn tools(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.tools = strings(tools);
        self
    }

    /// Sets the skills.
    pub fn skills(mut self, skills: impl IntoIterator<Item: Into<String>>) -> Self {
        self.skills = strings(skills);
        self
    }

    /// Limits which agents it and all beneath it may spawn.
    pub fn agents(mut self, agents: impl IntoIterator<Item: Into<String>>) -> Self {
        self.agents = Some(strings(agents));
        self
    }

    /// Requires a final answer that matches this JSON Schema.
    pub fn output(mut self, schema: serde_json::Value) -> Self {
        self.output = Some(schema);
        self
    }

    /// Gives each subagent a git worktree and branch of its own.
    pub fn worktree(mut self) -> Self {
        self.worktree = true;
        self
    }

    /// Makes each subagent a [fork](crate::Task::fork), unless its parent has no conversation.
    pub fn fork(mut self) -> Self {
        self.fork = true;
        self
    }

    /// Sets how often its subagents may crash and go on, in place of the session's policy.
    pub fn restart(mut self, policy: RestartPolicy) -> Self {
        self.strategy.restart = Some(policy);
        self
    }

    /// Sets what becomes of a subagent's other children when one of them fails.
    pub fn on_child_failure(mut self, then: OnChildFailure) -> Self {
        self.strategy.on_child_failure = then;
        self
    }

    /// Stops a subagent this long after its prompt, however much of that it has spent queued,
    /// waiting or interrupted.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.strategy.deadline_ms = Some(millis::of(deadline));
        self
    }
}

pub(crate) fn strings(items: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

/// Whether one of `patterns` is `tool`, or ends in `*` and begins it.
pub(crate) fn names_tool(patterns: &[String], tool: &str) -> bool {
    patterns
        .iter()
        .any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => !DELEGATION_TOOLS.contains(&tool) && tool.starts_with(start),
            None => pattern == tool,
        })
}

/// Of two names or families, the one that lies within the other.
pub(crate) fn narrower<'a>(a: &'a str, b: &'a str) -> Option<&'a str> {
    let holds = |wide: &str, narrow: &str| match wide.strip_suffix('*') {
        Some(start) => narrow.starts_with(start),
        None => wide == narrow,
    };
    (holds(a, b).then_some(b)).or(holds(b, a).then_some(a))
}
