//! Calls that outlast a client's timeout and have no id to ask for again, such as `delegate`'s.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// How long a call waits to be repeated, before it is dropped as abandoned.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// The calls that have timed out and still run.
pub struct Parked<T>(Arc<Mutex<Vec<Call<T>>>>);

struct Call<T> {
    arguments: Arc<Value>,
    running: AbortOnDropHandle<T>,
}

impl<T> Default for Parked<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + 'static> Parked<T> {
    /// Waits for the parked call that has these `arguments`, or else starts `call`. After
    /// `patience` it parks the call and gives `None`.
    pub async fn wait(
        &self,
        arguments: Value,
        call: impl Future<Output = T> + Send + 'static,
        patience: Duration,
    ) -> Option<T> {
        let arguments = Arc::new(arguments);
        let parked = (self.0.lock())
            .extract_if(.., |it| it.arguments == arguments)
            .next();
        let start = || AbortOnDropHandle::new(tokio::spawn(call));
        let mut running = parked.map_or_else(start, |parked| parked.running);
        if let Ok(ended) = timeout(patience, &mut running).await {
            return ended.ok();
        }
        let (calls, this) = (self.0.clone(), arguments.clone());
        calls.lock().push(Call { arguments, running });
        tokio::spawn(async move {
            sleep(KEPT_FOR).await;
            calls.lock().retain(|it| !Arc::ptr_eq(&it.arguments, &this));
        });
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_repeated_call_waits_for_the_first_and_a_forgotten_one_is_dropped() {
        let (parked, minute) = (Parked::default(), Duration::from_secs(60));
        let slow = |result: u32| async move {
            sleep(minute * 5 / 2).await;
            result
        };
        assert_eq!(parked.wait("a".into(), slow(1), minute).await, None);
        assert_eq!(parked.wait("b".into(), slow(2), minute).await, None);
        assert_eq!(parked.wait("a".into(), slow(3), minute).await, Some(1));
        sleep(KEPT_FOR).await;
        assert_eq!(parked.wait("b".into(), slow(4), minute * 3).await, Some(4));
    }
}
