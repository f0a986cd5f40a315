//! The actor at the top. It owns the open sessions, one for each id, and restarts the semaphore and
//! the archivist.
//!
//! A session is not restarted. It is then as after a crash, and nothing goes on unless asked.

use std::{
    collections::{BTreeMap, VecDeque},
    mem::take,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    archivist::{Archivist, ArchivistMessage, StoreAccess},
    children,
    semaphore::{Semaphore, SemaphoreMessage},
    session::{Bodies, Loaded, Services, Session},
};
use crate::{
    client::SessionPort,
    environment::{Environment, Options, Shared},
    protocol::{
        Code, Error, Result, SessionId,
        ports::{ToSession, local_message},
        session::{Input, Machine},
    },
    store::{self, MemoryStore},
};

/// If its services fail more often than this, the supervisor stops: restarting them does not help.
const MAX_FAILURES: usize = 10;
const FAILURE_WINDOW: Duration = Duration::from_secs(60);

pub struct Supervisor {
    pub shared: Arc<Shared>,
    pub status: Arc<SupervisorStatus>,
    pub max_concurrent: Option<usize>,
}

/// What a supervisor's handles can learn without a message, and after its actor is gone.
#[derive(Default)]
pub struct SupervisorStatus {
    pub is_shutting_down: AtomicBool,
    /// Counts the sessions that have not yet let go of their stores.
    pub sessions: TaskTracker,
    /// The first failure of a session's last commit during the shutdown.
    pub unwritten: OnceLock<Error>,
}

pub enum SupervisorMessage {
    /// Opens a session, or gives the one that is open. One that is closing is waited for.
    Open(SessionId, Box<OpenRequest>),
    /// Asks for the sessions that are open.
    List(oneshot::Sender<Vec<Arc<OpenSession>>>),
    /// Begins to close a session. The reply is dropped once it is gone.
    Close(SessionId, oneshot::Sender<()>),
    /// Closes every session, with a duration after its turns in progress or that long, and then stops.
    ShutDown(Option<Duration>),
    /// A session has been read through this archivist, or with `None`, that died first.
    Loaded(SessionId, ActorId, Option<Result<Box<Loaded>>>),
    /// A session has let go of its store, and so can be opened again.
    Released(SessionId),
    #[cfg(feature = "testkit")]
    Services(oneshot::Sender<(ActorRef<SemaphoreMessage>, ActorCell)>),
}
local_message!(SupervisorMessage);

pub struct OpenRequest {
    pub options: Options,
    pub bodies: Bodies,
    /// It is not to be made if the store lacks it.
    pub must_exist: bool,
    pub reply: oneshot::Sender<Result<Arc<OpenSession>>>,
}

/// The one owner of an open session. Dropping it begins to close the session.
pub struct OpenSession {
    pub port: Arc<SessionPort>,
    /// Fires when the session's actor is gone and its store is free.
    pub released: CancellationToken,
    status: Arc<SupervisorStatus>,
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        // A shutdown closes it in its own way, which may be to let its turns finish.
        if !self.status.is_shutting_down.load(SeqCst) {
            self.port.close(None);
        }
    }
}

pub struct SupervisorState {
    myself: ActorRef<SupervisorMessage>,
    services: Services,
    failures: VecDeque<Instant>,
    registry: BTreeMap<SessionId, Registered>,
    ids_by_actor: BTreeMap<ActorId, SessionId>,
    is_shutting_down: bool,
    _maintenance: Option<AbortOnDropHandle<()>>,
}

/// A session from its opening until it has let go of its store.
struct Registered {
    stage: Stage,
    released: CancellationToken,
    /// Those who want it open and have to wait for the next stage.
    openers: Vec<OpenRequest>,
    closers: Vec<oneshot::Sender<()>>,
    /// Reads it, and later waits for its release.
    _task: AbortOnDropHandle<()>,
}

enum Stage {
    /// The first of the openers has its options used.
    Loading(Arc<StoreAccess>),
    Open(Arc<SessionPort>, Weak<OpenSession>),
    Releasing,
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Supervisor {
    type Msg = SupervisorMessage;
    type State = SupervisorState;
    type Arguments = ();

    async fn pre_start(
        &self,
        myself: ActorRef<Self::Msg>,
        (): (),
    ) -> Result<SupervisorState, ActorProcessingErr> {
        let services = Services {
            semaphore: myself
                .spawn_linked(None, Semaphore, (self.max_concurrent, [].into()))
                .await?
                .0,
            archivist: myself.spawn_linked(None, Archivist, ()).await?.0,
        };
        let maintenance = self.shared.store.clone().map(|store| async move {
            if let Err(error) = store.maintain().await {
                tracing::warn!(%error, "the store's maintenance has stopped");
            }
        });
        Ok(SupervisorState {
            myself,
            services,
            failures: VecDeque::new(),
            registry: BTreeMap::new(),
            ids_by_actor: BTreeMap::new(),
            is_shutting_down: false,
            _maintenance: maintenance.map(spawn),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        message: Self::Msg,
        state: &mut SupervisorState,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            SupervisorMessage::Open(id, request) => self.open(state, id, *request),
            SupervisorMessage::List(reply) => {
                let _ = reply.send(
                    state
                        .registry
                        .values()
                        .filter_map(Registered::owner)
                        .collect(),
                );
            }
            SupervisorMessage::Close(id, reply) => {
                if let Some(session) = state.registry.get_mut(&id) {
                    session.closers.push(reply);
                    session.close(None);
                }
            }
            SupervisorMessage::ShutDown(drain) => {
                state.is_shutting_down = true;
                state
                    .registry
                    .values()
                    .for_each(|session| session.close(drain));
            }
            SupervisorMessage::Loaded(id, archivist, loaded) => {
                self.loaded(state, id, archivist, loaded).await?
            }
            SupervisorMessage::Released(id) => {
                for request in state
                    .registry
                    .remove(&id)
                    .into_iter()
                    .flat_map(|it| it.openers)
                {
                    self.open(state, id.clone(), request);
                }
            }
            #[cfg(feature = "testkit")]
            SupervisorMessage::Services(reply) => {
                let Services {
                    semaphore,
                    archivist,
                } = &state.services;
                let _ = reply.send((semaphore.clone(), archivist.get_cell()));
            }
        }
        if state.is_shutting_down && state.registry.is_empty() {
            myself.stop(None);
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Self::Msg>,
        event: SupervisionEvent,
        state: &mut SupervisorState,
    ) -> Result<(), ActorProcessingErr> {
        let (child, has_failed) = match event {
            SupervisionEvent::ActorTerminated(child, ..) => (child, false),
            SupervisionEvent::ActorFailed(child, error) => {
                tracing::error!(%error, "an actor failed");
                (child, true)
            }
            _ => return Ok(()),
        };
        match state.ids_by_actor.remove(&child.get_id()) {
            Some(id) => self.session_exited(state, id, child.get_id()),
            None => self.restart_service(state, child, has_failed).await?,
        }
        Ok(())
    }

    async fn post_stop(
        &self,
        myself: ActorRef<Self::Msg>,
        _: &mut SupervisorState,
    ) -> Result<(), ActorProcessingErr> {
        children::stop_all(&myself).await;
        Ok(())
    }
}

impl Supervisor {
    /// Dropping a request tells its caller that the supervisor has shut down.
    fn open(&self, state: &mut SupervisorState, id: SessionId, request: OpenRequest) {
        if state.is_shutting_down || request.reply.is_closed() {
            return;
        }
        let Some(session) = state.registry.get_mut(&id) else {
            return self.begin_loading(state, id, request);
        };
        match session.owner() {
            Some(owner) => _ = request.reply.send(Ok(owner)),
            None => session.openers.push(request),
        }
    }

    fn begin_loading(&self, state: &mut SupervisorState, id: SessionId, request: OpenRequest) {
        let released = CancellationToken::new();
        let access = Arc::new(StoreAccess {
            session: id.clone(),
            store: self
                .shared
                .store
                .clone()
                .unwrap_or_else(|| Arc::new(MemoryStore::scratch())),
            epoch: Arc::default(),
            _on_release: (released.clone().drop_guard(), self.status.sessions.token()),
        });
        let session = Registered {
            _task: self.spawn_load(state, access.clone(), &request),
            stage: Stage::Loading(access),
            released,
            openers: vec![request],
            closers: Vec::new(),
        };
        state.registry.insert(id, session);
    }

    fn spawn_load(
        &self,
        state: &SupervisorState,
        access: Arc<StoreAccess>,
        request: &OpenRequest,
    ) -> AbortOnDropHandle<()> {
        let (myself, archivist) = (state.myself.clone(), state.services.archivist.clone());
        let (id, archivist_id) = (access.session.clone(), archivist.get_id());
        let loading = load(self.shared.clone(), archivist, access, request);
        spawn(async move {
            _ = myself.cast(SupervisorMessage::Loaded(
                id,
                archivist_id,
                loading.await.transpose(),
            ))
        })
    }

    async fn loaded(
        &self,
        state: &mut SupervisorState,
        id: SessionId,
        archivist: ActorId,
        loaded: Option<Result<Box<Loaded>>>,
    ) -> Result<(), ActorProcessingErr> {
        let mut session = state
            .registry
            .remove(&id)
            .expect("a session stays registered while it loads");
        match (loaded, &session.stage) {
            (None, Stage::Loading(access)) if !state.is_shutting_down => {
                session._task = self.spawn_load(state, access.clone(), &session.openers[0]);
            }
            (Some(Ok(loaded)), _) if !state.is_shutting_down => {
                let (port, mut opened) = oneshot::channel();
                let (actor, _) = state
                    .myself
                    .spawn_linked(None, Session, (loaded, state.services.clone(), port))
                    .await?;
                state.ids_by_actor.insert(actor.get_id(), id.clone());
                if archivist != state.services.archivist.get_id() {
                    let _ = actor.cast(ToSession::ArchivistRestarted(
                        state.services.archivist.get_cell(),
                    ));
                }
                session.begin_open(opened.try_recv()?, self.status.clone());
            }
            (failed, _) => {
                let first = session.openers.remove(0);
                let _ = failed
                    .and_then(Result::err)
                    .map(|error| first.reply.send(Err(error)));
                state.release(&id, &mut session);
            }
        }
        state.registry.insert(id, session);
        Ok(())
    }

    fn session_exited(&self, state: &mut SupervisorState, id: SessionId, actor: ActorId) {
        let _ = state
            .services
            .semaphore
            .cast(SemaphoreMessage::Close(actor));
        let mut session = state
            .registry
            .remove(&id)
            .expect("a session stays registered while it is open");
        if let Stage::Open(port, _) = &session.stage
            && let Err(error) = port.how_it_closed()
            && state.is_shutting_down
        {
            let _ = self.status.unwritten.set(error);
        }
        state.release(&id, &mut session);
        state.registry.insert(id, session);
    }

    /// Starts a service in place of `dead`, and has every open session tell it what it must know.
    async fn restart_service(
        &self,
        state: &mut SupervisorState,
        dead: ActorCell,
        has_failed: bool,
    ) -> Result<(), ActorProcessingErr> {
        state.failures.retain(|at| at.elapsed() < FAILURE_WINDOW);
        state.failures.extend(has_failed.then(Instant::now));
        if state.failures.len() > MAX_FAILURES {
            return Err(format!(
                "its services failed more than {MAX_FAILURES} times in {FAILURE_WINDOW:?}"
            )
            .into());
        }
        let (myself, services) = (&state.myself, &mut state.services);
        let (message, started): (fn(ActorCell) -> ToSession, _) =
            if dead.get_id() == services.semaphore.get_id() {
                let open = state.ids_by_actor.keys().copied().collect();
                services.semaphore = myself
                    .spawn_linked(None, Semaphore, (self.max_concurrent, open))
                    .await?
                    .0;
                (ToSession::SemaphoreRestarted, services.semaphore.get_cell())
            } else {
                services.archivist = myself.spawn_linked(None, Archivist, ()).await?.0;
                (ToSession::ArchivistRestarted, services.archivist.get_cell())
            };
        for session in state.registry.values() {
            if let Stage::Open(port, _) = &session.stage {
                port.send(message(started.clone()));
            }
        }
        Ok(())
    }
}

impl SupervisorState {
    /// Has the archivist close the session's writer, and waits until everybody has let go of its store.
    fn release(&self, id: &SessionId, session: &mut Registered) {
        // An archivist that dies first drops the writer, which lets go too.
        let _ = self
            .services
            .archivist
            .cast(ArchivistMessage::Close(id.clone()));
        let (myself, id, released) = (self.myself.clone(), id.clone(), session.released.clone());
        session.stage = Stage::Releasing;
        session._task = spawn(async move {
            released.cancelled().await;
            let _ = myself.cast(SupervisorMessage::Released(id));
        });
    }
}

impl Registered {
    /// Its owner, if it is open and has not begun to close.
    fn owner(&self) -> Option<Arc<OpenSession>> {
        match &self.stage {
            Stage::Open(port, owner) if !port.is_closing() => owner.upgrade(),
            _ => None,
        }
    }

    fn begin_open(&mut self, port: Arc<SessionPort>, status: Arc<SupervisorStatus>) {
        let released = self.released.clone();
        let owner = Arc::new(OpenSession {
            port: port.clone(),
            released,
            status,
        });
        self.stage = Stage::Open(port, Arc::downgrade(&owner));
        for opener in take(&mut self.openers) {
            let _ = opener.reply.send(Ok(owner.clone()));
        }
        if !self.closers.is_empty() {
            self.close(None);
        }
    }

    fn close(&self, drain: Option<Duration>) {
        if let Stage::Open(port, _) = &self.stage {
            port.close(drain);
        }
    }
}

/// Resolves a session's options and reads it from its store. `None` if the archivist died first.
fn load(
    shared: Arc<Shared>,
    archivist: ActorRef<ArchivistMessage>,
    access: Arc<StoreAccess>,
    request: &OpenRequest,
) -> impl Future<Output = Result<Option<Box<Loaded>>>> + use<> {
    let (options, bodies, must_exist) = (
        request.options.clone(),
        request.bodies.clone(),
        request.must_exist,
    );
    async move {
        let (id, store, disk) = (
            access.session.clone(),
            access.store.clone(),
            shared.disk.clone(),
        );
        let env = disk
            .run(move || Environment::new(id, shared, store, options))
            .await??;
        if must_exist {
            let missing = |error: Error| match error.code {
                Code::NotFound => Code::NotFound.with(format!("there is no session {}", env.id)),
                _ => error,
            };
            env.store.facts(&env.id, u64::MAX).await.map_err(missing)?;
        }
        let (reply, opened) = oneshot::channel();
        let _ = archivist.cast(ArchivistMessage::Open(access.clone(), reply));
        let Ok(stored) = opened.await else {
            return Ok(None);
        };

        let mut definitions = env.options.config.subscribe();
        let limits = env
            .options
            .limits
            .unwrap_or(definitions.borrow_and_update().settings.runtime);
        let now = env.shared.clock.now();
        let mut machine = Machine::open(now, env.settings(limits), stored?);
        let missing = store::missing_histories(&*env.store, machine.stored_records()).await;
        machine.step(now, Input::Missing(missing));
        let definitions = env.options.limits.is_none().then_some(definitions);
        Ok(Some(Box::new(Loaded {
            machine,
            env,
            bodies,
            access,
            definitions,
        })))
    }
}

fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}
