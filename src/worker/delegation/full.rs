//! The `subagent` tool's actions.

use serde_json::Value;

use super::paging::{ids, no_outputs};
use crate::{
    client::Client,
    protocol::{
        Code, Info, Result, Task,
        session::{Listing, Seen},
        wire::{
            self, Target,
            full::{
                self,
                reply::{self, ActionReply, Item},
            },
        },
    },
};

impl Client {
    pub(super) async fn full(&self, arguments: Value) -> Result<ActionReply> {
        let (action, call) = full::parse(arguments, self.limits().await.max_tasks_per_call)?;
        let (mut items, mut timed_out, mut next_offset) = (Vec::new(), false, None);
        let started = |seen: Seen| reply::started(&self.info(&seen));
        let good = |seen: Seen| reply::good(&self.info(&seen));
        match call {
            full::Call::Agents { query, offset } => {
                (items, next_offset) = reply::agents(&self.agents().await, &query, offset);
            }
            full::Call::List {
                statuses,
                collected,
            } => {
                let wanted = |info: &Info| {
                    (statuses.is_empty() || statuses.contains(&info.status))
                        && collected.is_none_or(|c| c == info.collected)
                };
                items = reply::listed(
                    &self.infos(&self.list(Listing::Subtree).await?),
                    self.caller.id,
                    wanted,
                );
            }
            full::Call::Spawn(tasks) => {
                for task in tasks {
                    let spawned = async { self.spawn(task?).await };
                    items.push(item(None, spawned.await.map(started))?);
                }
            }
            full::Call::Resume(prompts) => {
                for full::Addressed { target, text } in prompts {
                    let resumed = async {
                        text.map(|(id, prompt)| self.resume(id, Task::follow_up(prompt)))?
                            .await
                    };
                    items.push(item(target.as_ref(), resumed.await.map(started))?);
                }
            }
            full::Call::Steer(messages) => {
                for full::Addressed { target, text } in messages {
                    let steered = async {
                        text.map(|(id, message)| self.steer(id, message.into()))?
                            .await
                    };
                    items.push(item(target.as_ref(), steered.await.map(good))?);
                }
            }
            full::Call::Cancel(targets) => {
                let ended = self
                    .collect(self.cancel(ids(&targets)).await?, no_outputs)
                    .await?;
                items.reserve(ended.len());
                for (target, seen) in targets.iter().zip(ended) {
                    items.push(item(Some(target), seen.map(|report| reply::good(&report)))?);
                }
            }
            full::Call::Inspect(targets) => {
                let mut found = Vec::new();
                for target in &targets {
                    found.push(self.inspect(target.id()).await);
                }
                let texts = found.iter_mut().flatten();
                wire::share_out(
                    texts
                        .filter_map(|found| found.latest_text.as_mut())
                        .collect(),
                );
                for (target, found) in targets.iter().zip(found) {
                    items.push(item(Some(target), found.map(|it| reply::inspected(&it)))?);
                }
            }
            full::Call::Join {
                targets,
                wait_for,
                wait,
            } => {
                let waited = self
                    .wait((!targets.is_empty()).then(|| ids(&targets)), wait_for, wait)
                    .await?;
                timed_out = waited.timed_out;
                let reports = self.collect(waited.seen, wire::shares).await?;
                for (index, report) in reports.into_iter().enumerate() {
                    items.push(item(
                        targets.get(index),
                        report.map(|it| reply::joined(&it)),
                    )?);
                }
            }
            full::Call::Result { target, offset } => {
                let page = self.page(target.id(), offset).await;
                items.push(item(
                    Some(&target),
                    page.map(|(info, text)| reply::paged(&info, offset, &text)),
                )?);
            }
            full::Call::Remove(targets) => {
                for target in &targets {
                    let removed = self.remove(target.id()).await;
                    items.push(item(
                        Some(target),
                        removed.map(|(seen, ids)| reply::removed(self.info(&seen), &ids)),
                    )?);
                }
            }
        }
        Ok(ActionReply {
            action,
            results: items,
            timed_out,
            next_offset,
        })
    }
}

/// A failed item is data, unless the whole session is gone.
fn item(target: Option<&Target>, result: Result<Item>) -> Result<Item> {
    match result {
        Err(error) if error.code != Code::Closed => Ok(reply::bad(target, error)),
        result => result,
    }
}
