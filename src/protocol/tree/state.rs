//! The tree of records, and how each fact changes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    path::PathBuf,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    keys::{Keys, Retired},
    questions::Questions,
    record::Record,
};
use crate::protocol::{Bounds, DEEPEST, EventKind, Fact, Party, SubagentId, Timestamp, Usage};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub(crate) struct Tree {
    pub(super) seq: u64,
    pub(super) last_id: u32,
    usage: Usage,
    /// Where the latest generation began.
    pub workspace: Option<PathBuf>,
    /// The session's bounds when the latest generation began.
    pub bounds: Option<Arc<Bounds>>,
    /// Shared, so that a snapshot copies no record. The main agent's is under `MAIN`.
    pub(super) records: BTreeMap<SubagentId, Arc<Record>>,
    /// Indexes of `records`, so that no rule has to scan them.
    pub(super) children: Index,
    active: Index,
    /// The active ones that a call started in order to wait for them.
    pub(super) awaited: Index,
    pub(super) disposable: BTreeSet<SubagentId>,
    /// For the user, and for the model.
    pub(super) with_news: [Index; 2],
    pub keys: Keys,
    pub questions: Questions,
}

/// A set of (parent, child) pairs.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Index(BTreeSet<(SubagentId, SubagentId)>);

impl Index {
    fn set(&mut self, record: &Record, member: bool) {
        let pair = (record.parent, record.id);
        if member && record.id != SubagentId::MAIN {
            self.0.insert(pair);
        } else {
            self.0.remove(&pair);
        }
    }

    pub fn under(&self, parent: SubagentId) -> impl DoubleEndedIterator<Item = SubagentId> {
        let all = (parent, SubagentId::MAIN)..=(parent, SubagentId(u32::MAX));
        self.0.range(all).map(|&(_, child)| child)
    }
}

impl Tree {
    /// The number of the last fact.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Everything that the session has ever used.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// How many subagents are on record. The main agent is none.
    pub fn len(&self) -> usize {
        self.children.0.len()
    }

    /// How many records and retired keys its stored form has.
    pub fn entries(&self) -> usize {
        self.len() + self.keys.retired.len()
    }

    pub fn get(&self, id: SubagentId) -> Option<&Arc<Record>> {
        self.records.get(&id)
    }

    /// Every record, parents before their children.
    pub fn records(&self) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
        self.records.values()
    }

    pub fn children(&self, id: SubagentId) -> impl Iterator<Item = &Arc<Record>> {
        self.children.under(id).map(|child| &self.records[&child])
    }

    pub fn active_children(&self, id: SubagentId) -> impl Iterator<Item = &Arc<Record>> {
        self.active.under(id).map(|child| &self.records[&child])
    }

    /// The active children that must end before `id` can. Those of the main agent are only the
    /// ones that it began: other top-level work is the user's or the host's.
    pub fn dependents(&self, id: SubagentId) -> impl Iterator<Item = &Arc<Record>> {
        self.active_children(id)
            .filter(|child| child.works_for_parent())
    }

    /// Everything beneath `id`, depth first.
    pub fn descendants(&self, id: SubagentId) -> impl Iterator<Item = &Arc<Record>> {
        let mut stack: Vec<_> = self.children.under(id).rev().collect();
        iter::from_fn(move || {
            let next = stack.pop()?;
            stack.extend(self.children.under(next).rev());
            Some(&self.records[&next])
        })
    }

    /// The main agent, if there is one, and then every subagent, depth first.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Record>> {
        let main = self.get(SubagentId::MAIN).into_iter();
        main.chain(self.descendants(SubagentId::MAIN))
    }

    /// `id` and the subagents above it, nearest first. Its length is the depth of `id`.
    pub fn lineage(&self, id: SubagentId) -> impl Iterator<Item = SubagentId> {
        iter::successors(Some(id), |id| Some(self.get(*id)?.parent))
            .take_while(|id| *id != SubagentId::MAIN)
    }

    /// The tree as a host may keep it: it names no folder of this machine, and has none of the keys
    /// whose reports only this session holds, and no question, which only this session can settle.
    pub fn portable(&self) -> Self {
        let without_folders = |bounds: &mut Option<Arc<Bounds>>| {
            *bounds = bounds
                .as_ref()
                .map(|bounds| bounds.without_folders().into());
        };
        let mut tree = self.clone();
        (tree.workspace, tree.keys.retired, tree.questions) = Default::default();
        without_folders(&mut tree.bounds);
        for record in tree
            .records
            .values_mut()
            .filter(|it| it.latest.ceiling.is_some())
        {
            without_folders(&mut Arc::make_mut(record).latest.ceiling);
        }
        tree
    }

    /// Takes over the records of `other`. Events, ids, usage and keys go on from here. Gives the
    /// records whose keys `other` lacks, which are retired.
    pub fn restore(&mut self, mut other: Self, now: Timestamp) -> Vec<Arc<Record>> {
        let loses_key = |it: &&Arc<Record>| {
            it.key
                .as_ref()
                .is_some_and(|key| !other.keys.is_on_record(key))
        };
        let keyed = Vec::from_iter(self.records.values().filter(loses_key).cloned());
        keyed
            .iter()
            .for_each(|record| self.keys.retire(record, now));
        other.keys.retired = std::mem::take(&mut self.keys.retired);
        *self = Self {
            seq: self.seq,
            last_id: self.last_id.max(other.last_id),
            usage: self.usage,
            workspace: self.workspace.take(),
            bounds: self.bounds.take(),
            questions: Questions::default(),
            ..other
        };
        let cut_off = self
            .records
            .values_mut()
            .filter(|it| it.latest.is_cut_off());
        cut_off.for_each(|record| Arc::make_mut(record).history.branched = true);
        keyed
    }

    /// Changes a record in a way that no index depends on, and that is no fact.
    pub fn amend(&mut self, id: SubagentId, change: impl FnOnce(&mut Record)) {
        self.records.get_mut(&id).map(Arc::make_mut).map(change);
    }

    /// Sees to it that no new subagent gets `id` or a lower one. Says whether one could have.
    pub fn reserve_ids(&mut self, id: SubagentId) -> bool {
        let was_free = id.0 > self.last_id;
        self.last_id = self.last_id.max(id.0);
        was_free
    }

    /// All of it but its records.
    pub fn without_records(&self) -> Self {
        let mut tree = Self {
            seq: self.seq,
            last_id: self.last_id,
            usage: self.usage,
            workspace: self.workspace.clone(),
            bounds: self.bounds.clone(),
            questions: self.questions.clone(),
            ..Self::default()
        };
        tree.keys.retired = self.keys.retired.clone();
        tree
    }

    /// Adds a record that was stored, or says what is wrong with it.
    pub fn adopt(&mut self, record: Arc<Record>) -> Result<(), String> {
        let outcome = record.latest.outcome.as_ref();
        let ended_well = outcome.is_some_and(|outcome| outcome.status.has_ended());
        if !self.has_room_for(record.id, record.parent) {
            return Err(format!("{} has no place in the tree", record.id));
        } else if record.latest.has_ended() && !ended_well {
            return Err(format!("{} has ended without an end state", record.id));
        }
        self.insert(record);
        Ok(())
    }

    /// Whether `fact` can come next. The rules make no other kind, but a journal may be damaged.
    pub fn admits(&self, fact: &Fact) -> bool {
        let id = fact.subagent_id;
        let fits = match &fact.kind {
            EventKind::Spawned { parent, .. } => self.has_room_for(id, *parent),
            EventKind::Restored => true,
            _ => self.records.contains_key(&id),
        };
        fits && fact.seq == self.seq + 1
    }

    fn has_room_for(&self, id: SubagentId, parent: SubagentId) -> bool {
        let placed = parent == SubagentId::MAIN || (parent < id && self.get(parent).is_some());
        placed && self.get(id).is_none() && self.lineage(parent).count() < DEEPEST
    }

    pub fn apply(&mut self, fact: &Fact) {
        self.seq = fact.seq;
        let id = fact.subagent_id;
        if let Some(workspace) = fact.new_workspace() {
            self.workspace = Some(workspace.clone());
        }
        if let Some(bounds) = &fact.terms().bounds {
            self.bounds = Some(bounds.clone());
        }
        match &fact.kind {
            EventKind::Spawned {
                parent,
                label,
                key,
                start,
            } => return self.insert(Record::new(fact, *parent, label, key, start).into()),
            EventKind::Removed => return self.remove(id, fact.at),
            EventKind::Restored => return,
            EventKind::Requested { .. } => self.charge(id, 1, Usage::default()),
            EventKind::Used { usage } => self.charge(id, 0, *usage),
            _ => {}
        }
        let Some(record) = self.records.get_mut(&id).map(Arc::make_mut) else {
            return;
        };
        self.questions.apply(fact, record.latest.payer);
        let before = Self::memberships(record);
        // Each prompt of the main agent has a key of its own.
        let is_prompt = id == SubagentId::MAIN
            && matches!(
                fact.kind,
                EventKind::Resumed {
                    continued: false,
                    ..
                }
            );
        if is_prompt {
            self.keys.retire(record, fact.at);
        }
        record.apply(fact);
        if is_prompt {
            self.keys.insert(record);
        } else if matches!(&fact.kind, EventKind::Ended { outcome, .. } if !outcome.is_final()) {
            record.latest.ceiling = record.latest.ceiling.take().or(self.bounds.clone());
        }
        if before != Self::memberships(record) {
            let record = self.records[&id].clone();
            self.index(&record, before, Self::memberships(&record));
        }
    }

    /// Whether a record is a child, is active, is active and awaited, has news for each party,
    /// and is disposable.
    fn memberships(record: &Record) -> [bool; 6] {
        let has_news = |party| record.news.iter().any(|news| news.to == party);
        let is_active = !record.latest.has_ended();
        [
            true,
            is_active,
            is_active && record.latest.awaited.is_some(),
            has_news(Party::User),
            has_news(Party::Model),
            record.is_disposable(),
        ]
    }

    /// Brings up to date each index in which the membership of `record` has changed.
    fn index(&mut self, record: &Record, before: [bool; 6], now: [bool; 6]) {
        let by_parent = [&mut self.children, &mut self.active, &mut self.awaited]
            .into_iter()
            .chain(&mut self.with_news);
        for (index, (was, is)) in by_parent.zip(before.into_iter().zip(now)) {
            if was != is {
                index.set(record, is);
            }
        }
        match (before, now) {
            ([.., false], [.., true]) => _ = self.disposable.insert(record.id),
            ([.., true], [.., false]) => _ = self.disposable.remove(&record.id),
            _ => {}
        }
    }

    fn insert(&mut self, record: Arc<Record>) {
        self.last_id = self.last_id.max(record.id.0);
        self.index(&record, [false; 6], Self::memberships(&record));
        self.keys.insert(&record);
        self.records.insert(record.id, record);
    }

    fn remove(&mut self, id: SubagentId, at: Timestamp) {
        let beneath: Vec<_> = self.descendants(id).map(|record| record.id).collect();
        for id in beneath.into_iter().chain([id]) {
            let Some(record) = self.records.remove(&id) else {
                continue;
            };
            self.index(&record, Self::memberships(&record), [false; 6]);
            self.keys.retire(&record, at);
        }
    }

    fn charge(&mut self, id: SubagentId, requests: u64, usage: Usage) {
        self.usage += usage;
        let Some(payer) = self.get(id).map(|record| record.latest.payer) else {
            return;
        };
        let (mut next, mut is_past_payer) = (Some(id), false);
        while let Some(record) = next.and_then(|id| self.records.get_mut(&id)) {
            let record = Arc::make_mut(record);
            record.subtree_usage += usage;
            if record.id != id && !is_past_payer && usage != Usage::default() {
                **record.latest.others_usage.get_or_insert_default() += usage;
            }
            if record.id == payer {
                is_past_payer = true;
                let spent = &mut record.latest.spent;
                spent.requests += requests;
                spent.tokens = spent.tokens.saturating_add(usage.tokens());
                spent.cost += usage.cost;
            }
            next = Some(record.parent).filter(|parent| *parent != record.id);
        }
    }
}

/// A tree without its indexes.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    seq: u64,
    last_id: u32,
    usage: Usage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    workspace: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bounds: Option<Arc<Bounds>>,
    #[serde(default, skip_serializing_if = "Retired::is_empty")]
    retired_keys: Retired,
    records: Vec<Arc<Record>>,
    #[serde(default, skip_serializing_if = "Questions::is_empty")]
    questions: Questions,
}

impl From<Tree> for Stored {
    fn from(tree: Tree) -> Self {
        Self {
            seq: tree.seq,
            last_id: tree.last_id,
            usage: tree.usage,
            workspace: tree.workspace,
            bounds: tree.bounds,
            retired_keys: tree.keys.retired,
            records: tree.records.into_values().collect(),
            questions: tree.questions,
        }
    }
}

impl TryFrom<Stored> for Tree {
    type Error = String;

    fn try_from(stored: Stored) -> Result<Self, String> {
        let mut tree = Self {
            seq: stored.seq,
            last_id: stored.last_id,
            usage: stored.usage,
            workspace: stored.workspace,
            bounds: stored.bounds,
            questions: stored.questions,
            ..Self::default()
        };
        tree.keys.retired = stored.retired_keys;
        stored
            .records
            .into_iter()
            .try_for_each(|record| tree.adopt(record))?;
        Ok(tree)
    }
}
