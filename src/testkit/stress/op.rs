//! What the caller of a scenario does, as data that can be drawn at random, shrunk and printed.

use fastrand::Rng;

/// One step of a stress scenario. A [`Violation`](super::Violation) prints its steps in the form
/// that [`Stress::replay`](super::Stress::replay) takes.
///
/// A *job* is one outside prompt, numbered by the step that gives it. A step on a job acts on the
/// subagent that got it, and does nothing if there is none. Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained above")]
pub enum Op<'a> {
    /// Lets time pass.
    Pause(u64),
    /// Turns to the first or the second session.
    UseSession(usize),
    /// Spawns a subagent.
    Spawn {
        job: u32,
        agent: &'a str,
        model: Plays,
    },
    /// Spawns a subagent whose working time is `ms`.
    SpawnBriefly { job: u32, ms: u64 },
    /// Runs a task with the job as its key, and drops the future after `ms`.
    Run {
        job: u32,
        agent: &'a str,
        model: Plays,
        ms: u64,
    },
    /// Starts this many `run`s, and drops each at once.
    DropRuns { job: u32, count: u32 },
    /// Prompts the main agent, with the job as the key.
    Prompt {
        job: u32,
        agent: &'a str,
        model: Plays,
    },
    /// Joins the subagent of the job `of`, and if that has ended, gives it a follow-up.
    Resume { of: u32, job: u32, model: Plays },
    /// Steers a job's subagent.
    Steer(u32),
    /// Cancels it.
    Cancel(u32),
    /// Inspects it.
    Inspect(u32),
    /// Removes it.
    Remove(u32),
    /// Joins it, and drops the future after polling it this often.
    AbandonJoin { job: u32, polls: u32 },
    /// Joins all the top-level subagents, or any of them, for at most `ms`.
    Join { any: bool, ms: u64 },
    /// Has the user cancel a subagent at any depth, and drops the future after `ms`.
    CancelNth { n: usize, ms: u64 },
    /// Allows or denies the calls that wait for an approval.
    Approve(bool),
    /// Answers or declines every open question and approval, by its id.
    Answer(bool),
    /// Subscribes to events and deltas, and never reads them.
    StallSubscriber,
    /// Takes a snapshot.
    Snapshot,
    /// Restores the latest snapshot.
    Restore,
    /// Stops the session's work, and leaves it open.
    Stop,
    /// Continues what was interrupted.
    Continue,
    /// Chooses what sessions are granted when they are next opened.
    NextGrant(Grant),
    /// Kills the actor of an active subagent.
    KillNth(usize),
    /// Kills the semaphore's actor.
    KillSemaphore,
    /// Kills the archivist's actor.
    KillArchivist,
    /// Kills the session's actor, and opens the session again.
    KillSession,
    /// Kills the supervisor as `kill -9` would, and starts another.
    Kill,
    /// The same, once this many more writes and syncs have reached the disk. The steps go on meanwhile.
    KillAfterWrites(u32),
    /// The same, and the disk then loses any of the writes that were not synced.
    PowerCut(u32),
    /// Drains the supervisor for at most this long, and starts another.
    Drain(u64),
    /// Delays each use of the disk from now on.
    SlowDisk(u64),
    /// Fails this many writes.
    FailWrites(u32),
}

/// How the model behaves on a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Plays {
    /// It gives its answer at once.
    Answers,
    /// It never finishes its reply.
    Hangs,
    /// It calls a tool in every turn.
    Works,
    /// It delegates to a child that works.
    Delegates,
    /// It does any of that, uses every action and fails in every way, as the seed has it.
    Random,
}

impl Plays {
    /// Simplest first.
    pub(super) const ALL: [Self; 5] = [
        Self::Answers,
        Self::Hangs,
        Self::Works,
        Self::Delegates,
        Self::Random,
    ];
}

/// What a session is opened with. A scenario begins with `Narrow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grant {
    /// The usual tools, the workspace and the seed's limits.
    Narrow,
    /// One more tool and path, the folder above the workspace, and higher limits.
    Wide,
    /// As `Narrow`, in another workspace.
    Elsewhere,
}

impl Op<'_> {
    pub(super) fn is_fault(self) -> bool {
        use Op::*;
        matches!(
            self,
            KillNth(_)
                | KillSemaphore
                | KillArchivist
                | KillSession
                | Kill
                | KillAfterWrites(_)
                | PowerCut(_)
                | Drain(_)
                | SlowDisk(_)
                | FailWrites(_)
        )
    }
}

/// A time that something takes: often none, so that races are close.
pub(super) fn moment(rng: &mut Rng, real: bool) -> u64 {
    match (rng.bool(), real) {
        (true, _) => 0,
        (false, true) => rng.u64(0..4),
        (false, false) => rng.u64(0..40) * 10,
    }
}

/// The steps of a random scenario.
pub(super) fn draw<'a>(rng: Rng, agents: &[&'a str], real: bool, archived: bool) -> Vec<Op<'a>> {
    let mut draw = Draw {
        rng,
        agents,
        real,
        jobs: 0,
        ops: Vec::new(),
    };
    for _ in 0..draw.rng.u8(8..24) {
        let pause = draw.moment();
        draw.ops.extend((pause > 0).then_some(Op::Pause(pause)));
        if draw.rng.u8(..4) == 0 {
            draw.fault(archived);
        }
        let op = draw.call();
        draw.ops.push(op);
    }
    draw.ops
}

struct Draw<'s, 'a> {
    rng: Rng,
    agents: &'s [&'a str],
    real: bool,
    jobs: u32,
    ops: Vec<Op<'a>>,
}

impl<'a> Draw<'_, 'a> {
    fn moment(&mut self) -> u64 {
        moment(&mut self.rng, self.real)
    }

    fn new_job(&mut self) -> u32 {
        self.jobs += 1;
        self.jobs
    }

    /// One of the latest jobs, since those are the likeliest to be at work.
    fn old_job(&mut self) -> u32 {
        self.rng.u32(self.jobs.saturating_sub(3).max(1)..=self.jobs)
    }

    fn call(&mut self) -> Op<'a> {
        let (ms, agent) = (
            self.moment(),
            self.agents[self.rng.usize(..self.agents.len())],
        );
        let model = Plays::ALL[self.rng.usize(..12).min(4)];
        let is_keyed = |op: &&Op| matches!(op, Op::Run { .. } | Op::Prompt { .. });
        let keyed = Vec::from_iter(self.ops.iter().filter(is_keyed).copied());
        match self.rng.u8(..if self.jobs == 0 { 14 } else { 55 }) {
            0..7 => Op::Spawn {
                job: self.new_job(),
                agent,
                model,
            },
            7 => Op::SpawnBriefly {
                job: self.new_job(),
                ms: ms + 1,
            },
            8..11 => Op::Run {
                job: self.new_job(),
                agent,
                model,
                ms,
            },
            11..14 => Op::Prompt {
                job: self.new_job(),
                agent,
                model,
            },
            14..17 => self.rng.choice(keyed).unwrap_or(Op::StallSubscriber),
            17..23 => Op::Steer(self.old_job()),
            23..27 => Op::Cancel(self.old_job()),
            27..33 => Op::Resume {
                of: self.old_job(),
                job: self.new_job(),
                model,
            },
            33 => Op::Inspect(self.old_job()),
            34 => Op::Remove(self.old_job()),
            35..38 => Op::AbandonJoin {
                job: self.old_job(),
                polls: self.rng.u32(1..6),
            },
            38..40 => Op::Join {
                any: self.rng.bool(),
                ms,
            },
            40..42 => Op::CancelNth {
                n: self.rng.usize(..8),
                ms,
            },
            42..44 => Op::Approve(self.rng.bool()),
            44 => Op::DropRuns {
                job: self.new_job(),
                count: self.rng.u32(1..40),
            },
            45 => Op::Snapshot,
            46 => Op::Restore,
            47 => Op::Stop,
            48..50 => Op::Continue,
            50..53 => Op::Answer(self.rng.u8(..4) > 0),
            _ => Op::UseSession(self.rng.usize(..2)),
        }
    }

    fn fault(&mut self, archived: bool) {
        let (ms, roll) = (self.moment(), self.rng.u8(..if archived { 26 } else { 8 }));
        let reopens = roll >= 13;
        if reopens && self.rng.bool() {
            let grants = [Grant::Narrow, Grant::Wide, Grant::Wide, Grant::Elsewhere];
            self.ops.push(Op::NextGrant(grants[self.rng.usize(..4)]));
        }
        self.ops.push(match roll {
            0..6 => Op::KillNth(self.rng.usize(..8)),
            6 | 7 => Op::KillSemaphore,
            8 | 9 => Op::KillArchivist,
            10 => Op::SlowDisk(ms / 8),
            // On the real clock, all the retries of a commit would be most of the scenario.
            11 | 12 => Op::FailWrites(self.rng.u32(1..if self.real { 3 } else { 9 })),
            13 => Op::KillSession,
            14 | 15 => Op::Kill,
            16..19 => Op::KillAfterWrites(self.rng.u32(..30)),
            19..24 => Op::PowerCut(self.rng.u32(..30)),
            _ => Op::Drain(ms),
        });
        // What a caller does between a restart and continuing is where decisions get undone.
        for _ in 0..self.rng.u8(..3) * u8::from(reopens) {
            let op = self.call();
            self.ops.push(op);
        }
        if reopens && self.rng.u8(..4) > 0 {
            self.ops.push(Op::Continue);
        }
    }
}
