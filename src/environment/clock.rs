//! The time as sessions know it.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::protocol::Timestamp;

/// The wall clock as tokio's clock carries it on: it never steps back, and a test can pause it.
pub struct Clock {
    epoch_ms: Timestamp,
    origin: Instant,
}

impl Clock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            epoch_ms: since_epoch.as_millis() as u64,
            origin: Instant::now(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.timestamp(Instant::now())
    }

    pub fn timestamp(&self, instant: Instant) -> Timestamp {
        self.epoch_ms + (instant - self.origin).as_millis() as u64
    }

    pub fn instant(&self, time: Timestamp) -> Instant {
        Self::later(
            self.origin,
            Duration::from_millis(time.saturating_sub(self.epoch_ms)),
        )
    }

    /// `from + wait`, for a wait that a setting may have made absurdly long.
    pub fn later(from: Instant, wait: Duration) -> Instant {
        const THIRTY_YEARS: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);
        from + wait.min(THIRTY_YEARS)
    }
}
