//! All that surrounds a machine, as plain data: callers, workers, a semaphore, a store and a clock.
//!
//! It checks each effect as it comes. Whatever can race in the actors happens here in an order that
//! the test chooses.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::worker::Worker;
use crate::protocol::{
    Batch, Bounds, Caller, Code, Committed, Entry, EventKind, Limits, Party, RestartPolicy, Result,
    Setup, StoredSession, SubagentId, Timestamp, session::*,
};

pub const HOST: Caller = Caller {
    id: SubagentId::MAIN,
    party: Party::Model,
    generation: None,
};

pub struct World {
    pub machine: Machine,
    pub now: Timestamp,
    pub workers: BTreeMap<SubagentId, Worker>,
    /// The replies that callers have had. `None` is one that is still to come.
    pub replies: BTreeMap<CallId, Option<Result<Reply>>>,
    last_call: CallId,

    pub slots: usize,
    pub held: BTreeSet<Claim>,
    pub waiting: BTreeSet<(Priority, Claim)>,

    /// The batch that the store has.
    pub writing: Option<Arc<Batch>>,
    /// The batch that it must be given next, since it has not committed that.
    failed: Option<Arc<Batch>>,
    pub has_failed: bool,
    pub stored: StoredSession,
    pub logs: BTreeMap<Uuid, Vec<Entry>>,
    pub committed_steers: Vec<(SubagentId, Arc<str>)>,
    committed_requests: usize,
    requests: usize,
    published: u64,
    pub closed: Option<Result<()>>,
    /// Every effect so far.
    pub trace: Vec<Effect>,
    /// Inputs and effects go through JSON, as they would between machines.
    pub is_remote: bool,
}

impl World {
    pub fn new(slots: usize) -> Self {
        let limits = Limits {
            max_concurrent_subagents: slots,
            max_conversations: 12,
            ..Limits::default()
        };
        let settings = Settings {
            session: "s".parse().unwrap(),
            bounds: Arc::new(Bounds {
                tools: Vec::new(),
                folders: None,
                limits,
                no_project: true,
            }),
            lifted: Vec::new(),
            workspace: None,
            cwd: "/".into(),
            restart: RestartPolicy::default(),
            key_lifetime_ms: 0,
            run_folders: None,
            shares_runs: true,
            is_attended: true,
            max_history_bytes: None,
        };
        Self {
            machine: Machine::open(1, settings, StoredSession::default()),
            now: 1,
            workers: BTreeMap::new(),
            replies: BTreeMap::new(),
            last_call: 0,
            slots,
            held: BTreeSet::new(),
            waiting: BTreeSet::new(),
            writing: None,
            failed: None,
            has_failed: false,
            stored: StoredSession::default(),
            logs: BTreeMap::new(),
            committed_steers: Vec::new(),
            committed_requests: 0,
            requests: 0,
            published: 0,
            closed: None,
            trace: Vec::new(),
            is_remote: false,
        }
    }

    pub fn new_call(&mut self) -> CallId {
        self.last_call += 1;
        self.last_call
    }

    pub fn command(&mut self, caller: Caller, tool_call: Option<u32>, command: Command) -> CallId {
        let id = self.new_call();
        self.replies.insert(id, None);
        self.give(Input::Command(Call {
            id,
            caller,
            tool_call,
            command,
        }));
        id
    }

    pub fn spawn(&mut self, join: Option<SpawnJoin>) -> Command {
        let work = Plan {
            attachments: Vec::new(),
            run: Uuid::from_u128(self.new_call().into()),
            setup: Arc::new(Setup {
                tools: vec!["subagent".into()],
                ..Setup::default()
            }),
            ceiling: None,
            prompt: Some("work".into()),
            system: None,
            notes: Vec::new(),
            past: None,
            fork: None,
        };
        Command::Spawn(Box::new(Spawn {
            label: "label".into(),
            max_records: None,
            keyed: None,
            step: None,
            work: Ok(work),
            join,
        }))
    }

    pub fn give(&mut self, input: Input) {
        if self.closed.is_some() {
            return;
        }
        self.machine.step(self.now, self.carry(input));
        let mut started = Vec::new();
        while let Some(effect) = self.machine.poll_effect() {
            let effect = self.carry(effect);
            self.trace.push(effect.clone());
            if let Effect::Start(launch) = &effect {
                started.push(RunKey::from(&launch.run));
            }
            self.run(effect);
        }
        started
            .into_iter()
            .for_each(|run| self.give(Input::SubagentStarted(run)));
    }

    fn carry<T: Serialize + DeserializeOwned>(&self, value: T) -> T {
        match self.is_remote {
            true => serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap(),
            false => value,
        }
    }

    fn run(&mut self, effect: Effect) {
        match effect {
            Effect::Reply(call, reply) => {
                self.check_reply(&reply);
                let earlier = self.replies.insert(call, Some(reply));
                assert_eq!(earlier, Some(None), "S1: call {call} has one reply");
            }
            Effect::Direct(call, directive) => {
                let waiter = self
                    .workers
                    .iter()
                    .find(|(_, worker)| worker.waits_for == Some(call));
                // One that has crashed or ended since hears nothing.
                if let Some(id) = waiter.map(|(id, _)| *id) {
                    self.check_directive(id, &directive);
                    self.workers.get_mut(&id).unwrap().hear(directive);
                }
            }
            Effect::Start(launch) => {
                let earlier = self
                    .workers
                    .insert(launch.run.subagent, Worker::new(&launch));
                assert!(earlier.is_none(), "a subagent has one generation at a time");
            }
            Effect::StartAgain(id) => assert!(self.workers.contains_key(&id)),
            Effect::Steer(run, number, text) => {
                let is_committed = self
                    .committed_steers
                    .contains(&(run.subagent, text.clone()));
                assert!(
                    is_committed || self.has_failed,
                    "S5: {text} is committed before it is sent"
                );
                self.workers
                    .get_mut(&run.subagent)
                    .map(|it| it.inbox.insert(number, text));
            }
            Effect::Stop(id, deadline) => {
                assert!(deadline <= self.now + GRACE.as_millis() as u64);
                self.workers.get_mut(&id).unwrap().is_told_to_stop = true;
            }
            Effect::Hibernate(_) => unreachable!("nobody here asks"),
            Effect::CloseWorktree(..) => unreachable!("nobody here has a worktree"),
            Effect::Retire(id, _) => {
                assert!(
                    self.workers.remove(&id).unwrap().has_stopped,
                    "S6: {id} has confirmed its stop"
                );
                assert!(
                    self.workers.values().all(|it| it.parent != id),
                    "{id} ends after its children"
                );
            }
            Effect::Claim(claim, priority) => assert!(self.waiting.insert((priority, claim))),
            Effect::Release(claim) => {
                let waited = self.waiting.extract_if(.., |(_, it)| *it == claim).count();
                assert_eq!(
                    waited + usize::from(self.held.remove(&claim)),
                    1,
                    "a claim is given up once"
                );
            }
            Effect::Announce(_, claims) => {
                let (held, waiting): (Vec<_>, Vec<_>) =
                    claims.into_iter().partition(|it| it.is_granted);
                assert_eq!(
                    BTreeSet::from_iter(held.iter().map(|it| it.claim)),
                    self.held
                );
                assert_eq!(
                    BTreeSet::from_iter(waiting.iter().map(|it| (it.priority, it.claim))),
                    self.waiting
                );
            }
            Effect::Commit(batch) => {
                assert_eq!(self.writing, None, "S3: the store has one batch at a time");
                assert_eq!(batch.after, self.stored.seq(), "S3: batches leave no gap");
                assert!(
                    self.failed.take().is_none_or(|it| it == batch),
                    "S3: a failed batch comes again as it was"
                );
                self.writing = Some(batch);
            }
            Effect::Publish(batch) => {
                assert_eq!(
                    (batch.after, batch.last()),
                    (self.published, self.stored.seq()),
                    "S2: events are committed"
                );
                self.published = batch.last();
            }
            Effect::Closed(last_commit) => self.closed = Some(last_commit),
        }
    }

    /// Where the store keeps failing, views are let show a failure that it does not have.
    fn check_reply(&self, reply: &Result<Reply>) {
        match reply {
            Ok(Reply::One(Seen { record, .. })) if !self.has_failed => {
                let stored = self.stored.state.tree.get(record.id);
                let is_removed = stored.is_none() && self.machine.tree.get(record.id).is_none();
                assert!(
                    is_removed
                        || stored
                            .is_some_and(|it| it.latest.has_ended() || !record.latest.has_ended()),
                    "S2: {} is committed",
                    record.id
                );
            }
            Ok(Reply::Many(seq, _)) if !self.has_failed => {
                assert!(*seq <= self.stored.seq(), "S2: a list is committed")
            }
            _ => {}
        }
    }

    fn check_directive(&mut self, id: SubagentId, directive: &Result<Directive>) {
        match directive {
            Ok(Directive::Send(_)) => {
                self.requests += 1;
                assert!(
                    self.requests <= self.committed_requests,
                    "S2: a request is counted first"
                );
            }
            Ok(Directive::Call { .. }) => {
                let worker = &self.workers[&id];
                let is_start = |it: &Entry| matches!(it, Entry::ToolStart { call_id, .. } if *call_id == worker.call_id());
                assert!(
                    self.logs[&worker.run.run].iter().any(is_start),
                    "S2: a tool's start is committed first"
                );
            }
            Ok(Directive::Turn(_)) => {}
            _ => return,
        }
        assert!(
            self.held.iter().any(|claim| claim.subagent == id),
            "S4: {id} works with a slot"
        );
    }

    /// Has the semaphore grant a slot, and says whether it could.
    pub fn grant(&mut self) -> bool {
        let next = (self.held.len() < self.slots)
            .then(|| self.waiting.pop_first())
            .flatten();
        if let Some((_, claim)) = next {
            self.held.insert(claim);
            self.give(Input::Granted(claim));
        }
        next.is_some()
    }

    /// Has the store commit its batch, and says whether it had one.
    pub fn commit(&mut self) -> bool {
        let Some(batch) = self.writing.take() else {
            return false;
        };
        for fact in &batch.facts {
            self.stored.apply(fact).unwrap();
            match &fact.kind {
                EventKind::Requested { .. } => self.committed_requests += 1,
                EventKind::Steered { message, .. } => self
                    .committed_steers
                    .push((fact.subagent_id, message.clone())),
                _ => {}
            }
        }
        for (run, change) in &batch.runs {
            assert!(
                !batch.facts.is_empty(),
                "a batch that is lost can be told by its facts"
            );
            let entries = change.entries.iter().map(|(_, entry)| entry.0.clone());
            self.logs.entry(*run).or_default().extend(entries);
        }
        self.give(Input::Written(Ok(Committed::default())));
        true
    }

    pub fn fail_commit(&mut self) {
        if let Some(batch) = self.writing.take() {
            (self.failed, self.has_failed) = (Some(batch), true);
            self.give(Input::Written(Err(Code::Archive.with("a test"))));
        }
    }

    pub fn restart_archivist(&mut self) {
        self.failed = self.writing.take().or(self.failed.take());
        self.give(Input::ArchivistStarted);
    }

    pub fn pass(&mut self, ms: u64) {
        self.now += ms;
        self.give(Input::Tick);
    }

    /// Commits and grants until neither has anything left to do.
    pub fn serve(&mut self) {
        while self.commit() || self.grant() {}
    }

    /// Lets every worker answer, with no more faults, until nothing is left to happen. Only timers
    /// that are nearly due may fire, since a deadline would end a deadlock unnoticed.
    pub fn come_to_rest(&mut self) {
        while self.closed.is_none() {
            self.serve();
            let ids = Vec::from_iter(self.workers.keys().copied());
            if ids
                .into_iter()
                .filter(|id| Worker::step(self, *id, 0))
                .count()
                == 0
            {
                match self
                    .machine
                    .next_timer()
                    .filter(|due| *due < self.now + 60_000)
                {
                    Some(due) => self.pass(due.saturating_sub(self.now)),
                    None => return,
                }
            }
        }
    }
}
