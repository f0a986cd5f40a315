//! Running file work off the async threads.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::protocol::{Code, Result};

/// The way to the disk. The test kit puts [`Trouble`] on it.
#[derive(Clone, Default)]
pub struct Disk(pub Option<Arc<Mutex<Trouble>>>);

#[derive(Clone, Debug, Default)]
pub struct Trouble {
    /// Work runs on the async thread, where a paused clock makes its order repeatable.
    pub inline: bool,
    pub delay: Duration,
    /// How many of the next writes fail.
    pub failures: u32,
    /// How many more writes there are before the process counts as dead.
    pub writes_left: Option<u32>,
    /// Fires at the write after those. From then on nothing is written or confirmed.
    pub death: CancellationToken,
}

impl Disk {
    /// Starts `work`, which runs to its end whatever becomes of the caller.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let Some(trouble) = self.0.as_ref().map(|trouble| trouble.lock().clone()) else {
            return tokio::task::spawn_blocking(work);
        };
        tokio::spawn(async move {
            if !trouble.delay.is_zero() {
                tokio::time::sleep(trouble.delay).await;
            }
            match trouble.inline {
                true => work(),
                false => tokio::task::spawn_blocking(work)
                    .await
                    .expect("disk work ran"),
            }
        })
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.spawn(work)
            .await
            .map_err(|error| Code::Archive.with(error.to_string()))
    }

    /// To be asked before each write.
    pub fn fault(&self) -> io::Result<()> {
        let Some(mut trouble) = self.0.as_ref().map(|trouble| trouble.lock()) else {
            return Ok(());
        };
        if trouble.writes_left == Some(0) {
            trouble.death.cancel();
        } else if trouble.failures > 0 {
            trouble.failures -= 1;
        } else {
            trouble.writes_left = trouble.writes_left.map(|left| left - 1);
            return Ok(());
        }
        Err(io::ErrorKind::StorageFull.into())
    }

    pub fn is_dead(&self) -> bool {
        (self.0.as_ref()).is_some_and(|trouble| trouble.lock().death.is_cancelled())
    }
}
