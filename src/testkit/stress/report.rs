//! What a stress test did and found.

use std::{collections::BTreeMap, fmt};

/// What a [`Stress`](super::Stress) did and found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StressReport {
    /// Scenarios run. The first violation ends the test.
    pub scenarios: u64,
    /// Steps that the random caller took.
    pub operations: u64,
    /// Faults injected.
    pub faults: u64,
    /// What became of the calls of each of your tools.
    pub tools: BTreeMap<String, Calls>,
    /// The same for your policy hook, if you gave one. Its refusals are its denials.
    pub policy: Option<Calls>,
    /// How many requests each of your agents made.
    pub agents: BTreeMap<String, u64>,
    /// What went wrong.
    pub violations: Vec<Violation>,
    /// Stands for every event, in order. On the paused clock, the same seeds give the same number.
    pub digest: u64,
}

/// What became of the calls of a tool or a policy hook. Those in none of the four groups were cut off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Calls {
    /// All of them.
    pub calls: u64,
    /// It returned a result.
    pub successes: u64,
    /// It never ran, since a policy denied the call or the arguments did not fit.
    pub refusals: u64,
    /// It returned an error.
    pub failures: u64,
    /// It panicked.
    pub panics: u64,
}

/// Something that must not have happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The seed of the scenario. For a leak or a failed check on the real clock, that of the first
    /// among those that ran side by side.
    pub seed: u64,
    /// The number of the invariant, or `None` for a leak, one of your own checks, or something of
    /// yours that was never put to the test.
    pub invariant: Option<u8>,
    /// What happened.
    pub message: String,
    /// Rust code that replays it in as few steps as were found. Only the first violation has this.
    pub steps: Option<String>,
}

impl StressReport {
    pub(super) fn add(&mut self, other: Self) {
        self.scenarios += other.scenarios;
        self.operations += other.operations;
        self.faults += other.faults;
        self.digest ^= other.digest;
        self.violations.extend(other.violations);
        for (name, calls) in other.tools {
            self.tools.entry(name).or_default().add(calls);
        }
        for (name, requests) in other.agents {
            *self.agents.entry(name).or_default() += requests;
        }
        if let Some(calls) = other.policy {
            self.policy.get_or_insert_default().add(calls);
        }
    }

    /// Why "no violations" would say nothing about some of the user's tools, agents or policy.
    pub(super) fn untested(&self) -> Vec<String> {
        let tools = self.tools.iter().filter_map(|(name, calls)| match calls {
            Calls {
                successes: 0,
                failures: 0,
                panics: 1..,
                ..
            } => Some(format!("the tool {name} only panicked")),
            _ if calls.calls == calls.refusals => Some(format!("the tool {name} never ran")),
            _ => None,
        });
        let agents = self.agents.iter().filter(|(_, requests)| **requests == 0);
        let policy = self.policy.and_then(|calls| match calls.successes {
            0 if calls.panics > 0 && calls.refusals == 0 => Some("the policy only panicked"),
            0 => Some("the policy never allowed anything"),
            _ => None,
        });
        let agents = agents.map(|(name, _)| format!("the agent {name} never ran"));
        policy
            .map(String::from)
            .into_iter()
            .chain(tools)
            .chain(agents)
            .collect()
    }
}

impl Calls {
    fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.successes += other.successes;
        self.refusals += other.refusals;
        self.failures += other.failures;
        self.panics += other.panics;
    }
}

impl fmt::Display for StressReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for violation in &self.violations {
            writeln!(f, "{violation}")?;
        }
        for (name, calls) in &self.tools {
            writeln!(f, "tool {name}: {calls}")?;
        }
        for (name, requests) in &self.agents {
            writeln!(f, "agent {name}: {requests} requests")?;
        }
        if let Some(calls) = self.policy {
            writeln!(f, "policy: {calls}")?;
        }
        let Self {
            scenarios,
            operations,
            faults,
            ..
        } = self;
        let violations = self.violations.len();
        write!(
            f,
            "{scenarios} scenarios, {operations} operations, {faults} faults, {violations} violations"
        )
    }
}

impl fmt::Display for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            calls,
            refusals,
            failures,
            panics,
            ..
        } = self;
        write!(
            f,
            "{calls} calls, {refusals} refusals, {failures} failures, {panics} panics"
        )
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}: ", self.seed)?;
        if let Some(number) = self.invariant {
            write!(f, "invariant {number}: ")?;
        }
        f.write_str(&self.message)?;
        self.steps
            .iter()
            .try_for_each(|steps| write!(f, "\n\n{steps}\n"))
    }
}
