//! One call of a function or a tool: the keys that it has used, and what earlier calls have left under them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    pin::pin,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    client::Client,
    protocol::{
        Code, Entry, Error, Reason, Result, StepState, SubagentId,
        session::{FunctionProgress, Listing, Progress},
        text,
    },
    worker::run::Run,
};

pub struct Scope {
    pub run: Arc<Run>,
    pub client: Client,
    /// The number of the call.
    number: u32,
    /// Sets the keys of its children apart from those that another input has had. A tool's scope has none,
    /// and records nothing, since a tool call is never run again.
    prefix: Option<String>,
    /// Cancelled when the call is over. Code can hand a clone of its context to a task that outlives it.
    pub over: CancellationToken,
    keys: Mutex<Keys>,
}

#[derive(Default)]
struct Keys {
    /// Each goes as its key is used, so a value stays in memory only for as long as the function keeps it.
    recorded: BTreeMap<Arc<str>, StepState>,
    children: HashMap<Arc<str>, SubagentId>,
    used: HashSet<u128>,
    /// For each thing that was asked for without a key, how often it was so before.
    alike: HashMap<u128, u32>,
    /// Set once a call has failed for a cause that can be mended.
    setback: Option<Reason>,
}

/// What an earlier call of the function has left under a key.
#[derive(Default)]
pub struct Earlier {
    pub state: Option<StepState>,
    pub child: Option<SubagentId>,
}

/// A key that is in use. It begins with its kind, so that a step and a child can have the same name.
#[derive(Clone)]
pub struct Key(pub Arc<str>);

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (kind, name) = self.0.split_once(':').unwrap_or_default();
        write!(f, "the {kind} {:?}", text::head(name, 80))
    }
}

pub fn ending() -> Error {
    Code::Closed.with("its own work is ending")
}

impl Scope {
    pub fn of_tool(run: Arc<Run>, number: u32) -> Self {
        Self {
            client: run.client(number),
            over: run.cancel.child_token(),
            run,
            number,
            prefix: None,
            keys: Mutex::default(),
        }
    }

    /// For a function whose prompt is the message number `input` of its history.
    pub async fn of_function(
        run: Arc<Run>,
        number: u32,
        input: usize,
        recorded: BTreeMap<Arc<str>, StepState>,
    ) -> Result<Self> {
        let (mut scope, prefix) = (Self::of_tool(run, number), format!("{input}/"));
        let (mut children, mut done_with) = (HashMap::new(), Vec::new());
        for child in scope.client.list(Listing::Children).await? {
            match child
                .record
                .step
                .as_ref()
                .and_then(|it| it.strip_prefix(&prefix))
            {
                Some(key) if recorded.contains_key(key) => {
                    done_with.push(child.record.latest.run.clone())
                }
                key => children.extend(key.map(|key| (key.into(), child.record.id))),
            }
        }
        // A crash may have come between recording their reports and collecting them.
        if !done_with.is_empty() {
            scope.client.acknowledge(done_with).await?;
        }
        (scope.prefix, scope.keys) = (
            Some(prefix),
            Keys {
                recorded,
                children,
                ..Keys::default()
            }
            .into(),
        );
        Ok(scope)
    }

    /// Takes a key that the code has given.
    pub fn claim(&self, kind: &str, name: &str) -> Result<(Key, Earlier)> {
        let key = Key(format!("{kind}:{name}").into());
        match self.try_claim(&key)? {
            Some(earlier) => Ok((key, earlier)),
            None => Err(self.misfit(format!("the key of {key} is used twice: give each its own"))),
        }
    }

    /// Takes a key for something that has none. Alike ones are told apart by their order.
    pub fn claim_next(&self, kind: &str, likeness: &str) -> Result<(Key, Earlier)> {
        let hash = xxh3_128(format!("{kind}:{likeness}").as_bytes());
        let count = *self
            .keys
            .lock()
            .alike
            .entry(hash)
            .and_modify(|it| *it += 1)
            .or_default();
        self.claim(kind, &format!("{hash:x}#{count}"))
    }

    fn try_claim(&self, Key(key): &Key) -> Result<Option<Earlier>> {
        if self.over.is_cancelled() {
            return Err(ending());
        }
        let keys = &mut *self.keys.lock();
        let is_new = keys.used.insert(xxh3_128(key.as_bytes()));
        Ok(is_new.then(|| Earlier {
            state: keys.recorded.remove(key),
            child: keys.children.remove(key),
        }))
    }

    /// Lets a key be used again, since nothing has come of it.
    pub fn release(&self, Key(key): &Key) {
        self.keys.lock().used.remove(&xxh3_128(key.as_bytes()));
    }

    /// What the session is to know the child of `key` by.
    pub fn step_of(&self, Key(key): &Key) -> Arc<str> {
        match &self.prefix {
            Some(prefix) => format!("{prefix}{key}").into(),
            None => format!("{}-{}/{key}", self.run.id.run, self.number).into(),
        }
    }

    pub fn is_durable(&self) -> bool {
        self.prefix.is_some()
    }

    pub fn record(&self, Key(key): &Key, state: StepState) {
        let (key, state) = (key.clone(), Some(state));
        self.run
            .tell(Progress::Append(vec![Entry::Step { key, state }]));
    }

    pub fn read<T: DeserializeOwned>(&self, key: &Key, json: &str) -> Result<T> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(
            |error| {
                let (name, error) = (std::any::type_name::<T>(), error.to_string());
                self.misfit(format!(
                    "the recorded value of {key} is no {name}: {}",
                    text::head(&error, 300)
                ))
            },
        )
    }

    /// An error in the function's own code, or one that its host can mend.
    pub fn misfit(&self, message: String) -> Error {
        self.set_back(Reason::Replay);
        Code::InvalidRequest.with(message)
    }

    /// If the function fails from now on, it can be continued, with its children and its questions.
    fn set_back(&self, reason: Reason) {
        self.keys.lock().setback.get_or_insert(reason);
        self.detach();
    }

    pub fn setback(&self) -> Option<Reason> {
        self.keys.lock().setback
    }

    pub fn detach(&self) {
        if self.is_durable() {
            self.run.tell(Progress::Function(FunctionProgress::Detach));
        }
    }

    /// Runs something that calls the session.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let call = pin!(self.over.run_until_cancelled(call));
        // A panic drops `call` too, which must not pass for the function's own choice.
        let _guard = DetachOnPanic(self);
        let result = call.await.ok_or_else(ending).flatten();
        if result.as_ref().is_err_and(|it| it.code == Code::Archive) {
            self.set_back(Reason::Archive);
        }
        result
    }

    /// The same for something that may wait without a slot. This returns once the code may work again.
    pub async fn wait<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.call(call).await;
        self.proceed(Progress::Proceed(self.number))
            .await
            .and(result)
    }

    /// Waits for the session's word that the code may take this step.
    pub async fn proceed(&self, progress: Progress) -> Result<()> {
        self.call(async { self.run.port.ask(self.run.key(), progress).await })
            .await?;
        // Its end may have been decided while that word waited for a commit.
        (!self.over.is_cancelled()).then_some(()).ok_or_else(ending)
    }
}

struct DetachOnPanic<'a>(&'a Scope);

impl Drop for DetachOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.detach();
        }
    }
}
