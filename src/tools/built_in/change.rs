//! How `edit` and `write` change a file: one at a time, and in one step.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use rustix::fs::Access;
use tokio::sync::Mutex;

use super::require_file;
use crate::tools::{ToolContext, ToolError};

/// Keeps changes to one file apart.
#[derive(Default)]
pub(super) struct Changes {
    files: Locks,
}

impl Changes {
    /// Runs `change` with the resolved `path`, while nothing else changes that file.
    ///
    /// The lock belongs to the thread, so dropping the future does not release it early.
    pub async fn apply<T: Send + 'static>(
        self: Arc<Self>,
        cx: &ToolContext,
        path: String,
        change: impl FnOnce(&Path) -> Result<T, ToolError> + Send + 'static,
    ) -> Result<T, ToolError> {
        cx.blocking(move |cx| {
            if path.ends_with('/') {
                return Err("the path names a directory".into());
            }
            let path = cx.writable(path)?;
            let _file = self.files.get(path.clone()).blocking_lock_owned();
            cx.check_cancelled()?;
            change(&path)
        })
        .await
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
pub(super) fn save(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let existing = match fs::symlink_metadata(path) {
        Ok(metadata) => {
            require_file(&metadata)?;
            // A rename would replace even a read-only file.
            rustix::fs::access(path, Access::WRITE_OK)?;
            Some(metadata)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(folder)?;
            None
        }
        Err(error) => return Err(error),
    };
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
    draft.persist(path)?;
    Ok(())
}
