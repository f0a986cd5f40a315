//! The actor that hands out slots.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use ractor::{Actor, ActorRef};
use tokio::sync::SetOnce;

use super::{Handled, doorbell::Doorbell, local_message};

/// Who has a slot and who waits for one. It outlives the actor, which alone grants.
pub struct Slots {
    ledger: Mutex<Ledger>,
    bell: Doorbell<Grant>,
}

#[derive(Default)]
struct Ledger {
    free: usize,
    next_ticket: u64,
    lanes: BTreeMap<u64, Queue>,
    /// The lanes that may have a claim to grant, in the order of their turns.
    turns: VecDeque<u64>,
}

#[derive(Default)]
struct Queue {
    limit: usize,
    used: usize,
    claims: BTreeMap<(Priority, u64), Granted>,
    has_turn: bool,
}

/// Who goes first within a session.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Work that gave up its slot to wait.
    Returning,
    New,
}

/// Set when a claim is granted or given up.
pub type Granted = Arc<SetOnce<()>>;

impl Slots {
    pub fn new(limit: Option<usize>) -> Self {
        Self {
            ledger: Mutex::new(Ledger {
                free: limit.unwrap_or(usize::MAX),
                ..Ledger::default()
            }),
            bell: Doorbell::default(),
        }
    }

    pub fn lane(self: &Arc<Self>, limit: usize) -> Arc<Lane> {
        let mut ledger = self.ledger.lock();
        let id = ledger.ticket();
        ledger.lanes.entry(id).or_default().limit = limit;
        let slots = self.clone();
        Arc::new(Lane { slots, id })
    }

    #[cfg(feature = "testkit")]
    pub fn actor(&self) -> Option<ractor::ActorCell> {
        self.bell.actor()
    }

    /// How many slots are held or claimed.
    #[cfg(feature = "testkit")]
    pub fn outstanding(&self) -> usize {
        let ledger = self.ledger.lock();
        ledger
            .lanes
            .values()
            .map(|queue| queue.used + queue.claims.len())
            .sum()
    }

    /// Changes a lane, and wakes the actor if there is then something to grant.
    fn change<T>(&self, lane: u64, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let changed = change(&mut ledger);
        ledger.offer_turn(lane);
        let grantable = ledger.free > 0 && !ledger.turns.is_empty();
        drop(ledger);
        if grantable {
            self.bell.ring(Grant);
        }
        changed
    }

    fn grant(&self) {
        self.bell.answer();
        let mut ledger = self.ledger.lock();
        while ledger.free > 0
            && let Some(lane) = ledger.turns.pop_front()
        {
            let Some(queue) = ledger.lanes.get_mut(&lane) else {
                continue;
            };
            queue.has_turn = false;
            if queue.used < queue.limit
                && let Some((_, granted)) = queue.claims.pop_first()
            {
                queue.used += 1;
                ledger.free -= 1;
                let _ = granted.set(());
                ledger.offer_turn(lane);
            }
        }
    }
}

impl Ledger {
    fn ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket
    }

    fn queue(&mut self, lane: u64) -> &mut Queue {
        self.lanes.entry(lane).or_default()
    }

    fn offer_turn(&mut self, lane: u64) {
        let queue = self.queue(lane);
        if !queue.has_turn && queue.used < queue.limit && !queue.claims.is_empty() {
            queue.has_turn = true;
            self.turns.push_back(lane);
        }
    }
}

/// One session's share of the slots. Lanes take turns, one slot each.
pub struct Lane {
    slots: Arc<Slots>,
    id: u64,
}

impl Lane {
    pub fn set_limit(&self, limit: usize) {
        self.slots
            .change(self.id, |ledger| ledger.queue(self.id).limit = limit);
    }

    pub fn claim(self: &Arc<Self>, priority: Priority) -> Slot {
        let granted = Granted::default();
        let place = self.slots.change(self.id, |ledger| {
            let place = (priority, ledger.ticket());
            ledger.queue(self.id).claims.insert(place, granted.clone());
            place
        });
        let lane = self.clone();
        Slot {
            lane,
            place,
            granted,
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.slots.ledger.lock().lanes.remove(&self.id);
    }
}

/// A place in the queue, and then the right to work. Dropping it gives up either.
pub struct Slot {
    lane: Arc<Lane>,
    place: (Priority, u64),
    granted: Granted,
}

impl Slot {
    /// What to wait for, unless the slot is granted already.
    pub fn pending(&self) -> Option<Granted> {
        (!self.granted.initialized()).then(|| self.granted.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.lane.slots.change(self.lane.id, |ledger| {
            let queue = ledger.queue(self.lane.id);
            if queue.claims.remove(&self.place).is_none() {
                queue.used -= 1;
                ledger.free += 1;
            }
        });
        let _ = self.granted.set(());
    }
}

pub struct Semaphore(pub Arc<Slots>);

/// There may be a claim to grant.
pub struct Grant;
local_message!(Grant);

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Semaphore {
    type Msg = Grant;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Grant>, (): ()) -> Handled {
        self.0.bell.connect(myself);
        self.0.grant();
        Ok(())
    }

    async fn handle(&self, _: ActorRef<Grant>, Grant: Grant, (): &mut ()) -> Handled {
        self.0.grant();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(slots: &[&Slot]) -> Vec<bool> {
        slots.iter().map(|slot| slot.pending().is_none()).collect()
    }

    #[test]
    fn returning_work_goes_ahead_of_new_work() {
        let slots = Arc::new(Slots::new(None));
        let lane = slots.lane(1);
        let first = lane.claim(Priority::New);
        slots.grant();
        let (new, returning) = (lane.claim(Priority::New), lane.claim(Priority::Returning));
        drop(first);
        slots.grant();
        assert_eq!(granted(&[&new, &returning]), [false, true]);
    }

    #[test]
    fn sessions_take_turns() {
        let slots = Arc::new(Slots::new(Some(2)));
        let (busy, quiet) = (slots.lane(9), slots.lane(9));
        let many: Vec<_> = (0..3).map(|_| busy.claim(Priority::New)).collect();
        let one = quiet.claim(Priority::New);
        slots.grant();
        assert_eq!(
            granted(&[&many[0], &many[1], &many[2], &one]),
            [true, false, false, true]
        );
    }
}
