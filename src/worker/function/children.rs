//! The children that a function or a tool starts.

use std::{
    collections::HashSet,
    fmt,
    sync::{Arc, OnceLock},
};

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};

use super::{
    keys::{EarlierChild, Key, Keys, key_in},
    scope::{Claim, Scope, ending},
};
use crate::{
    protocol::{
        Awaited, Code, KeptReport, Report, Result, Status, StepState, SubagentId, Task, WaitFor,
        session::{Join, Listing, Patience, Seen, SpawnJoin},
    },
    tools::ToolContext,
    worker::run::Run,
};

/// Starts children of the subagent that a function or a tool call belongs to. They draw on its budget,
/// and are cancelled with it. While the code waits for one, it holds no slot and its clock stands.
///
/// A function that is called again after a crash gets the same child for the same [key](Task::key), or its
/// report. A task without a key is known by what it asks for, so give one where the prompt may differ
/// from call to call. Keys are the function's own, and each can be used once, or again after its wait was dropped.
///
/// A child whose report the code has had stays on record until another needs the place.
#[derive(Clone)]
pub struct Children(pub(super) Arc<Scope>);

/// A child that was [spawned](Children::spawn). Dropping this does not stop it, and its parent does not
/// complete before it has ended.
pub struct Child {
    children: Children,
    key: Key,
    id: SubagentId,
    report: OnceLock<Report>,
}

/// Nobody else can reach the child, so it goes with the wait.
const SOLE: Patience = Patience {
    limit_ms: None,
    ends_at_steer: false,
    ends_at_question: false,
    cancels_if_abandoned: true,
};

impl ToolContext {
    /// Starts children of the subagent that made the call.
    ///
    /// ```
    /// use subagent::{Task, tool_fn};
    ///
    /// let check = tool_fn("check", "Have two scouts look.", |cx, (): ()| async move {
    ///     let tasks = ["Check the docs.", "Check the tests."].map(|it| Task::new("scout", it));
    ///     let reports = cx.children()?.map(tasks, 2).await?;
    ///     Ok(Vec::from_iter(reports.into_iter().map(|it| it.output)))
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Code::Closed`] if that subagent's work is over.
    pub fn children(&self) -> Result<Children> {
        let run = self
            .environment()
            .owner
            .upgrade()
            .and_then(|it| it.downcast::<Run>().ok());
        let keys = Keys::of_call(&self.call_id());
        Ok(Children(
            Scope::new(run.ok_or_else(ending)?, self.call(), keys).into(),
        ))
    }
}

impl Children {
    /// Runs a task to its end. A failure is in the report, and dropping the future cancels the child.
    /// Its questions go to whoever is above.
    pub async fn run(&self, mut task: Task) -> Result<Report> {
        let mut claim = self.claim(&mut task)?;
        if let Some(report) = self.recall(&claim).await? {
            return Ok(report);
        }
        let run = async {
            let seen = self.finish(task, claim.earlier.child).await?;
            claim.spend();
            self.keep(&claim.key, seen).await
        };
        self.0.wait(run).await
    }

    /// [Runs](Self::run) the tasks, at most `limit` at once, and gives their reports in order.
    ///
    /// # Errors
    /// If one cannot be spawned, or with [`OnChildFailure::Cancel`](crate::OnChildFailure::Cancel), does not
    /// complete. Those at work are then cancelled.
    pub fn map(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<Report>>> {
        // A future that held the caller's iterator would seldom be `Send`.
        let tasks = Vec::from_iter(tasks);
        Box::pin(async move {
            if limit == 0 {
                return Err(Code::InvalidRequest.with("the limit of a `map` must be above 0"));
            }
            let mut reports = vec![None; tasks.len()];
            let runs = tasks.into_iter().enumerate();
            let runs = runs.map(|(place, task)| async move { (place, self.run(task).await) });
            let mut runs = stream::iter(runs).buffer_unordered(limit);
            while let Some((place, report)) = runs.next().await {
                let report = report?;
                if let Some(failure) = report
                    .failure
                    .as_ref()
                    .filter(|_| self.0.run.setup.fails_together())
                {
                    return Err(Code::NotCompleted
                        .with(format!("{} did not complete: {failure}", report.id)));
                }
                reports[place] = Some(report);
            }
            Ok(reports.into_iter().flatten().collect())
        })
    }

    /// Runs the tasks at once, and gives the report of the first to complete when the others have been cancelled.
    /// If none completes, it gives that of the last to end.
    pub fn race(&self, tasks: impl IntoIterator<Item = Task>) -> BoxFuture<'_, Result<Report>> {
        let tasks = Vec::from_iter(tasks);
        Box::pin(self.0.wait(async move {
            let (mut runs, mut winner) = (FuturesUnordered::new(), None);
            let mut claims = Vec::new();
            for mut task in tasks {
                let claim = self.claim(&mut task)?;
                winner = self.recall(&claim).await?.or(winner);
                let (key, child) = (claim.key.clone(), claim.earlier.child);
                runs.push(async move { (key, self.finish(task, child).await) });
                claims.push(claim);
            }
            while winner.is_none() {
                let no_task = || Code::InvalidRequest.with("a `race` needs a task");
                let (key, seen) = runs.next().await.ok_or_else(no_task)?;
                let seen = seen?;
                if seen.record.latest.status() == Status::Completed || runs.is_empty() {
                    claims.iter_mut().for_each(Claim::spend);
                    winner = Some(self.keep(&key, seen).await?);
                }
            }
            claims.iter_mut().for_each(Claim::spend);
            drop(runs);
            let client = &self.0.client;
            let mut losers = client.list(Listing::Children).await?;
            let keys = HashSet::<_>::from_iter(claims.iter().map(|it| &*it.key.text));
            let is_member = |it: &Seen| {
                it.record
                    .step
                    .as_deref()
                    .and_then(key_in)
                    .is_some_and(|it| keys.contains(it))
            };
            losers.retain(|it| is_member(it) && !it.record.collected_by(client.caller));
            let ended = client
                .cancel(losers.iter().map(|it| it.record.id).collect())
                .await?;
            client
                .acknowledge(
                    ended
                        .iter()
                        .flatten()
                        .map(|it| it.record.latest.run.clone())
                        .collect(),
                )
                .await?;
            Ok(winner.expect("the loop has ended"))
        }))
    }

    /// Starts a child that the code can steer and cancel, and whose questions it is asked.
    pub async fn spawn(&self, mut task: Task) -> Result<Child> {
        let mut claim = self.claim(&mut task)?;
        let report = self.recall(&claim).await?;
        let id = match (&report, claim.earlier.child) {
            (Some(report), _) => report.id,
            (None, Some(child)) => self.0.wait(self.take_up(child, task)).await?,
            (None, None) => self.0.call(self.0.client.spawn(task)).await?.record.id,
        };
        claim.spend();
        Ok(Child {
            children: self.clone(),
            key: claim.key.clone(),
            id,
            report: report.map(OnceLock::from).unwrap_or_default(),
        })
    }

    fn claim(&self, task: &mut Task) -> Result<Claim<'_>> {
        let claim = match task.key.take() {
            Some(name) => self.0.claim("child", &name)?,
            None => self.0.claim_next("task", &task.likeness())?,
        };
        task.step = Some(self.0.keys.lock().step_of(&claim.key));
        Ok(claim)
    }

    /// The report that an earlier call of the function has recorded, if any.
    async fn recall(&self, Claim { key, earlier, .. }: &Claim<'_>) -> Result<Option<Report>> {
        match &earlier.state {
            Some(StepState::Done(json) | StepState::Failed(json)) => {
                self.show(self.0.read(key, json)?).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    async fn show(&self, kept: KeptReport) -> Result<Report> {
        let depth = self.0.run.place.ancestors.len()
            + usize::from(self.0.run.id.subagent != SubagentId::MAIN)
            + 1;
        let mut report = self.0.client.kept_report(depth, kept).await?;
        report.info.collected = true;
        Ok(report)
    }

    /// Waits for the end of the task's child, which an earlier call may have started.
    async fn finish(&self, task: Task, earlier: Option<EarlierChild>) -> Result<Seen> {
        let how = SpawnJoin {
            awaited: Awaited::Code,
            again: false,
            patience: SOLE,
        };
        match earlier {
            Some(child) => self.join(self.take_up(child, task).await?, SOLE).await,
            None => self.0.client.spawn_and_wait(task, how).await,
        }
    }

    async fn take_up(
        &self,
        EarlierChild { id, needs_retry }: EarlierChild,
        task: Task,
    ) -> Result<SubagentId> {
        if needs_retry {
            // It may still be ending, and only one that is collected can be resumed.
            let ended = self.join(id, Patience::default()).await?;
            self.0
                .client
                .acknowledge(vec![ended.record.latest.run.clone()])
                .await?;
            let input = Task {
                context: task.context,
                ..Task::follow_up(task.prompt)
            };
            self.0.client.resume(id, input).await?;
        }
        Ok(id)
    }

    async fn join(&self, id: SubagentId, patience: Patience) -> Result<Seen> {
        let join = Join {
            ids: Some(vec![id]),
            wait_for: WaitFor::All,
            patience,
        };
        self.0.client.join(join).await?.seen.remove(0)
    }

    /// Records the report of a child that has ended, and only then lets its record go.
    async fn keep(&self, key: &Key, seen: Seen) -> Result<Report> {
        let Report { info, output } = self.0.client.report(&seen, usize::MAX).await?;
        let is_final = seen
            .record
            .latest
            .outcome
            .as_ref()
            .is_some_and(|it| it.is_final());
        if self.0.is_durable() && !is_final && !seen.record.latest.withdrawn {
            let failure = info.failure.unwrap_or_default();
            return Err(self.0.misfit(format!(
                "its child {} was cut off ({failure}), and has not been continued",
                info.id
            )));
        }
        let kept = KeptReport {
            record: seen.record,
            output: output.map(Into::into),
        };
        if self.0.is_durable() {
            let state = if info.status == Status::Completed {
                StepState::Done
            } else {
                StepState::Failed
            };
            self.0.record(
                key,
                Some(state(
                    serde_json::to_string(&kept)
                        .expect("a record is JSON")
                        .into(),
                )),
            );
        }
        self.0.client.acknowledge(vec![info.run]).await?;
        self.show(kept).await
    }
}

impl Child {
    /// Its id within the session.
    pub fn id(&self) -> SubagentId {
        self.id
    }

    /// Waits for its end, or for a [question](crate::Info::question) from it, which [`steer`](Self::steer) answers.
    pub async fn join(&self) -> Result<Report> {
        let patience = Patience {
            ends_at_question: true,
            ..Patience::default()
        };
        self.report_after(self.children.join(self.id, patience))
            .await
    }

    /// Stops it and everything beneath it, and returns when they are gone.
    pub async fn cancel(&self) -> Result<Report> {
        self.report_after(async {
            self.children
                .0
                .client
                .cancel(vec![self.id])
                .await?
                .remove(0)
        })
        .await
    }

    /// Sends it a message, or answers its question. After a crash, one that was sent already is not sent again.
    pub async fn steer(&self, message: impl Into<String>) -> Result<()> {
        let (scope, message) = (&self.children.0, message.into());
        let mut claim = scope.claim_next("steer", &format!("{} {message}", self.id))?;
        if claim.earlier.state.is_some() {
            return Ok(());
        }
        // First, so that the steer's own commit takes this along.
        scope.record(&claim.key, Some(StepState::Done("null".into())));
        let key = claim.key.clone();
        let sent = async {
            scope
                .client
                .steer(self.id, message.into())
                .await
                .inspect_err(|_| scope.record(&key, None))
        };
        scope.call(sent).await.map(|_| claim.spend())
    }

    async fn report_after(&self, wait: impl Future<Output = Result<Seen>>) -> Result<Report> {
        if let Some(report) = self.report.get() {
            return Ok(report.clone());
        }
        let scope = &self.children.0;
        let report = async {
            let seen = wait.await?;
            if !seen.record.latest.has_ended() {
                return scope.client.report(&seen, 0).await;
            }
            let report = self.children.keep(&self.key, seen).await?;
            Ok(self.report.get_or_init(|| report).clone())
        };
        scope.wait(report).await
    }
}

impl fmt::Debug for Children {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Children")
            .field("of", &self.0.run.place)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
