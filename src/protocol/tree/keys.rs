//! Idempotency keys, which outlive their records for a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Record;
use crate::protocol::{Code, Keyed, Result, SubagentId, Timestamp, text};

/// The most keys that a session remembers without their records, at about 100 bytes each.
const MAX_RETIRED: usize = 1_000_000;

/// A key's hash, which stands for it once its record is gone.
pub type KeyHash = Uuid;

pub fn hash_key(key: &str) -> KeyHash {
    Uuid::from_u128(xxhash_rust::xxh3::xxh3_128(key.as_bytes()))
}

/// Where the work of a known key is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KnownKey {
    OnRecord(SubagentId),
    /// Its record is gone, and its report is kept under this hash.
    Retired(KeyHash),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keys {
    /// With the fingerprint of each one's task, which the first archives lack.
    on_record: BTreeMap<Arc<str>, (SubagentId, Option<u64>)>,
    pub retired: Retired,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Vec<StoredKey>", from = "Vec<StoredKey>")]
pub struct Retired {
    by_hash: BTreeMap<KeyHash, (Timestamp, Option<u64>)>,
    by_age: BTreeSet<(Timestamp, KeyHash)>,
}

/// A hash, when it was retired, and the fingerprint of its task.
type StoredKey = (KeyHash, (Timestamp, Option<u64>));

impl Keys {
    /// Where the work of this key is, or `None` if the key is new and can be taken on.
    pub fn find(&self, Keyed { key, task }: &Keyed) -> Result<Option<KnownKey>> {
        let on_record = self.on_record.get(key);
        let found = on_record
            .map(|(id, task)| (KnownKey::OnRecord(*id), *task))
            .or_else(|| {
                let hash = hash_key(key);
                Some((KnownKey::Retired(hash), self.retired.by_hash.get(&hash)?.1))
            });
        match found {
            Some((_, Some(first))) if first != *task => Err(Code::InvalidRequest.with(format!(
                "the key {:?} was given with another task: use a new key",
                text::head(key, 80)
            ))),
            None if self.retired.len() >= MAX_RETIRED => Err(Code::Capacity.with(format!(
                "the session remembers its limit of {MAX_RETIRED} keys: use more sessions, or \
                 remember keys for less long"
            ))),
            found => Ok(found.map(|(known, _)| known)),
        }
    }

    pub fn is_on_record(&self, key: &str) -> bool {
        self.on_record.contains_key(key)
    }

    pub fn insert(&mut self, record: &Record) {
        let entry = (record.id, record.keyed_task);
        self.on_record.extend(record.key.clone().zip(Some(entry)));
    }

    /// The record is going, or is the main agent's and is about to get another prompt.
    pub fn retire(&mut self, record: &Record, at: Timestamp) {
        if let Some(key) = &record.key {
            self.on_record.remove(key);
            self.retired
                .insert((hash_key(key), (at, record.keyed_task)));
        }
    }
}

impl Retired {
    pub fn len(&self) -> usize {
        self.by_hash.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_hash.is_empty()
    }

    fn insert(&mut self, (hash, entry): StoredKey) {
        if let Some((earlier, _)) = self.by_hash.insert(hash, entry) {
            self.by_age.remove(&(earlier, hash));
        }
        self.by_age.insert((entry.0, hash));
    }

    /// Forgets the keys that were retired before `time`, and gives them. This follows from the
    /// clock, so it needs no event.
    pub fn expire(&mut self, time: Timestamp) -> Vec<KeyHash> {
        let old = self.by_age.extract_if(..(time, Uuid::nil()), |_| true);
        let old = Vec::from_iter(old.map(|(_, hash)| hash));
        old.iter().for_each(|hash| _ = self.by_hash.remove(hash));
        old
    }
}

impl From<Retired> for Vec<StoredKey> {
    fn from(retired: Retired) -> Self {
        retired.by_hash.into_iter().collect()
    }
}

impl From<Vec<StoredKey>> for Retired {
    fn from(stored: Vec<StoredKey>) -> Self {
        let mut retired = Self::default();
        stored.into_iter().for_each(|key| retired.insert(key));
        retired
    }
}
