//! Who may do what to whom.

use serde_json::json;
use subagent::{Code, Reason, Status, testkit::Step};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn looking_reaches_all_the_way_down_and_acting_one_level() {
    let rig = Rig::new().await;
    rig.start(chain(3, Step::hang())).await;
    settle().await;
    let deep = rig.sub(3);
    assert_eq!(deep.inspect().await.unwrap().depth, 3);
    assert_eq!(rig.item(on("result", &["sub-3"])).await["ok"], true);

    assert_eq!(code(deep.join().await), Code::NotOwner);
    assert_eq!(code(deep.steer("x").await), Code::NotOwner);
    assert_eq!(code(deep.resume("x").await), Code::NotOwner);
    assert_eq!(code(deep.cancel().await), Code::NotOwner);
    assert_eq!(code(deep.remove().await), Code::NotOwner);
    assert_eq!(rig.status(3).await, Status::Running);
}

#[tokio::test(start_paused = true)]
async fn the_user_may_cancel_at_any_depth_and_the_parent_goes_on() {
    let rig = Rig::new().await;
    let top = rig.start(chain(3, Step::hang())).await;
    settle().await;
    let deep = rig.user().subagent(id(3));
    assert_eq!(code(deep.steer("x").await), Code::NotOwner);
    assert_eq!(code(deep.join().await), Code::NotOwner);
    assert_eq!(deep.cancel().await.unwrap().reason, Some(Reason::Requested));
    assert_eq!(top.join().await.unwrap().status, Status::Completed);
    assert_eq!(each(&rig.replies(id(2))[1], "status"), json!(["cancelled"]));
}

#[tokio::test(start_paused = true)]
async fn oneself_an_ancestor_a_stranger_and_an_invented_id_are_not_found() {
    let rig = Rig::new().await;
    rig.start([Step::hang()]).await;
    let others = ["sub-3", "sub-2", "sub-1", "main", "sub-99", "scout"];
    let actions = ["join", "cancel", "inspect", "remove"];
    let attempts = actions.map(|action| delegate(on(action, &others)));
    let asker = [child([])].into_iter().chain(attempts);
    rig.finish([child(asker), Step::join()]).await;

    for reply in &rig.replies(id(3))[1..] {
        assert_eq!(each(reply, "subagentId"), json!(others));
        for item in reply["results"].as_array().unwrap() {
            assert_has(item, json!({"ok": false, "code": "not_found"}));
            assert_says(&item["error"], "can use: sub-4");
        }
    }
    assert_eq!(rig.status(1).await, Status::Running);
}

#[tokio::test(start_paused = true)]
async fn a_subagent_lists_only_its_own_subtree_and_acts_only_on_its_children() {
    let rig = Rig::new().await;
    rig.finish([]).await;
    rig.finish([
        child(chain(2, Step::text("deep"))),
        Step::join(),
        delegate(json!({"action": "list"})),
        delegate(on("result", &["sub-4"])),
        delegate(on("join", &["sub-4"])),
    ])
    .await;
    let replies = rig.replies(id(2));
    assert_eq!(each(&replies[2], "subagentId"), json!(["sub-3"]));
    assert_eq!(each(&replies[3], "text"), json!(["deep"]));
    assert_eq!(each(&replies[4], "code"), json!(["not_owner"]));
}

#[tokio::test(start_paused = true)]
async fn one_session_cannot_name_the_subagents_of_another() {
    let rig = Rig::new().await;
    rig.finish([]).await;
    let other = rig.supervisor.new_session().await.unwrap();
    assert_eq!(code(other.subagent(id(1)).info().await), Code::NotFound);
}
