//! Keeping a store's panics and hangs from whoever calls it.

use std::{panic::AssertUnwindSafe, path::Path, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::timeout;
use uuid::Uuid;

use super::contract::{Store, StoreFuture, Writer};
use crate::protocol::{
    Code, Fact, History, KeptReport, OutputRange, Result, SessionId, StoredSession, Transcript,
    text::panic_message,
};

/// How long a store may take over one call. So not even one that hangs holds up a shutdown for good.
const DEADLINE: Duration = Duration::from_secs(30);

/// Runs a call into a store. An error says that it has panicked, or has been given up on.
pub async fn guarded<T>(call: impl Future<Output = T>) -> Result<T> {
    let within_deadline = async { timeout(DEADLINE, call).await };
    match AssertUnwindSafe(within_deadline).catch_unwind().await {
        Ok(Ok(returned)) => Ok(returned),
        Ok(Err(_)) => Err(Code::Archive.with(format!("the store gave no answer in {DEADLINE:?}"))),
        Err(panic) => {
            Err(Code::Archive.with(format!("the store panicked: {}", panic_message(&*panic))))
        }
    }
}

/// A host's store, each of whose calls is [`guarded`]. Those of its writers are the archivist's to guard.
pub struct Guarded(pub Arc<dyn Store>);

fn guard<'a, T>(call: impl FnOnce() -> StoreFuture<'a, T> + Send + 'a) -> StoreFuture<'a, T>
where
    T: 'a,
{
    Box::pin(async { guarded(async { call().await }).await? })
}

impl Store for Guarded {
    fn open<'a>(
        &'a self,
        session: &'a SessionId,
    ) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)> {
        guard(|| self.0.open(session))
    }

    fn reopen<'a>(
        &'a self,
        session: &'a SessionId,
        epoch: u64,
    ) -> StoreFuture<'a, Box<dyn Writer>> {
        guard(move || self.0.reopen(session, epoch))
    }

    fn facts<'a>(&'a self, session: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>> {
        guard(move || self.0.facts(session, after))
    }

    fn history<'a>(&'a self, history: &'a History) -> StoreFuture<'a, Transcript> {
        guard(|| self.0.history(history))
    }

    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>> {
        guard(|| self.0.has_histories(histories))
    }

    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>> {
        guard(|| self.0.output(part))
    }

    fn report<'a>(&'a self, session: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport> {
        guard(move || self.0.report(session, key))
    }

    fn delete<'a>(&'a self, session: &'a SessionId) -> StoreFuture<'a, ()> {
        guard(|| self.0.delete(session))
    }

    fn is_durable(&self) -> bool {
        self.0.is_durable()
    }

    fn max_history_bytes(&self) -> Option<usize> {
        self.0.max_history_bytes()
    }

    fn folder(&self) -> Option<&Path> {
        self.0.folder()
    }

    fn maintain(&self) -> StoreFuture<'_, ()> {
        self.0.maintain()
    }
}
