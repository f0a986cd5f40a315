//! The limits of a session.

use serde::{Deserialize, Serialize};

use super::{Code, Result};

/// The most levels that any tree may have.
pub(crate) const DEEPEST: usize = 1000;

/// What a session may use. In a settings file these are the keys under `runtime`.
///
/// An *outside prompt* is a generation that the root starts, or one prompt to the main agent.
/// Everything beneath it draws on its budget of requests, tokens and dollars.
///
/// ```
/// let limits = subagent::Limits { max_concurrent_subagents: 16, ..Default::default() };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    /// Subagents working at once. More are queued. Default: 4.
    pub max_concurrent_subagents: usize,
    /// Subagents on record, ended ones included. Default: 100.
    pub max_conversations: usize,
    /// Items in one `spawn`, `resume` or `steer` call of the `subagent` tool. Default: 8.
    pub max_tasks_per_call: usize,
    /// Levels of the tree; top-level subagents are level 1. Default: 5.
    pub max_depth: usize,
    /// Working time per generation. Time in the queue or waiting is free. Default: 30 minutes.
    pub timeout_ms: u64,
    /// Turns per generation. Default: 100.
    pub max_turns: u32,
    /// Model requests under one outside prompt. Default: 2,000.
    pub max_requests: u64,
    /// Tokens under one outside prompt. Default: no limit.
    pub max_tokens: Option<u64>,
    /// US dollars under one outside prompt. Default: no limit.
    pub max_cost_usd: Option<f64>,
    /// Tokens over the whole life of the session, reopenings included. Default: no limit.
    pub max_session_tokens: Option<u64>,
    /// US dollars over the whole life of the session, reopenings included. Default: no limit.
    pub max_session_cost_usd: Option<f64>,
    /// When a model hears that a child has ended.
    pub completion_notify: CompletionNotify,
    /// How long a model may stay silent before its request is retried. Default: 5 minutes.
    pub stall_timeout_ms: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_concurrent_subagents: 4,
            max_conversations: 100,
            max_tasks_per_call: 8,
            max_depth: 5,
            timeout_ms: 30 * 60 * 1000,
            max_turns: 100,
            max_requests: 2000,
            max_tokens: None,
            max_cost_usd: None,
            max_session_tokens: None,
            max_session_cost_usd: None,
            completion_notify: CompletionNotify::Auto,
            stall_timeout_ms: 300_000,
        }
    }
}

impl Limits {
    /// Refuses limits under which no work could be done, naming the key.
    pub(crate) fn check(&self) -> Result<()> {
        let positive = [
            ("maxConcurrentSubagents", self.max_concurrent_subagents > 0),
            ("maxConversations", self.max_conversations > 0),
            ("maxTasksPerCall", self.max_tasks_per_call > 0),
            ("maxDepth", self.max_depth > 0),
            ("timeoutMs", self.timeout_ms > 0),
            ("maxTurns", self.max_turns > 0),
            ("maxRequests", self.max_requests > 0),
            ("maxTokens", self.max_tokens != Some(0)),
            ("maxCostUsd", self.max_cost_usd.is_none_or(|usd| usd > 0.0)),
            ("maxSessionTokens", self.max_session_tokens != Some(0)),
            (
                "maxSessionCostUsd",
                self.max_session_cost_usd.is_none_or(|usd| usd > 0.0),
            ),
            ("stallTimeoutMs", self.stall_timeout_ms > 0),
        ];
        match positive.into_iter().find(|(_, ok)| !ok) {
            Some((key, _)) => {
                Err(Code::InvalidRequest.with(format!("runtime.{key} must be above 0")))
            }
            None if self.max_depth > DEEPEST => {
                Err(Code::InvalidRequest
                    .with(format!("runtime.maxDepth must be at most {DEEPEST}")))
            }
            None => Ok(()),
        }
    }
}

/// When a model hears that a child has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CompletionNotify {
    /// When it would otherwise go idle.
    #[default]
    Auto,
    /// Also between turns.
    Steer,
    /// Never: it has to ask.
    None,
}
