//! One stream of a subtree's events and text, which can begin in the past and loses nothing.
//!
//! Events come from the store up to the moment of subscribing, and from the session after that. Text comes as
//! it streams in, and whatever a stream lacks of a reply is made up before the event that says it is whole.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, Stream, StreamExt, stream::BoxStream};

use super::{
    calls::{Client, reply_of},
    feed::{Missed, Subscription},
    live::{Channel, Delta, Update},
};
use crate::protocol::{
    Code, Event, EventKind, Message, Part, Result, SubagentId,
    session::{Command, Listing, Reply},
    text,
};

/// What [`Subagent::stream`](crate::Subagent::stream) and [`Session::stream`](crate::Session::stream) give.
/// It is also a [`futures::Stream`].
///
/// Reading slowly slows nobody: a reader that has fallen far behind catches up from the store.
pub struct Updates(BoxStream<'static, Update>);

impl Updates {
    /// The next update, or `None` at the end. Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Option<Update> {
        self.next().await
    }
}

impl Stream for Updates {
    type Item = Update;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Update>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Updates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updates").finish_non_exhaustive()
    }
}

impl Client {
    /// The updates of the subtree of `top`, or else of the whole session, after the event `after`.
    pub async fn stream(&self, top: Option<SubagentId>, after: Option<u64>) -> Result<Updates> {
        let follower = Follower::begin(self.clone(), top, after).await?;
        let next = |mut follower: Follower| async { Some((follower.next().await?, follower)) };
        Ok(Updates(
            futures::stream::unfold(follower, next).fuse().boxed(),
        ))
    }
}

struct Follower {
    client: Client,
    /// `None` for the whole session.
    subtree: Option<Subtree>,
    /// The `seq` up to which it has no more events to give.
    seen: u64,
    live: Subscription<Update>,
    /// What comes before `live`.
    backlog: VecDeque<Result<Update, Missed>>,
    /// An event that waits for the text before it to be given.
    held: Option<Update>,
    /// How much it has given of each reply that is streaming in.
    given: HashMap<(SubagentId, Channel), Given>,
    /// The histories that it has read to make up long replies.
    histories: HashMap<SubagentId, Vec<Arc<Message>>>,
}

struct Subtree {
    top: SubagentId,
    members: HashSet<SubagentId>,
    /// The stream ends with this generation of `top`.
    generation: u32,
    has_ended: bool,
}

/// The generation and turn of a reply, and a number of its bytes.
type Given = ((u32, u32), usize);

impl Follower {
    async fn begin(client: Client, top: Option<SubagentId>, after: Option<u64>) -> Result<Self> {
        // It listens before it looks, so that nothing falls between the two.
        let audience = &client.port.audience;
        let mut live = audience
            .updates
            .subscribe_to(top.unwrap_or(SubagentId::MAIN));
        let listing = client
            .call(Command::List(top.map_or(Listing::None, Listing::WorkOf)))
            .await?;
        let (now, work) = reply_of!(listing, Reply::Many(seq, work) => (seq, work));
        if let Some(after) = after.filter(|after| *after > now) {
            let why = format!("there is no event {after}: the session's last is {now}");
            return Err(Code::InvalidRequest.with(why));
        }
        let subtree = top.zip(work.first()).map(|(top, seen)| Subtree {
            top,
            members: work.iter().map(|it| it.record.id).collect(),
            generation: seen.record.latest.number,
            has_ended: false,
        });
        let latest = work.first().map(|it| &it.record.latest);
        let began = latest.map(|it| it.first_seq.saturating_sub(1));
        let seen = after.or(began).unwrap_or(now);

        let queued = Vec::from_iter(std::iter::from_fn(|| {
            tokio::task::unconstrained(live.recv()).now_or_never()?
        }));
        let before_queued = queued.iter().find_map(|it| match it {
            Ok(Update::Event(event)) => Some(event.seq - 1),
            _ => None,
        });
        let stored = before_queued.map_or(now, |it| it.min(now));
        // Only the events since a generation began tell which subagents worked for it and are gone.
        let from = began.map_or(seen, |began| began.min(seen));
        let env = &client.port.env;
        let mut facts = match from < stored {
            true => env.store.facts(&env.id, from).await?,
            false => Vec::new(),
        };
        facts.retain(|fact| fact.seq <= stored);
        let first = facts.first().map_or(stored + 1, |fact| fact.seq);
        let gap = (seen + 1 < first).then_some(Update::Gap {});
        let events = facts.iter().map(|fact| Update::Event(fact.event().into()));
        let backlog = gap
            .into_iter()
            .chain(events)
            .map(Ok)
            .chain(queued)
            .collect();

        if latest.is_some_and(|it| it.has_ended()) {
            live.close();
        }
        let live_views = Vec::from_iter(
            client
                .port
                .live_views
                .iter()
                .map(|it| (*it.key(), it.clone())),
        );
        for (id, view) in live_views {
            if subtree.as_ref().is_none_or(|it| it.members.contains(&id)) {
                view.repeat(audience, top.unwrap_or(SubagentId::MAIN));
            }
        }
        Ok(Self {
            client,
            subtree,
            seen,
            live,
            backlog,
            held: None,
            given: HashMap::new(),
            histories: HashMap::new(),
        })
    }

    async fn next(&mut self) -> Option<Update> {
        loop {
            if self.held.is_some() || self.subtree.as_ref().is_some_and(|it| it.has_ended) {
                return self.held.take();
            }
            let item = match self.backlog.pop_front() {
                Some(item) => item,
                None => self.live.recv().await?,
            };
            let update = match item {
                Ok(Update::Event(event)) => self.event(event).await,
                Ok(Update::Text(delta)) => self.delta(Channel::Text, delta),
                Ok(Update::Reasoning(delta)) => self.delta(Channel::Reasoning, delta),
                Ok(gap) => Some(gap),
                Err(Missed(_)) => self.catch_up().await,
            };
            if update.is_some() {
                return update;
            }
        }
    }

    async fn catch_up(&mut self) -> Option<Update> {
        let top = self.subtree.as_ref().map(|it| it.top);
        let Ok(mut follower) =
            Box::pin(Self::begin(self.client.clone(), top, Some(self.seen))).await
        else {
            // It ends, since the end that it waits for may be among what it has missed.
            (self.backlog, self.live) = (VecDeque::new(), Subscription::ended());
            return Some(Update::Gap {});
        };
        follower.subtree = self.subtree.take();
        *self = follower;
        None
    }

    /// The part of `delta` that follows what was given. One that leaves a hole is made up for later.
    fn delta(&mut self, channel: Channel, mut delta: Delta) -> Option<Update> {
        let (id, turn) = (delta.subagent_id, (delta.generation, delta.turn));
        self.subtree
            .as_ref()
            .is_none_or(|it| it.members.contains(&id))
            .then_some(())?;
        let given = self.given.entry((id, channel)).or_default();
        if given.0 != turn || delta.reset {
            *given = (turn, 0);
        }
        if !delta.reset {
            let known = given.1.checked_sub(delta.offset)?;
            let rest = delta.text.get(known..).filter(|it| !it.is_empty())?;
            // A reader that comes back may have the start of this turn already.
            (delta.reset, given.1) = (given.1 == 0, given.1 + rest.len());
            if known > 0 {
                delta.text = rest.into();
            }
        }
        Some(channel.update(delta))
    }

    async fn event(&mut self, event: Arc<Event>) -> Option<Update> {
        let (id, is_new) = (event.subagent_id, event.seq > self.seen);
        self.seen = self.seen.max(event.seq);
        if !self.subtree.as_mut().is_none_or(|it| it.follows(&event)) || !is_new {
            return None;
        }
        match &event.kind {
            EventKind::Said { preview, bytes } if let Some(turn) = event.turn => {
                let turn = (event.generation, turn);
                if self.given.remove(&(id, Channel::Text)) != Some((turn, *bytes)) {
                    let whole = self.whole_text(id, preview, *bytes).await;
                    self.held = Some(Update::Event(event));
                    let Some(whole) = whole else {
                        return Some(Update::Gap {});
                    };
                    let mut delta = Delta::new((id, turn.0, turn.1), 0, &whole);
                    delta.reset = true;
                    return Some(Update::Text(delta));
                }
            }
            EventKind::Ended { .. } => {
                self.histories.remove(&id);
                self.given.remove(&(id, Channel::Text));
                self.given.remove(&(id, Channel::Reasoning));
            }
            _ => {}
        }
        Some(Update::Event(event))
    }

    /// The text of `id` that begins with `preview` and has this length: its output, or a reply in its history.
    async fn whole_text(&mut self, id: SubagentId, preview: &str, bytes: usize) -> Option<String> {
        let is_it = |text: &str| text.len() == bytes && text.starts_with(preview);
        let find = |messages: &Vec<Arc<Message>>| {
            messages.iter().rev().find_map(|message| {
                let Message::Assistant(parts) = &**message else {
                    return None;
                };
                let reply = Part::text_of(parts);
                [&*reply, text::unfence(&reply)]
                    .into_iter()
                    .find(|it| is_it(it))
                    .map(String::from)
            })
        };
        if is_it(preview) {
            return Some(preview.into());
        } else if let Some(known) = self.histories.get(&id).and_then(find) {
            return Some(known);
        }
        let seen = self.client.look(id).await.ok()?;
        if seen.record.latest.output_bytes == bytes
            && let Ok(output) = self.client.output(&seen, 0, bytes).await
            && is_it(&output)
        {
            return Some(output);
        }
        let messages = self.client.conversation(id).await.ok()?.messages().to_vec();
        find(self.histories.entry(id).insert_entry(messages).get())
    }
}

impl Subtree {
    /// Takes `event` in, and says whether it is about a member.
    fn follows(&mut self, event: &Event) -> bool {
        let id = event.subagent_id;
        match &event.kind {
            // The main agent's children may be the host's or the user's.
            EventKind::Spawned { start, .. } | EventKind::Resumed { start, .. }
                if self.top == SubagentId::MAIN =>
            {
                match start.payer == self.top {
                    true => self.members.insert(id),
                    false => self.members.remove(&id),
                };
            }
            EventKind::Spawned { parent, .. } if self.members.contains(parent) => {
                _ = self.members.insert(id)
            }
            EventKind::Ended { .. } => {
                self.has_ended |= id == self.top && event.generation >= self.generation
            }
            _ => {}
        }
        self.members.contains(&id)
    }
}
