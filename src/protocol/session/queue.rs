//! The spawns that wait for a place in a full session.

use std::collections::BTreeMap;

use super::command::{CallId, Spawn, SpawnJoin};
use crate::protocol::{Caller, SubagentId};

pub struct QueuedSpawn {
    pub call: CallId,
    pub caller: Caller,
    pub tool_call: Option<u32>,
    pub spawn: Box<Spawn>,
}

impl QueuedSpawn {
    pub fn how(&self) -> &SpawnJoin {
        (self.spawn.join.as_ref()).expect("only a spawn that joins is queued")
    }
}

#[derive(Default)]
pub struct Queue {
    by_parent: BTreeMap<(SubagentId, CallId), QueuedSpawn>,
    parents: BTreeMap<CallId, SubagentId>,
}

impl Queue {
    pub fn push(&mut self, queued: QueuedSpawn) {
        self.parents.insert(queued.call, queued.caller.id);
        self.by_parent
            .insert((queued.caller.id, queued.call), queued);
    }

    pub fn remove(&mut self, call: CallId) -> Option<QueuedSpawn> {
        self.by_parent.remove(&(self.parents.remove(&call)?, call))
    }

    /// Oldest first.
    pub fn under(&self, parent: SubagentId) -> impl Iterator<Item = &QueuedSpawn> {
        self.by_parent
            .range((parent, 0)..=(parent, CallId::MAX))
            .map(|(_, it)| it)
    }
}
