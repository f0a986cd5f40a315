//! Spawning and joining in one step, and waiting for room to do so.

use std::sync::Arc;

use super::{
    command::{CallId, Reply},
    commits::IfUnwritten,
    effect::Effect,
    machine::Machine,
    queue::QueuedSpawn,
    timers::Timer,
};
use crate::protocol::{Access, Awaited, Code, Outcome, Record, Status, SubagentId, Wait, WaitFor};

const WANTED: &str =
    "not started: a message or a question for you came while it waited for a place";

impl Machine {
    /// Spawns and joins, or in a full session waits for a sibling to free a place first.
    pub(super) fn spawn_and_join(&mut self, queued: QueuedSpawn) {
        let QueuedSpawn {
            call,
            caller,
            tool_call,
            ..
        } = queued;
        if !self.must_wait_for_room(&queued) {
            self.start_queued(queued);
        } else if self.is_wanted_elsewhere(&queued) {
            self.reply(call, Err(Code::Busy.with(WANTED)));
        } else {
            self.limit_join(call, queued.how().patience);
            self.set_wait(caller, tool_call, call, Some(Wait::Children));
            self.queue.push(queued);
        }
    }

    /// A steering message or a question ends a wait for room, as it does the wait for a child.
    fn is_wanted_elsewhere(&self, queued: &QueuedSpawn) -> bool {
        let (patience, to) = (
            queued.how().patience,
            queued.caller.generation.map(|_| queued.caller.id),
        );
        patience.ends_at_steer && self.is_steered(queued.caller)
            || patience.ends_at_question && self.tree.questions.addressed_to(to).next().is_some()
    }

    /// `parent` has been steered or asked.
    pub(super) fn refuse_queued_if_wanted(&mut self, parent: SubagentId) {
        let wanted = self
            .queue
            .under(parent)
            .filter(|it| self.is_wanted_elsewhere(it));
        for call in Vec::from_iter(wanted.map(|it| it.call)) {
            self.refuse_queued(call, WANTED);
        }
    }

    /// The end of `id` has been decided. If that cancels its siblings, those that wait for a place never start.
    pub(super) fn refuse_queued_siblings(&mut self, id: SubagentId) {
        let has_failed = self
            .latest(id)
            .outcome
            .as_ref()
            .is_some_and(Outcome::is_failure);
        let Some(parent) = has_failed
            .then(|| self.tree.all_or_none_parent(id))
            .flatten()
        else {
            return;
        };
        let siblings = self
            .queue
            .under(parent)
            .filter(|it| it.caller.generation.is_some());
        for call in Vec::from_iter(siblings.map(|it| it.call)) {
            self.refuse_queued(
                call,
                &format!("not started: its sibling {id} did not complete"),
            );
        }
    }

    /// Does nothing unless `call` waits for room.
    pub(super) fn refuse_queued(&mut self, call: CallId, why: &str) {
        if let Some(QueuedSpawn {
            caller, tool_call, ..
        }) = self.queue.remove(call)
        {
            self.timers.set(Timer::Join(call), None);
            self.reply(call, Err(Code::Busy.with(why)));
            self.set_wait(caller, tool_call, call, None);
        }
    }

    /// A child of `parent` has ended, so its spawns may no longer have to wait.
    pub(super) fn admit_queued(&mut self, parent: SubagentId) {
        let admitted = |it: &Self| {
            Some(
                it.queue
                    .under(parent)
                    .next()
                    .filter(|next| !it.must_wait_for_room(next))?
                    .call,
            )
        };
        while let Some(mut next) = admitted(self).and_then(|call| self.queue.remove(call)) {
            // Its time has been running since it was queued.
            next.spawn
                .join
                .iter_mut()
                .for_each(|join| join.patience.limit_ms = None);
            self.start_queued(next);
        }
    }

    /// Whether the session is full, and a sibling at work will free a place. For a `run` that must
    /// be one which nobody waits for, since its caller may be a tool of any other. And a wait that no
    /// question ends cannot count on a sibling that may be waiting for the caller's answer.
    fn must_wait_for_room(&self, queued: &QueuedSpawn) -> bool {
        let (spawn, is_run) = (&queued.spawn, queued.how().awaited == Awaited::Run);
        let will_free = |sibling: &Arc<Record>| match is_run {
            true => !self.joins.is_joined(sibling.id),
            false => sibling.latest.skips_parent || queued.how().patience.ends_at_question,
        };
        self.tree
            .make_room(self.settings.bounds.limits.max_conversations)
            .is_err()
            && self.tree.awaited_children(queued.caller.id).any(will_free)
            && spawn.work.is_ok()
            && self.child_of_earlier_attempt(queued).is_none()
            && (spawn.keyed.as_ref()).is_none_or(|keyed| self.tree.keys.find(keyed) == Ok(None))
    }

    fn child_of_earlier_attempt(&self, queued: &QueuedSpawn) -> Option<&Arc<Record>> {
        // Calls from outside that ask for the same thing share an id, but not a child.
        let is_left = |child: &&Arc<Record>| {
            let ends_early = |it: &Outcome| !it.is_final() || it.status == Status::Cancelled;
            let is_over =
                child.is_disposable() || child.latest.outcome.as_ref().is_some_and(ends_early);
            queued.tool_call.is_some() || !is_over && !self.joins.is_joined(child.id)
        };
        let how = Some(queued.how()).filter(|how| how.again)?;
        self.tree
            .awaited_by(queued.caller.id, &how.awaited)
            .find(is_left)
    }

    /// A call that is made again starts anew if its child was cut off and not continued. That one must then never go on.
    fn withdraw_earlier_attempts(&mut self, queued: &QueuedSpawn) {
        let how = Some(queued.how()).filter(|how| how.again && queued.spawn.work.is_ok());
        let earlier = how
            .into_iter()
            .flat_map(|how| self.tree.awaited_by(queued.caller.id, &how.awaited));
        for id in Vec::from_iter(earlier.map(|it| it.id)) {
            self.rules().withdraw(id, None);
        }
    }

    fn start_queued(&mut self, queued: QueuedSpawn) {
        let QueuedSpawn {
            call,
            caller,
            tool_call,
            ..
        } = queued;
        let patience = queued.how().patience;
        let begun = match (self.commits.fault(), self.child_of_earlier_attempt(&queued)) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Some(child)) => Ok(Reply::One(self.seen(child))),
            (None, None) => {
                self.withdraw_earlier_attempts(&queued);
                self.spawn(caller, *queued.spawn)
            }
        };
        let Ok(Reply::One(child)) = begun else {
            self.timers.set(Timer::Join(call), None);
            self.set_wait(caller, tool_call, call, None);
            return self.after_commit(Effect::Reply(call, begun), IfUnwritten::Fail);
        };
        let join = self.bind_join(caller, &[child.record.id], Access::Own, WaitFor::All);
        self.begin_join(call, join, tool_call, patience);
    }
}
