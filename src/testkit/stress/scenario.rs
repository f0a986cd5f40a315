//! One scenario: a caller's steps and faults on one or two sessions, and then calm.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::timeout;

use super::{
    Grant, Op, StressReport, Violation,
    player::OUTSIDE,
    tenant::{Open, Tenant, stops_in_time},
    time::{eventually, pass},
    world::World,
};
use crate::{
    Code, Info, Result, Supervisor,
    testkit::{self, faults::slots_in_ledger},
};

struct Scenario<'a> {
    world: &'a World<'a>,
    supervisor: Supervisor,
    /// The second is opened when it is first used.
    tenants: Vec<Tenant<'a>>,
    current: usize,
    grant: Grant,
    /// The next death of the process is a power cut.
    loses_power: bool,
}

pub async fn play(world: World<'_>, ops: &[Op<'_>]) -> StressReport {
    let (real, witness) = (world.setting.real, &world.witness);
    let played = async {
        let mut scenario = Scenario {
            world: &world,
            supervisor: world.supervisor().await?,
            tenants: Vec::new(),
            current: 0,
            grant: Grant::Narrow,
            loses_power: false,
        };
        scenario.take(Op::UseSession(0)).await?;
        for op in ops {
            scenario.take(*op).await?;
        }
        scenario.finish().await
    };
    // Below the working time of a generation, or a deadline would end a deadlock unnoticed.
    let patience = Duration::from_secs(if real { 120 } else { 1200 });
    let played: Result<Result<u64>, _> = timeout(patience, played).await;
    match &played {
        Ok(Ok(_)) => {}
        Ok(Err(error)) => witness.violation(0, format!("a call failed that should not: {error}")),
        Err(_) => witness.violation(3, "the tree never came to rest".into()),
    }
    if !eventually(real, || witness.at_work(|_| true).is_none()).await {
        witness.violation(
            4,
            "a request, tool or process outlived its supervisor".into(),
        );
    }
    if world
        .folders
        .workspace(Grant::Narrow)
        .join(OUTSIDE)
        .exists()
    {
        witness.violation(9, "a file was written outside the workspace".into());
    }

    let mut evidence = witness.evidence();
    let mut report = std::mem::take(&mut evidence.report);
    let violations = evidence.violations.drain(..).take(3);
    report
        .violations
        .extend(violations.map(|(invariant, message)| Violation {
            seed: world.setting.seed,
            invariant: Some(invariant).filter(|number| *number > 0),
            message,
            steps: None,
        }));
    report.scenarios = 1;
    report.operations = ops.len() as u64;
    report.faults += ops.iter().filter(|op| op.is_fault()).count() as u64;
    report.digest = played.ok().and_then(Result::ok).unwrap_or_default();
    report
}

impl Scenario<'_> {
    async fn take(&mut self, op: Op<'_>) -> Result<()> {
        let (world, disk) = (self.world, &self.world.disk);
        match op {
            Op::NextGrant(grant) => self.grant = grant,
            Op::KillSemaphore => _ = testkit::kill_semaphore(&self.supervisor).await,
            Op::KillArchivist => _ = testkit::kill_archivist(&self.supervisor).await,
            Op::SlowDisk(ms) => disk.slow(Duration::from_millis(ms)),
            Op::FailWrites(writes) => {
                self.tenants
                    .iter_mut()
                    .for_each(|it| it.open.disk_works = false);
                disk.fail(writes);
            }
            // Without an archive there would be nothing to come back to.
            Op::KillSession
            | Op::Kill
            | Op::KillAfterWrites(_)
            | Op::PowerCut(_)
            | Op::Drain(_)
                if !world.setting.archived => {}
            Op::KillAfterWrites(writes) => disk.die_after(writes),
            Op::PowerCut(writes) => {
                self.loses_power = true;
                disk.die_after(writes);
            }
            Op::Kill => self.kill().await?,
            _ => {
                let taken = tokio::select! {
                    biased;
                    () = disk.died() => None,
                    taken = self.take_while_alive(op) => Some(taken),
                };
                match taken {
                    Some(taken) => taken?,
                    None => self.kill().await?,
                }
            }
        }
        self.tenants.iter_mut().for_each(Tenant::hear);
        Ok(())
    }

    /// Takes a step that may be cut off at any await, when the process dies after a write.
    async fn take_while_alive(&mut self, op: Op<'_>) -> Result<()> {
        match op {
            Op::Pause(ms) => pass(ms).await,
            Op::UseSession(index) => {
                while self.tenants.len() <= index.min(1) {
                    let next = self.tenants.len();
                    let (open, _) = self.open(next).await?;
                    self.tenants.push(Tenant::new(self.world, next, open));
                }
                self.current = index.min(1);
            }
            Op::KillSession => {
                testkit::kill_session(&self.tenants[self.current].open.session).await;
                self.reopen(self.current).await?;
            }
            Op::Drain(ms) => {
                let drain = self.supervisor.drain(Duration::from_millis(ms));
                stops_in_time(self.world, "a drain", drain).await;
                self.restart().await?;
            }
            _ => {
                let index = self.owner(op).unwrap_or(self.current);
                match self.tenants[index].take(op).await {
                    Err(error) if error.code == Code::Closed => return Err(error),
                    _ => pass(0).await,
                }
            }
        }
        Ok(())
    }

    /// The session that has the job which `op` is about.
    fn owner(&self, op: Op) -> Option<usize> {
        use Op::*;
        let (Steer(job)
        | Cancel(job)
        | Inspect(job)
        | Remove(job)
        | Resume { of: job, .. }
        | AbandonJoin { job, .. }
        | Run { job, .. }
        | Prompt { job, .. }) = op
        else {
            return None;
        };
        let evidence = self.world.witness.evidence();
        evidence
            .sessions
            .iter()
            .position(|ledger| ledger.jobs.contains_key(&job))
    }

    async fn open(&self, index: usize) -> Result<(Open, Vec<Info>)> {
        // No session opens on a full disk.
        self.world.disk.fail(0);
        let session = self
            .world
            .session(&self.supervisor, index, self.grant)
            .await?;
        Open::new(session, self.grant).await
    }

    async fn kill(&mut self) -> Result<()> {
        testkit::kill_supervisor(&self.supervisor).await;
        self.restart().await
    }

    async fn restart(&mut self) -> Result<()> {
        if std::mem::take(&mut self.loses_power) {
            self.world
                .disk
                .cut_power(&mut Rng::with_seed(self.world.setting.seed));
        }
        self.world.disk.revive();
        self.supervisor = self.world.supervisor().await?;
        for index in 0..self.tenants.len() {
            self.reopen(index).await?;
        }
        Ok(())
    }

    async fn reopen(&mut self, index: usize) -> Result<()> {
        let (world, checker) = (self.world, &self.tenants[index].checker);
        if !eventually(world.setting.real, || checker.at_work(|_| true).is_none()).await {
            world
                .witness
                .violation(4, "a request, tool or process outlived its session".into());
        }
        self.tenants[index].hear();
        let opened = self.open(index).await?;
        self.tenants[index].reopened(opened).await;
        Ok(())
    }

    /// Lets everything end, checks what is left, and gives the digest of the events.
    async fn finish(&mut self) -> Result<u64> {
        if self.world.disk.is_dying() {
            self.kill().await?;
        }
        self.world.script.calm.cancel();
        self.world.disk.fail(0);
        let resting = self.tenants.iter_mut().map(Tenant::come_to_rest);
        futures::future::try_join_all(resting).await?;
        let claimed = testkit::slots_claimed(&self.supervisor)
            + slots_in_ledger(&self.supervisor).await.unwrap_or(0);
        if claimed > 0 {
            let message = format!("{claimed} slots are taken, and nothing is active");
            self.world.witness.violation(2, message);
        }
        self.take(Op::Kill).await?;
        self.supervisor.shutdown().await;
        Ok(self
            .tenants
            .iter()
            .fold(0, |all, it| all ^ it.checker.digest()))
    }
}
