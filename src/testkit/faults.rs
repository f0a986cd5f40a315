//! Breaking a running supervisor on purpose.

use std::sync::atomic::Ordering::Relaxed;

use ractor::{ActorCell, ActorRef, ActorStatus};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::oneshot,
};

use crate::{
    actors::{SemaphoreMessage, SupervisorMessage},
    api::{Session, Supervisor},
    protocol::{SubagentId, ports::ToSession},
};

/// Panics without the message that a real panic prints. Use it in a tool to die between its
/// effect and its result.
pub fn crash(why: &'static str) -> ! {
    std::panic::resume_unwind(Box::new(why))
}

/// Kills a subagent's actor, which takes those of its descendants along. Says whether it had one.
pub async fn kill_subagent(session: &Session, id: SubagentId) -> bool {
    let (reply, actor) = oneshot::channel();
    session
        .handle
        .client
        .port
        .send(ToSession::FindActor(id, reply));
    kill(actor.await.ok()).await
}

/// Kills a session's actor, which leaves the session as after `kill -9`.
pub async fn kill_session(session: &Session) {
    kill(Some(session.handle.client.port.actor())).await;
    session.closed().await;
}

/// Kills the semaphore's actor. Says whether there was one.
pub async fn kill_semaphore(supervisor: &Supervisor) -> bool {
    kill(
        services(supervisor)
            .await
            .map(|(semaphore, _)| semaphore.get_cell()),
    )
    .await
}

/// Kills the archivist's actor. Says whether there was one.
pub async fn kill_archivist(supervisor: &Supervisor) -> bool {
    kill(services(supervisor).await.map(|(_, archivist)| archivist)).await
}

/// Kills the whole tree, which leaves every session as after `kill -9`.
pub async fn kill_supervisor(supervisor: &Supervisor) {
    kill(Some(supervisor.actor())).await;
    supervisor.shutdown().await;
}

/// How many slots are held or waited for, over all sessions.
pub fn slots_claimed(supervisor: &Supervisor) -> usize {
    supervisor.root.shared.slots_claimed.load(Relaxed)
}

/// The same by the semaphore's own ledger, which may lag behind the sessions.
pub(super) async fn slots_in_ledger(supervisor: &Supervisor) -> Option<usize> {
    let (reply, count) = oneshot::channel();
    services(supervisor)
        .await?
        .0
        .cast(SemaphoreMessage::Count(reply))
        .ok()?;
    count.await.ok()
}

async fn services(supervisor: &Supervisor) -> Option<(ActorRef<SemaphoreMessage>, ActorCell)> {
    let (reply, services) = oneshot::channel();
    supervisor
        .root
        .actor
        .cast(SupervisorMessage::Services(reply))
        .ok()?;
    services.await.ok()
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
