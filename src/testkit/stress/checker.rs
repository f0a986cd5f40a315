//! Holding what a caller is told against what really happened, and against what it was told before.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{player::DELEGATED, witness::Witness};
use crate::{Event, EventKind, Info, Message, Outcome, Reason, Status, SubagentId};

/// The latest that the caller knows of a subagent.
#[derive(Default)]
struct Told {
    parent: Option<SubagentId>,
    generation: u32,
    end: Option<(Status, Option<Reason>)>,
    collected: bool,
}

/// What the events of one opening of the session have said.
#[derive(Default)]
struct Heard {
    last_seq: Option<u64>,
    /// The generation of each active subagent.
    active: BTreeMap<SubagentId, u32>,
    output: BTreeMap<(SubagentId, u32), Arc<str>>,
}

pub struct Checker {
    pub witness: Arc<Witness>,
    told: BTreeMap<SubagentId, Told>,
    removed: BTreeSet<SubagentId>,
    heard: Heard,
    /// Accepted steering messages that have yet to be accounted for.
    pub steers: BTreeMap<SubagentId, Vec<String>>,
    digest: DefaultHasher,
}

impl Checker {
    pub fn new(witness: Arc<Witness>) -> Self {
        Self {
            witness,
            told: BTreeMap::new(),
            removed: BTreeSet::new(),
            heard: Heard::default(),
            steers: BTreeMap::new(),
            digest: DefaultHasher::new(),
        }
    }

    /// The session has been opened again, and holds `tree`.
    pub fn reopened(&mut self, witness: Arc<Witness>, tree: &[Info]) {
        (self.witness, self.heard) = (witness, Heard::default());
        let found: BTreeMap<_, _> = tree.iter().map(|info| (info.id, info)).collect();
        for (id, told) in &self.told {
            let lost = match found.get(id) {
                None if self.may_be_removed(*id) => continue,
                None => "is gone",
                Some(info) if info.generation > told.generation => continue,
                Some(info) if info.generation < told.generation => "has lost a generation",
                Some(info) if told.collected && !info.collected => "has lost its receipt",
                Some(info) if told.end.is_some_and(|end| !same_end(end, info)) => "has another end",
                Some(_) => continue,
            };
            self.witness
                .violation(8, format!("after reopening, {id} {lost}"));
        }
        for id in self.removed.iter().filter(|id| found.contains_key(id)) {
            self.witness
                .violation(8, format!("after reopening, {id} is back from its removal"));
        }
        for info in tree.iter().filter(|info| !info.status.has_ended()) {
            self.witness
                .violation(1, format!("after reopening, {} has not ended", info.id));
        }
    }

    fn may_be_removed(&self, id: SubagentId) -> bool {
        let doomed = &self.witness.evidence.lock().doomed;
        std::iter::successors(Some(id), |id| self.told.get(id)?.parent)
            .any(|id| doomed.contains(&id))
    }

    pub fn removed(&mut self, id: SubagentId) {
        self.removed.insert(id);
        self.steers.remove(&id);
    }

    /// A reply or event has shown that this generation was accepted.
    pub fn accepted(&mut self, id: SubagentId, generation: u32) {
        let told = self.told.entry(id).or_default();
        if generation > told.generation {
            *told = Told {
                parent: told.parent,
                generation,
                ..Told::default()
            };
        }
    }

    /// A reply has shown a top-level subagent. While the disk works, all that it shows is written.
    pub fn shown(&mut self, info: &Info, disk_works: bool) {
        let id = info.id;
        if disk_works {
            self.accepted(id, info.generation);
        }
        if let Some(told) = self
            .told
            .get_mut(&id)
            .filter(|told| told.generation == info.generation)
        {
            if told.end.is_some_and(|end| !same_end(end, info)) {
                self.witness.violation(
                    1,
                    format!(
                        "{id} had ended as {:?}, and is now {}",
                        told.end, info.status
                    ),
                );
            }
            told.end = info
                .status
                .has_ended()
                .then_some((info.status, info.reason));
            told.collected |= info.collected && disk_works;
        }
        if info.status.has_ended() {
            self.witness.seen.lock().ended.insert(id);
            if let Some(orphan) = self
                .witness
                .at_work(|place| place.subagent == id || place.ancestors.contains(&id))
            {
                self.witness
                    .violation(4, format!("{id} has ended, and {orphan} is still at work"));
            }
        }
    }

    /// Accounts for the steering messages to a subagent that has ended with this history.
    pub fn audit(&mut self, info: &Info, history: &[Arc<Message>]) {
        for steer in self.steers.remove(&info.id).unwrap_or_default() {
            let delivered = history
                .iter()
                .filter(|message| matches!(&***message, Message::User(text) if *text == steer))
                .count();
            let delivered = delivered.max(
                self.witness
                    .evidence
                    .lock()
                    .steers_sent
                    .contains(&steer)
                    .into(),
            );
            let undelivered = info
                .undelivered
                .iter()
                .filter(|text| ***text == steer)
                .count();
            if delivered + undelivered != 1 {
                let id = info.id;
                self.witness.violation(5, format!("{steer:?} to {id} is in its history {delivered} times, and undelivered {undelivered} times"));
            }
        }
    }

    pub fn event(&mut self, event: &Event) {
        let (id, generation) = (event.subagent_id, event.generation);
        (event.seq, id, std::mem::discriminant(&event.kind)).hash(&mut self.digest);
        if let Some(last) = self
            .heard
            .last_seq
            .replace(event.seq)
            .filter(|last| last + 1 != event.seq)
        {
            self.witness
                .violation(0, format!("event {} follows event {last}", event.seq));
        }
        match &event.kind {
            EventKind::Spawned { parent, label, .. } => {
                self.began(id, generation);
                self.place(id, *parent, label);
            }
            EventKind::Resumed { .. } => self.began(id, generation),
            EventKind::Said { preview, .. } => {
                drop(self.heard.output.insert((id, generation), preview.clone()))
            }
            EventKind::Ended { outcome, .. } => self.ended(id, generation, outcome),
            _ => {}
        }
    }

    /// Learns who is whose, which events may not have said before the session was killed.
    pub fn placed(&mut self, info: &Info) {
        self.accepted(info.id, info.generation);
        self.place(info.id, info.parent, &info.label);
    }

    fn place(&mut self, id: SubagentId, parent: SubagentId, label: &str) {
        self.told.entry(id).or_default().parent = Some(parent);
        if label == DELEGATED {
            self.witness.evidence.lock().doomed.insert(id);
        }
    }

    fn began(&mut self, id: SubagentId, generation: u32) {
        self.accepted(id, generation);
        if let Some(unended) = self.heard.active.insert(id, generation) {
            self.witness
                .violation(1, format!("generation {unended} of {id} never ended"));
        }
    }

    fn ended(&mut self, id: SubagentId, generation: u32, outcome: &Outcome) {
        let witness = &self.witness;
        if self.heard.active.remove(&id) != Some(generation) {
            witness.violation(
                1,
                format!("generation {generation} of {id} ended, and was not active"),
            );
        }
        if let Some(told) = self
            .told
            .get_mut(&id)
            .filter(|told| told.generation == generation)
        {
            told.end.get_or_insert((outcome.status, outcome.reason));
        }
        let child = self
            .heard
            .active
            .keys()
            .find(|other| self.told[other].parent == Some(id))
            .copied();
        if let Some(left) = child.or_else(|| {
            witness.at_work(|place| (place.subagent, place.generation) == (id, generation))
        }) {
            witness.violation(4, format!("{id} has ended, and {left} is still at work"));
        }
        let output = self.heard.output.remove(&(id, generation));
        let earned = witness
            .seen
            .lock()
            .replies
            .get(&(id, generation))
            .is_some_and(|replies| {
                replies.finished
                    && output
                        .is_some_and(|output| replies.texts.iter().any(|text| **text == *output))
            });
        if outcome.status == Status::Completed && !earned {
            witness.violation(
                7,
                format!("{id} completed, and its model had not finished with that text"),
            );
        }
    }

    /// Nothing is at work any more, and every event has been heard.
    pub fn settled(&self) {
        for (id, generation) in &self.heard.active {
            self.witness
                .violation(1, format!("generation {generation} of {id} never ended"));
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }
}

/// A failure of the archive reopens as an interruption.
fn same_end(told: (Status, Option<Reason>), now: &Info) -> bool {
    told == (now.status, now.reason)
        || (told.1, now.reason) == (Some(Reason::Archive), Some(Reason::Interrupted))
}
