//! A store that keeps everything in this process.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt,
    future::ready,
    sync::Arc,
};

use parking_lot::Mutex;
use uuid::Uuid;

use super::contract::{Store, StoreFuture, Writer};
use crate::protocol::{
    Batch, Code, Committed, Error, Fact, History, KeptReport, LogEntry, OutputRange, Result,
    RunChange, RunId, Saved, SessionId, Snapshot, StoredSession, Transcript,
};

/// The largest history that is kept once its generation has ended.
const MAX_HISTORY_BYTES: usize = 2_000_000;
/// What the reports of a session's keys may take. Past that the oldest go, and their keys stay.
const MAX_REPORT_BYTES: usize = 64 << 20;

/// How many of its latest facts a session without an archive keeps at least, for streams that come late.
const SCRATCH_FACTS: usize = 1000;

/// Keeps sessions in memory until they are deleted, so that they can be closed and opened again
/// within one process. Clones are the same store.
///
/// A history over 2 MB is dropped when its generation ends. Opening a session that has a writer
/// fences that one off.
#[derive(Clone, Default)]
pub struct MemoryStore {
    sessions: Arc<Mutex<HashMap<SessionId, Session>>>,
    /// It serves one opening of one session, whose journal nobody will replay.
    is_scratch: bool,
}

#[derive(Default)]
struct Session {
    /// That of its latest writer, which alone may commit. It is random, so that none comes back after a deletion.
    epoch: u64,
    has_writer: bool,
    seq: u64,
    state: Snapshot,
    facts: Vec<Fact>,
    runs: BTreeMap<Uuid, Run>,
    reports: Reports,
}

#[derive(Default)]
struct Run {
    /// Once it has ended, one checkpoint that holds its whole history, so that it needs no other run.
    log: Vec<LogEntry>,
    output: Option<Arc<str>>,
}

#[derive(Default)]
struct Reports {
    by_key: BTreeMap<Uuid, KeptReport>,
    oldest_first: VecDeque<Uuid>,
    bytes: usize,
}

struct MemoryWriter {
    store: MemoryStore,
    session: SessionId,
    epoch: u64,
    seq: u64,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The store of a session that has no archive. It forgets everything when the session closes.
    pub(crate) fn scratch() -> Self {
        Self {
            is_scratch: true,
            ..Self::default()
        }
    }

    fn begin_epoch(&self, id: &SessionId, session: &mut Session) -> Box<dyn Writer> {
        (session.epoch, session.has_writer) = (fastrand::u64(..), true);
        Box::new(MemoryWriter {
            store: self.clone(),
            session: id.clone(),
            epoch: session.epoch,
            seq: session.seq,
        })
    }

    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Sessions) -> Result<T>,
    ) -> StoreFuture<'static, T> {
        Box::pin(ready(read(&self.sessions.lock())))
    }
}

type Sessions = HashMap<SessionId, Session>;

fn run<'a>(sessions: &'a Sessions, id: &RunId) -> Result<&'a Run> {
    let found = sessions
        .get(&id.session)
        .and_then(|it| it.runs.get(&id.run));
    found.ok_or_else(|| Code::NotFound.with("the store in memory does not hold it"))
}

fn history(sessions: &Sessions, history: &History) -> Result<Transcript> {
    let mut transcript = Transcript::default();
    for (id, most) in history.parts() {
        transcript.extend(run(sessions, id)?.log.iter().take(most).cloned());
    }
    Ok(transcript)
}

/// The session, unless it has had another writer since the one with this epoch.
fn owned<'a>(sessions: &'a mut Sessions, id: &SessionId, epoch: u64) -> Result<&'a mut Session> {
    let session = sessions.get_mut(id).filter(|it| it.epoch == epoch);
    session.ok_or_else(|| Code::Locked.with(format!("the session {id} has been opened elsewhere")))
}

fn no_session(session: &SessionId) -> Error {
    Code::NotFound.with(format!("the store has no session {session}"))
}

impl Store for MemoryStore {
    fn open<'a>(&'a self, id: &'a SessionId) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)> {
        Box::pin(async move {
            let mut sessions = self.sessions.lock();
            let session = sessions.entry(id.clone()).or_default();
            let mut stored = StoredSession::from(session.state.clone());
            session
                .facts
                .iter()
                .try_for_each(|fact| stored.apply(fact))?;
            Ok((self.begin_epoch(id, session), stored))
        })
    }

    fn reopen<'a>(&'a self, id: &'a SessionId, epoch: u64) -> StoreFuture<'a, Box<dyn Writer>> {
        Box::pin(async move {
            let mut sessions = self.sessions.lock();
            Ok(self.begin_epoch(id, owned(&mut sessions, id, epoch)?))
        })
    }

    fn facts<'a>(&'a self, id: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>> {
        self.read(|sessions| {
            let facts = &sessions.get(id).ok_or_else(|| no_session(id))?.facts;
            Ok(facts[facts.partition_point(|fact| fact.seq() <= after)..].to_vec())
        })
    }

    fn history<'a>(&'a self, wanted: &'a History) -> StoreFuture<'a, Transcript> {
        self.read(|sessions| history(sessions, wanted))
    }

    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>> {
        self.read(|sessions| {
            let has = |history: &History| history.parts().all(|(id, _)| run(sessions, id).is_ok());
            Ok(histories.iter().map(has).collect())
        })
    }

    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>> {
        self.read(|sessions| {
            let output = run(sessions, part.run())?.output.as_deref();
            let output = output.filter(|output| {
                output.len() == part.total_bytes() && output.starts_with(part.preview())
            });
            let output =
                output.ok_or_else(|| Code::NotFound.with("its run has written more since"))?;
            Ok(output.as_bytes()[part.bytes()].to_vec())
        })
    }

    fn report<'a>(&'a self, id: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport> {
        self.read(|sessions| {
            let report = sessions.get(id).and_then(|it| it.reports.by_key.get(&key));
            report
                .cloned()
                .ok_or_else(|| Code::NotFound.with("memory no longer holds it"))
        })
    }

    fn delete<'a>(&'a self, id: &'a SessionId) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            let mut sessions = self.sessions.lock();
            if sessions.get(id).is_some_and(|session| session.has_writer) {
                return Err(Code::Locked.with(format!("the session {id} is in use")));
            }
            sessions.remove(id).map(drop).ok_or_else(|| no_session(id))
        })
    }

    fn is_durable(&self) -> bool {
        false
    }

    fn max_history_bytes(&self) -> Option<usize> {
        Some(MAX_HISTORY_BYTES)
    }
}

impl Writer for MemoryWriter {
    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn seq(&self) -> u64 {
        self.seq
    }

    fn commit(&mut self, batch: Arc<Batch>) -> StoreFuture<'_, Committed> {
        Box::pin(ready(self.apply(&batch).map(|()| Committed::default())))
    }

    fn close(self: Box<Self>) -> StoreFuture<'static, ()> {
        if self.store.is_scratch {
            self.store.sessions.lock().clear();
        }
        Box::pin(ready(Ok(())))
    }
}

impl MemoryWriter {
    fn apply(&mut self, batch: &Batch) -> Result<()> {
        let sessions = &mut *self.store.sessions.lock();
        owned(sessions, &self.session, self.epoch)?;
        if batch.after != self.seq {
            return Ok(());
        }
        // A run's UUID sorts after those of the runs that it goes on from.
        batch
            .runs
            .values()
            .for_each(|change| self.change_run(sessions, change));
        let session = sessions
            .get_mut(&self.session)
            .expect("it was there a moment ago");
        for (key, report) in &batch.reports {
            session.reports.remove(key);
            if let Some(mut report) = report.clone() {
                report.output = session
                    .runs
                    .get(&report.run().run)
                    .and_then(|it| it.output.clone());
                session.reports.insert(*key, report);
            }
        }
        batch
            .released
            .iter()
            .for_each(|id| _ = session.runs.remove(&id.run));
        match &batch.state {
            _ if self.store.is_scratch => {
                let skipped = batch.facts.len().saturating_sub(SCRATCH_FACTS);
                let held = session.facts.len();
                if skipped > 0 || held > 2 * SCRATCH_FACTS {
                    session.facts.drain(
                        ..if skipped > 0 {
                            held
                        } else {
                            held - SCRATCH_FACTS
                        },
                    );
                }
                session.facts.extend_from_slice(&batch.facts[skipped..]);
            }
            Some(state) => (session.state, session.facts) = (state.clone(), Vec::new()),
            None => session.facts.extend_from_slice(&batch.facts),
        }
        (session.seq, self.seq) = (batch.last(), batch.last());
        Ok(())
    }

    fn change_run(&self, sessions: &mut Sessions, change: &RunChange) {
        let before = change
            .end
            .as_ref()
            .and_then(|end| history(sessions, &end.after).ok());
        let session = sessions
            .get_mut(&self.session)
            .expect("its writer has checked");
        let run = session.runs.entry(change.run.run).or_default();
        if change.begins {
            run.log.clear();
        }
        run.log
            .extend(change.entries.iter().map(|(_, entry)| entry.clone()));
        run.output = change.output.clone().or(run.output.take());
        match change.end.as_ref().map(|end| end.saved) {
            None | Some(Saved::Log) => {}
            Some(Saved::Checkpoint) => {
                let mut whole = before.unwrap_or_default();
                whole.extend(run.log.drain(..));
                run.log = vec![whole.into()];
            }
            Some(_) => run.log = Vec::new(),
        }
    }
}

impl Drop for MemoryWriter {
    fn drop(&mut self) {
        if let Some(session) = self.store.sessions.lock().get_mut(&self.session) {
            session.has_writer &= session.epoch != self.epoch;
        }
    }
}

impl Reports {
    fn insert(&mut self, key: Uuid, report: KeptReport) {
        self.bytes += report.bytes();
        self.by_key.insert(key, report);
        self.oldest_first.push_back(key);
        while let Some(oldest) = self
            .oldest_first
            .pop_front_if(|key| self.bytes > MAX_REPORT_BYTES || !self.by_key.contains_key(key))
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, key: &Uuid) {
        self.bytes -= self
            .by_key
            .remove(key)
            .as_ref()
            .map_or(0, KeptReport::bytes);
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("sessions", &self.sessions.lock().len())
            .finish()
    }
}
