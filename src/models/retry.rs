//! When to try a request again, and when everyone on an account has to wait.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use dashmap::DashMap;
use tokio::time::Instant;

/// A server that asks for a longer pause than this is not waited for.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Over how long those who waited out a pause come back.
const SPREAD: Duration = Duration::from_secs(1);

/// The pauses before each retry of one request: 0.5, 1, 2 and 4 seconds, each plus up to as much.
pub(crate) fn pauses(seed: u64) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(500))
        .with_max_times(4)
        .with_jitter()
        .with_jitter_seed(seed)
        .build()
}

/// The accounts that a server has told to wait, and until when.
#[derive(Default)]
pub(crate) struct Cooldowns(DashMap<u64, Instant>);

impl Cooldowns {
    pub fn begin(&self, account: u64, pause: Duration) {
        let now = Instant::now();
        self.0.retain(|_, until| *until > now);
        let mut until = self.0.entry(account).or_insert(now);
        *until = until.max(now + pause);
    }

    /// When to come back, at a moment that differs with `seed`, unless `account` may be used now.
    pub fn paused_until(&self, account: u64, seed: u64) -> Option<Instant> {
        let until = Some(*self.0.get(&account)?).filter(|until| *until > Instant::now())?;
        Some(until + SPREAD.mul_f64(fastrand::Rng::with_seed(seed).f64()))
    }
}
