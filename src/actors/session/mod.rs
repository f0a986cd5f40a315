//! The actor that owns one session's facts and histories.
//!
//! Its messages are functions of its [`State`]. Each is one atomic step, after which the step's
//! events take effect and go to the archivist.

mod accept;
mod active;
mod awaited;
mod calls;
mod deadlines;
mod ending;
mod handle;
mod join;
mod keys;
mod outbox;
mod receipts;
mod slots;
mod state;
mod tool_calls;
mod turns;
mod whole;

use std::time::Duration;

pub use accept::Work;
pub use active::Wait;
pub use awaited::{AwaitedSpawn, Awaiting};
pub use calls::{Seen, Viewer};
pub use ending::GRACE;
pub use handle::SessionRef;
pub use join::{Joining, Waited};
pub use keys::Begun;
use ractor::{Actor, ActorRef, SupervisionEvent};
pub use receipts::Ticket;
pub use state::{Opening, State};
use tokio::time::Instant;
pub use tool_calls::OpenCall;
pub use turns::{AfterAnswer, Replied, Turn};

use super::{Handled, local_message};

pub struct Session;

pub struct Step(Box<dyn FnOnce(&mut State) + Send>);
local_message!(Step);

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Session {
    type Msg = Step;
    type State = State;
    type Arguments = (Opening, tokio::sync::oneshot::Sender<SessionRef>);

    async fn pre_start(
        &self,
        myself: ActorRef<Step>,
        (opening, opened): Self::Arguments,
    ) -> Handled<State> {
        let state = State::open(myself, opening);
        let _ = opened.send(state.me.clone());
        Ok(state)
    }

    async fn handle(&self, myself: ActorRef<Step>, Step(step): Step, state: &mut State) -> Handled {
        state.step(step);
        for job in std::mem::take(&mut state.to_start) {
            state.children.start(&myself, job).await?;
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Step>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Handled {
        state.children.supervise(&myself, event).await
    }

    async fn post_stop(&self, myself: ActorRef<Step>, state: &mut State) -> Handled {
        super::children::stop_all(&myself).await;
        if let Some(desk) = state.outbox.take_desk() {
            state.me.env.shared.disk.run(move || desk.sync()).await?;
        }
        Ok(())
    }
}

/// `from + wait`, for a wait that a setting may have made absurdly long.
pub fn later(from: Instant, wait: Duration) -> Instant {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    from + wait.min(YEAR)
}
