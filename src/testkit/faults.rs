//! Breaking a running supervisor on purpose.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use ractor::{ActorCell, ActorStatus};
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::{
    Session, SubagentId, Supervisor, SupervisorBuilder,
    actors::{Disk, Trouble},
};

/// Panics without the message that a real panic prints. Use it in a tool to die between its
/// effect and its result.
pub fn crash(why: &'static str) -> ! {
    std::panic::resume_unwind(Box::new(why))
}

/// Kills a subagent's actor, which takes those of its descendants along. Says whether it had one.
pub async fn kill_subagent(session: &Session, id: SubagentId) -> bool {
    let actor = session
        .client
        .session
        .peek(move |state| Ok(state.actor_of(id)))
        .await;
    kill(actor.ok().flatten()).await
}

/// Kills a session's actor, which leaves the session as after `kill -9`.
pub async fn kill_session(session: &Session) {
    kill(Some(session.client.session.cell())).await;
    session.closed().await;
}

/// Kills the semaphore's actor. Says whether there was one.
pub async fn kill_semaphore(supervisor: &Supervisor) -> bool {
    kill(supervisor.root.shared.slots.actor()).await
}

/// Kills the archivist's actor. Says whether there was one.
pub async fn kill_archivist(supervisor: &Supervisor) -> bool {
    kill(supervisor.root.shared.backlog.actor()).await
}

/// Kills the whole tree, which leaves every session as after `kill -9`.
pub async fn kill_supervisor(supervisor: &Supervisor) {
    kill(Some(supervisor.actor())).await;
    supervisor.shutdown().await;
}

/// How many slots are held or waited for, over all sessions.
pub fn slots_claimed(supervisor: &Supervisor) -> usize {
    supervisor.root.shared.slots.outstanding()
}

async fn kill(actor: Option<ActorCell>) -> bool {
    let Some(actor) = actor.filter(|actor| actor.get_status() <= ActorStatus::Running) else {
        return false;
    };
    let mut doomed = vec![actor.clone()];
    while let Some(next) = doomed.pop() {
        // ractor would take the descendants along in a random order, and a seed must replay.
        if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
            let mut children = next.get_children();
            children.sort_by_key(ActorCell::get_id);
            doomed.extend(children);
        }
        next.kill();
    }
    let _ = actor.wait(None).await;
    true
}

/// A disk that fails or is slow when told to. Clones are the same disk.
#[derive(Clone, Debug, Default)]
pub struct FaultyDisk(Arc<Mutex<Trouble>>);

impl FaultyDisk {
    /// A disk that works, for now.
    pub fn new() -> Self {
        Self::default()
    }

    /// One whose work runs on the async thread, in an order that a paused clock makes repeatable.
    pub(super) fn inline() -> Self {
        let disk = Self::new();
        disk.0.lock().inline = true;
        disk
    }

    /// Puts the archive of a supervisor on this disk.
    pub fn under(&self, mut builder: SupervisorBuilder) -> SupervisorBuilder {
        builder.root.disk = Disk(Some(self.0.clone()));
        builder
    }

    /// Fails the next `writes` to a run's folder or a journal, as a full disk does. 0 mends it.
    pub fn fail(&self, writes: u32) {
        self.0.lock().failures = writes;
    }

    /// Has the process count as dead after so many more writes: no later one happens or is confirmed.
    pub(super) fn die_after(&self, writes: u32) {
        let left = &mut self.0.lock().writes_left;
        *left = left.or(Some(writes));
    }

    pub(super) fn is_dying(&self) -> bool {
        self.0.lock().writes_left.is_some()
    }

    pub(super) fn died(&self) -> impl Future<Output = ()> + use<> {
        self.0.lock().death.clone().cancelled_owned()
    }

    /// Lets the next process write.
    pub(super) fn revive(&self) {
        let mut trouble = self.0.lock();
        (trouble.writes_left, trouble.death) = Default::default();
    }

    /// Delays each use of the disk from now on.
    pub fn slow(&self, delay: Duration) {
        self.0.lock().delay = delay;
    }
}
