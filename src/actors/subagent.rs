//! The actor of one generation. It owns a turn task and child actors, and no facts.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::FutureExt;
use ractor::{Actor, ActorRef, SupervisionEvent};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Handled, children::Children, job::Job, local_message, panic_message, turn};

pub struct Subagent(pub Arc<Job>);

pub enum Message {
    /// This many steering messages have been accepted in all. A wait must end for a new one.
    Steer(u32),
    /// Stop the work, and confirm that it is gone or that the grace period is over.
    Stop {
        grace_until: Instant,
    },
    StartChild(Arc<Job>),
    TurnCrashed(String),
}
local_message!(Message);

pub struct State {
    /// The turn loop, or after `Stop` the wait for its end.
    task: AbortOnDropHandle<()>,
    stopping: bool,
    children: Children,
}

impl Subagent {
    fn start_turns(&self, myself: ActorRef<Message>) -> AbortOnDropHandle<()> {
        let job = self.0.clone();
        let turns = async move {
            if let Err(panic) = AssertUnwindSafe(turn::run(job)).catch_unwind().await {
                let _ = myself.cast(Message::TurnCrashed(format!(
                    "a panic: {}",
                    panic_message(&*panic)
                )));
            }
        };
        AbortOnDropHandle::new(tokio::spawn(turns.instrument(self.0.span.clone())))
    }
}

async fn confirm_stop(job: Arc<Job>, grace_until: Instant) {
    // Processes first, since a tool may be blocked on one. No new one starts after that.
    let gone = async {
        job.processes.kill().await;
        drop(job.busy.lock().await);
    };
    let in_time = timeout_at(grace_until, gone).await.is_ok();
    job.tell(move |state, job| state.stopped(job, in_time));
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Subagent {
    type Msg = Message;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Handled<State> {
        let (job, actor) = (self.0.clone(), myself.clone());
        self.0.session.tell(move |state| state.attach(&job, actor));
        Ok(State {
            task: self.start_turns(myself),
            stopping: false,
            children: Children::default(),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Handled {
        let job = &self.0;
        match message {
            Message::Steer(steers) => job.signals.change(|flags| flags.steers = steers),
            Message::StartChild(child) => state.children.start(&myself, child).await?,
            Message::Stop { grace_until } => {
                state.stopping = true;
                let confirming = tokio::spawn(confirm_stop(job.clone(), grace_until));
                // This drops the turn task's handle, which aborts it.
                state.task = AbortOnDropHandle::new(confirming);
            }
            Message::TurnCrashed(_) if state.stopping => {}
            Message::TurnCrashed(cause) => {
                job.tell(move |state, job| state.crashed(job, &cause));
                state.task = self.start_turns(myself);
            }
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Handled {
        state.children.supervise(&myself, event).await
    }
}
