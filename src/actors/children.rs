//! Owning child actors, which a session and a subagent do alike.

use std::{collections::BTreeMap, sync::Arc};

use ractor::{Actor, ActorCell, ActorId, SupervisionEvent};

use super::{Handled, job::Job, subagent::Subagent};

#[derive(Default)]
pub struct Children(BTreeMap<ActorId, Arc<Job>>);

impl Children {
    /// Starts the actor of a generation, linked under `parent`.
    pub async fn start(&mut self, parent: &ActorCell, job: Arc<Job>) -> Handled {
        // Boxed, so that the rarely used state of a spawn is no part of every idle actor.
        let spawn = Box::pin(Actor::spawn_linked(
            None,
            Subagent(job.clone()),
            (),
            parent.clone(),
        ));
        self.0.insert(spawn.await?.0.get_id(), job);
        Ok(())
    }

    /// Restarts a child that went before its generation had ended.
    ///
    /// Whether the generation goes on, and after what pause, is its session's to say: even one
    /// that has crashed too often needs an actor, to stop its tools and its children.
    pub async fn supervise(&mut self, parent: &ActorCell, event: SupervisionEvent) -> Handled {
        let (child, cause) = match event {
            SupervisionEvent::ActorTerminated(child, ..) => (child, "its actor was killed".into()),
            SupervisionEvent::ActorFailed(child, error) => {
                (child, format!("its actor failed: {error}"))
            }
            _ => return Ok(()),
        };
        match self.0.remove(&child.get_id()) {
            Some(job) if !job.signals.now().over => {
                job.tell(move |state, job| state.crashed(job, &cause));
                self.start(parent, job).await
            }
            _ => Ok(()),
        }
    }
}

/// Stops the children of `parent` and waits for them. ractor's `stop_children_and_wait` spawns
/// tasks for that, and panics if the runtime is dropped under them.
pub async fn stop_all(parent: &ActorCell) {
    let children = parent.get_children();
    let stopping = children.iter().map(|child| child.stop_and_wait(None, None));
    futures::future::join_all(stopping).await;
}
