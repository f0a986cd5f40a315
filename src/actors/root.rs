//! Starting a supervisor, opening sessions under it, and shutting it down.

use std::{path::PathBuf, sync::Arc, time::Duration};

use ractor::{Actor, ActorCell, ActorRef};
use tokio::sync::oneshot;

use super::{
    Disk, Options,
    archivist::Backlog,
    environment::{Clock, Shared},
    opening,
    seats::{Opened, Sessions, Taken},
    semaphore::Slots,
    session::Session,
    supervisor::{Shutdown, Supervisor},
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
            models: options.models.clone(),
            cooldowns: Default::default(),
            output_types: Default::default(),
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
        let presence = match self.sessions.take(&id).await {
            Taken::Free(presence) => presence,
            Taken::Open(opened) => return Ok(opened),
            Taken::ShuttingDown => return Err(closed(())),
        };
        let (shared, held) = (self.shared.clone(), presence.clone());
        // It outlives whatever the caller is doing, so it is no part of that.
        let span = tracing::info_span!(parent: None, "session", gen_ai.conversation.id = %id);
        span.follows_from(tracing::Span::current());
        let read = move || opening::read(id, shared, options, held, span);
        let opening = self.shared.disk.run(read).await??;

        let (ready, mut session) = oneshot::channel();
        let spawned = Actor::spawn_linked(None, Session, (opening, ready), self.actor.get_cell());
        spawned.await.map_err(closed)?;
        // No await from here on: a caller that left now would leave a session that nobody owns.
        let session = session.try_recv().map_err(closed)?;
        let opened = presence.seat(session);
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
        self.sessions.refuse_new();
        let _ = self.actor.cast(Shutdown { drain });
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if !self.sessions.is_shutting_down() {
            self.begin_shutdown(None);
        }
    }
}
