//! One scenario: a random caller at a session, with faults, and then calm.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use futures::FutureExt;
use tokio::time::timeout;

use super::{
    Stress, StressReport, Violation,
    checker::Checker,
    eventually,
    player::{OUTSIDE, STEER, pass},
    witness::Witness,
    world::World,
};
use crate::{
    Archive, Code, Event, Info, Message, Result, Session, SubagentId, Subscription, Supervisor,
    Task, WaitFor, testkit,
};

struct Scenario<'a> {
    world: &'a World<'a>,
    rng: Rng,
    checker: &'a mut Checker,
    supervisor: Supervisor,
    session: Session,
    events: Subscription<Arc<Event>>,
    /// The top-level subagents.
    ids: Vec<SubagentId>,
    /// No write has been made to fail since the session was opened.
    disk_works: bool,
}

pub async fn run(stress: &Stress, seed: u64, real: bool) -> StressReport {
    let mut rng = Rng::with_seed(seed);
    let world = World::new(stress, seed, real, &mut rng);
    let mut checker = Checker::new(Witness::new(
        Arc::default(),
        world.limits.max_concurrent_subagents,
    ));
    let operations = rng.u64(8..24);
    let played = async {
        let mut scenario = Scenario::begin(&world, rng, &mut checker).await?;
        for _ in 0..operations {
            pass(world.cast.moment(&mut scenario.rng)).await;
            if scenario.rng.u8(..5) == 0 {
                scenario.fault().await?;
            }
            match scenario.operate().await {
                Err(error) if error.code == Code::Closed => return Err(error),
                _ => scenario.hear(),
            }
        }
        scenario.finish().await
    };
    // Below the working time of a generation, or a deadline would end a deadlock unnoticed.
    let patience = Duration::from_secs(if real { 120 } else { 1200 });
    let played = timeout(patience, played).await;
    let witness = &checker.witness;
    match played {
        Ok(Ok(())) => {}
        Ok(Err(error)) => witness.violation(0, format!("a call failed that should not: {error}")),
        Err(_) => witness.violation(3, "the tree never came to rest".into()),
    }
    if !eventually(real, || witness.at_work(|_| true).is_none()).await {
        witness.violation(
            4,
            "a request, tool or process outlived its supervisor".into(),
        );
    }
    if world.folder.path().join(OUTSIDE).exists() {
        witness.violation(9, "a file was written outside the workspace".into());
    }

    let evidence = witness.evidence.lock();
    let violations = evidence
        .violations
        .iter()
        .take(3)
        .map(|(invariant, message)| Violation {
            seed,
            invariant: Some(*invariant).filter(|number| *number > 0),
            message: message.clone(),
        });
    StressReport {
        scenarios: 1,
        operations,
        faults: evidence.faults,
        violations: violations.collect(),
        digest: checker.digest(),
    }
}

impl<'a> Scenario<'a> {
    async fn begin(world: &'a World<'a>, rng: Rng, checker: &'a mut Checker) -> Result<Self> {
        let supervisor = world.supervisor(&checker.witness).await?;
        let session = world.session(&supervisor, &checker.witness).await?;
        let (_, events) = session.subscribe().await?;
        Ok(Self {
            world,
            rng,
            checker,
            supervisor,
            session,
            events,
            ids: Vec::new(),
            disk_works: true,
        })
    }

    fn hear(&mut self) {
        while let Some(Some(event)) = tokio::task::unconstrained(self.events.recv()).now_or_never()
        {
            match event {
                Ok(event) => self.checker.event(&event),
                Err(missed) => self.checker.witness.violation(0, missed.to_string()),
            }
        }
    }

    async fn shown(&mut self, info: &Info) -> Result<()> {
        self.checker.shown(info, self.disk_works);
        if info.status.has_ended() && self.checker.steers.contains_key(&info.id) {
            match self.history(info).await {
                Ok(history) => self.checker.audit(info, &history),
                // Without its first line, a log holds no steering message either.
                Err(_) if info.activity.model_turns == 0 || !info.resumable => {
                    self.checker.audit(info, &[])
                }
                Err(_) => drop(self.checker.steers.remove(&info.id)),
            }
        }
        Ok(())
    }

    /// From the files, where there are any.
    async fn history(&self, info: &Info) -> Result<Vec<Arc<Message>>> {
        if self.world.archived {
            return Archive::new(self.world.storage())
                .session(self.session.id())?
                .transcript(info.id);
        }
        let kept = self.session.snapshot().await?.inline.remove(&info.run.run);
        Ok(kept
            .and_then(|run| Some(run.checkpoint?.messages().to_vec()))
            .unwrap_or_default())
    }

    async fn operate(&mut self) -> Result<()> {
        let (cast, rng) = (&self.world.cast, &mut self.rng);
        let (roll, moment, unique) = (rng.u8(..20), cast.moment(rng), rng.u64(..));
        let Some(&id) = rng.choice(&self.ids).filter(|_| roll >= 4) else {
            let mut task = Task::new(cast.agent(rng), "work");
            if rng.u8(..8) == 0 {
                task = task.timeout(moment + Duration::from_millis(1));
            }
            let id = self.session.spawn(task).await?.id();
            self.checker.accepted(id, 1);
            self.ids.push(id);
            return Ok(());
        };
        let subagent = self.session.subagent(id);
        match roll {
            4..9 => {
                let message = format!("{STEER}{unique}");
                self.session.user().subagent(id).steer(&message).await?;
                self.checker.steers.entry(id).or_default().push(message);
            }
            9 | 10 => self.shown(&subagent.cancel().await?.info).await?,
            11 => {
                let any = self
                    .rng
                    .choice(self.session.tree().await?)
                    .map_or(id, |info| info.id);
                let cancel = self.session.user().subagent(any);
                // Abandoning a call must do no harm.
                let _ = timeout(moment, cancel.cancel()).await;
            }
            12 | 13 => {
                let wait_for = if self.rng.bool() {
                    WaitFor::Any
                } else {
                    WaitFor::All
                };
                for report in self
                    .session
                    .join(self.ids.clone(), wait_for, Some(moment))
                    .await?
                    .reports
                {
                    self.shown(&report?.info).await?;
                }
            }
            14..18 => {
                let info = self
                    .session
                    .join([id], WaitFor::All, Some(moment))
                    .await?
                    .reports
                    .remove(0)?
                    .info;
                self.shown(&info).await?;
                if info.status.has_ended() {
                    self.checker.witness.seen.lock().ended.remove(&id);
                    subagent.resume("more").await?;
                    self.checker.accepted(id, info.generation + 1);
                }
            }
            18 => self.shown(&subagent.inspect().await?.info).await?,
            _ => {
                self.checker.witness.evidence.lock().doomed.insert(id);
                subagent.remove().await?;
                self.checker.removed(id);
                self.ids.retain(|other| *other != id);
            }
        }
        Ok(())
    }

    async fn fault(&mut self) -> Result<()> {
        let world = self.world;
        self.checker.witness.evidence.lock().faults += 1;
        match self.rng.u8(..if world.archived { 16 } else { 8 }) {
            0..6 => {
                let active = self
                    .session
                    .tree()
                    .await
                    .into_iter()
                    .flatten()
                    .filter(|info| !info.status.has_ended());
                if let Some(victim) = self.rng.choice(Vec::from_iter(active)) {
                    testkit::kill_subagent(&self.session, victim.id).await;
                }
            }
            6 | 7 => _ = testkit::kill_semaphore(&self.supervisor).await,
            8 | 9 => _ = testkit::kill_archivist(&self.supervisor).await,
            10 => world.disk.slow(world.cast.moment(&mut self.rng) / 8),
            11 | 12 => {
                self.disk_works = false;
                world.disk.fail(self.rng.u32(1..4));
            }
            13 => {
                testkit::kill_session(&self.session).await;
                self.reopen(false).await?;
            }
            14 => {
                testkit::kill_supervisor(&self.supervisor).await;
                self.reopen(true).await?;
            }
            _ => {
                self.supervisor
                    .drain(world.cast.moment(&mut self.rng))
                    .await;
                self.reopen(true).await?;
            }
        }
        Ok(())
    }

    async fn reopen(&mut self, new_supervisor: bool) -> Result<()> {
        let (world, old) = (self.world, self.checker.witness.clone());
        if !eventually(world.cast.real, || old.at_work(|_| true).is_none()).await {
            old.violation(4, "a request, tool or process outlived its session".into());
        }
        self.hear();
        world.disk.fail(0);
        self.disk_works = true;
        let witness = Witness::new(old.evidence.clone(), world.limits.max_concurrent_subagents);
        if new_supervisor {
            self.supervisor = world.supervisor(&witness).await?;
        }
        self.session = world.session(&self.supervisor, &witness).await?;
        let tree;
        (tree, self.events) = self.session.subscribe().await?;
        self.checker.reopened(witness, &tree);
        self.ids.clear();
        for info in &tree {
            self.checker.placed(info);
            if info.depth == 1 {
                self.ids.push(info.id);
                self.shown(info).await?;
            }
        }
        if self.rng.bool() {
            self.checker.witness.seen.lock().ended.clear();
            self.session.continue_interrupted().await?;
        }
        Ok(())
    }

    /// With no more faults, and a model that only answers, everything must end by itself.
    async fn finish(&mut self) -> Result<()> {
        self.world.cast.calm.cancel();
        self.world.disk.fail(0);
        // The journal is tried again by the clock.
        while self
            .session
            .notices()
            .await
            .is_err_and(|error| error.code == Code::Archive)
        {
            pass(Duration::from_millis(50)).await;
        }
        let ids: Vec<_> = self
            .session
            .list()
            .await?
            .iter()
            .map(|info| info.id)
            .collect();
        for report in self.session.join(ids, WaitFor::All, None).await?.reports {
            self.shown(&report?.info).await?;
        }
        self.hear();
        self.checker.settled();
        if let claimed @ 1.. = testkit::slots_claimed(&self.supervisor) {
            self.checker.witness.violation(
                2,
                format!("{claimed} slots are taken, and nothing is active"),
            );
        }
        if self.world.archived {
            testkit::kill_supervisor(&self.supervisor).await;
            self.reopen(true).await?;
        }
        self.supervisor.shutdown().await;
        Ok(())
    }
}
