//! What the runtime reads from any store.

use std::sync::Arc;

use super::contract::Store;
use crate::protocol::{Code, History, Page, Record, Result, RunId, Snapshot, Transcript};

/// A conversation that is fit to go on from.
pub async fn read_history(store: &dyn Store, history: &History) -> Result<Transcript> {
    let mut transcript = store.history(history).await?;
    if history.branched {
        transcript.distrust_end();
    }
    match transcript.is_valid() {
        true => Ok(transcript),
        false => Err(Code::NotFound.with("it is not a valid conversation")),
    }
}

/// The latest runs of those `records` whose histories the store lacks. In doubt it has them all.
pub async fn missing_histories(store: &dyn Store, mut records: Vec<Arc<Record>>) -> Vec<RunId> {
    records.retain(|record| record.history.exists());
    if records.is_empty() {
        return Vec::new();
    }
    let histories = records.iter().map(|it| it.history.clone()).collect();
    let found = store.has_histories(histories).await.unwrap_or_default();
    let missing = records.iter().zip(found).filter(|(_, is_there)| !is_there);
    missing
        .map(|(record, _)| record.latest.run.clone())
        .collect()
}

/// `snapshot` with the histories and outputs that would not outlive the process in the store.
pub async fn with_inline_runs(store: &dyn Store, mut snapshot: Snapshot) -> Result<Snapshot> {
    let records = snapshot.tree.records().filter(|_| !store.is_durable());
    for record in Vec::from_iter(records.cloned()) {
        if let Some(last) = record.history.runs().last()
            && let Some(whole) = unless_missing(store.history(&record.history).await)?
        {
            snapshot.inline.entry(last.run).or_default().checkpoint = Some(whole);
            let history = History {
                branched: record.history.branched,
                ..History::at(last.clone())
            };
            snapshot
                .tree
                .amend(record.id, |record| record.history = history);
        }
        let output = match Page::of(&record, None, 0, usize::MAX)? {
            Page::Known(text) => Some(text).filter(|text| !text.is_empty()),
            Page::Stored(all) => unless_missing(store.output(&all).await)?
                .map(|it| all.text(Ok(it)))
                .transpose()?,
        };
        if let Some(output) = output {
            snapshot
                .inline
                .entry(record.latest.run.run)
                .or_default()
                .output = Some(output.into());
        }
    }
    Ok(snapshot)
}

fn unless_missing<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.code == Code::NotFound => Ok(None),
        read => read.map(Some),
    }
}
