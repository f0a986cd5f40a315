//! Which sessions are open, so that each id has one at a time.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use dashmap::{DashMap, Entry};
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::session::SessionRef;
use crate::protocol::SessionId;

/// The one owner of an open session. Dropping it begins to close the session.
pub struct Opened {
    pub session: SessionRef,
    pub gone: CancellationToken,
    sessions: Arc<Sessions>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        // A shutdown closes it in its own way, which may be to let its turns finish.
        if !self.sessions.is_shutting_down() {
            self.session.close(None);
        }
    }
}

/// The sessions that are opening, open or closing.
#[derive(Default)]
pub struct Sessions {
    seats: DashMap<SessionId, Arc<Seat>>,
    shutting_down: AtomicBool,
}

#[derive(Default)]
struct Seat {
    opened: SetOnce<(Weak<Opened>, SessionRef)>,
    gone: CancellationToken,
}

/// Held by all that a session has to let go of before it can be opened again.
pub struct Presence {
    sessions: Arc<Sessions>,
    id: SessionId,
    seat: Arc<Seat>,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.sessions.seats.remove(&self.id);
        self.seat.gone.cancel();
    }
}

impl Seat {
    /// The session once it is open, or `None` if it failed to open or is gone.
    async fn session(&self) -> Option<&(Weak<Opened>, SessionRef)> {
        self.gone.run_until_cancelled(self.opened.wait()).await
    }
}

/// What became of an attempt to take the seat of a session.
pub enum Taken {
    /// The seat was free. The session is to be opened, and then [seated](Presence::seat).
    Free(Arc<Presence>),
    Open(Arc<Opened>),
    ShuttingDown,
}

impl Presence {
    pub fn seat(&self, session: SessionRef) -> Arc<Opened> {
        let opened = Arc::new(Opened {
            session: session.clone(),
            gone: self.seat.gone.clone(),
            sessions: self.sessions.clone(),
        });
        let _ = self.seat.opened.set((Arc::downgrade(&opened), session));
        opened
    }
}

impl Sessions {
    /// Takes the seat of `id`, after waiting for a session that is opening or closing in it.
    pub async fn take(self: &Arc<Self>, id: &SessionId) -> Taken {
        while !self.is_shutting_down() {
            let seat = match self.seats.entry(id.clone()) {
                Entry::Occupied(taken) => taken.get().clone(),
                Entry::Vacant(free) => {
                    let seat = free.insert(Arc::default()).clone();
                    let presence = Arc::new(Presence {
                        sessions: self.clone(),
                        id: id.clone(),
                        seat,
                    });
                    // A shutdown sets its flag and then looks at the seats, so it either sees
                    // this one or is seen here.
                    return if self.is_shutting_down() {
                        Taken::ShuttingDown
                    } else {
                        Taken::Free(presence)
                    };
                }
            };
            let opened = seat
                .session()
                .await
                .and_then(|(opened, _)| opened.upgrade());
            match opened.filter(|opened| !opened.session.is_closing()) {
                Some(opened) => return Taken::Open(opened),
                None => seat.gone.cancelled().await,
            }
        }
        Taken::ShuttingDown
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(SeqCst)
    }

    pub fn refuse_new(&self) {
        self.shutting_down.store(true, SeqCst);
    }

    pub fn get(&self, id: &SessionId) -> Option<SessionRef> {
        Some(self.seats.get(id)?.opened.get()?.1.clone())
    }

    pub async fn close(&self, id: &SessionId, drain: Option<Duration>) {
        if let Some(seat) = self.seats.get(id).map(|seat| seat.clone()) {
            seat.session()
                .await
                .inspect(|(_, session)| session.close(drain));
            seat.gone.cancelled().await;
        }
    }

    pub async fn close_all(&self, drain: Option<Duration>) {
        let ids: BTreeSet<_> = self.seats.iter().map(|seat| seat.key().clone()).collect();
        futures::future::join_all(ids.iter().map(|id| self.close(id, drain))).await;
    }
}
