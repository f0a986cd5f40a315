//! How a worker returns without an answer.

use crate::protocol::{Code, Error, Outcome, Reason, Status};

/// A worker's generation is over without an answer. Pass it on with `?`.
#[derive(Debug)]
pub struct Stop(
    /// `None` if the session has decided the end already.
    pub(super) Option<Outcome>,
);

impl Stop {
    pub(super) const DECIDED: Self = Self(None);

    /// Ends the generation for this reason. Only the runtime cancels, interrupts, starts or archives
    /// work, so a reason that says so counts as [`Reason::Crashed`].
    pub fn because(reason: Reason, failure: impl AsRef<str>) -> Self {
        let is_runtimes = reason.can_continue()
            || reason.status() == Status::Cancelled
            || matches!(reason, Reason::Startup | Reason::Archive);
        Self::by_runtime(if is_runtimes { Reason::Crashed } else { reason }, failure)
    }

    pub(super) fn by_runtime(reason: Reason, failure: impl AsRef<str>) -> Self {
        Self(Some(reason.because(failure)))
    }

    /// The session has refused a step: either the generation is ending, or the store keeps failing.
    pub(super) fn refused(error: Error) -> Self {
        match error.code {
            Code::Closed => Self::DECIDED,
            _ => Self::by_runtime(
                Reason::Archive,
                format!("its archive could not be written: {error}"),
            ),
        }
    }
}
