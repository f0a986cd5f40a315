//! The folder as a [`Store`]: the blocking work of the other files, run off the async threads.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    archive::Archive,
    files::{self, archive_error, read_error},
    journal, output, parallel, reports,
    retention::{CLEANUP_INTERVAL, Cleanup, Retention},
    run,
    writer::FolderWriter,
};
use crate::{
    protocol::{
        Batch, Committed, Fact, History, KeptReport, OutputRange, Result, SessionId, StoredSession,
        Transcript,
    },
    store::{
        contract::{Store, StoreFuture, Writer},
        disk::Disk,
    },
};

/// Keeps sessions in a folder, safe across a crash or a power cut. It is what
/// [`SupervisorBuilder::archive`](crate::SupervisorBuilder::archive) makes. Clones are the same store.
///
/// A session has one writer, by an OS file lock, and opening it a second time is refused.
#[derive(Clone)]
pub struct FolderStore {
    shared: Arc<Shared>,
    retention: Retention,
}

struct Shared {
    storage: PathBuf,
    disk: Disk,
    /// The sessions that this store has open, in whose folders its own cleanup may work. Each has its
    /// writer if any of its files may lack a commit.
    open: DashMap<SessionId, Option<Weak<Mutex<FolderWriter>>>>,
    /// A session has been opened or restored, so a cleanup may be due.
    changed: Notify,
}

/// The async end of a [`FolderWriter`]. A commit that is under way keeps that, and so the lock.
struct OpenSession {
    shared: Arc<Shared>,
    session: SessionId,
    epoch: u64,
    seq: u64,
    writer: Arc<Mutex<FolderWriter>>,
}

impl FolderStore {
    /// The store in the folder `storage`, which this creates if need be. It blocks while it does.
    pub fn new(storage: impl AsRef<Path>) -> Result<Self> {
        Self::on(storage.as_ref(), Disk::default())
    }

    pub(crate) fn on(storage: &Path, disk: Disk) -> Result<Self> {
        let shared = Shared {
            storage: files::create_storage(storage)?,
            disk,
            open: DashMap::new(),
            changed: Notify::new(),
        };
        Ok(Self {
            shared: shared.into(),
            retention: Retention::default(),
        })
    }

    /// Has it delete old runs in the background. By default it deletes none.
    pub fn retention(self, retention: Retention) -> Self {
        Self { retention, ..self }
    }

    async fn open_writer(
        &self,
        session: &SessionId,
        epoch: Option<u64>,
    ) -> Result<(Box<dyn Writer>, StoredSession)> {
        let (shared, id) = (self.shared.clone(), session.clone());
        let open = move || FolderWriter::open(&shared.storage, &id, epoch, shared.disk.clone());
        let (writer, stored) = self.shared.disk.run(open).await??;
        let open = OpenSession {
            shared: self.shared.clone(),
            session: session.clone(),
            epoch: writer.epoch,
            seq: stored.seq(),
            writer: Arc::new(writer.into()),
        };
        open.register();
        self.shared.changed.notify_one();
        Ok((Box::new(open), stored))
    }

    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        let shared = self.shared.clone();
        let reading = self.shared.disk.run(move || read(&shared.storage));
        Box::pin(async { reading.await?.map_err(read_error) })
    }

    async fn clean_if_due(&self) {
        // Dropping this future cannot stop a pass, which blocks. The token does.
        let (store, stop) = (self.clone(), CancellationToken::new());
        let _stop_with_future = stop.clone().drop_guard();
        let pass = tokio::task::spawn_blocking(move || {
            let cleanup = Cleanup {
                storage: &store.shared.storage,
                disk: &store.shared.disk,
                retention: store.retention,
                is_own: &|session| store.shared.open.contains_key(session),
                stopped: &|| stop.is_cancelled(),
            };
            cleanup.run_if_due()
        });
        match pass.await {
            Ok(Ok(pruned)) => tracing::debug!(?pruned, "cleaned up"),
            failure => tracing::warn!(?failure, "cleanup failed"),
        }
    }
}

impl Store for FolderStore {
    fn open<'a>(
        &'a self,
        session: &'a SessionId,
    ) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)> {
        Box::pin(self.open_writer(session, None))
    }

    fn reopen<'a>(
        &'a self,
        session: &'a SessionId,
        epoch: u64,
    ) -> StoreFuture<'a, Box<dyn Writer>> {
        Box::pin(async move { Ok(self.open_writer(session, Some(epoch)).await?.0) })
    }

    fn facts<'a>(&'a self, session: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>> {
        let session = session.clone();
        self.read(move |storage| journal::facts(&storage.join(session.as_str()), after))
    }

    fn history<'a>(&'a self, history: &'a History) -> StoreFuture<'a, Transcript> {
        let (history, shared) = (history.clone(), self.shared.clone());
        self.read(move |storage| {
            // A log that lacks its last lines would show calls that have run as not yet started.
            let session = history
                .runs()
                .last()
                .and_then(|run| shared.open.get(&run.session));
            let writer = session.and_then(|it| it.as_ref()?.upgrade());
            // It stays locked, since playing the log again rewrites the files from their starts.
            let mut writer = writer.as_ref().map(|writer| writer.lock());
            let behind = writer
                .as_mut()
                .map_or(Ok(Vec::new()), |writer| writer.make_up())?;
            run::read_history(storage, &history, &behind)
        })
    }

    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>> {
        self.read(move |storage| {
            Ok(parallel::map(&histories, |it| run::has_history(storage, it)).collect())
        })
    }

    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>> {
        let part = part.clone();
        self.read(move |storage| output::read(storage, &part))
    }

    fn report<'a>(&'a self, session: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport> {
        let session = session.clone();
        self.read(move |storage| reports::read(&storage.join(session.as_str()), key))
    }

    fn delete<'a>(&'a self, session: &'a SessionId) -> StoreFuture<'a, ()> {
        let (archive, session) = (Archive::new(&self.shared.storage), session.clone());
        Box::pin(async {
            self.shared
                .disk
                .run(move || archive.delete_session(&session))
                .await?
        })
    }

    fn folder(&self) -> Option<&Path> {
        Some(&self.shared.storage)
    }

    /// Makes a pass, if one is due, whenever a session opens or is restored, and by the clock.
    fn maintain(&self) -> StoreFuture<'_, ()> {
        Box::pin(async {
            while self.retention != Retention::default() {
                let _ =
                    tokio::time::timeout(CLEANUP_INTERVAL, self.shared.changed.notified()).await;
                self.clean_if_due().await;
            }
            Ok(())
        })
    }
}

impl OpenSession {
    /// Has the store know of it. No commit may be under way.
    fn register(&self) {
        // Only a read that makes up writes can have it locked, and this thread must not wait for that.
        let is_behind = self
            .writer
            .try_lock()
            .is_none_or(|it| it.has_writes_to_make_up());
        let writer = is_behind.then(|| Arc::downgrade(&self.writer));
        self.shared.open.insert(self.session.clone(), writer);
    }
}

impl Writer for OpenSession {
    fn epoch(&self) -> u64 {
        self.epoch
    }

    fn seq(&self) -> u64 {
        self.seq
    }

    fn commit(&mut self, batch: Arc<Batch>) -> StoreFuture<'_, Committed> {
        Box::pin(async move {
            if batch.after != self.seq {
                return Ok(Committed::default());
            }
            let (writer, last, has_state) =
                (self.writer.clone(), batch.last(), batch.state.is_some());
            let committing = self.shared.disk.run(move || writer.lock().commit(&batch));
            let committed = committing.await?;
            self.register();
            let committed = committed.map_err(archive_error)?;
            self.seq = last;
            if has_state {
                self.shared.changed.notify_one();
            }
            Ok(committed)
        })
    }

    fn close(self: Box<Self>) -> StoreFuture<'static, ()> {
        Box::pin(async move {
            let writer = self.writer.clone();
            self.shared
                .disk
                .run(move || writer.lock().checkpoint())
                .await?
                .map_err(archive_error)
        })
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        self.shared.open.remove(&self.session);
    }
}

impl fmt::Debug for FolderStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FolderStore")
            .field("storage", &self.shared.storage)
            .field("retention", &self.retention)
            .finish()
    }
}
