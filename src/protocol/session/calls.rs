//! What each [`Command`] does, and when its reply may go out.

use std::sync::Arc;

use super::{
    command::{
        Call, CallId, Command, Inspected, Join, Listing, Patience, Precedent, Precedents, Reply,
        Seen,
    },
    commits::IfUnwritten,
    effect::Effect,
    joins::PendingJoin,
    lifecycle::{Stage, closed},
    machine::{Machine, Shown},
    queue::QueuedSpawn,
};
use crate::protocol::{
    Access, Caller, Code, Content, Entry, Error, KnownKey, Media, Party, Record, Result, Snapshot,
    SubagentId, WaitFor,
};

const MAIN: SubagentId = SubagentId::MAIN;

impl Machine {
    pub(super) fn command(
        &mut self,
        Call {
            id: call,
            caller,
            tool_call,
            command,
        }: Call,
    ) {
        match command {
            Command::Spawn(spawn) if spawn.join.is_some() => {
                self.spawn_and_join(QueuedSpawn {
                    call,
                    caller,
                    tool_call,
                    spawn,
                });
            }
            Command::Spawn(spawn) => self.change(call, |it| it.spawn(caller, *spawn)),
            Command::Resume(id, work) => {
                self.change(call, |it| it.resume(caller, id, *work).map(Reply::One))
            }
            Command::Prompt(keyed, work) => self.change(call, |it| it.prompt(caller, keyed, *work)),
            Command::Continue(works) => {
                self.change(call, |it| Ok(Reply::Each(it.continue_all(caller, works))))
            }
            Command::Steer(id, message, media) => {
                self.change(call, |it| it.steer(caller, id, &message, media))
            }
            Command::Remove(id) => self.change(call, |it| it.remove(caller, id)),
            Command::TakeNotices => self.change(call, |it| Ok(it.take_notices(call, caller))),
            Command::Ask(ask) => self.ask(call, caller, tool_call, *ask),
            Command::Answer(id, answer) => self.change(call, |it| {
                it.rules().answer(id, answer).map(|()| Reply::Done)
            }),
            Command::Questions => self.view(call, Ok(Reply::Questions(self.questions()))),
            Command::AwaitSteer => self.begin_join(
                call,
                PendingJoin::endless(caller),
                tool_call,
                Patience::default(),
            ),
            Command::Snapshot => self.change(call, |it| Ok(it.snapshot(call))),

            Command::Cancel(_) if self.is_suspended(caller.id) => {
                self.reply(call, Err(closed(&self.settings.session)))
            }
            Command::Cancel(ids) => self.cancel(call, caller, ids),
            Command::Join(Join {
                ids,
                wait_for,
                patience,
            }) => {
                let ids =
                    ids.unwrap_or_else(|| self.tree.uncollected(caller).map(|it| it.id).collect());
                let join = self.bind_join(caller, &ids, Access::Own, wait_for);
                self.begin_join(call, join, tool_call, patience);
            }
            Command::Collect(runs) => {
                self.commits.next.facts.reserve(runs.len());
                for run in runs {
                    self.show(call, caller, tool_call, Shown::Result(run));
                }
                self.view(call, Ok(Reply::Collected(true)));
            }

            Command::Look(id) => self.view(call, self.look(caller, id).map(Reply::One)),
            Command::Inspect(id) => {
                let inspected = self.inspect(call, caller, tool_call, id);
                self.view(call, inspected);
            }
            Command::List(listing) => self.view(call, self.list(caller, listing)),
            Command::Precedents(which) => match self.precedents(caller, which) {
                Ok(none) if none.is_empty() => self.reply(call, Ok(Reply::Precedents(none))),
                found => self.view(call, found.map(Reply::Precedents)),
            },
            Command::ForkPoint => {
                let own = self
                    .tree
                    .get(caller.id)
                    .filter(|it| !it.setup.is_function());
                self.view(call, Ok(self.fork_point(own)));
            }
            Command::Conversation(id) => {
                let record = self.tree.find(caller, id, Access::Look);
                self.view(call, record.map(|it| self.fork_point(Some(it))));
            }
            Command::Usage => self.view(call, Ok(Reply::Usage(self.tree.usage()))),

            Command::Restore(snapshot) => {
                if let Err(error) = self.begin_restore(call, snapshot) {
                    self.reply(call, Err(error));
                }
            }
            Command::Stop => {
                self.rules().shut_down("its session was stopped");
                self.reply(call, Ok(Reply::Done));
            }
            Command::Expire => {
                self.rules().expire();
                self.reply(call, Ok(Reply::Done));
            }
        }
    }

    /// Makes a change, unless the store keeps failing, and replies once that is committed (S2).
    fn change(&mut self, call: CallId, change: impl FnOnce(&mut Self) -> Result<Reply>) {
        let reply = match self.commits.fault() {
            Some(fault) => Err(fault.clone()),
            None if self.lifecycle.stage == Stage::Committing => {
                Err(closed(&self.settings.session))
            }
            None => change(self),
        };
        self.after_commit(Effect::Reply(call, reply), IfUnwritten::Fail);
    }

    /// Replies once all that the reply may show is committed (S2).
    fn view(&mut self, call: CallId, reply: Result<Reply>) {
        self.after_commit(Effect::Reply(call, reply), IfUnwritten::Show);
    }

    /// A call is over. What it took is put back, unless its caller has confirmed that it has the reply.
    pub(super) fn settle_call(&mut self, call: CallId, is_confirmed: bool) {
        for ((id, generation, party), taken) in self.unconfirmed.settle(call, is_confirmed) {
            self.rules()
                .unsee(id, generation, party, taken.receipt, taken.notices());
        }
        if self.snapshot_readers.0.remove(&call) {
            self.release([]);
        }
        if is_confirmed {
            return;
        }
        for (caller, child) in self.joins.to_cancel_with(call) {
            if self.gives_up_what_it_drops(caller) {
                self.rules().discard(caller, child);
            }
        }
        self.abandon_question(call);
        self.answer_join(call, false);
        self.refuse_queued(call, "the call was abandoned");
    }

    fn look(&self, caller: Caller, id: SubagentId) -> Result<Seen> {
        Ok(self.seen(self.tree.find(caller, id, Access::Look)?))
    }

    fn fork_point(&self, record: Option<&Arc<Record>>) -> Reply {
        let point = record.map(|record| {
            let history = self.active.get(&record.id).map_or_else(
                || record.history.clone(),
                |active| {
                    let mut history = active.after.clone();
                    history.push_part(&record.latest.run, Some(active.entries));
                    history
                },
            );
            Box::new((history, record.setup.clone()))
        });
        Reply::ForkPoint(point.filter(|point| point.0.exists()))
    }

    fn list(&self, caller: Caller, listing: Listing) -> Result<Reply> {
        let seen = |record| self.seen(record);
        let listed = match listing {
            Listing::Children => self.tree.children(caller.id).map(seen).collect(),
            Listing::Subtree => self.tree.descendants(caller.id).map(seen).collect(),
            Listing::All => self.tree.all().map(seen).collect(),
            Listing::WorkOf(id) => {
                let top = self.tree.find(caller, id, Access::Look)?;
                let beneath = self
                    .tree
                    .descendants(id)
                    .filter(|it| id != MAIN || it.latest.payer == MAIN);
                [top].into_iter().chain(beneath).map(seen).collect()
            }
            Listing::None => Vec::new(),
        };
        Ok(Reply::Many(self.tree.seq(), listed))
    }

    fn steer(
        &mut self,
        caller: Caller,
        id: SubagentId,
        message: &str,
        media: Vec<Media>,
    ) -> Result<Reply> {
        self.accepts(caller)?;
        if !media.is_empty() {
            let Seen {
                record, question, ..
            } = self.look(caller, id)?;
            if question.is_some() || record.setup.is_function() {
                let why = "an answer, and a message for a function, can only be text";
                return Err(Code::InvalidRequest.with(why));
            }
        }
        self.rules().steer(caller, id, message)?;
        if !media.is_empty() {
            let content = Content::compose(media, "".into());
            self.active(id).attached.push(content.clone());
            self.append(id, Entry::Attached(content));
        }
        self.look(caller, id).map(Reply::One)
    }

    fn cancel(&mut self, call: CallId, caller: Caller, mut ids: Vec<SubagentId>) {
        let named = ids.len();
        self.commits.next.facts.reserve(named);
        for &id in &ids {
            // The join refuses the same ones, each in its place.
            let _ = self.rules().cancel(caller, id);
        }
        // A main agent that has ended may have children that were continued without it.
        if ids.contains(&MAIN) && caller.party == Party::User {
            ids.extend(self.tree.dependents(MAIN).map(|child| child.id));
        }
        let mut join = self.bind_join(caller, &ids, Access::Cancel, WaitFor::All);
        join.named = named;
        self.begin_join(call, join, None, Patience::default());
    }

    fn remove(&mut self, caller: Caller, id: SubagentId) -> Result<Reply> {
        let seen = self.look(caller, id)?;
        let removed = self.rules().remove(caller, id)?;
        self.forget(&removed);
        Ok(Reply::Removed(
            seen,
            removed.iter().map(|it| it.id).collect(),
        ))
    }

    fn take_notices(&mut self, call: CallId, caller: Caller) -> Reply {
        let notices = self.rules().take_notices(caller, true);
        for notice in &notices {
            let subject = (notice.subagent_id, notice.generation, caller.party);
            self.unconfirmed.hold(call, subject, false, [notice.kind]);
        }
        Reply::Notices(notices)
    }

    fn snapshot(&mut self, call: CallId) -> Reply {
        self.snapshot_readers.0.insert(call);
        Reply::Snapshot(Snapshot::new(self.tree.portable(), Default::default()).into())
    }

    /// A call is about to show its caller an end. For a tool call that counts along with the call's
    /// result, and for any other at once, unless it is then abandoned.
    fn show(&mut self, call: CallId, caller: Caller, tool_call: Option<u32>, shown: Shown) {
        if let Some(number) = tool_call {
            if let Some(own) = self.active_caller(caller) {
                own.shown.push((number, shown));
            }
            return;
        }
        let (Shown::Result(run) | Shown::State(run)) = &shown;
        let collects = matches!(shown, Shown::Result(_));
        let record = self
            .tree
            .get(run.subagent)
            .filter(|it| it.latest.run == *run);
        if let Some(record) = record.filter(|it| collects || it.parent == caller.id) {
            self.unconfirmed
                .hold_end(call, record, caller.party, collects);
        }
        self.note_shown(caller, shown);
    }

    fn inspect(
        &mut self,
        call: CallId,
        caller: Caller,
        tool_call: Option<u32>,
        id: SubagentId,
    ) -> Result<Reply> {
        let (seen, limits) = (self.look(caller, id)?, self.settings.bounds.limits);
        let record = &seen.record;
        let last_tools = match self.active.get(&id) {
            Some(active) => active.last_tools.iter().cloned().collect(),
            None => {
                self.show(
                    call,
                    caller,
                    tool_call,
                    Shown::State(record.latest.run.clone()),
                );
                Vec::from_iter(record.latest.last_tool.as_deref().map(String::from))
            }
        };
        Ok(Reply::Inspected(Box::new(Inspected {
            cwd: self.tree.cwd(id, &self.settings.cwd),
            timeout_ms: record.timeout_ms(&limits),
            max_turns: record.max_turns(&limits),
            last_tools,
            seen,
        })))
    }

    fn precedents(&mut self, caller: Caller, which: Precedents) -> Result<Vec<Precedent>> {
        self.has_continued |= which == Precedents::CutOff;
        let (tree, main) = (&self.tree, self.tree.get(MAIN));
        let precedent = |record: &Arc<Record>, keeps_bounds: bool| {
            let (now, lifted) = (&self.settings.bounds, &self.settings.lifted);
            let kept = keeps_bounds.then(|| tree.bounds_before(record, now).continued(now, lifted));
            let cannot_go_on =
                |it: Error| it.code.with(format!("{} cannot go on: {it}", record.id));
            let ceiling = kept
                .transpose()
                .map(|it| it.map(Arc::new))
                .map_err(cannot_go_on);
            Precedent {
                record: record.clone(),
                ceiling,
            }
        };
        let payer = match which {
            Precedents::OfResume(id) => {
                return Ok(vec![precedent(tree.resumable(caller, id)?, false)]);
            }
            // Where the rest of the tree has been continued, a prompt is how the main agent goes on.
            Precedents::OfPrompt => {
                let goes_on = |main: &Record| self.has_continued && main.latest.is_cut_off();
                return Ok(Vec::from_iter(
                    main.map(|main| precedent(main, goes_on(main))),
                ));
            }
            Precedents::CutOff => {
                // The main agent's children work in its folder or worktree, which only it can set up.
                let can_go_alone = |it: &&Arc<Record>| {
                    it.latest.payer != MAIN
                        || it.id != MAIN && main.is_none_or(|main| !main.setup.has_own_folder())
                };
                return Ok(tree
                    .cut_off()
                    .filter(can_go_alone)
                    .map(|it| precedent(it, true))
                    .collect());
            }
            Precedents::CutOffMain => main,
            Precedents::CutOffKey(keyed) => match tree.keys.find(&keyed) {
                Ok(Some(KnownKey::OnRecord(id))) => tree.get(id),
                _ => None,
            },
        };
        let payer = payer.filter(|it| it.latest.is_cut_off() && it.history.exists());
        let work = payer
            .into_iter()
            .flat_map(|payer| tree.cut_off().filter(|it| it.latest.payer == payer.id));
        Ok(work.map(|it| precedent(it, true)).collect())
    }
}
