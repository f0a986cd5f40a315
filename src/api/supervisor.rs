//! The handle of the whole tree.

use std::{fmt, sync::Arc, time::Duration};

use super::root::Root;
use crate::protocol::{Result, SessionId};

/// Runs sessions. A program usually has one.
///
/// Clones share it. Dropping the last begins a [`shutdown`](Self::shutdown), also of sessions
/// whose handles are still held.
#[derive(Clone)]
pub struct Supervisor {
    pub(crate) root: Arc<Root>,
}

impl Supervisor {
    /// Closes a session if it is open here, and deletes its journal and runs from the archive.
    ///
    /// # Errors
    /// [`Code::Locked`](crate::Code::Locked) while it is open elsewhere, or an open session
    /// refers to its runs; [`Code::NotFound`](crate::Code::NotFound) if the archive lacks it.
    pub async fn delete_session(&self, id: impl AsRef<str>) -> Result<()> {
        let id: SessionId = id.as_ref().parse()?;
        self.root.close(id.clone()).await;
        match &self.root.shared.store {
            Some(store) => store.delete(&id).await,
            None => Ok(()),
        }
    }

    /// Stops all work as [`Reason::Shutdown`](crate::Reason::Shutdown), closes every session and
    /// returns when all of it is written and gone. Dropping the future does not stop that.
    pub async fn shutdown(&self) {
        let _ = self.try_shutdown().await;
    }

    /// [`shutdown`](Self::shutdown), which also says whether every session's last changes were
    /// committed. After a [`drain`](Self::drain) it says the same of that.
    ///
    /// # Errors
    /// The first of the store's, if they were not. Such a session opens as if its process had died.
    pub async fn try_shutdown(&self) -> Result<()> {
        self.root.shut_down(None).await
    }

    /// Accepts no new work, gives each turn in progress up to `timeout` to finish, and then
    /// shuts down. After [`Session::continue_interrupted`](crate::Session::continue_interrupted)
    /// in the next process, no tool call of a finished turn is lost or repeated.
    pub async fn drain(&self, timeout: Duration) {
        let _ = self.root.shut_down(Some(timeout)).await;
    }

    /// Its ractor actor, to recognise it in the supervision events of a
    /// [linked](crate::SupervisorBuilder::link) parent.
    pub fn actor(&self) -> ractor::ActorCell {
        self.root.actor.get_cell()
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supervisor")
            .field(
                "archive",
                &self
                    .root
                    .shared
                    .store
                    .as_ref()
                    .and_then(|store| store.folder()),
            )
            .finish_non_exhaustive()
    }
}
