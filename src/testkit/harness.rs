//! Calling a tool without a supervisor.

use std::{
    any::Any,
    fmt,
    path::PathBuf,
    sync::{Arc, Weak},
};

use serde::Serialize;
use uuid::Uuid;

use crate::{
    environment::Directories,
    protocol::{Content, Place, RunId},
    tools::{self, Tool, ToolContext, ToolEnvironment, Values, media},
};

/// Calls a [`Tool`] as a subagent would, with no supervisor and no model. The tool can start no children, and its panic is yours.
///
/// ```
/// use subagent::{testkit::ToolHarness, tool_fn};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let whoami = tool_fn("whoami", "Names the user.", |cx, (): ()| async move { cx.context::<String>() });
/// let harness = ToolHarness::new().task_context("user-7");
/// assert_eq!(harness.call(&whoami, serde_json::json!({})).await.unwrap(), "user-7");
/// # }
/// ```
#[must_use]
pub struct ToolHarness {
    place: Place,
    values: Values,
    workspace: Option<PathBuf>,
}

impl Default for ToolHarness {
    fn default() -> Self {
        Self::new()
    }
}

impl ToolHarness {
    /// A subagent at [`Place::new`], with no context and no workspace.
    pub fn new() -> Self {
        Self {
            place: Place::new("test"),
            values: Values::default(),
            workspace: None,
        }
    }

    /// Attaches a value, as [a session's builder](crate::SessionBuilder::context) does.
    pub fn context<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.values.insert(value);
        self
    }

    /// Sets the [context of the task](crate::Task::context).
    pub fn task_context(mut self, context: impl Serialize) -> Self {
        self.place = self.place.with_context(context);
        self
    }

    /// Sets the folder that the tool works in, and is confined to.
    ///
    /// # Panics
    /// If it does not exist.
    pub fn workspace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.workspace = Some(folder.into().canonicalize().expect("the workspace exists"));
        self
    }

    /// What a model would get for a call with these arguments: the result within the tool's output limit, or the error.
    pub async fn call(
        &self,
        tool: &impl Tool,
        arguments: impl Serialize,
    ) -> Result<Content, String> {
        let place = self.place.clone();
        let environment = ToolEnvironment {
            run: RunId {
                session: place.session.clone(),
                subagent: place.subagent,
                run: Uuid::now_v7(),
            },
            place,
            owner: Weak::<()>::new(),
            paths: Directories::new(self.workspace.clone(), []).grant(Vec::new(), None),
            cancel: Default::default(),
            values: self.values.clone().into(),
            secrets: Arc::new(Vec::new),
            processes: Arc::default(),
            stamps: None,
            attachments: Default::default(),
        };
        let busy: Arc<dyn Any + Send + Sync> = Arc::new(());
        let cx = ToolContext::new(environment.into(), 0, Arc::downgrade(&busy));
        let arguments = serde_json::to_string(&arguments).map_err(|error| error.to_string())?;
        let output = tool
            .call(cx.clone(), &arguments)
            .await
            .map_err(|error| error.to_string())?;
        let output = tools::fit(output, tool.max_output_bytes())?;
        media::fit(&Content::compose(cx.attachments(), output.into()))
    }
}

impl fmt::Debug for ToolHarness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolHarness")
            .field("place", &self.place)
            .finish_non_exhaustive()
    }
}
