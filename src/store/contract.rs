//! What a store has to do.

use std::{future::ready, path::Path, pin::Pin, sync::Arc};

use uuid::Uuid;

use crate::protocol::{
    Batch, Committed, Fact, History, KeptReport, OutputRange, Result, SessionId, StoredSession,
    Transcript,
};

/// What the methods of a [`Store`] return. Write it as `Box::pin(async move { … })`, and do not block in it.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// Keeps sessions, so that they can be read and opened again.
///
/// Its errors have one of three codes. [`NotFound`](crate::Code::NotFound) is for what is missing or
/// damaged, and [`Locked`](crate::Code::Locked) for a session that another writer has.
/// [`Archive`](crate::Code::Archive) is for all other trouble, which is taken as likely to pass. A call that
/// panics or takes over 30 seconds counts as that too. Do blocking work in `tokio::task::spawn_blocking`.
pub trait Store: Send + Sync + 'static {
    /// Gives the one writer of a session, which is new if the store lacks it, and what it holds.
    ///
    /// While an earlier writer exists, a store either refuses with `Locked`, or begins a new epoch
    /// and from then on refuses the commits of the earlier one.
    fn open<'a>(
        &'a self,
        session: &'a SessionId,
    ) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)>;

    /// Gives a writer in place of the one with this [epoch](Writer::epoch), which has panicked, hung or been lost.
    ///
    /// If the session has been opened since, it refuses with `Locked` and leaves the new owner alone.
    /// Otherwise a commit of the old writer that is still under way
    /// either shows in [`Writer::seq`] or never takes effect.
    fn reopen<'a>(&'a self, session: &'a SessionId, epoch: u64)
    -> StoreFuture<'a, Box<dyn Writer>>;

    /// The facts of a session after the one numbered `after`, in order. Those before its latest
    /// [state](Batch::state) may be gone. A session that it lacks is `NotFound`, and is not made by this.
    fn facts<'a>(&'a self, session: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>>;

    /// The conversation that `history` stands for. Where `entries` gives a run's log, and `after` what
    /// its [`RunEnd`](super::RunEnd) named, that is:
    ///
    /// ```
    /// # use subagent::{RunId, store::{History, LogEntry, Transcript}};
    /// # fn entries(_: &RunId) -> Vec<LogEntry> { Vec::new() }
    /// # fn after(_: &RunId) -> History { History::default() }
    /// fn read(history: &History) -> Transcript {
    ///     let mut transcript = history.checkpoint().map(|run| read(&after(run))).unwrap_or_default();
    ///     for (run, most) in history.parts() {
    ///         transcript.extend(entries(run).into_iter().take(most));
    ///     }
    ///     transcript
    /// }
    /// ```
    fn history<'a>(&'a self, history: &'a History) -> StoreFuture<'a, Transcript>;

    /// Whether each history exists, found out without reading it. One that cannot be checked just now does.
    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>>;

    /// A part of a run's output.
    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>>;

    /// The report that a [batch](Batch::reports) has put under `key`.
    fn report<'a>(&'a self, session: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport>;

    /// Deletes a session with its runs, unless it has a writer.
    fn delete<'a>(&'a self, session: &'a SessionId) -> StoreFuture<'a, ()>;

    /// Whether its runs outlive the process. If not, a snapshot carries its histories and outputs
    /// along, and a fork its parent's history, in place of references to them.
    fn is_durable(&self) -> bool {
        true
    }

    /// The size above which it does not keep the history of a generation that has ended.
    fn max_history_bytes(&self) -> Option<usize> {
        None
    }

    /// The local folder in which it creates a run's [`artifacts`](crate::RunId::artifacts) when that
    /// begins. Worktrees go there too. Without one, runs have no folder.
    fn folder(&self) -> Option<&Path> {
        None
    }

    /// Work in the background, such as deleting old runs. A supervisor polls it for as long as it lives.
    fn maintain(&self) -> StoreFuture<'_, ()> {
        Box::pin(ready(Ok(())))
    }
}

/// Commits the batches of one session, one at a time. Dropping it is as if its process had died.
pub trait Writer: Send + 'static {
    /// Changes whenever its session is [opened](Store::open).
    fn epoch(&self) -> u64;

    /// The `seq` of the last fact that it has committed, or that the session had when it was opened.
    fn seq(&self) -> u64;

    /// Keeps all of `batch` or none of it, and returns once it would outlive a power cut and every
    /// read shows it.
    ///
    /// After an error the same batch comes again. If the first try took effect after all, the
    /// second must change nothing. An error with the code `Locked` stops the session at once.
    fn commit(&mut self, batch: Arc<Batch>) -> StoreFuture<'_, Committed>;

    /// Flushes and releases the session, so that another writer can open it.
    fn close(self: Box<Self>) -> StoreFuture<'static, ()>;
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn open<'a>(
        &'a self,
        session: &'a SessionId,
    ) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)> {
        (**self).open(session)
    }

    fn reopen<'a>(
        &'a self,
        session: &'a SessionId,
        epoch: u64,
    ) -> StoreFuture<'a, Box<dyn Writer>> {
        (**self).reopen(session, epoch)
    }

    fn facts<'a>(&'a self, session: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>> {
        (**self).facts(session, after)
    }

    fn history<'a>(&'a self, history: &'a History) -> StoreFuture<'a, Transcript> {
        (**self).history(history)
    }

    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>> {
        (**self).has_histories(histories)
    }

    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>> {
        (**self).output(part)
    }

    fn report<'a>(&'a self, session: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport> {
        (**self).report(session, key)
    }

    fn delete<'a>(&'a self, session: &'a SessionId) -> StoreFuture<'a, ()> {
        (**self).delete(session)
    }

    fn is_durable(&self) -> bool {
        (**self).is_durable()
    }

    fn max_history_bytes(&self) -> Option<usize> {
        (**self).max_history_bytes()
    }

    fn folder(&self) -> Option<&Path> {
        (**self).folder()
    }

    fn maintain(&self) -> StoreFuture<'_, ()> {
        (**self).maintain()
    }
}
