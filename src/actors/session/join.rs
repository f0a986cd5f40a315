//! Joins. The session gathers the ends that one waits for, and wakes its caller once.

use std::collections::BTreeMap;

use tokio::sync::oneshot;

use super::{Seen, SessionRef, State, active::Wait};
use crate::{
    actors::job::Job,
    protocol::{Access, Caller, Result, SubagentId, WaitFor},
};

/// The joins that are waiting, by key.
#[derive(Default)]
pub struct Joins {
    waiting: BTreeMap<u64, Join>,
    last_key: u64,
}

struct Join {
    items: Vec<Item>,
    /// How many more ends satisfy it.
    missing: usize,
    /// The tool call that does nothing but wait for it.
    call: Option<(SubagentId, u32)>,
    reply: oneshot::Sender<Waited>,
}

enum Item {
    Active(SubagentId),
    Settled(Result<Seen>),
}

/// Where in which join the end of a generation goes.
#[derive(Clone, Copy)]
pub struct Joiner {
    key: u64,
    index: usize,
}

/// The generations that a join was bound to, as they stood when its wait was over.
pub struct Waited {
    pub seen: Vec<Result<Seen>>,
    pub timed_out: bool,
}

/// The caller's end of a join. Dropping it withdraws the join.
pub struct Joining {
    session: SessionRef,
    key: u64,
    reply: oneshot::Receiver<Waited>,
    /// The child that is cancelled if the join is withdrawn, and in whose name.
    pub(super) cancels: Option<(Caller, SubagentId)>,
}

impl Joining {
    /// Waits until the join is satisfied, or until `give_up`, which says whether time ran out.
    pub async fn until(mut self, give_up: impl Future<Output = bool>) -> Result<Waited> {
        let waited = tokio::select! {
            biased;
            waited = &mut self.reply => waited,
            timed_out = give_up => {
                self.give_up(timed_out);
                (&mut self.reply).await
            }
        };
        waited.map_err(|_| self.session.closed())
    }

    fn give_up(&self, timed_out: bool) {
        let key = self.key;
        self.session
            .tell(move |state| state.answer_join(key, timed_out));
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.give_up(false);
            if let Some((caller, child)) = self.cancels {
                (self.session).tell(move |state| drop(state.rules().cancel(caller, child)));
            }
        }
    }
}

impl State {
    /// Binds to the latest generations of `ids`.
    pub fn join(
        &mut self,
        caller: Caller,
        ids: &[SubagentId],
        access: Access,
        wait_for: WaitFor,
    ) -> Joining {
        self.joins.last_key += 1;
        let key = self.joins.last_key;
        let (mut items, mut active, mut ended) = (Vec::with_capacity(ids.len()), 0, 0);
        for (index, &id) in ids.iter().enumerate() {
            let found = self.tree.find(caller, id, access);
            items.push(match (found, self.active.get_mut(&id)) {
                (Ok(_), Some(generation)) => {
                    generation.joiners.push(Joiner { key, index });
                    active += 1;
                    Item::Active(id)
                }
                (found, _) => {
                    ended += usize::from(found.is_ok());
                    Item::Settled(found.map(|record| self.seen(record)))
                }
            });
        }
        let missing = match wait_for {
            WaitFor::All => active,
            WaitFor::Any => usize::from(active > 0 && ended == 0),
        };
        let (reply, replied) = oneshot::channel();
        let join = Join {
            items,
            missing,
            call: None,
            reply,
        };
        self.joins.waiting.insert(key, join);
        if missing == 0 {
            self.answer_join(key, false);
        }
        Joining {
            session: self.me.clone(),
            key,
            reply: replied,
            cancels: None,
        }
    }

    /// A tool call of `job` is about to wait for `joining`, which may free its slot.
    pub fn awaits_children(
        &mut self,
        job: &Job,
        call: u32,
        joining: &Joining,
        ends_at_steer: bool,
    ) {
        let id = job.id();
        let waits = self.is_active(job) && (!ends_at_steer || self.latest(id).steers.is_empty());
        if let Some(join) = self.joins.waiting.get_mut(&joining.key).filter(|_| waits) {
            join.call = Some((id, call));
            self.awaits(job, call, Wait::Children);
        }
    }

    /// Tells the joins that are bound to a generation of its end.
    pub(super) fn tell_joiners(&mut self, joiners: &[Joiner], end: &Seen) {
        for &Joiner { key, index } in joiners {
            let Some(join) = self.joins.waiting.get_mut(&key) else {
                continue;
            };
            join.items[index] = Item::Settled(Ok(end.clone()));
            join.missing -= 1;
            if join.missing == 0 {
                self.answer_join(key, false);
            }
        }
    }

    /// Ends the wait of a join, unless that is over already.
    fn answer_join(&mut self, key: u64, timed_out: bool) {
        let Some(join) = self.joins.waiting.remove(&key) else {
            return;
        };
        let settle = |item| match item {
            Item::Settled(seen) => seen,
            Item::Active(id) => {
                if let Some(active) = self.active.get_mut(&id) {
                    active.joiners.retain(|joiner| joiner.key != key);
                }
                Ok(self.seen(self.record_of(id)))
            }
        };
        let _ = join.reply.send(Waited {
            seen: join.items.into_iter().map(settle).collect(),
            timed_out,
        });
        if let Some((id, call)) = join.call
            && let Some(caller) = self.active.get_mut(&id)
            && caller.waits.remove(&call).is_some()
        {
            self.rebalance(id);
        }
    }
}
