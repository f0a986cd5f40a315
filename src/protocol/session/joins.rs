//! The joins that wait. Each gathers the ends that it is for, and is answered once.

use std::collections::{BTreeMap, BTreeSet};

use super::command::{CallId, Patience, Seen};
use crate::protocol::{Caller, Result, SubagentId, WaitFor};

#[derive(Default)]
pub struct Joins {
    by_call: BTreeMap<CallId, PendingJoin>,
    /// For each active subagent, the joins that are for it and its place in each.
    by_target: BTreeSet<(SubagentId, CallId, usize)>,
    /// The joins that each generation's own tool calls have made.
    by_caller: BTreeSet<(SubagentId, CallId)>,
}

pub struct PendingJoin {
    pub caller: Caller,
    /// The tool call that does nothing but wait for it.
    pub tool_call: Option<u32>,
    pub targets: Vec<Target>,
    /// How many of the targets the caller named. A cancel may wait for more.
    pub named: usize,
    pub patience: Patience,
    /// How many more ends satisfy it.
    missing: usize,
}

pub enum Target {
    Active(SubagentId),
    /// It has ended, or the caller may not join it.
    Settled(Result<Seen>),
}

impl PendingJoin {
    pub fn new(caller: Caller, targets: Vec<Target>, wait_for: WaitFor) -> Self {
        let active = targets
            .iter()
            .filter(|it| matches!(it, Target::Active(_)))
            .count();
        let has_end = targets
            .iter()
            .any(|it| matches!(it, Target::Settled(Ok(_))));
        Self {
            caller,
            tool_call: None,
            named: targets.len(),
            patience: Patience::default(),
            missing: match wait_for {
                WaitFor::All => active,
                WaitFor::Any => usize::from(active > 0 && !has_end),
            },
            targets,
        }
    }

    /// One that no end satisfies.
    pub fn endless(caller: Caller) -> Self {
        Self {
            missing: 1,
            ..Self::new(caller, Vec::new(), WaitFor::All)
        }
    }

    pub fn is_satisfied(&self) -> bool {
        self.missing == 0
    }

    /// The targets that have not ended, with their places.
    pub fn active(&self) -> impl Iterator<Item = (usize, SubagentId)> {
        let targets = self.targets.iter().enumerate();
        targets.filter_map(|(place, target)| match target {
            Target::Active(id) => Some((place, *id)),
            Target::Settled(_) => None,
        })
    }
}

impl Joins {
    pub fn insert(&mut self, call: CallId, join: PendingJoin) {
        self.by_target
            .extend(join.active().map(|(place, id)| (id, call, place)));
        self.by_caller
            .extend(join.tool_call.map(|_| (join.caller.id, call)));
        self.by_call.insert(call, join);
    }

    pub fn remove(&mut self, call: CallId) -> Option<PendingJoin> {
        let join = self.by_call.remove(&call)?;
        for (place, id) in join.active() {
            self.by_target.remove(&(id, call, place));
        }
        self.by_caller.remove(&(join.caller.id, call));
        Some(join)
    }

    /// Tells the joins that are for a generation of its end. Gives those that it satisfies.
    pub fn settle(&mut self, end: &Seen) -> Vec<CallId> {
        let id = end.record.id;
        let mut satisfied = Vec::new();
        let bound = (id, 0, 0)..=(id, CallId::MAX, usize::MAX);
        for (_, call, place) in self.by_target.extract_if(bound, |_| true) {
            let join = self
                .by_call
                .get_mut(&call)
                .expect("the index has only joins that wait");
            join.targets[place] = Target::Settled(Ok(end.clone()));
            satisfied.extend((join.missing == 1).then_some(call));
            join.missing = join.missing.saturating_sub(1);
        }
        satisfied
    }

    /// The children that are cancelled if `call` is abandoned, and in whose name.
    pub fn to_cancel_with(&self, call: CallId) -> Vec<(Caller, SubagentId)> {
        let join = self
            .by_call
            .get(&call)
            .filter(|join| join.patience.cancels_if_abandoned);
        let children = join
            .into_iter()
            .flat_map(|join| join.active().map(|(_, id)| (join.caller, id)));
        children.collect()
    }

    pub fn is_joined(&self, id: SubagentId) -> bool {
        self.by_target
            .range((id, 0, 0)..)
            .next()
            .is_some_and(|it| it.0 == id)
    }

    /// The joins for `target` that a question for their callers ends.
    pub fn ending_at_question(&self, target: SubagentId) -> impl Iterator<Item = (CallId, Caller)> {
        let bound = self
            .by_target
            .range((target, 0, 0)..=(target, CallId::MAX, usize::MAX));
        let joins = bound.map(|(_, call, _)| (*call, &self.by_call[call]));
        joins
            .filter(|(_, join)| join.patience.ends_at_question)
            .map(|(call, join)| (call, join.caller))
    }

    /// The joins of `caller`'s tool calls that a steering message for it ends.
    pub fn ending_at_steer(&self, caller: SubagentId) -> Vec<CallId> {
        let calls = self.by_caller.range((caller, 0)..=(caller, CallId::MAX));
        let calls = calls.map(|(_, call)| *call);
        calls
            .filter(|call| self.by_call[call].patience.ends_at_steer)
            .collect()
    }
}
