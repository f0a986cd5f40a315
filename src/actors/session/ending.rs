//! From a decided end to a recorded one: ask, wait, confirm, write, tell.

use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{Instant, timeout_at};

use super::{Seen, State, active::Stop};
use crate::{
    actors::{job::Job, subagent::Message},
    protocol::{InlineRun, Outcome, Reason, Saved, SubagentId, Worktree},
    store::run::Seal,
};

/// How long a stop waits for a tool or model that blocks. A subtree's members wait side by side.
pub const GRACE: Duration = Duration::from_secs(5);
/// The largest history that is kept in memory where there is no archive.
const MAX_INLINE_BYTES: usize = 2_000_000;

impl State {
    pub(super) fn begin_stop(&mut self, id: SubagentId) {
        self.in_turn.remove(&id);
        self.watch_deadline(id);
        let (active, grace_until) = (self.active(id), Instant::now() + GRACE);
        active.job.cancel.cancel();
        active.slot.take_if(|slot| slot.pending().is_some());
        active.stop = Some(Stop::Asked { grace_until });
        active.send(Message::Stop { grace_until });
    }

    /// The generation's tasks and processes are gone or, if not `in_time`, given up on.
    pub fn stopped(&mut self, job: &Job, in_time: bool) {
        let active = self.active(job.id());
        if let Some(Stop::Asked { grace_until }) = active.stop {
            active.stop = Some(Stop::Confirmed {
                in_time,
                grace_until,
            });
            self.try_finish(job.id());
        }
    }

    /// Goes on to the end of a generation that has stopped, once its dependents have ended.
    fn try_finish(&mut self, id: SubagentId) {
        let Some(active) = self
            .active
            .get_mut(&id)
            .filter(|_| self.tree.can_finish(id))
        else {
            return;
        };
        let Some(
            confirmed @ Stop::Confirmed {
                in_time,
                grace_until,
            },
        ) = active.stop
        else {
            return;
        };
        active.stop = Some(Stop::Finishing);
        let job = active.job.clone();
        let mut isolation = job.isolation.lock();
        let Some((mut open, known)) = isolation.open.take().zip(isolation.known.clone()) else {
            return self.seal(id, in_time);
        };
        open.git.processes = Default::default();
        let (job, git) = (job.clone(), open.git.processes.clone());
        active.closing_worktree = Some(git.clone());
        let disk = self.me.env.shared.disk.clone();
        tokio::spawn(async move {
            // A tool that is still blocked may yet change the worktree.
            let closing = in_time.then(|| timeout_at(grace_until, disk.run(|| open.close())));
            let changes = match OptionFuture::from(closing).await {
                Some(Ok(Ok(changes))) => changes,
                Some(_) => Some("unknown: git could not check them in time".into()),
                None => Some("unknown: a tool was still at work".into()),
            };
            git.kill_now();
            let kept = changes.is_some().then_some(Worktree { changes, ..known });
            job.tell(move |state, job| {
                state.isolated(job, kept);
                state.active(id).stop = Some(confirmed);
                state.try_finish(id);
            });
        });
    }

    /// Has the run's last files written.
    fn seal(&mut self, id: SubagentId, in_time: bool) {
        let half_streamed = std::mem::take(&mut self.active(id).job.progress.draft.lock().text);
        self.say(id, half_streamed);
        let record = self.record_of(id).clone();
        let mut outcome = record.latest.outcome.clone().expect("its end is decided");
        let may_go_on = outcome.reason.is_some_and(Reason::can_continue);
        self.close_calls(id, may_go_on || self.active[&id].archive_failure.is_some());
        if !in_time {
            tracing::error!(parent: &self.active[&id].job.span, "gave up on a tool or model that blocks");
            let note =
                format!("; a tool or model was still blocked after {GRACE:?}, and was abandoned");
            outcome.failure = outcome.failure.map(|failure| failure + &note);
        }
        let never_began = outcome.reason == Some(Reason::Startup) && record.latest.turns == 0;
        let saved = if never_began {
            Saved::Unchanged
        } else {
            Saved::Checkpoint
        };

        let active = &self.active[&id];
        if let Some(run) = self.outbox.run(&record.latest.run) {
            run.seal = Some(Seal {
                outcome: outcome.clone(),
                finished_at: self.now,
                task: active.task.clone(),
                cwd: active
                    .job
                    .site
                    .get()
                    .unwrap_or(&self.me.env.site)
                    .cwd
                    .clone(),
                output: active.output.clone(),
                checkpoint: (!never_began).then(|| active.transcript.clone()),
                record,
            });
        }
        self.after_write(move |state, _| state.finish(id, outcome, saved));
    }

    fn finish(&mut self, id: SubagentId, mut outcome: Outcome, mut saved: Saved) {
        let mut active = self
            .active
            .remove(&id)
            .expect("only this ends a generation");
        let mut kept = InlineRun {
            output: active.output.clone(),
            checkpoint: None,
        };
        if let Some(failure) = &active.archive_failure {
            saved = Saved::Log;
            // Success needs its files. Any other final end stands, or reopening would undo it.
            if outcome.reason.is_none() || !outcome.is_final() {
                outcome = Reason::Archive.because(failure);
            }
        } else if self.me.env.storage().is_some() {
            kept.output = None;
        } else if saved == Saved::Checkpoint && active.transcript.bytes() > MAX_INLINE_BYTES {
            saved = Saved::Lost;
        } else if saved == Saved::Checkpoint {
            kept.checkpoint = Some(std::mem::take(&mut active.transcript));
        }
        if kept.output.is_some() || kept.checkpoint.is_some() {
            self.inline.insert(active.job.run.run, kept);
        }
        tracing::info!(parent: &active.job.span, status = %outcome.status, failure = outcome.failure, "ended");
        self.rules().finish(id, outcome, saved);

        let record = self.record_of(id).clone();
        for run in active
            .earlier_runs
            .iter()
            .filter(|run| record.runs().all(|needed| needed.run != **run))
        {
            self.inline.remove(run);
        }
        self.me.progress.remove(&id);
        let parent = record.parent;
        let seen = Seen {
            output: active.output.take(),
            ..self.seen(&record)
        };
        // The parent claims its slot before this one is free, and so goes ahead of new work.
        self.tell_joiners(&active.joiners, &seen);
        if let Some(above) = self.active.get(&parent) {
            above.job.signals.change(|flags| flags.children_ended += 1);
            self.rebalance(parent);
        }
        let actor = active.actor.take();
        drop(active);
        actor.inspect(|actor| actor.stop(None));
        self.admit_queued(parent);
        self.try_finish(parent);
    }
}
