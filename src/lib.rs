//! Runs LLM subagents as a supervision tree of actors.

mod actors;
mod api;
pub mod config;
pub mod models;
mod protocol;
mod store;
#[cfg(feature = "testkit")]
pub mod testkit;
pub mod tools;

pub use actors::{Action, Approval, Approvals, Delegation, Delta, Missed, Subscription, Verdict};
pub use api::{Joined, Session, SessionBuilder, Subagent, Supervisor, SupervisorBuilder};
pub use protocol::{
    Activity, Agent, BUILT_IN_TOOLS, Code, CompletionNotify, Error, Event, EventKind, Hint, Info,
    Inspection, Limits, Message, Notice, NoticeKind, Opaque, Outcome, Part, Party, Past, Phase,
    Place, READ_ONLY_TOOLS, Reason, Report, RestartPolicy, Result, RunId, Saved, SessionId, Setup,
    Snapshot, Source, Start, Status, Steering, SubagentId, Task, Thinking, Timestamp, ToolCall,
    ToolDefinition, ToolResult, Usage, WaitFor, Worktree,
};
pub use store::{Archive, ArchivedSession, Pruned, Retention, SessionEntry};
#[doc(no_inline)]
pub use tools::{ToolContext, tool_fn};
