//! What really happens in a scenario, as its model and its tools see it.
//!
//! Nothing here comes from the supervisor's own account.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    Place, SubagentId, ToolContext, ToolDefinition,
    tools::{Tool, ToolFuture},
};

/// What holds across all the times that a scenario's session is opened.
#[derive(Default)]
pub struct Evidence {
    /// Broken invariants, by number. 0 is none of the ten.
    pub violations: Vec<(u8, String)>,
    pub faults: u64,
    /// For each call, how many more times the model has asked for it than it has run.
    pub unrun: BTreeMap<(String, String), i64>,
    /// Those whose removal somebody has asked for.
    pub doomed: BTreeSet<SubagentId>,
    /// The steering messages that a model has been sent, which a summary may replace later.
    pub steers_sent: BTreeSet<String>,
    /// Background jobs that `bash` has started.
    pub processes: Vec<(Place, u32)>,
}

/// Watches one opening of the session.
pub struct Witness {
    pub evidence: Arc<Mutex<Evidence>>,
    slots: usize,
    pub seen: Mutex<Seen>,
}

#[derive(Default)]
pub struct Seen {
    next: u64,
    /// The requests and tool calls that are at work.
    open: BTreeMap<u64, Place>,
    /// Top-level subagents that the caller knows to have ended.
    pub ended: BTreeSet<SubagentId>,
    pub replies: BTreeMap<(SubagentId, u32), Replies>,
}

#[derive(Default)]
pub struct Replies {
    /// The latest request ended in a whole reply without tool calls.
    pub finished: bool,
    /// The texts of whole replies.
    pub texts: Vec<String>,
}

/// A request or tool call, at work until this is dropped.
pub struct AtWork(Arc<Witness>, u64);

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.seen.lock().open.remove(&self.1);
    }
}

impl Witness {
    pub fn new(evidence: Arc<Mutex<Evidence>>, slots: usize) -> Arc<Self> {
        Arc::new(Self {
            evidence,
            slots,
            seen: Mutex::default(),
        })
    }

    pub fn violation(&self, invariant: u8, message: String) {
        self.evidence.lock().violations.push((invariant, message));
    }

    pub fn begin(self: &Arc<Self>, place: &Place) -> AtWork {
        let mut seen = self.seen.lock();
        seen.next += 1;
        let token = seen.next;
        seen.open.insert(token, place.clone());
        let working: BTreeSet<_> = seen.open.values().map(|place| place.subagent).collect();
        let top = place.ancestors.first().unwrap_or(&place.subagent);
        let too_late = seen.ended.contains(top);
        drop(seen);
        if working.len() > self.slots {
            self.violation(
                2,
                format!("{working:?} work at once, on {} slots", self.slots),
            );
        }
        if too_late {
            self.violation(
                4,
                format!("{} began work after {top} had ended", place.subagent),
            );
        }
        AtWork(self.clone(), token)
    }

    /// Somebody for whom `matters` holds, and who has a request, tool call or process at work.
    pub fn at_work(&self, matters: impl Fn(&Place) -> bool) -> Option<SubagentId> {
        let open = self
            .seen
            .lock()
            .open
            .values()
            .find(|place| matters(place))
            .map(|place| place.subagent);
        let evidence = self.evidence.lock();
        let running = evidence
            .processes
            .iter()
            .find(|(place, pid)| matters(place) && is_running(*pid));
        open.or(running.map(|(place, _)| place.subagent))
    }

    pub fn watch(self: &Arc<Self>, tool: Arc<dyn Tool>) -> impl Tool + use<> {
        Watched {
            tool,
            witness: self.clone(),
        }
    }
}

/// Where there is no `/proc`, processes go unchecked.
fn is_running(pid: u32) -> bool {
    // A zombie has no command line, and a later process with the same id has another.
    std::fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|command| command == b"sleep\x00613\x00")
}

/// The command with which the model leaves a job behind, and tells its id.
pub const BACKGROUND_JOB: &str = "sleep 613 & echo $!";
/// A tool that exists and is never granted.
pub const FORBIDDEN: &str = "forbidden";

struct Watched {
    tool: Arc<dyn Tool>,
    witness: Arc<Witness>,
}

impl Tool for Watched {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.tool.definition()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        Box::pin(async move {
            let witness = &self.witness;
            let name = self.definition().name.clone();
            let place = cx.place().clone();
            let _at_work = witness.begin(&place);
            let unrun = *witness
                .evidence
                .lock()
                .unrun
                .entry((name.clone(), arguments.into()))
                .and_modify(|n| *n -= 1)
                .or_insert(-1);
            if unrun < 0 {
                witness.violation(
                    10,
                    format!("{} ran {name} {arguments} once too often", place.subagent),
                );
            }
            if name == FORBIDDEN {
                witness.violation(
                    9,
                    format!("{} ran a tool that was not granted", place.subagent),
                );
            }
            let result = self.tool.call(cx, arguments).await;
            if let (true, Ok(output)) = (arguments.contains(BACKGROUND_JOB), &result) {
                witness
                    .evidence
                    .lock()
                    .processes
                    .extend(output.trim().parse().ok().map(|pid| (place, pid)));
            }
            result
        })
    }
}
