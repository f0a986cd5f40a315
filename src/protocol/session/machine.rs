//! The state of a session's machine, and the small steps that all its parts take.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
    sync::Arc,
};

use super::{
    askers::Askers,
    command::{CallId, Reply, Seen},
    commits::{Commits, IfUnwritten},
    effect::Effect,
    joins::Joins,
    lifecycle::Lifecycle,
    phase::WorkPhase,
    progress::{Directive, Progress},
    queue::Queue,
    receipts::Unconfirmed,
    slots::Slots,
    timers::Timers,
};
use crate::protocol::{
    Bound, Bounds, Caller, Code, Content, Entry, Generation, History, KeptReport, LogEntry,
    PREVIEW_BYTES, Place, QuestionId, Record, RestartPolicy, Result, Rules, RunId, SessionId,
    SubagentId, Timestamp, Transcript, Tree, hash_key,
};

/// What a session is opened with. Only the limits in `bounds` change while it is open.
#[derive(Clone)]
pub struct Settings {
    pub session: SessionId,
    pub bounds: Arc<Bounds>,
    /// The bounds that continued work takes from the session, and not from what it had.
    pub lifted: Vec<Bound>,
    /// The workspace, if there is one and the journal can name it.
    pub workspace: Option<PathBuf>,
    /// Where top-level subagents work.
    pub cwd: PathBuf,
    pub restart: RestartPolicy,
    pub key_lifetime_ms: u64,
    /// The folder in which each run has one of its own, if the store has that.
    pub run_folders: Option<PathBuf>,
    /// The largest history that the store keeps.
    pub max_history_bytes: Option<usize>,
    /// The store keeps a run for as long as a fork refers to it.
    pub shares_runs: bool,
    /// The host answers questions and approvals, so those wait for it however long that takes.
    pub is_attended: bool,
}

pub struct Machine {
    pub(super) settings: Settings,
    pub(super) now: Timestamp,
    pub(super) tree: Tree,
    pub(super) active: BTreeMap<SubagentId, Box<Active>>,
    pub(super) slots: Slots,
    pub(super) joins: Joins,
    pub(super) askers: Askers,
    pub(super) has_approver: bool,
    pub(super) queue: Queue,
    pub(super) unconfirmed: Unconfirmed,
    /// The snapshots whose callers are still reading runs, and the runs that wait for them to be released.
    pub(super) snapshot_readers: (BTreeSet<CallId>, Vec<RunId>),
    pub(super) timers: Timers,
    pub(super) commits: Commits,
    pub(super) lifecycle: Lifecycle,
    /// The host has asked to continue all that was cut off.
    pub(super) has_continued: bool,
    /// How many facts of the next batch have taken effect.
    pub(super) facts_handled: usize,
    /// Nothing more follows from the last input.
    pub(super) is_settled: bool,
    pub(super) effects: VecDeque<Effect>,
}

/// What a session holds for a generation while that is active, besides its record.
pub(super) struct Active {
    pub phase: WorkPhase,
    /// Steps of its worker that wait for a slot.
    pub parked: Vec<(Option<CallId>, Progress)>,
    /// Its whole prompt and output. Hibernating lets go of long ones, which the store has.
    pub task: Option<Arc<str>>,
    pub output: Option<Arc<str>>,
    /// The images and documents of the steering messages that wait.
    pub attached: Vec<Content>,
    /// The history that comes before its own log.
    pub after: History,
    /// How many entries its own log has.
    pub entries: usize,
    pub history_bytes: usize,
    /// For a fork: kept so that later forks from the same point can share its messages.
    pub _inherited: Option<Arc<Transcript>>,
    /// The runs that its record needed before this generation.
    pub earlier_runs: Vec<RunId>,
    /// A turn has been counted and has no reply yet. After a crash it is asked again, not counted again.
    pub is_asking: bool,
    /// Counts all its turns, also those in which its worker asks no model.
    pub turns_begun: u32,
    pub next_call: u32,
    /// What each call's result will show the model, to be recorded along with that result.
    pub shown: Vec<(u32, Shown)>,
    pub last_tools: VecDeque<String>,
    /// The pause before its worker restarts.
    pub backoff_ms: u64,
    /// It has made or opened its worktree, and has not closed it.
    pub has_worktree: bool,
    /// It has an actor, or one is being started.
    pub has_actor: bool,
    /// Its next worker takes over from one that has hibernated.
    pub has_hibernated: bool,
    /// The questions that its model has been shown, and so needs no note of.
    pub questions_seen: BTreeSet<QuestionId>,
}

/// An end that a reply shows its caller.
pub(super) enum Shown {
    /// With its result, which sets the receipt.
    Result(RunId),
    /// Only its state, which spares the notice.
    State(RunId),
}

impl Machine {
    pub(super) fn rules(&mut self) -> Rules<'_> {
        Rules {
            tree: &mut self.tree,
            limits: &self.settings.bounds.limits,
            now: self.now,
            facts: &mut self.commits.next.facts,
        }
    }

    /// The entry of a subagent that is known to be active.
    pub(super) fn active(&mut self, id: SubagentId) -> &mut Active {
        self.active.get_mut(&id).expect("the generation is active")
    }

    /// The record of a subagent that is known to have one, as every active one does.
    pub(super) fn record(&self, id: SubagentId) -> &Arc<Record> {
        self.tree.get(id).expect("it is on record")
    }

    pub(super) fn latest(&self, id: SubagentId) -> &Generation {
        &self.record(id).latest
    }

    /// The entry of the generation that makes a call, unless that is outside the tree or has ended.
    pub(super) fn active_caller(&mut self, caller: Caller) -> Option<&mut Active> {
        let latest = &self.tree.get(caller.id)?.latest;
        let active = self.active.get_mut(&caller.id)?;
        (caller.generation == Some(latest.number)).then_some(active)
    }

    /// Whether the generation that makes a call may still start things.
    pub(super) fn goes_on(&self, caller: Caller) -> bool {
        let latest = self.tree.get(caller.id).map(|it| &it.latest);
        latest.is_some_and(|it| caller.generation == Some(it.number) && it.goes_on())
    }

    pub(super) fn seen(&self, record: &Arc<Record>) -> Seen {
        let output = self.active.get(&record.id).and_then(|it| it.output.clone());
        Seen {
            record: record.clone(),
            depth: self.tree.lineage(record.id).count(),
            output: output.or_else(|| self.commits.uncommitted_output(&record.latest.run)),
            question: self.tree.questions.passing(record.id).next().cloned(),
        }
    }

    /// `id` and the subagents above it, unless it has been removed.
    pub fn lineage(&self, id: SubagentId) -> Option<Vec<SubagentId>> {
        self.tree.get(id).map(|_| self.tree.lineage(id).collect())
    }

    pub(super) fn place(&self, record: &Record) -> Place {
        let mut ancestors = Vec::from_iter(self.tree.lineage(record.parent));
        ancestors.reverse();
        Place {
            session: self.settings.session.clone(),
            subagent: record.id,
            ancestors,
            agent: record.setup.agent.clone(),
            generation: record.latest.number,
            context: record.setup.context.clone(),
        }
    }

    /// Gives out `effect` once all changes so far are committed (S2).
    pub(super) fn after_commit(&mut self, effect: Effect, if_unwritten: IfUnwritten) {
        self.effects.extend(self.commits.hold(effect, if_unwritten));
    }

    /// Replies at once, for what nobody outside is shown yet.
    pub(super) fn reply(&mut self, call: CallId, reply: Result<Reply>) {
        self.effects.push_back(Effect::Reply(call, reply));
    }

    pub(super) fn direct(&mut self, call: Option<CallId>, directive: Directive) {
        self.effects
            .extend(call.map(|call| Effect::Direct(call, Ok(directive))));
    }

    pub(super) fn direct_after_commit(&mut self, call: Option<CallId>, directive: Directive) {
        if let Some(call) = call {
            self.after_commit(Effect::Direct(call, Ok(directive)), IfUnwritten::Fail);
        }
    }

    /// Tells a worker that its generation is ending, so that its step is not taken.
    pub(super) fn refuse(&mut self, call: Option<CallId>) {
        let ending = || Err(Code::Closed.with("its own work is ending"));
        self.effects
            .extend(call.map(|call| Effect::Direct(call, ending())));
    }

    /// Adds to the log of an active generation.
    pub(super) fn append(&mut self, id: SubagentId, mut entry: Entry) {
        let active = self.active.get_mut(&id).expect("the generation is active");
        if let Entry::Checkpoint(whole) = &mut entry {
            // A worker's copy of the history knows nothing of what waits.
            whole.attached.clone_from(&active.attached);
            (active.after, active.history_bytes) = Default::default();
        }
        active.entries += 1;
        active.history_bytes += entry.bytes();
        let run = &self.tree.get(id).expect("it is on record").latest.run;
        self.commits
            .next
            .run(run)
            .entries
            .push((self.now, LogEntry(entry)));
    }

    /// Makes `text` the output of an active generation, unless it is blank.
    pub(super) fn say(&mut self, id: SubagentId, text: Arc<str>, is_repeat: bool) {
        if !self.rules().say(id, &text, is_repeat) {
            return;
        }
        // The fact holds a short output whole. A long one must outlive a crash too.
        if text.len() > PREVIEW_BYTES {
            let run = self.latest(id).run.clone();
            self.commits.next.run(&run).output = Some(text.clone());
        }
        self.active(id).output = Some(text);
    }

    /// Lets go of records that have been removed, except for the reports of their keys.
    pub(super) fn forget(&mut self, removed: &[Arc<Record>]) {
        for record in removed {
            self.keep_report(record);
            self.release(record.own_runs().cloned());
        }
    }

    /// `record` has just given up its key, if it had one.
    pub(super) fn keep_report(&mut self, record: &Arc<Record>) {
        if let Some(key) = &record.key {
            let (record, output) = (record.clone(), None);
            (self.commits.next.reports).insert(hash_key(key), Some(KeptReport { record, output }));
        }
    }

    /// Tells the store that no record refers to `runs` any more.
    pub(super) fn release(&mut self, runs: impl IntoIterator<Item = RunId>) {
        let (readers, waiting) = &mut self.snapshot_readers;
        waiting.extend(runs);
        if readers.is_empty() {
            self.commits.next.released.append(waiting);
        }
    }
}
