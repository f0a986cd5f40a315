//! `kill -9` of the real program at random moments.
//!
//! A moment is a random number of lines of output, with several requests always under way. Each
//! session lives through ten kills, and after each the archive must agree with all that was said.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use fastrand::Rng;
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
    process::Signal,
};
use serde_json::{Value, json};
use subagent::{
    Archive, ArchivedSession, Message, Reason,
    testkit::{Scene, ScriptedModel, Step},
};

use crate::{
    common::{Rpc, World, signal},
    rig::*,
};

const SESSIONS: u64 = 20;
const KILLS_PER_SESSION: usize = 10;
const CALLS_AT_ONCE: usize = 3;

/// A model that takes up to three steps after a task, and never asks for the same effect twice.
fn model(seed: u64) -> ScriptedModel {
    let replies = AtomicU64::new(0);
    ScriptedModel::with(move |scene: &Scene| {
        let reply = replies.fetch_add(1, Relaxed);
        let mut rng = Rng::with_seed(seed << 32 | reply);
        let is_task =
            |message: &Message| matches!(message, Message::User(text) if text.starts_with("task"));
        let recent = scene
            .messages
            .iter()
            .rev()
            .take_while(|message| !is_task(message));
        let steps = recent
            .filter(|message| matches!(***message, Message::Assistant(_)))
            .count();
        // Whatever a command leaves behind holds the FIFO open.
        let bash = |part| json!({"command": format!("exec 3<>alive; echo effect-{reply}{part} >>effects; sleep 600 &")});
        let leads = scene.tools.iter().any(|tool| tool == "subagent");
        match (steps, leads) {
            (0, true) => Step::spawn([(["worker", "worker", "lead"][rng.usize(..3)], "task")]),
            (1, true) => Step::join(),
            (0..3, false) if rng.u8(..4) == 0 => {
                Step::call("bash", bash("a")).and_call("bash", bash("b"))
            }
            (0..3, false) if rng.bool() => Step::call("bash", bash("a")),
            _ => Step::text(format!(
                "answer-{reply} {}",
                "x".repeat(rng.usize(..2) * 3000)
            )),
        }
    })
}

/// What the program has told its client.
#[derive(Default)]
struct Told {
    events: Vec<Value>,
    /// The last item about each subagent that nobody has asked to remove.
    items: BTreeMap<String, Value>,
    removed: BTreeSet<String>,
    /// Each accepted steer and its target.
    steers: Vec<(String, String)>,
    /// The steers that were seen to be undelivered.
    reported: BTreeSet<String>,
    /// How often each kind of thing has happened, so that the test cannot pass by doing nothing.
    counts: BTreeMap<String, usize>,
}

impl Told {
    fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// A request that makes sense, about no subagent that another call under way is about.
    fn request(&mut self, rng: &mut Rng, under_way: &BTreeMap<u64, Call>) -> Call {
        let is_free = |id: &&String| under_way.values().all(|call| call.target != **id);
        let free: Vec<_> = self.items.keys().filter(is_free).cloned().collect();
        let wants_more = free.len() < 3 && rng.u8(..3) == 0;
        let Some(target) = rng.choice(free).filter(|_| !wants_more) else {
            let agent = ["worker", "lead"][rng.usize(..2)];
            let spawns = [json!({"agent": agent, "label": agent, "prompt": "task"})];
            let params = json!({"action": "spawn", "spawns": spawns});
            return Call {
                target: String::new(),
                params,
            };
        };
        let (ids, message) = ([&target], format!("steer-{:016x}", rng.u64(..)));
        let params = match (self.items[&target]["collected"] == true, rng.u8(..10)) {
            (true, 0..6) => {
                json!({"action": "resume", "resumes": [{"subagentId": target, "prompt": "task again"}]})
            }
            (true, _) => {
                self.items.remove(&target);
                json!({"action": "remove", "subagentIds": ids})
            }
            (false, 0..5) => {
                json!({"action": "steer", "messages": [{"subagentId": target, "message": message}]})
            }
            (false, 5) => json!({"action": "cancel", "subagentIds": ids}),
            (false, _) => json!({"action": "join", "subagentIds": ids}),
        };
        Call { target, params }
    }

    fn hear(&mut self, message: Value, under_way: &mut BTreeMap<u64, Call>) {
        if message["method"] == "event" {
            return self.events.push(message["params"].clone());
        }
        let Call { params, .. } = under_way.remove(&message["id"].as_u64().unwrap()).unwrap();
        let item = &message["result"]["results"][0];
        if item["ok"] != true {
            let expected = ["not_running", "busy", "active", "not_collected"];
            assert!(
                expected.iter().any(|code| item["code"] == *code),
                "{params}: {message}"
            );
            // What is known of it is out of date.
            let known = self.items.get_mut(item["subagentId"].as_str().unwrap());
            return known
                .into_iter()
                .for_each(|known| known["collected"] = false.into());
        }
        let (id, action) = (text(&item["subagentId"]), text(&params["action"]));
        let undelivered = item["undelivered"].as_array().into_iter().flatten();
        self.reported.extend(undelivered.map(text));
        if action == "steer" {
            self.steers
                .push((text(&params["messages"][0]["message"]), id.clone()));
        }
        match &*action {
            "remove" => drop(self.removed.insert(id)),
            _ => drop(self.items.insert(id, item.clone())),
        }
        self.count(action);
    }

    fn check(&mut self, archived: &ArchivedSession, journal: &[Value]) {
        for event in &self.events {
            assert_eq!(&journal[event["seq"].as_u64().unwrap() as usize], event);
        }
        let tree = archived.tree();
        let find = |id: &str| tree.iter().find(|info| info.id.to_string() == id);
        assert!(self.removed.iter().all(|id| find(id).is_none()));
        for (id, item) in &self.items {
            let info = find(id).unwrap_or_else(|| panic!("lost: {item}"));
            let generation = item["generation"].as_u64().unwrap();
            assert!(u64::from(info.generation) >= generation, "{item}");
            if u64::from(info.generation) == generation && item["collected"] == true {
                assert_eq!(item["status"], json!(info.status));
                assert!(
                    item.get("output")
                        .is_none_or(|output| *output == json!(archived.output(info.id).unwrap()))
                );
            }
        }

        let mut counts = Vec::new();
        for info in &tree {
            let history = json!(archived.transcript(info.id).unwrap()).to_string();
            self.reported
                .extend(info.undelivered.iter().map(|steer| steer.to_string()));
            for (steer, _) in self
                .steers
                .iter()
                .filter(|(_, id)| *id == info.id.to_string())
            {
                let delivered = history.matches(steer).count();
                let waits = info
                    .undelivered
                    .iter()
                    .filter(|other| ***other == *steer)
                    .count();
                let accounted_for = delivered + waits == 1
                    || delivered + waits == 0 && self.reported.contains(steer);
                assert!(
                    accounted_for,
                    "{steer}: {delivered} times in {history}, and {info:?}"
                );
                counts.push(if delivered == 1 {
                    "delivered"
                } else {
                    "undelivered"
                });
            }
            if info.reason == Some(Reason::Interrupted) {
                counts.push(if info.depth > 1 {
                    "interrupted child"
                } else {
                    "interrupted"
                });
            }
        }
        counts.into_iter().for_each(|what| self.count(what));
    }
}

struct Call {
    target: String,
    params: Value,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn has_no_reader(fifo: &Path) -> bool {
    let opened = rustix::fs::open(
        fifo,
        OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    );
    opened.err() == Some(Errno::NXIO)
}

async fn make_fifo(path: &Path) {
    let made = tokio::process::Command::new("mkfifo").arg(path).status();
    assert!(made.await.unwrap().success());
}

/// Keeps the program busy until the moment comes, and kills it.
async fn live_and_die(mut rpc: Rpc, told: &mut Told, rng: &mut Rng) {
    let state = rpc.call("subscribe", json!({})).await;
    let is_there = |id| {
        state["subagents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["subagentId"] == id)
    };
    assert!(told.items.keys().all(|id| is_there(id.as_str())), "{state}");
    let mut under_way = BTreeMap::new();
    for _ in 0..rng.usize(1..120) {
        while under_way.len() < CALLS_AT_ONCE {
            let call = told.request(rng, &under_way);
            under_way.insert(rpc.send("subagent", call.params.clone()).await, call);
        }
        told.hear(rpc.next(|_| true).await, &mut under_way);
    }
    signal(&rpc.child, Signal::KILL);
    // What it had written counts as told, though it was not yet read.
    for message in rpc.finish().await.1 {
        told.hear(message, &mut under_way);
    }
}

async fn one_session(seed: u64) -> BTreeMap<String, usize> {
    let (world, mut rng, mut told) = (
        World::with(model(seed)).await,
        Rng::with_seed(seed),
        Told::default(),
    );
    let (archive, alive) = (Archive::new(&world.storage), world.workspace.join("alive"));
    make_fifo(&alive).await;
    for _ in 0..KILLS_PER_SESSION {
        let flags = [
            "--session=s",
            "--tools=all",
            "--set=runtime.maxConversations=1000",
            "--continue",
        ];
        live_and_die(world.rpc(&flags[..rng.usize(3..=4)]), &mut told, &mut rng).await;
        until(|| has_no_reader(&alive)).await;
        // A child between fork and exec holds the lock for a moment longer.
        let read = || archive.session(&"s".parse().unwrap()).unwrap();
        let mut archived = read();
        if archived.is_open() {
            until(|| !read().is_open()).await;
            archived = read();
        }
        told.check(&archived, &events_in(world.storage.join("s/journal.jsonl")));
    }

    let logs = contents(&world.storage)
        .into_iter()
        .filter(|(path, _)| path.ends_with("events.jsonl"));
    let logs = String::from_utf8(logs.flat_map(|(_, bytes)| bytes).collect()).unwrap();
    let (effects, mut seen) = (
        fs::read_to_string(world.workspace.join("effects")).unwrap_or_default(),
        BTreeSet::new(),
    );
    for effect in effects.lines() {
        assert!(seen.insert(effect), "seed {seed}: {effect} happened twice");
        assert!(logs.contains(effect), "seed {seed}: {effect} is in no log");
        told.count("effect");
    }
    let log = world.model.log();
    assert_eq!(log.rejected, [""; 0], "seed {seed}");
    if log.requests.iter().any(|scene| {
        scene
            .results()
            .any(|result| result.contains("outcome unknown"))
    }) {
        told.count("outcome unknown");
    }
    told.counts
}

#[tokio::test]
async fn two_hundred_kills_lose_nothing_repeat_no_tool_and_poison_no_history() {
    let mut counts = BTreeMap::<_, usize>::new();
    for seed in 0..SESSIONS {
        println!("seed {seed}");
        for (what, count) in one_session(seed).await {
            *counts.entry(what).or_default() += count;
        }
    }
    println!("{counts:?}");
    let everything = [
        "cancel",
        "delivered",
        "effect",
        "interrupted",
        "interrupted child",
        "join",
        "outcome unknown",
        "remove",
        "resume",
        "spawn",
        "steer",
        "undelivered",
    ];
    assert_eq!(Vec::from_iter(counts.keys()), everything);
}

#[tokio::test]
async fn no_command_or_job_of_one_outlives_a_killed_supervisor() {
    let world = World::new().await;
    let alive = world.workspace.join("alive");
    make_fifo(&alive).await;
    let command = "exec 3<>alive; trap '' HUP TERM; (sleep 600 &); touch began; sleep 600";
    let mut rpc = world.rpc(&["--tools=all"]);
    let prompt = subagent::testkit::script([Step::call("bash", json!({"command": command}))]);
    rpc.spawn("worker", &prompt).await;
    until(|| world.workspace.join("began").exists()).await;
    assert!(!has_no_reader(&alive));

    rpc.kill().await;
    until(|| has_no_reader(&alive)).await;
}
