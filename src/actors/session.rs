//! The actor of one session. It gives each message to the session's [`Machine`], and runs the
//! effects that come out. It decides nothing itself.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
    },
};

use futures::future::join_all;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, oneshot, watch},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    archivist::{ArchivistMessage, StoreAccess},
    children::{self, Children},
    semaphore::SemaphoreMessage,
    subagent::{Subagent, SubagentMessage},
};
use crate::{
    client::SessionPort,
    config::Definitions,
    environment::Environment,
    protocol::{
        Result, SubagentId, Timestamp,
        ports::ToSession,
        session::{CallId, Directive, Effect, GRACE, Input, Launch, Machine, Reply},
    },
    worker::{Body, ModelLoop, Run, telemetry},
};

/// The host's own workers and functions, by the names of their agents.
pub type Bodies = BTreeMap<String, Body>;

pub struct Session;

/// A session that has been read from its store, and is ready for its actor.
pub struct Loaded {
    pub machine: Machine,
    pub env: Environment,
    pub bodies: Bodies,
    pub access: Arc<StoreAccess>,
    /// The settings files, if the limits come from those.
    pub definitions: Option<watch::Receiver<Arc<Definitions>>>,
}

/// The supervisor's two services.
#[derive(Clone)]
pub struct Services {
    pub semaphore: ActorRef<SemaphoreMessage>,
    pub archivist: ActorRef<ArchivistMessage>,
}

pub struct SessionState {
    machine: Machine,
    myself: ActorRef<ToSession>,
    port: Arc<SessionPort>,
    services: Services,
    replies: HashMap<CallId, (oneshot::Sender<Result<Reply>>, Option<OwnedSemaphorePermit>)>,
    directives: HashMap<CallId, oneshot::Sender<Result<Directive>>>,
    /// It fires at this time, which is no later than the machine's next timer.
    timer: Option<(Timestamp, AbortOnDropHandle<()>)>,
    /// Every active generation, at any depth.
    subagents: BTreeMap<SubagentId, ActiveSubagent>,
    /// The actors of the top-level ones. Each of the others is its parent's.
    children: Children<Subagent>,
    bodies: Bodies,
    /// With the task that wakes the actor when they change.
    definitions: Option<(watch::Receiver<Arc<Definitions>>, AbortOnDropHandle<()>)>,
    /// Its part in the supervisor's gauge of claimed slots.
    slots_claimed: usize,
    _metrics: telemetry::OpenSession,
    access: Arc<StoreAccess>,
}

struct ActiveSubagent {
    spec: Subagent,
    /// The latest of its actors that has reported. What a dead one is sent, the next is told again.
    actor: Option<ActorRef<SubagentMessage>>,
    telemetry: telemetry::ActiveGeneration,
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Session {
    type Msg = ToSession;
    type State = SessionState;
    type Arguments = (Box<Loaded>, Services, oneshot::Sender<Arc<SessionPort>>);

    async fn pre_start(
        &self,
        myself: ActorRef<ToSession>,
        (loaded, services, opened): Self::Arguments,
    ) -> Result<SessionState, ActorProcessingErr> {
        let port = Arc::new(SessionPort::new(
            myself.clone(),
            loaded.env,
            loaded.machine.questions(),
        ));
        let _ = opened.send(port.clone());
        let wake_on_change = |mut changes: watch::Receiver<_>| {
            let myself = myself.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                while changes.changed().await.is_ok()
                    && myself.cast(ToSession::Input(Input::Tick)).is_ok()
                {}
            }))
        };
        let mut state = SessionState {
            definitions: loaded
                .definitions
                .map(|it| (it.clone(), wake_on_change(it))),
            machine: loaded.machine,
            myself,
            port,
            services,
            replies: HashMap::new(),
            directives: HashMap::new(),
            timer: None,
            subagents: BTreeMap::new(),
            children: Children::default(),
            bodies: loaded.bodies,
            slots_claimed: 0,
            _metrics: telemetry::OpenSession::begin(),
            access: loaded.access,
        };
        state.step(Input::Tick).await?;
        Ok(state)
    }

    async fn handle(
        &self,
        _: ActorRef<ToSession>,
        message: ToSession,
        state: &mut SessionState,
    ) -> Result<(), ActorProcessingErr> {
        let input = match message {
            ToSession::Command(call, reply, permit) => {
                // A join may wait for as long as it likes, and must not keep a cancel out meanwhile.
                let permit = permit.filter(|_| !call.command.is_join_or_stop());
                state.replies.insert(call.id, (reply, permit));
                Input::Command(call)
            }
            ToSession::Ask(run, call, progress, reply) => {
                state.directives.insert(call, reply);
                Input::Progress(run, Some(call), progress)
            }
            ToSession::Input(input) => input,
            ToSession::SubagentStarted(run, actor) => {
                match state
                    .subagents
                    .get_mut(&run.subagent)
                    .filter(|it| it.spec.run.key() == run)
                {
                    Some(subagent) => subagent.actor = Some(actor.into()),
                    None => actor.stop(None),
                }
                Input::SubagentStarted(run)
            }
            ToSession::SemaphoreRestarted(semaphore) => {
                state.services.semaphore = semaphore.into();
                Input::SemaphoreStarted
            }
            ToSession::ArchivistRestarted(archivist) => {
                state.services.archivist = archivist.into();
                Input::ArchivistStarted
            }
            #[cfg(feature = "testkit")]
            ToSession::FindActor(id, reply) => {
                let actor = state.subagents.get(&id).and_then(|it| it.actor.as_ref());
                let _ = actor.map(|actor| reply.send(actor.get_cell()));
                return Ok(());
            }
        };
        state.step(input).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<ToSession>,
        event: SupervisionEvent,
        state: &mut SessionState,
    ) -> Result<(), ActorProcessingErr> {
        state.children.supervise(&myself, event).await
    }

    async fn post_stop(
        &self,
        myself: ActorRef<ToSession>,
        _: &mut SessionState,
    ) -> Result<(), ActorProcessingErr> {
        children::stop_all(&myself).await;
        Ok(())
    }
}

impl SessionState {
    async fn step(&mut self, input: Input) -> Result<(), ActorProcessingErr> {
        let now = self.port.env.shared.clock.now();
        // A caller that has just read new settings must find them in force.
        if let Some((definitions, _)) = &mut self.definitions
            && definitions.has_changed().unwrap_or(false)
        {
            let limits = definitions.borrow_and_update().settings.runtime;
            self.machine.step(now, Input::Limits(limits));
        }
        self.machine.step(now, input);
        while let Some(effect) = self.machine.poll_effect() {
            if let Some(top_level) = self.run_effect(effect) {
                self.children.start(&self.myself, top_level).await?;
            }
        }
        self.set_timer(now);
        Ok(())
    }

    /// Gives the spec of a top-level subagent if its actor is to be started.
    ///
    /// A send can fail only if its receiver is gone, and then the machine says it again to the next.
    fn run_effect(&mut self, effect: Effect) -> Option<Subagent> {
        let (shared, session) = (&self.port.env.shared, self.myself.get_id());
        match effect {
            Effect::Reply(call, reply) => {
                _ = self.replies.remove(&call).map(|(to, _)| to.send(reply))
            }
            Effect::Direct(call, directive) => {
                _ = self.directives.remove(&call).map(|to| to.send(directive))
            }

            Effect::Start(launch) => return self.launch(*launch),
            Effect::StartAgain(id) => return self.start_under_parent(id),
            Effect::Hibernate(id) => {
                // A reference to an actor that has gone would keep its mailbox in memory.
                let _ = self
                    .subagents
                    .get_mut(&id)?
                    .actor
                    .take()?
                    .cast(SubagentMessage::Hibernate);
            }
            Effect::Steer(run, number, text) => {
                // It has waited for a commit, in which time its generation may have given way to another.
                self.subagents
                    .get(&run.subagent)
                    .filter(|it| it.spec.run.key() == run)?;
                self.tell(run.subagent, SubagentMessage::Steer(number, text));
            }
            Effect::Stop(id, deadline) => {
                // At once, and not by way of its mailbox, so that it starts nothing more.
                self.subagents[&id].spec.run.cancel.cancel();
                self.tell(id, SubagentMessage::Stop(shared.clock.instant(deadline)));
            }
            Effect::CloseWorktree(id, deadline) => {
                self.tell(
                    id,
                    SubagentMessage::CloseWorktree(shared.clock.instant(deadline)),
                );
            }
            Effect::Retire(id, outcome) => {
                self.port.live_views.remove(&id);
                let mut retired = self.subagents.remove(&id)?;
                retired.telemetry.end(&retired.spec.run.span, &outcome);
                let actor = retired.actor.take();
                drop(retired);
                actor?.stop(None);
            }

            Effect::Claim(claim, priority) => {
                self.slots_claimed += 1;
                shared.slots_claimed.fetch_add(1, Relaxed);
                let _ = self
                    .services
                    .semaphore
                    .cast(SemaphoreMessage::Claim(session, claim, priority));
            }
            Effect::Release(claim) => {
                self.slots_claimed -= 1;
                shared.slots_claimed.fetch_sub(1, Relaxed);
                let _ = self
                    .services
                    .semaphore
                    .cast(SemaphoreMessage::Release(session, claim));
            }
            Effect::Announce(limit, claims) => {
                let _ = self.services.semaphore.cast(SemaphoreMessage::Announce(
                    self.myself.clone(),
                    limit,
                    claims,
                ));
            }

            Effect::Commit(batch) => {
                let _ = self.services.archivist.cast(ArchivistMessage::Write(
                    self.access.clone(),
                    batch,
                    self.myself.clone(),
                ));
            }
            Effect::Publish(batch) => {
                for fact in &batch.facts {
                    let lineage = LazyCell::new(|| self.machine.lineage(fact.subagent_id));
                    // The streams know better than the tree where a subagent was that has been removed.
                    let concerns = |top| {
                        top == SubagentId::MAIN
                            || lineage.as_ref().is_none_or(|it| it.contains(&top))
                    };
                    self.port.publish(fact, concerns);
                }
            }
            Effect::Closed(last_commit) => {
                let _ = self.port.last_commit.set(last_commit);
                self.myself.stop(None);
            }
        }
        None
    }

    fn launch(&mut self, launch: Launch) -> Option<Subagent> {
        let own = self
            .bodies
            .get(&*launch.setup.agent)
            .filter(|_| launch.setup.has_own_worker);
        let body = own
            .cloned()
            .unwrap_or_else(|| Body::Worker(Arc::new(ModelLoop)));
        let works_for = launch
            .works_for
            .and_then(|id| Some(self.subagents.get(&id)?.spec.run.clone()));
        let run = Arc::new(Run::new(launch, self.port.clone(), works_for));
        let id = run.id.subagent;
        self.port.live_views.insert(id, run.live_view.clone());
        let telemetry = telemetry::ActiveGeneration::begin(run.setup.agent.clone());
        let spec = Subagent {
            run,
            body,
            is_retired: Arc::default(),
        };
        self.subagents.insert(
            id,
            ActiveSubagent {
                spec,
                actor: None,
                telemetry,
            },
        );
        self.start_under_parent(id)
    }

    /// Has the parent's actor start that of `id`. The parent of a top-level one is the session itself.
    fn start_under_parent(&self, id: SubagentId) -> Option<Subagent> {
        let spec = self.subagents[&id].spec.clone();
        match spec.run.place.ancestors.last().copied() {
            Some(parent) => self.tell(parent, SubagentMessage::StartChild(spec)),
            None => return Some(spec),
        }
        None
    }

    fn tell(&self, id: SubagentId, message: SubagentMessage) {
        if let Some(actor) = self.subagents.get(&id).and_then(|it| it.actor.as_ref()) {
            let _ = actor.cast(message);
        }
    }

    /// A timer that is too early is left to fire for nothing, which is cheaper than moving it.
    fn set_timer(&mut self, now: Timestamp) {
        self.timer.take_if(|(at, _)| *at <= now);
        let is_sooner = |due: &Timestamp| self.timer.as_ref().is_none_or(|(at, _)| due < at);
        if let Some(due) = self.machine.next_timer().filter(is_sooner) {
            let (myself, instant) = (self.myself.clone(), self.port.env.shared.clock.instant(due));
            let tick = tokio::spawn(async move {
                tokio::time::sleep_until(instant).await;
                let _ = myself.cast(ToSession::Input(Input::Tick));
            });
            self.timer = Some((due, AbortOnDropHandle::new(tick)));
        }
    }
}

impl Drop for ActiveSubagent {
    /// Also when the session dies: blocking tools, which cannot be aborted, watch the token.
    fn drop(&mut self) {
        self.spec.is_retired.store(true, SeqCst);
        self.spec.run.cancel.cancel();
        self.spec.run.processes.kill_now();
        self.spec.run.live_view.deltas.close();
    }
}

impl Drop for SessionState {
    fn drop(&mut self) {
        self.port
            .env
            .shared
            .slots_claimed
            .fetch_sub(self.slots_claimed, Relaxed);
        self.port.hang_up();
        // A session that dies leaves tasks that are aborted, but may be in the middle of a step on another
        // thread. It cannot be opened again until they are gone, or have had their grace.
        let tasks = Vec::from_iter(self.subagents.values().map(|it| it.spec.run.tasks.clone()));
        if let Some(runtime) = Handle::try_current().ok().filter(|_| !tasks.is_empty()) {
            let access = self.access.clone();
            runtime.spawn(async move {
                let _ = timeout(GRACE, join_all(tasks.iter().map(|it| it.lock()))).await;
                drop(access);
            });
        }
    }
}
