//! The `pi_subagent` tool's actions.

use std::time::Duration;

use serde_json::Value;

use super::paging::{ids, no_outputs};
use crate::{
    client::Client,
    protocol::{
        Code, Info, Report, Result, SubagentId, Task, WaitFor,
        session::{Listing, Seen},
        wire::{self, flat},
    },
};

impl Client {
    pub(super) async fn flat(&self, call: flat::Call) -> Result<Vec<Value>> {
        let brief = |info: &Info| flat::child(info, flat::preview(info));
        match call {
            flat::Call::Spawn(task) => Ok(vec![brief(&self.info(&self.spawn(*task).await?))]),
            flat::Call::Send(target, text) => {
                let seen = self.send(target.id(), text).await?;
                Ok(vec![brief(&self.info(&seen))])
            }
            flat::Call::Forget(target) => {
                let mut info = self.info(&self.remove(target.id()).await?.0);
                info.resumable = false;
                Ok(vec![flat::child(&info, None)])
            }
            flat::Call::Result(target, offset) => {
                let (info, text) = self.page(target.id(), offset).await?;
                Ok(vec![flat::paged(&info, offset, &text)])
            }
            flat::Call::List => {
                let seen = self
                    .list(Listing::Children)
                    .await?
                    .into_iter()
                    .map(Ok)
                    .collect();
                let children = self.collect(seen, no_outputs).await?.into_iter();
                children.map(|child| Ok(brief(&child?.info))).collect()
            }
            flat::Call::Stop(target) => {
                let stopped = self.cancel(vec![target.id()]).await?;
                self.with_outputs(stopped).await
            }
            flat::Call::Wait {
                targets,
                wait_for,
                wait,
            } => {
                let mut ids = ids(&targets);
                if ids.is_empty() {
                    ids.extend(
                        self.list(Listing::Children)
                            .await?
                            .iter()
                            .map(|seen| seen.record.id),
                    );
                }
                // One bad id refuses the whole call, and should not wait to do so.
                let now = self.wait(Some(ids.clone()), wait_for, Some(Duration::ZERO));
                now.await?
                    .seen
                    .into_iter()
                    .try_for_each(|seen| seen.map(drop))?;
                let waited = self.wait(Some(ids), wait_for, Some(wait)).await?;
                self.with_outputs(waited.seen).await
            }
        }
    }

    /// Collects children for a reply of the flat tool.
    async fn with_outputs(&self, seen: Vec<Result<Seen>>) -> Result<Vec<Value>> {
        let children = self.collect(seen, wire::shares).await?.into_iter();
        let shown = |child: Report| flat::child(&child, child.output.as_deref().map(wire::page));
        children.map(|child| child.map(shown)).collect()
    }

    /// Steers an active child, or collects and resumes an ended one: exactly one of the two.
    async fn send(&self, id: SubagentId, text: String) -> Result<Seen> {
        loop {
            match self.steer(id, text.as_str().into()).await {
                Err(error) if error.code == Code::NotRunning => {}
                Err(error)
                    if error.code == Code::Busy
                        && !self.look(id).await?.record.latest.goes_on() => {}
                steered => return steered,
            }
            let ended = self.wait(Some(vec![id]), WaitFor::All, None).await?;
            self.collect(ended.seen, no_outputs).await?;
            match self.resume(id, Task::follow_up(text.clone())).await {
                Err(error) if error.code == Code::Active => {}
                resumed => return resumed,
            }
        }
    }
}
