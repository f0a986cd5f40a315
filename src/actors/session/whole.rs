//! What happens to a session as a whole: recovery, restoring, draining and closing.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{SessionRef, State, handle::Reply};
use crate::{
    actors::Subscription,
    protocol::{Caller, Code, Event, EventKind, InlineRun, Result, Snapshot, SubagentId},
    store::{Lease, run::Seal},
};

/// What the session waits to do once its work has stopped.
#[derive(Default)]
pub struct Mode {
    restores: VecDeque<Restore>,
    closing: Option<Closing>,
}

struct Restore {
    snapshot: Snapshot,
    leases: Vec<Lease>,
    /// Keeps cleanup out of the session's own folder until the new tree says what it needs.
    own_folder: Option<Lease>,
    reply: Reply<()>,
}

enum Closing {
    /// Turns in progress may finish, until the timer fires.
    Draining(#[expect(dead_code, reason = "dropping it cancels it")] AbortOnDropHandle<()>),
    Stopping,
    Writing,
}

impl Mode {
    pub fn is_draining(&self) -> bool {
        matches!(self.closing, Some(Closing::Draining(_)))
    }

    /// Whether `caller` may add work. A turn that a drain lets finish may: its calls must not be
    /// lost, and what it spawns stays queued for the next process.
    pub fn accepts(&self, caller: Caller, session: &SessionRef) -> Result<()> {
        if self.closing.is_some() && !(self.is_draining() && caller.generation.is_some()) {
            Err(session.closed())
        } else if !self.restores.is_empty() {
            Err(Code::Busy.with("the session is restoring a snapshot: try again"))
        } else {
            Ok(())
        }
    }
}

impl State {
    /// Journals a recovery, and gives each run that was cut off its `meta.json`.
    pub(super) fn recover(&mut self, events: Vec<Event>) {
        for event in &events {
            if let (EventKind::Ended { outcome, .. }, Some(record)) =
                (&event.kind, self.tree.get(event.subagent_id))
                && let Some(run) = self.outbox.run(&record.latest.run)
            {
                run.seal = Some(Seal {
                    record: record.clone(),
                    outcome: outcome.clone(),
                    finished_at: record.latest.last_activity_at,
                    task: record.latest.prompt.clone(),
                    cwd: self.tree.cwd(
                        record.id,
                        self.tree
                            .workspace
                            .as_ref()
                            .unwrap_or(&self.me.env.site.cwd),
                    ),
                    output: None,
                    checkpoint: None,
                });
            }
        }
        self.events = events;
    }

    /// The state for a host to keep, which names no folder of this machine.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::new(self.tree.portable(), self.inline.clone());
        // With an archive, the output of an active generation is in its log.
        if self.me.env.storage().is_some() {
            return snapshot;
        }
        for active in self.active.values() {
            let (output, checkpoint) = (active.output.clone(), None);
            snapshot
                .inline
                .insert(active.job.run.run, InlineRun { output, checkpoint });
        }
        snapshot
    }

    pub fn subscribe(&self) -> Subscription<Arc<Event>> {
        self.outbox.subscribe(self.events.len())
    }

    /// Stops all work, and then takes over `snapshot`, in which nothing is active.
    pub fn restore(
        &mut self,
        snapshot: Snapshot,
        leases: Vec<Lease>,
        own_folder: Option<Lease>,
        reply: Reply<()>,
    ) {
        match self.outbox.health() {
            _ if self.mode.closing.is_some() => reply.send(Err(self.me.closed())),
            Err(error) => reply.send(Err(error)),
            Ok(()) => {
                self.rules().shut_down("a snapshot was restored");
                self.mode.restores.push_back(Restore {
                    snapshot,
                    leases,
                    own_folder,
                    reply,
                });
            }
        }
    }

    pub(super) fn close(&mut self, drain: Option<Duration>) {
        match (&self.mode.closing, drain) {
            (None, Some(timeout)) => {
                self.mode.closing = Some(Closing::Draining(
                    self.after(timeout, |state| state.close(None)),
                ));
                for active in self.active.values() {
                    active.job.signals.change(|flags| flags.draining = true);
                }
                for id in self.in_turn.clone() {
                    self.rebalance(id);
                }
            }
            (None | Some(Closing::Draining(_)), None) => {
                self.mode.closing = Some(Closing::Stopping);
                self.rules().shut_down("its session was closed");
            }
            _ => {}
        }
    }

    /// Does the next thing that was waiting for work to stop, and says whether there was one.
    pub(super) fn advance_mode(&mut self) -> bool {
        if self.mode.is_draining() && self.in_turn.is_empty() {
            self.close(None);
        } else if !self.active.is_empty() {
            return false;
        } else if let Some(restore) = self.mode.restores.pop_front() {
            self.take_over(restore);
        } else if matches!(self.mode.closing, Some(Closing::Stopping)) {
            self.mode.closing = Some(Closing::Writing);
            self.compact_journal(true);
            self.outbox.retry();
            self.after_write(|state, written| state.me.finish_closing(written.is_ok()));
        } else {
            return false;
        }
        true
    }

    fn take_over(&mut self, restore: Restore) {
        let Restore {
            snapshot,
            leases,
            own_folder,
            reply,
        } = restore;
        for record in self.tree.restore(snapshot.tree, self.now) {
            self.keep_report(&record);
        }
        self.inline = snapshot.inline;
        let old_leases = std::mem::replace(&mut self.leases, leases);
        self.rewrite_journal();
        self.rules().emit(SubagentId::MAIN, EventKind::Restored);
        self.after_write(move |state, written| {
            drop((old_leases, own_folder));
            state.me.env.shared.cleanup.notify_one();
            reply.send(written);
        });
    }

    #[cfg(feature = "testkit")]
    pub fn actor_of(&self, id: SubagentId) -> Option<ractor::ActorCell> {
        Some(self.active.get(&id)?.actor.as_ref()?.get_cell())
    }
}
