//! The handle of one subagent.

use std::sync::Arc;

use super::handle::Handle;
use crate::{
    client::{Delta, Feed, Subscription},
    protocol::{Code, Info, Inspection, Report, Result, SubagentId, WaitFor},
};

/// One subagent, through all its generations. Dropping the handle does not stop it.
///
/// Looking works at any depth. The other calls are for top-level subagents and fail with
/// [`Code::NotOwner`] below that, except that the user may cancel any.
#[derive(Clone, Debug)]
pub struct Subagent {
    pub(super) handle: Handle,
    pub(super) id: SubagentId,
    /// Set if a key gave this handle for work whose record is gone. Then this is all that it has.
    pub(super) earlier: Option<Arc<Report>>,
}

impl Subagent {
    /// Its id, for a call that needs its record.
    fn on_record(&self) -> Result<SubagentId> {
        match self.earlier {
            Some(_) => {
                Err(Code::NotFound
                    .with("the work of this key is over, and only its report is kept"))
            }
            None => Ok(self.id),
        }
    }

    /// Its id within its session.
    pub fn id(&self) -> SubagentId {
        self.id
    }

    /// Waits for the end of its current generation, and collects it. A failure is in the report,
    /// and joining again gives the same one.
    ///
    /// While it has a [question](Info::question) for the host, this returns with that instead.
    pub async fn join(&self) -> Result<Report> {
        if let Some(report) = &self.earlier {
            return Ok(Report::clone(report));
        }
        self.handle
            .join(vec![self.id], WaitFor::All, None)
            .await?
            .reports
            .remove(0)
    }

    /// Sends a message that enters its history after the current tool calls. If the generation
    /// ends first, the message is in [`Info::undelivered`].
    ///
    /// While it has a [question](Info::question), the message is the answer to that.
    pub async fn steer(&self, message: impl Into<String>) -> Result<()> {
        self.handle
            .client
            .steer(self.on_record()?, message.into())
            .await
            .map(drop)
    }

    /// Stops it and everything beneath it, and collects it. Returns only when their requests and
    /// processes are gone. One that has ended stays as it is, except that work which was cut off is
    /// cancelled for good.
    pub async fn cancel(&self) -> Result<Report> {
        if self.earlier.is_some() {
            return self.join().await;
        }
        self.handle.cancel(vec![self.id]).await?.remove(0)
    }

    /// Starts another generation on the same history. Whoever began the last one must have
    /// joined or cancelled it.
    pub async fn resume(&self, prompt: impl Into<String>) -> Result<()> {
        self.handle
            .client
            .resume(self.on_record()?, prompt.into())
            .await
            .map(drop)
    }

    /// Takes it and its subtree out of the session, once it has ended, and gives their ids.
    /// Their archives stay.
    pub async fn remove(&self) -> Result<Vec<SubagentId>> {
        if self.earlier.is_some() {
            return Ok(Vec::new());
        }
        Ok(self.handle.client.remove(self.id).await?.1)
    }

    /// Where it stands. This changes nothing.
    pub async fn info(&self) -> Result<Info> {
        if let Some(report) = &self.earlier {
            return Ok(report.info.clone());
        }
        let client = &self.handle.client;
        Ok(client.info(&client.look(self.id).await?))
    }

    /// A closer look. Inspecting one that has ended spares this party the notice.
    pub async fn inspect(&self) -> Result<Inspection> {
        self.handle.client.inspect(self.on_record()?).await
    }

    /// The whole output of its latest generation so far. This collects nothing.
    pub async fn output(&self) -> Result<Option<String>> {
        if let Some(report) = &self.earlier {
            return Ok(report.output.clone());
        }
        let client = &self.handle.client;
        let output = client
            .output(&client.look(self.id).await?, 0, usize::MAX)
            .await?;
        Ok(Some(output).filter(|output| !output.is_empty()))
    }

    /// Its model's text as it streams in, from now until its current generation ends.
    pub async fn deltas(&self) -> Result<Subscription<Delta>> {
        let client = &self.handle.client;
        // It listens before it looks, so that no text is missed while the look waits for a commit.
        let live_view = self.on_record().ok().and_then(|id| client.live_view(id));
        let deltas =
            live_view.map_or_else(|| Feed::default().subscribe(), |it| it.deltas.subscribe());
        self.info().await.map(|_| deltas)
    }

    /// The text of the reply that is streaming in, if one is. This asks no actor.
    pub fn streaming(&self) -> Option<String> {
        let live_view = self.handle.client.live_view(self.on_record().ok()?)?;
        Some(live_view.draft.lock().text.clone()).filter(|text| !text.is_empty())
    }
}
