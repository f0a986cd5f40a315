//! A worker's own copy of its history, kept in step with what the session commits.
//!
//! It is only a copy: a worker can be aborted at any await, or panic, and the next one reads the
//! history back from the store.

use std::{mem::take, sync::Arc, time::Duration};

use super::{inbox::Inbox, run::Run, stop::Stop};
use crate::{
    protocol::{
        Entry, Message, Part, Reason, Transcript, notes,
        session::{Directive, Progress, Standing, TurnStart},
        text,
    },
    store,
};

/// How many answers that do not match the output schema end a generation.
const MAX_INVALID_ANSWERS: u32 = 3;

pub struct Conversation {
    pub run: Arc<Run>,
    pub transcript: Transcript,
    /// How the next turn is to begin. Notes wait here, since none can come between a call and its result.
    pub next_turn: TurnStart,
    /// The number that its next tool call will have.
    pub next_call: u32,
    pub inbox: Arc<Inbox>,
    invalid_answers: u32,
}

impl Conversation {
    /// The conversation as it was launched, or as an earlier worker has left it.
    pub async fn open(run: Arc<Run>, inbox: Arc<Inbox>) -> Result<Self, Stop> {
        let first_transcript = run.first_transcript.lock().take();
        let (transcript, standing) = match first_transcript {
            Some(transcript) => (transcript, Standing::default()),
            None => Box::pin(recover(&run)).await?,
        };
        let Standing {
            turns,
            next_call,
            has_hibernated,
            ..
        } = standing;
        if has_hibernated {
            run.tell(Progress::Woke(transcript.prompt().into()));
        }
        let mut conversation = Self {
            run,
            transcript,
            next_turn: TurnStart::default(),
            next_call,
            inbox,
            invalid_answers: 0,
        };
        let lost_calls = conversation.transcript.unknown_outcomes(true);
        let has_lost_calls = !lost_calls.is_empty();
        conversation.append(lost_calls);
        match turns {
            0 => conversation.brief(has_lost_calls),
            _ => conversation.next_turn.recap = !has_hibernated,
        }
        Ok(conversation)
    }

    /// Prepares the generation's first turn.
    fn brief(&mut self, has_lost_calls: bool) {
        let (briefing, next) = (&self.run.briefing, &mut self.next_turn);
        (next.notes, next.recap) = (briefing.notes.clone(), briefing.recap);
        if !briefing.is_continued {
            return;
        }
        let answer = self.transcript.answer();
        // A model that only waited, or had answered, has missed nothing and need not hear of the restart.
        if has_lost_calls || answer.is_none() && self.transcript.last_calls().next().is_none() {
            next.notes.insert(0, notes::CONTINUE.into());
        } else {
            next.recap = false;
        }
        if let Some(answer) = answer {
            self.record(Vec::new(), self.as_output(&answer), 0);
        }
    }

    pub fn append(&mut self, entries: Vec<Entry>) {
        if !entries.is_empty() {
            self.apply(entries.iter().cloned());
            self.run.tell(Progress::Append(entries));
        }
    }

    /// Takes in entries that the session has already.
    pub fn apply(&mut self, entries: impl IntoIterator<Item = Entry>) {
        entries
            .into_iter()
            .for_each(|entry| self.transcript.apply(entry));
    }

    /// Waits for a slot, and takes in the notes, notices and steering messages that wait.
    pub async fn begin_turn(&mut self) -> Result<(), Stop> {
        let mut start = take(&mut self.next_turn);
        // A model needs a user's turn after its own, also where a crash has taken the note that was to follow.
        let ends_with_reply = matches!(
            self.transcript.messages().last().map(|it| &**it),
            Some(Message::Assistant(_))
        );
        if ends_with_reply && start.notes.is_empty() && !start.after_answer {
            start.notes.push(
                if start.recap {
                    notes::CONTINUE
                } else {
                    notes::GO_ON
                }
                .into(),
            );
        }
        let mut delivered = 0;
        loop {
            match self.run.ask(Progress::BeginTurn(start.clone())).await? {
                Directive::FetchSteers(numbers) => {
                    delivered = numbers.end;
                    start.steers = self.inbox.read(numbers).await;
                }
                Directive::Turn(entries) => {
                    self.inbox.acknowledge(delivered);
                    self.apply(entries);
                    return Ok(());
                }
                other => unreachable!("a turn began with {other:?}"),
            }
        }
    }

    /// Adds a whole reply to the history, and makes `output` the generation's unless that is blank.
    pub fn reply(&mut self, parts: Vec<Part>, output: &str, then: Option<Entry>) {
        let calls = Part::calls_of(&parts).count();
        let has_text = |part: &Part| matches!(part, Part::Text(text) if !text.trim().is_empty());
        // No provider takes back a reply that has neither.
        let is_kept = calls > 0 || parts.iter().any(has_text);
        let reply = is_kept.then(|| Entry::Message(Message::Assistant(parts).into()));
        let entries = Vec::from_iter(reply.into_iter().chain(then.filter(|_| is_kept)));
        self.record(entries, output, calls);
    }

    fn record(&mut self, entries: Vec<Entry>, output: &str, calls: usize) {
        self.run.live_view.take_text();
        self.apply(entries.iter().cloned());
        let output = output.into();
        self.run.tell(Progress::Replied {
            entries,
            output,
            calls,
        });
    }

    /// Records an answer. This returns only if it does not stand, and there is to be another turn.
    pub async fn answer(&mut self, parts: Vec<Part>) -> Result<(), Stop> {
        let text = Part::text_of(&parts);
        if text.trim().is_empty() {
            return Err(Stop::because(Reason::EmptyReply, "its answer was blank"));
        }
        let output = self.as_output(&text);
        let mistakes = self.mistakes_in(output);
        self.reply(
            parts,
            output,
            mistakes.is_none().then_some(Entry::Answered {}),
        );
        drop(text);
        self.conclude(mistakes).await
    }

    /// Waits until the answer that the history ends with is final, or is not. As `answer` does, this
    /// returns only in the second case.
    pub async fn conclude(&mut self, mistakes: Option<String>) -> Result<(), Stop> {
        let directive = self
            .run
            .ask(Progress::Conclude {
                is_valid: mistakes.is_none(),
            })
            .await?;
        let Some(mistakes) = mistakes.filter(|_| directive == Directive::AnswerAgain) else {
            self.next_turn.after_answer = true;
            return Ok(());
        };
        self.invalid_answers += 1;
        if self.invalid_answers == MAX_INVALID_ANSWERS {
            let failure = format!(
                "{MAX_INVALID_ANSWERS} answers did not match the schema; the last: {mistakes}"
            );
            return Err(Stop::because(Reason::InvalidOutput, failure));
        }
        self.next_turn.notes.push(notes::invalid_output(&mistakes));
        Ok(())
    }

    /// Where the answer must match a schema, the output is its bare JSON.
    fn as_output<'t>(&self, answer: &'t str) -> &'t str {
        self.run
            .setup
            .output
            .as_ref()
            .map_or(answer, |_| text::unfence(answer))
    }

    /// What keeps `output` from matching the task's schema and type, if it has those.
    fn mistakes_in(&self, output: &str) -> Option<String> {
        let setup = &self.run.setup;
        let validator = match jsonschema::validator_for(setup.output.as_ref()?) {
            Ok(validator) => validator,
            Err(error) => return Some(format!("the schema is invalid ({error})")),
        };
        let value = match serde_json::from_str(output) {
            Ok(value) => value,
            Err(error) => return Some(format!("it is not JSON ({error})")),
        };
        let mistakes = validator.iter_errors(&value).take(5);
        let mistakes =
            mistakes.map(|error| format!("at \"{}\": {}", error.instance_path(), error.masked()));
        let unreadable = || {
            let output_type = *self
                .run
                .port
                .env
                .shared
                .output_types
                .get(setup.output_type.as_deref()?)?;
            Some((output_type.read)(output).err()?.to_string())
        };
        mistakes
            .reduce(|all, next| all + "; " + &next)
            .or_else(unreadable)
    }
}

/// After the pause before a restart: the history, and where the generation stands.
async fn recover(run: &Run) -> Result<(Transcript, Standing), Stop> {
    let Directive::Recover(standing) = run.ask(Progress::Restart).await? else {
        unreachable!("a restart is told where it stands");
    };
    if standing.backoff_ms > 0 {
        tokio::time::sleep(Duration::from_millis(standing.backoff_ms)).await;
    }
    let read = store::read_history(&*run.port.env.store, &standing.history).await;
    let unreadable = |error| {
        Stop::by_runtime(
            Reason::Archive,
            format!("its history could not be read: {error}"),
        )
    };
    Ok((read.map_err(unreadable)?, standing))
}
