//! The actor at the top. It restarts the semaphore and the archivist, and outlives the sessions.

use std::{sync::Arc, time::Duration};

use ractor::{Actor, ActorCell, ActorRef, SupervisionEvent};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Handled, archivist::Archivist, cleaner, environment::Shared, local_message, seats::Sessions,
    semaphore::Semaphore,
};
use crate::store::Retention;

pub struct Supervisor {
    pub shared: Arc<Shared>,
    pub sessions: Arc<Sessions>,
}

/// Close every session, if `drain` is given after its turns in progress or that long, and stop.
pub struct Shutdown {
    pub drain: Option<Duration>,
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
        self.sessions.refuse_new();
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
        super::children::stop_all(&myself).await;
        Ok(())
    }
}
