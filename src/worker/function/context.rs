//! All that a function can see and do.

use std::{
    fmt,
    ops::Deref,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::OwnedMutexGuard;

use super::{
    children::Children,
    scope::{Claim, Scope, ending},
    steers::Steers,
    typed::AgentResult,
};
use crate::protocol::{
    Code, Entry, Place, Result, StepState,
    session::{FunctionProgress, Progress},
};

/// What a [function](crate::SupervisorBuilder::agent_fn) works with. It dereferences to its [`Children`].
///
/// After a crash, a drain or a panic the function is called again from the top. What it did through this
/// context is not done again, whatever the order of the calls. All its other code simply runs again.
///
/// Its future is dropped to cancel it. A task that it spawns is not, but can do nothing more through the context.
#[derive(Clone)]
pub struct AgentContext {
    children: Children,
    own: Arc<Own>,
}

pub(super) struct Own {
    pub steers: Steers,
    pub cwd: PathBuf,
    /// A stop waits for whoever holds this.
    pub busy: Weak<OwnedMutexGuard<()>>,
    pub next_step: AtomicU32,
}

impl AgentContext {
    pub(super) fn new(scope: Arc<Scope>, own: Own) -> Self {
        Self {
            children: Children(scope),
            own: own.into(),
        }
    }

    /// Runs `work` at most once for this key, and records its value or its error. Use it for an effect, and for
    /// anything that is slow or may give another value next time.
    ///
    /// # Errors
    /// [`Code::StepFailed`] with the error of `work`. [`Code::OutcomeUnknown`] if an earlier call was cut off
    /// in it: check whether it took effect, and repeat it under another key if not.
    /// [`Code::InvalidRequest`] if the key was used before in this call, or the recorded value is no `T`.
    pub async fn step<T: Serialize + DeserializeOwned>(
        &self,
        key: impl AsRef<str>,
        work: impl Future<Output = AgentResult<T>>,
    ) -> Result<T> {
        self.run_step(key.as_ref(), false, work).await
    }

    /// A [`step`](Self::step) that is safe to repeat, such as a read. Only its value is recorded: after an
    /// error or a crash it runs again.
    pub async fn repeatable_step<T: Serialize + DeserializeOwned>(
        &self,
        key: impl AsRef<str>,
        work: impl Future<Output = AgentResult<T>>,
    ) -> Result<T> {
        self.run_step(key.as_ref(), true, work).await
    }

    async fn run_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        is_repeatable: bool,
        work: impl Future<Output = AgentResult<T>>,
    ) -> Result<T> {
        let scope = &*self.children.0;
        let mut claim = scope.claim("step", name)?;
        let (key, earlier) = (claim.key.clone(), claim.earlier.state.take());
        let state = match earlier.filter(|it| !is_repeatable || matches!(it, StepState::Done(_))) {
            Some(state) => state,
            None => {
                let _busy = self.own.busy.upgrade().ok_or_else(ending)?;
                let number = self.own.next_step.fetch_add(1, Relaxed);
                let mut step = RunningStep {
                    scope,
                    claim,
                    number,
                    is_repeatable,
                    state: None,
                };
                let begin = FunctionProgress::BeginStep {
                    number,
                    key: key.text.clone(),
                    is_repeatable,
                };
                scope.proceed(Progress::Function(begin)).await?;
                step.state = Some(StepState::Started);
                let value = scope
                    .over
                    .run_until_cancelled(work)
                    .await
                    .ok_or_else(ending)?;
                // A value that cannot be recorded has had its effect, so the step stays as begun.
                let unfit =
                    |error| scope.misfit(format!("the value of {key} is not JSON: {error}"));
                let state = match value {
                    Ok(value) => {
                        StepState::Done(serde_json::to_string(&value).map_err(unfit)?.into())
                    }
                    Err(error) => StepState::Failed(error.to_string().into()),
                };
                step.state.insert(state).clone()
            }
        };
        match state {
            // Also the first time, so that every call goes on with the same value.
            StepState::Done(json) => scope.read(&key, &json),
            StepState::Failed(error) => Err(Code::StepFailed.with(format!("{key} failed: {error}"))),
            StepState::Started => Err(Code::OutcomeUnknown.with(format!(
                "{key} was cut off: outcome unknown. It was not run again; check whether it took effect"
            ))),
        }
    }

    /// Asks the nearest ancestor that can steer, or else the host, and waits for the answer. After a crash the
    /// same text gets the same answer. Dropping the future takes the question back.
    ///
    /// # Errors
    /// [`Code::Unanswered`] if it is declined, and at once if nobody is there to answer.
    pub async fn ask(&self, question: impl AsRef<str>) -> Result<String> {
        let (scope, question) = (&self.children.0, question.as_ref());
        let mut claim = scope.claim_next("question", question)?;
        let answer = scope
            .wait(
                scope
                    .client
                    .ask_for_text(claim.key.text.clone(), question.into()),
            )
            .await;
        claim.spend();
        answer
    }

    /// The steering messages that have come since it last read any. After a crash it gets all of them again.
    /// Those that it never reads are [undelivered](crate::Info::undelivered).
    pub fn steers(&self) -> Vec<String> {
        std::iter::from_fn(|| self.own.steers.take(&self.children.0)).collect()
    }

    /// Waits for the next of its [steering messages](Self::steers). Dropping the future loses none.
    pub async fn next_steer(&self) -> Result<String> {
        self.own.steers.next(&self.children.0).await
    }

    /// The session and subagent that it works for.
    pub fn place(&self) -> &Place {
        &self.children.0.run.place
    }

    /// The [context](crate::Task::context) of the task that it works for, which its children inherit.
    pub fn context<T: DeserializeOwned>(&self) -> Result<T> {
        self.place().context()
    }

    /// Its working directory, in which its children work too.
    pub fn cwd(&self) -> &Path {
        &self.own.cwd
    }

    /// The value of type `T` that the host [attached](crate::SessionBuilder::context) to the session.
    pub fn get<T: Send + Sync + 'static>(&self) -> AgentResult<&T> {
        self.children.0.run.port.env.values.get()
    }
}

/// Tells the session how far a step has got, however it ends.
struct RunningStep<'a> {
    scope: &'a Scope,
    claim: Claim<'a>,
    number: u32,
    is_repeatable: bool,
    /// `None` until its work has begun.
    state: Option<StepState>,
}

impl Drop for RunningStep<'_> {
    fn drop(&mut self) {
        let is_error = !matches!(self.state, Some(StepState::Done(_)));
        let state = self
            .state
            .take()
            .filter(|_| !(self.is_repeatable && is_error));
        if state.is_some() {
            self.claim.spend();
        }
        let is_news = state != Some(StepState::Started) && !(self.is_repeatable && is_error);
        let entry = is_news.then(|| Entry::Step {
            key: self.claim.key.text.clone(),
            state,
        });
        let number = self.number;
        self.scope
            .run
            .tell(Progress::Function(FunctionProgress::EndStep {
                number,
                is_error,
                entry,
            }));
    }
}

impl Deref for AgentContext {
    type Target = Children;

    fn deref(&self) -> &Children {
        &self.children
    }
}

impl fmt::Debug for AgentContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentContext")
            .field("place", self.place())
            .finish_non_exhaustive()
    }
}
