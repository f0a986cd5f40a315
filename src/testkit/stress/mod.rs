//! Random trees, operations and faults, judged against the invariants.

mod checker;
mod examiner;
mod function;
mod ledger;
mod op;
mod player;
mod questions;
mod report;
mod scenario;
mod setting;
mod shrink;
mod strategies;
mod subject;
mod tenant;
mod time;
mod tools;
mod witness;
mod world;

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use fastrand::Rng;
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use serde_json::Value;
use tokio::runtime::{Builder, Handle};

pub use self::{
    op::{Grant, Op, Plays},
    report::{Calls, StressReport, Violation},
};
use self::{setting::Setting, subject::Subject, time::eventually, world::World};
use crate::{Action, Agent, Place, SupervisorBuilder, Verdict, tools::Tool};

/// On the real clock a scenario mostly waits, so this many share a runtime.
const SIDE_BY_SIDE: u64 = 16;
/// With [`Clock::Both`], one scenario in this many is on the real clock.
const REAL_EVERY: u64 = 8;
/// How many shorter scenarios are tried for a violation, on the paused and on the real clock.
const SHRINK_ATTEMPTS: [usize; 2] = [1000, 100];

/// What scenarios run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    /// One thread and tokio's paused clock: quick, and a seed replays exactly.
    Paused,
    /// Several threads and real time, with the built-in file tools and `bash` too.
    Real,
    /// Mostly paused, and real for every seed that is one less than a multiple of 8.
    #[default]
    Both,
}

/// A stress test. A random model drives random trees that call your tools, while a random caller
/// spawns, steers, cancels, resumes and continues, and turns, actors, the disk and whole
/// supervisors fail.
///
/// ```
/// use subagent::{testkit::Stress, tool_fn};
///
/// let ping = tool_fn("ping", "Answers.", |_, (): ()| async { Ok("pong") });
/// let report = Stress::new().scenarios(20).tool(ping, |_| serde_json::json!({})).run();
/// assert!(report.violations.is_empty(), "{report}");
/// ```
#[derive(Clone)]
#[must_use = "call `run`"]
pub struct Stress {
    seed: u64,
    scenarios: u64,
    clock: Clock,
    threads: usize,
    subject: Subject,
    checks: Vec<Arc<Check>>,
}

type Check = dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync;

impl std::fmt::Debug for Stress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stress")
            .field("seed", &self.seed)
            .field("scenarios", &self.scenarios)
            .field("clock", &self.clock)
            .finish_non_exhaustive()
    }
}

impl Default for Stress {
    fn default() -> Self {
        Self::new()
    }
}

impl Stress {
    /// 200 scenarios from seed 0.
    pub fn new() -> Self {
        Self {
            seed: 0,
            scenarios: 200,
            clock: Clock::Both,
            threads: 1,
            subject: Subject::default(),
            checks: Vec::new(),
        }
    }

    /// The seed of the first scenario. Each further one has the next number.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// How many scenarios to run.
    pub fn scenarios(mut self, scenarios: u64) -> Self {
        self.scenarios = scenarios;
        self
    }

    /// What to run them on.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.clock = clock;
        self
    }

    /// Runs this many at once. Leave it at 1 if a [`check`](Self::check) reads shared state.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.max(1);
        self
    }

    /// Has the model call `tool` too, with the arguments that you make from a random number.
    pub fn tool(
        mut self,
        tool: impl Tool,
        arguments: impl Fn(u64) -> Value + Send + Sync + 'static,
    ) -> Self {
        self.subject
            .tools
            .push((Arc::new(tool), Arc::new(arguments)));
        self
    }

    /// Has the model and the caller spawn `agent` too. It runs on the random model, whichever it names.
    pub fn agent(mut self, mut agent: Agent) -> Self {
        agent.model = None;
        self.subject.agents.push(agent);
        self
    }

    /// Has `hook` judge every request and call, and counts its verdicts. The random caller answers
    /// what it asks.
    pub fn policy<F>(mut self, hook: impl Fn(Place, Action) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Verdict> + Send + 'static,
    {
        self.subject.policy = Some(Arc::new(move |place, action| Box::pin(hook(place, action))));
        self
    }

    /// Changes each supervisor before it starts, for instance to add a context value.
    /// Models, limits and the grant are the scenario's own; add tools with [`tool`](Self::tool).
    pub fn configure(
        mut self,
        configure: impl Fn(SupervisorBuilder) -> SupervisorBuilder + Send + Sync + 'static,
    ) -> Self {
        self.subject.configure = Arc::new(configure);
        self
    }

    /// Runs `check` whenever scenarios have ended and nothing is at work. An error is a violation.
    pub fn check<F>(mut self, check: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.checks.push(Arc::new(move || Box::pin(check())));
        self
    }

    /// Runs the test on runtimes of its own, and blocks until it is over.
    ///
    /// The first violation is shrunk, which calls your tools and checks some more. It is a
    /// violation too if one of your tools or agents never ran, or a tool or the policy only panicked.
    pub fn run(&self) -> StressReport {
        let mut report = self.run_scenarios();
        report.violations.sort_by_key(|violation| violation.seed);
        if let Some(first) = report.violations.first_mut() {
            off_the_runtime(|| self.shrink(first));
        } else {
            let untested = report.untested().into_iter();
            report
                .violations
                .extend(untested.map(|message| unnumbered(self.seed, message)));
        }
        report
    }

    /// Plays these steps once, with the limits and the model's replies that `seed` gives. A
    /// [`Violation`] prints such a call.
    ///
    /// ```
    /// use subagent::testkit::{Op::*, Plays::*, Stress};
    ///
    /// let steps = [Spawn { job: 1, agent: "any", model: Hangs }, Kill, Cancel(1), Continue];
    /// let report = Stress::new().replay(4, &steps);
    /// assert!(report.violations.is_empty(), "{report}");
    /// ```
    pub fn replay(&self, seed: u64, steps: &[Op]) -> StressReport {
        off_the_runtime(|| self.run_together(&[(self.draw(seed).0, steps.to_vec())]))
    }

    fn run_scenarios(&self) -> StressReport {
        let (next, failed) = (AtomicU64::new(0), AtomicBool::new(false));
        let work = || {
            let mut report = StressReport::default();
            while !failed.load(Relaxed) {
                let first = next.fetch_add(REAL_EVERY * SIDE_BY_SIDE, Relaxed);
                if first >= self.scenarios {
                    break;
                }
                let indexes = first..self.scenarios.min(first + REAL_EVERY * SIDE_BY_SIDE);
                let seeds = indexes.map(|index| self.seed.wrapping_add(index));
                let (real, paused): (Vec<_>, Vec<_>) = seeds.partition(|seed| self.is_real(*seed));
                for seeds in paused.chunks(1).chain(real.chunks(SIDE_BY_SIDE as usize)) {
                    if report.violations.is_empty() {
                        report.add(self.run_together(&Vec::from_iter(
                            seeds.iter().map(|seed| self.draw(*seed)),
                        )));
                    }
                }
                failed.fetch_or(!report.violations.is_empty(), Relaxed);
            }
            report
        };
        thread::scope(|scope| {
            let mut report = self.subject.blank_report();
            for worker in Vec::from_iter((0..self.threads).map(|_| scope.spawn(work))) {
                report.add(
                    worker
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                );
            }
            report
        })
    }

    fn is_real(&self, seed: u64) -> bool {
        self.clock == Clock::Real
            || self.clock == Clock::Both && seed % REAL_EVERY == REAL_EVERY - 1
    }

    fn draw(&self, seed: u64) -> (Setting, Vec<Op<'_>>) {
        let mut rng = Rng::with_seed(seed);
        let setting = Setting::draw(&self.subject, seed, self.is_real(seed), &mut rng);
        let ops = op::draw(
            rng,
            &setting.agents(&self.subject),
            setting.real,
            setting.archived,
        );
        (setting, ops)
    }

    fn shrink(&self, violation: &mut Violation) {
        let (setting, ops) = self.draw(violation.seed);
        // A user's state may stay wrong once it is, so a check counts only if it says something new.
        let mut said_before = Some(violation.message.clone());
        let fails = |ops: &[Op]| {
            let report = self.run_together(&[(setting, ops.to_vec())]);
            let found =
                (report.violations.into_iter()).find(|it| it.invariant == violation.invariant);
            let found = found.map(|it| it.message);
            let is_stale =
                violation.invariant.is_none() && !self.checks.is_empty() && found == said_before;
            said_before.clone_from(&found);
            found
                .filter(|_| !is_stale)
                .map(|message| violation.message = message)
                .is_some()
        };
        let ops = shrink::shrink(ops, SHRINK_ATTEMPTS[usize::from(setting.real)], fails);
        let clock = if setting.real { "Real" } else { "Paused" };
        violation.steps = Some(format!(
            "    #[allow(unused_imports)]\n    use subagent::testkit::{{Clock, Grant::*, Op::*, Plays::*}};\n    \
             // This seed has {}.\n    \
             let report = stress.clock(Clock::{clock}).replay({}, &[\n{}    ]);",
            setting.describe(),
            setting.seed,
            String::from_iter(ops.iter().map(|op| format!("        {op:?},\n"))),
        ));
    }

    fn run_together(&self, scenarios: &[(Setting, Vec<Op>)]) -> StressReport {
        let Setting { seed, real, .. } = scenarios[0].0;
        let runtime = match real {
            true => Builder::new_multi_thread()
                .worker_threads(4)
                .enable_all()
                .build(),
            false => Builder::new_current_thread()
                .start_paused(true)
                .enable_all()
                .build(),
        };
        runtime.expect("a runtime starts").block_on(async {
            let mut report = StressReport::default();
            let plays = (scenarios.iter())
                .map(|(setting, ops)| scenario::play(World::new(&self.subject, *setting), ops));
            for one in join_all(plays).await {
                report.add(one);
            }
            let tasks = || Handle::current().metrics().num_alive_tasks();
            let mut problems = Vec::new();
            if !eventually(real, || tasks() == 0).await {
                problems.push(format!(
                    "{} actors or tasks outlived their supervisor",
                    tasks()
                ));
            }
            for check in &self.checks {
                let checked = AssertUnwindSafe(async { check().await })
                    .catch_unwind()
                    .await;
                problems.extend(checked.unwrap_or(Err("a check panicked".into())).err());
            }
            let violations = problems
                .into_iter()
                .map(|message| unnumbered(seed, message));
            report.violations.extend(violations);
            report
        })
    }
}

/// Scenarios start runtimes, which a thread that is already in one must not.
fn off_the_runtime<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let done = thread::scope(|scope| scope.spawn(work).join());
    done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn unnumbered(seed: u64, message: String) -> Violation {
    Violation {
        seed,
        invariant: None,
        message,
        steps: None,
    }
}
