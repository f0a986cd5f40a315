//! The keys that one call of a function has used, and what earlier calls have left under them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    sync::Arc,
};

use xxhash_rust::xxh3::xxh3_128;

use crate::protocol::{Record, StepState, SubagentId, Transcript, text};

#[derive(Default)]
pub struct Keys {
    /// What the keys of its children begin with in their records: the place of its input in the history, and
    /// how often that was retried.
    prefix: String,
    /// Each goes as its key is used, so a value stays in memory only for as long as the function keeps it.
    recorded: BTreeMap<Arc<str>, StepState>,
    children: HashMap<Arc<str>, EarlierChild>,
    used: HashSet<u128>,
    /// For each thing that is asked for without a key, the lowest number that may be free.
    alike: HashMap<u128, u32>,
}

/// It begins with its kind, so that a step and a child can have the same name.
#[derive(Clone)]
pub struct Key {
    pub text: Arc<str>,
    /// Set if it was made up: the hash of what it is for, and its number among the alike.
    made_from: Option<(u128, u32)>,
}

/// What an earlier call of the function has left under a key.
pub struct Earlier {
    pub state: Option<StepState>,
    pub child: Option<EarlierChild>,
}

#[derive(Clone, Copy)]
pub struct EarlierChild {
    pub id: SubagentId,
    /// It is a function that did not complete, and has steps that must not run again.
    pub needs_retry: bool,
}

/// The key within a record's [`step`](Record::step).
pub fn key_in(step: &str) -> Option<&str> {
    Some(step.split_once('/')?.1)
}

impl Key {
    pub fn new(kind: &str, name: &str) -> Self {
        Self {
            text: format!("{kind}:{name}").into(),
            made_from: None,
        }
    }

    fn hash(&self) -> u128 {
        xxh3_128(self.text.as_bytes())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.text.split_once(':').unwrap_or_default();
        write!(f, "the {kind} {:?}", text::head(name, 80))
    }
}

impl Keys {
    /// For a tool call, which has no earlier one, and whose id is `call`.
    pub fn of_call(call: &str) -> Self {
        Self {
            prefix: format!("{call}/"),
            ..Self::default()
        }
    }

    /// Takes the steps out of a function's `transcript`.
    pub fn recorded_in(transcript: &mut Transcript) -> Self {
        Self {
            prefix: format!("{}.{}/", transcript.task(), transcript.retries),
            recorded: std::mem::take(&mut transcript.steps),
            ..Self::default()
        }
    }

    /// Keeps a child that an earlier call has started, and says whether its end is still to be recorded. Of a
    /// child that was given up on, as by a retry, only a result or a function's steps are worth keeping.
    pub fn adopt(&mut self, child: &Record) -> bool {
        let input = self.prefix.split_inclusive('.').next().unwrap_or_default();
        let step = child.step.as_deref().filter(|it| it.starts_with(input));
        let Some(key) = step
            .and_then(key_in)
            .filter(|it| !self.recorded.contains_key(*it))
        else {
            return false;
        };
        let latest = &child.latest;
        let is_given_up = latest.withdrawn || !step.is_some_and(|it| it.starts_with(&self.prefix));
        let has_failed = is_given_up
            && !latest.is_cut_off()
            && latest
                .outcome
                .as_ref()
                .is_some_and(|it| it.reason.is_some());
        if !has_failed || child.setup.is_function() && child.history.exists() {
            self.children.insert(
                key.into(),
                EarlierChild {
                    id: child.id,
                    needs_retry: has_failed,
                },
            );
        }
        !has_failed
    }

    /// What the session is to know the child of `key` by.
    pub fn step_of(&self, key: &Key) -> Arc<str> {
        format!("{}{}", self.prefix, key.text).into()
    }

    /// Gives `None` if the key is in use.
    pub fn claim(&mut self, key: &Key) -> Option<Earlier> {
        self.used.insert(key.hash()).then(|| Earlier {
            state: self.recorded.remove(&key.text),
            child: self.children.remove(&key.text),
        })
    }

    /// Makes up a key that is free. Alike things are told apart by their order.
    pub fn next_for(&mut self, kind: &str, likeness: &str) -> Key {
        let hash = xxh3_128(likeness.as_bytes());
        let next = self.alike.entry(hash).or_default();
        loop {
            let key = Key {
                made_from: Some((hash, *next)),
                ..Key::new(kind, &format!("{hash:x}#{next}"))
            };
            *next += 1;
            if !self.used.contains(&key.hash()) {
                return key;
            }
        }
    }

    /// Lets a key be used again, since nothing has come of it. So the second try at something has the key
    /// that its first try will have after a crash.
    pub fn release(&mut self, key: &Key) {
        self.used.remove(&key.hash());
        if let Some((hash, number)) = key.made_from {
            self.alike
                .entry(hash)
                .and_modify(|next| *next = number.min(*next));
        }
    }
}
