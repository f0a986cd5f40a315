//! The machine with no runtime: random scenarios in a simulated [world], which checks the numbered
//! invariants, and a few scenarios by hand.

mod worker;
mod world;

use std::collections::BTreeSet;

use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use worker::{ANSWER, CHOICES, DELEGATE, Next, PAUSE, Worker};
use world::{HOST, World};

use super::*;
use crate::protocol::{Caller, Code, Entry, Party, Reason, Status, SubagentId, Wait, WaitFor};

#[derive(Clone, Copy, Debug)]
enum Action {
    Spawn,
    Steer,
    Cancel,
    Join,
    List,
    Abandon,
    Work,
    Grant,
    Commit,
    Pass,
    Crash,
    FailCommits,
    RestartArchivist,
    RestartSemaphore,
}

/// The slots, and each action with two numbers from which to choose on whom it is taken and how.
type Scenario = (usize, Vec<(Action, usize, usize)>);

fn scenarios() -> impl Strategy<Value = Scenario> {
    use Action::*;
    let weights = [
        (Spawn, 12),
        (Steer, 8),
        (Cancel, 2),
        (Join, 6),
        (List, 4),
        (Abandon, 3),
        (Work, 240),
        (Grant, 50),
        (Commit, 80),
        (Pass, 12),
        (Crash, 3),
        (FailCommits, 1),
        (RestartArchivist, 3),
        (RestartSemaphore, 3),
    ];
    let actions = prop::sample::select(
        weights
            .map(|(action, weight)| vec![action; weight])
            .concat(),
    );
    (
        1..4_usize,
        prop::collection::vec((actions, 0..5040_usize, 0..5040_usize), 0..500),
    )
}

fn take(world: &mut World, (action, whom, how): (Action, usize, usize)) {
    let ids = Vec::from_iter(world.workers.keys().copied());
    let id = whom.checked_rem(ids.len()).map(|index| ids[index]);
    match (action, id) {
        (Action::Spawn, _) => _ = spawn(world),
        (Action::List, _) => _ = world.command(HOST, None, Command::List(Listing::All)),
        (Action::Grant, _) => _ = world.grant(),
        (Action::Commit, _) => _ = world.commit(),
        (Action::Pass, _) => world.pass(how as u64 % 300),
        (Action::RestartArchivist, _) => world.restart_archivist(),
        (Action::RestartSemaphore, _) => world.give(Input::SemaphoreStarted),
        (Action::FailCommits, _) => (0..how % 6).for_each(|_| {
            world.fail_commit();
            world.pass(1000);
        }),
        (Action::Abandon, _) => {
            let open = world.replies.iter().filter(|(_, reply)| reply.is_none());
            let open = Vec::from_iter(open.map(|(call, _)| *call));
            whom.checked_rem(open.len())
                .inspect(|index| world.give(Input::Abandon(open[*index])));
        }
        (_, None) => {}
        (Action::Steer, Some(id)) => {
            let message = format!("steer {}", world.new_call());
            world.command(HOST, None, Command::Steer(id, message, Vec::new()));
        }
        (Action::Cancel, Some(id)) => {
            _ = world.command(
                Caller::outside(Party::User),
                None,
                Command::Cancel(vec![id]),
            )
        }
        (Action::Join, Some(id)) => {
            let patience = Patience {
                limit_ms: (how % 2 == 0).then_some(how as u64 % 500),
                ends_at_steer: true,
                ..Patience::default()
            };
            let wait_for = [WaitFor::All, WaitFor::Any][how % 3 / 2];
            world.command(
                HOST,
                None,
                Command::Join(Join {
                    ids: Some(vec![id, ids[0]]),
                    wait_for,
                    patience,
                }),
            );
        }
        // The first that can, from a random one on, so that few of these are wasted.
        (Action::Work, Some(_)) => {
            let mut from_there = ids.iter().cycle().skip(whom % ids.len()).take(ids.len());
            from_there.any(|id| Worker::step(world, *id, how % CHOICES));
        }
        (Action::Crash, Some(id)) => Worker::crash(world, id),
    }
}

fn spawn(world: &mut World) -> CallId {
    let spawn = world.spawn(None);
    world.command(HOST, None, spawn)
}

fn for_scenarios(cases: u32, check: impl Fn(Scenario)) {
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let played = runner.run(&scenarios(), |scenario| {
        check(scenario);
        Ok(())
    });
    played.unwrap_or_else(|failure| panic!("{failure}"));
}

/// Plays each scenario, in which the world checks every effect, and then `check`s what it has come to.
fn after_scenarios(check: impl Fn(World)) {
    for_scenarios(300, |(slots, actions)| {
        let mut world = World::new(slots);
        actions
            .into_iter()
            .for_each(|action| take(&mut world, action));
        check(world);
    });
}

#[test]
fn the_scenarios_reach_deep_trees_every_wait_and_many_ends() {
    let seen = parking_lot::Mutex::new(BTreeSet::new());
    after_scenarios(|world| {
        let tree = &world.machine.tree;
        for record in tree.records() {
            let depth = format!("depth {}", tree.lineage(record.id).count());
            let wait = record.latest.wait.map(|it| format!("{it:?}")[..8].into());
            seen.lock().extend(
                [depth, format!("{:?}", record.latest.reason())]
                    .into_iter()
                    .chain(wait),
            );
        }
    });
    for wanted in [
        "depth 4",
        "Children",
        "Provider",
        "Some(Requested)",
        "Some(ParentEnded)",
        "Some(Archive)",
    ] {
        assert!(seen.lock().contains(wanted), "{wanted}");
    }
}

#[test]
fn any_tree_comes_to_rest_with_every_call_answered_and_every_slot_free() {
    after_scenarios(|mut world| {
        world.come_to_rest();
        assert_eq!(world.workers.len(), 0, "S4: nothing deadlocks");
        assert!(
            world.replies.values().all(Option::is_some),
            "S1: every call has its reply"
        );
        assert_eq!((world.held.len(), world.waiting.len()), (0, 0));
        assert_eq!(
            world.stored.state.tree, world.machine.tree,
            "the facts are all that a replay needs"
        );
    });
}

#[test]
fn whoever_only_waits_has_no_slot_and_no_running_clock() {
    after_scenarios(|world| {
        let is_open = |call: &CallId| world.replies[call].is_none();
        for (id, worker) in &world.workers {
            let latest = &world.machine.record(*id).latest;
            let has_answered = worker.next == Next::Conclude && worker.waits_for.is_some();
            let is_joining = matches!(&worker.next, Next::FinishCall(Some(call)) if is_open(call) && latest.wait.is_some());
            if latest.goes_on() && (has_answered || is_joining) {
                assert!(world.held.iter().all(|claim| claim.subagent != *id));
                assert_eq!(
                    (latest.wait, latest.effort.working_since),
                    (Some(Wait::Children), None)
                );
            }
        }
    });
}

#[test]
fn at_any_commit_a_steer_is_in_the_history_once_or_is_still_waiting() {
    after_scenarios(|world| {
        for (id, steer) in &world.committed_steers {
            let Some(latest) = world.stored.state.tree.get(*id).map(|it| &it.latest) else {
                continue;
            };
            let logged = world.logs[&latest.run.run]
                .iter()
                .filter(|it| **it == Entry::user(steer.clone()));
            assert_eq!(
                logged.count() + usize::from(latest.steers.contains(steer)),
                1,
                "S5: {steer}"
            );
        }
    });
}

#[test]
fn a_drain_lets_each_turn_finish_begins_none_and_then_closes_with_all_committed() {
    after_scenarios(|mut world| {
        world.serve();
        let is_mid_turn =
            |worker: &Worker| matches!(worker.next, Next::Reply) && !worker.is_told_to_stop;
        let mid_turn = Vec::from_iter(
            world
                .workers
                .iter()
                .filter(|it| is_mid_turn(it.1))
                .map(|it| *it.0),
        );
        let before = world.trace.len();
        world.give(Input::Close {
            drain_ms: Some(10_000),
        });
        assert!(mid_turn.iter().all(|id| !world.workers[id].is_told_to_stop));
        world.come_to_rest();

        let begins_turn =
            |effect: &Effect| matches!(effect, Effect::Direct(_, Ok(Directive::Turn(_))));
        assert!(!world.trace[before..].iter().any(begins_turn));
        assert_eq!((&world.closed, world.workers.len()), (&Some(Ok(())), 0));
        assert_eq!(world.stored.state.tree, world.machine.tree);
        assert!(mid_turn.iter().all(|id| {
            world
                .machine
                .tree
                .get(*id)
                .is_none_or(|it| it.latest.preview.is_some())
        }));
    });
}

#[test]
fn inputs_and_effects_mean_the_same_after_a_trip_through_json() {
    for_scenarios(40, |(slots, actions)| {
        let [near, far] = [false, true].map(|is_remote| {
            let mut world = World::new(slots);
            world.is_remote = is_remote;
            actions.iter().for_each(|action| take(&mut world, *action));
            serde_json::to_string(&world.trace).unwrap()
        });
        assert!(near == far);
    });
}

/// Has `id` work until it has sent a request, and then has its model do as `choice` says.
fn take_turn(world: &mut World, id: u32, choice: usize) {
    let id = SubagentId(id);
    while world.workers[&id].next != Next::Reply {
        world.serve();
        assert!(
            world.workers[&id].next == Next::Reply || Worker::step(world, id, choice),
            "{id} is stuck"
        );
    }
    let is_in_turn = |it: &Worker| !matches!(it.next, Next::BeginTurn(_) | Next::Request);
    while world.workers.get(&id).is_some_and(is_in_turn) && Worker::step(world, id, choice) {
        world.serve();
    }
}

fn holders(world: &World) -> Vec<u32> {
    world.held.iter().map(|claim| claim.subagent.0).collect()
}

#[test]
fn a_parent_whose_child_has_ended_gets_the_slot_ahead_of_new_work() {
    let mut world = World::new(1);
    spawn(&mut world);
    take_turn(&mut world, 1, DELEGATE);
    spawn(&mut world);
    assert_eq!(holders(&world), [2]);
    take_turn(&mut world, 2, ANSWER);
    assert_eq!(holders(&world), [1]);
}

#[test]
fn a_providers_pause_frees_the_slot_and_is_on_record() {
    let mut world = World::new(1);
    (0..2).for_each(|_| _ = spawn(&mut world));
    take_turn(&mut world, 1, PAUSE);
    let until = world.now + 10;
    world.pass(2);
    world.serve();
    let stored = world.stored.state.tree.get(SubagentId(1)).unwrap();
    assert_eq!(
        (holders(&world), stored.latest.wait),
        (vec![2], Some(Wait::Provider { until }))
    );
}

#[test]
fn a_stop_waits_for_no_commit_and_its_reply_does() {
    let mut world = World::new(1);
    spawn(&mut world);
    let id = SubagentId(1);
    let cancel = world.command(HOST, None, Command::Cancel(vec![id]));
    assert!(Worker::step(&mut world, id, ANSWER) && world.workers.is_empty());
    let Some(Ok(Reply::Joined(Waited { seen, .. }))) = world.replies[&cancel].clone() else {
        panic!("the cancel has seen the end");
    };
    let run = seen[0].as_ref().unwrap().record.latest.run.clone();
    let collect = world.command(HOST, None, Command::Collect(vec![run]));
    assert_eq!((&world.replies[&collect], world.stored.seq()), (&None, 0));
    world.serve();
    assert_eq!(world.replies[&collect], Some(Ok(Reply::Collected(true))));
    assert_eq!(
        world.stored.state.tree.get(id).unwrap().latest.status(),
        Status::Cancelled
    );
}

#[test]
fn a_commit_fails_nobody_until_its_fourth_try_and_is_never_dropped() {
    let mut world = World::new(1);
    let call = spawn(&mut world);
    for _ in 0..4 {
        assert_eq!(world.replies[&call], None);
        world.fail_commit();
        world.pass(1000);
    }
    assert_eq!(
        world.replies[&call].clone().unwrap().unwrap_err().code,
        Code::Archive
    );
    world.come_to_rest();
    assert_eq!(
        world
            .stored
            .state
            .tree
            .get(SubagentId(1))
            .unwrap()
            .latest
            .reason(),
        Some(Reason::Archive)
    );
}

#[test]
fn a_session_whose_writer_is_fenced_off_closes_at_once() {
    let mut world = World::new(1);
    spawn(&mut world);
    let fenced = Code::Locked.with("a test");
    world.give(Input::Written(Err(fenced.clone())));
    assert_eq!(world.closed, Some(Err(fenced)));
}
