//! Holding what the caller of one session is told against what really happened, and against what
//! it was told before.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{
    ledger::Brief,
    questions::Questions,
    strategies::Strategies,
    witness::{Witness, session_of},
};
use crate::{
    Answer, Event, EventKind, Info, Message, Outcome, Place, Question, Reason, Status, SubagentId,
};

/// The label of the subagents that nothing removes unless it is asked to. Those of `run` and
/// `delegate` have others.
pub const KEPT: &str = "child";

type End = (Status, Option<Reason>);

/// Whether work that ended for this reason may go on, at the latest after a reopening.
pub fn was_cut_off(reason: Reason) -> bool {
    reason.can_continue() || reason == Reason::Archive
}

/// The latest that the caller knows of a subagent.
#[derive(Default)]
struct Told {
    generation: u32,
    end: Option<End>,
    collected: bool,
    /// Why this generation must never be continued.
    given_up: Option<&'static str>,
}

/// What the events of one opening of the session have said.
#[derive(Default)]
struct Heard {
    last_seq: Option<u64>,
    /// The generation of each active subagent, and whether it was continued.
    active: BTreeMap<SubagentId, (u32, bool)>,
    output: BTreeMap<(SubagentId, u32), Arc<str>>,
    started_calls: BTreeSet<(SubagentId, u32, u32)>,
    strategies: Strategies,
}

pub struct Checker {
    pub witness: Arc<Witness>,
    session: usize,
    told: BTreeMap<SubagentId, Told>,
    /// A restore changes nobody's parent, so these are never forgotten.
    parents: BTreeMap<SubagentId, SubagentId>,
    removed: BTreeSet<SubagentId>,
    heard: Heard,
    /// Accepted steering messages that have yet to be accounted for.
    pub steers: BTreeMap<SubagentId, Vec<String>>,
    questions: Questions,
    digest: DefaultHasher,
}

impl Checker {
    pub fn new(witness: Arc<Witness>, session: usize) -> Self {
        Self {
            witness,
            session,
            told: BTreeMap::new(),
            parents: BTreeMap::new(),
            removed: BTreeSet::new(),
            heard: Heard::default(),
            steers: BTreeMap::new(),
            questions: Questions::default(),
            digest: DefaultHasher::new(),
        }
    }

    /// The session has been opened again, and holds `tree`.
    pub fn reopened(&mut self, tree: &[Info]) {
        self.heard = Heard::default();
        let found: BTreeMap<_, _> = tree.iter().map(|info| (info.id, info)).collect();
        for (id, told) in &self.told {
            let (invariant, lost) = match found.get(id) {
                None if self.may_be_removed(*id) => continue,
                None => (8, "is gone"),
                Some(info) if info.generation > told.generation => continue,
                Some(info) if info.generation < told.generation => (8, "has lost a generation"),
                Some(info) if told.collected && !info.collected => (8, "has lost its receipt"),
                Some(info) if told.end.is_some_and(|end| !Self::may_follow(end, info)) => {
                    let (was, now) = (told.end, (info.status, info.reason));
                    (11, &*format!("had ended as {was:?}, and is now {now:?}"))
                }
                Some(_) => continue,
            };
            self.witness
                .violation(invariant, format!("after reopening, {id} {lost}"));
        }
        for id in self.removed.iter().filter(|id| found.contains_key(id)) {
            self.witness
                .violation(8, format!("after reopening, {id} is back from its removal"));
        }
        for info in tree {
            if !info.status.has_ended() {
                self.witness
                    .violation(1, format!("after reopening, {} has not ended", info.id));
            }
            self.accepted(info.id, info.generation);
            self.place(info.id, info.parent, &info.label);
        }
    }

    /// Whether a generation that was said to end as `told` may stand as it does `now`.
    fn may_follow(told: End, now: &Info) -> bool {
        told == (now.status, now.reason)
            || told.1.is_some_and(was_cut_off) && now.status == Status::Cancelled
            || told.1.is_some_and(was_cut_off) && now.reason.is_some_and(was_cut_off)
    }

    /// A restore is about to replace the tree, or has.
    pub fn forget(&mut self) {
        (self.told, self.removed, self.steers, self.questions) = Default::default();
        self.witness.evidence().sessions[self.session].blur();
    }

    fn lineage(&self, id: SubagentId) -> impl Iterator<Item = SubagentId> {
        let parent = |id: &SubagentId| {
            self.parents
                .get(id)
                .copied()
                .filter(|it| *it != SubagentId::MAIN)
        };
        std::iter::successors(Some(id), parent)
    }

    fn may_be_removed(&self, id: SubagentId) -> bool {
        let doomed = &self.witness.evidence().doomed;
        self.lineage(id)
            .any(|id| doomed.contains(&(self.session, id)))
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
                generation,
                ..Told::default()
            };
        }
    }

    fn place(&mut self, id: SubagentId, parent: SubagentId, label: &str) {
        self.parents.insert(id, parent);
        if label != KEPT && id != SubagentId::MAIN {
            self.witness.evidence().doomed.insert((self.session, id));
        }
    }

    fn generation(&mut self, id: SubagentId, generation: u32) -> Option<&mut Told> {
        self.told
            .get_mut(&id)
            .filter(|told| told.generation == generation)
    }

    /// Nobody wants these generations any more.
    pub fn give_up<'a>(&mut self, infos: impl IntoIterator<Item = &'a Info>, why: &'static str) {
        for info in infos {
            if let Some(told) = self.generation(info.id, info.generation) {
                told.given_up = Some(why);
            }
        }
    }

    /// A reply has shown a subagent at the root. While the disk works, all that it shows is written.
    pub fn shown(&mut self, info: &Info, disk_works: bool) {
        let (id, has_ended) = (info.id, info.status.has_ended());
        if disk_works {
            self.accepted(id, info.generation);
        }
        let end = self
            .generation(id, info.generation)
            .and_then(|told| told.end);
        if has_ended && end.is_some_and(|end| !Self::may_follow(end, info)) {
            self.witness.violation(
                1,
                format!("{id} had ended as {end:?}, and is now {}", info.status),
            );
        }
        if !has_ended {
            return;
        }
        if let Some(told) = self.generation(id, info.generation) {
            told.end = Some((info.status, info.reason));
            // The main agent is joined as the user, whose receipts a reopening does not show.
            told.collected |= info.collected && disk_works && id != SubagentId::MAIN;
        }
        let Some(brief) = Brief::parse(&info.prompt).filter(|brief| brief.part == 0) else {
            return;
        };
        if let Some(job) = self.witness.evidence().sessions[self.session].job(brief.job) {
            job.ended = Some(!info.reason.is_some_and(was_cut_off));
        }
        let is_within = |place: &Place| place.subagent == id || place.ancestors.contains(&id);
        if let Some(orphan) = self.at_work(is_within) {
            self.witness
                .violation(4, format!("{id} has ended, and {orphan} is still at work"));
        }
    }

    pub fn at_work(&self, matters: impl Fn(&Place) -> bool) -> Option<SubagentId> {
        (self.witness).at_work(|place| session_of(place) == self.session && matters(place))
    }

    /// Accounts for the steering messages to a subagent that has ended with this history.
    pub fn audit(&mut self, info: &Info, history: &[Arc<Message>]) {
        for steer in self.steers.remove(&info.id).unwrap_or_default() {
            let is_it = |message: &&Arc<Message>| matches!(&***message, Message::User(text) if *text == steer);
            let was_sent = self.witness.evidence().steers_sent.contains(&steer);
            let delivered = history.iter().filter(is_it).count().max(was_sent.into());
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
        let last = self.heard.last_seq.replace(event.seq);
        if let Some(last) = last.filter(|last| last + 1 != event.seq) {
            self.witness
                .violation(0, format!("event {} follows event {last}", event.seq));
        }
        match &event.kind {
            EventKind::Spawned { parent, label, .. } => {
                self.began(id, generation, false);
                self.place(id, *parent, label);
            }
            EventKind::Resumed { continued, .. } => {
                let given_up = self
                    .generation(id, generation - 1)
                    .and_then(|told| told.given_up);
                if let Some(why) = given_up.filter(|_| *continued) {
                    self.witness
                        .violation(11, format!("{id} is continued, though {why}"));
                }
                self.began(id, generation, *continued);
            }
            EventKind::Said { preview, .. } => {
                self.heard.output.insert((id, generation), preview.clone());
            }
            EventKind::ToolStarted { call, .. } => {
                self.heard.started_calls.insert((id, generation, *call));
            }
            EventKind::ToolFinished { call, tool, .. } => {
                if !self.heard.started_calls.remove(&(id, generation, *call))
                    && let Some(calls) = self.witness.evidence().report.tools.get_mut(&**tool)
                {
                    calls.calls += 1;
                    calls.refusals += 1;
                }
            }
            EventKind::Ending { outcome } => {
                if let Some(told) = self.generation(id, generation) {
                    told.end.get_or_insert((outcome.status, outcome.reason));
                }
            }
            EventKind::Ended { outcome, .. } => self.ended(id, generation, outcome),
            EventKind::Restored => self.forget(),
            EventKind::Answered { answer, .. } if let Answer::Text(text) = &**answer => {
                self.steers
                    .values_mut()
                    .for_each(|it| it.retain(|steer| **steer != **text));
            }
            _ => {}
        }
        if let Some(message) = self.questions.hear(&event.kind) {
            self.witness.violation(20, message);
        }
        let parent = self.parents.get(&id).copied();
        if let Some(message) = self.heard.strategies.hear(event, parent) {
            self.witness.violation(18, message);
        }
    }

    fn began(&mut self, id: SubagentId, generation: u32, continued: bool) {
        self.accepted(id, generation);
        if let Some((unended, _)) = self.heard.active.insert(id, (generation, continued)) {
            self.witness
                .violation(1, format!("generation {unended} of {id} never ended"));
        }
    }

    fn ended(&mut self, id: SubagentId, generation: u32, outcome: &Outcome) {
        let active = self
            .heard
            .active
            .remove(&id)
            .filter(|(it, _)| *it == generation);
        let Some((_, continued)) = active else {
            let message = format!("generation {generation} of {id} ended, and was not active");
            return self.witness.violation(1, message);
        };
        // The root's children may be the caller's own.
        let is_child = |other: &&SubagentId| {
            id != SubagentId::MAIN && self.lineage(**other).nth(1) == Some(id)
        };
        let child = self.heard.active.keys().find(is_child).copied();
        let itself = |place: &Place| (place.subagent, place.generation) == (id, generation);
        if let Some(left) = child.or_else(|| self.at_work(itself)) {
            self.witness
                .violation(4, format!("{id} has ended, and {left} is still at work"));
        }

        let output = self.heard.output.remove(&(id, generation));
        let mut evidence = self.witness.evidence();
        // A continued generation may complete with the answer that it had before it was cut off.
        let since = (id, if continued { 0 } else { generation });
        let mut answers = evidence.sessions[self.session]
            .answers
            .range(since..=(id, generation));
        let answer = answers
            .next_back()
            .and_then(|(_, answer)| answer.as_deref());
        if outcome.status == Status::Completed && (answer.is_none() || answer != output.as_deref())
        {
            let message =
                format!("{id} completed with {output:?}, and its last answer was {answer:?}");
            evidence.violations.push((7, message));
        }
    }

    /// The session lists these `questions` while nothing is at work in its `tree`.
    pub fn listed(&mut self, questions: &[Arc<Question>], tree: &[Info]) {
        for message in questions
            .iter()
            .filter_map(|it| self.questions.listed(it, tree))
        {
            self.witness.violation(20, message);
        }
    }

    /// Nothing is at work any more, and every event has been heard.
    pub fn settled(&self) {
        for (id, (generation, _)) in &self.heard.active {
            self.witness
                .violation(1, format!("generation {generation} of {id} never ended"));
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }
}
