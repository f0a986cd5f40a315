//! Waiting for ends, collecting them, and reading outputs.

use std::{future::pending, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};

use super::Client;
use crate::{
    actors::session::{Bound, Seen},
    protocol::{Access, Code, Info, Result, SubagentId, WaitFor, text},
    store::run,
};

/// The generations that a join was bound to, as they stood when its wait was over.
pub struct Waited {
    pub seen: Vec<Result<Seen>>,
    pub timed_out: bool,
}

impl Client {
    /// Stops them all in one step, and waits until they have ended. Follow it with `collect`.
    pub async fn cancel(&self, ids: Vec<SubagentId>) -> Result<Vec<Result<Seen>>> {
        let caller = self.caller;
        let bound = self.session.peek(move |state| {
            let cancel = |id| {
                state
                    .rules()
                    .cancel(caller, id)
                    .and_then(|()| state.bind(caller, id, Access::Cancel))
            };
            Ok(ids.into_iter().map(cancel).collect())
        });
        self.until_ended(bound.await?).await
    }

    pub(super) async fn until_ended(&self, bound: Vec<Result<Bound>>) -> Result<Vec<Result<Seen>>> {
        Ok(self.until(bound, WaitFor::All, pending()).await?.seen)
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
        let bound = self.session.peek(move |state| {
            let ids = ids.unwrap_or_else(|| {
                let uncollected = state
                    .tree
                    .children(caller.id)
                    .filter(|child| !child.collected_by(caller));
                uncollected.map(|child| child.id).collect()
            });
            let bound: Vec<_> = ids
                .into_iter()
                .map(|id| state.bind(caller, id, Access::Own))
                .collect();
            if let Some((job, call)) = within.filter(|_| limit != Some(Duration::ZERO)) {
                state.awaits_children(&job, call, &bound, wait_for);
            }
            Ok(bound)
        });
        let time_is_up = async {
            match limit {
                Some(Duration::ZERO) => {}
                Some(limit) => tokio::time::sleep(limit).await,
                None => pending().await,
            }
        };
        let steered = async {
            match &self.within {
                Some((job, _)) => job.signals.until(|flags| flags.end_a_join()).await,
                None => pending().await,
            }
        };
        let give_up = async {
            tokio::select! {
                biased;
                () = time_is_up => true,
                () = steered => false,
            }
        };
        self.until(bound.await?, wait_for, give_up).await
    }

    /// Waits for the ends of `bound`, or until `give_up`, which says whether time ran out.
    async fn until(
        &self,
        bound: Vec<Result<Bound>>,
        wait_for: WaitFor,
        give_up: impl Future<Output = bool>,
    ) -> Result<Waited> {
        let (mut seen, mut ends, mut any_ended) = (Vec::new(), FuturesUnordered::new(), false);
        for (index, bound) in bound.into_iter().enumerate() {
            seen.push(bound.map(|bound| {
                any_ended |= bound.end.is_none();
                ends.extend(bound.end.map(|end| async move { (index, end.await) }));
                bound.seen
            }));
        }
        let mut give_up = std::pin::pin!(give_up);
        loop {
            let satisfied = any_ended && wait_for == WaitFor::Any;
            // Even a satisfied join takes the ends that have already come.
            let (index, end) = tokio::select! {
                biased;
                next = ends.next() => match next {
                    Some(next) => next,
                    None => return Ok(Waited { seen, timed_out: false }),
                },
                () = async {}, if satisfied => return Ok(Waited { seen, timed_out: false }),
                timed_out = &mut give_up => return Ok(Waited { seen, timed_out }),
            };
            seen[index] = Ok(end.map_err(|_| self.session.closed())?);
            any_ended = true;
        }
    }

    /// The second half of a join or a cancel: reads the outputs of those that have ended, and then
    /// sets their receipts, so that a call which is abandoned meanwhile collects nothing.
    ///
    /// `shares` turns the lengths of the outputs into how much to read of each.
    pub async fn collect(
        &self,
        mut seen: Vec<Result<Seen>>,
        shares: impl FnOnce(&[usize]) -> Vec<usize>,
    ) -> Result<Vec<Result<(Info, Option<String>)>>> {
        let ended: Vec<_> = seen
            .iter()
            .map(|seen| {
                seen.as_ref()
                    .ok()
                    .filter(|seen| seen.record.latest.has_ended())
            })
            .collect();
        let lengths: Vec<_> = ended
            .iter()
            .map(|seen| seen.map_or(0, |seen| seen.record.latest.output_bytes))
            .collect();
        let mut outputs = Vec::new();
        for (seen, share) in ended.into_iter().zip(shares(&lengths)) {
            outputs.push(match seen {
                Some(seen) => self.output_start(seen, share).await,
                None => None,
            });
        }
        let (caller, call) = (self.caller, self.call());
        let uncollected = seen.clone();
        let collected = self.session.call(move |state, reply| {
            seen.iter_mut()
                .flatten()
                .for_each(|seen| state.collect(caller, call, seen));
            state.reply_if_written(reply, seen);
        });
        // Results are handed over without receipts while the journal fails, or if the session has
        // closed since they ended.
        let collected = match collected.await {
            Ok(Some(collected)) => collected,
            Err(error) if !self.session.has_closed_cleanly() => return Err(error),
            _ => uncollected,
        };
        let collected = collected.into_iter().zip(outputs);
        Ok(collected
            .map(|(seen, output)| Ok((self.info(&seen?), output)))
            .collect())
    }

    /// Up to `max_bytes` of an output from `offset`, cut between characters.
    pub async fn output(&self, seen: &Seen, offset: usize, max_bytes: usize) -> Result<String> {
        let (latest, id) = (&seen.record.latest, seen.record.id);
        let total = latest.output_bytes;
        let bad_offset = || {
            Code::InvalidRequest.with(format!("{id} has {total} bytes of output, and no character begins at {offset}: use a `nextOffset`"))
        };
        let end = total.min(offset.saturating_add(max_bytes));
        let in_memory = seen
            .output
            .as_deref()
            .or(latest.preview.as_deref())
            .unwrap_or_default();
        if offset > total {
            return Err(bad_offset());
        } else if end <= in_memory.len() {
            let rest = in_memory.get(offset..).ok_or_else(bad_offset)?;
            return Ok(text::head(rest, max_bytes).into());
        }
        let (shared, info) = (self.session.env.shared.clone(), self.info(seen));
        let read = move || {
            Some(run::output(
                shared.storage.as_deref()?,
                &info,
                offset,
                max_bytes,
            ))
        };
        let bytes = self.session.env.shared.disk.run(read).await?;
        let lost =
            |why: String| Code::Archive.with(format!("the output of {id} cannot be read: {why}"));
        let bytes =
            bytes.ok_or_else(|| lost("it is in an archive, and this session has none".into()))?;
        let bytes = bytes.map_err(|error| lost(error.to_string()))?;
        match bytes.utf8_chunks().next().map(|chunk| chunk.valid()) {
            Some("") => Err(bad_offset()),
            text => Ok(text.unwrap_or_default().into()),
        }
    }

    /// The start of an output, or its preview if the archive has lost it. `None` if it has none.
    async fn output_start(&self, seen: &Seen, max_bytes: usize) -> Option<String> {
        let preview = seen.record.latest.preview.as_deref()?;
        let output = self.output(seen, 0, max_bytes).await;
        Some(output.unwrap_or_else(|_| text::head(preview, max_bytes).into()))
    }
}
