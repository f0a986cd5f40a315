//! One call of a function or a tool, and how its calls to the session end when it does.

use std::{
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::keys::{Earlier, Key, Keys};
use crate::{
    client::Client,
    protocol::{
        Code, Entry, Error, Reason, Result, StepState,
        session::{FunctionProgress, Progress},
        text,
    },
    worker::run::Run,
};

pub struct Scope {
    pub run: Arc<Run>,
    pub client: Client,
    /// The number of the call.
    number: u32,
    pub keys: Mutex<Keys>,
    /// Cancelled as a function's future is dropped. It may have handed its context to a task that outlives it.
    pub over: CancellationToken,
    /// Set once a call has failed for a cause that can be mended.
    setback: OnceLock<Reason>,
    is_detached: AtomicBool,
}

/// A key that is in use. Dropping this lets it be used again, unless it was [spent](Self::spend).
pub struct Claim<'a> {
    pub key: Key,
    pub earlier: Earlier,
    unspent: Option<&'a Scope>,
}

impl Claim<'_> {
    pub fn spend(&mut self) {
        self.unspent = None;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.unspent
            .inspect(|scope| scope.keys.lock().release(&self.key));
    }
}

pub fn ending() -> Error {
    Code::Closed.with("its own work is ending")
}

impl Scope {
    pub fn new(run: Arc<Run>, number: u32, keys: Keys) -> Self {
        Self {
            client: run.client(number),
            run,
            number,
            keys: keys.into(),
            over: CancellationToken::new(),
            setback: OnceLock::new(),
            is_detached: AtomicBool::new(false),
        }
    }

    /// A tool call is never run again, so its scope records nothing.
    pub fn is_durable(&self) -> bool {
        self.run.setup.is_function()
    }

    /// Takes a key that the code has given.
    pub fn claim(&self, kind: &str, name: &str) -> Result<Claim<'_>> {
        self.take(Key::new(kind, name))
    }

    /// Takes a key for something that has none.
    pub fn claim_next(&self, kind: &str, likeness: &str) -> Result<Claim<'_>> {
        let key = self.keys.lock().next_for(kind, likeness);
        self.take(key)
    }

    fn take(&self, key: Key) -> Result<Claim<'_>> {
        if self.over.is_cancelled() {
            return Err(ending());
        }
        let earlier = self.keys.lock().claim(&key);
        let earlier = earlier.ok_or_else(|| {
            self.misfit(format!("the key of {key} is used twice: give each its own"))
        })?;
        // What an earlier call has left is given out only once.
        Ok(Claim {
            unspent: earlier.state.is_none().then_some(self),
            key,
            earlier,
        })
    }

    pub fn record(&self, key: &Key, state: Option<StepState>) {
        if self.is_durable() {
            self.run.tell(Progress::Append(vec![Entry::Step {
                key: key.text.clone(),
                state,
            }]));
        }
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

    /// If the function fails from now on, it can be continued. Passing the error on drops its other waits,
    /// which must not cost it their children and questions.
    fn set_back(&self, reason: Reason) {
        self.setback.get_or_init(|| reason);
        self.set_detached(true);
    }

    pub fn setback(&self) -> Option<Reason> {
        self.setback.get().copied()
    }

    /// See [`FunctionProgress::Detach`].
    pub fn set_detached(&self, is_detached: bool) {
        if self.is_durable() && self.is_detached.swap(is_detached, Relaxed) != is_detached {
            self.run
                .tell(Progress::Function(FunctionProgress::Detach(is_detached)));
        }
    }

    /// Runs something that calls the session.
    ///
    /// Once the generation is ending, this returns only when its worker is gone. Code that got an error then
    /// could take it for an answer, and go on to a result that would stand.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let call = pin!(self.over.run_until_cancelled(call));
        // A panic drops `call` too, which must not pass for the function's own choice.
        let _guard = DetachOnPanic(self);
        let result = call.await.ok_or_else(ending)?;
        let code = result.as_ref().err().map(|it| it.code);
        if self.run.cancel.is_cancelled() || code == Some(Code::Closed) {
            self.over.run_until_cancelled(self.run.tasks.lock()).await;
            return Err(ending());
        } else if code == Some(Code::Archive) {
            self.set_back(Reason::Archive);
        }
        result
    }

    /// The same for something that may wait without a slot. This returns once the code may work again.
    pub async fn wait<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.call(call).await;
        self.proceed(Progress::Proceed(self.number)).await?;
        result.inspect_err(|_| self.setback().into_iter().for_each(|it| self.set_back(it)))
    }

    /// Waits for the session's word that the code may take this step.
    pub async fn proceed(&self, progress: Progress) -> Result<()> {
        self.call(async { self.run.port.ask(self.run.key(), progress).await.map(drop) })
            .await
    }
}

struct DetachOnPanic<'a>(&'a Scope);

impl Drop for DetachOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.set_detached(true);
        }
    }
}
