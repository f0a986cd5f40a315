//! Starting a supervisor's actor, and asking it to open and close sessions.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::available_parallelism,
    time::Duration,
};

use ractor::{Actor, ActorCell, ActorRef};
use tokio::sync::{Semaphore, oneshot};

use crate::{
    actors::{Bodies, OpenRequest, OpenSession, Supervisor, SupervisorMessage, SupervisorStatus},
    environment::{Clock, Options, Shared},
    protocol::{Code, Error, Result, SessionId},
    store::{Disk, FolderStore, Guarded, Retention, Store},
};

/// What only a whole supervisor has.
#[derive(Default)]
pub struct RootOptions {
    pub storage: Option<Storage>,
    pub retention: Retention,
    pub max_concurrent: Option<usize>,
    pub parent: Option<ActorCell>,
    pub disk: Disk,
    pub seed: Option<u64>,
}

pub enum Storage {
    /// A folder that is yet to be made into a store, which blocks.
    Archive(PathBuf),
    Store(Arc<dyn Store>),
}

/// The one owner of a supervisor's actor. Dropping it begins a shutdown.
pub struct Root {
    /// What each session begins with.
    pub options: Options,
    pub bodies: Bodies,
    pub shared: Arc<Shared>,
    pub actor: ActorRef<SupervisorMessage>,
    status: Arc<SupervisorStatus>,
}

fn closed(_: impl Sized) -> Error {
    Code::Closed.with("the supervisor has shut down")
}

impl Root {
    pub async fn start(options: Options, bodies: Bodies, root: RootOptions) -> Result<Self> {
        options.check()?;
        if root.max_concurrent == Some(0) {
            return Err(Code::InvalidRequest.with("max_concurrent must be above 0"));
        }
        let store = match root.storage {
            None => None,
            Some(Storage::Store(_)) if root.retention != Retention::default() => {
                let why = "`retention` is for an `archive`: a `store` cleans up by its own rules";
                return Err(Code::InvalidRequest.with(why));
            }
            Some(Storage::Store(store)) => Some(Arc::new(Guarded(store)) as Arc<dyn Store>),
            Some(Storage::Archive(path)) => {
                let disk = root.disk.clone();
                let folder = root
                    .disk
                    .run(move || FolderStore::on(&path, disk))
                    .await??;
                Some(Arc::new(folder.retention(root.retention)) as _)
            }
        };
        let shared = Arc::new(Shared {
            store,
            disk: root.disk,
            models: options.models.clone(),
            cooldowns: Default::default(),
            output_types: Default::default(),
            decoders: Semaphore::new(available_parallelism().map_or(1, Into::into)),
            clock: Clock::start(),
            seed: root.seed.unwrap_or_else(|| fastrand::u64(..)),
            slots_claimed: Default::default(),
        });
        let status = Arc::<SupervisorStatus>::default();
        let supervisor = Supervisor {
            shared: shared.clone(),
            status: status.clone(),
            max_concurrent: root.max_concurrent,
        };
        let spawned = match root.parent {
            Some(parent) => Actor::spawn_linked(None, supervisor, (), parent).await,
            None => Actor::spawn(None, supervisor, ()).await,
        };
        let actor = spawned.map_err(closed)?.0;
        Ok(Self {
            options,
            bodies,
            shared,
            actor,
            status,
        })
    }

    pub async fn open(
        &self,
        id: SessionId,
        options: Options,
        bodies: Bodies,
        must_exist: bool,
    ) -> Result<Arc<OpenSession>> {
        let (reply, opened) = oneshot::channel();
        let request = OpenRequest {
            options,
            bodies,
            must_exist,
            reply,
        };
        let _ = self.actor.cast(SupervisorMessage::Open(id, request.into()));
        opened.await.map_err(closed)?
    }

    pub async fn sessions(&self) -> Vec<Arc<OpenSession>> {
        let (reply, listed) = oneshot::channel();
        let _ = self.actor.cast(SupervisorMessage::List(reply));
        listed.await.unwrap_or_default()
    }

    pub async fn close(&self, id: SessionId) {
        let (reply, gone) = oneshot::channel();
        let _ = self.actor.cast(SupervisorMessage::Close(id, reply));
        let _ = gone.await;
    }

    /// An error says that the last changes of a session are not in its store.
    pub async fn shut_down(&self, drain: Option<Duration>) -> Result<()> {
        self.begin_shutdown(drain);
        let _ = self.actor.wait(None).await;
        // The sessions of a supervisor that was killed go a moment after it.
        self.status.sessions.close();
        self.status.sessions.wait().await;
        self.status.unwritten.get().cloned().map_or(Ok(()), Err)
    }

    fn begin_shutdown(&self, drain: Option<Duration>) {
        self.status.is_shutting_down.store(true, SeqCst);
        let _ = self.actor.cast(SupervisorMessage::ShutDown(drain));
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if !self.status.is_shutting_down.load(SeqCst) {
            self.begin_shutdown(None);
        }
    }
}
