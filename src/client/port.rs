//! Sending to a session's actor, and hearing from it.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use parking_lot::Mutex;
use ractor::{ActorRef, ActorStatus};
use tokio::sync::{Semaphore, oneshot, watch};
use tracing::Span;
use uuid::Uuid;

use super::{
    feed::Feed,
    live::{Audience, LiveView, Update},
    open_approvals::OpenApprovals,
};
use crate::{
    environment::Environment,
    protocol::{
        Caller, Code, Error, Event, Fact, History, Question, Result, SubagentId, Transcript,
        millis,
        ports::ToSession,
        session::{self, Call, CallId, Command, Directive, Input, Progress, Reply, RunKey},
    },
};

/// How many calls of each kind may be in the mailbox or wait for a commit. Further callers wait their turn.
///
/// The rest of the mailbox is bounded too: each worker and tool call waits for its own replies.
const MAX_CALLS: usize = 1024;

/// A way to a session that does not keep it open.
pub struct SessionPort {
    pub env: Environment,
    pub events: Feed<Arc<Event>>,
    pub audience: Audience,
    /// The span of the call that asks for each run, while that call lasts.
    callers: Mutex<HashMap<Uuid, Span>>,
    pub live_views: DashMap<SubagentId, Arc<LiveView>>,
    /// Set as the session closes in good order, to whether its last changes were committed.
    pub last_commit: OnceLock<Result<()>>,
    /// The main agent's history as it was last read for a fork, for as long as one of those is active.
    pub(super) last_forked: tokio::sync::Mutex<(History, Weak<Transcript>)>,
    actor: ActorRef<ToSession>,
    calls: AtomicU64,
    is_closing: AtomicBool,
    pub(super) approvals: watch::Sender<OpenApprovals>,
    /// For calls that wait for the store, and for joins and stops, which a slow store must not hold up.
    commit_permits: Arc<Semaphore>,
    stop_permits: Arc<Semaphore>,
}

/// A call that has been sent. Dropping this tells the session that its caller has left.
pub struct Ticket<'a> {
    port: &'a SessionPort,
    call: CallId,
}

impl Ticket<'_> {
    /// The caller has its reply, and is done with whatever that holds on to.
    pub fn confirm(self) {
        self.port.send(ToSession::Input(Input::Confirm(self.call)));
        self.discard();
    }

    /// The caller has its reply, which holds on to nothing.
    pub fn discard(self) {
        std::mem::forget(self);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.port.send(ToSession::Input(Input::Abandon(self.call)));
    }
}

pub(super) struct NotedCaller<'a>(&'a SessionPort, Uuid);

impl Drop for NotedCaller<'_> {
    fn drop(&mut self) {
        self.0.take_caller(self.1);
    }
}

impl SessionPort {
    pub fn new(
        actor: ActorRef<ToSession>,
        env: Environment,
        questions: Vec<Arc<Question>>,
    ) -> Self {
        Self {
            env,
            events: Feed::default(),
            audience: Audience::default(),
            callers: Mutex::default(),
            live_views: DashMap::with_shard_amount(4),
            last_commit: OnceLock::new(),
            last_forked: Default::default(),
            actor,
            calls: AtomicU64::new(0),
            is_closing: AtomicBool::new(false),
            approvals: watch::Sender::new(OpenApprovals::new(questions)),
            commit_permits: Semaphore::new(MAX_CALLS).into(),
            stop_permits: Semaphore::new(MAX_CALLS).into(),
        }
    }

    /// If the session is gone, so is anyone who would have cared, and any reply port is dropped.
    pub fn send(&self, message: ToSession) {
        let _ = self.actor.cast(message);
    }

    /// Sends a command and waits for its reply. Dropping the future does not take the command back.
    pub async fn call(
        &self,
        caller: Caller,
        tool_call: Option<u32>,
        command: Command,
    ) -> Result<(Reply, Ticket<'_>)> {
        let permits = if command.is_join_or_stop() {
            &self.stop_permits
        } else {
            &self.commit_permits
        };
        let permit = permits.clone().acquire_owned().await.ok();
        let (id, (reply, replied)) = (self.calls.fetch_add(1, Relaxed), oneshot::channel());
        self.send(ToSession::Command(
            Call {
                id,
                caller,
                tool_call,
                command,
            },
            reply,
            permit,
        ));
        let ticket = Ticket {
            port: self,
            call: id,
        };
        Ok((replied.await.map_err(|_| self.closed())??, ticket))
    }

    /// Sends a command whose reply nobody wants.
    pub fn post(&self, caller: Caller, command: Command) {
        let (id, tool_call) = (self.calls.fetch_add(1, Relaxed), None);
        self.send(ToSession::Input(Input::Command(Call {
            id,
            caller,
            tool_call,
            command,
        })));
    }

    /// Reports a step of a generation's work.
    pub fn tell(&self, run: RunKey, progress: Progress) {
        self.send(ToSession::Input(Input::Progress(run, None, progress)));
    }

    /// Reports a step that may be taken only on the session's word.
    pub fn ask(&self, run: RunKey, progress: Progress) -> impl Future<Output = Result<Directive>> {
        let (id, (reply, replied)) = (self.calls.fetch_add(1, Relaxed), oneshot::channel());
        self.send(ToSession::Ask(run, id, progress, reply));
        async { replied.await.map_err(|_| self.closed())? }
    }

    pub fn closed(&self) -> Error {
        session::closed(&self.env.id)
    }

    /// For a session that is gone: whether all that it had accepted is in its store.
    pub fn how_it_closed(&self) -> Result<()> {
        let died = || {
            Err(Code::Closed.with(format!(
                "the session {} died before it had closed",
                self.env.id
            )))
        };
        self.last_commit.get().cloned().unwrap_or_else(died)
    }

    /// Whether it has begun to close, or has died.
    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Relaxed) || self.actor.get_status() > ActorStatus::Running
    }

    /// Begins to close it, if `drain` is given after the turns in progress or that long.
    pub fn close(&self, drain: Option<Duration>) {
        self.is_closing.store(true, Relaxed);
        let drain_ms = drain.map(millis::of);
        self.send(ToSession::Input(Input::Close { drain_ms }));
    }

    /// Tells subscribers of a fact that is committed, and the streams of each subtree that it `concerns`.
    pub fn publish(&self, fact: &Fact, concerns: impl Fn(SubagentId) -> bool) {
        if let Some(change) = OpenApprovals::change(&fact.kind) {
            self.approvals.send_modify(change);
        }
        self.events.send(|| fact.event().into());
        self.audience
            .updates
            .send_to(concerns, || Update::Event(fact.event().into()));
    }

    /// Has the span of `run` lie under the current one, if it starts before the guard is dropped.
    pub(super) fn note_caller(&self, run: Uuid) -> Option<NotedCaller<'_>> {
        let span = Some(Span::current()).filter(|it| !it.is_disabled())?;
        self.callers.lock().insert(run, span);
        Some(NotedCaller(self, run))
    }

    pub fn take_caller(&self, run: Uuid) -> Option<Span> {
        self.callers.lock().remove(&run)
    }

    /// The session's actor is gone, so nothing more will come from it.
    pub fn hang_up(&self) {
        self.is_closing.store(true, Relaxed);
        self.approvals
            .send_modify(|all| (all.open, all.holder) = Default::default());
        self.events.close();
        self.audience.deltas.close();
        self.audience.updates.close();
        self.live_views.clear();
    }

    #[cfg(feature = "testkit")]
    pub fn actor(&self) -> ractor::ActorCell {
        self.actor.get_cell()
    }
}
