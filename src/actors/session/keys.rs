//! Keeping the reports of keyed tasks after their records are gone.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{Seen, State};
use crate::{
    protocol::{KeyHash, Keyed, KnownKey, Record, Result, hash_key},
    store::reports::KeptReport,
};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// What the reports may take where there is no archive. Past that the oldest go, and their keys stay.
const MAX_BYTES_IN_MEMORY: usize = 64 << 20;
/// Roughly what a record takes.
const RECORD_BYTES: usize = 1500;

/// What a task comes to: work on record, or work that its key had done earlier.
pub enum Begun<T> {
    OnRecord(T),
    /// With the report, if memory holds that.
    Earlier(KeyHash, Option<KeptReport>),
}

impl<T> Begun<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Begun<U> {
        match self {
            Self::OnRecord(work) => Begun::OnRecord(change(work)),
            Self::Earlier(key, report) => Begun::Earlier(key, report),
        }
    }
}

#[derive(Default)]
pub struct ReportsInMemory {
    reports: BTreeMap<KeyHash, KeptReport>,
    oldest_first: VecDeque<KeyHash>,
    bytes: usize,
}

impl ReportsInMemory {
    fn size(report: &KeptReport) -> usize {
        let latest = &report.record.latest;
        RECORD_BYTES + latest.output_bytes + latest.preview.as_deref().map_or(0, str::len)
    }

    fn insert(&mut self, key: KeyHash, report: KeptReport) {
        self.remove(key);
        self.bytes += Self::size(&report);
        self.reports.insert(key, report);
        self.oldest_first.push_back(key);
        let is_due =
            |this: &Self, key| this.bytes > MAX_BYTES_IN_MEMORY || !this.reports.contains_key(&key);
        while let Some(&oldest) = self.oldest_first.front().filter(|key| is_due(self, **key)) {
            self.oldest_first.pop_front();
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: KeyHash) {
        self.bytes -= self.reports.remove(&key).as_ref().map_or(0, Self::size);
    }
}

impl State {
    /// The subagent or the report that `keyed` has, if it is known.
    pub fn look_up_key(&mut self, keyed: Option<&Keyed>) -> Result<Option<Begun<Seen>>> {
        let Some(keyed) = keyed else {
            return Ok(None);
        };
        let lifetime = self.me.env.options.key_lifetime.unwrap_or(DEFAULT_LIFETIME);
        let since = self
            .now
            .saturating_sub(lifetime.as_millis().try_into().unwrap_or(u64::MAX));
        for key in self.tree.keys.retired.expire(since) {
            self.store_report(key, None);
        }
        Ok(self.tree.keys.find(keyed)?.map(|known| match known {
            KnownKey::OnRecord(id) => Begun::OnRecord(self.seen(self.record_of(id))),
            KnownKey::Retired(key) => Begun::Earlier(key, self.reports.reports.get(&key).cloned()),
        }))
    }

    /// `record` has just given up its key, if it had one.
    pub(super) fn keep_report(&mut self, record: &Arc<Record>) {
        if let Some(key) = &record.key {
            let report = KeptReport {
                record: record.clone(),
                output: self
                    .inline
                    .get(&record.latest.run.run)
                    .and_then(|run| run.output.clone()),
            };
            self.store_report(hash_key(key), Some(report));
        }
    }

    fn store_report(&mut self, key: KeyHash, report: Option<KeptReport>) {
        match (self.outbox.batch(), report) {
            (Some(batch), report) => drop(batch.reports.insert(key, report)),
            (None, Some(report)) => self.reports.insert(key, report),
            (None, None) => self.reports.remove(key),
        }
    }
}
