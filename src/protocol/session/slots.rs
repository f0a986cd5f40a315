//! A session's side of the semaphore: which subagents have claimed a slot, and which hold one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::SubagentId;

/// One request for a slot. Its number is never used again, so a late grant cannot be mistaken for
/// that of a later claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    pub number: u64,
    pub subagent: SubagentId,
}

/// Which claims of a session are granted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Priority {
    /// Work that gave up its slot to wait.
    Returning,
    New,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimState {
    pub claim: Claim,
    pub priority: Priority,
    pub is_granted: bool,
}

#[derive(Default)]
pub struct Slots {
    claims: BTreeMap<SubagentId, ClaimState>,
    last_number: u64,
}

impl Slots {
    /// Whether `id` may work. The main agent needs no slot.
    pub fn holds(&self, id: SubagentId) -> bool {
        id == SubagentId::MAIN || self.claims.get(&id).is_some_and(|it| it.is_granted)
    }

    /// Gives the claim to make, unless `id` has one or needs none.
    pub fn claim(&mut self, id: SubagentId, priority: Priority) -> Option<Claim> {
        if id == SubagentId::MAIN || self.claims.contains_key(&id) {
            return None;
        }
        self.last_number += 1;
        let claim = Claim {
            number: self.last_number,
            subagent: id,
        };
        let is_granted = false;
        self.claims.insert(
            id,
            ClaimState {
                claim,
                priority,
                is_granted,
            },
        );
        Some(claim)
    }

    /// Gives the claim to give up, granted or not, if `id` has one.
    pub fn release(&mut self, id: SubagentId) -> Option<Claim> {
        Some(self.claims.remove(&id)?.claim)
    }

    /// Says whether the claim still stands.
    pub fn grant(&mut self, claim: Claim) -> bool {
        let state = self
            .claims
            .get_mut(&claim.subagent)
            .filter(|it| it.claim == claim);
        state.map(|state| state.is_granted = true).is_some()
    }

    pub fn all(&self) -> Vec<ClaimState> {
        self.claims.values().copied().collect()
    }
}
