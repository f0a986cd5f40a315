//! The handle of the whole tree.

use std::{fmt, sync::Arc, time::Duration};

use super::{SessionBuilder, SupervisorBuilder};
use crate::{
    actors::Root,
    protocol::{Result, SessionId},
    store::Archive,
};

/// Runs sessions. A program usually has one.
///
/// Clones share it. Dropping the last begins a [`shutdown`](Self::shutdown), also of sessions
/// whose handles are still held.
#[derive(Clone)]
pub struct Supervisor {
    pub(crate) root: Arc<Root>,
}

impl Supervisor {
    /// A supervisor with no model, no grant and no archive.
    pub fn builder() -> SupervisorBuilder {
        SupervisorBuilder::default()
    }

    /// Opens the session `id` when awaited: the one that is open, else the one in the archive,
    /// else a new one. An id is 1 to 128 of `A-Za-z0-9_-`.
    pub fn session(&self, id: impl AsRef<str>) -> SessionBuilder {
        SessionBuilder {
            root: self.root.clone(),
            id: id.as_ref().parse(),
            options: self.root.options.clone(),
            has_own_models: false,
            wait_for_lock: Duration::ZERO,
        }
    }

    /// Opens a session with a new id when awaited.
    pub fn new_session(&self) -> SessionBuilder {
        self.session(SessionId::generate().as_str())
    }

    /// Closes a session if it is open here, and deletes its journal and runs from the archive.
    ///
    /// # Errors
    /// [`Code::Locked`](crate::Code::Locked) while it is open elsewhere, or an open session
    /// refers to its runs; [`Code::NotFound`](crate::Code::NotFound) if the archive lacks it.
    pub async fn delete_session(&self, id: impl AsRef<str>) -> Result<()> {
        let (id, shared) = (id.as_ref().parse()?, &self.root.shared);
        self.root.close(&id).await;
        match shared.storage.clone().map(Archive::new) {
            Some(archive) => shared.disk.run(move || archive.delete_session(&id)).await?,
            None => Ok(()),
        }
    }

    /// Stops all work as [`Reason::Shutdown`](crate::Reason::Shutdown), closes every session and
    /// returns when all of it is written and gone. Dropping the future does not stop that.
    pub async fn shutdown(&self) {
        self.root.shut_down(None).await;
    }

    /// Accepts no new work, gives each turn in progress up to `timeout` to finish, and then
    /// shuts down. After [`Session::continue_interrupted`](crate::Session::continue_interrupted)
    /// in the next process, no tool call of a finished turn is lost or repeated.
    pub async fn drain(&self, timeout: Duration) {
        self.root.shut_down(Some(timeout)).await;
    }

    /// Its ractor actor, to recognise it in the supervision events of a
    /// [linked](SupervisorBuilder::link) parent.
    pub fn actor(&self) -> ractor::ActorCell {
        self.root.actor.get_cell()
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supervisor")
            .field("archive", &self.root.shared.storage)
            .finish_non_exhaustive()
    }
}
