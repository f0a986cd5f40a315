//! The interface between the runtime and the body of a subagent.

use std::pin::Pin;

use super::{context::Context, stop::Stop};
use crate::protocol::Part;

/// What [`Worker::work`] returns. Write it as `Box::pin(async move { … })`.
pub type Work<'a> = Pin<Box<dyn Future<Output = Result<Vec<Part>, Stop>> + Send + 'a>>;

/// The body of a subagent. Give one to an agent with [`worker`](crate::SupervisorBuilder::worker).
///
/// ```
/// use subagent::{
///     Agent, Part, Supervisor, Task,
///     worker::{Context, Work, Worker},
/// };
///
/// struct Shout;
///
/// impl Worker for Shout {
///     fn work<'a>(&'a self, cx: &'a mut Context) -> Work<'a> {
///         Box::pin(async move {
///             let latest = cx.messages().iter().rev().find_map(|message| message.typed());
///             Ok(vec![Part::Text(latest.unwrap_or_default().to_uppercase())])
///         })
///     }
/// }
///
/// # #[tokio::main]
/// # async fn main() -> subagent::Result<()> {
/// let shout = Agent::new("shout", "Says it louder.");
/// let supervisor = Supervisor::builder().worker(shout, Shout).start().await?;
/// let report = supervisor.new_session().await?.run(Task::new("shout", "hello")).await?;
/// assert_eq!(report.output.as_deref(), Some("HELLO"));
/// # Ok(())
/// # }
/// ```
pub trait Worker: Send + Sync + 'static {
    /// Works until it has an answer. It is called at the beginning of a turn, with a slot.
    ///
    /// What it returns is the turn's reply, and an answer unless it has tool calls. After those have run
    /// it is called again, and so it is if its answer does not stand: when a steering message or a child's end
    /// has come meanwhile, or the answer does not fit the task's schema. After a panic or a crash it
    /// is called with the history so far, so it should keep nothing else that matters. The future
    /// is dropped to cancel.
    fn work<'a>(&'a self, cx: &'a mut Context) -> Work<'a>;
}
