//! Decisions about a generation's own progress: clock, turns, budget and final answer.

use std::{sync::Arc, time::Duration};

use super::{Record, Rules, Tree};
use crate::protocol::{
    Caller, CompletionNotify, Estimate, EventKind, Limits, Notice, NoticeKind, Outcome, Reason,
    SubagentId, Timestamp, text,
};

/// The most of an output that a record and the journal hold.
const PREVIEW_BYTES: usize = 2048;
/// How long a notice waits for those of siblings, so that they cost one turn together.
const GATHER_MS: u64 = 200;
/// The share of a budget after which a model is told to wrap up.
const WRAP_UP_SHARE: f64 = 0.9;

/// What enters a history at the beginning of a turn.
#[derive(Debug, Default)]
pub struct Delivery {
    pub steers: Vec<Arc<str>>,
    pub notices: Vec<Notice>,
    pub wrap_up: bool,
}

/// What follows a final answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AtAnswer {
    AnotherTurn,
    /// Wait for a child to end or a steering message, at most until this time.
    Wait(Option<Timestamp>),
    Finish,
}

impl Record {
    /// The limits on its work in a session that has these.
    pub fn limits(&self, session: &Limits) -> Limits {
        let ceiling = self.latest.ceiling.as_ref();
        ceiling.map_or(*session, |ceiling| session.within(&ceiling.limits, &[]))
    }

    pub fn max_turns(&self, limits: &Limits) -> u32 {
        (self.limits(limits).max_turns).min(self.setup.max_turns.unwrap_or(u32::MAX))
    }

    pub fn timeout_ms(&self, limits: &Limits) -> Option<u64> {
        let own = self.setup.timeout_ms;
        match self.id {
            SubagentId::MAIN => own,
            _ => Some(self.limits(limits).timeout_ms.min(own.unwrap_or(u64::MAX))),
        }
    }

    /// The limit on each request and tool call of the main agent, whose working time has none.
    pub fn step_timeout(&self, limits: &Limits) -> Option<Duration> {
        (self.id == SubagentId::MAIN).then(|| Duration::from_millis(self.limits(limits).timeout_ms))
    }
}

impl Tree {
    pub fn at_answer(&self, id: SubagentId, limits: &Limits, now: Timestamp) -> AtAnswer {
        let waits = self.active_children(id).any(|child| child.is_followed());
        let own = Caller::inside(id, self.records[&id].latest.number);
        let oldest_notice = (self.news_for(own))
            .take_while(|_| self.gets_notices(own, limits))
            .filter(|(_, news)| news.kind == NoticeKind::Finished)
            .map(|(_, news)| news.at)
            .min();
        match oldest_notice.map(|at| at + GATHER_MS) {
            _ if !self.records[&id].latest.steers.is_empty() => AtAnswer::AnotherTurn,
            Some(due) if waits && now < due => AtAnswer::Wait(Some(due)),
            Some(_) => AtAnswer::AnotherTurn,
            None if waits => AtAnswer::Wait(None),
            None => AtAnswer::Finish,
        }
    }

    /// The most spent share of any of the budgets that `id` draws on, and that budget's setting.
    /// `unsent` requests of its own have been counted already, and are left out.
    fn most_spent(&self, id: SubagentId, limits: &Limits, unsent: u64) -> (f64, &'static str) {
        let limits = self.records[&id].limits(limits);
        let payer = self.get(self.records[&id].latest.payer);
        let spent = payer.map(|payer| payer.latest.spent).unwrap_or_default();
        let float = |count: u64| count as f64;
        let budgets = [
            (
                float(spent.requests.saturating_sub(unsent)),
                Some(float(limits.max_requests)),
                "maxRequests",
            ),
            (
                float(spent.tokens),
                limits.max_tokens.map(float),
                "maxTokens",
            ),
            (spent.cost, limits.max_cost_usd, "maxCostUsd"),
        ];
        (budgets.into_iter())
            .filter_map(|(spent, limit, key)| Some((spent / limit?, key)))
            .fold(
                (0.0, ""),
                |most, next| if next.0 > most.0 { next } else { most },
            )
    }
}

/// These take the id of a generation that [goes on](super::record::Generation::goes_on).
impl Rules<'_> {
    /// Starts or stops the clock.
    pub fn set_working(&mut self, id: SubagentId, working: bool) {
        match (self.tree.records[&id].latest.effort.working_since, working) {
            (None, true) => self.emit(id, EventKind::Working),
            (Some(_), false) => self.emit(id, EventKind::Waiting),
            _ => {}
        }
    }

    /// Counts a turn and its request, and hands over what the model has to hear first. Without a
    /// turn or a budget left, it ends the generation instead.
    ///
    /// An `idle` model has nothing in hand, so it hears of ended children in any mode. A turn
    /// that begins `again`, after a crash, costs only its request.
    pub fn begin_turn(
        &mut self,
        id: SubagentId,
        idle: bool,
        again: bool,
        estimate: Estimate,
    ) -> Option<Delivery> {
        let record = &self.tree.records[&id];
        let (latest, max_turns) = (&record.latest, record.max_turns(self.limits));
        let turn = latest.effort.earlier_turns + latest.turns + u32::from(!again);
        if turn > max_turns {
            let failure = format!("it needed more than its {max_turns} turns");
            self.end(id, Reason::MaxTurns.because(failure));
            return None;
        }
        let nearly_spent = self.tree.most_spent(id, self.limits, 0).0 >= WRAP_UP_SHARE;
        let wrap_up = !latest.live.warned && (nearly_spent || turn == max_turns);
        let (own, steers) = (Caller::inside(id, latest.number), latest.steers.clone());
        if !self.request(id, !again, estimate) {
            return None;
        }
        let eager = self.limits.completion_notify == CompletionNotify::Steer;
        let notices = self.take_notices(own, idle || eager);
        if !steers.is_empty() || !notices.is_empty() {
            self.emit(id, EventKind::Delivered);
        }
        if wrap_up {
            self.emit(id, EventKind::Warned);
        }
        Some(Delivery {
            steers,
            notices,
            wrap_up,
        })
    }

    /// Counts a request before it is sent, or ends the generation if the budget is spent.
    pub fn request(&mut self, id: SubagentId, turn: bool, estimate: Estimate) -> bool {
        let has_budget = self.has_budget(id, 0);
        if has_budget {
            let generation = self.tree.records[&id].latest.number;
            self.emit_with(
                id,
                generation,
                EventKind::Requested { turn },
                Some(estimate),
            );
        }
        has_budget
    }

    /// Whether a request may be sent, which may be among the `unsent` ones that are counted
    /// already. If not, this ends the generation.
    pub fn has_budget(&mut self, id: SubagentId, unsent: u64) -> bool {
        let (share, key) = self.tree.most_spent(id, self.limits, unsent);
        if share >= 1.0 {
            let failure = format!("the budget of its outside prompt is spent (runtime.{key})");
            self.end(id, Reason::Budget.because(failure));
        }
        share < 1.0
    }

    /// Makes `text` the output, unless it is blank.
    pub fn say(&mut self, id: SubagentId, text: &str) -> bool {
        let said = !text.trim().is_empty();
        if said {
            let (preview, bytes) = (text::head(text, PREVIEW_BYTES).into(), text.len());
            self.emit(id, EventKind::Said { preview, bytes });
        }
        said
    }

    /// Decides what follows a final answer, and ends the generation if nothing does.
    pub fn conclude(&mut self, id: SubagentId) -> AtAnswer {
        let next = self.tree.at_answer(id, self.limits, self.now);
        if next == AtAnswer::Finish {
            let outcome = match self.tree.records[&id].latest.preview {
                Some(_) => Outcome::COMPLETED,
                None => Reason::EmptyReply.because("the model finished without writing any text"),
            };
            self.end(id, outcome);
        }
        next
    }
}
