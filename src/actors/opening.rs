//! Getting a stored state ready for a session to take over. All of this blocks.

use std::{collections::BTreeSet, sync::Arc};

use tracing::Span;

use super::{
    Options,
    archivist::Desk,
    environment::{Environment, Shared},
    seats::Presence,
    session::Opening,
};
use crate::{
    protocol::{Event, EventKind, Limits, Record, Result, Rules, Saved, SessionId, Snapshot},
    store::{Folder, Lease, run, spread},
};

/// Locks a session's folder and replays its journal, or begins an empty session.
pub fn read(
    id: SessionId,
    shared: Arc<Shared>,
    options: Options,
    presence: Arc<Presence>,
    span: Span,
) -> Result<Opening> {
    let env = Environment::new(id, shared, options)?;
    let (folder, replayed) = env
        .storage()
        .map(|storage| Folder::open(storage, &env.id))
        .transpose()?
        .unzip();
    let replayed = replayed.unwrap_or_default();
    let mut state = replayed.state;
    let (recovery, leases) = settle(&env, &mut state, Saved::Log);
    Ok(Opening {
        env,
        state,
        recovery,
        desk: folder.map(|folder| Desk::new(folder, presence.clone())),
        journal_events: replayed.events,
        leases,
        presence,
        span,
    })
}

/// Ends what was active in `state`, leases the other sessions' folders that it refers to, and
/// notes which histories are missing.
pub fn settle(env: &Environment, state: &mut Snapshot, saved: Saved) -> (Vec<Event>, Vec<Lease>) {
    let runs = state.tree.records().flat_map(|record| record.runs());
    let others: BTreeSet<_> = runs
        .map(|run| &run.session)
        .filter(|id| **id != env.id)
        .collect();
    let folders = others
        .into_iter()
        .filter_map(|id| Some(env.storage()?.join(id.as_str())));
    // A folder that cannot be leased is gone, which shows below as lost histories.
    let leases = folders
        .filter_map(|folder| Lease::share(&folder).ok())
        .collect();

    let mut events = Vec::new();
    let mut rules = Rules {
        tree: &mut state.tree,
        limits: &Limits::default(),
        now: env.shared.clock.now(),
        events: &mut events,
    };
    rules.interrupt(saved);
    let records = Vec::from_iter(rules.tree.records());
    let lost = |record: &&Arc<Record>| {
        (!run::exists(env.storage(), &state.inline, &record.history)).then_some(record.id)
    };
    for id in Vec::from_iter(spread(&records, lost).flatten()) {
        rules.emit(id, EventKind::HistoryLost);
    }
    (events, leases)
}
