//! What a tool knows about the call that it serves.

use std::{
    any::{Any, TypeId, type_name},
    collections::{BTreeMap, HashMap},
    fmt,
    io::{self, Read},
    panic,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::{PathGrant, Processes, SecretSource, Secrets};
use crate::protocol::{Media, Place, RunId};

/// Why a tool call failed. The model reads its message.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

const CANCELLED: &str = "the call was cancelled";

/// What all the tool calls of one generation share.
pub(crate) struct ToolEnvironment {
    pub place: Place,
    pub run: RunId,
    /// The generation, whose type is known only to the layers above.
    pub owner: Weak<dyn Any + Send + Sync>,
    pub paths: PathGrant,
    pub cancel: CancellationToken,
    pub values: Arc<Values>,
    pub secrets: SecretSource,
    pub processes: Arc<Processes>,
    /// `None` for a subagent without `write`, which has no use for them.
    pub stamps: Option<Mutex<Stamps>>,
    /// What calls have [attached](ToolContext::attach) to their results, by their numbers.
    pub attachments: Mutex<Vec<(u32, Media)>>,
}

impl ToolEnvironment {
    /// The model is about to be sent the results of its calls.
    pub fn end_reply(&self) {
        if let Some(stamps) = &self.stamps {
            let stamps = &mut *stamps.lock();
            stamps.by_path.extend(std::mem::take(&mut stamps.unseen));
        }
    }
}

/// What each file was like when the subagent last saw it.
#[derive(Default)]
pub(crate) struct Stamps {
    pub by_path: BTreeMap<String, u64>,
    /// What the calls of the current reply have read anew. The model has not seen that yet, so a
    /// `write` of the same reply is still from the old text.
    pub unseen: BTreeMap<String, u64>,
    /// What calls have added, by their numbers, until that is in the history.
    pub unrecorded: BTreeMap<u32, (String, u64)>,
}

/// The values that a host attached to a session, one of each type.
#[derive(Clone, Default)]
pub(crate) struct Values(HashMap<TypeId, Arc<dyn Any + Send + Sync>>);

impl Values {
    /// Adds `value`, in place of any earlier one of its type.
    pub fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        self.0.insert(TypeId::of::<T>(), Arc::new(value));
    }

    pub fn get<T: 'static>(&self) -> Result<&T, ToolError> {
        let value = self
            .0
            .get(&TypeId::of::<T>())
            .and_then(|it| it.downcast_ref());
        value.ok_or_else(|| {
            format!(
                "the host attached no context value of type {} to this session",
                type_name::<T>()
            )
            .into()
        })
    }
}

/// What a tool knows about the call that it serves. None of it comes from the model.
#[derive(Clone)]
pub struct ToolContext {
    environment: Arc<ToolEnvironment>,
    call: u32,
    /// The id that the call had before it was cut off, if it is being taken up again.
    resumed: Option<Arc<str>>,
    busy: Weak<dyn Any + Send + Sync>,
}

impl ToolContext {
    /// The context of the generation's call number `call`. Blocking work keeps `busy` alive.
    pub(crate) fn new(
        environment: Arc<ToolEnvironment>,
        call: u32,
        busy: Weak<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            environment,
            call,
            resumed: None,
            busy,
        }
    }

    pub(crate) fn resuming(self, resumed: Option<Arc<str>>) -> Self {
        Self { resumed, ..self }
    }

    pub(crate) fn is_resumed(&self) -> bool {
        self.resumed.is_some()
    }

    pub(crate) fn call(&self) -> u32 {
        self.call
    }

    pub(crate) fn environment(&self) -> &ToolEnvironment {
        &self.environment
    }

    pub(super) fn secrets(&self) -> Secrets {
        Secrets((self.environment.secrets)())
    }

    pub(crate) fn mask(&self, output: String) -> String {
        self.secrets().mask(output)
    }

    /// Notes that the subagent has seen the file at the resolved `path` as `stamp` gives it.
    pub(super) fn stamp(&self, path: &Path, stamp: impl FnOnce() -> u64) {
        let Some(stamps) = &self.environment.stamps else {
            return;
        };
        let (path, stamp, mut stamps) =
            (path.to_string_lossy().into_owned(), stamp(), stamps.lock());
        if stamps.by_path.insert(path.clone(), stamp) != Some(stamp) {
            stamps.unrecorded.insert(self.call, (path, stamp));
        }
    }

    /// The same for a read. Only one of the `whole` file shows all that has changed in it.
    pub(super) fn stamp_read(&self, path: &Path, stamp: u64, whole: bool) {
        match self.last_stamp(path).zip(self.environment.stamps.as_ref()) {
            None => self.stamp(path, || stamp),
            Some((last, stamps)) if whole && last != stamp => {
                let (path, mut stamps) = (path.to_string_lossy().into_owned(), stamps.lock());
                stamps.unseen.insert(path.clone(), stamp);
                stamps.unrecorded.insert(self.call, (path, stamp));
            }
            Some(_) => {}
        }
    }

    pub(super) fn last_stamp(&self, path: &Path) -> Option<u64> {
        let stamps = self.environment.stamps.as_ref()?.lock();
        stamps.by_path.get(&*path.to_string_lossy()).copied()
    }

    /// The stamp that this call has added, if any.
    pub(crate) fn stamped_file(&self) -> Option<(String, u64)> {
        self.environment
            .stamps
            .as_ref()?
            .lock()
            .unrecorded
            .remove(&self.call)
    }

    /// Takes what this call has attached.
    pub(crate) fn attachments(&self) -> Vec<Media> {
        let mut all = self.environment.attachments.lock();
        let own = all.extract_if(.., |(call, _)| *call == self.call);
        own.map(|(_, media)| media).collect()
    }

    /// Adds an image or a PDF to the result of this call. This needs the feature `media`. A file that
    /// cannot be sent makes the result an error that names it.
    pub fn attach(&self, media: Media) {
        self.environment.attachments.lock().push((self.call, media));
    }

    /// The [context](crate::Task::context) of the task that the call works for.
    pub fn context<T: DeserializeOwned>(&self) -> Result<T, ToolError> {
        Ok(self.place().context()?)
    }

    /// The session and subagent that made the call.
    pub fn place(&self) -> &Place {
        &self.environment.place
    }

    /// Names this call and no other, in any session or process. Fit for an idempotency key.
    pub fn call_id(&self) -> String {
        match &self.resumed {
            Some(id) => id.to_string(),
            None => format!("{}-{}", self.environment.run.run, self.call),
        }
    }

    /// The subagent's working directory, where relative paths start.
    pub fn cwd(&self) -> &Path {
        &self.environment.paths.cwd
    }

    /// The folder for this generation's files, if the supervisor has an archive.
    pub fn artifacts(&self) -> Option<&Path> {
        self.environment.paths.artifacts.as_deref()
    }

    /// Fires when the generation is told to stop. The call's future is dropped then, so only work
    /// on another task or thread needs this.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.environment.cancel
    }

    /// The value of type `T` that the host attached to the session.
    pub fn get<T: Send + Sync + 'static>(&self) -> Result<&T, ToolError> {
        self.environment.values.get()
    }

    /// Makes `path` absolute and resolves its links, or refuses it if the subagent may not read
    /// there. It need not exist. This touches the disk, so call it within [`Self::blocking`].
    pub fn readable(&self, path: impl AsRef<Path>) -> Result<PathBuf, ToolError> {
        Ok(self.environment.paths.for_reading(path.as_ref())?)
    }

    /// Like [`Self::readable`], for a path to change. Anything inside `.git` is refused.
    pub fn writable(&self, path: impl AsRef<Path>) -> Result<PathBuf, ToolError> {
        Ok(self.environment.paths.for_writing(path.as_ref())?)
    }

    /// Runs `work` on a thread where it may block. A panic in it is passed on.
    ///
    /// Dropping the future does not stop `work`, but cancelling the subagent waits for it, up to
    /// the grace period. Long work should therefore watch [`Self::cancellation`].
    ///
    /// ```
    /// # use subagent::tools::tool_fn;
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Delete {
    ///     path: String,
    /// }
    ///
    /// let delete = tool_fn("delete", "Delete a file.", |cx, args: Delete| async move {
    ///     cx.blocking(|cx| Ok(std::fs::remove_file(cx.writable(args.path)?)?)).await?;
    ///     Ok("Deleted.")
    /// });
    /// ```
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, ToolError> + Send + 'static,
    ) -> Result<T, ToolError> {
        let busy = self.busy.upgrade().ok_or(CANCELLED)?;
        let cx = self.clone();
        let thread = tokio::task::spawn_blocking(move || {
            let _busy = busy;
            cx.check_cancelled()?;
            work(&cx)
        });
        match thread.await {
            Ok(result) => result,
            Err(error) => panic::resume_unwind(error.try_into_panic()?),
        }
    }

    pub(super) fn check_cancelled(&self) -> io::Result<()> {
        if self.environment.cancel.is_cancelled() {
            return Err(io::Error::other(CANCELLED));
        }
        Ok(())
    }

    /// `reader`, made to fail once the generation is cancelled.
    pub(super) fn until_cancelled(&self, reader: impl Read) -> impl Read {
        UntilCancelled { cx: self, reader }
    }
}

impl fmt::Debug for ToolContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolContext")
            .field("place", self.place())
            .field("call_id", &self.call_id())
            .finish_non_exhaustive()
    }
}

struct UntilCancelled<'a, R> {
    cx: &'a ToolContext,
    reader: R,
}

impl<R: Read> Read for UntilCancelled<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.cx.check_cancelled()?;
        self.reader.read(buffer)
    }
}
