//! What a session knows of one subagent, and how each fact changes it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::{
    Awaited, Bounds, Code, Estimate, EventKind, Fact, History, NoticeKind, Outcome, Party, Past,
    Reason, Result, RunId, Saved, Setup, Start, Status, SubagentId, Timestamp, Usage, Wait,
    Worktree, is_zero, text,
};

/// How many earlier generations and delivered steering messages a record remembers.
const REMEMBERED: usize = 5;
/// How much of each.
const REMEMBERED_BYTES: usize = 80;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub id: SubagentId,
    pub parent: SubagentId,
    pub label: Arc<str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Arc<str>>,
    /// The fingerprint of the task that the key was given with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keyed_task: Option<u64>,
    /// Set if a function or a tool has started it: the key by which a function finds it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<Arc<str>>,
    pub setup: Arc<Setup>,
    /// What a follow-up continues from. While a generation is active, what that one began with.
    pub history: History,
    /// The store could not give that history when it was last asked, which may pass.
    #[serde(skip)]
    pub is_unreadable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worktree: Option<Box<Worktree>>,
    /// Over all its generations and everything that was ever beneath it.
    pub subtree_usage: Usage,
    pub latest: Generation,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Past>,
    /// What its parent has yet to hear of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub news: Vec<News>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    pub number: u32,
    pub run: RunId,
    pub initiated_by: Party,
    pub payer: SubagentId,
    pub prompt: Arc<str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaited: Option<Awaited>,
    /// Whoever began it cannot steer it, so its questions go further up.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skips_parent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    pub last_activity_at: Timestamp,
    /// When its [deadline](crate::Strategy::deadline_ms) passes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Timestamp>,
    /// Set from the moment that it is ending.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preview: Option<Arc<str>>,
    pub output_bytes: usize,
    pub turns: u32,
    pub tool_calls: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_tool: Option<Arc<str>>,
    pub restarts: u32,
    pub usage: Usage,
    /// What all that has worked for it has used, and the generations that it continues.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub others_usage: Option<Box<Usage>>,
    /// The model of its latest request, unless that is the one of its setup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stand_in: Option<Arc<str>>,
    /// The `seq` of the fact that began it, or the first of the generations that it continues.
    #[serde(default)]
    pub first_seq: u64,
    /// What has been drawn on its budget, if it is its own payer.
    pub spent: Spent,
    /// Accepted steering messages that have not entered the history.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steers: Vec<Arc<str>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub delivered: Vec<String>,
    /// Its parent's model will hear of its end.
    pub subscribed: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub receipts: Vec<Party>,
    /// The main agent has steered it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub followed: bool,
    /// Nobody wants it continued, or waits for its end.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub withdrawn: bool,
    /// What it may use besides the session's bounds: set if it is continued work, or can become so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Arc<Bounds>>,
    /// What it has used of its own limits, with the generations that it continues.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub effort: Effort,
    /// Its request in flight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<Estimate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<Wait>,
    /// Matters only while it is active, and no generation stays active through a reopening.
    #[serde(skip)]
    pub live: Live,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Effort {
    /// The turns of the generations that this one continues.
    pub earlier_turns: u32,
    /// The latest turn has no reply yet, so it is not used up if the work is cut off now.
    pub asking: bool,
    pub worked_ms: u64,
    pub working_since: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Live {
    pub restarted_at: Vec<Timestamp>,
    pub steers_accepted: u32,
    pub warned: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    pub requests: u64,
    pub tokens: u64,
    pub cost: f64,
}

/// A pending notice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct News {
    pub to: Party,
    pub kind: NoticeKind,
    pub generation: u32,
    /// `None` for activity, which reports the status at the time of delivery.
    pub status: Option<Status>,
    pub at: Timestamp,
    /// It is of the host's own work, and so none of the main agent's business.
    #[serde(default, skip_serializing_if = "is_zero", rename = "hostOnly")]
    pub host_only: bool,
}

impl Generation {
    fn new(fact: &Fact, start: &Start) -> Self {
        Self {
            number: fact.generation,
            run: start.run.clone(),
            initiated_by: start.initiated_by,
            payer: start.payer,
            prompt: start.prompt.clone(),
            awaited: fact.terms().awaited.clone(),
            skips_parent: fact.terms().skips_parent,
            started_at: None,
            finished_at: None,
            last_activity_at: fact.at,
            due_at: (start.setup.strategy.deadline_ms).map(|it| fact.at.saturating_add(it)),
            outcome: None,
            preview: None,
            output_bytes: 0,
            turns: 0,
            tool_calls: 0,
            last_tool: None,
            restarts: 0,
            usage: Usage::default(),
            others_usage: None,
            stand_in: None,
            first_seq: fact.seq,
            spent: Spent::default(),
            steers: Vec::new(),
            delivered: Vec::new(),
            subscribed: start.initiated_by == Party::Model
                && fact.terms().awaited != Some(Awaited::Code),
            receipts: Vec::new(),
            followed: false,
            withdrawn: false,
            ceiling: fact.terms().ceiling.clone(),
            effort: Effort::default(),
            in_flight: None,
            wait: None,
            live: Live::default(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.finished_at.is_some()
    }

    /// Whether it may still start things: it is neither ending nor ended.
    pub fn goes_on(&self) -> bool {
        self.outcome.is_none()
    }

    /// Its outcome, once that is final.
    pub fn end(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|_| self.has_ended())
    }

    pub fn reason(&self) -> Option<Reason> {
        self.end()?.reason
    }

    /// Whether a crash or a shutdown cut it off, and it is still wanted.
    pub fn is_cut_off(&self) -> bool {
        !self.withdrawn && self.reason().is_some_and(Reason::can_continue)
    }

    /// Whether its end is decided, and yet it could be continued now or after a reopening.
    pub fn may_be_continued(&self) -> bool {
        !self.withdrawn && self.outcome.as_ref().is_some_and(|it| !it.is_final())
    }

    pub fn status(&self) -> Status {
        match (self.end(), self.started_at) {
            (Some(outcome), _) => outcome.status,
            (None, Some(_)) => Status::Running,
            (None, None) => Status::Queued,
        }
    }

    /// What it has used, with all that has worked for it.
    pub fn total_usage(&self) -> Usage {
        let mut total = self.usage;
        total += self.others_usage.as_deref().copied().unwrap_or_default();
        total
    }

    pub fn worked_ms(&self, now: Timestamp) -> u64 {
        let since = self.effort.working_since;
        self.effort.worked_ms + since.map_or(0, |since| now.saturating_sub(since))
    }
}

impl Record {
    /// Refuses one that has no history to go on from.
    pub fn require_history(&self) -> Result<()> {
        let gone = || format!("the history of {} is gone: spawn a new subagent", self.id);
        (self.history.exists().then_some(())).ok_or_else(|| Code::NotResumable.with(gone()))
    }

    pub fn new(
        fact: &Fact,
        parent: SubagentId,
        label: &Arc<str>,
        key: &Option<Arc<str>>,
        start: &Start,
    ) -> Self {
        let mut record = Self {
            id: fact.subagent_id,
            parent,
            label: label.clone(),
            key: key.clone(),
            keyed_task: fact.terms().keyed.as_ref().map(|keyed| keyed.task),
            step: fact.terms().step.clone(),
            setup: start.setup.clone(),
            history: fact.terms().inherited.clone().unwrap_or_default(),
            is_unreadable: false,
            worktree: None,
            subtree_usage: Usage::default(),
            latest: Generation::new(fact, start),
            earlier: Vec::new(),
            news: Vec::new(),
        };
        record.announce_start(fact.at);
        record
    }

    /// The runs whose files it needs: its latest output and its history.
    pub fn runs(&self) -> impl Iterator<Item = &RunId> {
        self.history.runs().chain([&self.latest.run])
    }

    /// Those of its [runs](Self::runs) that it has not inherited as a fork.
    pub fn own_runs(&self) -> impl Iterator<Item = &RunId> {
        self.runs().filter(|run| run.subagent == self.id)
    }

    /// Whether any of its generations has left a history, which may have been lost since.
    pub fn has_begun(&self) -> bool {
        let reasons = self.earlier.iter().map(|past| past.reason);
        let mut reasons = reasons.chain([self.latest.reason()]);
        reasons.any(|reason| !matches!(reason, Some(Reason::Startup | Reason::Interrupted)))
    }

    /// Whether it may be removed to make room: the call that awaited it is over.
    pub fn is_disposable(&self) -> bool {
        let latest = &self.latest;
        let is_done_with = match latest.awaited {
            // Code collects a child only once it has no more use for the record.
            _ if self.step.is_some() => latest.withdrawn || latest.receipts.contains(&Party::Model),
            None | Some(Awaited::Code) => false,
            Some(Awaited::Run) => true,
            Some(Awaited::Delegate(_)) => {
                latest.receipts.contains(&latest.initiated_by)
                    || latest.status() == Status::Cancelled
            }
        };
        is_done_with && latest.has_ended() && !latest.is_cut_off()
    }

    /// Whether its parent began its latest generation. The root's children may be the host's or the
    /// user's instead of the main agent's.
    pub fn works_for_parent(&self) -> bool {
        self.parent != SubagentId::MAIN || self.latest.payer == SubagentId::MAIN
    }

    /// Whether its parent's model waits for it, and hears of its end.
    pub fn is_followed(&self) -> bool {
        self.works_for_parent() || self.latest.followed
    }

    pub fn is_top_level(&self) -> bool {
        self.parent == SubagentId::MAIN && self.id != SubagentId::MAIN
    }

    pub fn apply(&mut self, fact: &Fact) {
        let (at, latest) = (fact.at, &mut self.latest);
        if latest.goes_on() && !matches!(fact.kind, EventKind::Ending { .. }) {
            latest.last_activity_at = at;
        }
        if matches!(
            fact.kind,
            EventKind::Said { .. } | EventKind::ToolStarted { .. } | EventKind::ToolFinished { .. }
        ) {
            // Text that is said while it ends is half a reply.
            latest.effort.asking &= !latest.goes_on();
        }
        match &fact.kind {
            EventKind::Resumed { continued, start } => self.resume(fact, start, *continued),
            EventKind::Working => {
                latest.started_at.get_or_insert(at);
                (latest.effort.working_since, latest.wait) = (Some(at), None);
            }
            EventKind::Waiting => {
                latest.effort.worked_ms = latest.worked_ms(at);
                (latest.effort.working_since, latest.wait) = (None, fact.wait());
            }
            EventKind::Worktree { worktree } => self.worktree.clone_from(worktree),
            EventKind::Requested { turn } => {
                latest.turns += u32::from(*turn);
                latest.effort.asking |= *turn;
                latest.in_flight = fact.estimate();
            }
            EventKind::Warned => latest.live.warned = true,
            EventKind::Used { usage } => {
                latest.usage += *usage;
                latest.stand_in = fact.model().filter(|it| **it != self.setup.model).cloned();
                latest.in_flight = None;
            }
            EventKind::Said { preview, bytes } => {
                latest.preview = Some(preview.clone());
                latest.output_bytes = *bytes;
            }
            EventKind::ToolStarted { tool, .. } => {
                latest.tool_calls += 1;
                latest.last_tool = Some(tool.clone());
            }
            EventKind::Steered { by, message } => {
                latest.steers.push(message.clone());
                latest.live.steers_accepted += 1;
                if *by == Party::Model {
                    latest.subscribed = true;
                    self.news.retain(|news| news.kind != NoticeKind::Activity);
                }
            }
            EventKind::Delivered => {
                let count = fact.delivered().min(latest.steers.len());
                for message in latest.steers.drain(..count) {
                    let start = text::head(&message, REMEMBERED_BYTES);
                    remember(&mut latest.delivered, start.into());
                }
            }
            EventKind::Returned { messages, .. } => {
                latest
                    .delivered
                    .truncate(latest.delivered.len().saturating_sub(messages.len()));
                latest.steers.splice(..0, messages.iter().cloned());
            }
            EventKind::Restarted { .. } => {
                latest.restarts += 1;
                latest.live.restarted_at.push(at);
            }
            EventKind::Ending { outcome } => latest.outcome = Some(outcome.clone()),
            EventKind::Ended { outcome, history } => self.end(outcome, *history, at),
            EventKind::Reopened => latest.outcome = Some(interrupted()),
            EventKind::Withdrawn { outcome } => self.withdraw(outcome.as_ref()),
            EventKind::Followed => latest.followed = true,
            EventKind::Unseen {
                party,
                receipt,
                notices,
            } => {
                latest.receipts.retain(|other| !receipt || other != party);
                for kind in notices {
                    self.announce_again(*party, *kind, fact);
                }
            }
            EventKind::HistoryLost => self.is_unreadable = true,
            EventKind::Told { party } => self.clear_news(*party, fact.generation),
            EventKind::Collected { party } => {
                latest.receipts.push(*party);
                self.clear_news(*party, fact.generation);
            }
            EventKind::Spawned { .. }
            | EventKind::ToolFinished { .. }
            | EventKind::Asked { .. }
            | EventKind::Reminded { .. }
            | EventKind::Answered { .. }
            | EventKind::QuestionClosed { .. }
            | EventKind::Compacted
            | EventKind::Noted
            | EventKind::Removed
            | EventKind::Restored => {}
        }
    }

    fn resume(&mut self, fact: &Fact, start: &Start, continued: bool) {
        let next = Generation::new(fact, start);
        let last = std::mem::replace(&mut self.latest, next);
        (self.setup, self.is_unreadable) = (start.setup.clone(), false);
        let past = Past {
            generation: last.number,
            initiated_by: last.initiated_by,
            prompt: text::head(&last.prompt, REMEMBERED_BYTES).into(),
            status: last.status(),
            reason: last.reason(),
        };
        remember(&mut self.earlier, past);
        // Whoever resumes has no use for news of the generation that it replaces.
        self.news.retain(|news| {
            let superseded = continued || news.to == Party::User || news.to == start.initiated_by;
            news.kind == NoticeKind::Finished && !superseded
        });
        if self.id == SubagentId::MAIN && !continued {
            let keyed = fact
                .terms()
                .keyed
                .clone()
                .map(|keyed| (keyed.key, keyed.task));
            (self.key, self.keyed_task) = keyed.unzip();
        }
        if continued {
            (self.latest.subscribed, self.latest.followed) = (last.subscribed, last.followed);
            self.latest.effort = Effort {
                earlier_turns: (last.effort.earlier_turns + last.turns)
                    .saturating_sub(last.effort.asking.into()),
                worked_ms: last.effort.worked_ms,
                ..Effort::default()
            };
            (self.latest.spent, self.latest.wait) = (last.spent, last.wait);
            self.latest.others_usage = Some(last.total_usage().into());
            self.latest.first_seq = last.first_seq;
            // Not even a clock that was set back gives it more time than a new prompt would.
            self.latest.due_at = last.due_at.min(self.latest.due_at);
            // If whoever began the last generation has collected it, they have these back.
            if !last.receipts.contains(&last.initiated_by) {
                self.latest.live.steers_accepted = last.steers.len() as u32;
                self.latest.steers = last.steers;
            }
        }
        self.announce_start(fact.at);
    }

    fn announce_start(&mut self, at: Timestamp) {
        if self.is_top_level() && !self.latest.subscribed {
            self.announce(Party::Model, NoticeKind::Activity, None, at);
        }
    }

    fn end(&mut self, outcome: &Outcome, saved: Saved, at: Timestamp) {
        let latest = &mut self.latest;
        // Nobody knows when a generation without a checkpoint died, and the time offline is not its own.
        let offline = outcome.reason == Some(Reason::Interrupted) || saved == Saved::Log;
        let finished_at = if offline { latest.last_activity_at } else { at };
        latest.effort.worked_ms = latest.worked_ms(finished_at);
        (latest.finished_at, latest.effort.working_since) = (Some(finished_at), None);
        latest.in_flight = None;
        if outcome.is_final() {
            (latest.effort, latest.ceiling, latest.wait) = Default::default();
        }
        latest.outcome = Some(outcome.clone());
        latest.live = Live::default();
        match saved {
            Saved::Checkpoint => self.history = History::at(latest.run.clone()),
            Saved::Log => self.history.push_log(&latest.run),
            Saved::Unchanged if latest.number > 1 => {}
            // What a fork has inherited is no conversation of its own without its first entries.
            Saved::Unchanged | Saved::Lost => self.history = History::default(),
        }

        let status = Some(outcome.status);
        if self.latest.subscribed && self.id != SubagentId::MAIN {
            self.announce(Party::Model, NoticeKind::Finished, status, at);
        }
        if self.is_top_level() && outcome.status != Status::Cancelled {
            self.announce(Party::User, NoticeKind::Finished, status, at);
        }
    }

    fn withdraw(&mut self, outcome: Option<&Outcome>) {
        // A cancel leaves it as one of running work does: with a final end, which its parent has yet to hear of.
        self.latest.withdrawn = outcome.is_none();
        if let Some(outcome) = outcome {
            self.latest.outcome = Some(outcome.clone());
            let number = self.latest.number;
            for news in self.news.iter_mut().filter(|it| it.generation == number) {
                news.status = news.status.and(Some(outcome.status));
            }
        }
    }

    fn announce(&mut self, to: Party, kind: NoticeKind, status: Option<Status>, at: Timestamp) {
        self.news.reserve_exact(1);
        self.news.push(News {
            to,
            kind,
            generation: self.latest.number,
            status,
            at,
            host_only: kind == NoticeKind::Finished && !self.is_followed(),
        });
    }

    fn announce_again(&mut self, to: Party, kind: NoticeKind, fact: &Fact) {
        let past = self
            .earlier
            .iter()
            .find(|past| past.generation == fact.generation);
        let status = past.map_or(self.latest.status(), |past| past.status);
        self.announce(
            to,
            kind,
            (kind == NoticeKind::Finished).then_some(status),
            fact.at,
        );
        self.news.last_mut().expect("one was just added").generation = fact.generation;
    }

    fn clear_news(&mut self, party: Party, generation: u32) {
        self.news
            .retain(|news| (news.to, news.generation) != (party, generation));
    }
}

pub fn interrupted() -> Outcome {
    Reason::Interrupted.because("its supervisor went away before it had ended")
}

fn remember<T>(recent: &mut Vec<T>, item: T) {
    if recent.len() >= REMEMBERED {
        recent.remove(0);
    }
    recent.push(item);
}
