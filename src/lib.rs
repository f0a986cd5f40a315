//! Runs LLM subagents as a supervision tree of actors.
//!
//! A [`Supervisor`] holds models, tools and [`Agent`] definitions, and runs [`Session`]s. A session
//! is one tree of [`Subagent`]s: spawn one with a [`Task`], steer or cancel it while it works, and
//! join it for a [`Report`]. An agent with `delegate` or `subagent` among its tools does the same, a level down.
//!
//! ```no_run
//! use subagent::{Agent, READ_ONLY_TOOLS, Supervisor, Task, models::Provider};
//!
//! # async fn example(key: String) -> subagent::Result<()> {
//! let supervisor = Supervisor::builder()
//!     .model(Provider::anthropic(key).model("claude-haiku-4-5"))
//!     .workspace(".")
//!     .grant(READ_ONLY_TOOLS)
//!     .agent(Agent::new("auditor", "Has scouts read each module, and sums up.").tools(["ls", "delegate"]))
//!     .archive("runs")
//!     .start()
//!     .await?;
//!
//! let session = supervisor.session("audit").await?;
//! let auditor = session.spawn(Task::new("auditor", "Where can this code panic?")).await?;
//! auditor.steer("Leave out the tests.").await?;
//! let report = auditor.join().await?;
//! println!("{}: {:?}", report.status, report.output);
//! supervisor.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! A refused call is an [`Error`] with a stable [`Code`]. A subagent that fails is not an error:
//! its report has that [`Status`], a [`Reason`] and whatever it had written.
//!
//! | To | See |
//! |---|---|
//! | Use a provider, or write a model | [`models`] |
//! | Add a tool | [`tool_fn`], [`ToolContext`], [`tools`] |
//! | Read agent files, skills and settings | [`config`] |
//! | Give each tenant its own keys, grant and [`Limits`] | [`SessionBuilder`] |
//! | Watch and stream | [`Subagent::stream`], [`Session::subscribe`] |
//! | Attach images, or give a task a context or a history | [`Task`] |
//! | Rewrite or refuse prompts and tool results | [`SupervisorBuilder::guardrail`] |
//! | Allow, deny or ask | [`SupervisorBuilder::policy`], [`Session::approvals`] |
//! | Answer questions and approvals, also days later | [`Session::questions`], [`SupervisorBuilder::attended`] |
//! | Orchestrate agents from Rust, durably | [`SupervisorBuilder::agent_fn`], [`AgentContext`] |
//! | Get a typed result | [`Task::output`] |
//! | Survive deploys and crashes | [`Supervisor::drain`], [`Session::continue_interrupted`] |
//! | Branch a conversation | [`Session::snapshot`] |
//! | Let your own agent loop delegate | [`Session::offer`] |
//! | Keep sessions somewhere else | [`store`] |
//! | Give an agent a body of your own | [`worker`] |
//! | Test all of that | `testkit`, behind the feature of that name |

mod actors;
mod api;
mod client;
pub mod config;
mod environment;
pub mod models;
mod protocol;
pub mod store;
#[cfg(feature = "testkit")]
pub mod testkit;
pub mod tools;
pub mod worker;

pub use api::{Joined, Offer, Session, SessionBuilder, Subagent, Supervisor, SupervisorBuilder};
pub use client::{Approval, Approvals, Delta, Missed, Subscription, Update, Updates};
pub use environment::{Action, Passage, PassageKind, Verdict};
pub use protocol::{
    Activity, Agent, Answer, BUILT_IN_TOOLS, Bound, Code, CompletionNotify, Content, ContentPart,
    Error, Event, EventKind, Hint, Info, Inspection, Limits, Media, Message, Notice, NoticeKind,
    OnChildFailure, Opaque, Outcome, Part, Party, Past, Phase, Place, ProposedCall, Question,
    QuestionId, READ_ONLY_TOOLS, Reason, Report, RestartPolicy, Result, RunId, Sampling, Saved,
    SessionId, Setup, Snapshot, Source, Start, Status, Steering, Strategy, SubagentId, Task,
    Thinking, Timestamp, ToolCall, ToolDefinition, ToolResult, Usage, Wait, WaitFor, Worktree,
};
#[doc(inline)]
pub use store::{Archive, ArchivedSession, Pruned, Retention, SessionEntry};
#[doc(no_inline)]
pub use tools::{ToolContext, tool_fn};
pub use worker::{
    delegation::Delegation,
    function::{AgentContext, AgentResult, Child, Children},
};

/// The manual's examples are tests.
#[cfg(all(doctest, feature = "cli"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/archive.md")]
#[doc = include_str!("../docs/functions.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/mcp-tools.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/observing.md")]
#[doc = include_str!("../docs/questions.md")]
#[doc = include_str!("../docs/settings.md")]
#[doc = include_str!("../docs/tasks.md")]
#[doc = include_str!("../docs/testkit.md")]
#[doc = include_str!("../docs/tools.md")]
struct Manual;
