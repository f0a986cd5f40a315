//! Configuring a supervisor and its sessions.

use std::{fmt, path::PathBuf, pin::Pin, sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    handle::Handle,
    root::{Root, RootOptions, Storage},
    session::Session,
    supervisor::Supervisor,
};
use crate::{
    actors::Bodies,
    config::Config,
    environment::{Action, Options, Passage, Signature, Verdict},
    models::{Model, Models},
    protocol::{
        Agent, Bound, Code, Content, Limits, Party, Place, RestartPolicy, Result, SessionId,
        Thinking, strings,
    },
    store::{Retention, Store},
    tools::{Tool, ToolError, ToolSource},
    worker::{
        Body, Worker,
        function::{self, AgentContext, AgentResult, Function},
    },
};

/// How often a session that waits for its lock tries again.
const LOCK_RETRY: Duration = Duration::from_millis(50);

/// Configures a [`Supervisor`]. Each session begins with these options and may change them.
#[derive(Default)]
#[must_use = "call `start`"]
pub struct SupervisorBuilder {
    options: Options,
    bodies: Bodies,
    pub(crate) root: RootOptions,
    has_own_models: bool,
}

/// Configures a [`Session`]. Await it to open the session.
///
/// If the session is open already, that one is returned and these options are not used.
#[must_use = "await it"]
pub struct SessionBuilder {
    root: Arc<Root>,
    id: Result<SessionId>,
    options: Options,
    bodies: Bodies,
    has_own_models: bool,
    wait_for_lock: Duration,
    must_exist: bool,
}

impl Supervisor {
    /// A supervisor with no model, no grant and no archive.
    pub fn builder() -> SupervisorBuilder {
        SupervisorBuilder::default()
    }

    /// Opens the session `id` when awaited: the one that is open, else the one in the archive,
    /// else a new one. An id is 1 to 128 of `A-Za-z0-9_-`.
    pub fn session(&self, id: impl AsRef<str>) -> SessionBuilder {
        SessionBuilder {
            root: self.root.clone(),
            id: id.as_ref().parse(),
            options: self.root.options.clone(),
            bodies: self.root.bodies.clone(),
            has_own_models: false,
            wait_for_lock: Duration::ZERO,
            must_exist: false,
        }
    }

    /// The sessions that are open here, by id. As any handle does, these keep them open.
    pub async fn sessions(&self) -> Vec<Session> {
        let open = self.root.sessions().await.into_iter();
        let handles = open.map(|open| Handle::new(open, Party::Model));
        handles.map(|handle| Session { handle }).collect()
    }

    /// Opens a session with a new id when awaited.
    pub fn new_session(&self) -> SessionBuilder {
        self.session(SessionId::generate().as_str())
    }
}

/// The options that a supervisor and a session both have.
macro_rules! options {
    () => {
        /// Adds a model. The first is the default.
        ///
        /// A session that adds any has only its own, and none of its supervisor's.
        pub fn model(mut self, model: impl Model) -> Self {
            let so_far = std::mem::take(&mut self.options.models);
            let so_far = if self.has_own_models {
                so_far
            } else {
                Models::default()
            };
            self.models(so_far.with(model))
        }

        /// Sets all the models, in place of any so far.
        pub fn models(mut self, models: Models) -> Self {
            (self.options.models, self.has_own_models) = (models, true);
            self
        }

        /// Has `alias` stand for `model` wherever a task or an agent names it.
        ///
        /// With the `provider/id` of a model that was retired as the alias, the subagents that had it go on with
        /// `model` when they are resumed or continued.
        pub fn model_alias(mut self, alias: impl Into<String>, model: impl Into<String>) -> Self {
            self.options
                .model_aliases
                .insert(alias.into(), model.into());
            self
        }

        /// The thinking level where neither a task, its agent nor its parent has one.
        pub fn thinking(mut self, thinking: Thinking) -> Self {
            self.options.thinking = Some(thinking);
            self
        }

        /// Adds a tool and grants it. An agent that lists its name can use it.
        pub fn tool(mut self, tool: impl Tool) -> Self {
            let name = self.options.toolbox.add(Arc::new(tool));
            self.grant([name])
        }

        /// Adds tools that are listed when first needed, such as an MCP server's, and grants them.
        pub fn tool_source(mut self, source: Arc<dyn ToolSource>) -> Self {
            let family = self.options.toolbox.add_source(source);
            self.grant([family])
        }

        /// Also grants these tools, such as [`READ_ONLY_TOOLS`](crate::READ_ONLY_TOOLS). No
        /// built-in tool is granted otherwise, and they need a [`workspace`](Self::workspace).
        ///
        /// A name that ends in `*` grants all that begin so.
        pub fn grant(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
            self.options.toolbox.grant.extend(strings(tools));
            self
        }

        /// Grants these tools and withdraws all others.
        pub fn grant_only(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
            self.options.toolbox.grant.clear();
            self.grant(tools)
        }

        /// The folder in which subagents work, and to which file tools are confined.
        pub fn workspace(mut self, folder: impl Into<PathBuf>) -> Self {
            self.options.workspace = Some(folder.into());
            self
        }

        /// Lets file tools read and write here too.
        pub fn allow_path(mut self, path: impl Into<PathBuf>) -> Self {
            self.options.allowed_paths.push(path.into());
            self
        }

        /// Adds an agent, in place of any built-in one or file of the same name. It cannot be
        /// spawned in a session that lacks a tool, agent, skill or model which it names.
        pub fn agent(mut self, agent: Agent) -> Self {
            self.options.bodies.remove(&agent.name);
            self.options.agents.insert(agent.name.clone(), agent.into());
            self
        }

        /// Leaves out `scout`, `worker` and `lead`, so that only your own agents can be listed and spawned.
        pub fn without_built_in_agents(mut self) -> Self {
            self.options.lacks_built_in_agents = true;
            self
        }

        /// Adds an agent whose body is `worker`, in place of the model loop.
        pub fn worker(self, agent: Agent, worker: impl Worker) -> Self {
            self.body(agent, Body::Worker(Arc::new(worker)), None)
        }

        /// Adds an agent whose body is an async function. Hosts and models spawn it like any other, and
        /// the agents that it runs through its [`AgentContext`] are its children.
        ///
        /// Its input is the prompt as JSON, and its output what [`Report::value`](crate::Report::value) gives. A
        /// `String` is plain text either way. The agent's prompt and tools are not used, and its model is the one
        /// that its children inherit.
        ///
        /// ```
        /// use subagent::{Agent, Supervisor, Task};
        ///
        /// let summarise = Agent::new("summarise", "Sums up each of a list of files.");
        /// let builder = Supervisor::builder().agent_fn(summarise, |cx, files: Vec<String>| async move {
        ///     let tasks = files.iter().map(|file| Task::new("scout", format!("Sum up {file}.")));
        ///     let reports = cx.map(tasks, 8).await?;
        ///     Ok(Vec::from_iter(reports.into_iter().map(|report| report.output)))
        /// });
        /// ```
        pub fn agent_fn<I, O, F>(
            self,
            mut agent: Agent,
            function: impl Fn(AgentContext, I) -> F + Send + Sync + 'static,
        ) -> Self
        where
            I: DeserializeOwned + JsonSchema + 'static,
            O: Serialize + 'static,
            F: Future<Output = AgentResult<O>> + Send + 'static,
        {
            agent.tools.clear();
            let input = function::describe_input::<I>();
            agent.description.extend(input.map(|it| format!(" {it}")));
            let signature = Some(function::signature::<I, O>());
            self.body(agent, Body::Function(Function::new(function)), signature)
        }

        fn body(self, agent: Agent, body: Body, signature: Option<Signature>) -> Self {
            let name = agent.name.clone();
            let mut builder = self.agent(agent);
            builder.options.bodies.insert(name.clone(), signature);
            builder.bodies.insert(name, body);
            builder
        }

        /// Says that the host [lists](crate::Session::questions) and [answers](crate::Session::answer)
        /// questions and approvals, so that they wait for it however long that takes.
        ///
        /// Otherwise an approval waits only while somebody holds [`approvals`](crate::Session::approvals),
        /// and a question only where somebody can steer the work that asks it.
        pub fn attended(mut self) -> Self {
            self.options.is_attended = true;
            self
        }

        /// Where agent files, skills, project context and settings come from. By default, nowhere.
        pub fn config(mut self, config: Config) -> Self {
            self.options.config = config;
            self
        }

        /// Sets the limits of a session, in place of those in the [`config`](Self::config).
        pub fn limits(mut self, limits: Limits) -> Self {
            self.options.limits = Some(limits);
            self
        }

        /// How often a generation may crash and go on.
        pub fn restart(mut self, policy: RestartPolicy) -> Self {
            self.options.restart = policy;
            self
        }

        /// Attaches a value that tools get with [`ToolContext::get`](crate::ToolContext::get).
        /// There is one of each type.
        pub fn context<T: Send + Sync + 'static>(mut self, value: T) -> Self {
            self.options.values.insert(value);
            self
        }

        /// Has `hook` judge every model request and tool call, at every depth.
        ///
        /// It adds to the hooks so far, a supervisor's included, and the strictest verdict wins.
        /// A hook that panics, or takes more than 30 seconds, denies.
        pub fn policy<F>(
            mut self,
            hook: impl Fn(Place, Action) -> F + Send + Sync + 'static,
        ) -> Self
        where
            F: Future<Output = Verdict> + Send + 'static,
        {
            (self.options.policies)
                .push(Arc::new(move |place, action| Box::pin(hook(place, action))));
            self
        }

        /// Has `hook` rewrite or refuse every prompt, steering message, answer and tool result, at every depth,
        /// before it is stored or sent.
        ///
        /// It runs after the hooks so far, a supervisor's included. If it fails, panics or takes more than 30
        /// seconds, nothing of the passage gets through: its call fails as [`Code::Denied`], and a tool's result
        /// becomes an error.
        ///
        /// ```
        /// let builder = subagent::Supervisor::builder().guardrail(|passage| async move {
        ///     Ok(passage.content.map_text(|text| text.replace("4242 4242 4242 4242", "[card]")))
        /// });
        /// ```
        pub fn guardrail<F>(mut self, hook: impl Fn(Passage) -> F + Send + Sync + 'static) -> Self
        where
            F: Future<Output = Result<Content, ToolError>> + Send + 'static,
        {
            (self.options.guardrails).push(Arc::new(move |passage| Box::pin(hook(passage))));
            self
        }

        /// Lets work that is [continued](crate::Session::continue_interrupted) take these from the
        /// session as it is now. Otherwise it has at most what it had before it was cut off.
        pub fn lift(mut self, bounds: impl IntoIterator<Item = Bound>) -> Self {
            self.options.lifted.extend(bounds);
            self
        }

        /// How long a [key](crate::Task::key) and its report outlive their record. Default: a day.
        pub fn remember_keys(mut self, lifetime: Duration) -> Self {
            self.options.key_lifetime = Some(lifetime);
            self
        }
    };
}

impl SupervisorBuilder {
    options!();

    /// Writes every session to this folder, so that it survives the process. Without an archive,
    /// nothing is written.
    pub fn archive(mut self, storage: impl Into<PathBuf>) -> Self {
        self.root.storage = Some(Storage::Archive(storage.into()));
        self
    }

    /// Keeps every session in this store, in place of an [`archive`](Self::archive).
    pub fn store(mut self, store: impl Store) -> Self {
        self.root.storage = Some(Storage::Store(Arc::new(store)));
        self
    }

    /// Deletes old runs from the [`archive`](Self::archive) in the background. By default none are.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.root.retention = retention;
        self
    }

    /// Limits how many subagents work at once over all sessions, which then take fair turns.
    pub fn max_concurrent(mut self, slots: usize) -> Self {
        self.root.max_concurrent = Some(slots);
        self
    }

    /// Links the supervisor under the host's own ractor actor, which hears when it stops.
    ///
    /// When that actor exits, ractor kills the supervisor, and each session is as after a crash.
    /// Call [`Supervisor::shutdown`] first for a clean end.
    pub fn link(mut self, parent: ractor::ActorCell) -> Self {
        self.root.parent = Some(parent);
        self
    }

    /// Starts the supervisor on the current tokio runtime.
    ///
    /// # Errors
    /// If a limit, a tool's name or a grant is invalid, or the archive cannot be created.
    pub async fn start(self) -> Result<Supervisor> {
        let root = Root::start(self.options, self.bodies, self.root)
            .await?
            .into();
        Ok(Supervisor { root })
    }
}

impl SessionBuilder {
    options!();

    /// Fails as [`Code::NotFound`] if the session is neither open nor in the archive, and makes none.
    pub fn existing(mut self) -> Self {
        self.must_exist = true;
        self
    }

    /// Waits this long for another process to close the session, before failing as
    /// [`Code::Locked`]. By default it does not wait.
    pub fn wait_for_lock(mut self, patience: Duration) -> Self {
        self.wait_for_lock = patience;
        self
    }
}

impl IntoFuture for SessionBuilder {
    type Output = Result<Session>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Session>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (id, began) = (self.id?, tokio::time::Instant::now());
            loop {
                match self
                    .root
                    .open(
                        id.clone(),
                        self.options.clone(),
                        self.bodies.clone(),
                        self.must_exist,
                    )
                    .await
                {
                    // A thread that blocks on the lock could not be cancelled.
                    Err(error)
                        if error.code == Code::Locked && began.elapsed() < self.wait_for_lock =>
                    {
                        tokio::time::sleep(LOCK_RETRY).await;
                    }
                    opened => {
                        return opened.map(|open| Session {
                            handle: Handle::new(open, Party::Model),
                        });
                    }
                }
            }
        })
    }
}

impl fmt::Debug for SupervisorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SupervisorBuilder")
            .field("options", &self.options)
            .field("max_concurrent", &self.root.max_concurrent)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SessionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder")
            .field("id", &self.id)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
