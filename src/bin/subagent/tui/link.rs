//! All the UI's dealings with the session.
//!
//! Events only say that something has changed: the tree is then read again, so no rule of the
//! library is repeated here, and a burst of events costs one reading.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use subagent::{
    Answer, Code, Delta, Event, EventKind, Phase, Result, Session, SubagentId, Subscription, Task,
    WaitFor,
    config::{Config, Definitions},
};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep_until},
};

use super::{
    message::{Call, Detail, Look, Purpose, Update, awaits_receipt},
    question,
};
use crate::{host::Choice, show};

/// The time between two readings of a tree that is active or changing.
const PACE: Duration = Duration::from_millis(100);
const CLOSED: &str = "the session has closed";

pub struct Link {
    caller: Caller,
    events: Subscription<Arc<Event>>,
    deltas: Subscription<Delta>,
    definitions: watch::Receiver<Arc<Definitions>>,
    calls: FuturesUnordered<BoxFuture<'static, Option<Update>>>,
    looking: Option<BoxFuture<'static, Result<Look>>>,
    /// When to read the tree next. While nothing happens, never.
    due: Option<Instant>,
    focus: Option<SubagentId>,
    detail: Option<Detail>,
}

#[derive(Clone)]
struct Caller {
    user: Session,
    config: Config,
    choice: Choice,
    /// Keeps what is said to the main agent in the order in which it was typed.
    floor: Arc<Mutex<()>>,
}

impl Link {
    pub async fn new(session: &Session, config: &Config, choice: &Choice) -> Result<Self> {
        let mut definitions = config.subscribe();
        definitions.mark_changed();
        Ok(Self {
            caller: Caller {
                user: session.user(),
                config: config.clone(),
                choice: choice.clone(),
                floor: Arc::default(),
            },
            events: session.subscribe().await?.1,
            deltas: session.deltas(),
            definitions,
            calls: FuturesUnordered::new(),
            looking: None,
            due: Some(Instant::now()),
            focus: None,
            detail: None,
        })
    }

    /// Begins a call. What it comes to is a later message.
    pub fn start(&mut self, call: Call) {
        self.calls.push(self.run(call));
    }

    /// Makes a call, and gives what it came to.
    pub fn run(&self, call: Call) -> BoxFuture<'static, Option<Update>> {
        let caller = self.caller.clone();
        Box::pin(async move {
            let outcome = caller.perform(call.clone()).await;
            outcome.unwrap_or_else(|error| Some(Update::Refused(call, error.message)))
        })
    }

    /// The next thing to show, with `focus` as the selected conversation. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self, focus: Option<SubagentId>) -> anyhow::Result<Update> {
        if std::mem::replace(&mut self.focus, focus) != focus {
            self.look_within(Duration::ZERO);
        }
        loop {
            let due = self.due.filter(|_| self.looking.is_none());
            let message = tokio::select! {
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {
                    let look = self.caller.clone().look(focus, self.detail.take());
                    (self.due, self.looking) = (None, Some(look.boxed()));
                    None
                }
                Some(look) = OptionFuture::from(self.looking.as_mut()) => Some(self.looked(look?)),
                Some(message) = self.calls.next() => {
                    self.look_within(Duration::ZERO);
                    message
                }
                Ok(()) = self.definitions.changed() => {
                    Some(Update::Defined(self.definitions.borrow_and_update().clone()))
                }
                // A reply that has lost a piece is mended when it is whole.
                delta = self.deltas.recv() => (delta.context(CLOSED)?.ok())
                    .filter(|delta| delta.subagent_id == SubagentId::MAIN)
                    .map(Update::Delta),
                event = self.events.recv() => match event.context(CLOSED)? {
                    Ok(event) => self.heard(event),
                    Err(_) => Some(Update::Missed),
                },
            };
            if let Some(message) = message {
                return Ok(message);
            }
        }
    }

    fn look_within(&mut self, delay: Duration) {
        let latest = Instant::now() + delay;
        self.due = Some(self.due.map_or(latest, |due| due.min(latest)));
    }

    fn heard(&mut self, event: Arc<Event>) -> Option<Update> {
        self.look_within(PACE);
        let id = event.subagent_id;
        let is_for_chat = match event.kind {
            // By the next reading, the selection may have moved on.
            EventKind::Ended { .. } if self.focus == Some(id) => {
                self.start(Call::Collect(id));
                false
            }
            EventKind::Spawned { parent, .. } => parent == SubagentId::MAIN,
            _ => id == SubagentId::MAIN,
        };
        is_for_chat.then_some(Update::Event(event))
    }

    fn looked(&mut self, look: Look) -> Update {
        (self.looking, self.detail) = (None, look.detail.clone());
        if (look.main.iter().chain(&look.tree)).any(|info| !info.status.has_ended()) {
            self.look_within(PACE);
        }
        Update::Looked(look.into())
    }
}

impl Caller {
    async fn look(self, focus: Option<SubagentId>, before: Option<Detail>) -> Result<Look> {
        // First, since whoever watches a conversation end needs no notice of that.
        let detail = OptionFuture::from(focus.map(|id| self.detail(id, before))).await;
        let mut tree = self.user.subscribe().await?.0;
        let has_main = tree.first().is_some_and(|first| first.depth == 0);
        Ok(Look {
            main: has_main.then(|| tree.remove(0)),
            tree,
            usage: self.user.usage().await?,
            // While the archive cannot be written, they wait.
            notices: self.user.notices().await.unwrap_or_default(),
            // It may have been removed meanwhile.
            detail: detail.and_then(Result::ok),
            questions: self.user.questions().await?,
        })
    }

    async fn detail(&self, id: SubagentId, before: Option<Detail>) -> Result<Detail> {
        let subagent = self.user.subagent(id);
        let inspection = subagent.inspect().await?;
        if awaits_receipt(&inspection) {
            self.collect(id).await?;
        }
        let is_final = |before: &Detail| {
            before.inspection.run == inspection.run && before.inspection.status.has_ended()
        };
        let streaming = subagent
            .streaming()
            .filter(|_| !inspection.status.has_ended());
        let output = match (before.filter(is_final), streaming) {
            (Some(before), _) => before.output,
            (None, Some(text)) => text.into(),
            (None, None) => match subagent.output().await {
                Ok(output) => output.unwrap_or_default().into(),
                Err(error) => {
                    let preview = inspection.preview.as_deref().unwrap_or_default();
                    format!("{preview}…\n\n({error})").into()
                }
            },
        };
        Ok(Detail { inspection, output })
    }

    /// Does nothing to one that is active or not top-level.
    async fn collect(&self, id: SubagentId) -> Result<()> {
        let poll = self.user.join([id], WaitFor::All, Some(Duration::ZERO));
        poll.await.map(drop)
    }

    async fn perform(&self, call: Call) -> Result<Option<Update>> {
        let subagent = |id| self.user.subagent(id);
        let answered = async |id, answer: Answer| self.user.answer(id, answer).await.map(|()| None);
        let done = match call {
            Call::Submit(Purpose::Chat, text) => return self.say(text).await,
            Call::Submit(Purpose::Steer(id), text) => {
                subagent(id).steer(text).await?;
                format!("{id} gets the message after its current step.")
            }
            Call::Submit(Purpose::Resume(id), text) => {
                subagent(id).resume(text).await?;
                format!("Resumed {id}.")
            }
            Call::Submit(Purpose::Spawn(agent), text) => {
                let label = show::one_line(&text, 60);
                let spawned = self.user.spawn(Task::new(agent, text).label(label)).await?;
                return Ok(Some(Update::Spawned(spawned.id())));
            }
            Call::Submit(Purpose::Save(key), value) => {
                self.config.save(key, value).await?;
                format!("Saved {key}.")
            }
            Call::Interrupt => {
                let _floor = self.floor.lock().await;
                return match self.user.main_agent().cancel().await {
                    Err(error) if error.code != Code::NotFound => Err(error),
                    _ => Ok(None),
                };
            }
            Call::Continue => self.carry_on().await?,
            Call::Cancel(id) => format!("{id} is {}.", subagent(id).cancel().await?.status),
            Call::Remove(id) => match subagent(id).remove().await?.len() {
                ..=1 => format!("Removed {id}."),
                all => format!("Removed {id} and the {} beneath it.", all - 1),
            },
            Call::Collect(id) => return self.collect(id).await.map(|()| None),
            Call::ReadReply(turn, bytes) => {
                let output = self.user.main_agent().output().await?;
                let reply = output.filter(|output| output.len() == bytes);
                return Ok(reply.map(|reply| Update::Replied(turn, reply)));
            }
            Call::Answer(id, answer) => return answered(id, answer).await,
            Call::Submit(Purpose::Answer(id), text) => return answered(id, text.into()).await,
            Call::Submit(Purpose::Refuse(id), text) => {
                return answered(id, Answer::Deny(text.into())).await;
            }
            Call::Submit(Purpose::Amend(id, arguments), text) => {
                return answered(
                    id,
                    Answer::AllowWith(question::with_command(&arguments, text)?),
                )
                .await;
            }
        };
        Ok(Some(Update::Done(done)))
    }

    /// Steers the main agent if it is at work, and else prompts it.
    async fn say(&self, text: String) -> Result<Option<Update>> {
        let (_floor, main) = (self.floor.lock().await, self.user.main_agent());
        let question = main.info().await.ok().and_then(|it| it.question);
        let Err(refusal) = main.steer(&text).await else {
            return Ok(
                question.map(|it| Update::Done(format!("That answers {}.", it.place.subagent)))
            );
        };
        match refusal.code {
            Code::NotFound | Code::NotRunning => {}
            Code::Busy if matches!(main.info().await?.phase, Phase::Ending | Phase::Ended) => {
                main.join().await?;
            }
            _ => return Err(refusal),
        }
        self.user
            .prompt(self.choice.apply(Task::main(&text)))
            .await?;
        Ok(Some(Update::Prompted(main.info().await?.generation, text)))
    }

    async fn carry_on(&self) -> Result<String> {
        let _floor = self.floor.lock().await;
        let subagents = self.user.continue_interrupted().await?;
        let main = self.user.continue_main_agent().await?;
        let subagents = subagents.into_iter().collect::<Result<Vec<_>>>()?.len();
        Ok(match (subagents, main) {
            (0, None) => "Nothing was interrupted.".into(),
            _ => "The interrupted work goes on.".into(),
        })
    }
}
