//! The caller of one session: it takes the steps of a scenario, and shows its checker each reply.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::{Instant, timeout};

use super::{
    Grant, Op, Plays,
    checker::{Checker, KEPT, was_cut_off},
    ledger::{Brief, STEER},
    questions::ANSWER,
    time::pass,
    tools::GATED,
    world::World,
};
use crate::{
    Answer, Approval, Approvals, Code, Delta, Event, Info, Message, Result, Session, Snapshot,
    Subagent, SubagentId, Subscription, Task, WaitFor, protocol::session::GRACE, testkit,
};

const MAIN: SubagentId = SubagentId::MAIN;

/// What the caller holds while the session is open.
pub struct Open {
    pub session: Session,
    grant: Grant,
    events: Subscription<Arc<Event>>,
    approvals: Approvals,
    stalled: Vec<(Subscription<Arc<Event>>, Subscription<Delta>)>,
    /// No write has been made to fail since it was opened.
    pub disk_works: bool,
}

impl Open {
    /// Also gives the tree as it was found.
    pub async fn new(session: Session, grant: Grant) -> Result<(Self, Vec<Info>)> {
        let (tree, events) = session.subscribe().await?;
        let open = Self {
            approvals: session.approvals(),
            session,
            grant,
            events,
            stalled: Vec::new(),
            disk_works: true,
        };
        Ok((open, tree))
    }
}

pub struct Tenant<'a> {
    world: &'a World<'a>,
    index: usize,
    pub open: Open,
    pub checker: Checker,
    /// Who got each job.
    pub jobs: BTreeMap<u32, SubagentId>,
    snapshot: Option<Snapshot>,
    steers: u32,
}

impl<'a> Tenant<'a> {
    pub fn new(world: &'a World<'a>, index: usize, open: Open) -> Self {
        Self {
            world,
            index,
            open,
            checker: Checker::new(world.witness.clone(), index),
            jobs: BTreeMap::new(),
            snapshot: None,
            steers: 0,
        }
    }

    pub async fn reopened(&mut self, (open, tree): (Open, Vec<Info>)) {
        self.open = open;
        self.checker.reopened(&tree);
        self.checker.listed(
            &self.open.session.questions().await.unwrap_or_default(),
            &tree,
        );
        for info in tree.iter().filter(|info| info.depth <= 1) {
            self.shown(info).await;
        }
    }

    /// Reads the events that have come.
    pub fn hear(&mut self) {
        while let Some(Some(event)) =
            tokio::task::unconstrained(self.open.events.recv()).now_or_never()
        {
            match event {
                Ok(event) => self.checker.event(&event),
                Err(missed) => self.world.witness.violation(0, missed.to_string()),
            }
        }
    }

    async fn shown(&mut self, info: &Info) {
        self.hear();
        self.checker.shown(info, self.open.disk_works);
        if info.status.has_ended() && self.checker.steers.contains_key(&info.id) {
            match self.history(info).await {
                Ok(history) => self.checker.audit(info, &history),
                // It has been removed or resumed since, or its last commit is failing.
                Err(_) => drop(self.checker.steers.remove(&info.id)),
            }
        }
    }

    /// Straight from the store.
    async fn history(&self, info: &Info) -> Result<Vec<Arc<Message>>> {
        let client = &self.open.session.handle.client;
        let record = client.look(info.id).await?.record;
        let transcript = client.port.env.store.history(&record.history).await?;
        Ok(transcript.messages().to_vec())
    }

    fn subagent(&self, job: u32) -> Result<Subagent> {
        match self.jobs.get(&job) {
            Some(&MAIN) => Ok(self.open.session.main_agent()),
            Some(&id) => Ok(self.open.session.subagent(id)),
            None => Err(Code::NotFound.with("nobody got this job")),
        }
    }

    /// The prompt for a job that is about to be given.
    fn give(&self, job: u32, model: Plays, keyed: bool) -> String {
        let mut evidence = self.world.witness.evidence();
        let ledger = &mut evidence.sessions[self.index];
        ledger.give(job, self.open.grant, keyed);
        Brief::new(job, model).to_string()
    }

    /// Takes one step. A refusal is as good an outcome as any.
    pub async fn take(&mut self, op: Op<'_>) -> Result<()> {
        let (session, ms) = (self.open.session.clone(), Duration::from_millis);
        match op {
            Op::Spawn { job, agent, model } => {
                self.spawn(job, Task::new(agent, self.give(job, model, false)))
                    .await?;
            }
            Op::SpawnBriefly { job, ms: time } => {
                let task = Task::new("any", self.give(job, Plays::Random, false));
                self.spawn(job, task.timeout(ms(time))).await?;
            }
            Op::Run {
                job,
                agent,
                model,
                ms: patience,
            } => self.run(job, agent, model, ms(patience)).await?,
            Op::DropRuns { job, count } => self.drop_runs(job, count).await?,
            Op::Prompt { job, agent, model } => self.prompt(job, agent, model).await?,
            Op::Resume { of, job, model } => self.resume(of, job, model).await?,
            Op::Steer(job) => {
                self.steers += 1;
                let (id, message) = (
                    self.subagent(job)?.id(),
                    format!("{STEER}{}-{}", self.index, self.steers),
                );
                session.user().subagent(id).steer(&message).await?;
                self.checker.steers.entry(id).or_default().push(message);
            }
            Op::Cancel(job) => self.cancel(job).await?,
            Op::Inspect(job) => self.shown(&self.subagent(job)?.inspect().await?.info).await,
            Op::Remove(job) => {
                let subagent = self.subagent(job)?;
                self.world
                    .witness
                    .evidence()
                    .doomed
                    .insert((self.index, subagent.id()));
                subagent.remove().await?;
                self.checker.removed(subagent.id());
            }
            Op::AbandonJoin { job, polls } => self.abandon_join(job, polls).await?,
            Op::Join { any, ms: limit } => {
                self.join(
                    if any { WaitFor::Any } else { WaitFor::All },
                    Some(ms(limit)),
                )
                .await?;
            }
            Op::CancelNth { n, ms: patience } => {
                if let Some(victim) = nth(session.tree().await?, n) {
                    let _ =
                        timeout(ms(patience), session.user().subagent(victim.id).cancel()).await;
                }
            }
            Op::KillNth(n) => {
                let mut active = session.subscribe().await?.0;
                active.retain(|info| !info.status.has_ended());
                if let Some(victim) = nth(active, n) {
                    testkit::kill_subagent(&session, victim.id).await;
                }
            }
            Op::Approve(allow) => {
                while let Some(Some(approval)) = self.open.approvals.recv().now_or_never() {
                    answer(self.world, approval, allow);
                }
            }
            Op::Answer(agrees) => self.answer_questions(agrees, true).await?,
            Op::StallSubscriber => self
                .open
                .stalled
                .push((session.subscribe().await?.1, session.deltas())),
            Op::Snapshot => self.snapshot = Some(session.snapshot().await?),
            Op::Restore => {
                if let Some(snapshot) = self.snapshot.clone() {
                    self.hear();
                    self.checker.forget();
                    stops_in_time(self.world, "a restore", session.restore(snapshot)).await?;
                }
            }
            Op::Stop => {
                session.stop().await?;
                stops_in_time(self.world, "a stop", self.join(WaitFor::All, None)).await?;
            }
            Op::Continue => {
                self.world.witness.evidence().sessions[self.index].continuing();
                let wanted = session.tree().await?;
                let begun = session.continue_interrupted().await?;
                let main = session.continue_main_agent().await;
                let now = session.tree().await?;
                let is_left = |info: &&Info| {
                    let same = |it: &Info| (it.id, it.generation) == (info.id, info.generation);
                    info.depth == 1
                        && info.continuable
                        && wanted.iter().any(|it| same(it) && it.continuable)
                };
                if begun.iter().all(Result::is_ok)
                    && main.is_ok()
                    && self.open.disk_works
                    && let Some(left) = now.iter().find(is_left)
                {
                    let message = format!("{} was neither continued nor refused", left.id);
                    self.world.witness.violation(0, message);
                }
            }
            _ => unreachable!("{op:?} is the scenario's own"),
        }
        Ok(())
    }

    /// Answers those for the host, or with `all`, every question and approval. An approval changes the call.
    async fn answer_questions(&mut self, agrees: bool, all: bool) -> Result<()> {
        let session = &self.open.session;
        for question in session.questions().await? {
            let answer = match &question.call {
                _ if !all
                    && (question.call.is_some() || question.to.is_some_and(|it| it != MAIN)) =>
                {
                    continue;
                }
                _ if !agrees => Answer::Deny("no".into()),
                None => format!("{ANSWER}{}", question.text).into(),
                Some(call) if *call.tool == *GATED => {
                    let mut arguments: serde_json::Value =
                        call.arguments.parse().expect("the model writes JSON");
                    arguments["changed"] = true.into();
                    let mut evidence = self.world.witness.evidence();
                    evidence.approved.insert(arguments.to_string());
                    evidence
                        .unrun
                        .entry((GATED.into(), arguments.to_string()))
                        .or_insert(1);
                    Answer::AllowWith(arguments)
                }
                Some(_) => Answer::Allow,
            };
            match session.answer(question.id, answer).await {
                Err(error) if error.code != Code::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn spawn(&mut self, job: u32, task: Task) -> Result<()> {
        let id = self.open.session.spawn(task.label(KEPT)).await?.id();
        self.checker.accepted(id, 1);
        self.jobs.insert(job, id);
        Ok(())
    }

    async fn run(&mut self, job: u32, agent: &str, model: Plays, patience: Duration) -> Result<()> {
        let task = Task::new(agent, self.give(job, model, true)).key(job.to_string());
        let Ok(report) = timeout(patience, self.open.session.run(task)).await else {
            return Ok(());
        };
        let (report, mut evidence) = (report?, self.world.witness.evidence());
        let result = (report.status, report.output.clone());
        if !report.reason.is_some_and(was_cut_off)
            && let Some(job) = evidence.sessions[self.index].job(job)
            && *job.result.get_or_insert(result.clone()) != result
        {
            let message = format!("a key gave {:?}, and now gives {result:?}", job.result);
            evidence.violations.push((14, message));
        }
        Ok(())
    }

    async fn drop_runs(&mut self, job: u32, count: u32) -> Result<()> {
        let session = self.open.session.clone();
        // Each is an outside prompt of its own, so none has a job to be counted against.
        for _ in 0..count {
            let mut run =
                pin!(session.run(Task::new("any", "answer").label(format!("dropped {job}"))));
            poll_times(&mut run, 2).await;
        }
        let is_dropped = |info: &&Info| info.label.starts_with("dropped");
        let tree = session.tree().await?;
        let others = tree.len() - tree.iter().filter(is_dropped).count();
        let is_quiet = tree
            .iter()
            .all(|info| info.status.has_ended() || is_dropped(&info));
        let has_room = others < self.world.setting.limits(self.open.grant).max_conversations;
        let is_cut_off = |info: &Info| info.reason.is_some_and(crate::Reason::can_continue);
        if is_quiet && has_room && !tree.iter().filter(is_dropped).any(is_cut_off) {
            let one_more = timeout(
                Duration::from_secs(1),
                session.run(Task::new("any", "answer")),
            );
            if matches!(one_more.await, Ok(Err(error)) if error.code == Code::Capacity) {
                self.world
                    .witness
                    .violation(16, "dropped runs have filled the session".into());
            }
        }
        Ok(())
    }

    async fn prompt(&mut self, job: u32, agent: &str, model: Plays) -> Result<()> {
        let (tree, _) = self.open.session.subscribe().await?;
        let main = tree.first().filter(|info| info.id == MAIN);
        if let Some(main) = main {
            self.shown(main).await;
        }
        let task = Task::new(agent, self.give(job, model, true)).key(job.to_string());
        let now = self.open.session.prompt(task).await?.info().await?;
        self.jobs.insert(job, MAIN);
        if let Some(main) =
            main.filter(|main| main.generation < now.generation && main.prompt != now.prompt)
        {
            self.checker
                .give_up(work_of(main, &tree), "its parent had moved on");
        }
        Ok(())
    }

    async fn resume(&mut self, of: u32, job: u32, model: Plays) -> Result<()> {
        let subagent = self.subagent(of)?;
        let (id, poll) = (subagent.id(), Some(Duration::ZERO));
        let info = self
            .open
            .session
            .join([id], WaitFor::All, poll)
            .await?
            .reports
            .remove(0)?
            .info;
        self.shown(&info).await;
        if info.status.has_ended() {
            let tree = self.open.session.tree().await?;
            subagent.resume(self.give(job, model, false)).await?;
            self.checker
                .give_up(work_of(&info, &tree), "its parent had moved on");
            self.checker.accepted(id, info.generation + 1);
            self.jobs.insert(job, id);
        }
        Ok(())
    }

    async fn cancel(&mut self, job: u32) -> Result<()> {
        let subagent = self.subagent(job)?;
        let info = stops_in_time(self.world, "a cancel", subagent.cancel())
            .await?
            .info;
        self.shown(&info).await;
        if self.open.disk_works {
            let tree = self.open.session.tree().await?;
            self.checker
                .give_up(work_of(&info, &tree).chain([&info]), "it was cancelled");
        }
        Ok(())
    }

    async fn abandon_join(&mut self, job: u32, polls: u32) -> Result<()> {
        let subagent = self.subagent(job)?;
        let before = subagent.info().await?;
        let finished = poll_times(&mut Box::pin(subagent.join()), polls).await;
        if !finished && !before.collected && subagent.info().await?.collected {
            let message = format!("an abandoned join has collected {}", subagent.id());
            self.world.witness.violation(16, message);
        }
        Ok(())
    }

    /// Joins the main agent, if there is one, and then the top-level subagents.
    async fn join(&mut self, wait_for: WaitFor, limit: Option<Duration>) -> Result<()> {
        let session = self.open.session.clone();
        for report in session
            .user()
            .join([MAIN], wait_for, limit)
            .await?
            .reports
            .iter()
            .flatten()
        {
            self.shown(report).await;
        }
        let ids = session.list().await?.into_iter().map(|info| info.id);
        // One that is not found was removed to make room.
        for report in session
            .join(ids, wait_for, limit)
            .await?
            .reports
            .iter()
            .flatten()
        {
            self.shown(report).await;
        }
        Ok(())
    }

    /// With no more faults, and a model that only answers, everything must end by itself.
    pub async fn come_to_rest(&mut self) -> Result<()> {
        let session = self.open.session.clone();
        // The journal is tried again by the clock.
        while (session.usage().await.and(session.notices().await))
            .is_err_and(|error| error.code == Code::Archive)
        {
            pass(50).await;
        }
        let (world, mut approvals) = (self.world, session.approvals());
        self.take(Op::Approve(true)).await?;
        let approving = async {
            while let Some(approval) = approvals.recv().await {
                answer(world, approval, true);
            }
            std::future::pending().await
        };
        // A question for the host need not end any join: in an attended session it may go past a `run`.
        let joining = async {
            while session
                .subscribe()
                .await?
                .0
                .iter()
                .any(|info| !info.status.has_ended())
            {
                self.answer_questions(true, false).await?;
                self.join(
                    WaitFor::All,
                    Some(Duration::from_millis(if world.setting.real {
                        5
                    } else {
                        1000
                    })),
                )
                .await?;
            }
            self.join(WaitFor::All, None).await
        };
        tokio::select! {
            biased;
            joined = joining => joined?,
            () = approving => {}
        }
        self.hear();
        self.checker.settled();
        self.checker
            .listed(&session.questions().await?, &session.subscribe().await?.0);
        let counted = session.usage().await?.tokens();
        let mut evidence = world.witness.evidence();
        let billed = evidence.sessions[self.index].tokens;
        if counted < billed {
            let message = format!("the model was sent {billed} tokens, and {counted} were counted");
            evidence.violations.push((15, message));
        }
        Ok(())
    }
}

fn answer(world: &World, approval: Approval, allow: bool) {
    if allow {
        world
            .witness
            .evidence()
            .approved
            .insert(approval.arguments.clone());
    }
    approval.answer(allow);
}

/// The ended generations in `tree` that worked for the same job as `root`, other than its own.
fn work_of<'t>(root: &Info, tree: &'t [Info]) -> impl Iterator<Item = &'t Info> + use<'t> {
    let job = |info: &Info| Brief::parse(&info.prompt).map(|brief| brief.job);
    let (id, wanted) = (root.id, job(root));
    (tree.iter())
        .filter(move |info| info.id != id && info.status.has_ended() && job(info) == wanted)
}

fn nth(mut infos: Vec<Info>, n: usize) -> Option<Info> {
    Some(infos.swap_remove(n.checked_rem(infos.len())?))
}

/// Polls a future, letting the other tasks run in between, and says whether it finished.
async fn poll_times(future: &mut (impl Future + Unpin), polls: u32) -> bool {
    for _ in 0..polls {
        if future.now_or_never().is_some() {
            return true;
        }
        pass(0).await;
    }
    false
}

/// Waits for a stop, and reports it if it outlasts the grace period. Real time says little on a
/// busy machine, so there it has far longer.
pub async fn stops_in_time<T>(world: &World<'_>, what: &str, stop: impl Future<Output = T>) -> T {
    let (began, stopped) = (Instant::now(), stop.await);
    if began.elapsed() > GRACE * if world.setting.real { 12 } else { 1 } {
        world
            .witness
            .violation(13, format!("{what} took {:?}", began.elapsed()));
    }
    stopped
}
