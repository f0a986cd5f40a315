//! The delegation tools, for a model in the host's own agent loop.

use std::time::Duration;

use serde_json::{Value, json};

use super::handle::Handle;
use crate::{
    protocol::{Code, Result, ToolDefinition, catalogue, text},
    worker::delegation::{Audience, Delegation},
};

/// Delegation tools of one session, as [`Session::offer`](crate::Session::offer) gives them to one model.
///
/// ```
/// # async fn example(session: subagent::Session) -> subagent::Result<()> {
/// use subagent::Delegation;
///
/// let offer = session.offer([Delegation::Delegate]);
/// let definitions = offer.definitions().await; // Send these with each request.
///
/// let arguments = serde_json::json!({"agent": "scout", "prompt": "List the TODOs."});
/// match offer.call("delegate", arguments).await {
///     Ok(reply) => println!("the tool's result: {}", reply.as_str().unwrap_or_default()),
///     Err(error) => println!("the tool's error: {error}"),
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Offer {
    pub(super) handle: Handle,
    pub(super) tools: Vec<Delegation>,
    pub(super) max_bytes: Option<usize>,
    pub(super) max_wait: Option<Duration>,
}

impl Offer {
    /// Cuts each reply to about this size. What is cut says where the rest is.
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.max_bytes = Some(max_bytes);
        self
    }

    /// Ends each wait after this long, for a client that gives up on slow calls. The model is told
    /// to call again, which goes on waiting for the same subagents.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.max_wait = Some(max_wait);
        self
    }

    /// What to tell the model about the tools. The first one that takes an agent's name lists the
    /// session's agents, within 8 KB. Keep the result for a conversation, so that its cached prefix
    /// holds when an agent file changes.
    pub async fn definitions(&self) -> Vec<ToolDefinition> {
        let has_scout = !self.handle.client.port.env.options.lacks_built_in_agents;
        let mut definitions =
            Vec::from_iter(self.tools.iter().map(|it| it.definition_with(has_scout)));
        if let Some(first) = (self.tools.iter()).position(|tool| *tool != Delegation::PiSubagent) {
            let agents = catalogue::describe(&self.handle.client.agents().await);
            definitions[first].description += &format!("\n\n{agents}");
        }
        definitions
    }

    /// Runs the model's call of the tool `name`. The reply of `delegate` is a string, and that of
    /// the others is JSON to pass on as text.
    ///
    /// Dropping the future of a `delegate` call cancels its subagent, unless the model has
    /// `subagent` too and so can still reach that. If a call with the same arguments has left a
    /// subagent that nobody collected, as after a crash, this one takes that up.
    ///
    /// # Errors
    /// Each is the call's result, for the model to read: a refusal, or
    /// [`Code::NotCompleted`] if the subagent of a `delegate` call ended in any other way.
    pub async fn call(&self, name: &str, mut arguments: Value) -> Result<Value> {
        let Some(&tool) = self.tools.iter().find(|tool| tool.name() == name) else {
            let tools = text::some_of(self.tools.iter().map(|tool| tool.name()));
            let name = text::head(name, 80);
            return Err(
                Code::InvalidRequest.with(format!("there is no tool {name:?}; the tools: {tools}"))
            );
        };
        let mut audience = Audience::new(self.tools.contains(&Delegation::Subagent));
        audience.max_wait = self.max_wait;
        self.max_wait
            .inspect(|limit| tool.cap_wait(&mut arguments, *limit));
        audience.max_bytes = self.max_bytes.unwrap_or(audience.max_bytes);
        let mut reply = json!(
            self.handle
                .client
                .delegate(tool, arguments, audience)
                .await?
        );
        if let Some(max_bytes) = self.max_bytes.filter(|_| !reply.is_string()) {
            Delegation::fit(&mut reply, max_bytes);
        }
        Ok(reply)
    }
}
