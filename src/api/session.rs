//! The handle of one tree of subagents.

use std::{sync::Arc, time::Duration};

use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{
    handle::{Handle, Joined},
    offer::Offer,
    subagent::Subagent,
};
use crate::{
    client::{Approvals, Begun, Delta, Subscription, Updates},
    protocol::{
        Agent, Answer, Awaited, Event, Info, Notice, Party, Question, QuestionId, Report, Result,
        SessionId, Snapshot, SubagentId, Task, Usage, WaitFor,
        session::{Listing, Patience, Precedents, SpawnJoin},
    },
    worker::delegation::{Audience, Delegation},
};

/// One tree of subagents: a tenant, a ticket, a chat.
///
/// A handle acts as the root's [`Party::Model`], or after [`user`](Self::user) as the user. Clones
/// share the session, and dropping the last handle, those of subagents included, begins to
/// [`close`](Self::close) it.
///
/// Dropping the future of any call never undoes work that was accepted, stops no subagent and
/// collects nothing. With an archive, whatever a call returns is already written.
#[derive(Clone, Debug)]
pub struct Session {
    pub(crate) handle: Handle,
}

impl Session {
    /// The id that opens it.
    pub fn id(&self) -> &SessionId {
        &self.handle.client.port.env.id
    }

    /// The same session, acting as the user, who has receipts and notices of their own and may
    /// cancel at any depth.
    pub fn user(&self) -> Self {
        Self {
            handle: Handle::new(self.handle.open.clone(), Party::User),
        }
    }

    /// Starts a top-level subagent, and returns as soon as it is accepted.
    pub async fn spawn(&self, task: Task) -> Result<Subagent> {
        self.begun(self.handle.client.spawn_once(task).await?).await
    }

    async fn begun(&self, begun: Begun) -> Result<Subagent> {
        Ok(match begun {
            Begun::OnRecord(seen) => self.subagent(seen.record.id),
            Begun::Earlier(key) => {
                let report = Arc::new(self.handle.client.earlier_report(key).await?);
                Subagent {
                    earlier: Some(report.clone()),
                    ..self.subagent(report.id)
                }
            }
        })
    }

    /// Spawns, joins and removes, so that a session can serve any number of tasks.
    ///
    /// If the future is dropped, the subagent goes on, and its record stays until it has ended and
    /// another needs the place. In a full session a `run` waits for the place of such a one.
    ///
    /// It cannot steer, so a question for the host waits only in an [attended](crate::SessionBuilder::attended) session.
    ///
    /// Give the task a [`key`](Task::key), and running it again gives the same result: after a
    /// dropped future, after a crash, when that continues it, and after it has returned.
    pub async fn run(&self, task: Task) -> Result<Report> {
        let join = SpawnJoin {
            awaited: Awaited::Run,
            again: false,
            patience: Patience::default(),
        };
        let report = self
            .handle
            .client
            .spawn_and_join(task, join, usize::MAX)
            .await?;
        // Someone else may have removed or resumed it, and work that was cut off must stay
        // on record to be continued. The report holds either way.
        if !report.continuable {
            let _ = self.handle.client.remove(report.id).await;
        }
        Ok(report)
    }

    /// The handle of a subagent. Whether it exists shows when it is used.
    pub fn subagent(&self, id: SubagentId) -> Subagent {
        Subagent {
            handle: self.handle.clone(),
            id,
            earlier: None,
        }
    }

    /// Waits for all or any of these top-level subagents, for at most `limit`, and collects those
    /// that have ended. A [question](Info::question) for the host from one of them ends the wait too.
    pub async fn join(
        &self,
        ids: impl IntoIterator<Item = SubagentId>,
        wait_for: WaitFor,
        limit: Option<Duration>,
    ) -> Result<Joined> {
        self.handle
            .join(ids.into_iter().collect(), wait_for, limit)
            .await
    }

    /// Stops these subagents and all beneath them in one step, and collects them once they are gone.
    pub async fn cancel(
        &self,
        ids: impl IntoIterator<Item = SubagentId>,
    ) -> Result<Vec<Result<Report>>> {
        self.handle.cancel(ids.into_iter().collect()).await
    }

    /// The top-level subagents, oldest first.
    pub async fn list(&self) -> Result<Vec<Info>> {
        Ok(self
            .handle
            .client
            .infos(&self.handle.client.list(Listing::Children).await?))
    }

    /// Every subagent, depth first.
    pub async fn tree(&self) -> Result<Vec<Info>> {
        Ok(self
            .handle
            .client
            .infos(&self.handle.client.list(Listing::Subtree).await?))
    }

    /// The agents that can be spawned, by name.
    pub async fn agents(&self) -> Vec<Arc<Agent>> {
        self.handle.client.agents().await
    }

    /// Returns and clears this party's pending notices.
    pub async fn notices(&self) -> Result<Vec<Notice>> {
        self.handle.client.notices().await
    }

    /// The delegation tools for a model in the host's own agent loop.
    pub fn offer(&self, tools: impl IntoIterator<Item = Delegation>) -> Offer {
        Offer {
            handle: self.handle.clone(),
            tools: tools.into_iter().collect(),
            max_bytes: None,
            max_wait: None,
        }
    }

    /// Runs one call of a delegation tool, for a model that is [offered](Self::offer) only that one.
    ///
    /// ```
    /// # async fn example(session: subagent::Session) -> subagent::Result<()> {
    /// let arguments = serde_json::json!({"action": "list"});
    /// let reply = session.call(subagent::Delegation::Subagent, arguments).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn call(&self, tool: Delegation, arguments: Value) -> Result<Value> {
        self.offer([tool]).call(tool.name(), arguments).await
    }

    /// [`call`](Self::call) with the reply as JSON text, which costs less when it is only passed on.
    pub async fn call_raw(&self, tool: Delegation, arguments: Value) -> Result<Box<RawValue>> {
        let reply = (self
            .handle
            .client
            .delegate(tool, arguments, Audience::new(false)))
        .await?;
        Ok(to_raw_value(&reply).expect("a reply is JSON"))
    }

    /// Gives a prompt to the *main agent*: a conversation at the root that takes no slot and no
    /// record, and has no deadline unless the task has one. It keeps its history from prompt to
    /// prompt, and what it spawns is top-level.
    ///
    /// Use [`Task::main`], or name an agent for it to be from now on. It begins as the agent
    /// `main`, which has every granted tool, `delegate` and `subagent`. The handle acts as the user.
    pub async fn prompt(&self, task: Task) -> Result<Subagent> {
        let user = self.user();
        user.begun(user.handle.client.prompt_main(task).await?)
            .await
    }

    /// The handle of the main agent, acting as the user.
    pub fn main_agent(&self) -> Subagent {
        self.user().subagent(SubagentId::MAIN)
    }

    /// Starts a new generation for each subagent that is [continuable](Info::continuable), parents
    /// first. They need no receipts and run no tool call again. They keep what is left of their
    /// budgets, and have at most the tools, folders and limits that they had, unless the session
    /// [lifts](crate::SessionBuilder::lift) those.
    ///
    /// Gives each new generation, or why one could not start.
    pub async fn continue_interrupted(&self) -> Result<Vec<Result<Info>>> {
        let begun = self
            .handle
            .client
            .continue_work(Precedents::CutOff)
            .await?
            .into_iter();
        Ok(begun
            .map(|seen| Ok(self.handle.client.info(&seen?)))
            .collect())
    }

    /// The same for the main agent, if it was cut off, and for any of its work that has not been
    /// continued yet.
    pub async fn continue_main_agent(&self) -> Result<Option<Subagent>> {
        let begun = self
            .user()
            .handle
            .client
            .continue_work(Precedents::CutOffMain)
            .await?
            .into_iter()
            .next();
        Ok(begun.transpose()?.map(|_| self.main_agent()))
    }

    /// The main agent, if any, and every subagent as they are now, and each event after that.
    pub async fn subscribe(&self) -> Result<(Vec<Info>, Subscription<Arc<Event>>)> {
        self.handle.client.subscribe().await
    }

    /// The text of every model in the session as it streams in, from now on. See also [`stream`](Self::stream).
    pub fn deltas(&self) -> Subscription<Delta> {
        self.handle.client.port.audience.deltas.subscribe()
    }

    /// [`Subagent::stream`] for the whole session, until that closes. Without `after` it begins now, with the
    /// text so far of each reply that is streaming in.
    pub async fn stream(&self, after: Option<u64>) -> Result<Updates> {
        self.handle.client.stream(None, after).await
    }

    /// The questions and approvals that are open, oldest first, at any depth. Those of work that was cut
    /// off are among them.
    pub async fn questions(&self) -> Result<Vec<Arc<Question>>> {
        self.handle.client.questions().await
    }

    /// Answers a question or an approval, whomever it was for. Work that was cut off gets the answer when
    /// it is [continued](Self::continue_interrupted).
    ///
    /// # Errors
    /// [`Code::NotFound`](crate::Code::NotFound) if it is not open, and
    /// [`Code::InvalidRequest`](crate::Code::InvalidRequest) for the wrong kind of answer.
    pub async fn answer(&self, id: QuestionId, answer: impl Into<Answer>) -> Result<()> {
        self.handle.client.answer(id, answer.into()).await
    }

    /// Takes the approvals that the policy hook [asks for](crate::Verdict::Ask), from any earlier holder. While
    /// nobody holds them, such calls are denied at once, unless the session is [attended](crate::SessionBuilder::attended).
    pub fn approvals(&self) -> Approvals {
        Approvals::new(self.handle.client.port.clone())
    }

    /// All that the session has ever used. Removing, restoring and reopening keep it.
    pub async fn usage(&self) -> Result<Usage> {
        self.handle.client.usage().await
    }

    /// The session's state as a value, to branch from later.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.handle.client.snapshot().await
    }

    /// Stops all work and takes on the state of `snapshot`, which may be another session's. What
    /// was active in it is stopped, and continues from the history that it began with.
    pub async fn restore(&self, snapshot: Snapshot) -> Result<()> {
        self.handle.client.restore(snapshot).await
    }

    /// Begins to stop all its work as [`Reason::Shutdown`](crate::Reason::Shutdown), and stays open. Join to see it end.
    pub async fn stop(&self) -> Result<()> {
        self.handle.client.stop().await
    }

    /// Begins to stop all its work for good, as [`Reason::Deadline`](crate::Reason::Deadline): the way to put a limit of
    /// wall-clock time on a whole tree. Join to see it end.
    pub async fn expire(&self) -> Result<()> {
        self.handle.client.expire().await
    }

    /// Stops its work as [`Reason::Shutdown`](crate::Reason::Shutdown), and returns when its lock
    /// and memory are free. Dropping the future does not stop that.
    pub async fn close(&self) {
        self.handle.open.port.close(None);
        self.closed().await;
    }

    /// [`close`](Self::close), which also says whether the session's last changes were committed.
    ///
    /// # Errors
    /// The store's, if they were not. The session then opens as if its process had died.
    pub async fn try_close(&self) -> Result<()> {
        self.close().await;
        self.handle.open.port.how_it_closed()
    }

    /// Returns when the session has closed, for whatever reason.
    pub async fn closed(&self) {
        self.handle.open.released.cancelled().await;
    }
}
