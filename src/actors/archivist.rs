//! The actor that owns the writers of all open sessions, and runs their writes: one at a time for a
//! session, and many sessions at once.
//!
//! A write that fails, panics or takes too long comes back to its own session as an error. After a
//! restart each session gives its batch again, and the archivist opens its writer anew.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use futures::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};
use tokio_util::{sync::DropGuard, task::task_tracker::TaskTrackerToken};

use crate::{
    protocol::{
        Batch, Committed, Result, SessionId, StoredSession,
        ports::{ToSession, local_message},
        session::Input,
    },
    store::{Store, Writer, guarded},
};

pub struct Archivist;

/// One opening of a session in a store. The session counts as open for as long as anybody holds this.
pub struct StoreAccess {
    pub session: SessionId,
    pub store: Arc<dyn Store>,
    /// The epoch of its latest writer, and locked for as long as that exists. A write that has begun
    /// runs to its end even if its archivist dies, and the next archivist waits here for that.
    pub epoch: Arc<Mutex<u64>>,
    pub _on_release: (DropGuard, TaskTrackerToken),
}

pub enum ArchivistMessage {
    Open(Arc<StoreAccess>, oneshot::Sender<Result<StoredSession>>),
    /// Commits a batch, and tells the session what became of it.
    Write(Arc<StoreAccess>, Arc<Batch>, ActorRef<ToSession>),
    /// Closes a session's writer, after the writes before this.
    Close(SessionId),
    /// A job that had to wait is over.
    Finished(SessionId, Box<Finished>),
}
local_message!(ArchivistMessage);

#[derive(Default)]
pub struct WriteQueue {
    /// `None` while a job has it, and after it was lost.
    writer: Option<OpenWriter>,
    is_busy: bool,
    jobs: VecDeque<Job>,
}

enum Job {
    Open(Arc<StoreAccess>, oneshot::Sender<Result<StoredSession>>),
    Write(Arc<StoreAccess>, Arc<Batch>, ActorRef<ToSession>),
    Close,
}

struct OpenWriter {
    writer: Box<dyn Writer>,
    _epoch: OwnedMutexGuard<u64>,
    _access: Arc<StoreAccess>,
}

#[derive(Default)]
pub struct Finished {
    writer: Option<OpenWriter>,
    /// What to tell a session. Only the archivist itself does, so that no session hears from a dead
    /// one after it has heard of the next.
    written: Option<(ActorRef<ToSession>, Result<Committed>)>,
}

#[cfg_attr(feature = "async-trait", ractor::async_trait)]
impl Actor for Archivist {
    type Msg = ArchivistMessage;
    type State = HashMap<SessionId, WriteQueue>;
    type Arguments = ();

    async fn pre_start(
        &self,
        _: ActorRef<Self::Msg>,
        (): (),
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(HashMap::new())
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        message: Self::Msg,
        queues: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let (session, job, finished) = match message {
            ArchivistMessage::Open(access, reply) => {
                (access.session.clone(), Some(Job::Open(access, reply)), None)
            }
            ArchivistMessage::Write(access, batch, to) => (
                access.session.clone(),
                Some(Job::Write(access, batch, to)),
                None,
            ),
            ArchivistMessage::Close(session) => (session, Some(Job::Close), None),
            ArchivistMessage::Finished(session, finished) => (session, None, Some(finished)),
        };
        let queue = queues.entry(session.clone()).or_default();
        queue.jobs.extend(job);
        if let Some(finished) = finished {
            queue.finish(*finished);
        }
        queue.run_jobs(&session, &myself);
        if !queue.is_busy && queue.writer.is_none() {
            queues.remove(&session);
        }
        Ok(())
    }
}

impl WriteQueue {
    fn run_jobs(&mut self, session: &SessionId, myself: &ActorRef<ArchivistMessage>) {
        while !self.is_busy
            && let Some(job) = self.jobs.pop_front()
        {
            // A store in memory is done at once, and is spared a task and a message.
            let is_quick = matches!(&job, Job::Write(access, ..) if !access.store.is_durable());
            let mut running = Box::pin(job.run(self.writer.take()));
            if is_quick && let Some(finished) = (&mut running).now_or_never() {
                self.finish(finished);
                continue;
            }
            self.is_busy = true;
            let (session, myself) = (session.clone(), myself.clone());
            tokio::spawn(async move {
                myself
                    .cast(ArchivistMessage::Finished(session, running.await.into()))
                    .is_ok()
            });
        }
    }

    fn finish(&mut self, Finished { writer, written }: Finished) {
        (self.writer, self.is_busy) = (writer, false);
        if let Some((session, written)) = written {
            let _ = session.cast(ToSession::Input(Input::Written(written)));
        }
    }
}

impl Job {
    async fn run(self, mut writer: Option<OpenWriter>) -> Finished {
        let mut written = None;
        match self {
            Self::Open(access, reply) => {
                let opened = guarded(OpenWriter::open(access)).await.flatten();
                let _ = reply.send(opened.map(|(opened, stored)| {
                    writer = Some(opened);
                    stored
                }));
            }
            Self::Write(access, batch, session) => {
                let id = access.session.clone();
                let returned = guarded(write(access, &mut writer, batch)).await;
                // A writer that has panicked or hangs is in no known state, so the next write opens another.
                if returned.is_err() {
                    let _ = guarded(async { drop(writer.take()) }).await;
                }
                let result = returned.flatten();
                if let Err(error) = &result {
                    tracing::error!(session = %id, %error, "a commit failed");
                }
                written = Some((session, result));
            }
            Self::Close => {
                if let Some(open) = writer.take()
                    && let Err(error) = guarded(async { open.writer.close().await }).await.flatten()
                {
                    tracing::warn!(%error, "a session's store could not be closed in good order");
                }
            }
        }
        Finished { writer, written }
    }
}

impl OpenWriter {
    async fn open(access: Arc<StoreAccess>) -> Result<(Self, StoredSession)> {
        let epoch = access.epoch.clone().lock_owned().await;
        let (writer, stored) = access.store.open(&access.session).await?;
        Ok((Self::new(writer, epoch, access), stored))
    }

    async fn reopen(access: Arc<StoreAccess>) -> Result<Self> {
        let epoch = access.epoch.clone().lock_owned().await;
        let writer = access.store.reopen(&access.session, *epoch).await?;
        Ok(Self::new(writer, epoch, access))
    }

    fn new(
        writer: Box<dyn Writer>,
        mut epoch: OwnedMutexGuard<u64>,
        access: Arc<StoreAccess>,
    ) -> Self {
        *epoch = writer.epoch();
        Self {
            writer,
            _epoch: epoch,
            _access: access,
        }
    }
}

async fn write(
    access: Arc<StoreAccess>,
    writer: &mut Option<OpenWriter>,
    batch: Arc<Batch>,
) -> Result<Committed> {
    if let Some(open) = writer {
        return open.writer.commit(batch).await;
    }
    let open = writer.insert(Box::pin(OpenWriter::reopen(access)).await?);
    match open.writer.seq() == batch.after {
        true => open.writer.commit(batch).await,
        // The writer that was lost had committed it.
        false => Ok(Committed::default()),
    }
}
