//! A wait for children is the runtime's own call, so nothing cuts it off.

use std::time::Duration;

use subagent::{
    Agent, Limits, Phase, Session, Status, Supervisor, Task,
    testkit::{Step, kill_session, kill_subagent, script},
};

use crate::{common::World, rig::*};

async fn open(rig: &Rig, archive: bool) -> (Supervisor, Session) {
    let builder = if archive {
        rig.builder()
    } else {
        rig.without_archive()
    };
    let boss = Agent::new("boss", "Delegates.").tools(["act", "delegate"]);
    let limits = Limits {
        max_concurrent_subagents: 1,
        ..Limits::default()
    };
    let supervisor = rig.start(builder.agent(boss).limits(limits)).await;
    let session = supervisor.session("s").await.unwrap();
    (supervisor, session)
}

/// Three levels. The middle one has one child that has ended, and one that waits for the gate `go`.
fn tree(agent: &str, gate: &str) -> Task {
    let leaves = [says("quick"), script([Step::text("slow").when(gate)])].map(|it| ("scout", it));
    let steps = match agent {
        "boss" => {
            let middle = script([Step::delegate(leaves), Step::text("<$RESULT>")]);
            vec![Step::delegate([(agent, middle)]), Step::text("<$RESULT>")]
        }
        _ => {
            let middle = script([Step::spawn(leaves), Step::join(), Step::text("<$OUTPUTS>")]);
            vec![
                Step::spawn([(agent, middle)]),
                Step::join(),
                Step::text("<$OUTPUTS>"),
            ]
        }
    };
    Task::new(agent, script(steps))
}

async fn until_both_parents_wait(session: &Session) {
    eventually(async {
        loop {
            let tree = session.tree().await.unwrap();
            let phases = Vec::from_iter(tree.iter().map(|info| info.phase));
            if phases == [Phase::Waiting, Phase::Waiting, Phase::Ended, Phase::Working] {
                return;
            }
        }
    })
    .await;
}

fn requests_of(rig: &Rig, number: u32) -> usize {
    let log = rig.model.log();
    assert_eq!(log.rejected, [""; 0]);
    let unknown = |result: &str| result.contains("outcome unknown");
    assert!(
        !log.requests
            .iter()
            .any(|scene| scene.results().any(unknown))
    );
    let askers = log
        .requests
        .iter()
        .map(|scene| scene.place.as_ref().unwrap().subagent);
    askers
        .filter(|id| id.to_string() == format!("sub-{number}"))
        .count()
}

#[tokio::test]
async fn a_continued_parent_takes_up_the_same_children_with_no_extra_request() {
    for (agent, requests, output) in [("boss", 2, "<<slow>>"), ("doer", 3, "<<quick\nslow>>")] {
        for cut in ["kill", "close", "drain", "stop in memory", "actor"] {
            let rig = Rig::new();
            let (mut supervisor, mut session) = open(&rig, cut != "stop in memory").await;
            session.spawn(tree(agent, "go")).await.unwrap();
            // Twice, since a wait that was taken up can be cut off again.
            for _ in 0..2 {
                until_both_parents_wait(&session).await;
                match cut {
                    "kill" => kill_session(&session).await,
                    "close" => session.close().await,
                    "drain" => supervisor.drain(Duration::ZERO).await,
                    "actor" => assert!(kill_subagent(&session, sub(&session, 1).id()).await),
                    _ => {
                        session.stop().await.unwrap();
                        sub(&session, 1).join().await.unwrap();
                    }
                }
                if matches!(cut, "kill" | "close" | "drain") {
                    (supervisor, session) = open(&rig, true).await;
                }
                session.continue_interrupted().await.unwrap();
            }
            rig.model.open("go");
            let report = eventually(sub(&session, 1).join()).await.unwrap();
            assert_eq!(report.output.as_deref(), Some(output), "{agent}, {cut}");
            assert_eq!(session.tree().await.unwrap().len(), 4);
            let asked = [1, 2, 3].map(|number| requests_of(&rig, number));
            assert_eq!(asked, [requests, requests, 1], "{agent}, {cut}");
        }
    }
}

#[tokio::test]
async fn a_drain_waits_for_the_turn_of_a_child_but_not_for_its_parents_wait() {
    let rig = Rig::new();
    let (supervisor, session) = open(&rig, true).await;
    let child = script([
        act("first").when("draining"),
        act("second"),
        Step::text("done"),
    ]);
    let top = script([Step::delegate([("boss", child)]), Step::text("$RESULT")]);
    session.spawn(Task::new("boss", top)).await.unwrap();
    rig.until_requests(2).await;
    let open_gate = async {
        while sub(&session, 9).steer("?").await.unwrap_err().code != subagent::Code::Closed {}
        rig.model.open("draining");
    };
    eventually(async { tokio::join!(supervisor.drain(DAY), open_gate) }).await;
    assert_eq!(rig.effects(), ["first"]);

    let (_, session) = open(&rig, true).await;
    session.continue_interrupted().await.unwrap();
    let report = eventually(sub(&session, 1).join()).await.unwrap();
    assert_eq!(
        (report.status, report.output.as_deref()),
        (Status::Completed, Some("done"))
    );
    assert_eq!(rig.effects(), ["first", "second"]);
    assert_eq!([1, 2].map(|number| requests_of(&rig, number)), [2, 3]);
}

#[tokio::test]
async fn beside_a_wait_a_call_that_was_cut_off_still_has_an_unknown_outcome() {
    let rig = Rig::new();
    let (_, session) = open(&rig, true).await;
    let slow = Step::delegate([("scout", says("found"))]);
    let both = slow.and_call("act", serde_json::json!({"name": "stuck"}));
    session
        .spawn(Task::new("boss", script([both])))
        .await
        .unwrap();
    until(|| rig.effects().len() == 1).await;
    kill_session(&session).await;

    let (_, session) = open(&rig, true).await;
    session.continue_interrupted().await.unwrap();
    eventually(sub(&session, 1).join()).await.unwrap();
    let request = rig.last_request();
    let results = Vec::from_iter(request.results());
    assert!(
        results[0] == "found" && results[1].contains("outcome unknown"),
        "{results:?}"
    );
    assert_eq!(rig.effects(), ["stuck"]);
}

#[tokio::test]
async fn across_kill_9_the_main_agent_and_each_parent_make_two_requests() {
    for slots in [1, 4] {
        let world = World::new().await;
        let leaf = format!("leaf\n{}", script([Step::text("42").when("go")]));
        let lead = format!(
            "lead\n{}",
            script([Step::delegate([("scout", leaf)]), Step::text("$RESULT")])
        );
        let main = format!(
            "main\n{}",
            script([Step::delegate([("lead", lead)]), Step::text("$RESULT")])
        );
        let slots = format!("runtime.maxConcurrentSubagents={slots}");
        let flags = ["run", "--session", "s", "--set", &slots];
        let mut first = world.command(&flags).arg(main).spawn().unwrap();
        eventually(world.model.until(|log| log.requests.len() == 3)).await;
        first.kill().await.unwrap();

        world.model.open("go");
        let ran = world.run(&[&flags[..], &["--continue"]].concat()).await;
        assert_eq!(
            (ran.code, ran.stdout.lines().next()),
            (Some(0), Some("42")),
            "{ran:?}"
        );
        let requests = world.model.log().requests;
        let askers = requests
            .iter()
            .map(|scene| &scene.user_messages().next().unwrap()[..4]);
        assert_eq!(
            Vec::from_iter(askers),
            ["main", "lead", "leaf", "leaf", "lead", "main"]
        );
    }
}
