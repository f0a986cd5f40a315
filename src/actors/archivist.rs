//! The actor that writes journals and run files.
//!
//! Each session has at most one batch here at a time, and gathers the next meanwhile. That keeps
//! its writes in order, bounds the queue and gives sessions fair turns.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::AcqRel},
    },
    time::Duration,
};

use parking_lot::Mutex;
use ractor::{Actor, ActorRef};
use tokio_util::task::AbortOnDropHandle;

use super::{Disk, Handled, doorbell::Doorbell, local_message, seats::Presence};
use crate::store::{Batch, Folder, Written};

/// How long a journal stays unsynced, which leaves the sync itself the rest of a second.
const SYNC_AFTER: Duration = Duration::from_millis(800);

/// A session's folder, shared by the session and the archivist. It is unlocked when both let go.
pub struct Desk {
    folder: Mutex<Folder>,
    awaits_sync: AtomicBool,
    _presence: Arc<Presence>,
}

impl Desk {
    pub fn new(folder: Folder, presence: Arc<Presence>) -> Arc<Self> {
        Arc::new(Self {
            folder: Mutex::new(folder),
            awaits_sync: AtomicBool::new(false),
            _presence: presence,
        })
    }

    /// Blocks until what has been written to the journal would survive a power cut.
    pub fn sync(&self) {
        self.awaits_sync.swap(false, AcqRel);
        let journal = self.folder.lock().take_unsynced();
        if let Some(Err(error)) = journal.map(|journal| journal.sync_data()) {
            tracing::error!(%error, "a journal could not be synced");
        }
    }
}

pub struct Order {
    pub desk: Arc<Desk>,
    pub batch: Batch,
    pub done: Box<dyn FnOnce(Written) + Send>,
}

/// The archivist's work, which outlives the actor.
pub struct Backlog {
    disk: Disk,
    /// `None` once the supervisor is gone.
    orders: Mutex<Option<VecDeque<Order>>>,
    unsynced: Mutex<Vec<Weak<Desk>>>,
    bell: Doorbell<Message>,
}

impl Backlog {
    pub fn new(disk: Disk) -> Self {
        Self {
            disk,
            orders: Mutex::new(Some(VecDeque::new())),
            unsynced: Mutex::default(),
            bell: Doorbell::default(),
        }
    }

    pub fn submit(&self, order: Order) {
        if let Some(orders) = &mut *self.orders.lock() {
            orders.push_back(order);
        }
        self.bell.ring(Message::Look);
    }

    /// Drops what nobody will write any more, which unlocks those folders.
    pub fn abandon(&self) {
        let orders = self.orders.lock().take();
        drop(orders);
    }

    #[cfg(feature = "testkit")]
    pub fn actor(&self) -> Option<ractor::ActorCell> {
        self.bell.actor()
    }

    fn next(&self) -> Option<Order> {
        self.orders.lock().as_mut()?.pop_front()
    }

    fn write_all(&self) {
        while let Some(Order { desk, batch, done }) = self.next() {
            let written = desk.folder.lock().write(batch, || self.disk.fault());
            if !desk.awaits_sync.swap(true, AcqRel) {
                self.unsynced.lock().push(Arc::downgrade(&desk));
            }
            drop(desk);
            if !self.disk.is_dead() {
                done(written);
            }
        }
    }

    fn sync_all(&self) {
        let desks = std::mem::take(&mut *self.unsynced.lock());
        desks
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|desk| desk.sync());
    }
}

pub struct Archivist(pub Arc<Backlog>);

pub enum Message {
    /// There may be orders: one was submitted, or the last round of writing is over.
    Look,
    Sync,
}
local_message!(Message);

/// The timer of the next sync, which runs while there is writing.
type SyncTimer = Option<AbortOnDropHandle<()>>;

impl Archivist {
    /// While a round of writing runs, the bell stays rung: the round takes new orders itself.
    fn look(&self, myself: &ActorRef<Message>, timer: &mut SyncTimer) {
        let backlog = self.0.clone();
        let has_orders = {
            let orders = backlog.orders.lock();
            let has_orders = orders.as_ref().is_some_and(|orders| !orders.is_empty());
            if !has_orders {
                backlog.bell.answer();
            }
            has_orders
        };
        if timer.is_none() && (has_orders || !backlog.unsynced.lock().is_empty()) {
            *timer = Some(sync_later(myself.clone()));
        }
        if has_orders {
            self.0.disk.spawn(move || {
                backlog.write_all();
                backlog.bell.answer();
                backlog.bell.ring(Message::Look);
            });
        }
    }
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Archivist {
    type Msg = Message;
    type State = SyncTimer;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Handled<SyncTimer> {
        self.0.bell.connect(myself.clone());
        myself.cast(Message::Look)?;
        Ok(None)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        timer: &mut SyncTimer,
    ) -> Handled {
        match message {
            Message::Look => self.look(&myself, timer),
            Message::Sync => {
                let backlog = self.0.clone();
                // A round that never runs dry sends no `Look`, so the next sync is planned here.
                let more = !backlog.unsynced.lock().is_empty();
                *timer = more.then(|| sync_later(myself));
                self.0.disk.spawn(move || backlog.sync_all());
            }
        }
        Ok(())
    }
}

fn sync_later(myself: ActorRef<Message>) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::time::sleep(SYNC_AFTER).await;
        let _ = myself.cast(Message::Sync);
    }))
}
