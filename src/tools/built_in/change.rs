//! How `edit` and `write` change a file: one at a time, and in one step.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata, Permissions, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::fs::Access;
use tokio::sync::Mutex;

use super::{
    checks::require_file,
    stamp::{ABSENT, stamp},
};
use crate::tools::{ToolContext, ToolError, path_grant};

/// The whole file is held in memory.
const MAX_MIB: u64 = 16;
/// How long to wait for another process's lock. Ours hold one for milliseconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// Keeps changes to one file apart.
#[derive(Default)]
pub(super) struct Changes {
    files: Locks,
}

/// A file as it is before a change.
pub(super) struct Existing {
    pub bytes: Vec<u8>,
    /// The subagent has seen it, and it has changed since.
    pub is_stale: bool,
    metadata: Metadata,
    /// Locked against other processes.
    file: File,
}

impl Drop for Existing {
    fn drop(&mut self) {
        // Closing is not enough: a child process between fork and exec shares the descriptor.
        _ = self.file.unlock();
    }
}

impl Changes {
    /// Saves what `change` makes of the file at `path`, or of none, while no other subagent of any
    /// process changes it.
    ///
    /// The locks belong to the thread, so dropping the future does not release them early.
    pub async fn apply<T: Send + 'static>(
        self: Arc<Self>,
        cx: &ToolContext,
        path: String,
        change: impl FnOnce(&ToolContext, Option<&Existing>) -> Result<(Vec<u8>, T), ToolError>
        + Send
        + 'static,
    ) -> Result<T, ToolError> {
        cx.blocking(move |cx| {
            if path.ends_with('/') {
                return Err("the path names a directory".into());
            }
            let path = cx.writable(path)?;
            let _in_turn = self.files.get(path.clone()).blocking_lock_owned();
            let existing = Existing::lock(cx, &path)?;
            let (content, result) = change(cx, existing.as_ref())?;
            if existing.is_none() && cx.last_stamp(&path).is_some_and(|seen| seen != ABSENT) {
                cx.stamp_read(&path, ABSENT, true);
                return Err(
                    "it was moved or deleted since you saw it. To create it anew, write it again"
                        .into(),
                );
            }
            let saved = save(&path, &content, existing.as_ref().map(|it| &it.metadata))?;
            // An edit of one place does not show the subagent what others did to the rest.
            if !existing.is_some_and(|it| it.is_stale) {
                cx.stamp(&path, || stamp(&saved, &content));
            }
            Ok(result)
        })
        .await
    }
}

impl Existing {
    fn lock(cx: &ToolContext, path: &Path) -> Result<Option<Self>, ToolError> {
        let began = Instant::now();
        loop {
            cx.check_cancelled()?;
            let file = match fs::symlink_metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                metadata => {
                    require_file(&metadata?).and_then(|()| path_grant::open_resolved(path))?
                }
            };
            // Where the file system has no locks, changes are still apart within this process.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                if began.elapsed() > LOCK_PATIENCE {
                    return Err("another program has it locked".into());
                }
                thread::sleep(Duration::from_millis(1));
                continue;
            }
            let mut existing = Self {
                bytes: Vec::new(),
                is_stale: false,
                metadata: file.metadata()?,
                file,
            };
            // Whoever had the lock before may have put another file in its place.
            if fs::symlink_metadata(path).is_ok_and(|now| now.ino() == existing.metadata.ino()) {
                existing.read(cx, path)?;
                return Ok(Some(existing));
            }
        }
    }

    fn read(&mut self, cx: &ToolContext, path: &Path) -> Result<(), ToolError> {
        if self.metadata.len() > MAX_MIB << 20 {
            return Err(format!("it is larger than {MAX_MIB} MiB").into());
        }
        self.file.read_to_end(&mut self.bytes)?;
        self.is_stale = cx
            .last_stamp(path)
            .is_some_and(|seen| seen != stamp(&self.metadata, &self.bytes));
        Ok(())
    }
}

/// A fair lock for each file in use.
#[derive(Default)]
struct Locks(parking_lot::Mutex<HashMap<PathBuf, Weak<Mutex<()>>>>);

impl Locks {
    fn get(&self, key: PathBuf) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let entry = locks.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let lock = Arc::default();
            *entry = Arc::downgrade(&lock);
            lock
        })
    }
}

/// Makes `content` the file at the resolved `path`, whole or not at all. An existing file keeps
/// its mode, and its owner if this process may give files away.
fn save(path: &Path, content: &[u8], existing: Option<&Metadata>) -> io::Result<Metadata> {
    let folder = path.parent().unwrap_or(path);
    match existing {
        // A rename would replace even a read-only file.
        Some(_) => rustix::fs::access(path, Access::WRITE_OK)?,
        None => fs::create_dir_all(folder)?,
    }
    // The umask decides a new file's mode. A replacement is private until it has the old one.
    let mode = if existing.is_some() { 0o600 } else { 0o666 };
    let mut draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)?;
    draft.write_all(content)?;
    if let Some(old) = existing {
        _ = fchown(&draft, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(&draft, None, Some(old.gid())));
        draft.as_file().set_permissions(old.permissions())?;
    }
    let metadata = draft.as_file().metadata()?;
    // Otherwise a power cut could leave the file's name with none of its content.
    draft.as_file().sync_all()?;
    match existing {
        Some(_) => draft.persist(path)?,
        // Another process may have made the file since.
        None => draft.persist_noclobber(path)?,
    };
    // The model is about to be told that it is saved. Some file systems cannot sync a folder.
    _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(metadata)
}
