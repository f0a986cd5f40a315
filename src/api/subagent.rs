//! The handle of one subagent.

use std::sync::Arc;

use super::handle::Handle;
use crate::{
    client::{Delta, Subscription, Updates},
    protocol::{
        Code, Content, Info, Inspection, Media, Message, Report, Result, SubagentId, Task, WaitFor,
    },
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
        self.steer_with(message, []).await
    }

    /// [`steer`](Self::steer), with images and PDFs. An answer cannot have any.
    pub async fn steer_with(
        &self,
        message: impl Into<String>,
        attachments: impl IntoIterator<Item = Media>,
    ) -> Result<()> {
        let message = Content::compose(attachments.into_iter().collect(), message.into().into());
        self.handle
            .client
            .steer(self.on_record()?, message)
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
        self.resume_with(Task::follow_up(prompt)).await
    }

    /// [`resume`](Self::resume), with the options of a [follow-up](Task::follow_up): attachments, or from now on
    /// another model, thinking level, context, schema, limit, instructions or request fields.
    pub async fn resume_with(&self, task: Task) -> Result<()> {
        self.handle
            .client
            .resume(self.on_record()?, task)
            .await
            .map(drop)
    }

    /// Its conversation so far, over all its generations, in the form that [`Task::history`] takes.
    ///
    /// It is what its model is sent, so it has the runtime's notes, and a summary in place of compacted turns.
    /// [`Message::typed`] tells a user's own words from those.
    pub async fn transcript(&self) -> Result<Vec<Message>> {
        let messages = self.handle.client.transcript(self.on_record()?).await?;
        Ok(messages.into_iter().map(Arc::unwrap_or_clone).collect())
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

    /// The events, text and reasoning of it and all that works for it, until its current generation has ended.
    ///
    /// It begins after the event whose `seq` is `after`, or else with the generation's prompt. So a reader that
    /// comes late or comes back misses nothing, also after a restart, and gets each reply from its start.
    ///
    /// ```
    /// use subagent::Update;
    ///
    /// # async fn example(subagent: subagent::Subagent, mut last_seq: Option<u64>) -> subagent::Result<()> {
    /// let (mut updates, mut reply) = (subagent.stream(last_seq).await?, String::new());
    /// while let Some(update) = updates.recv().await {
    ///     match update {
    ///         Update::Text(delta) if delta.subagent_id == subagent.id() => {
    ///             if delta.reset {
    ///                 reply.clear();
    ///             }
    ///             reply += &delta.text;
    ///         }
    ///         Update::Event(event) => last_seq = Some(event.seq),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn stream(&self, after: Option<u64>) -> Result<Updates> {
        self.handle
            .client
            .stream(Some(self.on_record()?), after)
            .await
    }

    /// Its model's text as it streams in, from the start of the current reply until its generation ends.
    pub async fn deltas(&self) -> Result<Subscription<Delta>> {
        let client = &self.handle.client;
        // It listens before it looks, so that no text is missed while the look waits for a commit.
        let live_view = self.on_record().ok().and_then(|id| client.live_view(id));
        let deltas = live_view.map_or_else(Subscription::ended, |it| it.subscribe());
        self.info().await.map(|_| deltas)
    }

    /// The text of the reply that is streaming in, if one is. This asks no actor.
    pub fn streaming(&self) -> Option<String> {
        self.handle
            .client
            .live_view(self.on_record().ok()?)?
            .text(usize::MAX)
    }
}
