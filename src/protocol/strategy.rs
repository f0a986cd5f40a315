//! How an agent's subagents are supervised.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::is_zero;

/// What an [`Agent`](crate::Agent) says of crashes, failed children and lateness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Strategy {
    /// Its own policy for crashes, in place of the session's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<RestartPolicy>,
    /// What becomes of its other children when one fails.
    #[serde(skip_serializing_if = "is_zero")]
    pub on_child_failure: OnChildFailure,
    /// The most time from a prompt to its end, with all queueing, waiting and downtime.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline_ms: Option<u64>,
}

/// What follows when a child fails, or is stopped by one of its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnChildFailure {
    /// Its siblings go on.
    #[default]
    Continue,
    /// Its active siblings are cancelled in the same step, so every wait of the parent is over. A
    /// parent that is at work hears of it at its next turn.
    Cancel,
}

/// How often a generation may crash and go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RestartPolicy {
    /// Restarts allowed within `window`. One more crash fails the generation. Default: 3.
    #[serde(alias = "max_restarts")]
    pub max_restarts: usize,
    /// Default: 60 seconds.
    #[serde(rename = "windowMs", alias = "window_ms", with = "millis")]
    pub window: Duration,
    /// The pause before the first restart, doubled for each further one. Default: 100 ms.
    #[serde(rename = "backoffMs", alias = "backoff_ms", with = "millis")]
    pub backoff: Duration,
}

impl Default for RestartPolicy {
    fn default() -> Self {
        Self {
            max_restarts: 3,
            window: Duration::from_secs(60),
            backoff: Duration::from_millis(100),
        }
    }
}

/// A duration as a whole number of milliseconds.
pub(crate) mod millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    /// Rounded up, so that a short time is not none.
    pub fn of(duration: Duration) -> u64 {
        duration
            .as_nanos()
            .div_ceil(1_000_000)
            .try_into()
            .unwrap_or(u64::MAX)
    }

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(of(*duration))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_millis)
    }
}
