//! Letting time pass in a scenario, on either clock.

use std::time::Duration;

/// Whether `condition` comes true in the moment that it takes to drop what was killed.
pub async fn eventually(real: bool, condition: impl Fn() -> bool) -> bool {
    for _ in 0..if real { 10_000 } else { 50 } {
        if condition() {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    false
}

/// Lets so many milliseconds pass, or with none, lets the other tasks run.
pub async fn pass(ms: u64) {
    match ms {
        0 => tokio::task::yield_now().await,
        _ => tokio::time::sleep(Duration::from_millis(ms)).await,
    }
}
