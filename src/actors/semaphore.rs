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

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;
    use crate::protocol::SubagentId;

    /// Stands in for a session, and passes on the number of each claim that it is granted.
    struct Probe(mpsc::UnboundedSender<u64>);

    #[cfg_attr(feature = "async-trait", ractor::async_trait)]
    impl Actor for Probe {
        type Msg = ToSession;
        type State = ();
        type Arguments = ();

        async fn pre_start(
            &self,
            _: ActorRef<ToSession>,
            (): (),
        ) -> Result<(), ActorProcessingErr> {
            Ok(())
        }

        async fn handle(
            &self,
            _: ActorRef<ToSession>,
            message: ToSession,
            (): &mut (),
        ) -> Result<(), ActorProcessingErr> {
            if let ToSession::Input(Input::Granted(claim)) = message {
                self.0.send(claim.number)?;
            }
            Ok(())
        }
    }

    fn claim(number: u64, is_granted: bool) -> ClaimState {
        let claim = Claim {
            number,
            subagent: SubagentId(1),
        };
        ClaimState {
            claim,
            priority: Priority::New,
            is_granted,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_semaphore_knows_only_what_the_sessions_tell_it_and_waits_for_them_all() {
        let (grants, mut granted) = mpsc::unbounded_channel();
        let session = async || {
            Actor::spawn(None, Probe(grants.clone()), ())
                .await
                .unwrap()
                .0
        };
        let (holder, waiter) = (session().await, session().await);
        let open = [holder.get_id(), waiter.get_id()].into();
        let (semaphore, _) = Actor::spawn(None, Semaphore, (Some(1), open))
            .await
            .unwrap();

        for (message, grant) in [
            (
                SemaphoreMessage::Announce(waiter, 1, vec![claim(2, false)]),
                None,
            ),
            (
                SemaphoreMessage::Announce(holder.clone(), 1, vec![claim(1, true)]),
                None,
            ),
            (
                SemaphoreMessage::Release(holder.get_id(), claim(1, true).claim),
                Some(2),
            ),
        ] {
            assert!(semaphore.cast(message).is_ok());
            // The paused clock moves only when every actor is idle.
            let next = tokio::time::timeout(std::time::Duration::from_secs(1), granted.recv());
            assert_eq!(next.await.ok().flatten(), grant);
        }
    }
}
