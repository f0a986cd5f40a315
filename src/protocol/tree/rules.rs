//! Decisions about how generations end.

use std::{sync::Arc, time::Duration};

use super::{Record, Tree, record::interrupted};
use crate::protocol::{
    Awaited, Detail, EventKind, Fact, Limits, Outcome, Reason, RestartPolicy, Saved, SubagentId,
    Timestamp, Usage,
};

/// One step of a session: decisions about `tree` at the instant `now`.
///
/// A decision that is refused emits nothing. The others apply each fact as they emit it, so the
/// next decision already sees it.
pub struct Rules<'a> {
    pub tree: &'a mut Tree,
    pub limits: &'a Limits,
    pub now: Timestamp,
    pub facts: &'a mut Vec<Fact>,
}

impl Rules<'_> {
    /// Records a fact about the latest generation of `id`.
    pub fn emit(&mut self, id: SubagentId, kind: EventKind) {
        let generation = self.tree.get(id).map_or(0, |record| record.latest.number);
        self.emit_for(id, generation, kind);
    }

    pub(super) fn emit_for(&mut self, id: SubagentId, generation: u32, kind: EventKind) {
        self.emit_with(id, generation, kind, None);
    }

    pub(super) fn emit_with(
        &mut self,
        id: SubagentId,
        generation: u32,
        kind: EventKind,
        detail: Option<Detail>,
    ) {
        let fact = Fact {
            seq: self.tree.seq + 1,
            at: self.now,
            subagent_id: id,
            generation,
            kind,
            detail,
        };
        self.tree.apply(&fact);
        self.facts.push(fact);
    }

    /// Decides how `id` ends, and cancels everything that depends on it, and any siblings that must
    /// fail with it. The first cause wins.
    pub fn end(&mut self, id: SubagentId, outcome: Outcome) {
        let fails = outcome.is_failure() && self.tree.get(id).is_some_and(|it| it.latest.goes_on());
        self.end_subtree(id, outcome);
        let Some(parent) = fails.then(|| self.tree.all_or_none_parent(id)).flatten() else {
            return;
        };
        for sibling in Vec::from_iter(self.tree.dependents(parent).map(|it| it.id)) {
            self.end_subtree(
                sibling,
                Reason::SiblingFailed.because(format!("its sibling {id} did not complete")),
            );
        }
    }

    fn end_subtree(&mut self, id: SubagentId, outcome: Outcome) {
        let mut ending = vec![(id, outcome)];
        while let Some((next, outcome)) = ending.pop() {
            if !self.tree.get(next).is_some_and(|r| r.latest.goes_on()) {
                continue;
            }
            if outcome.is_final() {
                self.withdraw_children(next);
                self.close_questions(next);
            }
            let reason = match outcome.reason.is_some_and(Reason::can_continue) {
                true => Reason::Shutdown,
                false => Reason::ParentEnded,
            };
            self.emit(next, EventKind::Ending { outcome });
            let orphaned = || reason.because(format!("{id} ended early"));
            ending.extend(self.tree.dependents(next).map(|r| (r.id, orphaned())));
        }
    }

    /// Sees to it that `id` and all that worked for it are never continued. Where the work has
    /// ended as cut off, a `cancel` becomes its end.
    pub fn withdraw(&mut self, id: SubagentId, cancel: Option<Outcome>) {
        let mut unwanted = vec![(id, cancel)];
        while let Some((next, cancel)) = unwanted.pop() {
            let Some(record) = self
                .tree
                .get(next)
                .filter(|it| it.latest.may_be_continued())
            else {
                continue;
            };
            let orphaned = cancel
                .as_ref()
                .map(|_| Reason::ParentEnded.because(format!("{id} ended early")));
            let outcome = cancel.filter(|_| record.latest.is_cut_off());
            let children = self.tree.children(next).filter(|it| it.works_for_parent());
            unwanted.extend(children.map(|child| (child.id, orphaned.clone())));
            self.close_questions(next);
            self.emit(next, EventKind::Withdrawn { outcome });
        }
    }

    /// `id` has no more use for its questions, or for their answers.
    pub fn close_questions(&mut self, id: SubagentId) {
        for question_id in Vec::from_iter(self.tree.questions.asked_by(id)) {
            self.emit(id, EventKind::QuestionClosed { question_id });
        }
    }

    /// `parent` has moved on from whatever was cut off beneath it.
    pub(super) fn withdraw_children(&mut self, parent: SubagentId) {
        let children = self.tree.children(parent);
        let unwanted = children.filter(|it| it.works_for_parent() && it.latest.may_be_continued());
        for child in Vec::from_iter(unwanted.map(|child| child.id)) {
            self.withdraw(child, None);
        }
    }

    /// Ends everything that is active, since the time for all of it is up.
    pub fn expire(&mut self) {
        for id in self.ids_where(|record| record.latest.goes_on()) {
            self.end_subtree(
                id,
                Reason::Deadline.because("the time for the whole tree ran out"),
            );
        }
    }

    /// Ends everything that is active, each for the same reason.
    pub fn shut_down(&mut self, why: &str) {
        for id in self.ids_where(|record| record.latest.goes_on()) {
            let outcome = Reason::Shutdown.because(why);
            self.emit(id, EventKind::Ending { outcome });
        }
    }

    /// Counts a crash. Gives the pause before the restart, or fails the generation.
    pub fn crashed(&mut self, id: SubagentId, cause: &str, policy: &RestartPolicy) -> Duration {
        let Some(record) = self.tree.get(id).filter(|r| r.latest.goes_on()) else {
            return Duration::ZERO;
        };
        let age = |at: &&Timestamp| Duration::from_millis(self.now.saturating_sub(**at));
        let restarts = record.latest.live.restarted_at.iter().rev();
        let recent = restarts.take_while(|at| age(at) < policy.window).count();
        if recent >= policy.max_restarts {
            let failure = format!("crashed after {recent} restarts: {cause}");
            self.end(id, Reason::Crashed.because(failure));
            return Duration::ZERO;
        }
        let cause = crate::protocol::text::head(cause, 600).into();
        self.emit(id, EventKind::Restarted { cause });
        policy.backoff.saturating_mul(1 << recent.min(6))
    }

    /// Ends what was active in a tree that nobody runs any more, children first. An end that was
    /// decided stands, and a request that was in flight is counted at its estimate.
    ///
    /// `saved` is [`Saved::Log`] after a crash, and [`Saved::Unchanged`] in a snapshot, whose
    /// logs have grown since.
    pub fn interrupt(&mut self, saved: Saved) {
        let failed_to_archive =
            |it: &Record| it.latest.reason() == Some(Reason::Archive) && !it.latest.withdrawn;
        for id in self.ids_where(failed_to_archive) {
            self.emit(id, EventKind::Reopened);
        }
        let decided = |record: &Record| {
            // A snapshot's history lacks the answer of a generation that was about to complete.
            let stands =
                |it: &Outcome| it.is_final() && (saved == Saved::Log || it.reason.is_some());
            record.latest.outcome.clone().filter(stands)
        };
        let active = self.ids_where(|record| !record.latest.has_ended());
        for &id in &active {
            let record = &self.tree.records[&id];
            let parent = self
                .tree
                .get(record.parent)
                .filter(|it| it.id != id && record.works_for_parent());
            if parent.is_some_and(|parent| !parent.latest.has_ended() && decided(parent).is_some())
            {
                self.end(
                    id,
                    Reason::ParentEnded.because(format!("{} ended early", record.parent)),
                );
            }
        }
        for id in active.into_iter().rev() {
            let record = self.tree.records[&id].clone();
            if record.latest.goes_on() {
                let outcome = interrupted();
                self.emit(id, EventKind::Ending { outcome });
            }
            if let Some(estimate) = record.latest.in_flight {
                self.bill(id, record.setup.model.clone(), estimate.into());
            }
            self.finish(id, decided(&record).unwrap_or_else(interrupted), saved);
            // Its history lacks its prompt, so continuing would answer the one before.
            if saved == Saved::Unchanged {
                self.withdraw(id, None);
            }
        }
    }

    /// Records what a request to `model` has used.
    pub fn bill(&mut self, id: SubagentId, model: Arc<str>, usage: Usage) {
        let generation = self.tree.records[&id].latest.number;
        self.emit_with(
            id,
            generation,
            EventKind::Used { usage },
            Some(Detail::Model(model)),
        );
    }

    /// Records the end of a generation that [`Tree::can_finish`].
    pub fn finish(&mut self, id: SubagentId, outcome: Outcome, history: Saved) {
        self.emit(id, EventKind::Ended { outcome, history });
        // A tool call is never run again, so nobody would read what this went on to do.
        let record = &self.tree.records[&id];
        let is_function = |it: &Arc<Record>| it.setup.is_function();
        if record.latest.awaited == Some(Awaited::Code)
            && !self.tree.get(record.parent).is_some_and(is_function)
        {
            self.withdraw(id, None);
        }
    }

    fn ids_where(&self, wanted: impl Fn(&Record) -> bool) -> Vec<SubagentId> {
        let records = self.tree.records().filter(|record| wanted(record));
        records.map(|record| record.id).collect()
    }
}

impl Tree {
    /// [`Rules::interrupt`], for a tree whose facts nobody stores.
    pub fn interrupt(&mut self, saved: Saved, now: Timestamp) {
        let (limits, facts) = (&Limits::default(), &mut Vec::new());
        Rules {
            tree: self,
            limits,
            now,
            facts,
        }
        .interrupt(saved);
    }

    /// The parent of `id`, if `id` works for it and a failure of one of its children cancels the others.
    pub fn all_or_none_parent(&self, id: SubagentId) -> Option<SubagentId> {
        let child = self
            .get(id)
            .filter(|it| it.id != it.parent && it.works_for_parent())?;
        self.get(child.parent)?
            .setup
            .fails_together()
            .then_some(child.parent)
    }

    /// Whether the end of `id` is decided and nothing that depends on it is active.
    pub fn can_finish(&self, id: SubagentId) -> bool {
        let ending = |r: &Arc<Record>| !r.latest.goes_on() && !r.latest.has_ended();
        self.get(id).is_some_and(ending) && self.dependents(id).next().is_none()
    }
}
