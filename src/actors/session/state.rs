//! A session's state, and the frame of each step.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem::take,
    sync::Arc,
    time::Duration,
};

use ractor::ActorRef;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Span;

use super::{
    SessionRef, Step,
    active::Active,
    awaited::RoomQueues,
    deadlines::Deadlines,
    join::Joins,
    keys::ReportsInMemory,
    outbox::{Outbox, Waiter},
    receipts::Unconfirmed,
    whole::Mode,
};
use crate::{
    actors::{
        archivist::Desk, children::Children, environment::Environment, job::Job, seats::Presence,
        semaphore::Lane, subagent::Message,
    },
    config::Definitions,
    protocol::{
        Bounds, Entry, Event, EventKind, Generation, Inline, Limits, Reason, Record, Result, Rules,
        Snapshot, SubagentId, Timestamp, Tree,
    },
    store::{Lease, Written},
};

/// How soon a journal that could not be written is tried again.
const JOURNAL_RETRY: Duration = Duration::from_secs(1);

/// What a session begins with: its journal replayed, and what was active there interrupted.
pub struct Opening {
    pub env: Environment,
    pub state: Snapshot,
    /// The events of the recovery, which `state` holds already and the journal does not.
    pub recovery: Vec<Event>,
    pub desk: Option<Arc<Desk>>,
    pub journal_events: usize,
    pub leases: Vec<Lease>,
    pub presence: Arc<Presence>,
    pub span: Span,
}

pub struct State {
    pub me: SessionRef,
    pub tree: Tree,
    pub limits: Limits,
    pub(super) now: Timestamp,
    pub(super) inline: Inline,
    pub(super) active: BTreeMap<SubagentId, Box<Active>>,
    /// Those between the beginning of a turn and its end, whom a drain waits for.
    pub(super) in_turn: BTreeSet<SubagentId>,
    pub(super) joins: Joins,
    pub(super) room_queues: RoomQueues,
    pub(super) reports: ReportsInMemory,
    pub(super) unconfirmed: Unconfirmed,
    /// What the session allows now.
    pub bounds: Arc<Bounds>,
    /// The host has asked to continue all that was cut off.
    pub has_continued: bool,
    pub(super) deadlines: Deadlines,
    pub(super) lane: Arc<Lane>,
    pub(super) children: Children,
    /// Top-level generations whose actors the handler is to start.
    pub(super) to_start: Vec<Arc<Job>>,
    pub(super) mode: Mode,
    pub(super) outbox: Outbox,
    /// On the folders of other sessions whose runs it refers to.
    pub(super) leases: Vec<Lease>,
    pub(super) span: Span,
    /// This step's events, which the tree holds and which have not yet taken effect.
    pub(super) events: Vec<Event>,
    waiters: VecDeque<Waiter>,
    settings: Option<(watch::Receiver<Arc<Definitions>>, AbortOnDropHandle<()>)>,
    journal_retry: Option<AbortOnDropHandle<()>>,
    _presence: Arc<Presence>,
}

impl State {
    pub(super) fn open(actor: ActorRef<Step>, opening: Opening) -> Self {
        let me = SessionRef::new(actor, opening.env);
        let options = &me.env.options;
        let mut definitions = options.config.subscribe();
        let limits = options
            .limits
            .unwrap_or(definitions.borrow_and_update().settings.runtime);
        let settings = options.limits.is_none().then(|| {
            // Any step picks up new settings. This makes sure that there is one.
            let (mut changes, me) = (definitions.clone(), me.clone());
            let wake = tokio::spawn(async move {
                while changes.changed().await.is_ok() {
                    me.tell(|_| ());
                }
            });
            (definitions, AbortOnDropHandle::new(wake))
        });
        let mut state = Self {
            tree: opening.state.tree,
            inline: opening.state.inline,
            limits,
            now: 0,
            active: BTreeMap::new(),
            in_turn: BTreeSet::new(),
            joins: Joins::default(),
            room_queues: RoomQueues::default(),
            reports: ReportsInMemory::default(),
            unconfirmed: Unconfirmed::default(),
            bounds: me.env.bounds(limits).into(),
            has_continued: false,
            deadlines: Deadlines::default(),
            lane: me.env.shared.slots.lane(limits.max_concurrent_subagents),
            children: Children::default(),
            to_start: Vec::new(),
            mode: Mode::default(),
            outbox: Outbox::new(opening.desk, opening.journal_events),
            leases: opening.leases,
            span: opening.span,
            events: Vec::new(),
            waiters: VecDeque::new(),
            settings,
            journal_retry: None,
            _presence: opening.presence,
            me,
        };
        state.step(|state| state.recover(opening.recovery));
        state
    }

    /// Takes one step, and whatever follows from it.
    pub(super) fn step(&mut self, step: impl FnOnce(&mut Self)) {
        self.now = self.me.env.shared.clock.now();
        self.refresh_limits();
        step(self);
        loop {
            if !self.events.is_empty() {
                for event in take(&mut self.events) {
                    self.take_effect(&event);
                    self.outbox.push(event);
                }
            } else if let Some(waiter) = self.waiters.pop_front() {
                if let Some(waiter) = self.outbox.hold(waiter) {
                    waiter(self, self.outbox.health());
                }
            } else if !self.advance_mode() {
                break;
            }
        }
        self.compact_journal(false);
        self.outbox.submit(&self.me, self.tree.seq());
    }

    pub fn rules(&mut self) -> Rules<'_> {
        Rules {
            tree: &mut self.tree,
            limits: &self.limits,
            now: self.now,
            events: &mut self.events,
        }
    }

    /// Runs `then` once everything so far, this step included, is written or has failed to be.
    pub(super) fn after_write(
        &mut self,
        then: impl FnOnce(&mut Self, Result<()>) + Send + 'static,
    ) {
        self.waiters.push_back(Box::new(then));
    }

    /// Takes a step after `delay`, unless the handle is dropped first.
    pub(super) fn after(
        &self,
        delay: Duration,
        step: impl FnOnce(&mut Self) + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let me = self.me.clone();
        let due = super::later(tokio::time::Instant::now(), delay);
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep_until(due).await;
            me.tell(step);
        }))
    }

    pub(super) fn is_active(&self, job: &Job) -> bool {
        self.active
            .get(&job.id())
            .is_some_and(|active| std::ptr::eq(&*active.job, job))
    }

    pub(super) fn goes_on(&self, job: &Job) -> bool {
        self.latest(job.id()).goes_on()
    }

    /// The entry of a subagent that is known to be active.
    pub(super) fn active(&mut self, id: SubagentId) -> &mut Active {
        self.active.get_mut(&id).expect("the generation is active")
    }

    /// The record of a subagent that is known to have one, as every active one does.
    pub(super) fn record_of(&self, id: SubagentId) -> &Arc<Record> {
        self.tree.get(id).expect("it is on record")
    }

    pub(super) fn latest(&self, id: SubagentId) -> &Generation {
        &self.record_of(id).latest
    }

    /// Adds to the history of an active subagent, and to its log.
    ///
    /// An entry that `carries` facts counts, after a crash, only if this step's events do too.
    pub(super) fn append(&mut self, id: SubagentId, entry: Entry, carries: bool) {
        let seq = carries.then(|| self.latest(id).committed);
        let active = self.active.get_mut(&id).expect("the generation is active");
        if let Some(run) = self.outbox.run(&active.job.run) {
            run.log(self.now, seq, &entry);
        }
        active.transcript.apply(entry);
    }

    /// Only when every event so far is in the outbox does the tree stand for exactly those.
    pub(super) fn compact_journal(&mut self, closing: bool) {
        if self.events.is_empty()
            && self
                .outbox
                .is_mostly_dead(self.tree.len() + self.tree.keys.retired.len(), closing)
        {
            self.rewrite_journal();
        }
    }

    pub(super) fn rewrite_journal(&mut self) {
        self.outbox
            .rewrite(|| Snapshot::new(self.tree.clone(), self.inline.clone()));
    }

    fn take_effect(&mut self, event: &Event) {
        let id = event.subagent_id;
        let Some(active) = self.active.get_mut(&id) else {
            return;
        };
        match event.kind {
            EventKind::Steered { .. } => {
                let steers = self
                    .tree
                    .get(id)
                    .map_or(0, |record| record.latest.live.steers_accepted);
                active.send(Message::Steer(steers));
                self.refuse_queued_if_steered(id);
            }
            EventKind::Working | EventKind::Waiting => self.watch_deadline(id),
            EventKind::Ending { .. } => self.begin_stop(id),
            _ => {}
        }
    }

    fn refresh_limits(&mut self) {
        let Some((definitions, _)) = &mut self.settings else {
            return;
        };
        if definitions.has_changed().unwrap_or(false) {
            self.limits = definitions.borrow_and_update().settings.runtime;
            self.bounds = self.me.env.bounds(self.limits).into();
            self.lane.set_limit(self.limits.max_concurrent_subagents);
            for id in Vec::from_iter(self.active.keys().copied()) {
                self.watch_deadline(id);
            }
        }
    }

    /// The archivist is done with a batch. Whoever it failed ends before any waiter goes on.
    pub(super) fn written(&mut self, written: Written) {
        let (waiters, unwritten) = self.outbox.landed(&written.journal);
        let mut failed = written.failed_runs;
        if let Err(error) = &written.journal {
            let touched = unwritten
                .iter()
                .filter_map(|event| self.active.get(&event.subagent_id));
            failed.extend(touched.map(|active| (active.job.run.clone(), error.to_string())));
            tracing::error!(parent: &self.span, %error, "the journal could not be written");
            self.journal_retry = Some(self.after(JOURNAL_RETRY, |state| state.outbox.retry()));
        }
        for (run, error) in failed {
            if let Some(active) = self
                .active
                .get_mut(&run.subagent)
                .filter(|active| active.job.run == run)
            {
                let failure = active
                    .archive_failure
                    .get_or_insert(format!("its archive could not be written: {error}"));
                let outcome = Reason::Archive.because(failure);
                active.job.cancel.cancel();
                self.rules().end(run.subagent, outcome);
            }
        }
        for waiter in waiters {
            waiter(self, written.journal.clone());
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.me.hang_up();
    }
}
