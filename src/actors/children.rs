//! Supervising child actors, which a session and a subagent do alike. It knows nothing of their work.

use std::collections::BTreeMap;

use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, SupervisionEvent};

/// An actor whose value is all that is needed to start it again.
pub trait ChildSpec: Actor<Arguments = ()> + Clone {
    /// Its actor has gone. Says whether it is to have another.
    fn on_exit(&self, exit: Exit) -> bool;
}

pub enum Exit {
    /// It has stopped itself with the reason [`NORMAL`].
    Normal,
    Abnormal(String),
}

pub const NORMAL: &str = "normal";

pub struct Children<S>(BTreeMap<ActorId, S>);

impl<S> Default for Children<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: ChildSpec> Children<S> {
    /// Starts a child, linked under `parent`.
    pub async fn start(&mut self, parent: &ActorCell, spec: S) -> Result<(), ActorProcessingErr> {
        // Boxed, so that the rarely used state of a spawn is no part of every idle actor.
        let spawn = Box::pin(Actor::spawn_linked(None, spec.clone(), (), parent.clone()));
        self.0.insert(spawn.await?.0.get_id(), spec);
        Ok(())
    }

    /// Restarts a child that has gone and is still wanted.
    pub async fn supervise(
        &mut self,
        parent: &ActorCell,
        event: SupervisionEvent,
    ) -> Result<(), ActorProcessingErr> {
        let (child, exit) = match event {
            SupervisionEvent::ActorTerminated(child, _, Some(reason)) if reason == NORMAL => {
                (child, Exit::Normal)
            }
            SupervisionEvent::ActorTerminated(child, ..) => {
                (child, Exit::Abnormal("its actor was killed".into()))
            }
            SupervisionEvent::ActorFailed(child, error) => {
                (child, Exit::Abnormal(format!("its actor failed: {error}")))
            }
            _ => return Ok(()),
        };
        match self
            .0
            .remove(&child.get_id())
            .filter(|spec| spec.on_exit(exit))
        {
            Some(spec) => self.start(parent, spec).await,
            None => Ok(()),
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
