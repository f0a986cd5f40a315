//! Applying retention in the background.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{environment::Shared, seats::Sessions};
use crate::{
    protocol::SessionId,
    store::{CLEANUP_INTERVAL, Cleanup, Retention},
};

/// Makes a pass, if one is due, whenever a session opens or is restored, and by the clock.
pub async fn run(shared: Arc<Shared>, sessions: Arc<Sessions>, retention: Retention) {
    // Aborting this task cannot stop a pass, which blocks. The token does.
    let stop = CancellationToken::new();
    let _stop_with_task = stop.clone().drop_guard();
    loop {
        let _ = tokio::time::timeout(CLEANUP_INTERVAL, shared.cleanup.notified()).await;
        let shared = shared.clone();
        let sessions = sessions.clone();
        let stop = stop.clone();
        let runtime = Handle::current();
        let pass = tokio::task::spawn_blocking(move || {
            let needed_by = |id: &SessionId| {
                let session = sessions.get(id)?;
                // A change, so that nothing goes which the journal on disk still needs.
                runtime
                    .block_on(session.change(|state| Ok(state.needed_runs())))
                    .ok()
            };
            let cleanup = Cleanup {
                storage: shared.storage.as_deref()?,
                retention,
                needed_by: &needed_by,
                stopped: &|| stop.is_cancelled(),
            };
            Some(cleanup.run_if_due())
        });
        match pass.await {
            Ok(Some(Ok(pruned))) => tracing::debug!(?pruned, "cleaned up"),
            failure => tracing::warn!(?failure, "cleanup failed"),
        }
    }
}
