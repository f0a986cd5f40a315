//! The order of a session's writes, and of all that has to wait for them (S2, S3).
//!
//! Changes gather in one batch while the store has the one before, so a busy session needs few
//! commits. An effect is held until everything that came before it is committed.

use std::{collections::VecDeque, mem::take, sync::Arc};

use super::{command::Reply, effect::Effect};
use crate::protocol::{Batch, Error, EventKind, Fact, Reason, RunId, Snapshot, Timestamp, Tree};

/// How long a change that nobody waits for may wait for others to share its commit.
const LINGER_MS: u64 = 2;
/// The pauses before a failed batch is given again. If it still fails, those who wait are told, and
/// it goes on being given after the last of these.
const RETRY_MS: [u64; 3] = [50, 250, 1000];
/// A journal gives way to a new state when its facts outnumber its records by this much, and are this many.
const DEAD_RATIO: usize = 4;
const MIN_DEAD_FACTS: usize = 20_000;
/// On closing, the bar is lower: the next opening gains, and nothing waits.
const MIN_DEAD_FACTS_AT_CLOSE: usize = 2000;

/// A generation that is stopped in a request goes on to record its usage, its text so far and its end.
const FACTS_OF_A_STOP: usize = 3;

/// What becomes of a held effect if the store keeps failing.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnwritten {
    /// It turns into the store's error.
    Fail,
    /// It goes out, unless an end that it may show would be lost in a crash.
    Show,
}

type Held = Vec<(Effect, IfUnwritten)>;

#[derive(Default)]
pub struct Commits {
    pub next: Batch,
    held_for_next: Held,
    /// The batch that the store has, or has failed to commit.
    current: Option<Arc<Batch>>,
    held_for_current: Held,
    /// Whether the store's word on the current batch is still to come.
    is_writing: bool,
    failures: usize,
    /// Set once the current batch has failed all its first retries.
    fault: Option<Error>,
    /// Once the session is closing: the time after which a failure is not tried again.
    patient_until: Option<Timestamp>,
    /// When to give the store a batch that is not urgent, or that has failed.
    due: Option<Timestamp>,
    facts_since_state: usize,
    wants_state: bool,
}

impl Commits {
    pub fn new(seq: u64, facts_since_state: usize) -> Self {
        let mut commits = Self {
            facts_since_state,
            ..Self::default()
        };
        commits.next.after = seq;
        commits
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    pub fn due(&self) -> Option<Timestamp> {
        self.due
    }

    /// Holds `effect` until all changes so far are committed, or gives it back if it need not wait.
    pub fn hold(&mut self, effect: Effect, if_unwritten: IfUnwritten) -> Option<Effect> {
        if let Some(fault) = &self.fault {
            return Some(self.unwritten(effect, if_unwritten, fault));
        } else if self.has_changes() {
            self.held_for_next.push((effect, if_unwritten));
        } else if self.current.is_some() {
            self.held_for_current.push((effect, if_unwritten));
        } else {
            return Some(effect);
        }
        None
    }

    fn has_changes(&self) -> bool {
        self.wants_state || !self.next.is_empty()
    }

    /// Has the next batch replace the journal.
    pub fn write_state(&mut self) {
        self.wants_state = true;
    }

    /// The session is about to close. A batch that has kept failing gets one more try, at once.
    pub fn prepare_to_close(&mut self, tree: &Tree, patient_until: Timestamp) {
        self.patient_until = Some(patient_until);
        let facts = self.facts_since_state + self.next.facts.len();
        self.wants_state |= facts > MIN_DEAD_FACTS_AT_CLOSE.max(tree.entries());
        if self.fault.take().is_some() && !self.is_writing {
            self.due = Some(0);
        }
    }

    /// Whether [`Self::poll`] would begin a new batch.
    pub fn is_next_due(&self, now: Timestamp) -> bool {
        let is_urgent = !self.held_for_next.is_empty() || self.due.is_some_and(|due| due <= now);
        self.current.is_none() && is_urgent
    }

    /// The batch to give the store now, if any. `tree` must hold exactly the facts so far.
    pub fn poll(&mut self, now: Timestamp, tree: &Tree) -> Option<Arc<Batch>> {
        if self.is_next_due(now) {
            self.seal(tree);
        } else if self.current.is_none() && self.has_changes() {
            self.due.get_or_insert(now + LINGER_MS);
            return None;
        } else if self.due.is_none_or(|due| due > now) {
            return None;
        }
        (self.due, self.is_writing) = (None, true);
        self.current.clone()
    }

    fn seal(&mut self, tree: &Tree) {
        let mut batch = take(&mut self.next);
        self.next.after = batch.last();
        // Growing a list of megabytes step by step would be a tenth of a large cancel.
        let is_ending = |fact: &&Fact| matches!(fact.kind, EventKind::Ending { .. });
        let ending = batch.facts.iter().filter(is_ending).count();
        self.next.facts.reserve(ending * FACTS_OF_A_STOP);
        self.facts_since_state += batch.facts.len();
        let is_mostly_dead =
            self.facts_since_state > MIN_DEAD_FACTS.max(tree.entries() * DEAD_RATIO);
        if take(&mut self.wants_state) || is_mostly_dead {
            batch.state = Some(Snapshot::new(tree.clone(), Default::default()));
            self.facts_since_state = 0;
        }
        (self.current, self.held_for_current) = (Some(batch.into()), take(&mut self.held_for_next));
    }

    /// Gives the current batch again, or else an empty one, with which a new archivist takes the
    /// session's lock back.
    pub fn write_again(&mut self) {
        if self.current.is_none() || self.is_writing {
            (self.due, self.is_writing) = (Some(0), false);
        }
    }

    /// The store has committed the current batch.
    pub fn committed(&mut self, effects: &mut VecDeque<Effect>) {
        (self.is_writing, self.failures, self.fault) = (false, 0, None);
        effects.extend(self.current.take().map(Effect::Publish));
        effects.extend(take(&mut self.held_for_current).into_iter().map(|it| it.0));
    }

    /// The store has failed to. Says whether that has just become more than passing trouble.
    pub fn failed(&mut self, now: Timestamp, error: Error) -> bool {
        self.is_writing = false;
        self.due = Some(now + RETRY_MS[self.failures.min(RETRY_MS.len() - 1)]);
        self.failures += 1;
        let is_late = self.patient_until.is_some_and(|until| until <= now);
        (is_late || self.failures > RETRY_MS.len()) && self.fault.replace(error).is_none()
    }

    /// Lets go of all that is held, since the store keeps failing.
    pub fn give_up(&mut self, effects: &mut VecDeque<Effect>) {
        let held = [
            take(&mut self.held_for_current),
            take(&mut self.held_for_next),
        ];
        if let Some(fault) = &self.fault {
            effects.extend(
                held.into_iter()
                    .flatten()
                    .map(|(it, how)| self.unwritten(it, how, fault)),
            );
        }
    }

    fn unwritten(&self, effect: Effect, how: IfUnwritten, fault: &Error) -> Effect {
        // A failure for the archive's sake is not meant to be found again, so it can be shown unwritten.
        let is_hidden = |fact: &Fact| match &fact.kind {
            EventKind::Ended { outcome, .. } => outcome.reason != Some(Reason::Archive),
            EventKind::Restored | EventKind::Withdrawn { .. } => true,
            _ => false,
        };
        let may_show = how == IfUnwritten::Show && !self.uncommitted_facts().any(is_hidden);
        match effect {
            Effect::Reply(call, Ok(Reply::Collected(_))) if may_show => {
                Effect::Reply(call, Ok(Reply::Collected(false)))
            }
            Effect::Reply(call, _) if !may_show => Effect::Reply(call, Err(fault.clone())),
            Effect::Direct(call, _) => Effect::Direct(call, Err(fault.clone())),
            Effect::Closed(_) => Effect::Closed(Err(fault.clone())),
            effect => effect,
        }
    }

    fn uncommitted(&self) -> impl DoubleEndedIterator<Item = &Batch> {
        self.current.as_deref().into_iter().chain([&self.next])
    }

    pub fn uncommitted_facts(&self) -> impl Iterator<Item = &Fact> {
        self.uncommitted().flat_map(|batch| &batch.facts)
    }

    /// The output of a run, if the store does not have it yet.
    pub fn uncommitted_output(&self, run: &RunId) -> Option<Arc<str>> {
        (self.uncommitted().rev()).find_map(|batch| batch.runs.get(&run.run)?.output.clone())
    }

    /// Whether the store has yet to hear that `run` has begun.
    pub fn is_unknown_to_store(&self, run: &RunId) -> bool {
        self.uncommitted()
            .any(|batch| batch.runs.get(&run.run).is_some_and(|it| it.begins))
    }
}
