//! The client of one caller, and its calls on subagents that exist.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    feed::Subscription,
    live::LiveView,
    port::{SessionPort, Ticket},
};
use crate::{
    protocol::{
        Answer, Bounds, Caller, Code, Content, Event, Info, Inspection, Notice, Party, Question,
        QuestionId, Result, Setup, Snapshot, SubagentId, Usage,
        ports::ToSession,
        session::{Ask, Command, Input, Listing, Reply, Seen},
    },
    store,
};

#[derive(Clone)]
pub struct Client {
    pub port: Arc<SessionPort>,
    pub caller: Caller,
    /// `None` for a caller outside the tree.
    pub tool_caller: Option<ToolCaller>,
}

/// The tool call that a client serves, and the generation that made it.
#[derive(Clone)]
pub struct ToolCaller {
    pub number: u32,
    pub setup: Arc<Setup>,
    pub ceiling: Option<Arc<Bounds>>,
    pub live_view: Arc<LiveView>,
}

/// Takes apart the one kind of reply that a command has.
macro_rules! reply_of {
    ($reply:expr, $kind:pat => $value:expr) => {
        match $reply {
            $kind => $value,
            other => unreachable!("a command has had the reply of another: {other:?}"),
        }
    };
}
pub(super) use reply_of;

impl Client {
    pub fn outside(port: Arc<SessionPort>, party: Party) -> Self {
        Self {
            port,
            caller: Caller::outside(party),
            tool_caller: None,
        }
    }

    async fn ticketed(&self, command: Command) -> Result<(Reply, Ticket<'_>)> {
        let tool_call = self.tool_caller.as_ref().map(|it| it.number);
        self.port.call(self.caller, tool_call, command).await
    }

    pub(super) async fn call(&self, command: Command) -> Result<Reply> {
        let (reply, ticket) = self.ticketed(command).await?;
        ticket.discard();
        Ok(reply)
    }

    /// For a command that takes receipts or notices. Those are put back if the future is dropped, so
    /// nothing may be awaited between this and returning its reply.
    pub(super) async fn take(&self, command: Command) -> Result<Reply> {
        let (reply, ticket) = self.ticketed(command).await?;
        ticket.confirm();
        Ok(reply)
    }

    pub fn info(&self, seen: &Seen) -> Info {
        let env = &self.port.env;
        let info = (seen.record).info(
            seen.depth,
            self.caller,
            env.shared.clock.now(),
            env.store.folder(),
        );
        Info {
            question: seen.question.clone(),
            ..info
        }
    }

    pub fn infos(&self, seen: &[Seen]) -> Vec<Info> {
        seen.iter().map(|seen| self.info(seen)).collect()
    }

    pub async fn steer(&self, id: SubagentId, message: Content) -> Result<Seen> {
        let (media, text) = Box::pin(self.admit_steer(id, message)).await?.split();
        Ok(reply_of!(self.call(Command::Steer(id, text, media)).await?, Reply::One(seen) => seen))
    }

    pub async fn look(&self, id: SubagentId) -> Result<Seen> {
        Ok(reply_of!(self.call(Command::Look(id)).await?, Reply::One(seen) => seen))
    }

    /// What the latest generation of `id` shows of itself, if that is active.
    pub fn live_view(&self, id: SubagentId) -> Option<Arc<LiveView>> {
        Some(self.port.live_views.get(&id)?.clone())
    }

    pub async fn inspect(&self, id: SubagentId) -> Result<Inspection> {
        let inspected =
            reply_of!(self.take(Command::Inspect(id)).await?, Reply::Inspected(it) => it);
        let record = &inspected.seen.record;
        let mut inspection = Inspection {
            info: self.info(&inspected.seen),
            cwd: inspected.cwd,
            timeout_ms: inspected.timeout_ms,
            max_turns: inspected.max_turns,
            latest_text: record.latest.preview.as_deref().map(String::from),
            last_tools: inspected.last_tools,
            steering: record.steering(),
            history: record.earlier.clone(),
            subtree_usage: record.subtree_usage,
        };
        if let Some(live) = self.live_view(id).filter(|_| !record.latest.has_ended()) {
            let last_activity_at = &mut inspection.info.activity.last_activity_at;
            *last_activity_at = live.heard_at.load(Relaxed).max(*last_activity_at);
            if let Some(draft) = live.text(2048) {
                inspection.latest_text = Some(draft);
            }
            if let Some(directories) = live.directories.get() {
                inspection.cwd.clone_from(&directories.cwd);
            }
        }
        Ok(inspection)
    }

    pub async fn remove(&self, id: SubagentId) -> Result<(Seen, Vec<SubagentId>)> {
        Ok(
            reply_of!(self.call(Command::Remove(id)).await?, Reply::Removed(seen, ids) => (seen, ids)),
        )
    }

    pub async fn list(&self, listing: Listing) -> Result<Vec<Seen>> {
        Ok(reply_of!(self.call(Command::List(listing)).await?, Reply::Many(_, seen) => seen))
    }

    pub async fn subscribe(&self) -> Result<(Vec<Info>, Subscription<Arc<Event>>)> {
        // It listens before it looks, so that no event falls between the two.
        let events = self.port.events.subscribe();
        let listed = self.call(Command::List(Listing::All)).await?;
        Ok(
            reply_of!(listed, Reply::Many(seq, seen) => (self.infos(&seen), events.after(seq, |it| it.seq))),
        )
    }

    pub async fn notices(&self) -> Result<Vec<Notice>> {
        Ok(reply_of!(self.take(Command::TakeNotices).await?, Reply::Notices(notices) => notices))
    }

    /// Waits for the answer to the question with this key, and asks that first if `ask` has its text.
    pub async fn ask(&self, ask: Ask) -> Result<Option<Answer>> {
        Ok(reply_of!(self.call(Command::Ask(ask.into())).await?, Reply::Answer(answer) => answer))
    }

    /// The same for a question that is no approval.
    pub async fn ask_for_text(&self, key: Arc<str>, text: Arc<str>) -> Result<String> {
        match self
            .ask(Ask {
                key,
                text: Some(text),
                call: None,
            })
            .await?
        {
            Some(Answer::Text(text)) => Ok(text.to_string()),
            Some(Answer::Deny(why)) => {
                Err(Code::Unanswered.with(format!("there is no answer: {why}")))
            }
            other => unreachable!("a question has had the answer {other:?}"),
        }
    }

    pub async fn answer(&self, id: QuestionId, answer: Answer) -> Result<()> {
        let answer = self.admit_answer(id, answer).await?;
        self.call(Command::Answer(id, answer)).await.map(drop)
    }

    pub async fn questions(&self) -> Result<Vec<Arc<Question>>> {
        Ok(reply_of!(self.call(Command::Questions).await?, Reply::Questions(all) => all))
    }

    /// Has the caller count as waiting for a steering message, until the future is dropped.
    pub async fn await_steer(&self) -> Result<()> {
        self.call(Command::AwaitSteer).await.map(drop)
    }

    pub async fn expire(&self) -> Result<()> {
        self.call(Command::Expire).await.map(drop)
    }

    pub async fn stop(&self) -> Result<()> {
        self.call(Command::Stop).await.map(drop)
    }

    pub async fn usage(&self) -> Result<Usage> {
        Ok(reply_of!(self.call(Command::Usage).await?, Reply::Usage(usage) => usage))
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        let (reply, ticket) = self.ticketed(Command::Snapshot).await?;
        let snapshot = reply_of!(reply, Reply::Snapshot(snapshot) => *snapshot);
        let snapshot = store::with_inline_runs(&*self.port.env.store, snapshot).await;
        ticket.confirm();
        // A store in memory forgets its runs as its session closes.
        self.port
            .last_commit
            .get()
            .map_or(snapshot, |_| Err(self.port.closed()))
    }

    pub async fn restore(&self, snapshot: Snapshot) -> Result<()> {
        self.call(Command::Restore(snapshot.into())).await?;
        let records = self
            .list(Listing::All)
            .await?
            .into_iter()
            .map(|it| it.record);
        let missing = store::missing_histories(&*self.port.env.store, records.collect()).await;
        self.port.send(ToSession::Input(Input::Missing(missing)));
        Ok(())
    }
}
