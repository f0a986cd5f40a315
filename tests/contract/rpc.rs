//! `subagent rpc`.

use subagent::testkit::{Step, script};

use crate::common::World;

#[tokio::test]
async fn a_subagent_is_spawned_and_joined() {
    let world = World::new().await;
    let mut rpc = world.rpc(&[]);
    let id = rpc.spawn("scout", &script([Step::text("42")])).await;
    assert_eq!(rpc.join(&id).await["output"], "42");
    assert_eq!(rpc.finish().await, (Some(0), vec![]));
}
