//! A history, and the entries that build it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Content, Message, Part, ToolCall, ToolResult, is_zero, notes};

const OUTCOME_UNKNOWN: &str = "The work was interrupted before this call had its result: outcome \
    unknown. It was not run again. Check whether it took effect before you repeat it.";

/// One step of a conversation, as a [`Store`](crate::store::Store) keeps it with serde.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LogEntry(pub(crate) Entry);

/// One step of a conversation: a line of a run's `events.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Entry {
    System(Arc<str>),
    /// A user message that sets the task.
    Prompt(Content),
    Message(Arc<Message>),
    ToolStart {
        call_id: String,
        tool: Arc<str>,
        /// Set if the call only waits: the id under which it is taken up again.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        wait: Option<Arc<str>>,
    },
    ToolResult(ToolResult),
    /// The reply just before is a whole, valid answer, which continuing must not ask for again.
    Answered {},
    /// A generation carries on interrupted work, and so has no prompt.
    Continued {},
    /// The images and documents of a steering message, which wait with it for the next turn.
    Attached(Content),
    /// Those that wait enter the history.
    Delivered {},
    /// They never will.
    Detached {},
    /// A fork begins, with only this many of its parent's messages.
    Forked {
        messages: usize,
    },
    /// The user message at this index can never fit the model, and gives way to its start.
    Shortened {
        index: usize,
    },
    /// A tool has read or written this file. See [`Transcript::files`].
    File {
        path: String,
        stamp: u64,
    },
    /// A function's step has got this far. With `None` it counts as never begun.
    Step {
        key: Arc<str>,
        state: Option<StepState>,
    },
    /// A function that did not complete is given the same input again, in place of a prompt.
    Retried {},
    /// A function has completed, and has no more use for its steps.
    Completed {},
    /// The whole conversation from here on, so that nothing before this need be read or kept.
    Checkpoint(Box<Transcript>),
    /// The messages before `keep_from` give way to `summary`.
    Compaction {
        summary: String,
        keep_from: usize,
    },
}

/// A conversation, built by collecting its [`LogEntry`]s in order.
///
/// Whatever entries it is given, each tool call has exactly one result, except for those of a last
/// reply whose calls are still open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transcript {
    pub(crate) system: Arc<str>,
    messages: Vec<Arc<Message>>,
    /// The index of its own first prompt, which in a fork comes after its parent's messages.
    #[serde(default, skip_serializing_if = "is_zero")]
    first: usize,
    /// The index of the latest prompt.
    task: usize,
    /// How far each call of the last message has got, until all have their results.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    open: Vec<CallState>,
    /// The last message is a whole, valid answer.
    #[serde(default, skip_serializing_if = "is_zero")]
    answered: bool,
    /// A stamp of each file as the model last saw it, so that `write` can tell if that is stale.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) files: BTreeMap<String, u64>,
    /// The stamps that the open calls' siblings have replaced, for a fork, which sees none of their results.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replaced: Vec<(String, u64)>,
    /// What has been [attached](Entry::Attached) and still waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) attached: Vec<Content>,
    /// What a function has recorded for its latest input, until it completes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) steps: BTreeMap<Arc<str>, StepState>,
    /// How often that input has been given again.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) retries: u32,
}

/// How far a function's step has got. The end of a child counts as a step too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum StepState {
    /// It may have had an effect.
    Started,
    /// With its value as JSON.
    Done(Arc<str>),
    /// With its error's message, or the child's report as JSON.
    Failed(Arc<str>),
}

/// How far a tool call has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum CallState {
    /// Its tool has not been called, so it is safe to run after a crash.
    Unstarted,
    /// Its tool may have had an effect, so it never runs again.
    Started,
    /// It waits under this id, and is taken up again after a crash.
    Waiting(Arc<str>),
    Done(ToolResult),
}

impl Transcript {
    /// Its messages, oldest first.
    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }

    pub(crate) fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::System(system) => self.system = system,
            Entry::Prompt(prompt) => {
                (self.steps, self.retries) = Default::default();
                self.push(Message::User(prompt).into());
                self.task = self.messages.len() - 1;
            }
            Entry::Message(message) => self.push(message),
            Entry::ToolStart { call_id, wait, .. } => {
                self.advance(
                    &call_id,
                    wait.map_or(CallState::Started, CallState::Waiting),
                );
            }
            Entry::ToolResult(result) => {
                self.advance(&result.call_id.clone(), CallState::Done(result));
            }
            Entry::Answered {} => self.answered = true,
            Entry::Retried {} => {
                self.messages
                    .pop_if(|it| matches!(**it, Message::Assistant(_)));
                self.steps
                    .retain(|_, state| !matches!(state, StepState::Failed(_)));
                (self.answered, self.retries) = (false, self.retries + 1);
            }
            Entry::Completed {} => self.steps.clear(),
            Entry::Step {
                key,
                state: Some(state),
            } => _ = self.steps.insert(key, state),
            Entry::Step { key, state: None } => _ = self.steps.remove(&key),
            Entry::Continued {} => {}
            Entry::Attached(content) => self.attached.push(content),
            Entry::Delivered {} => {
                for content in std::mem::take(&mut self.attached) {
                    self.push(Message::User(content).into());
                }
            }
            Entry::Detached {} => self.attached.clear(),
            Entry::Forked { messages } => {
                self.messages.truncate(messages);
                self.first = self.messages.len();
                self.files.extend(self.replaced.drain(..).rev());
                (self.open, self.answered, self.steps) = Default::default();
            }
            Entry::Shortened { index } => {
                if let Some(Message::User(text)) = self.messages.get(index).map(|it| &**it) {
                    let short = Message::User(notes::shortened(text).into()).into();
                    self.messages[index] = short;
                }
            }
            Entry::File { path, stamp } => {
                let before = self
                    .files
                    .insert(path.clone(), stamp)
                    .filter(|_| !self.open.is_empty());
                self.replaced.extend(before.map(|stamp| (path, stamp)));
            }
            Entry::Checkpoint(whole) => *self = *whole,
            Entry::Compaction { summary, keep_from } => self.compact(summary, keep_from),
        }
    }

    /// A conversation from outside, or what is wrong with it.
    pub(crate) fn import(messages: Vec<Message>) -> Result<Self, String> {
        // Providers want a user's message first, and many chats begin with a greeting.
        let opening = matches!(messages.first(), Some(Message::Assistant(_)))
            .then(|| notes::marked([notes::BEGINS.into()]).map(Message::user));
        let skipped = usize::from(opening.is_some());
        let messages = opening.flatten().into_iter().chain(messages);
        let messages = Vec::from_iter(messages.map(Arc::new));
        check_turns(&messages[skipped..])?;
        Ok(Self {
            messages,
            ..Self::default()
        })
    }

    /// The entry with which a fork begins. It leaves out a reply whose calls are open, such as the one
    /// that makes the fork, so what stays is what the model was last sent.
    pub(crate) fn fork(&self) -> Entry {
        let messages = self.messages.len() - usize::from(!self.open.is_empty());
        Entry::Forked { messages }
    }

    /// The latest prompt, as its caller wrote it.
    pub(crate) fn prompt(&self) -> &str {
        (self.messages.get(self.task).and_then(|it| it.typed())).unwrap_or_default()
    }

    /// The stamps of the files as the model has seen them, and the newer ones that reads in its last reply
    /// have found, whose results it has yet to be sent.
    pub(crate) fn stamps(&self) -> (BTreeMap<String, u64>, BTreeMap<String, u64>) {
        let (mut seen, mut unseen) = (self.files.clone(), BTreeMap::new());
        let has_read = self.last_calls().any(|call| call.name == "read");
        for (path, stamp) in self.replaced.iter().rev().filter(|_| has_read) {
            let newer = seen.insert(path.clone(), *stamp);
            unseen
                .entry(path.clone())
                .or_insert(newer.unwrap_or(*stamp));
        }
        (seen, unseen)
    }

    /// The index of the latest prompt.
    pub(crate) fn task(&self) -> usize {
        self.task
    }

    /// Gives each call of the next reply an id that is not empty and that no other call has.
    pub(crate) fn name_calls(&self, reply: &mut [Part]) {
        let earlier = self.messages.iter().flat_map(|message| match &**message {
            Message::Results(results) => &results[..],
            _ => &[],
        });
        let mut seen = HashSet::new();
        for part in reply {
            let Part::Call(call) = part else { continue };
            let is_old = || earlier.clone().any(|result| result.call_id == call.id);
            if call.id.is_empty() || is_old() || !seen.insert(call.id.clone()) {
                call.id = format!("call_{:016x}", fastrand::u64(..));
            }
        }
    }

    /// The calls that still lack a result, with their places in the reply.
    pub(crate) fn open_calls(&self) -> impl Iterator<Item = (usize, &ToolCall, &CallState)> {
        let calls = self.last_calls().zip(&self.open).enumerate();
        let calls = calls.map(|(index, (call, state))| (index, call, state));
        calls.filter(|(.., state)| !matches!(state, CallState::Done(_)))
    }

    /// The calls of the last message.
    pub(crate) fn last_calls(&self) -> impl Iterator<Item = &ToolCall> {
        Part::calls_of(match self.messages.last().map(|message| &**message) {
            Some(Message::Assistant(parts)) => parts,
            _ => &[],
        })
    }

    /// The result "outcome unknown" for each open call, or if the work `may_go_on`, only for those
    /// that cannot be run or taken up again.
    pub(crate) fn unknown_outcomes(&self, may_go_on: bool) -> Vec<Entry> {
        let lost =
            (self.open_calls()).filter(|(.., state)| !may_go_on || **state == CallState::Started);
        let results = lost.map(|(_, call, _)| ToolResult {
            call_id: call.id.clone(),
            content: OUTCOME_UNKNOWN.into(),
            is_error: true,
        });
        results.map(Entry::ToolResult).collect()
    }

    /// Gives every open call the result "outcome unknown".
    pub(crate) fn close(&mut self) {
        for entry in self.unknown_outcomes(false) {
            self.apply(entry);
        }
    }

    /// The text of the answer that it ends with, if it does.
    pub(crate) fn answer(&self) -> Option<String> {
        match self.messages.last().map(|message| &**message) {
            Some(Message::Assistant(parts)) if self.answered => Some(Part::text_of(parts)),
            _ => None,
        }
    }

    /// For a history that lacks what came after it: its unstarted calls may have run by now, and
    /// its answer is to an earlier prompt.
    pub(crate) fn distrust_end(&mut self) {
        self.answered = false;
        let unstarted = (self.open.iter_mut()).filter(|state| **state == CallState::Unstarted);
        unstarted.for_each(|state| *state = CallState::Started);
    }

    /// Whether a transcript that was read from outside holds what this type promises.
    pub(crate) fn is_valid(&self) -> bool {
        let mut closed = self.clone();
        closed.close();
        closed.open.is_empty()
            && check_history(&closed.messages).is_ok()
            && self.task.max(self.first) < self.messages.len()
    }

    /// Its length, with each image or document as long as a text of as many tokens.
    pub(crate) fn bytes(&self) -> usize {
        let messages = self.messages.iter().map(|it| it.bytes());
        self.system.len() + messages.sum::<usize>()
    }

    fn push(&mut self, message: Arc<Message>) {
        self.close();
        self.answered = false;
        if let Message::Assistant(parts) = &*message {
            self.open = Part::calls_of(parts)
                .map(|_| CallState::Unstarted)
                .collect();
        }
        self.messages.push(message);
    }

    fn advance(&mut self, call_id: &str, state: CallState) {
        let Some((index, ..)) = self.open_calls().find(|(_, call, _)| call.id == call_id) else {
            return;
        };
        self.open[index] = state;
        if self.open_calls().next().is_none() {
            self.replaced.clear();
            let states = std::mem::take(&mut self.open).into_iter();
            let results = states.filter_map(|state| match state {
                CallState::Done(result) => Some(result),
                _ => None,
            });
            self.messages
                .push(Message::Results(results.collect()).into());
        }
    }

    /// The first prompt and the latest one stay as they were written.
    fn compact(&mut self, summary: String, keep_from: usize) {
        self.close();
        let keep_from = keep_from.min(self.messages.len());
        let (old, recent) = self.messages.split_at(keep_from);
        let mut kept = vec![self.first, self.task];
        kept.dedup();
        kept.retain(|index| *index < keep_from);
        let mut messages = Vec::from_iter(kept.iter().map(|index| old[*index].clone()));
        for index in [&mut self.first, &mut self.task] {
            let among_old = kept.iter().position(|it| it == index);
            *index = among_old.unwrap_or_else(|| kept.len() + 1 + *index - keep_from);
        }
        messages.push(Message::User(summary.into()).into());
        messages.extend_from_slice(recent);
        self.messages = messages;
    }
}

impl FromIterator<LogEntry> for Transcript {
    fn from_iter<I: IntoIterator<Item = LogEntry>>(entries: I) -> Self {
        let mut transcript = Self::default();
        transcript.extend(entries);
        transcript
    }
}

impl Extend<LogEntry> for Transcript {
    fn extend<I: IntoIterator<Item = LogEntry>>(&mut self, entries: I) {
        entries.into_iter().for_each(|it| self.apply(it.0));
    }
}

/// One entry that takes the place of all before it.
impl From<Transcript> for LogEntry {
    fn from(whole: Transcript) -> Self {
        Self(Entry::Checkpoint(whole.into()))
    }
}

impl Entry {
    /// A user message.
    pub fn user(content: impl Into<Content>) -> Self {
        Self::Message(Message::User(content.into()).into())
    }

    /// What it adds to the [length](Transcript::bytes) of a history. A function's steps do not count, since no limit may cost it those.
    pub fn bytes(&self) -> usize {
        match self {
            Self::System(text) => text.len(),
            Self::Prompt(content)
            | Self::Attached(content)
            | Self::ToolResult(ToolResult { content, .. }) => content.weight(),
            Self::Message(message) => message.bytes(),
            Self::Checkpoint(whole) => whole.bytes(),
            _ => 0,
        }
    }
}

impl Part {
    /// Roughly its length.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Call(call) => call.id.len() + call.name.len() + call.arguments.len(),
            Self::Opaque(opaque) => opaque.json.len(),
        }
    }
}

impl Message {
    /// Roughly the length of its text, with the [weight](Content::weight) of any images and documents.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::User(content) => content.weight(),
            Self::Assistant(parts) => parts.iter().map(Part::bytes).sum(),
            Self::Results(results) => results.iter().map(|result| result.content.weight()).sum(),
        }
    }
}

/// Checks a history as a strict provider does, and says what is wrong with it.
pub(crate) fn check_history(messages: &[Arc<Message>]) -> Result<(), String> {
    if !matches!(messages.first().map(|m| &**m), Some(Message::User(_))) {
        return Err("the history does not begin with a user message".into());
    }
    check_turns(messages)
}

/// Checks that each call has an id of its own, and its result in the next message.
fn check_turns(messages: &[Arc<Message>]) -> Result<(), String> {
    let mut ids = HashSet::new();
    let mut open: Vec<&str> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let answered: Vec<_> = match &**message {
            Message::Results(results) => results.iter().map(|r| r.call_id.as_str()).collect(),
            _ => Vec::new(),
        };
        if answered != open || matches!(&**message, Message::Results(it) if it.is_empty()) {
            return Err(format!(
                "message {index} answers the calls {answered:?}, and those before it are {open:?}"
            ));
        }
        open = match &**message {
            Message::Assistant(parts) => Part::calls_of(parts).map(|c| c.id.as_str()).collect(),
            _ => Vec::new(),
        };
        if let Some(id) = open.iter().find(|id| id.is_empty() || !ids.insert(**id)) {
            return Err(format!("the call id {id:?} is empty or repeated"));
        }
    }
    match open.as_slice() {
        [] => Ok(()),
        _ => Err(format!("the calls {open:?} have no results")),
    }
}
