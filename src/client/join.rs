//! Waiting for ends, and collecting them.

use std::time::Duration;

use super::calls::{Client, reply_of};
use crate::protocol::{
    Report, Result, RunId, SubagentId, WaitFor, millis,
    session::{Command, Join, Patience, Reply, Seen, Waited},
};

impl Client {
    /// Stops them all in one step, and waits until they have ended. Follow it with `collect`.
    pub async fn cancel(&self, ids: Vec<SubagentId>) -> Result<Vec<Result<Seen>>> {
        Ok(reply_of!(self.call(Command::Cancel(ids)).await?, Reply::Joined(waited) => waited.seen))
    }

    /// The first half of a join, which changes nothing. Follow it with `collect`.
    ///
    /// Without `ids` it is for the direct children that the caller has not collected.
    pub async fn wait(
        &self,
        ids: Option<Vec<SubagentId>>,
        wait_for: WaitFor,
        limit: Option<Duration>,
    ) -> Result<Waited> {
        let patience = Patience {
            limit_ms: limit.map(millis::of),
            ends_at_steer: true,
            ends_at_question: true,
            cancels_if_abandoned: false,
        };
        self.join(Join {
            ids,
            wait_for,
            patience,
        })
        .await
    }

    pub async fn join(&self, join: Join) -> Result<Waited> {
        Ok(reply_of!(self.call(Command::Join(join)).await?, Reply::Joined(waited) => waited))
    }

    /// Sets the caller's receipts at once, also where it is a tool call, whose result will not show them.
    pub async fn acknowledge(&self, runs: Vec<RunId>) -> Result<()> {
        let (_, ticket) = self
            .port
            .call(self.caller, None, Command::Collect(runs))
            .await?;
        ticket.confirm();
        Ok(())
    }

    /// The second half of a join or a cancel: reads the outputs of those that have ended, and then
    /// sets their receipts, so that a call which is abandoned meanwhile collects nothing.
    ///
    /// `shares` turns the lengths of the outputs into how much to read of each.
    pub async fn collect(
        &self,
        seen: Vec<Result<Seen>>,
        shares: impl FnOnce(&[usize]) -> Vec<usize>,
    ) -> Result<Vec<Result<Report>>> {
        let length = |seen: &Result<Seen>| match seen {
            Ok(Seen { record, .. }) if record.latest.has_ended() => record.latest.output_bytes,
            _ => 0,
        };
        let shares = shares(&Vec::from_iter(seen.iter().map(length)));
        let mut reports = Vec::with_capacity(seen.len());
        for (seen, share) in seen.into_iter().zip(shares) {
            reports.push(match seen {
                Ok(seen) => self.report(&seen, share).await,
                Err(error) => Err(error),
            });
        }

        let ended = Vec::from_iter(
            reports
                .iter_mut()
                .flatten()
                .filter(|it| it.status.has_ended()),
        );
        let runs = ended.iter().map(|report| report.run.clone()).collect();
        match self.take(Command::Collect(runs)).await {
            Ok(Reply::Collected(true)) => ended
                .into_iter()
                .for_each(|it| it.info.collect(self.caller)),
            Err(error) if self.port.last_commit.get() != Some(&Ok(())) => return Err(error),
            // The store fails, or the session has closed since: no receipt is promised.
            _ => {}
        }
        Ok(reports)
    }
}
