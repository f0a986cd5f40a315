//! What callers are told about a subagent.

use std::{ops::Deref, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Code, Party, Reason, Result, RunId, Setup, Status, SubagentId, Timestamp, Usage};
use super::{Question, Returns, Wait, Worktree, text};

/// A subagent and its latest generation at one instant, as one caller sees them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Info {
    /// The subagent's id within its session.
    pub id: SubagentId,
    /// Who spawned it: [`SubagentId::MAIN`] at the top level.
    pub parent: SubagentId,
    /// Its level: 1 at the top, and 0 for the main agent.
    pub depth: usize,
    /// A few words to show in lists.
    pub label: Arc<str>,
    /// Its agent, model, tools and limits.
    pub setup: Arc<Setup>,
    /// The generation, from 1.
    pub generation: u32,
    /// The generation's folder within the archive.
    pub run: RunId,
    /// Who began the generation.
    pub initiated_by: Party,
    /// The generation's prompt, or its first 400 bytes and `…`.
    pub prompt: Arc<str>,
    /// Where the generation stands.
    pub status: Status,
    /// What the generation is doing, in more detail than its status.
    pub phase: Phase,
    /// What the generation waits for, if it has given up its slot to do so.
    pub waiting_for: Option<Wait>,
    /// The oldest open question that it has asked, or that has gone past it from beneath. Steering it
    /// answers that. Approvals are not shown here.
    pub question: Option<Arc<Question>>,
    /// Why it did not complete.
    pub reason: Option<Reason>,
    /// The reason in words, for a person or a model to read.
    pub failure: Option<String>,
    /// Whether this caller has joined or cancelled the generation since it ended.
    pub collected: bool,
    /// Whether it has a history to continue from.
    pub resumable: bool,
    /// Whether a crash or a shutdown cut it off and it is still wanted, so that
    /// [`Session::continue_interrupted`](crate::Session::continue_interrupted) carries it on.
    pub continuable: bool,
    /// What makes sense for this caller now.
    pub hints: Vec<Hint>,
    /// Steering messages that the ended generation never saw.
    pub undelivered: Vec<Arc<str>>,
    /// The first 2 KiB of the output so far.
    pub preview: Option<Arc<str>>,
    /// The length of the whole output.
    pub output_bytes: usize,
    /// The model that had its latest request. That is the one of its setup, unless a
    /// [`Fallback`](crate::models::Fallback) has turned to another.
    pub model: Arc<str>,
    /// What its latest prompt has cost: its own requests and those of all that has worked for it, also
    /// before a restart.
    pub usage: Usage,
    /// What the generation has done.
    pub activity: Activity,
    /// Its git worktree, while it works there or has left changes.
    pub worktree: Option<Worktree>,
    /// The generation's folder, if the session has an archive.
    pub archive_dir: Option<PathBuf>,
}

impl Info {
    /// Where the generation was told to leave files, if the session has an archive.
    pub fn artifacts_dir(&self) -> Option<PathBuf> {
        Some(self.archive_dir.as_ref()?.join("artifacts"))
    }
}

/// What a generation is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for its first slot.
    Queued,
    /// Asking its model or running tools.
    Working,
    /// In a [`Wait`], or waiting for a slot after that.
    Waiting,
    /// Its end is decided, and its work is being stopped.
    Ending,
    /// It has ended, and nothing of it is at work.
    Ended,
}

/// An action that makes sense for a subagent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names are the actions")]
#[non_exhaustive]
pub enum Hint {
    Resume,
    Steer,
    Cancel,
    Inspect,
    Join,
    Remove,
}

/// What a generation has done.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Activity {
    /// When it first had a slot.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
    /// When it last did anything.
    pub last_activity_at: Timestamp,
    /// From its start until its end or now. Time offline is not counted.
    pub elapsed_ms: u64,
    /// Turns begun.
    pub model_turns: u32,
    /// Tool calls begun.
    pub tool_calls: u32,
    /// The tool that it began last.
    pub last_tool: Option<Arc<str>>,
    /// Steering messages that it has yet to see.
    pub queued_messages: usize,
    /// Crashes that it has survived.
    pub restarts: u32,
    /// Its own requests, retries and compaction.
    pub usage: Usage,
}

/// An [`Info`] with the generation's output.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Report {
    /// All that [`Subagent::info`](crate::Subagent::info) gives, which this dereferences to.
    #[serde(flatten)]
    pub info: Info,
    /// The last text that the model wrote, in any end state. It is whole, unless the archive has
    /// lost it: then it is shorter than [`Info::output_bytes`].
    pub output: Option<String>,
}

impl Report {
    /// The answer to a task that [asked for a `T`](crate::Task::output), or what a function returned.
    ///
    /// # Errors
    /// If the generation did not complete, or its answer is no `T`.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        let why = match (self.status, &self.output) {
            (Status::Completed, Some(output)) => {
                let as_text = (self.setup.function == Some(Returns::Text))
                    .then(|| serde_json::from_value(output.as_str().into()).ok());
                match as_text
                    .flatten()
                    .map_or_else(|| serde_json::from_str(text::unfence(output)), Ok)
                {
                    Ok(value) => return Ok(value),
                    Err(error) => error.to_string(),
                }
            }
            (Status::Running, _) if let Some(question) = &self.question => {
                format!(
                    "it waits for the answer to {}: {}",
                    question.id,
                    text::head(&question.text, 200)
                )
            }
            (status, _) => self.failure.clone().unwrap_or(format!("it is {status}")),
        };
        Err(Code::InvalidRequest.with(format!("{} has no such value: {why}", self.id)))
    }
}

impl Deref for Report {
    type Target = Info;

    fn deref(&self) -> &Info {
        &self.info
    }
}

/// An [`Info`] with a closer look. All of it is bounded.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Inspection {
    /// All that [`Subagent::info`](crate::Subagent::info) gives, which this dereferences to.
    #[serde(flatten)]
    pub info: Info,
    /// Its working directory.
    pub cwd: PathBuf,
    /// Its limit on working time.
    pub timeout_ms: Option<u64>,
    /// Its limit on turns.
    pub max_turns: u32,
    /// The end of the text that is streaming in, or else the start of the output.
    pub latest_text: Option<String>,
    /// Its latest tool calls, oldest first.
    pub last_tools: Vec<String>,
    /// Its latest steering messages, oldest first.
    pub steering: Vec<Steering>,
    /// Its latest earlier generations, oldest first.
    pub history: Vec<Past>,
    /// Over all its generations and everything that was ever beneath it.
    pub subtree_usage: Usage,
}

impl Deref for Inspection {
    type Target = Info;

    fn deref(&self) -> &Info {
        &self.info
    }
}

/// A steering message, and what became of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Steering {
    /// Its start.
    pub message: String,
    /// `pending`, `delivered` or `undelivered`.
    pub state: &'static str,
}

/// An earlier generation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Past {
    /// Its number.
    pub generation: u32,
    /// Who began it.
    pub initiated_by: Party,
    /// The start of its prompt.
    pub prompt: String,
    /// Its end state.
    pub status: Status,
    /// Why it did not complete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

/// When a join of several subagents returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WaitFor {
    /// When all have ended.
    #[default]
    All,
    /// When one has.
    Any,
}
