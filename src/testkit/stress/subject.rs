//! What the user has brought to a stress test.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::Value;

use super::report::{Calls, StressReport};
use crate::{Action, Agent, Place, SupervisorBuilder, Verdict, tools::Tool};

pub type Arguments = dyn Fn(u64) -> Value + Send + Sync;
pub type Policy = dyn Fn(Place, Action) -> BoxFuture<'static, Verdict> + Send + Sync;

#[derive(Clone)]
pub struct Subject {
    pub tools: Vec<(Arc<dyn Tool>, Arc<Arguments>)>,
    pub agents: Vec<Agent>,
    pub policy: Option<Arc<Policy>>,
    pub configure: Arc<dyn Fn(SupervisorBuilder) -> SupervisorBuilder + Send + Sync>,
}

impl Default for Subject {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            agents: Vec::new(),
            policy: None,
            configure: Arc::new(|builder| builder),
        }
    }
}

impl Subject {
    /// A report that names everything of the user's, with nothing counted yet.
    pub fn blank_report(&self) -> StressReport {
        let tools = self
            .tools
            .iter()
            .map(|(tool, _)| tool.definition().name.clone());
        StressReport {
            tools: tools.map(|name| (name, Calls::default())).collect(),
            agents: self
                .agents
                .iter()
                .map(|agent| (agent.name.clone(), 0))
                .collect(),
            policy: self.policy.as_ref().map(|_| Calls::default()),
            ..StressReport::default()
        }
    }
}
