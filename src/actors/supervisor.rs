//! The actor at the top, and the sessions that are open under it.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use dashmap::{DashMap, Entry};
use ractor::{Actor, ActorCell, ActorRef, SupervisionEvent};
use tokio::sync::{SetOnce, oneshot};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Disk, Handled, Options,
    archivist::{Archivist, Backlog},
    cleaner,
    environment::{Clock, Shared},
    local_message, opening,
    semaphore::{Semaphore, Slots},
    session::{Session, SessionRef},
};
use crate::{
    protocol::{Code, Error, Result, SessionId},
    store::{self, Retention},
};

/// What only a whole supervisor has.
#[derive(Default)]
pub struct RootOptions {
    pub storage: Option<PathBuf>,
    pub retention: Retention,
    pub max_concurrent: Option<usize>,
    pub parent: Option<ActorCell>,
    pub disk: Disk,
    pub seed: Option<u64>,
}

/// The one owner of a supervisor's actor. Dropping it begins a shutdown.
pub struct Root {
    pub options: Options,
    pub shared: Arc<Shared>,
    pub actor: ActorRef<Shutdown>,
    sessions: Arc<Sessions>,
}

/// The one owner of an open session. Dropping it begins to close the session.
pub struct Opened {
    pub session: SessionRef,
    pub gone: CancellationToken,
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.session.close(None);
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
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some((_, seat)) = self.sessions.seats.remove(&self.id) {
            seat.gone.cancel();
        }
    }
}

impl Seat {
    /// The session once it is open, or `None` if it failed to open or is gone.
    async fn session(&self) -> Option<&(Weak<Opened>, SessionRef)> {
        self.gone.run_until_cancelled(self.opened.wait()).await
    }
}

impl Sessions {
    pub fn get(&self, id: &SessionId) -> Option<SessionRef> {
        Some(self.seats.get(id)?.opened.get()?.1.clone())
    }

    async fn close(&self, id: &SessionId, drain: Option<Duration>) {
        if let Some(seat) = self.seats.get(id).map(|seat| seat.clone()) {
            seat.session()
                .await
                .inspect(|(_, session)| session.close(drain));
            seat.gone.cancelled().await;
        }
    }

    async fn close_all(&self, drain: Option<Duration>) {
        let ids: BTreeSet<_> = self.seats.iter().map(|seat| seat.key().clone()).collect();
        futures::future::join_all(ids.iter().map(|id| self.close(id, drain))).await;
    }
}

fn closed(_: impl Sized) -> Error {
    Code::Closed.with("the supervisor has shut down")
}

impl Root {
    pub async fn start(options: Options, root: RootOptions) -> Result<Self> {
        options.check()?;
        if root.max_concurrent == Some(0) {
            return Err(Code::InvalidRequest.with("max_concurrent must be above 0"));
        }
        let storage = match root.storage {
            Some(path) => Some(
                root.disk
                    .run(move || store::create_storage(&path))
                    .await??,
            ),
            None => None,
        };
        let shared = Arc::new(Shared {
            storage,
            slots: Slots::new(root.max_concurrent).into(),
            backlog: Backlog::new(root.disk.clone()).into(),
            disk: root.disk,
            cooldowns: Default::default(),
            cleanup: Default::default(),
            clock: Clock::start(),
            seed: root.seed.unwrap_or_else(|| fastrand::u64(..)),
        });
        let sessions = Arc::<Sessions>::default();
        let supervisor = Supervisor {
            shared: shared.clone(),
            sessions: sessions.clone(),
        };
        let spawned = match root.parent {
            Some(parent) => Actor::spawn_linked(None, supervisor, root.retention, parent).await,
            None => Actor::spawn(None, supervisor, root.retention).await,
        };
        let actor = spawned.map_err(closed)?.0;
        Ok(Self {
            options,
            shared,
            actor,
            sessions,
        })
    }

    /// Opens a session, or gives the one that is open. One that is closing is waited for.
    pub async fn open(&self, id: SessionId, options: Options) -> Result<Arc<Opened>> {
        let seat = loop {
            let taken = match self.sessions.seats.entry(id.clone()) {
                Entry::Vacant(free) => break free.insert(Arc::default()).clone(),
                Entry::Occupied(taken) => taken.get().clone(),
            };
            let opened = taken
                .session()
                .await
                .and_then(|(opened, _)| opened.upgrade());
            match opened.filter(|opened| !opened.session.is_closing()) {
                Some(opened) => return Ok(opened),
                None if self.sessions.shutting_down.load(SeqCst) => return Err(closed(())),
                None => taken.gone.cancelled().await,
            }
        };
        let (sessions, shared) = (self.sessions.clone(), self.shared.clone());
        let presence = Arc::new(Presence {
            sessions,
            id: id.clone(),
        });
        // A shutdown sets this and then looks at the seats, so it either sees ours or stops us.
        if self.sessions.shutting_down.load(SeqCst) {
            return Err(closed(()));
        }
        let span = tracing::info_span!("session", gen_ai.conversation.id = %id);
        let read = move || opening::read(id, shared, options, presence, span);
        let opening = self.shared.disk.run(read).await??;

        let (ready, session) = oneshot::channel();
        let spawned = Actor::spawn_linked(None, Session, (opening, ready), self.actor.get_cell());
        spawned.await.map_err(closed)?;
        let session = session.await.map_err(closed)?;
        let opened = Arc::new(Opened {
            session: session.clone(),
            gone: seat.gone.clone(),
        });
        let _ = seat.opened.set((Arc::downgrade(&opened), session));
        self.shared.cleanup.notify_one();
        Ok(opened)
    }

    pub async fn close(&self, id: &SessionId) {
        self.sessions.close(id, None).await;
    }

    pub async fn shut_down(&self, drain: Option<Duration>) {
        self.begin_shutdown(drain);
        let _ = self.actor.wait(None).await;
        // The sessions of a supervisor that was killed go a moment after it.
        self.sessions.close_all(None).await;
    }

    fn begin_shutdown(&self, drain: Option<Duration>) {
        self.sessions.shutting_down.store(true, SeqCst);
        let _ = self.actor.cast(Shutdown { drain });
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if !self.sessions.shutting_down.load(SeqCst) {
            self.begin_shutdown(None);
        }
    }
}

struct Supervisor {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
}

/// Close every session, if `drain` is given after its turns in progress or that long, and stop.
pub struct Shutdown {
    drain: Option<Duration>,
}
local_message!(Shutdown);

pub struct State {
    semaphore: ActorCell,
    archivist: ActorCell,
    tasks: Vec<AbortOnDropHandle<()>>,
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
}

impl Drop for State {
    /// Also when the supervisor is killed.
    fn drop(&mut self) {
        self.sessions.shutting_down.store(true, SeqCst);
        self.shared.backlog.abandon();
    }
}

impl Supervisor {
    async fn semaphore(&self, myself: &ActorCell) -> Handled<ActorCell> {
        let semaphore = Semaphore(self.shared.slots.clone());
        Ok(myself.spawn_linked(None, semaphore, ()).await?.0.get_cell())
    }

    async fn archivist(&self, myself: &ActorCell) -> Handled<ActorCell> {
        let archivist = Archivist(self.shared.backlog.clone());
        Ok(myself.spawn_linked(None, archivist, ()).await?.0.get_cell())
    }
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Supervisor {
    type Msg = Shutdown;
    type State = State;
    type Arguments = Retention;

    async fn pre_start(&self, myself: ActorRef<Shutdown>, retention: Retention) -> Handled<State> {
        let (shared, sessions) = (self.shared.clone(), self.sessions.clone());
        let cleans = shared.storage.is_some() && retention != Retention::default();
        let cleaner =
            cleans.then(|| tokio::spawn(cleaner::run(shared.clone(), sessions.clone(), retention)));
        Ok(State {
            tasks: cleaner.into_iter().map(AbortOnDropHandle::new).collect(),
            semaphore: self.semaphore(&myself).await?,
            archivist: self.archivist(&myself).await?,
            shared,
            sessions,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Shutdown>,
        Shutdown { drain }: Shutdown,
        state: &mut State,
    ) -> Handled {
        // In a task, since a semaphore or archivist that dies meanwhile must still be restarted.
        let sessions = self.sessions.clone();
        state
            .tasks
            .push(AbortOnDropHandle::new(tokio::spawn(async move {
                sessions.close_all(drain).await;
                myself.stop(None);
            })));
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Shutdown>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Handled {
        let child = match event {
            SupervisionEvent::ActorTerminated(child, ..) => child,
            SupervisionEvent::ActorFailed(child, error) => {
                tracing::error!(%error, "an actor failed");
                child
            }
            _ => return Ok(()),
        };
        // A session is not restarted: it is as after a crash, and nothing restarts unless asked.
        if child == state.semaphore {
            state.semaphore = self.semaphore(&myself).await?;
        } else if child == state.archivist {
            state.archivist = self.archivist(&myself).await?;
        }
        Ok(())
    }

    async fn post_stop(&self, myself: ActorRef<Shutdown>, _: &mut State) -> Handled {
        myself.stop_children_and_wait(None, None).await;
        Ok(())
    }
}
