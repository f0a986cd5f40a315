//! All that a worker can see and do.

use std::{fmt, sync::Arc};

use super::{
    attempt::Question,
    calls::Toolset,
    conversation::Conversation,
    request::{self, Overflow},
    run::TaskGuard,
    start,
    stop::Stop,
};
use crate::{
    client::Client,
    models::{Encoded, Model, ModelInfo, Reply, compaction},
    protocol::{
        Entry, Message, Part, Place, Reason, Setup, ToolDefinition, notes,
        session::{Listing, Progress},
    },
};

/// What a [`Worker`](super::Worker) works with: its history, its model and its tools.
///
/// Each step that can start something waits for a slot, is held to the generation's limits and the
/// host's policies, and is committed first. It gives a [`Stop`] once the generation is ending.
///
/// A turn ends with its reply, and the next step begins another. Let each async step finish: after one
/// that was dropped half way, as by a timeout, the generation fails. To limit its time, use
/// [`Task::timeout`](crate::Task::timeout).
pub struct Context {
    pub(super) conversation: Conversation,
    toolset: Toolset,
    model: Option<Arc<dyn Model>>,
    /// What the model's adapter has encoded of the history, for as long as that only grows.
    encoded: Encoded,
    /// The tokens of the last request and its reply, and how many messages that request had.
    counted: (u64, usize),
    /// The bytes of the messages of the last request, and how many it had.
    measured: (usize, usize),
    /// A turn has begun, and has no reply yet.
    is_in_turn: bool,
    /// A step is under way. If it is dropped, this copy of the history may lack what the session has.
    is_in_step: bool,
}

impl Context {
    pub(super) async fn new(
        (conversation, guard): (Conversation, TaskGuard),
    ) -> Result<Self, Stop> {
        let run = &conversation.run;
        Ok(Self {
            model: start::model(run)?,
            toolset: start::toolset(run, guard, &conversation.transcript).await?,
            encoded: Encoded::default(),
            counted: (0, 0),
            measured: (0, 0),
            is_in_turn: false,
            is_in_step: false,
            conversation,
        })
    }

    /// The session and subagent that it works for.
    pub fn place(&self) -> &Place {
        &self.conversation.run.place
    }

    /// The generation's agent, model, tools and limits.
    pub fn setup(&self) -> &Setup {
        &self.conversation.run.setup
    }

    /// The model that [`ask`](Self::ask) uses. There is none if the session has no model.
    pub fn model(&self) -> Option<&ModelInfo> {
        self.model.as_ref().map(|model| model.info())
    }

    /// The tools that its replies may call.
    pub fn tools(&self) -> &[Arc<ToolDefinition>] {
        &self.toolset.definitions
    }

    /// The history so far, over all the subagent's generations.
    pub fn messages(&self) -> &[Arc<Message>] {
        self.conversation.transcript.messages()
    }

    /// The index among the [messages](Self::messages) of the prompt that it is working on.
    pub fn task_index(&self) -> usize {
        self.conversation.transcript.task()
    }

    /// About how many tokens the history takes, as last counted by the provider or else estimated.
    pub fn tokens(&self) -> u64 {
        let (tokens, messages) = self.counted;
        tokens + compaction::tokens_in(&self.messages()[messages..])
    }

    /// Sends the history and the tools to the model, and streams its text to subscribers. The reply
    /// enters the history only by [`reply`](Self::reply), or as the worker's answer.
    ///
    /// Transient failures are retried, and a provider's pause is waited out without a slot. Any other
    /// failure gives a [`Stop`], which the worker should return.
    pub async fn ask(&mut self) -> Result<Result<Reply, Overflow>, Stop> {
        self.begin_step().await?;
        let (run, transcript) = (&self.conversation.run, &self.conversation.transcript);
        let (bytes, messages) = (self.measured.0, &transcript.messages()[self.measured.1..]);
        let message_bytes = bytes + messages.iter().map(|it| it.bytes()).sum::<usize>();
        self.measured = (message_bytes, transcript.messages().len());
        let question = Question {
            model: needed(&self.model)?,
            system: &transcript.system,
            messages: transcript.messages(),
            bytes: transcript.system.len() + message_bytes + self.toolset.bytes,
            tools: &self.toolset.definitions,
            encoded: &mut self.encoded,
            is_turn: true,
            attempt: 0,
        };
        let asked = request::ask(run, question).await;
        self.is_in_step = false;
        Ok(asked?.map(|(reply, usage)| {
            if usage.tokens() > 0 {
                self.counted = (usage.tokens(), transcript.messages().len());
            }
            reply
        }))
    }

    /// Asks the model something else, such as for a summary, with no tools and unseen by subscribers.
    pub async fn ask_aside(
        &mut self,
        system: &str,
        message: Message,
    ) -> Result<Result<Reply, Overflow>, Stop> {
        self.begin_step().await?;
        let question = Question {
            model: needed(&self.model)?,
            system,
            bytes: system.len() + message.bytes(),
            messages: &[message.into()],
            tools: &[],
            encoded: &mut Encoded::default(),
            is_turn: false,
            attempt: 0,
        };
        let asked = request::ask(&self.conversation.run, question).await;
        self.is_in_step = false;
        Ok(asked?.map(|(reply, _)| reply))
    }

    /// Appends an intermediate reply to the history, and runs its tool calls. Its text is the output so
    /// far, and the calls' results are the last message when this returns.
    pub async fn reply(&mut self, mut parts: Vec<Part>) -> Result<(), Stop> {
        self.begin_step().await?;
        self.conversation.transcript.name_calls(&mut parts);
        let text = Part::text_of(&parts);
        self.conversation.reply(parts, &text, None);
        drop(text);
        self.run_open_calls(false).await?;
        (self.is_in_step, self.is_in_turn) = (false, false);
        Ok(())
    }

    /// Adds a reply to the history only for the model to see again. It is no output, and runs no tool.
    pub fn reject(&mut self, mut parts: Vec<Part>) {
        parts.retain(|part| !matches!(part, Part::Call(_)));
        self.conversation.reply(parts, "", None);
        self.is_in_turn = false;
    }

    /// Has the next turn begin with this note, marked as the runtime's words.
    pub fn note(&mut self, note: impl Into<String>) {
        self.conversation.next_turn.notes.push(note.into());
    }

    /// Begins another turn now, in which the notes, notices and steering messages that wait enter the
    /// history. It counts against the generation's turns, whether or not it asks the model.
    pub async fn next_turn(&mut self) -> Result<(), Stop> {
        self.is_in_turn = false;
        self.begin_turn().await
    }

    /// Replaces the messages before `keep_from` with `summary`, except for the first prompt and the
    /// latest. The summary also lists the subagent's children, if its model manages those.
    ///
    /// # Panics
    /// Unless a turn begins at `keep_from`: it must not be 0, past the end, or the index of tool results.
    pub async fn compact(&mut self, summary: &str, keep_from: usize) -> Result<(), Stop> {
        let cuts_a_turn = matches!(
            self.messages().get(keep_from).map(|it| &**it),
            Some(Message::Results(_))
        );
        assert!(
            (1..=self.messages().len()).contains(&keep_from) && !cuts_a_turn,
            "no turn begins at message {keep_from}"
        );
        self.begin_turn().await?;
        let run = &self.conversation.run;
        let client = Client {
            port: run.port.clone(),
            caller: run.caller(),
            tool_caller: None,
        };
        let children = match run.setup.manages_children() {
            true => client
                .list(Listing::Children)
                .await
                .map_err(Stop::refused)?,
            false => Vec::new(),
        };
        let summary = notes::summary(summary, children.iter().map(|child| &child.record));
        self.conversation
            .apply([Entry::Compaction { summary, keep_from }]);
        // The whole is logged again, so that no reader needs the turns that are gone.
        let whole = Entry::Checkpoint(self.conversation.transcript.clone().into());
        self.conversation.run.tell(Progress::Compacted(vec![whole]));
        self.forget_requests();
        Ok(())
    }

    /// Cuts the user message at `index` to its start, for one that can never fit the model.
    pub fn shorten(&mut self, index: usize) {
        self.conversation.append(vec![Entry::Shortened { index }]);
        self.forget_requests();
    }

    /// The history has changed other than by growing, so what earlier requests learned of it is stale.
    fn forget_requests(&mut self) {
        (self.encoded, self.counted, self.measured) = Default::default();
    }

    /// Begins a turn, unless one is under way.
    pub(super) async fn begin_turn(&mut self) -> Result<(), Stop> {
        self.begin_step().await?;
        self.is_in_step = false;
        Ok(())
    }

    /// Refuses to go on from a copy of the history that may be out of step with the session's.
    async fn require_last_step_finished(&self) -> Result<(), Stop> {
        if !self.is_in_step {
            return Ok(());
        }
        // Or a worker that ignores this in a loop could not be aborted.
        tokio::task::yield_now().await;
        let failure =
            "its worker went on after a step of its context had been dropped, or had failed";
        Err(Stop::because(Reason::Crashed, failure))
    }

    async fn begin_step(&mut self) -> Result<(), Stop> {
        self.require_last_step_finished().await?;
        self.is_in_step = true;
        if !self.is_in_turn {
            // Boxed, or it would be a part of every step's future.
            Box::pin(self.conversation.begin_turn()).await?;
            self.is_in_turn = true;
        }
        Ok(())
    }

    /// Takes what the worker has returned. This returns only if there is to be another turn.
    pub(super) async fn conclude(&mut self, parts: Vec<Part>) -> Result<(), Stop> {
        if Part::calls_of(&parts).next().is_some() {
            return Box::pin(self.reply(parts)).await;
        }
        self.require_last_step_finished().await?;
        self.is_in_turn = false;
        self.conversation.answer(parts).await
    }

    pub(super) async fn run_open_calls(&mut self, are_inherited: bool) -> Result<(), Stop> {
        self.toolset
            .run_open_calls(&mut self.conversation, are_inherited)
            .await
    }
}

fn needed(model: &Option<Arc<dyn Model>>) -> Result<&dyn Model, Stop> {
    (model.as_deref()).ok_or_else(|| {
        Stop::because(
            Reason::ModelError,
            "it asked a model, and its session has none",
        )
    })
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("place", self.place())
            .finish_non_exhaustive()
    }
}
