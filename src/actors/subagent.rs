//! The actor of one generation. It owns the worker's task, its inbox and its child actors, and it
//! tears all of its work down. It holds no facts, so a restart loses none.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use futures::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::children::{ChildSpec, Children, Exit, NORMAL};
use crate::{
    protocol::{
        Worktree,
        ports::{ToSession, local_message},
        session::{Progress, StopReport},
        text::panic_message,
    },
    tools::Processes,
    worker::{self, Body, Inbox, Run},
};

/// The actor's spec, which its parent keeps.
#[derive(Clone)]
pub struct Subagent {
    pub run: Arc<Run>,
    pub body: Body,
    /// The generation has ended, so its actor is not to be restarted.
    pub is_retired: Arc<AtomicBool>,
}

pub enum SubagentMessage {
    /// A steering message, with its number, for the worker's next turn.
    Steer(u32, Arc<str>),
    /// Stop the work, and confirm that it is gone or that the deadline has come.
    Stop(Instant),
    /// Close the worktree, now that nothing works in it, and confirm that by the same deadline.
    CloseWorktree(Instant),
    /// Drop the worker, which only waits, and go.
    Hibernate,
    StartChild(Subagent),
    WorkerPanicked(String),
}
local_message!(SubagentMessage);

pub struct SubagentState {
    /// The worker, or once it has been told to stop, the step of its teardown that is under way.
    task: AbortOnDropHandle<()>,
    is_stopping: bool,
    inbox: Arc<Inbox>,
    children: Children<Subagent>,
}

impl ChildSpec for Subagent {
    /// Whether the generation goes on, and after what pause, is its session's to say: even one that
    /// has crashed too often needs an actor, to stop its tools and its children.
    fn on_exit(&self, exit: Exit) -> bool {
        match exit {
            _ if self.is_retired.load(SeqCst) => false,
            Exit::Normal => {
                self.run.tell(Progress::Hibernated);
                false
            }
            Exit::Abnormal(cause) => {
                self.report_crash(cause);
                true
            }
        }
    }
}

impl Subagent {
    fn report_crash(&self, cause: String) {
        tracing::warn!(parent: &self.run.span, cause, "a subagent crashed");
        worker::telemetry::crashed(&self.run.setup.agent);
        self.run.tell(Progress::Crashed(cause));
    }

    fn start_worker(
        &self,
        myself: ActorRef<SubagentMessage>,
        inbox: Arc<Inbox>,
    ) -> AbortOnDropHandle<()> {
        let (run, body) = (self.run.clone(), self.body.clone());
        let work = async move {
            if let Err(panic) = AssertUnwindSafe(worker::drive(run, body, inbox))
                .catch_unwind()
                .await
            {
                let cause = format!("a panic: {}", panic_message(&*panic));
                let _ = myself.cast(SubagentMessage::WorkerPanicked(cause));
            }
        };
        AbortOnDropHandle::new(tokio::spawn(work.instrument(self.run.span.clone())))
    }
}

impl SubagentState {
    /// Runs a step of the teardown. That drops the handle of the worker's task, which aborts it.
    fn tear_down(&mut self, step: impl Future<Output = ()> + Send + 'static) {
        self.is_stopping = true;
        self.task = AbortOnDropHandle::new(tokio::spawn(step));
    }
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Subagent {
    type Msg = SubagentMessage;
    type State = SubagentState;
    type Arguments = ();

    async fn pre_start(
        &self,
        myself: ActorRef<Self::Msg>,
        (): (),
    ) -> Result<SubagentState, ActorProcessingErr> {
        self.run.port.send(ToSession::SubagentStarted(
            self.run.key(),
            myself.get_cell(),
        ));
        let inbox = Arc::<Inbox>::default();
        Ok(SubagentState {
            task: self.start_worker(myself, inbox.clone()),
            is_stopping: false,
            inbox,
            children: Children::default(),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        message: Self::Msg,
        state: &mut SubagentState,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            SubagentMessage::Steer(number, text) => state.inbox.put(number, text),
            SubagentMessage::Stop(deadline) => state.tear_down(stop(self.run.clone(), deadline)),
            SubagentMessage::CloseWorktree(deadline) => {
                state.tear_down(close_worktree(self.run.clone(), deadline))
            }
            SubagentMessage::Hibernate => {
                state.task.abort();
                self.run.live_view.transcript.lock().take();
                myself.stop(Some(NORMAL.into()));
            }
            SubagentMessage::StartChild(child) => state.children.start(&myself, child).await?,
            SubagentMessage::WorkerPanicked(_) if state.is_stopping => {}
            SubagentMessage::WorkerPanicked(cause) => {
                self.report_crash(cause);
                state.task = self.start_worker(myself, state.inbox.clone());
            }
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Self::Msg>,
        event: SupervisionEvent,
        state: &mut SubagentState,
    ) -> Result<(), ActorProcessingErr> {
        state.children.supervise(&myself, event).await
    }
}

async fn stop(run: Arc<Run>, deadline: Instant) {
    // Processes first, since a tool may be blocked on one. No new one starts after that.
    let gone = async {
        run.processes.kill().await;
        drop(run.tasks.lock().await);
    };
    let is_late = timeout_at(deadline, gone).await.is_err();
    if is_late {
        tracing::error!(parent: &run.span, "gave up on a tool or model that blocks");
    }
    let cwd = run
        .live_view
        .directories
        .get()
        .map(|it| it.cwd.to_string_lossy().into_owned().into());
    let draft = run.live_view.take_text();
    run.tell(Progress::Stopped(StopReport {
        is_late,
        draft,
        cwd,
    }));
}

async fn close_worktree(run: Arc<Run>, deadline: Instant) {
    let Some((known, Some(mut open))) = run.worktree.lock().clone() else {
        unreachable!("a worktree is on record only once it can be closed");
    };
    // The generation's own processes have been killed for good, so this git is one of a new set.
    let git = KillOnDrop(Arc::default());
    open.git.processes = git.0.clone();
    let changes = match timeout_at(deadline, run.tasks.lock()).await.is_ok() {
        // A tool that is still blocked may yet change the worktree.
        false => Some("unknown: a tool was still at work".into()),
        true => match timeout_at(deadline, run.port.env.shared.disk.run(|| open.close())).await {
            Ok(Ok(changes)) => changes,
            _ => Some("unknown: git could not check them in time".into()),
        },
    };
    drop(git);
    let kept = changes.is_some().then_some(Worktree { changes, ..known });
    run.tell(Progress::WorktreeClosed(kept));
}

/// Kills processes also when its task is aborted, though a thread still waits for them.
struct KillOnDrop(Arc<Processes>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill_now();
    }
}
