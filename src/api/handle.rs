//! What the handles of a session, a subagent and an offer have in common.

use std::{fmt, sync::Arc, time::Duration};

use serde::Serialize;

use crate::{
    actors::OpenSession,
    client::Client,
    protocol::{Party, Report, Result, SubagentId, WaitFor, session::Seen},
};

/// One party's client of a session, which keeps that session open.
#[derive(Clone)]
pub struct Handle {
    pub client: Client,
    pub open: Arc<OpenSession>,
}

/// What [`Session::join`](crate::Session::join) found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Joined {
    /// One for each id, in order. Those that are still active have no output.
    pub reports: Vec<Result<Report>>,
    /// The wait ran out first.
    pub timed_out: bool,
}

impl Handle {
    pub fn new(open: Arc<OpenSession>, party: Party) -> Self {
        let client = Client::outside(open.port.clone(), party);
        Self { client, open }
    }

    pub async fn join(
        &self,
        ids: Vec<SubagentId>,
        wait_for: WaitFor,
        limit: Option<Duration>,
    ) -> Result<Joined> {
        let waited = self.client.wait(Some(ids), wait_for, limit).await?;
        Ok(Joined {
            reports: self.reports(waited.seen).await?,
            timed_out: waited.timed_out,
        })
    }

    pub async fn cancel(&self, ids: Vec<SubagentId>) -> Result<Vec<Result<Report>>> {
        self.reports(self.client.cancel(ids).await?).await
    }

    async fn reports(&self, seen: Vec<Result<Seen>>) -> Result<Vec<Result<Report>>> {
        self.client.collect(seen, |lengths| lengths.into()).await
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} as the {}",
            self.open.port.env.id, self.client.caller.party
        )
    }
}
