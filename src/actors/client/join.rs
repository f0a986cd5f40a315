//! Waiting for ends, and collecting them.

use std::{future::pending, time::Duration};

use super::Client;
use crate::{
    actors::session::{Seen, Ticket, Waited},
    protocol::{Access, Party, Report, Result, SubagentId, WaitFor},
};

impl Client {
    /// Stops them all in one step, and waits until they have ended. Follow it with `collect`.
    pub async fn cancel(&self, ids: Vec<SubagentId>) -> Result<Vec<Result<Seen>>> {
        let (caller, asked) = (self.caller, ids.len());
        let joining = self.session.peek(move |state| {
            for &id in &ids {
                // The join refuses the same ones, each in its place.
                let _ = state.rules().cancel(caller, id);
            }
            // A main agent that has ended may have children that were continued without it.
            let of_main = state.tree.dependents(SubagentId::MAIN).map(|it| it.id);
            let has_main = ids.contains(&SubagentId::MAIN) && caller.party == Party::User;
            let ids = Vec::from_iter(ids.into_iter().chain(of_main.filter(|_| has_main)));
            Ok(state.join(caller, &ids, Access::Cancel, WaitFor::All))
        });
        let mut seen = joining.await?.until(pending()).await?.seen;
        seen.truncate(asked);
        Ok(seen)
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
        let (caller, within) = (self.caller, self.within.clone());
        let joining = self.session.peek(move |state| {
            let ids =
                ids.unwrap_or_else(|| state.tree.uncollected(caller).map(|it| it.id).collect());
            let joining = state.join(caller, &ids, Access::Own, wait_for);
            if let Some((job, call)) = within.filter(|_| limit != Some(Duration::ZERO)) {
                state.awaits_children(&job, call, &joining, true);
            }
            Ok(joining)
        });
        let time_is_up = async {
            match limit {
                Some(Duration::ZERO) => {}
                Some(limit) => tokio::time::sleep(limit).await,
                None => pending().await,
            }
        };
        let give_up = async {
            tokio::select! {
                biased;
                () = time_is_up => true,
                () = self.steered() => false,
            }
        };
        joining.await?.until(give_up).await
    }

    /// Returns when a steering message waits for the caller, which never happens to one outside.
    pub(super) async fn steered(&self) {
        match &self.within {
            Some((job, _)) => {
                job.signals
                    .until(|flags| flags.steers > flags.delivered)
                    .await
            }
            None => pending().await,
        }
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

        let ended = reports.iter_mut().flatten();
        let ended = Vec::from_iter(ended.filter(|report| report.status.has_ended()));
        let runs = ended.iter().map(|report| report.run.clone()).collect();
        let (caller, (viewer, ticket)) = (self.caller, self.viewer());
        let collected = self
            .session
            .call(move |state, reply| state.collect(caller, viewer, runs, reply));
        match collected.await {
            Ok(true) => ended
                .into_iter()
                .for_each(|report| report.info.collect(caller)),
            Err(error) if !self.session.has_closed_cleanly() => return Err(error),
            // The journal fails, or the session has closed since: no receipt is promised.
            Ok(false) | Err(_) => {}
        }
        ticket.into_iter().for_each(Ticket::keep);
        Ok(reports)
    }
}
