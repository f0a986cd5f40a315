//! What each job was allowed, and what it has used, over all the times that its session was opened.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use super::{Grant, Plays};
use crate::{Status, SubagentId};

/// What every steering message begins with. The rest makes it unique.
pub const STEER: &str = "steer ";

/// What a prompt says of the work: the model reads it, and passes it on to its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Brief {
    pub job: u32,
    pub plays: Plays,
    /// It must work in a git worktree, since it or a subagent above it has one.
    pub isolated: bool,
    /// Tells the prompts within a job apart. The job's own prompt has 0.
    pub part: u32,
}

impl Brief {
    pub fn new(job: u32, plays: Plays) -> Self {
        Self {
            job,
            plays,
            isolated: false,
            part: 0,
        }
    }

    pub fn parse(prompt: &str) -> Option<Self> {
        let mut words = prompt.strip_prefix("job ")?.split_whitespace();
        let (job, plays) = (words.next()?.parse().ok()?, words.next()?);
        Some(Self {
            job,
            plays: Plays::ALL
                .into_iter()
                .find(|it| format!("{it:?}") == plays)?,
            isolated: words.next()?.parse().ok()?,
            part: words.next()?.parse().ok()?,
        })
    }
}

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "job {} {:?} {} {}",
            self.job, self.plays, self.isolated, self.part
        )
    }
}

#[derive(Default)]
pub struct Job {
    /// What the session had when the job was given, which may have been more than once.
    pub grants: Vec<Grant>,
    pub requests: u64,
    /// The least that a provider would bill for its requests.
    pub tokens: u64,
    /// The requests that began after those had used up its budget. Each of its subagents at work
    /// may have been let send one before.
    pub requests_over_budget: usize,
    /// How often it may have been continued.
    pub continuations: u32,
    /// Whether the caller has seen it end, and if so, whether that is final.
    pub ended: Option<bool>,
    /// Who was first to work on it, if it has a key.
    pub runner: Option<Option<SubagentId>>,
    /// What its key has given.
    pub result: Option<(Status, Option<String>)>,
    /// The steps that its functions have run, and the values that they have been given, by key.
    pub steps: BTreeSet<String>,
    pub values: BTreeMap<String, String>,
    /// Who was first to work on each prompt that a function has given.
    pub runners: BTreeMap<String, Option<SubagentId>>,
    /// A restore has rewound it, so that what was done for it can no longer be counted.
    pub is_blurred: bool,
}

/// The jobs of one session.
#[derive(Default)]
pub struct Ledger {
    pub jobs: BTreeMap<u32, Job>,
    /// The least that the requests which a provider would bill have cost.
    pub tokens: u64,
    /// The answer with which the latest request of each generation ended, if it was whole and valid.
    pub answers: BTreeMap<(SubagentId, u32), Option<String>>,
}

impl Ledger {
    /// The caller is about to give a job.
    pub fn give(&mut self, number: u32, grant: Grant, keyed: bool) {
        let job = self.jobs.entry(number).or_default();
        if job.requests == 0 || job.is_blurred {
            job.grants.push(grant);
        }
        job.runner = job.runner.or(keyed.then_some(None));
        if keyed {
            job.continuing();
        }
    }

    /// The job, unless it is blurred.
    pub fn job(&mut self, number: u32) -> Option<&mut Job> {
        self.jobs.get_mut(&number).filter(|job| !job.is_blurred)
    }

    pub fn bill(&mut self, job: u32, tokens: u64) {
        self.tokens += tokens;
        if let Some(job) = self.job(job) {
            job.tokens += tokens;
        }
    }

    pub fn blur(&mut self) {
        self.jobs.values_mut().for_each(|job| job.is_blurred = true);
    }

    /// The caller is about to continue what was interrupted.
    pub fn continuing(&mut self) {
        self.jobs.values_mut().for_each(Job::continuing);
    }
}

impl Job {
    fn continuing(&mut self) {
        self.ended = self.ended.filter(|is_final| *is_final);
        self.continuations += 1;
    }
}
