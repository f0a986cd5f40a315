//! The random limits and options of a scenario.

use fastrand::Rng;

use super::{Grant, subject::Subject};
use crate::{CompletionNotify, Limits};

/// An agent whose answer must be a JSON string.
pub const TYPED: &str = "typed";
/// An agent whose children fail together, and that has a deadline and one restart.
pub const STRICT: &str = "strict";
/// An agent that starts from its parent's conversation.
pub const HEIR: &str = "heir";
/// An agent that is a function.
pub const FUNCTION: &str = "function";
/// An agent with a git worktree.
pub const ISOLATED: &str = "isolated";

/// What the seed decides, other than the steps and the model's replies.
#[derive(Clone, Copy)]
pub struct Setting {
    pub seed: u64,
    pub real: bool,
    pub archived: bool,
    /// Whether the workspaces are in a git repository, so that agents can have worktrees.
    pub git: bool,
    pub limits: Limits,
    pub all_slots: usize,
    pub attended: bool,
    pub context_window: Option<u64>,
}

impl Setting {
    pub fn draw(subject: &Subject, seed: u64, real: bool, rng: &mut Rng) -> Self {
        use CompletionNotify::{Auto, Steer};
        Self {
            seed,
            real,
            archived: rng.u8(..4) > 0,
            git: rng.u8(..4) == 0 && real || subject.agents.iter().any(|agent| agent.worktree),
            limits: Limits {
                max_concurrent_subagents: rng.usize(1..=4),
                max_conversations: rng.usize(6..30),
                max_depth: rng.usize(2..=5),
                max_turns: rng.u32(4..16),
                max_requests: rng.u64(10..60),
                max_tokens: (rng.u8(..3) == 0).then(|| rng.u64(500..5000)),
                completion_notify: [Auto, Steer, CompletionNotify::None][rng.usize(..3)],
                stall_timeout_ms: if real { 60_000 } else { 1000 },
                ..Limits::default()
            },
            all_slots: rng.usize(1..=8),
            context_window: (rng.u8(..4) == 0).then_some(600),
            attended: rng.bool(),
        }
    }

    /// The agents to spawn, each as often as it should be drawn.
    pub fn agents<'a>(&self, subject: &'a Subject) -> Vec<&'a str> {
        let own = [
            "any", "any", "any", "any", "plain", TYPED, STRICT, HEIR, FUNCTION, FUNCTION,
        ]
        .into_iter();
        let own = own.chain(self.git.then_some(ISOLATED));
        own.chain(subject.agents.iter().map(|agent| &*agent.name))
            .collect()
    }

    pub fn limits(&self, grant: Grant) -> Limits {
        let more = if grant == Grant::Wide { 3 } else { 1 };
        Limits {
            max_depth: self.limits.max_depth * more as usize,
            max_turns: self.limits.max_turns * more,
            max_requests: self.limits.max_requests * u64::from(more),
            max_tokens: self.limits.max_tokens.map(|it| it * u64::from(more)),
            ..self.limits
        }
    }

    pub fn describe(&self) -> String {
        let Limits {
            max_concurrent_subagents: slots,
            max_turns,
            max_requests,
            ..
        } = self.limits;
        let archive = if self.archived {
            "an archive"
        } else {
            "no archive"
        };
        format!("{archive}; slots: {slots}, turns: {max_turns}, requests: {max_requests}")
    }
}
