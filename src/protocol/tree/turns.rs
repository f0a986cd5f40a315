//! Decisions about a generation's own progress: clock, turns, budget and final answer.

use super::{Record, Rules, Tree};
use crate::protocol::{
    Caller, CompletionNotify, Detail, Estimate, EventKind, Limits, Notice, NoticeKind, Outcome,
    Reason, SubagentId, Timestamp, Wait, text,
};

/// The most of an output that a record and the journal hold.
pub const PREVIEW_BYTES: usize = 2048;
/// How long a notice waits for those of siblings, so that they cost one turn together.
const GATHER_MS: u64 = 200;
/// The share of a budget after which a model is told to wrap up.
const WRAP_UP_SHARE: f64 = 0.9;

/// What enters a history at the beginning of a turn, besides steering messages.
#[derive(Debug, Default)]
pub struct Delivery {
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
    pub fn step_timeout_ms(&self, limits: &Limits) -> Option<u64> {
        (self.id == SubagentId::MAIN).then(|| self.limits(limits).timeout_ms)
    }
}

impl Tree {
    pub fn at_answer(&self, id: SubagentId, limits: &Limits, now: Timestamp) -> AtAnswer {
        let waits = self.active_children(id).any(|child| child.is_followed());
        let own = Caller::inside(id, self.records[&id].latest.number);
        // A function that has returned is not called again for a message that it did not read.
        let is_steered =
            !self.records[&id].latest.steers.is_empty() && !self.records[&id].setup.is_function();
        let oldest_notice = (self.news_for(own))
            .take_while(|_| self.gets_notices(own, limits))
            .filter(|(_, news)| news.kind == NoticeKind::Finished)
            .map(|(_, news)| news.at)
            .min();
        match oldest_notice.map(|at| at + GATHER_MS) {
            _ if is_steered || self.needs_reminder(id) => AtAnswer::AnotherTurn,
            Some(due) if waits && now < due => AtAnswer::Wait(Some(due)),
            Some(_) => AtAnswer::AnotherTurn,
            None if waits => AtAnswer::Wait(None),
            None => AtAnswer::Finish,
        }
    }

    /// The most spent share of any of the budgets that `id` draws on, and that budget's setting.
    fn most_spent(&self, id: SubagentId, limits: &Limits) -> (f64, &'static str) {
        let limits = self.records[&id].limits(limits);
        let payer = self.get(self.records[&id].latest.payer);
        let spent = payer.map(|payer| payer.latest.spent).unwrap_or_default();
        let float = |count: u64| count as f64;
        // An outside prompt can have what it has spent and what the session has left.
        let of_session =
            |own: f64, all: f64, limit: Option<f64>| limit.map(|it| own + (it - all).max(0.0));
        let (tokens, all) = (float(spent.tokens), self.usage());
        let budgets = [
            (
                tokens,
                of_session(
                    tokens,
                    float(all.tokens()),
                    limits.max_session_tokens.map(float),
                ),
                "maxSessionTokens",
            ),
            (
                spent.cost,
                of_session(spent.cost, all.cost, limits.max_session_cost_usd),
                "maxSessionCostUsd",
            ),
            (
                float(spent.requests),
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
            .filter_map(|(spent, limit, key)| {
                Some((if spent < limit? { spent / limit? } else { 1.0 }, key))
            })
            .fold(
                (0.0, ""),
                |most, next| if next.0 > most.0 { next } else { most },
            )
    }
}

/// These take the id of a generation that [goes on](super::record::Generation::goes_on).
impl Rules<'_> {
    /// Starts the clock.
    pub fn work(&mut self, id: SubagentId) {
        if self.tree.records[&id].latest.effort.working_since.is_none() {
            self.emit(id, EventKind::Working);
        }
    }

    /// Stops the clock. Without a `wait`, the cause is a drain.
    pub fn wait(&mut self, id: SubagentId, wait: Option<Wait>) {
        let latest = &self.tree.records[&id].latest;
        let waits_for_another = latest.wait.zip(wait).is_some_and(|(old, new)| old != new);
        if latest.effort.working_since.is_some() || waits_for_another {
            self.emit_with(
                id,
                latest.number,
                EventKind::Waiting,
                wait.map(Detail::Wait),
            );
        }
    }

    /// Hands over what the model has to hear before a turn, and marks the waiting steering messages
    /// as delivered. Without a turn or a budget left, it ends the generation instead.
    ///
    /// An `idle` model has nothing in hand, so it hears of ended children in any mode. A turn that
    /// is not `new` is asked again after a crash, and costs only its request. `begun` counts the turns so
    /// far with this one, and is higher than the requests say if its worker takes turns without any.
    pub fn begin_turn(
        &mut self,
        id: SubagentId,
        idle: bool,
        new: bool,
        begun: u32,
    ) -> Option<Delivery> {
        let is_nearly_over = self.admit_request(id, new, begun)?;
        let latest = &self.tree.records[&id].latest;
        let wrap_up = is_nearly_over && !latest.live.warned;
        let (own, is_steered) = (Caller::inside(id, latest.number), !latest.steers.is_empty());
        let eager = self.tree.notify_mode(own, self.limits) == CompletionNotify::Steer;
        let notices = self.take_notices(own, idle || eager);
        if is_steered || !notices.is_empty() {
            self.emit(id, EventKind::Delivered);
        }
        if wrap_up {
            self.emit(id, EventKind::Warned);
        }
        Some(Delivery { notices, wrap_up })
    }

    /// Marks the oldest `count` steering messages as delivered.
    pub fn deliver(&mut self, id: SubagentId, count: usize) {
        let generation = self.tree.records[&id].latest.number;
        self.emit_with(
            id,
            generation,
            EventKind::Delivered,
            Some(Detail::Count(count)),
        );
    }

    /// Counts a request before it is sent, and its `turn` if it is the first of one. Without a turn
    /// or a budget left, it ends the generation instead.
    pub fn request(&mut self, id: SubagentId, turn: bool, estimate: Estimate) -> Option<()> {
        self.admit_request(id, turn, 0)?;
        let (generation, detail) = (
            self.tree.records[&id].latest.number,
            Detail::Estimate(estimate),
        );
        self.emit_with(id, generation, EventKind::Requested { turn }, Some(detail));
        Some(())
    }

    /// Ends a generation that may send no more. Otherwise says whether it is close to that.
    fn admit_request(&mut self, id: SubagentId, new_turn: bool, begun: u32) -> Option<bool> {
        let record = &self.tree.records[&id];
        let (latest, max_turns) = (&record.latest, record.max_turns(self.limits));
        let turn = latest.effort.earlier_turns + begun.max(latest.turns + u32::from(new_turn));
        let (share, key) = self.tree.most_spent(id, self.limits);
        let outcome = if turn > max_turns {
            Reason::MaxTurns.because(format!("it needed more than its {max_turns} turns"))
        } else if share >= 1.0 {
            let whose = if key.contains("Session") {
                "session"
            } else {
                "outside prompt"
            };
            Reason::Budget.because(format!(
                "the budget of its {whose} is spent (runtime.{key})"
            ))
        } else {
            return Some(share >= WRAP_UP_SHARE || turn == max_turns);
        };
        self.end(id, outcome);
        None
    }

    /// Makes `text` the output, unless it is blank. If it `is_repeat` of an earlier generation's, it is of no turn.
    pub fn say(&mut self, id: SubagentId, text: &str, is_repeat: bool) -> bool {
        let said = !text.trim().is_empty();
        if said {
            let (preview, bytes) = (text::head(text, PREVIEW_BYTES).into(), text.len());
            let latest = &self.tree.records[&id].latest;
            let (generation, turn) = (
                latest.number,
                (!is_repeat).then_some(Detail::Turn(latest.turns)),
            );
            self.emit_with(id, generation, EventKind::Said { preview, bytes }, turn);
        }
        said
    }

    /// Ends a generation whose answer is [final](AtAnswer::Finish).
    pub fn complete(&mut self, id: SubagentId) {
        let outcome = match self.tree.records[&id].latest.preview {
            Some(_) => Outcome::COMPLETED,
            None => Reason::EmptyReply.because("it finished without writing any text"),
        };
        self.end(id, outcome);
    }
}
