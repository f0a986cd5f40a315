//! No guard is silently dropped.

use serde_json::json;
use subagent::{
    Action, Agent, Code, Status, Task, Verdict,
    testkit::{Step, script},
};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn the_strictest_of_the_supervisors_and_the_sessions_verdicts_wins() {
    let (allow, ask, deny) = (
        Verdict::Allow,
        Verdict::Ask("Sure?".into()),
        Verdict::Deny("never".into()),
    );
    for (outer, inner, expected) in [
        (&deny, &allow, "never"),
        (&allow, &deny, "never"),
        (&ask, &deny, "never"),
        (&ask, &allow, "nobody to ask"),
        (&allow, &allow, "rested"),
    ] {
        let on_tools = |verdict: &Verdict| {
            let verdict = verdict.clone();
            move |_, action| {
                std::future::ready(match action {
                    Action::Tool { .. } => verdict.clone(),
                    _ => Verdict::Allow,
                })
            }
        };
        let rig = Rig::with(|builder| builder.policy(on_tools(outer))).await;
        let session = rig
            .supervisor
            .new_session()
            .policy(on_tools(inner))
            .await
            .unwrap();
        let report = session
            .run(task([nap(0), Step::text("$RESULT")]))
            .await
            .unwrap();
        assert_says(report.output.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_in_an_agent_that_stands_for_nothing_is_refused() {
    let agent = || Agent::new("odd", "Has a mistake.");
    let mut denying = agent();
    denying.disallowed_tools = vec!["bsah".into()];
    for (agent, expected, name) in [
        (
            agent().tools(["nap", "lokup"]),
            Code::InvalidRequest,
            "lokup",
        ),
        (
            agent().tools(["orders_*"]),
            Code::InvalidRequest,
            "orders_*",
        ),
        (denying, Code::InvalidRequest, "bsah"),
        (agent().agents(["scuot"]), Code::UnknownAgent, "scuot"),
        (agent().model("sonet"), Code::UnknownModel, "sonet"),
    ] {
        let rig = Rig::with(|builder| builder.agent(agent)).await;
        let error = rig.spawn(Task::new("odd", "x")).await.unwrap_err();
        assert_eq!(error.code, expected);
        assert_says(error, name);
        assert_eq!(rig.finish([]).await.status, Status::Completed);
    }
    // A tool that exists and is not granted is only withheld.
    let rig = Rig::with(|builder| builder.agent(agent().tools(["bash"]))).await;
    assert_eq!(
        rig.run(Task::new("odd", "x"))
            .await
            .unwrap()
            .setup
            .withheld_tools,
        ["bash"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_is_held_to_the_rust_type_and_not_only_to_its_schema() {
    #[derive(serde::Deserialize, schemars::JsonSchema, Debug, PartialEq)]
    struct Address(#[schemars(with = "String")] std::net::Ipv4Addr);
    let say = |text: &str| Step::text(json!(text).to_string());
    let rig = Rig::new().await;
    let subagent = rig
        .spawn(task([say("10.0.0.1")]).output::<Address>())
        .await
        .unwrap();
    subagent.join().await.unwrap();
    subagent
        .resume(script([say("nonsense"), say("10.0.0.2")]))
        .await
        .unwrap();
    assert_eq!(
        subagent.join().await.unwrap().value(),
        Ok(Address([10, 0, 0, 2].into()))
    );
}
