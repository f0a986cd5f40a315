//! Talking to a session's actor.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use dashmap::DashMap;
use parking_lot::Mutex;
use ractor::ActorRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::{State, Step, Ticket, slots::Gate};
use crate::{
    actors::{
        Approval, Approvals, Delta, Feed, Subscription,
        environment::Environment,
        job::{Job, Progress},
    },
    protocol::{Code, Error, Reason, Result, SubagentId},
};

/// How many calls of each kind may be unanswered. Further callers wait their turn.
///
/// The rest of the mailbox is bounded too: each turn task and tool call waits for its own replies.
const MAX_CALLS: usize = 1024;

/// A way to a session that does not keep it open.
#[derive(Clone)]
pub struct SessionRef(Arc<Inner>);

pub struct Inner {
    pub env: Environment,
    pub deltas: Feed<Delta>,
    /// What is streaming in for each active subagent. Reading it takes no message.
    pub progress: DashMap<SubagentId, Arc<Progress>>,
    actor: ActorRef<Step>,
    tickets: AtomicU64,
    closing: AtomicBool,
    closed_cleanly: AtomicBool,
    approver: Mutex<Option<mpsc::Sender<Approval>>>,
    /// For calls that wait for the disk, and for those that do not, such as a cancel.
    slow_calls: Arc<Semaphore>,
    quick_calls: Arc<Semaphore>,
}

impl Deref for SessionRef {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

/// The way back to a caller. It counts against [`MAX_CALLS`] even after that caller has left.
pub struct Reply<T> {
    caller: oneshot::Sender<Result<T>>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl<T> Reply<T> {
    pub fn send(self, value: Result<T>) {
        let _ = self.caller.send(value);
    }
}

impl SessionRef {
    pub(super) fn new(actor: ActorRef<Step>, env: Environment) -> Self {
        Self(Arc::new(Inner {
            env,
            deltas: Feed::default(),
            progress: DashMap::with_shard_amount(4),
            actor,
            tickets: AtomicU64::new(0),
            closing: AtomicBool::new(false),
            closed_cleanly: AtomicBool::new(false),
            approver: Mutex::default(),
            slow_calls: Semaphore::new(MAX_CALLS).into(),
            quick_calls: Semaphore::new(MAX_CALLS).into(),
        }))
    }

    /// Queues a step. If the session is gone, so is anyone who would have cared.
    pub fn tell(&self, step: impl FnOnce(&mut State) + Send + 'static) {
        let _ = self.actor.cast(Step(Box::new(step)));
    }

    /// Queues a step that will use `Reply`. Dropping the future does not take the step back.
    pub async fn call<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut State, Reply<T>) + Send + 'static,
    ) -> Result<T> {
        self.call_within(&self.slow_calls, step).await
    }

    async fn call_within<T: Send + 'static>(
        &self,
        calls: &Arc<Semaphore>,
        step: impl FnOnce(&mut State, Reply<T>) + Send + 'static,
    ) -> Result<T> {
        let _permit = calls.clone().acquire_owned().await.ok();
        let (caller, replied) = oneshot::channel();
        self.tell(move |state| step(state, Reply { caller, _permit }));
        replied.await.map_err(|_| self.closed())?
    }

    /// Asks for something that nobody outside is shown, so the reply need not wait for the disk.
    pub async fn peek<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_within(&self.quick_calls, |state, reply| reply.send(step(state)))
            .await
    }

    /// Reads the state. The reply waits until what it shows is in the archive.
    pub async fn read<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|state, reply| {
            let value = step(state);
            state.after_write(move |state, written| {
                reply.send(state.outbox.may_show(written).and(value))
            });
        })
        .await
    }

    /// Changes the state. The reply waits until the change is in the archive.
    pub async fn change<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|state, reply| {
            let value = state.outbox.health().and_then(|()| step(state));
            state.after_write(move |_, written| reply.send(written.and(value)));
        })
        .await
    }

    pub fn ticket(&self) -> Ticket {
        Ticket::new(self.clone(), self.tickets.fetch_add(1, Relaxed))
    }

    pub fn closed(&self) -> Error {
        Code::Closed.with(format!("the session {} is closed", self.env.id))
    }

    /// Whether it has begun to close, or has died.
    pub fn is_closing(&self) -> bool {
        self.closing.load(Relaxed) || self.actor.get_status() > ractor::ActorStatus::Running
    }

    /// Whether it has closed with every end state in the archive.
    pub fn has_closed_cleanly(&self) -> bool {
        self.closed_cleanly.load(Relaxed)
    }

    pub(super) fn finish_closing(&self, cleanly: bool) {
        self.closed_cleanly.store(cleanly, Relaxed);
        self.actor.stop(None);
    }

    /// Begins to close it, if `drain` is given after the turns in progress or that long.
    pub fn close(&self, drain: Option<std::time::Duration>) {
        self.closing.store(true, Relaxed);
        self.tell(move |state| state.close(drain));
    }

    pub fn deltas(&self) -> Subscription<Delta> {
        let deltas = self.deltas.subscribe(0);
        if self.actor.get_status() > ractor::ActorStatus::Running {
            self.deltas.close();
        }
        deltas
    }

    pub fn approvals(&self) -> Approvals {
        let (approver, approvals) = mpsc::channel(64);
        *self.approver.lock() = Some(approver).filter(|_| !self.is_closing());
        Approvals(approvals)
    }

    pub fn approver(&self) -> Option<mpsc::Sender<Approval>> {
        self.approver
            .lock()
            .clone()
            .filter(|approver| !approver.is_closed())
    }

    pub(super) fn hang_up(&self) {
        self.closing.store(true, Relaxed);
        self.approver.lock().take();
        self.deltas.close();
        self.progress.clear();
    }

    #[cfg(feature = "testkit")]
    pub fn cell(&self) -> ractor::ActorCell {
        self.actor.get_cell()
    }
}

/// How a generation's tasks talk to their session. A step for a generation that has ended since
/// is dropped, so the methods of [`State`] that take a `Job` can count on its being active.
impl Job {
    pub fn tell(self: &Arc<Self>, step: impl FnOnce(&mut State, &Self) + Send + 'static) {
        let job = self.clone();
        self.session.tell(move |state| {
            if state.is_active(&job) {
                step(state, &job);
            }
        });
    }

    /// Ends the generation, and gives the `None` with which its turn loop returns.
    pub fn fail<T>(self: &Arc<Self>, reason: Reason, failure: impl AsRef<str>) -> Option<T> {
        let outcome = reason.because(failure);
        self.tell(move |state, job| state.rules().end(job.id(), outcome));
        None
    }

    /// Like `tell`, with a reply, and only while the generation goes on.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        step: impl FnOnce(&mut State, &Self) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let (reply, replied) = oneshot::channel();
        self.tell(move |state, job| {
            if state.goes_on(job) {
                drop(reply.send(step(state, job)));
            }
        });
        replied.await.ok()?
    }

    /// Like `ask`, for a step that starts work: it is taken once the generation has a slot.
    pub async fn with_slot<T: Send + 'static>(
        self: &Arc<Self>,
        step: impl FnOnce(&mut State, &Self) -> Gate<T> + Clone + Send + 'static,
    ) -> Option<T> {
        loop {
            let (step, (reply, replied)) = (step.clone(), oneshot::channel());
            self.tell(move |state, job| {
                if state.goes_on(job) {
                    step(state, job).send(state, job, reply);
                }
            });
            match replied.await.ok()? {
                Ok(value) => return Some(value).filter(|_| !self.cancel.is_cancelled()),
                Err(granted) => drop(granted.wait().await),
            }
        }
    }
}
