//! The steps that a generation's actor and turn task take.

use std::{
    collections::BTreeMap,
    mem::{replace, take},
    sync::Arc,
    time::Duration,
};

use ractor::ActorRef;

use super::{State, active::Stop, slots::Gate};
use crate::{
    actors::{job::Job, signals::Flags, subagent},
    models::{NoAnswer, compaction},
    protocol::{
        AtAnswer, Entry, Estimate, EventKind, Message, Part, Reason, SubagentId, Usage, Worktree,
        notes,
    },
};

/// How many answers that do not match the output schema end a generation.
const MAX_INVALID_ANSWERS: u32 = 3;
/// A usual length of a tool's definition.
const TOOL_BYTES: usize = 500;
/// A message of this length is not why a history overflows.
const HARMLESS_MESSAGE_BYTES: usize = 2000;

/// What a model request is made from.
pub struct Turn {
    pub number: u32,
    pub system: Arc<str>,
    pub messages: Arc<Vec<Arc<Message>>>,
    pub stall: Duration,
    /// The limit on the whole of a request, if there is one.
    pub limit: Option<Duration>,
    /// The number that its first tool call will have within the generation.
    pub first_call: u32,
    /// One request has been counted for it and not yet sent.
    pub counted: bool,
}

/// What kind of reply a model gave.
#[derive(Clone)]
pub enum Replied {
    Calls,
    Answer { mistakes: Option<String> },
    NoAnswer(NoAnswer),
    CutShort,
}

pub enum AfterAnswer {
    AnotherTurn,
    Wait {
        /// How things stood. Any change is a reason to ask again.
        flags: Flags,
        at_most: Option<Duration>,
    },
}

impl State {
    /// An actor of `job` reports, and is told all that its predecessors were told.
    pub fn attach(&mut self, job: &Job, actor: ActorRef<subagent::Message>) {
        let id = job.id();
        if !self.is_active(job) {
            return actor.stop(None);
        }
        self.active(id).actor = Some(actor);
        let active = &self.active[&id];
        // The main agent's children are the session's actors.
        for child in self
            .tree
            .active_children(id)
            .filter(|_| id != SubagentId::MAIN)
        {
            active.send(subagent::Message::StartChild(
                self.active[&child.id].job.clone(),
            ));
        }
        if let steers @ 1.. = self.latest(id).live.steers_accepted {
            active.send(subagent::Message::Steer(steers));
        }
        if let Some(Stop::Asked { grace_until }) = active.stop {
            active.send(subagent::Message::Stop { grace_until });
        }
    }

    pub fn crashed(&mut self, job: &Job, cause: &str) {
        tracing::warn!(parent: &job.span, cause, "a subagent crashed");
        let policy = self.me.env.options.restart;
        self.active(job.id()).course.backoff = self.rules().crashed(job.id(), cause, &policy);
    }

    /// A turn task begins, and no earlier one is left. Gives the pause that it is to take, and
    /// whether the last reply was a final answer.
    pub fn take_up(&mut self, job: &Job) -> Option<(Duration, bool)> {
        let id = job.id();
        self.close_calls(id, true);
        self.in_turn.remove(&id);
        let is_restart = self.latest(id).turns > 0;
        let active = self.active(id);
        active.waits.clear();
        active.held_back = 0;
        active.shown.clear();
        active.course.recap |= is_restart;
        Some((take(&mut active.course.backoff), active.course.answered))
    }

    /// What its tools have seen of files in earlier turns and generations.
    pub fn file_stamps(&mut self, job: &Job) -> Option<BTreeMap<String, u64>> {
        Some(self.active(job.id()).transcript.files.clone())
    }

    /// Puts a worktree on record, so that it is never made without the archive knowing of it.
    pub fn plan_worktree(&mut self, job: &Job, worktree: Worktree) -> Gate<()> {
        self.isolated(job, Some(worktree));
        Gate::GoWhenWritten(())
    }

    pub fn isolated(&mut self, job: &Job, worktree: Option<Worktree>) {
        let worktree = worktree.map(Box::new);
        self.rules()
            .emit(job.id(), EventKind::Worktree { worktree });
    }

    pub fn begin_turn(&mut self, job: &Job) -> Gate<Turn> {
        let id = job.id();
        match self.admit(job) {
            Gate::NoSlot(granted) => return Gate::NoSlot(granted),
            Gate::Stop => return Gate::Stop,
            Gate::Go(()) | Gate::GoWhenWritten(()) => {}
        }
        let course = &mut self.active(id).course;
        let (answered, recap) = (take(&mut course.answered), take(&mut course.recap));
        let held = take(&mut course.notes);
        let again = replace(&mut course.asking, true);
        let idle = answered || recap || self.latest(id).turns == 0;
        let upto = self.latest(id).committed;
        let estimate = self.estimate(job);
        let Some(delivery) = self.rules().begin_turn(id, idle, again, estimate) else {
            return Gate::Stop;
        };

        let notes = [
            (recap && self.record_of(id).manages_children())
                .then(|| notes::roster(self.tree.children(id)))
                .flatten(),
            (!delivery.notices.is_empty()).then(|| notes::notices(&delivery.notices)),
            delivery.wrap_up.then(|| notes::WRAP_UP.into()),
            answered.then(|| notes::REPLACES_ANSWER.into()),
        ];
        let notes = notes::marked(held.into_iter().chain(notes.into_iter().flatten()));
        for text in notes
            .into_iter()
            .chain(delivery.steers.iter().map(|text| text.to_string()))
        {
            self.append(id, Entry::Message(Message::User(text).into()), true);
        }
        job.signals
            .change(|flags| flags.delivered += delivery.steers.len() as u32);

        if !delivery.steers.is_empty() {
            self.after_write(move |state, _| {
                if state.active(id).archive_failure.is_some() {
                    let messages = delivery.steers;
                    state
                        .rules()
                        .emit(id, EventKind::Returned { messages, upto });
                }
            });
        }

        self.in_turn.insert(id);
        let active = &self.active[&id];
        Gate::GoWhenWritten(Turn {
            limit: self.record_of(id).step_timeout(&self.limits),
            number: self.latest(id).turns,
            system: active.transcript.system.clone(),
            messages: active.transcript.messages().clone(),
            stall: Duration::from_millis(self.limits.stall_timeout_ms),
            first_call: active.course.calls,
            counted: true,
        })
    }

    /// What the next request would cost at the least.
    fn estimate(&self, job: &Job) -> Estimate {
        let active = &self.active[&job.id()];
        let steers = self.latest(job.id()).steers.iter().map(|steer| steer.len());
        let input = compaction::estimate(
            active.transcript.bytes()
                + steers.sum::<usize>()
                + TOOL_BYTES * job.plan.setup.tools.len(),
        );
        let usage = Usage {
            input,
            ..Usage::default()
        };
        Estimate(
            input,
            job.plan
                .model
                .info()
                .price
                .map_or(0.0, |price| price.of(&usage)),
        )
    }

    /// Lets a request go out if there is budget for it, and counts it unless it is `counted`. The
    /// count is in the archive first, so that no crash can lose it.
    pub fn clear_request(&mut self, job: &Job, counted: bool) -> Gate<()> {
        let estimate = self.estimate(job);
        match counted {
            true if self.rules().has_budget(job.id(), 1) => Gate::Go(()),
            false if self.rules().request(job.id(), false, estimate) => Gate::GoWhenWritten(()),
            _ => Gate::Stop,
        }
    }

    /// The history does not fit the model, whatever is summarised. The generation fails, and if a
    /// message is the cause, that is kept from failing all later ones.
    pub fn overflowed(&mut self, job: &Job, failure: &str) {
        let id = job.id();
        let longest = compaction::longest_unseen(self.active(id).transcript.messages());
        if let Some((index, _)) = longest.filter(|(_, bytes)| *bytes > HARMLESS_MESSAGE_BYTES) {
            self.append(id, Entry::Shortened { index }, false);
        }
        self.rules().end(id, Reason::ModelError.because(failure));
    }

    /// Gives the messages with a long first prompt cut to its start, unless that is the task.
    pub fn shorten_first_prompt(&mut self, job: &Job) -> Option<Arc<Vec<Arc<Message>>>> {
        let transcript = &self.active(job.id()).transcript;
        let is_long = transcript.messages()[0].bytes() > HARMLESS_MESSAGE_BYTES;
        let newest = transcript.messages()[1..]
            .iter()
            .filter_map(|it| it.typed())
            .map(str::len)
            .max()?;
        if !is_long || !transcript.has_later_prompt() || newest > transcript.messages()[0].bytes() {
            return None;
        }
        self.append(job.id(), Entry::Shortened { index: 0 }, false);
        Some(self.active(job.id()).transcript.messages().clone())
    }

    pub fn used(&mut self, job: &Job, usage: Usage) {
        self.rules().emit(job.id(), EventKind::Used { usage });
    }

    pub fn compacted(
        &mut self,
        job: &Job,
        summary: &str,
        keep_from: usize,
    ) -> Option<Arc<Vec<Arc<Message>>>> {
        let id = job.id();
        let manages_children = self.record_of(id).manages_children();
        let summary = notes::summary(summary, self.tree.children(id).filter(|_| manages_children));
        self.append(id, Entry::Compaction { summary, keep_from }, false);
        self.rules().emit(id, EventKind::Compacted);
        Some(self.active(id).transcript.messages().clone())
    }

    /// A whole reply has come, whose text is `text`.
    pub fn replied(&mut self, job: &Job, reply: Arc<Message>, text: String, kind: Replied) {
        let id = job.id();
        if self.active(id).is_given_up() {
            return;
        }
        take(&mut *job.progress.draft.lock());
        let calls = match &*reply {
            Message::Assistant(parts) => Part::calls_of(parts).count() as u32,
            _ => 0,
        };
        let has_text = !text.trim().is_empty();
        // Markup and reasoning go into the history, for the model to see, but are no output.
        if !matches!(
            kind,
            Replied::NoAnswer(NoAnswer::Blank | NoAnswer::CallAsText)
        ) {
            self.say(id, text);
        }
        if has_text || calls > 0 {
            self.append(id, Entry::Message(reply), false);
        }
        let course = &mut self.active(id).course;
        course.asking = false;
        let lacked_answer = replace(
            &mut course.lacked_answer,
            matches!(kind, Replied::NoAnswer(_)),
        );
        match kind {
            Replied::Calls => course.calls += calls,
            Replied::Answer { mistakes } => {
                let is_valid = mistakes.is_none();
                (course.answered, course.mistakes) = (true, mistakes);
                if is_valid {
                    self.append(id, Entry::Answered {}, false);
                }
            }
            Replied::NoAnswer(why) if lacked_answer => {
                let failure = match why {
                    NoAnswer::CallAsText => {
                        "the model wrote a tool call as text, also when asked again"
                    }
                    _ => "the model gave no answer, also when asked again",
                };
                self.rules().end(id, Reason::EmptyReply.because(failure));
            }
            Replied::NoAnswer(NoAnswer::CallAsText) => {
                course.notes.push(notes::CALL_AS_TEXT.into())
            }
            Replied::NoAnswer(_) => course.notes.push(notes::NO_ANSWER.into()),
            Replied::CutShort => {
                let failure = "the reply was cut short by the model's output limit";
                self.rules().end(id, Reason::OutputLimit.because(failure));
            }
        }
    }

    pub(super) fn say(&mut self, id: SubagentId, text: String) {
        if self.rules().say(id, &text) {
            self.active(id).output = Some(text.into());
        }
    }

    /// Decides what follows a final answer. `None` is the end.
    pub fn conclude(&mut self, job: &Job) -> Option<AfterAnswer> {
        let id = job.id();
        self.in_turn.remove(&id);
        if self.tree.at_answer(id, &self.limits, self.now) == AtAnswer::Finish
            && let Some(mistakes) = self.active(id).course.mistakes.take()
        {
            return self.reject_answer(id, &mistakes);
        }
        let next = self.rules().conclude(id);
        self.rebalance(id);
        match next {
            AtAnswer::Finish => None,
            AtAnswer::AnotherTurn => Some(AfterAnswer::AnotherTurn),
            AtAnswer::Wait(until) => Some(AfterAnswer::Wait {
                flags: job.signals.now(),
                at_most: until.map(|until| Duration::from_millis(until - self.now)),
            }),
        }
    }

    fn reject_answer(&mut self, id: SubagentId, mistakes: &str) -> Option<AfterAnswer> {
        let course = &mut self.active(id).course;
        course.answered = false;
        course.invalid_answers += 1;
        if course.invalid_answers == MAX_INVALID_ANSWERS {
            let failure = format!(
                "{MAX_INVALID_ANSWERS} answers did not match the schema; the last: {mistakes}"
            );
            self.rules().end(id, Reason::InvalidOutput.because(failure));
            return None;
        }
        self.append(
            id,
            Entry::Message(notes::message(&notes::invalid_output(mistakes))),
            false,
        );
        Some(AfterAnswer::AnotherTurn)
    }
}
