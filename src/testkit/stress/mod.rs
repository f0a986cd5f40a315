//! Random trees, operations and faults, judged against the ten invariants.

mod checker;
mod player;
mod scenario;
mod witness;
mod world;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use futures::future::{BoxFuture, join_all};
use serde_json::Value;
use tokio::runtime::{Builder, Handle};

use crate::{Agent, SupervisorBuilder, tools::Tool};

/// On the real clock a scenario mostly waits, so this many share a runtime.
const SIDE_BY_SIDE: u64 = 16;
/// With [`Clock::Both`], one scenario in this many is on the real clock.
const REAL_EVERY: u64 = 8;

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
/// spawns, steers, cancels and resumes, and turns, actors, the disk and whole supervisors fail.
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
    tools: Vec<(Arc<dyn Tool>, Arc<Arguments>)>,
    agents: Vec<Agent>,
    configure: Arc<dyn Fn(SupervisorBuilder) -> SupervisorBuilder + Send + Sync>,
    checks: Vec<Arc<Check>>,
}

type Arguments = dyn Fn(u64) -> Value + Send + Sync;
type Check = dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// What a [`Stress`] did and found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StressReport {
    /// Scenarios run. The first violation ends the test.
    pub scenarios: u64,
    /// Calls that the random caller made.
    pub operations: u64,
    /// Faults injected.
    pub faults: u64,
    /// What went wrong.
    pub violations: Vec<Violation>,
    /// Stands for every event, in order. On the paused clock, the same seeds give the same number.
    pub digest: u64,
}

/// Something that must not have happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The seed of the scenario. For a leak or a failed check on the real clock, that of the first
    /// among those that ran side by side.
    pub seed: u64,
    /// Which of the ten invariants, or `None` for a leak or one of your own checks.
    pub invariant: Option<u8>,
    /// What happened.
    pub message: String,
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
            tools: Vec::new(),
            agents: Vec::new(),
            configure: Arc::new(|builder| builder),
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
        self.tools.push((Arc::new(tool), Arc::new(arguments)));
        self
    }

    /// Has the model and the caller spawn `agent` too. It runs on the random model, whichever it names.
    pub fn agent(mut self, mut agent: Agent) -> Self {
        agent.model = None;
        self.agents.push(agent);
        self
    }

    /// Changes each supervisor before it starts, for instance to add a policy or a context value.
    /// Models, limits and the grant are the scenario's own; add tools with [`tool`](Self::tool).
    pub fn configure(
        mut self,
        configure: impl Fn(SupervisorBuilder) -> SupervisorBuilder + Send + Sync + 'static,
    ) -> Self {
        self.configure = Arc::new(configure);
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
    pub fn run(&self) -> StressReport {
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
                        report.add(self.run_together(seeds));
                    }
                }
                failed.fetch_or(!report.violations.is_empty(), Relaxed);
            }
            report
        };
        thread::scope(|scope| {
            let mut report = StressReport::default();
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

    fn run_together(&self, seeds: &[u64]) -> StressReport {
        let real = self.is_real(seeds[0]);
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
            for one in join_all(seeds.iter().map(|seed| scenario::run(self, *seed, real))).await {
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
                problems.extend(check().await.err());
            }
            let violation = |message| Violation {
                seed: seeds[0],
                invariant: None,
                message,
            };
            report
                .violations
                .extend(problems.into_iter().map(violation));
            report
        })
    }
}

/// Whether `condition` comes true in the moment that it takes to drop what was killed.
async fn eventually(real: bool, condition: impl Fn() -> bool) -> bool {
    for _ in 0..if real { 10_000 } else { 50 } {
        if condition() {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    false
}

impl StressReport {
    fn add(&mut self, other: Self) {
        self.scenarios += other.scenarios;
        self.operations += other.operations;
        self.faults += other.faults;
        self.digest ^= other.digest;
        self.violations.extend(other.violations);
    }
}

impl fmt::Display for StressReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.violations
            .iter()
            .try_for_each(|violation| writeln!(f, "{violation}"))?;
        let Self {
            scenarios,
            operations,
            faults,
            ..
        } = self;
        write!(
            f,
            "{scenarios} scenarios, {operations} operations, {faults} faults, {} violations",
            self.violations.len()
        )
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.invariant {
            Some(number) => write!(
                f,
                "seed {}: invariant {number}: {}",
                self.seed, self.message
            ),
            None => write!(f, "seed {}: {}", self.seed, self.message),
        }
    }
}
