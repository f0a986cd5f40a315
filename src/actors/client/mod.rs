//! The typed API, for one caller. The public handles and both tools are translations of it.

mod begin;
mod join;
mod output;

use std::sync::Arc;

use super::{
    Subscription,
    job::Job,
    opening,
    session::{Seen, SessionRef, State, Ticket, Viewer},
};
use crate::{
    protocol::{
        Caller, Event, Info, Inspection, Notice, Party, Result, Saved, Snapshot, SubagentId, Usage,
    },
    store::Lease,
};

#[derive(Clone)]
pub struct Client {
    pub session: SessionRef,
    pub caller: Caller,
    /// The generation and the tool call that this is, unless it is from outside.
    pub(super) within: Option<(Arc<Job>, u32)>,
}

impl Client {
    pub fn outside(session: SessionRef, party: Party) -> Self {
        Self {
            session,
            caller: Caller::outside(party),
            within: None,
        }
    }

    /// On what it depends whether an end that this call shows counts as seen. Keep the ticket, if
    /// there is one, once the caller has the reply.
    fn viewer(&self) -> (Viewer, Option<Ticket>) {
        match &self.within {
            Some((_, call)) => (Viewer::Call(*call), None),
            None => {
                let ticket = self.session.ticket();
                (Viewer::Outside(ticket.number), Some(ticket))
            }
        }
    }

    pub fn info(&self, seen: &Seen) -> Info {
        let env = &self.session.env;
        seen.record.info(
            seen.depth,
            self.caller,
            env.shared.clock.now(),
            env.storage(),
        )
    }

    pub async fn steer(&self, id: SubagentId, message: String) -> Result<Seen> {
        let caller = self.caller;
        self.session
            .change(move |state| state.steer(caller, id, &message))
            .await
    }

    pub async fn look(&self, id: SubagentId) -> Result<Seen> {
        let caller = self.caller;
        self.session.read(move |state| state.look(caller, id)).await
    }

    pub async fn inspect(&self, id: SubagentId) -> Result<Inspection> {
        let (caller, (viewer, ticket)) = (self.caller, self.viewer());
        let inspection = self
            .session
            .read(move |state| state.inspect(caller, viewer, id));
        inspection
            .await
            .inspect(|_| ticket.into_iter().for_each(Ticket::keep))
    }

    pub async fn remove(&self, id: SubagentId) -> Result<(Seen, Vec<SubagentId>)> {
        let caller = self.caller;
        self.session
            .change(move |state| state.remove(caller, id))
            .await
    }

    /// The caller's direct children.
    pub async fn children(&self) -> Result<Vec<Seen>> {
        let id = self.caller.id;
        self.session
            .read(move |state| {
                Ok(state
                    .tree
                    .children(id)
                    .map(|child| state.seen(child))
                    .collect())
            })
            .await
    }

    /// The caller's whole subtree, depth first.
    pub async fn subtree(&self) -> Result<Vec<Info>> {
        let id = self.caller.id;
        let subtree = self
            .session
            .read(move |state| Ok(state.subtree(id)))
            .await?;
        Ok(subtree.iter().map(|seen| self.info(seen)).collect())
    }

    pub async fn subscribe(&self) -> Result<(Vec<Info>, Subscription<Arc<Event>>)> {
        let subscribed = self.session.read(|state| {
            let main = state
                .tree
                .get(SubagentId::MAIN)
                .map(|main| state.seen(main));
            Ok((main, state.subtree(SubagentId::MAIN), state.subscribe()))
        });
        let (main, subtree, events) = subscribed.await?;
        Ok((
            main.iter()
                .chain(&subtree)
                .map(|seen| self.info(seen))
                .collect(),
            events,
        ))
    }

    pub async fn notices(&self) -> Result<Vec<Notice>> {
        let (caller, ticket) = (self.caller, self.session.ticket());
        let number = ticket.number;
        let notices = self
            .session
            .change(move |state| Ok(state.take_notices(caller, number)));
        notices.await.inspect(|_| ticket.keep())
    }

    pub async fn expire(&self) -> Result<()> {
        let expire = |state: &mut State| {
            state.rules().expire();
            Ok(())
        };
        self.session.peek(expire).await
    }

    pub async fn stop(&self) -> Result<()> {
        let stop = |state: &mut State| {
            state.rules().shut_down("its session was stopped");
            Ok(())
        };
        self.session.peek(stop).await
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.session.read(|state| Ok(state.tree.usage())).await
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.session.change(|state| Ok(state.snapshot())).await
    }

    pub async fn restore(&self, mut snapshot: Snapshot) -> Result<()> {
        let session = self.session.clone();
        let settled = self.session.env.shared.disk.run(move || {
            let env = &session.env;
            let own_folder = env
                .storage()
                .and_then(|storage| Lease::share(&storage.join(env.id.as_str())).ok());
            let (_, leases) = opening::settle(env, &mut snapshot, Saved::Unchanged);
            (snapshot, leases, own_folder)
        });
        let (snapshot, leases, own_folder) = settled.await?;
        self.session
            .call(move |state, reply| state.restore(snapshot, leases, own_folder, reply))
            .await
    }
}
