//! The machine's interface: open it, give it inputs, and take its effects.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    commits::{Commits, IfUnwritten},
    effect::{Effect, Input},
    machine::{Machine, Settings},
    phase::{StopStep, WorkPhase},
    timers::Timer,
};
use crate::protocol::{
    Caller, Code, Committed, Error, EventKind, Limits, Reason, Record, Result, RunId,
    StoredSession, SubagentId, Timestamp,
};

impl Machine {
    /// Takes over a stored session, in which whatever was active is now interrupted.
    pub fn open(now: Timestamp, settings: Settings, stored: StoredSession) -> Self {
        let mut machine = Self {
            settings,
            now,
            commits: Commits::new(stored.seq(), stored.facts),
            tree: stored.state.tree,
            active: Default::default(),
            slots: Default::default(),
            joins: Default::default(),
            askers: Default::default(),
            has_approver: false,
            queue: Default::default(),
            unconfirmed: Default::default(),
            snapshot_readers: Default::default(),
            timers: Default::default(),
            lifecycle: Default::default(),
            has_continued: false,
            facts_handled: 0,
            is_settled: true,
            effects: Default::default(),
        };
        machine.recover();
        machine.import(stored.state.inline);
        machine.step(now, Input::SemaphoreStarted);
        while machine.advance() {}
        machine
    }

    /// The records whose histories the store should have already.
    pub fn stored_records(&self) -> Vec<Arc<Record>> {
        let is_stored = |it: &&Arc<Record>| {
            !it.history
                .runs()
                .any(|run| self.commits.is_unknown_to_store(run))
        };
        self.tree.records().filter(is_stored).cloned().collect()
    }

    /// Takes one input. Follow it with [`Self::poll_effect`] until that has no more.
    pub fn step(&mut self, now: Timestamp, input: Input) {
        while self.advance() {}
        self.now = self.now.max(now);
        self.take(input);
        self.is_settled = false;
    }

    /// The next effect of the last input. They are worked out as they are asked for, so that those of
    /// a large cancel never pile up.
    pub fn poll_effect(&mut self) -> Option<Effect> {
        while self.effects.is_empty() && self.advance() {}
        self.effects.pop_front()
    }

    /// Does the next thing that follows from the last input, and says whether there was one.
    fn advance(&mut self) -> bool {
        if self.is_settled {
            return false;
        }
        if !(self.handle_next_fact() || self.fire_next_timer() || self.advance_lifecycle()) {
            self.submit();
            self.is_settled = true;
        }
        true
    }

    /// The time by which the machine needs its next input, if only a [`Input::Tick`].
    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers
            .next()
            .into_iter()
            .chain(self.commits.due())
            .min()
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Command(call) => self.command(call),
            Input::Confirm(call) => self.settle_call(call, true),
            Input::Abandon(call) => self.settle_call(call, false),
            Input::Progress(run, call, progress) if self.is_active(run) => {
                self.progress(run.subagent, call, progress);
            }
            Input::Progress(_, call, _) => self.refuse(call),
            Input::SubagentStarted(run) if self.is_active(run) => self.brief_actor(run.subagent),
            Input::Granted(claim) => self.granted(claim),
            Input::SemaphoreStarted => self.announce_slots(),
            Input::Written(written) => self.written(written),
            Input::ArchivistStarted => self.commits.write_again(),
            Input::Missing(runs) => {
                for id in Vec::from_iter(runs.iter().filter_map(|run| self.ended_with(run))) {
                    self.tree.amend(id, |record| record.is_unreadable = true);
                }
            }
            Input::Unreadable(run) => {
                if let Some(id) = self
                    .ended_with(&run)
                    .filter(|id| !self.record(*id).is_unreadable)
                {
                    self.rules().emit(id, EventKind::HistoryLost);
                }
            }
            Input::Limits(limits) => self.set_limits(limits),
            Input::Approver(has_approver) => self.set_approver(has_approver),
            Input::ApprovalDropped(id) => self.approval_dropped(id),
            Input::Close { drain_ms } => self.close(drain_ms),
            Input::SubagentStarted(_) | Input::Tick => {}
        }
    }

    /// The subagent whose latest generation is `run`, if that has ended.
    fn ended_with(&self, run: &RunId) -> Option<SubagentId> {
        let latest = &self.tree.get(run.subagent)?.latest;
        (latest.run == *run && latest.has_ended()).then_some(run.subagent)
    }

    /// The rules decide, and record each decision as a fact. This acts on the next such fact, if any.
    fn handle_next_fact(&mut self) -> bool {
        let Some(fact) = self.commits.next.facts.get(self.facts_handled) else {
            return false;
        };
        self.facts_handled += 1;
        let (id, generation) = (fact.subagent_id, fact.generation);
        match &fact.kind {
            _ if !self.active.contains_key(&id) || self.latest(id).number != generation => {}
            EventKind::Steered { .. } => self.steered(Caller::inside(id, generation)),
            EventKind::Spawned { .. }
            | EventKind::Resumed { .. }
            | EventKind::Working
            | EventKind::Waiting => self.watch_deadline(id),
            EventKind::Asked { question } => self.asked(&question.clone()),
            EventKind::Answered {
                question_id,
                answer,
            } => self.answered(id, *question_id, (**answer).clone()),
            EventKind::Ending { .. } => self.begin_stop(id),
            _ => {}
        }
        true
    }

    fn fire_next_timer(&mut self) -> bool {
        let Some(timer) = self.timers.pop_due(self.now) else {
            return false;
        };
        match timer {
            Timer::Deadline(id) => self.watch_deadline(id),
            Timer::Notices(id) => self.reconsider_answer(id),
            Timer::Hibernate(id) => self.hibernate(id),
            Timer::Join(call) => {
                self.answer_join(call, true);
                self.refuse_queued(call, "the session is full: try again");
            }
            Timer::Drain => self.close(None),
        }
        true
    }

    /// A steering message has been accepted. It ends each wait of its subagent that can end early.
    fn steered(&mut self, subagent: Caller) {
        self.send_steers(subagent.id, 1);
        for call in self.joins.ending_at_steer(subagent.id) {
            self.answer_join(call, false);
        }
        self.refuse_queued_if_wanted(subagent.id);
        self.reconsider_answer(subagent.id);
    }

    /// Sends the actor of `id` the latest `count` of the steering messages that wait for it (S5).
    fn send_steers(&mut self, id: SubagentId, count: usize) {
        let latest = self.latest(id);
        let numbered = (0..latest.live.steers_accepted)
            .rev()
            .zip(latest.steers.iter().rev());
        let steers = numbered
            .take(count)
            .map(|(number, text)| Effect::Steer((&latest.run).into(), number, text.clone()));
        for steer in Vec::from_iter(steers).into_iter().rev() {
            self.after_commit(steer, IfUnwritten::Show);
        }
    }

    /// Tells a new actor all that its predecessors were told.
    fn brief_actor(&mut self, id: SubagentId) {
        // The actors of the main agent's children are the session's own.
        let children = self
            .tree
            .active_children(id)
            .filter(|it| id != SubagentId::MAIN && self.active[&it.id].has_actor);
        self.effects
            .extend(children.map(|child| Effect::StartAgain(child.id)));
        self.send_steers(id, usize::MAX);
        if let WorkPhase::Stopping { deadline, step } = &self.active[&id].phase {
            self.effects.extend(match step {
                StopStep::Asked => Some(Effect::Stop(id, *deadline)),
                StopStep::Stopped(_) => None,
                StopStep::ClosingWorktree(_) => Some(Effect::CloseWorktree(id, *deadline)),
            });
        }
    }

    fn set_limits(&mut self, limits: Limits) {
        Arc::make_mut(&mut self.settings.bounds).limits = limits;
        self.announce_slots();
        for id in Vec::from_iter(self.active.keys().copied()) {
            self.watch_deadline(id);
        }
    }

    /// Whoever a write has failed is stopped before anybody who waited for that write goes on.
    fn written(&mut self, written: Result<Committed>) {
        match written {
            Ok(Committed { broken_runs }) => {
                for (run, cause) in broken_runs {
                    if self.is_active((&run).into()) {
                        self.fail_for_archive(run.subagent, &cause);
                    }
                }
                while self.handle_next_fact() {}
                self.commits.committed(&mut self.effects);
            }
            // Another writer has taken the session over, so this one must do nothing more.
            Err(
                error @ Error {
                    code: Code::Locked, ..
                },
            ) => {
                self.effects.push_back(Effect::Closed(Err(error)));
            }
            Err(error) => {
                if self.commits.failed(self.now, error.clone()) {
                    let facts = self.commits.uncommitted_facts();
                    for id in BTreeSet::from_iter(facts.map(|fact| fact.subagent_id)) {
                        self.fail_for_archive(id, &error.message);
                    }
                    while self.handle_next_fact() {}
                    self.commits.give_up(&mut self.effects);
                }
            }
        }
    }

    fn fail_for_archive(&mut self, id: SubagentId, cause: &str) {
        let failure = format!("its archive could not be written: {cause}");
        self.rules().end(id, Reason::Archive.because(failure));
    }

    fn submit(&mut self) {
        if self.commits.is_next_due(self.now) {
            // By its facts an archivist tells whether a batch that it has lost track of was committed.
            let batch = &self.commits.next;
            let grown = batch
                .runs
                .values()
                .find(|change| !change.begins && !change.entries.is_empty());
            if let Some(id) = grown
                .filter(|_| batch.facts.is_empty())
                .map(|it| it.run.subagent)
            {
                self.rules().emit(id, EventKind::Noted);
            }
            self.facts_handled = 0;
        }
        self.effects
            .extend(self.commits.poll(self.now, &self.tree).map(Effect::Commit));
    }
}
