//! What an active generation shows of itself that changes too fast to be an event.

use std::{
    mem::take,
    sync::{Arc, atomic::AtomicU64},
};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OnceCell;

use super::feed::{Feed, Subscription};
use crate::{
    environment::Directories,
    protocol::{Event, Place, SubagentId, Transcript, text},
};

/// Its worker writes it, and callers read it without a message to any actor.
#[derive(Default)]
pub struct LiveView {
    /// Deltas are sent under this lock, so that none falls between a subscriber's first and the next.
    draft: Mutex<Draft>,
    /// When the model last sent anything.
    pub heard_at: AtomicU64,
    pub deltas: Feed<Delta>,
    /// Its history, while it runs calls that may make a fork.
    pub transcript: Mutex<Option<Arc<Transcript>>>,
    /// Where it works, once that is set up.
    pub directories: OnceCell<Directories>,
}

/// The reply that is streaming in, or that last broke off.
#[derive(Default)]
struct Draft {
    /// By [`Channel`].
    texts: [String; 2],
    /// Whose turn that is, until it is retracted.
    turn: Option<Turn>,
    /// The text is of a reply that broke off, and stays only until there is another.
    is_stale: bool,
}

/// A subagent, its generation and the number of a turn.
type Turn = (SubagentId, u32, u32);

/// The two things that a model writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Text,
    Reasoning,
}

/// A session's subscribers to what streams in.
#[derive(Default)]
pub struct Audience {
    pub deltas: Feed<Delta>,
    pub updates: Feed<Update>,
}

/// A piece of a model's text, as it streams in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Delta {
    /// The subagent whose model writes.
    pub subagent_id: SubagentId,
    /// The generation of that subagent.
    pub generation: u32,
    /// The turn within the generation, from 1. Each turn's text is a message of its own.
    pub turn: u32,
    /// Throw away any text that you have of this turn before you append, as when its request is retried.
    pub reset: bool,
    /// The text to append.
    pub text: Arc<str>,
    /// How many bytes of the turn come before it.
    #[serde(skip)]
    pub(super) offset: usize,
}

/// One item of a [stream](crate::Subagent::stream). In JSON it is an object whose one key is its kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Update {
    /// Something has happened, such as a tool call or an end. Its `seq` is where a later stream can go on.
    Event(Arc<Event>),
    /// More of a reply.
    Text(Delta),
    /// More of a model's reasoning. It is not given again for a turn that is over.
    Reasoning(Delta),
    /// Something is no longer stored, and is missing here. Read the transcript or the report for it.
    Gap {},
}

impl Channel {
    pub(super) fn update(self, delta: Delta) -> Update {
        match self {
            Self::Text => Update::Text(delta),
            Self::Reasoning => Update::Reasoning(delta),
        }
    }
}

impl Delta {
    pub(super) fn new((subagent_id, generation, turn): Turn, offset: usize, text: &str) -> Self {
        Self {
            subagent_id,
            generation,
            turn,
            reset: false,
            text: text.into(),
            offset,
        }
    }
}

impl Draft {
    fn so_far(&self, channel: Channel) -> Option<Delta> {
        let text = Some(&self.texts[channel as usize]).filter(|it| !it.is_empty());
        let text = text.filter(|_| channel == Channel::Reasoning || !self.is_stale)?;
        Some(Delta::new(self.turn?, 0, text))
    }
}

impl LiveView {
    /// Adds to the reply of the subagent at `place`, and tells subscribers.
    pub fn write(
        &self,
        audience: &Audience,
        place: &Place,
        turn: u32,
        channel: Channel,
        more: &str,
    ) {
        let mut draft = self.draft.lock();
        if channel == Channel::Text && take(&mut draft.is_stale) {
            draft.texts[channel as usize].clear();
        }
        let turn = *draft.turn.insert((place.subagent, place.generation, turn));
        let offset = draft.texts[channel as usize].len();
        draft.texts[channel as usize].push_str(more);
        self.publish(audience, place, channel, || Delta::new(turn, offset, more));
    }

    /// Tells subscribers to forget a reply that broke off. It stays the output until there is more.
    pub fn retract(&self, audience: &Audience, place: &Place) {
        let mut draft = self.draft.lock();
        for channel in [Channel::Reasoning, Channel::Text] {
            if let Some(mut delta) = draft.so_far(channel) {
                (delta.reset, delta.text) = (true, "".into());
                self.publish(audience, place, channel, || delta.clone());
            }
        }
        draft.texts[Channel::Reasoning as usize].clear();
        (draft.turn, draft.is_stale) = (None, true);
    }

    fn publish(
        &self,
        audience: &Audience,
        place: &Place,
        channel: Channel,
        delta: impl Fn() -> Delta,
    ) {
        let concerns = |top| {
            [SubagentId::MAIN, place.subagent].contains(&top) || place.ancestors.contains(&top)
        };
        audience
            .updates
            .send_to(concerns, || channel.update(delta()));
        if channel == Channel::Text {
            audience.deltas.send(&delta);
            self.deltas.send(&delta);
        }
    }

    /// The last `bytes` of the text so far.
    pub fn text(&self, bytes: usize) -> Option<String> {
        let text = &self.draft.lock().texts[Channel::Text as usize];
        (!text.is_empty()).then(|| text::tail(text, bytes).into())
    }

    /// The whole text, now that the reply is over.
    pub fn take_text(&self) -> String {
        take(&mut take(&mut *self.draft.lock()).texts[Channel::Text as usize])
    }

    /// The text so far, and then the rest.
    pub fn subscribe(&self) -> Subscription<Delta> {
        let draft = self.draft.lock();
        self.deltas
            .subscribe()
            .beginning_with(draft.so_far(Channel::Text))
    }

    /// Sends the reply so far to the streams of the subtree of `top`, in its place among their deltas.
    pub(super) fn repeat(&self, audience: &Audience, top: SubagentId) {
        let draft = self.draft.lock();
        for channel in [Channel::Reasoning, Channel::Text] {
            if let Some(delta) = draft.so_far(channel) {
                audience
                    .updates
                    .send_to(|it| it == top, || channel.update(delta));
            }
        }
    }
}
