//! The stress kit cannot pass by doing nothing, and shows what it finds in a few steps.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use serde_json::json;
use subagent::{
    Action, Agent, Verdict,
    testkit::{Clock, Grant::*, Op::*, Plays::*, Stress, crash},
    tool_fn,
};

use crate::rig::assert_says;

fn stress() -> Stress {
    Stress::new().clock(Clock::Paused).scenarios(12)
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Number {
    n: u64,
}

#[test]
fn it_counts_what_became_of_each_call_of_the_users_tools_agents_and_policy() {
    let moody = tool_fn("moody", "Is moody.", |_, Number { n }| async move {
        match n % 8 {
            0 => crash("a bug"),
            1 => Err("no".into()),
            _ => Ok("yes"),
        }
    });
    let report = stress()
        .tool(moody, |n| {
            if n % 9 == 0 {
                json!({})
            } else {
                json!({"n": n % 1000})
            }
        })
        .agent(Agent::new("mine", "Is mine.").tools(["moody"]))
        .policy(|_, action| async move {
            match action {
                Action::Tool { arguments, .. } if arguments.ends_with("7}") => {
                    Verdict::Deny("no".into())
                }
                _ => Verdict::Allow,
            }
        })
        .run();
    assert!(report.violations.is_empty(), "{report}");
    let (calls, policy) = (report.tools["moody"], report.policy.unwrap());
    let counts = [
        calls.successes,
        calls.refusals,
        calls.failures,
        calls.panics,
    ];
    assert!(
        counts.iter().all(|it| *it > 0) && counts.iter().sum::<u64>() == calls.calls,
        "{report}"
    );
    assert!(
        report.agents["mine"] > 0 && policy.refusals > 0 && policy.successes > 0,
        "{report}"
    );
}

#[test]
fn it_fails_if_something_of_the_users_was_never_put_to_the_test() {
    let fine = || tool_fn("fine", "Works.", |_, Number { n }| async move { Ok(n) });
    let broken = tool_fn::<(), (), _, _>("broken", "Panics.", |_, ()| async { crash("a bug") });
    let deny_it = |_, action| async move {
        match action {
            Action::Tool { name, .. } if name == "fine" => Verdict::Deny("no".into()),
            _ => Verdict::Allow,
        }
    };
    for (stress, expected) in [
        (
            stress().tool(broken, |_| json!({})),
            "the tool broken only panicked",
        ),
        (
            stress().tool(fine(), |_| json!({"m": 1})),
            "the tool fine never ran",
        ),
        (
            stress().tool(fine(), |_| json!({"n": 1})).policy(deny_it),
            "the tool fine never ran",
        ),
        (
            stress().agent(Agent::new("odd", "Misspelt.").tools(["fnie"])),
            "the agent odd never ran",
        ),
        (
            stress().policy(|_, _| async { crash("a bug") }),
            "the policy only panicked",
        ),
    ] {
        assert_says(&stress.run().violations[0], expected);
    }
}

#[test]
fn a_violation_is_shrunk_to_steps_that_replay_it() {
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    let tool = tool_fn("leak", "Leaks.", move |_, (): ()| {
        std::future::ready(Ok(counted.fetch_add(1, SeqCst)))
    });
    let stress = stress().tool(tool, |_| json!({})).check(move || {
        let leaked = calls.swap(0, SeqCst);
        std::future::ready(if leaked > 0 {
            Err("it leaked".into())
        } else {
            Ok(())
        })
    });
    let violation = stress.run().violations.remove(0);
    let steps = violation.steps.unwrap();
    let lines = Vec::from_iter(steps.lines().filter(|line| line.ends_with(',')));
    assert!(
        (1..=3).contains(&lines.len()) && lines[0].contains("job: "),
        "{steps}"
    );
    assert_says(&steps, &format!("replay({}, &[", violation.seed));

    let replayed = stress.replay(
        violation.seed,
        &[
            Spawn {
                job: 1,
                agent: "any",
                model: Works,
            },
            Pause(2000),
        ],
    );
    assert_eq!(replayed.violations[0].message, "it leaked");
}

/// Each of these once broke an invariant.
#[test]
fn the_shortest_scenarios_of_past_faults_hold() {
    let (agent, job) = ("any", 1);
    let spawn = |model| Spawn { job, agent, model };
    let prompt = |job, model| Prompt { job, agent, model };
    let scenarios: [(u64, &[_]); 5] = [
        (
            49,
            &[spawn(Works), NextGrant(Wide), Kill, Continue, Pause(1000)],
        ),
        (
            94,
            &[
                spawn(Answers),
                Resume {
                    of: 1,
                    job: 2,
                    model: Hangs,
                },
                Kill,
                Cancel(2),
                Continue,
            ],
        ),
        (
            119,
            &[
                prompt(1, Delegates),
                Pause(500),
                Drain(120),
                prompt(2, Answers),
                Continue,
            ],
        ),
        (63, &[prompt(1, Answers), Pause(500), prompt(1, Answers)]),
        (
            55,
            &[spawn(Answers), Pause(500), AbandonJoin { job, polls: 2 }],
        ),
    ];
    for (seed, steps) in scenarios {
        let report = stress().replay(seed, steps);
        assert!(report.violations.is_empty(), "{report}");
    }
}
