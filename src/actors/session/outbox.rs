//! What a session has yet to write, and who waits for that.
//!
//! Events reach subscribers, and replies reach callers, only once the archive holds all that came
//! before them. The session itself never waits.

use std::{mem::take, sync::Arc};

use super::{SessionRef, State};
use crate::{
    actors::{
        Feed, Subscription,
        archivist::{Desk, Order},
    },
    protocol::{Error, Event, EventKind, Reason, Result, RunId, Snapshot},
    store::{Batch, run::RunWrite},
};

/// A journal is rewritten when its events outnumber its records by this much, and are this many.
const DEAD_RATIO: usize = 4;
const MIN_DEAD_EVENTS: usize = 20_000;
/// On closing, the bar is lower: the next opening gains, and nothing waits.
const MIN_DEAD_EVENTS_AT_CLOSE: usize = 2000;

pub type Waiter = Box<dyn FnOnce(&mut State, Result<()>) + Send>;

#[derive(Default)]
pub struct Outbox {
    /// `None` without an archive, where nothing waits.
    desk: Option<Arc<Desk>>,
    /// What gathers for the next batch, if anything does.
    next: Option<Batch>,
    waiting_for_next: Vec<Waiter>,
    /// Those who wait for the batch that the archivist has, and the last event in it.
    in_flight: Option<(Vec<Waiter>, u64)>,
    /// The events that the journal may not hold yet.
    unwritten: Vec<Event>,
    journal_events: usize,
    /// Why the last write to the journal failed.
    fault: Option<Error>,
    feed: Feed<Arc<Event>>,
}

impl Outbox {
    pub fn new(desk: Option<Arc<Desk>>, journal_events: usize) -> Self {
        Self {
            desk,
            journal_events,
            ..Self::default()
        }
    }

    pub fn take_desk(&mut self) -> Option<Arc<Desk>> {
        self.desk.take()
    }

    pub fn batch(&mut self) -> Option<&mut Batch> {
        self.desk
            .as_ref()
            .map(|_| self.next.get_or_insert_default())
    }

    /// What is to be written to a run's folder, if there is an archive.
    pub fn run(&mut self, run: &RunId) -> Option<&mut RunWrite> {
        Some(self.batch()?.runs.entry(run.clone()).or_default())
    }

    pub fn push(&mut self, event: Event) {
        match self.batch() {
            Some(batch) => {
                batch.journal.push(&event);
                self.journal_events += 1;
                self.unwritten.push(event);
            }
            None => self.feed.send(|| event.into()),
        }
    }

    pub fn is_mostly_dead(&self, records: usize, closing: bool) -> bool {
        match closing {
            true => self.journal_events > MIN_DEAD_EVENTS_AT_CLOSE.max(records),
            false => self.journal_events > MIN_DEAD_EVENTS.max(records * DEAD_RATIO),
        }
    }

    /// Has the journal begin afresh from `state`.
    pub fn rewrite(&mut self, state: impl FnOnce() -> Snapshot) {
        self.journal_events = 0;
        if let Some(batch) = self.batch() {
            batch.journal.restart(state());
        }
    }

    /// The events after all those so far.
    pub fn subscribe(&self, not_yet_pushed: usize) -> Subscription<Arc<Event>> {
        self.feed.subscribe(self.unwritten.len() + not_yet_pushed)
    }

    /// Makes `waiter` wait for all that has been pushed, or gives it back if that is written.
    pub fn hold(&mut self, waiter: Waiter) -> Option<Waiter> {
        match (&self.next, &mut self.in_flight) {
            (Some(_), _) => self.waiting_for_next.push(waiter),
            (None, Some((waiting, _))) => waiting.push(waiter),
            (None, None) => return Some(waiter),
        }
        None
    }

    /// Hands the archivist what has gathered, unless it still has the last batch.
    pub fn submit(&mut self, session: &SessionRef, last_seq: u64) {
        if let (Some(desk), None) = (&self.desk, &self.in_flight)
            && let Some(batch) = self.next.take()
        {
            self.in_flight = Some((take(&mut self.waiting_for_next), last_seq));
            let session_ = session.clone();
            session.env.shared.backlog.submit(Order {
                desk: desk.clone(),
                batch,
                done: Box::new(move |written| session_.tell(|state| state.written(written))),
            });
        }
    }

    /// Takes the archivist's word on the journal. Gives those who waited for it, and the events
    /// that it failed to write.
    pub fn landed(&mut self, journal: &Result<()>) -> (Vec<Waiter>, &[Event]) {
        let (waiting, last_seq) = self.in_flight.take().unwrap_or_default();
        let covered = self
            .unwritten
            .partition_point(|event| event.seq <= last_seq);
        self.fault = journal.clone().err();
        if journal.is_err() {
            return (waiting, &self.unwritten[..covered]);
        }
        for event in self.unwritten.drain(..covered) {
            self.feed.send(|| event.into());
        }
        (waiting, &[])
    }

    /// Has the archivist try a failed journal again.
    pub fn retry(&mut self) {
        if self.fault.is_some() {
            self.batch();
        }
    }

    pub fn health(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// Whether the state may be shown after a write with this result.
    ///
    /// A failure for the archive's sake is not meant to be found again, so it can be shown
    /// unwritten. Any other end state cannot.
    pub fn may_show(&self, written: Result<()>) -> Result<()> {
        let hidden_end = |event: &Event| match &event.kind {
            EventKind::Ended { outcome, .. } => outcome.reason != Some(Reason::Archive),
            EventKind::Restored | EventKind::Withdrawn { .. } => true,
            _ => false,
        };
        written.or_else(|error| {
            if self.unwritten.iter().any(hidden_end) {
                Err(error)
            } else {
                Ok(())
            }
        })
    }
}
