//! Calls that start a subagent and wait for it in one step: `run` and `delegate`.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use tokio::sync::oneshot;

use super::{Joining, State, Work, active::Wait};
use crate::{
    actors::job::Job,
    protocol::{Access, Caller, Result, SubagentId, Task, WaitFor},
};

pub struct AwaitedSpawn {
    pub caller: Caller,
    /// The generation and the tool call that wait, unless the caller is outside.
    pub within: Option<(Arc<Job>, u32)>,
    pub task: Task,
    pub work: Result<Work>,
    pub how: Awaiting,
    pub reply: oneshot::Sender<Result<Joining>>,
}

#[derive(Clone, Copy, Default)]
pub struct Awaiting {
    /// The call was cut off before, so its child may exist already.
    pub again: bool,
    /// A steering message for the caller ends the wait.
    pub ends_at_steer: bool,
    /// The caller has no other way to reach the child, so abandoning the call cancels that.
    pub cancels_if_abandoned: bool,
}

/// The spawns that wait for a place in a full session, by parent and in order.
#[derive(Default)]
pub struct RoomQueues(BTreeMap<SubagentId, VecDeque<AwaitedSpawn>>);

impl State {
    pub fn spawn_and_join(&mut self, spawn: AwaitedSpawn) {
        if !self.must_wait_for_room(&spawn) {
            return self.start_awaited(spawn);
        }
        if let Some((job, call)) = spawn.within.as_ref().filter(|(job, _)| self.is_active(job)) {
            self.awaits(job, *call, Wait::Children);
        }
        let queue = self.room_queues.0.entry(spawn.caller.id).or_default();
        if queue.len() == queue.capacity() {
            queue.retain(|spawn| !spawn.reply.is_closed());
        }
        queue.push_back(spawn);
    }

    /// A child of `parent` has ended, so its spawns may no longer have to wait.
    pub(super) fn admit_queued(&mut self, parent: SubagentId) {
        let Some(mut queue) = self.room_queues.0.remove(&parent) else {
            return;
        };
        while let Some(spawn) = queue.pop_front_if(|spawn| !self.must_wait_for_room(spawn)) {
            if !spawn.reply.is_closed() {
                self.start_awaited(spawn);
            }
        }
        if !queue.is_empty() {
            self.room_queues.0.insert(parent, queue);
        }
    }

    fn must_wait_for_room(&self, spawn: &AwaitedSpawn) -> bool {
        self.tree.must_wait_for_room(spawn.caller.id, &self.limits)
            && spawn.work.is_ok()
            && self.existing(spawn).is_none()
    }

    /// The subagent that an earlier attempt at this spawn has started.
    fn existing(&self, spawn: &AwaitedSpawn) -> Option<SubagentId> {
        let call = spawn.task.awaited.as_ref().filter(|_| spawn.how.again);
        let by_call = call.and_then(|call| self.tree.awaited_by(spawn.caller.id, call));
        by_call.or_else(|| self.tree.keyed(spawn.task.key.as_deref()?))
    }

    fn start_awaited(&mut self, spawn: AwaitedSpawn) {
        let (caller, how, existing) = (spawn.caller, spawn.how, self.existing(&spawn));
        let id = self.outbox.health().and_then(|()| match existing {
            Some(id) => Ok(id),
            None => Ok(self.spawn(caller, spawn.task, spawn.work)?.record.id),
        });
        let joining = id.map(|id| {
            let mut joining = self.join(caller, &[id], Access::Own, WaitFor::All);
            joining.cancels = how.cancels_if_abandoned.then_some((caller, id));
            if let Some((job, call)) = &spawn.within {
                self.awaits_children(job, *call, &joining, how.ends_at_steer);
            }
            joining
        });
        self.after_write(move |_, written| drop(spawn.reply.send(written.and(joining))));
    }
}
