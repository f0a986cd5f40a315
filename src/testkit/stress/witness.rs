//! What really happens in a scenario, as its model and its tools see it.
//!
//! Nothing here comes from the supervisor's own account.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{StressReport, ledger::Ledger};
use crate::{Message, Place, SubagentId};

/// Watches one scenario, through all its sessions and supervisors.
pub struct Witness {
    evidence: Mutex<Evidence>,
    /// The most subagents that may work at once in one session, and in all.
    slots: (usize, usize),
}

#[derive(Default)]
pub struct Evidence {
    /// By its prompt, each fork that has yet to ask: what its parent was last sent, with the system
    /// prompt if the two must share that.
    pub forks: BTreeMap<String, (Vec<Arc<Message>>, Option<String>)>,
    /// Broken invariants, by number. 0 is none of them.
    pub violations: Vec<(u8, String)>,
    /// The counts so far.
    pub report: StressReport,
    pub sessions: [Ledger; 2],
    /// For each call, how many more times the model has asked for it than it has run.
    pub unrun: BTreeMap<(String, String), i64>,
    /// The arguments of the calls that the caller has approved.
    pub approved: BTreeSet<String>,
    /// Those whose removal somebody has asked for or made possible, by session.
    pub doomed: BTreeSet<(usize, SubagentId)>,
    /// The steering messages that a model has been sent, which a summary may replace later.
    pub steers_sent: BTreeSet<String>,
    /// Background jobs that `bash` has started.
    pub processes: Vec<(Place, Process)>,
    /// The requests and tool calls that are at work.
    open: BTreeMap<u64, Place>,
    begun: u64,
}

/// A request or tool call, at work until this is dropped.
pub struct AtWork(Arc<Witness>, u64);

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.evidence().open.remove(&self.1);
    }
}

/// The names of a scenario's sessions.
pub const SESSIONS: [&str; 2] = ["first", "second"];

pub fn session_of(place: &Place) -> usize {
    usize::from(place.session.as_str() == SESSIONS[1])
}

impl Witness {
    pub fn new(slots: (usize, usize)) -> Arc<Self> {
        Arc::new(Self {
            evidence: Mutex::default(),
            slots,
        })
    }

    pub fn evidence(&self) -> MutexGuard<'_, Evidence> {
        self.evidence.lock()
    }

    pub fn violation(&self, invariant: u8, message: String) {
        self.evidence().violations.push((invariant, message));
    }

    /// A request or tool call begins, for `job` if that is known.
    pub fn begin(self: &Arc<Self>, place: &Place, job: Option<u32>) -> AtWork {
        let (evidence, session) = (&mut *self.evidence(), session_of(place));
        evidence.begun += 1;
        evidence.open.insert(evidence.begun, place.clone());
        let working = evidence
            .open
            .values()
            .filter(|it| it.subagent != SubagentId::MAIN);
        let working = BTreeSet::from_iter(working.map(|it| (session_of(it), it.subagent)));
        let here = working
            .iter()
            .filter(|(other, _)| *other == session)
            .count();
        if here > self.slots.0 || working.len() > self.slots.1 {
            let message = format!("{working:?} work at once, on {:?} slots", self.slots);
            evidence.violations.push((2, message));
        }
        if let Some(number) = job
            && let Some(job) = evidence.sessions[session].job(number)
            && let Some(is_final) = job.ended
        {
            let message = format!("{} works for job {number}, which had ended", place.subagent);
            evidence
                .violations
                .push((if is_final { 11 } else { 4 }, message));
        }
        AtWork(self.clone(), evidence.begun)
    }

    /// Somebody for whom `matters` holds, and who has a request, tool call or process at work.
    pub fn at_work(&self, matters: impl Fn(&Place) -> bool) -> Option<SubagentId> {
        let evidence = self.evidence();
        let open = evidence.open.values().find(|place| matters(place));
        let running = (evidence.processes.iter())
            .find(|(place, process)| matters(place) && process.is_running());
        open.or(running.map(|(place, _)| place))
            .map(|place| place.subagent)
    }
}

/// A background job, known also by when it started, since a long test gives out each id many times.
pub struct Process(u32, Option<u64>);

impl Process {
    pub fn new(id: u32) -> Self {
        Self(id, started_at(id))
    }

    /// Where there is no `/proc`, processes go unchecked.
    fn is_running(&self) -> bool {
        // One that is exiting has no command line any more.
        let has_command =
            std::fs::read(format!("/proc/{}/cmdline", self.0)).is_ok_and(|it| !it.is_empty());
        has_command && self.1.is_some() && self.1 == started_at(self.0)
    }
}

fn started_at(id: u32) -> Option<u64> {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    stat.rsplit(')')
        .next()?
        .split_whitespace()
        .nth(19)?
        .parse()
        .ok()
}
