//! Decisions about what callers ask for.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use uuid::Uuid;

use super::{Record, Rules, Tree};
use crate::protocol::{
    Awaited, Bounds, Caller, Code, CompletionNotify, Detail, EventKind, History, Keyed, Limits,
    Notice, NoticeKind, Outcome, Party, Reason, Result, RunId, SUBAGENT_TOOL, SessionId, Setup,
    Start, Status, SubagentId, Terms, check_prompt,
    text::{excerpt, head, some_of},
};

const MAX_PENDING_STEERS: usize = 32;
/// A record keeps this much of its prompt. The whole is in the history.
const PROMPT_PREVIEW_BYTES: usize = 400;

/// How far down the tree an action reaches.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The caller's whole subtree.
    Look,
    /// Its direct children.
    Own,
    /// Its direct children; for the user, everything.
    Cancel,
}

/// What every new generation brings along.
pub struct Followup<'a> {
    pub session: &'a SessionId,
    pub run: Uuid,
    pub prompt: &'a str,
    pub setup: Arc<Setup>,
    /// The workspace, if it has changed.
    pub workspace: Option<PathBuf>,
    /// The session's bounds, if they have changed.
    pub bounds: Option<Arc<Bounds>>,
    pub ceiling: Option<Arc<Bounds>>,
    pub keyed: Option<Keyed>,
}

pub struct NewSubagent<'a> {
    pub label: &'a str,
    /// A limit on records below the session's.
    pub max_records: usize,
    pub awaited: Option<Awaited>,
    pub skips_parent: bool,
    pub step: Option<Arc<str>>,
    pub inherited: Option<History>,
    pub first: Followup<'a>,
}

impl Followup<'_> {
    fn start(
        self,
        subagent: SubagentId,
        initiated_by: Party,
        payer: SubagentId,
    ) -> (Box<Start>, Terms) {
        let start = Box::new(Start {
            run: RunId {
                session: self.session.clone(),
                subagent,
                run: self.run,
            },
            initiated_by,
            payer,
            prompt: excerpt(self.prompt, PROMPT_PREVIEW_BYTES).into(),
            setup: self.setup,
            workspace: self.workspace,
        });
        let terms = Terms {
            keyed: self.keyed,
            bounds: self.bounds,
            ceiling: self.ceiling,
            ..Terms::default()
        };
        (start, terms)
    }
}

impl Tree {
    /// The record of `id`, if `caller` may have this `access` to it.
    pub fn find(&self, caller: Caller, id: SubagentId, access: Access) -> Result<&Arc<Record>> {
        let user = caller.party == Party::User;
        let beneath = match (id, caller.id) {
            (SubagentId::MAIN, _) => user,
            (_, SubagentId::MAIN) => true,
            _ => self.lineage(id).skip(1).any(|above| above == caller.id),
        };
        let Some(record) = self.get(id).filter(|_| beneath) else {
            let usable = some_of(self.children.under(caller.id));
            let message = format!("not one of your subagents; the ids that you can use: {usable}");
            return Err(Code::NotFound.with(message));
        };
        if record.parent == caller.id || access == Access::Look || access == Access::Cancel && user
        {
            return Ok(record);
        }
        let parent = record.parent;
        Err(Code::NotOwner.with(format!(
            "{id} belongs to {parent}: you can inspect it or read its result, or ask {parent}"
        )))
    }

    /// The record of `id`, if `caller` may resume it now.
    pub fn resumable(&self, caller: Caller, id: SubagentId) -> Result<&Arc<Record>> {
        let record = self.find(caller, id, Access::Own)?;
        let by = record.latest.initiated_by;
        if !record.latest.has_ended() {
            Err(Code::Active.with(format!("{id} is still at work: steer it, or join it first")))
        } else if record.setup.needs_main_agent && caller.generation.is_none() {
            let message = format!(
                "{id} works in the main agent's own folder: ask the main agent to resume it"
            );
            Err(Code::NotOwner.with(message))
        } else if let Err(gone) = record.require_history() {
            Err(gone)
        } else if !record.latest.receipts.contains(&by) {
            let who = if by == caller.party {
                "you"
            } else {
                &format!("the {by}")
            };
            let message = format!("{who} began the latest work of {id} and must join it first");
            Err(Code::NotCollected.with(message))
        } else {
            Ok(record)
        }
    }

    /// The children that a join of `caller` is for when it names none.
    pub fn uncollected(&self, caller: Caller) -> impl Iterator<Item = &Arc<Record>> {
        // The main agent takes what the user's work came to, but waits only for its own.
        let is_for_caller = move |child: &Record| {
            let is_users = child.latest.initiated_by == Party::User && child.latest.has_ended();
            caller.generation.is_none() || child.is_followed() || is_users
        };
        (self.children(caller.id))
            .filter(move |child| !child.collected_by(caller) && is_for_caller(child))
    }

    /// Those whose work a crash or a shutdown cut off, parents first.
    pub fn cut_off(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records().filter(|record| record.latest.is_cut_off())
    }

    /// What `record` had when it was cut off. The first archives say only where it worked and what
    /// it was refused, so for those the rest is taken from the session as it is `now`.
    pub fn bounds_before(&self, record: &Record, now: &Bounds) -> Arc<Bounds> {
        record.latest.ceiling.clone().unwrap_or_else(|| {
            let mut had = now.clone();
            had.tools
                .retain(|tool| !record.setup.withheld_tools.contains(tool));
            if let Some((folders, workspace)) = had.folders.as_mut().zip(self.workspace.clone()) {
                folders.root = Some(workspace);
            }
            had.into()
        })
    }

    /// The children of `parent` that this call has started.
    pub fn awaited_by(
        &self,
        parent: SubagentId,
        call: &Awaited,
    ) -> impl Iterator<Item = &Arc<Record>> {
        (self.children(parent)).filter(move |child| child.latest.awaited.as_ref() == Some(call))
    }

    /// The active children of `parent` that a call has started in order to wait for them.
    pub fn awaited_children(&self, parent: SubagentId) -> impl Iterator<Item = &Arc<Record>> {
        self.awaited
            .under(parent)
            .map(|child| &self.records[&child])
    }

    /// The oldest records whose removal leaves room for one more under `max_records`, or as an
    /// error all that may be removed, if those are too few.
    pub fn make_room(&self, max_records: usize) -> Result<Vec<SubagentId>, Vec<SubagentId>> {
        let (mut oldest, mut going) = (Vec::new(), BTreeSet::new());
        let mut disposable = self.disposable.iter();
        while self.len() - going.len() >= max_records {
            let Some(&id) = disposable.next() else {
                return Err(oldest);
            };
            let subtree = || self.get(id).into_iter().chain(self.descendants(id));
            // Only its record says where the changes in a worktree are.
            if !going.contains(&id)
                && !self.may_be_retried(id)
                && subtree().all(|record| record.worktree.is_none())
            {
                oldest.push(id);
                going.extend(subtree().map(|record| record.id));
            }
        }
        Ok(oldest)
    }

    /// Whether `id` is a function whose steps a retry of its parent function would need.
    fn may_be_retried(&self, id: SubagentId) -> bool {
        let is_unfinished =
            |it: &Arc<Record>| it.setup.is_function() && it.latest.status() != Status::Completed;
        let record = &self.records[&id];
        is_unfinished(record) && self.get(record.parent).is_some_and(is_unfinished)
    }

    /// Refuses a caller whose own generation is ending or over, and gives the payer of its work.
    fn payer_for(&self, caller: Caller, id: SubagentId) -> Result<SubagentId> {
        let Some(generation) = caller.generation else {
            return Ok(id);
        };
        match self.get(caller.id).map(|record| &record.latest) {
            Some(own) if own.number == generation && own.goes_on() => Ok(own.payer),
            _ => Err(Code::Closed.with("your own work is ending")),
        }
    }

    pub(super) fn gets_notices(&self, caller: Caller, limits: &Limits) -> bool {
        let can_act =
            caller.generation.is_none() || self.records[&caller.id].setup.manages_children();
        caller.party == Party::User
            || can_act && self.notify_mode(caller, limits) != CompletionNotify::None
    }

    /// When `caller` hears of ends. One that wants all or none hears of a failure at once.
    pub(super) fn notify_mode(&self, caller: Caller, limits: &Limits) -> CompletionNotify {
        let fails_together =
            caller.generation.is_some() && self.records[&caller.id].setup.fails_together();
        let has_failed =
            |(child, _): (&Arc<Record>, _)| child.latest.end().is_some_and(Outcome::is_failure);
        match fails_together && self.news_for(caller).any(has_failed) {
            true => CompletionNotify::Steer,
            false => limits.completion_notify,
        }
    }

    /// What `caller` has yet to hear.
    pub(super) fn news_for(
        &self,
        caller: Caller,
    ) -> impl Iterator<Item = (&Arc<Record>, &super::record::News)> {
        let (parent, party, is_host) = (caller.id, caller.party, caller.generation.is_none());
        let records = self.with_news[usize::from(party == Party::Model)]
            .under(parent)
            .map(|id| &self.records[&id]);
        records.flat_map(move |record| {
            let news = record
                .news
                .iter()
                .filter(move |news| news.to == party && (is_host || !news.host_only));
            news.map(move |news| (record, news))
        })
    }
}

impl Rules<'_> {
    /// Gives the new id, and the records that were removed to make room.
    ///
    /// A `delegate` call, or code that waits for the child, is never refused for lack of room, since
    /// it may have no way to make any.
    pub fn spawn(
        &mut self,
        caller: Caller,
        new: NewSubagent,
    ) -> Result<(SubagentId, Vec<Arc<Record>>)> {
        let id = self.tree.last_id.checked_add(1).map(SubagentId);
        let id = id.ok_or_else(|| Code::Capacity.with("this session has used up its ids"))?;
        let payer = self.tree.payer_for(caller, id)?;
        check_prompt("prompt", new.first.prompt)?;
        let ceiling = new
            .first
            .ceiling
            .as_ref()
            .map_or(self.limits, |it| &it.limits);
        let max_depth = self.limits.within(ceiling, &[]).max_depth;
        if self.tree.lineage(caller.id).count() >= max_depth {
            let message = format!(
                "the tree may be {max_depth} deep, and you are at its lowest level: do this yourself"
            );
            return Err(Code::Depth.with(message));
        }
        let max_records = self.limits.max_conversations.min(new.max_records);
        let room = self.tree.make_room(max_records);
        if room.is_err() && !matches!(new.awaited, Some(Awaited::Delegate(_) | Awaited::Code)) {
            let ended = self
                .tree
                .children(caller.id)
                .filter(|r| r.latest.has_ended());
            return Err(Code::Capacity.with(format!(
                "the session holds its limit of {max_records} subagents; of yours, these have \
                 ended and can be removed: {}",
                some_of(ended.map(|record| record.id))
            )));
        }
        let disposed = room.unwrap_or_else(|too_few| too_few);
        let removed = disposed
            .into_iter()
            .flat_map(|id| self.remove_subtree(id))
            .collect();
        let (start, mut terms) = new.first.start(id, caller.party, payer);
        (terms.awaited, terms.inherited) = (new.awaited, new.inherited);
        (terms.skips_parent, terms.step) = (new.skips_parent, new.step);
        self.first_generation(caller.id, head(new.label.trim(), 120), (start, terms));
        Ok((id, removed))
    }

    pub fn resume(&mut self, caller: Caller, id: SubagentId, next: Followup) -> Result<()> {
        let payer = self.tree.payer_for(caller, id)?;
        let last = self.tree.resumable(caller, id)?.latest.clone();
        check_prompt("prompt", next.prompt)?;
        let (start, mut terms) = next.start(id, caller.party, payer);
        // A function retries a child in the way in which it first started it.
        if caller.generation.is_some() && self.tree.records[&caller.id].setup.is_function() {
            (terms.awaited, terms.skips_parent) = (last.awaited, last.skips_parent);
        }
        self.next_generation(id, false, (start, terms));
        Ok(())
    }

    /// Gives the main agent a prompt. It needs no receipt and counts against no limit.
    pub fn prompt_main(&mut self, next: Followup) -> Result<()> {
        const MAIN: SubagentId = SubagentId::MAIN;
        check_prompt("prompt", next.prompt)?;
        let start = next.start(MAIN, Party::User, MAIN);
        match self.tree.get(MAIN).map(|main| main.latest.has_ended()) {
            Some(false) => return Err(Code::Active.with("the main agent is at work: steer it")),
            Some(true) => {
                // Children that were continued without it would work on for nobody.
                if !start.0.setup.has_tool(SUBAGENT_TOOL) {
                    for child in Vec::from_iter(self.tree.dependents(MAIN).map(|it| it.id)) {
                        self.end(child, Reason::ParentEnded.because("main has moved on"));
                    }
                }
                self.next_generation(MAIN, false, start);
            }
            None => self.first_generation(MAIN, "main", start),
        }
        Ok(())
    }

    /// Carries on work that was [cut off](Tree::cut_off), unless its parent has moved on.
    pub fn continue_work(&mut self, id: SubagentId, next: Followup) -> Result<()> {
        let parent_works = |record: &Record| self.tree.records[&record.parent].latest.goes_on();
        let record = self.tree.get(id).filter(|record| {
            record.latest.is_cut_off()
                && (record.parent == SubagentId::MAIN || parent_works(record))
        });
        let moved_on = || Code::NotRunning.with(format!("the parent of {id} has moved on"));
        let latest = &record.ok_or_else(moved_on)?.latest;
        let payer = self.tree.get(latest.payer).map(|payer| &payer.latest);
        if payer.is_some_and(|payer| !payer.goes_on() && !payer.has_ended()) {
            return Err(moved_on());
        }
        let (mut start, mut terms) = next.start(id, latest.initiated_by, latest.payer);
        (start.prompt, terms.awaited) = (latest.prompt.clone(), latest.awaited.clone());
        terms.skips_parent = latest.skips_parent;
        self.next_generation(id, true, (start, terms));
        Ok(())
    }

    fn first_generation(
        &mut self,
        parent: SubagentId,
        label: &str,
        (start, terms): (Box<Start>, Terms),
    ) {
        let (id, key) = (
            start.run.subagent,
            terms.keyed.as_ref().map(|it| it.key.clone()),
        );
        let label = label.into();
        self.emit_start(
            id,
            1,
            EventKind::Spawned {
                parent,
                label,
                key,
                start,
            },
            terms,
        );
    }

    fn emit_start(&mut self, id: SubagentId, generation: u32, kind: EventKind, terms: Terms) {
        let detail = (terms != Terms::default()).then(|| Detail::Terms(terms.into()));
        self.emit_with(id, generation, kind, detail);
    }

    fn next_generation(
        &mut self,
        id: SubagentId,
        continued: bool,
        (start, terms): (Box<Start>, Terms),
    ) {
        if !continued {
            self.withdraw_children(id);
            self.close_questions(id);
        }
        let number = self.tree.records[&id].latest.number.saturating_add(1);
        self.emit_start(id, number, EventKind::Resumed { continued, start }, terms);
    }

    /// Steers `id`, or answers the question that it shows. Whoever is asked may steer the asker at any depth.
    pub fn steer(&mut self, caller: Caller, id: SubagentId, message: &str) -> Result<()> {
        let shown = self.tree.questions.passing(id).next().cloned();
        if let Some(question) = shown {
            let is_asked = self.tree.is_for(&question, caller);
            self.tree.find(
                caller,
                id,
                if is_asked { Access::Look } else { Access::Own },
            )?;
            return self.answer(question.id, message.into());
        }
        let record = self.tree.find(caller, id, Access::Own)?;
        let (latest, is_followed) = (&record.latest, record.is_followed());
        check_prompt("message", message)?;
        if latest.has_ended() {
            Err(Code::NotRunning.with(format!("{id} has ended: join it, then resume it")))
        } else if !latest.goes_on() {
            Err(Code::Busy.with(format!("{id} is ending: join it, then resume it")))
        } else if latest.steers.len() >= MAX_PENDING_STEERS {
            let message = format!("{id} has {MAX_PENDING_STEERS} messages waiting: try later");
            Err(Code::Busy.with(message))
        } else {
            let (by, message) = (caller.party, message.into());
            self.emit(id, EventKind::Steered { by, message });
            if caller.generation.is_some() && !is_followed {
                self.emit(id, EventKind::Followed);
            }
            Ok(())
        }
    }

    pub fn cancel(&mut self, caller: Caller, id: SubagentId) -> Result<()> {
        self.tree.find(caller, id, Access::Cancel)?;
        let failure = match caller.id {
            SubagentId::MAIN => format!("cancelled by the {}", caller.party),
            parent => format!("cancelled by {parent}"),
        };
        let outcome = Reason::Requested.because(failure);
        self.withdraw(id, Some(outcome.clone()));
        self.end(id, outcome);
        // The children of a main agent can be continued without it.
        for child in Vec::from_iter(self.tree.dependents(id).map(|it| it.id)) {
            let orphaned = Reason::ParentEnded.because(format!("{id} ended early"));
            self.withdraw(child, Some(orphaned.clone()));
            self.end(child, orphaned);
        }
        Ok(())
    }

    /// Cancels a child that `caller` has stopped waiting for, and has no other way to reach.
    pub fn discard(&mut self, caller: Caller, id: SubagentId) {
        let is_cancelled = self.cancel(caller, id).is_ok();
        let record = self.tree.get(id).filter(|_| is_cancelled);
        if record.is_some_and(|it| it.step.is_some() && !it.latest.withdrawn) {
            self.emit(id, EventKind::Withdrawn { outcome: None });
        }
    }

    /// Sets the caller's receipt on a generation, if that has ended and is still the latest.
    pub fn collect(&mut self, caller: Caller, run: &RunId) {
        let party = caller.party;
        let Some(latest) = self.tree.get(run.subagent).map(|record| &record.latest) else {
            return;
        };
        if latest.run == *run && latest.has_ended() && !latest.receipts.contains(&party) {
            self.emit(run.subagent, EventKind::Collected { party });
            // A parent that has been told of this end goes on without the work.
            if caller.generation.is_some() && self.tree.records[&run.subagent].works_for_parent() {
                self.withdraw(run.subagent, None);
            }
        }
    }

    /// Takes back the receipt and the notices that an abandoned call of `party` had taken.
    pub fn unsee(
        &mut self,
        id: SubagentId,
        generation: u32,
        party: Party,
        receipt: bool,
        notices: Vec<NoticeKind>,
    ) {
        // A receipt that has let a follow-up begin has been used.
        if (self.tree.get(id)).is_some_and(|it| !receipt || it.latest.number == generation) {
            self.emit_for(
                id,
                generation,
                EventKind::Unseen {
                    party,
                    receipt,
                    notices,
                },
            );
        }
    }

    /// Spares the caller the notice of an end that it has seen for itself.
    pub fn make_aware(&mut self, caller: Caller, run: &RunId) {
        let unheard = self.tree.get(run.subagent).is_some_and(|record| {
            let (latest, mut news) = (&record.latest, record.news.iter());
            (record.parent, &latest.run) == (caller.id, run)
                && latest.has_ended()
                && news.any(|news| (news.to, news.generation) == (caller.party, latest.number))
        });
        if unheard {
            let party = caller.party;
            self.emit(run.subagent, EventKind::Told { party });
        }
    }

    /// Hands over the caller's pending notices, those of ends only if `finished`.
    pub fn take_notices(&mut self, caller: Caller, finished: bool) -> Vec<Notice> {
        let party = caller.party;
        if !self.tree.gets_notices(caller, self.limits) {
            return Vec::new();
        }
        let notices: Vec<_> = (self.tree.news_for(caller))
            .filter(|(_, news)| finished || news.kind == NoticeKind::Activity)
            .map(|(record, news)| Notice {
                kind: news.kind,
                subagent_id: record.id,
                label: record.label.clone(),
                generation: news.generation,
                status: news.status.unwrap_or(record.latest.status()),
            })
            .collect();
        for notice in &notices {
            self.emit_for(
                notice.subagent_id,
                notice.generation,
                EventKind::Told { party },
            );
        }
        notices
    }

    /// Takes `id` and its subtree out of the session, and returns their records.
    pub fn remove(&mut self, caller: Caller, id: SubagentId) -> Result<Vec<Arc<Record>>> {
        let record = self.tree.find(caller, id, Access::Own)?;
        if id == SubagentId::MAIN {
            return Err(Code::InvalidRequest.with("the main agent cannot be removed"));
        } else if !record.latest.has_ended() {
            let message = format!("{id} is still at work: join or cancel it first");
            return Err(Code::Active.with(message));
        }
        Ok(self.remove_subtree(id))
    }

    fn remove_subtree(&mut self, id: SubagentId) -> Vec<Arc<Record>> {
        let subtree = self.tree.get(id).into_iter();
        let removed = Vec::from_iter(subtree.chain(self.tree.descendants(id)).cloned());
        removed.iter().for_each(|it| self.close_questions(it.id));
        self.emit(id, EventKind::Removed);
        removed
    }
}
