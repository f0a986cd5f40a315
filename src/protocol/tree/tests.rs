//! Random sequences of requests against the rules, with no runtime.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::*;
use crate::protocol::{
    Caller, CompletionNotify, Estimate, EventKind, Fact, Keyed, Limits, NoticeKind, Party, Reason,
    RestartPolicy, Result, RunId, SUBAGENT_TOOL, Saved, Setup, Snapshot, Status, SubagentId,
    Timestamp, Usage,
};

const MAIN: SubagentId = SubagentId::MAIN;

#[derive(Clone, Copy, Debug)]
enum Action {
    // What callers ask for.
    Spawn,
    Resume,
    PromptMain,
    Steer,
    Cancel,
    Collect,
    Inspect,
    TakeNotices,
    Remove,
    CarryOn,
    // What generations do.
    Turn,
    Answer,
    Wait,
    Crash,
    Fail,
    Finish,
    // What befalls a session.
    ShutDown,
    Reopen,
}

/// An action, and numbers from which to choose who takes it, on whom and how.
#[derive(Clone, Copy, Debug)]
struct Operation {
    action: Action,
    caller: usize,
    target: usize,
    variant: usize,
}

fn scenarios() -> impl Strategy<Value = (Limits, Vec<Operation>)> {
    use Action::*;
    let weights = [
        (Spawn, 12),
        (Resume, 8),
        (PromptMain, 2),
        (Steer, 5),
        (Cancel, 2),
        (Collect, 10),
        (Inspect, 2),
        (TakeNotices, 2),
        (Remove, 4),
        (CarryOn, 4),
        (Turn, 10),
        (Answer, 8),
        (Wait, 2),
        (Crash, 2),
        (Fail, 2),
        (Finish, 16),
        (ShutDown, 1),
        (Reopen, 1),
    ];
    let actions = weights.map(|(action, weight)| vec![action; weight]);
    let number = || 0..5040_usize;
    let operation = (
        prop::sample::select(actions.concat()),
        number(),
        number(),
        number(),
    );
    let operation = operation.prop_map(|(action, caller, target, variant)| Operation {
        action,
        caller,
        target,
        variant,
    });
    let modes = [
        CompletionNotify::Auto,
        CompletionNotify::Steer,
        CompletionNotify::None,
    ];
    let limits = (4..16_usize, 2..6_usize, 1..6_u32, 2..12_u64, 0..modes.len());
    let limits = limits.prop_map(move |(records, depth, turns, requests, mode)| Limits {
        max_conversations: records,
        max_depth: depth,
        max_turns: turns,
        max_requests: requests,
        completion_notify: modes[mode],
        ..Limits::default()
    });
    (limits, prop::collection::vec(operation, 0..200))
}

/// A session's rules, called as its machine calls them.
#[derive(Default)]
struct Session {
    tree: Tree,
    limits: Limits,
    now: Timestamp,
    events: Vec<Fact>,
    /// Each `finished` notice so far, and to whom it went.
    told: Vec<(SubagentId, u32, Party)>,
}

impl Session {
    fn pick(&self, number: usize, wanted: impl Fn(&Record) -> bool) -> Option<Arc<Record>> {
        let records: Vec<_> = self.tree.records().filter(|it| wanted(it)).collect();
        Some(Arc::clone(records[number.checked_rem(records.len())?]))
    }

    /// Mostly someone who has a right to act on `target`, and sometimes anyone.
    fn caller(&self, number: usize, target: Option<&Record>) -> Caller {
        let inside = match target.filter(|_| !number.is_multiple_of(5)) {
            Some(target) => self.tree.get(target.parent).cloned(),
            None => self.pick(number / 7, |_| true),
        };
        let from_outside = |it: &Arc<Record>| it.id == MAIN && number.is_multiple_of(3);
        match inside.filter(|it| !from_outside(it) && !number.is_multiple_of(7)) {
            Some(record) => Caller::inside(record.id, record.latest.number),
            None => Caller::outside([Party::Model, Party::User][number % 2]),
        }
    }

    fn take(&mut self, operation: Operation) -> Result<()> {
        use Action::*;
        let Operation {
            action, variant, ..
        } = operation;
        let cut_off: Vec<_> = self.tree.cut_off().map(|record| record.id).collect();
        let target = self.pick(operation.target, |record| match action {
            Turn | Answer | Wait | Fail => record.latest.goes_on(),
            Finish => self.tree.can_finish(record.id),
            CarryOn => cut_off.contains(&record.id) && record.history.exists(),
            Spawn | PromptMain | TakeNotices | ShutDown | Reopen => false,
            _ => true,
        });
        let newest = self.tree.records().rfind(|record| record.latest.goes_on());
        let caller = match newest.filter(|_| matches!(action, Spawn) && variant % 2 == 1) {
            Some(record) => Caller::inside(record.id, record.latest.number),
            None => self.caller(operation.caller, target.as_deref()),
        };
        self.now += variant as u64 % 300;
        let text = if variant.is_multiple_of(16) {
            " "
        } else {
            "text"
        };
        let next = Followup {
            workspace: None,
            bounds: None,
            ceiling: None,
            keyed: None,
            session: &"session".parse().unwrap(),
            run: Uuid::from_u128(self.tree.seq().into()),
            prompt: text,
            setup: Arc::new(Setup {
                tools: vec![SUBAGENT_TOOL.into()],
                ..Setup::default()
            }),
        };
        let mut rules = Rules {
            tree: &mut self.tree,
            limits: &self.limits,
            now: self.now,
            facts: &mut self.events,
        };
        let mut notices = Vec::new();
        let id = target.as_ref().map_or(MAIN, |record| record.id);
        match (action, target.as_ref().map(|record| &record.latest)) {
            (Spawn, _) => {
                let keyed = Keyed {
                    key: format!("key {variant}").into(),
                    task: 1,
                };
                let keyed = Some(keyed).filter(|it| rules.tree.keys.find(it) == Ok(None));
                let new = NewSubagent {
                    skips_parent: false,
                    step: None,
                    inherited: None,
                    label: "label",
                    max_records: usize::MAX,
                    awaited: None,
                    first: Followup { keyed, ..next },
                };
                rules.spawn(caller, new)?;
            }
            (PromptMain, _) => rules.prompt_main(next)?,
            (TakeNotices, _) => notices = rules.take_notices(caller, true),
            (ShutDown, _) => rules.shut_down("a test"),
            (Reopen, _) => rules.interrupt(Saved::Log),
            (_, None) => {}
            (Resume, _) => rules.resume(caller, id, next)?,
            (CarryOn, _) => rules.continue_work(id, next)?,
            (Steer, _) => rules.steer(caller, id, text)?,
            (Cancel, _) => rules.cancel(caller, id)?,
            (Remove, _) => drop(rules.remove(caller, id)?),
            (Collect, Some(latest)) => {
                rules.tree.find(caller, id, Access::Own)?;
                rules.collect(caller, &latest.run);
            }
            (Inspect, Some(latest)) => rules.make_aware(caller, &latest.run),
            (Turn, _) => {
                rules.work(id);
                if let Some(delivery) = rules.begin_turn(id, variant.is_multiple_of(2), true, 0) {
                    rules.request(id, true, Estimate(1, 0.0)).unwrap();
                    notices = delivery.notices;
                    let usage = Usage {
                        input: variant as u64,
                        cost: variant as f64 / 7e5,
                        ..Usage::default()
                    };
                    rules.emit(id, EventKind::Used { usage });
                }
            }
            (Answer, _) => {
                rules.say(id, text, false);
                if rules.tree.at_answer(id, rules.limits, rules.now) == AtAnswer::Finish {
                    rules.complete(id);
                }
            }
            (Wait, _) => rules.wait(id, Some(crate::protocol::Wait::Children)),
            (Crash, _) => {
                let policy = RestartPolicy {
                    max_restarts: 1,
                    ..RestartPolicy::default()
                };
                rules.crashed(id, "a test", &policy);
            }
            (Fail, _) => {
                let reason = [Reason::Deadline, Reason::Archive][variant % 2];
                rules.end(id, reason.because("a test"));
            }
            (Finish, Some(latest)) => {
                rules.finish(id, latest.outcome.clone().unwrap(), Saved::Checkpoint);
            }
        }
        let party = if matches!(action, Turn) {
            Party::Model
        } else {
            caller.party
        };
        let finished = notices.iter().filter(|it| it.kind == NoticeKind::Finished);
        self.told
            .extend(finished.map(|it| (it.subagent_id, it.generation, party)));
        Ok(())
    }

    /// Cancels everything, and lets it end.
    fn wind_up(&mut self) {
        let finishes = [Action::Finish; 20];
        for action in [Action::ShutDown].into_iter().chain(finishes) {
            let (caller, target, variant) = (0, 0, 1);
            self.take(Operation {
                action,
                caller,
                target,
                variant,
            })
            .unwrap();
        }
    }
}

/// Plays seeded scenarios to their end. `each_step` also gets the tree before and the answer.
fn play(each_step: impl Fn(&Session, &Tree, Result<()>), at_end: impl Fn(&Session)) {
    let mut runner = TestRunner::new(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let played = runner.run(&scenarios(), |(limits, operations)| {
        let mut session = Session {
            limits,
            ..Session::default()
        };
        for operation in operations {
            let before = session.tree.clone();
            let answer = session.take(operation);
            each_step(&session, &before, answer);
        }
        session.wind_up();
        at_end(&session);
        Ok(())
    });
    played.unwrap_or_else(|failure| panic!("{failure}"));
}

fn after_each_step(check: impl Fn(&Session)) {
    play(|session, _, _| check(session), &check);
}

fn at_the_end(check: impl Fn(&Session)) {
    play(|_, _, _| (), check);
}

fn through_json<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

#[test]
fn the_scenarios_reach_deep_trees_follow_ups_and_every_end() {
    let seen = parking_lot::Mutex::new(HashSet::new());
    after_each_step(|Session { tree, .. }| {
        for record in tree.records() {
            let (depth, latest) = (tree.lineage(record.id).count(), &record.latest);
            seen.lock().insert((depth, latest.number, latest.status()));
        }
    });
    for status in [
        Status::Completed,
        Status::Failed,
        Status::Cancelled,
        Status::Stopped,
    ] {
        assert!(seen.lock().contains(&(4, 1, status)), "deep and {status}");
        assert!(seen.lock().contains(&(1, 2, status)), "again and {status}");
    }
    assert!(seen.lock().contains(&(2, 2, Status::Queued)));
}

#[test]
fn each_generation_gets_one_ending_and_then_one_ended() {
    at_the_end(|session| {
        let mut lives = HashMap::<_, String>::new();
        for event in &session.events {
            *lives
                .entry((event.subagent_id, event.generation))
                .or_default() += match event.kind {
                EventKind::Spawned { .. } | EventKind::Resumed { .. } => "begun ",
                EventKind::Ending { .. } => "ending ",
                EventKind::Ended { .. } => "ended",
                _ => "",
            };
        }
        for life in lives.values() {
            assert_eq!(life, "begun ending ended");
        }
    });
}

#[test]
fn parents_come_first_and_only_the_ended_have_receipts() {
    after_each_step(|Session { tree, .. }| {
        for record in tree.records() {
            assert!(record.id == MAIN || record.parent < record.id);
            assert!(record.parent == MAIN || tree.get(record.parent).is_some());
            assert!(record.latest.has_ended() || record.latest.receipts.is_empty());
        }
    });
}

#[test]
fn no_limit_is_ever_passed() {
    after_each_step(|Session { tree, limits, .. }| {
        assert!(tree.len() <= limits.max_conversations);
        for record in tree.records() {
            assert!(tree.lineage(record.id).count() <= limits.max_depth);
            assert!(record.latest.turns <= limits.max_turns);
            assert!(record.latest.spent.requests <= limits.max_requests);
        }
    });
}

#[test]
fn completed_work_has_text_and_has_seen_every_steer() {
    after_each_step(|session| {
        for latest in session.tree.records().map(|record| &record.latest) {
            if latest.status() == Status::Completed {
                assert!(latest.preview.is_some() && latest.steers.is_empty());
            }
        }
    });
}

#[test]
fn nobody_hears_twice_of_one_end() {
    at_the_end(|Session { told, .. }| {
        for (index, notice) in told.iter().enumerate() {
            assert!(!told[..index].contains(notice), "{notice:?}");
        }
    });
}

#[test]
fn a_refused_call_emits_nothing() {
    play(
        |session, before, answer| {
            assert_eq!(session.events.len() as u64, session.tree.seq());
            if answer.is_err() {
                assert_eq!(&session.tree, before);
            }
        },
        |_| (),
    );
}

#[test]
fn a_receipt_for_a_generation_that_was_replaced_is_not_set() {
    at_the_end(|session| {
        let (mut tree, mut events) = (session.tree.clone(), Vec::new());
        let mut rules = Rules {
            tree: &mut tree,
            limits: &session.limits,
            now: session.now,
            facts: &mut events,
        };
        let is_latest = |run: &RunId| session.tree.records().any(|it| it.latest.run == *run);
        for event in &session.events {
            if let EventKind::Spawned { start, .. } = &event.kind
                && !is_latest(&start.run)
            {
                rules.collect(Caller::outside(Party::User), &start.run);
            }
        }
        assert_eq!(events, []);
    });
}

#[test]
fn replaying_the_events_gives_the_same_tree_at_each_step() {
    play(
        |session, before, _| {
            let mut replayed = before.clone();
            for event in &session.events[before.seq() as usize..] {
                assert!(replayed.admits(event));
                assert_eq!(&through_json(event), event);
                replayed.apply(event);
            }
            assert_eq!(replayed, session.tree);
        },
        |_| (),
    );
}

#[test]
fn a_snapshot_keeps_all_but_the_clocks_of_active_work() {
    play(
        |session, _, _| {
            if !session.now.is_multiple_of(20) {
                return;
            }
            let mut expected = session.tree.clone();
            let snapshot = through_json(&Snapshot::new(expected.clone(), Default::default()));
            for record in expected.records.values_mut() {
                Arc::make_mut(record).latest.live = Default::default();
            }
            assert_eq!(snapshot.tree, expected);
        },
        |session| assert_eq!(through_json(&session.tree), session.tree),
    );
}

#[test]
fn what_depends_on_an_ending_generation_is_ending_and_ends_first() {
    play(
        |Session { tree, .. }, before, _| {
            for record in tree.records().filter(|record| !record.latest.goes_on()) {
                let id = record.id;
                let was_active = before.get(id).is_some_and(|it| !it.latest.has_ended());
                match record.latest.has_ended() {
                    // The main agent's children are continued before it is.
                    true if id == MAIN && !was_active => {}
                    true => assert_eq!(tree.dependents(id).count(), 0),
                    false => assert!(tree.dependents(id).all(|it| !it.latest.goes_on())),
                }
            }
        },
        |session| assert!(session.tree.records().all(|it| it.latest.has_ended())),
    );
}
