//! Links a supervisor under an actor of the host's.

pub async fn start(parent: ractor::ActorCell) -> subagent::Result<subagent::Supervisor> {
    subagent::Supervisor::builder().link(parent).start().await
}
