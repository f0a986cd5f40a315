//! Calls that start a subagent and wait for it in one step: `run` and `delegate`.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::sync::oneshot;

use super::{Begun, Joining, State, Work, active::Wait};
use crate::{
    actors::job::Job,
    protocol::{
        Access, Awaited, Caller, Code, Keyed, Outcome, Record, Result, Status, SubagentId, Task,
        WaitFor,
    },
};

pub struct AwaitedSpawn {
    pub caller: Caller,
    /// The generation and the tool call that wait, unless the caller is outside.
    pub within: Option<(Arc<Job>, u32)>,
    pub task: Task,
    pub keyed: Option<Keyed>,
    pub work: Result<Work>,
    pub how: Awaiting,
    pub reply: oneshot::Sender<Result<Begun<Joining>>>,
}

#[derive(Clone, Copy, Default)]
pub struct Awaiting {
    pub max_wait: Option<Duration>,
    /// The call may have been made before, so its child may exist already.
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
        let parent = spawn.caller.id;
        queue.push_back(spawn);
        self.refuse_queued_if_steered(parent);
    }

    /// A steering message ends the wait for room as it does the wait for a child.
    pub(super) fn refuse_queued_if_steered(&mut self, parent: SubagentId) {
        let is_steered = (self.tree.get(parent)).is_some_and(|it| !it.latest.steers.is_empty());
        let Some(queue) = self.room_queues.0.get_mut(&parent).filter(|_| is_steered) else {
            return;
        };
        let ends = |spawn: &AwaitedSpawn| spawn.within.is_some() && spawn.how.ends_at_steer;
        let refused: VecDeque<_>;
        (refused, *queue) = queue.drain(..).partition(ends);
        for spawn in refused {
            let why = "not started: a message for you came while it waited for a place";
            let _ = spawn.reply.send(Err(Code::Busy.with(why)));
        }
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

    /// Whether the session is full, and a sibling at work will free a place. For a `run` that must
    /// be one which nobody waits for, since its caller may be a tool of any other.
    fn must_wait_for_room(&self, spawn: &AwaitedSpawn) -> bool {
        let is_run = spawn.task.awaited == Some(Awaited::Run);
        let will_free = |sibling: &Arc<Record>| !is_run || !self.is_joined(sibling.id);
        self.tree.make_room(self.limits.max_conversations).is_err()
            && self.tree.awaited_children(spawn.caller.id).any(will_free)
            && spawn.work.is_ok()
            && self.existing(spawn).is_none()
            && spawn
                .keyed
                .as_ref()
                .is_none_or(|keyed| self.tree.keys.find(keyed) == Ok(None))
    }

    fn is_joined(&self, id: SubagentId) -> bool {
        self.active
            .get(&id)
            .is_some_and(|it| !it.joiners.is_empty())
    }

    /// The subagent that an earlier attempt at this spawn has started.
    fn existing(&self, spawn: &AwaitedSpawn) -> Option<SubagentId> {
        // Calls from outside that ask for the same thing share an id, but not a child.
        let is_left = |child: &&Arc<Record>| {
            let ends_early = |it: &Outcome| !it.is_final() || it.status == Status::Cancelled;
            let is_over =
                child.is_disposable() || child.latest.outcome.as_ref().is_some_and(ends_early);
            spawn.within.is_some() || !is_over && !self.is_joined(child.id)
        };
        let call = spawn.task.awaited.as_ref().filter(|_| spawn.how.again);
        Some(
            self.tree
                .awaited_by(spawn.caller.id, call?)
                .find(is_left)?
                .id,
        )
    }

    fn start_awaited(&mut self, spawn: AwaitedSpawn) {
        let (caller, how, existing) = (spawn.caller, spawn.how, self.existing(&spawn));
        let begun = self.outbox.health().and_then(|()| match existing {
            Some(id) => self.look(caller, id).map(Begun::OnRecord),
            None => self.spawn(caller, spawn.task, spawn.keyed, spawn.work),
        });
        let joining = begun.map(|begun| {
            begun.map(|seen| {
                let id = seen.record.id;
                let mut joining = self.join(caller, &[id], Access::Own, WaitFor::All);
                joining.cancels = how.cancels_if_abandoned.then_some((caller, id));
                if let Some((job, call)) = &spawn.within {
                    self.awaits_children(job, *call, &joining, how.ends_at_steer);
                }
                joining
            })
        });
        self.after_write(move |_, written| drop(spawn.reply.send(written.and(joining))));
    }
}
