//! The actor that hands out slots. Sessions take turns, one slot each.
//!
//! It owns the queues and the counts. After a restart every open session says again what it holds
//! and wants, and until all have, it grants nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef};

use crate::protocol::{
    ports::{ToSession, local_message},
    session::{Claim, ClaimState, Input, Priority},
};

pub struct Semaphore;

/// A session is known by the id of its actor.
pub enum SemaphoreMessage {
    /// A session's limit, and all that it holds and wants.
    Announce(ActorRef<ToSession>, usize, Vec<ClaimState>),
    Claim(ActorId, Claim, Priority),
    /// Gives up a slot, or a place in the queue.
    Release(ActorId, Claim),
    /// The session is gone, and holds nothing any more.
    Close(ActorId),
    /// Asks how many slots are held or waited for.
    #[cfg(feature = "testkit")]
    Count(tokio::sync::oneshot::Sender<usize>),
}
local_message!(SemaphoreMessage);

pub struct Ledger {
    /// The limit over all sessions.
    limit: usize,
    held: usize,
    sessions: BTreeMap<ActorId, Queue>,
    /// The sessions that may have a claim to grant, in the order of their turns.
    turns: VecDeque<ActorId>,
    /// The sessions that may hold slots from before a restart, and have not said so yet.
    awaited: BTreeSet<ActorId>,
}

struct Queue {
    actor: ActorRef<ToSession>,
    limit: usize,
    held: BTreeSet<Claim>,
    waiting: BTreeSet<(Priority, Claim)>,
    has_turn: bool,
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Semaphore {
    type Msg = SemaphoreMessage;
    type State = Ledger;
    /// The limit over all sessions, if any, and the sessions that are open already.
    type Arguments = (Option<usize>, BTreeSet<ActorId>);

    async fn pre_start(
        &self,
        _: ActorRef<Self::Msg>,
        (limit, awaited): Self::Arguments,
    ) -> Result<Ledger, ActorProcessingErr> {
        Ok(Ledger {
            limit: limit.unwrap_or(usize::MAX),
            held: 0,
            sessions: BTreeMap::new(),
            turns: VecDeque::new(),
            awaited,
        })
    }

    async fn handle(
        &self,
        _: ActorRef<Self::Msg>,
        message: Self::Msg,
        ledger: &mut Ledger,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            SemaphoreMessage::Announce(actor, limit, claims) => {
                ledger.announce(actor, limit, &claims)
            }
            SemaphoreMessage::Claim(session, claim, priority) => {
                ledger.change(session, |queue| _ = queue.waiting.insert((priority, claim)));
            }
            SemaphoreMessage::Release(session, claim) => {
                ledger.change(session, |queue| queue.release(claim))
            }
            SemaphoreMessage::Close(session) => {
                ledger.awaited.remove(&session);
                ledger.held -= ledger
                    .sessions
                    .remove(&session)
                    .map_or(0, |it| it.held.len());
            }
            #[cfg(feature = "testkit")]
            SemaphoreMessage::Count(reply) => {
                let waiting: usize = ledger.sessions.values().map(|it| it.waiting.len()).sum();
                let _ = reply.send(ledger.held + waiting);
            }
        }
        ledger.grant();
        Ok(())
    }
}

impl Ledger {
    fn announce(&mut self, actor: ActorRef<ToSession>, limit: usize, claims: &[ClaimState]) {
        let session = actor.get_id();
        self.awaited.remove(&session);
        self.sessions.entry(session).or_insert_with(|| Queue {
            actor,
            limit,
            held: BTreeSet::new(),
            waiting: BTreeSet::new(),
            has_turn: false,
        });
        self.change(session, |queue| {
            queue.limit = limit;
            for &ClaimState {
                claim,
                priority,
                is_granted,
            } in claims
            {
                // A grant may be on its way to the session, and then it stands.
                if is_granted {
                    queue.held.insert(claim);
                } else if !queue.held.contains(&claim) {
                    queue.waiting.insert((priority, claim));
                }
            }
        });
    }

    /// Changes a session's queue, and gives it a turn if it then has a claim to grant.
    fn change(&mut self, session: ActorId, change: impl FnOnce(&mut Queue)) {
        let Some(queue) = self.sessions.get_mut(&session) else {
            return;
        };
        self.held -= queue.held.len();
        change(queue);
        self.held += queue.held.len();
        if !queue.has_turn && queue.held.len() < queue.limit && !queue.waiting.is_empty() {
            queue.has_turn = true;
            self.turns.push_back(session);
        }
    }

    fn grant(&mut self) {
        while self.awaited.is_empty()
            && self.held < self.limit
            && let Some(session) = self.turns.pop_front()
        {
            self.change(session, Queue::grant_one);
        }
    }
}

impl Queue {
    fn grant_one(&mut self) {
        self.has_turn = false;
        if self.held.len() < self.limit
            && let Some((_, claim)) = self.waiting.pop_first()
        {
            self.held.insert(claim);
            // If the session is gone, its supervisor is about to say so.
            let _ = self.actor.cast(ToSession::Input(Input::Granted(claim)));
        }
    }

    fn release(&mut self, claim: Claim) {
        self.held.remove(&claim);
        self.waiting.remove(&(Priority::Returning, claim));
        self.waiting.remove(&(Priority::New, claim));
    }
}
