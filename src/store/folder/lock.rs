//! Who may write a session folder, and who may clean it.
//!
//! These are OS file locks, so each is independent of the others, also within one process, and
//! ends with its holder however that dies.
//!
//! - The writer locks `writer.lock` exclusively.
//! - A session that refers to another's runs locks that folder itself, shared.
//! - A cleaner locks the folder exclusively and then looks for a writer. A writer holds the folder
//!   shared while it takes its own lock, so it cannot slip in behind that look.

use std::{
    fs::{File, TryLockError},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rustix::fs::OFlags;

use super::files::{self, At};

pub const WRITER_LOCK: &str = "writer.lock";

/// A held lock.
#[derive(Debug)]
pub struct Lease(File);

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing is not enough: a child process between fork and exec shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl Lease {
    /// Keeps cleaners out of a session folder, after waiting for one that is in it.
    pub fn share(folder: &Path) -> io::Result<Self> {
        let file = files::open(folder, OFlags::DIRECTORY)?;
        file.lock_shared().at(folder)?;
        Ok(Self(file))
    }

    /// The right to clean a session folder, unless a session refers to it.
    pub fn clean(folder: &Path) -> io::Result<Option<Self>> {
        let file = files::open(folder, OFlags::DIRECTORY)?;
        Ok(taken(file.try_lock()).at(folder)?.then(|| Self(file)))
    }

    /// The right to write a session folder, which is created if need be, unless it has a writer.
    pub fn write(folder: &Path) -> io::Result<Option<Self>> {
        let path = folder.join(WRITER_LOCK);
        let (_no_cleaner, file) = loop {
            files::create_folder(folder)?;
            let opened = Self::share(folder)
                .and_then(|lease| Ok((lease, files::open(&path, OFlags::CREATE | OFlags::RDWR)?)));
            match opened {
                // The cleaner that we waited for has deleted the folder.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => break opened?,
            }
        };
        while !taken(file.try_lock()).at(&path)? {
            // Whoever only looks holds the lock shared, and is gone in a moment.
            if has_writer(folder) {
                return Ok(None);
            }
        }
        Ok(Some(Self(file)))
    }

    /// For the right to write: puts a new epoch in the file, or checks that it still has the `expected` one.
    /// It needs no sync, since no writer outlives a power cut.
    pub fn begin_epoch(&self, expected: Option<u64>) -> io::Result<Option<u64>> {
        let mut last = [0; 8];
        self.0.read_at(&mut last, 0)?;
        if expected.is_some_and(|epoch| epoch.to_le_bytes() != last) {
            return Ok(None);
        }
        let epoch = expected.unwrap_or_else(|| fastrand::u64(1..));
        self.0.write_all_at(&epoch.to_le_bytes(), 0)?;
        Ok(Some(epoch))
    }
}

/// Whether a session is open. In doubt, it is.
pub fn has_writer(folder: &Path) -> bool {
    match files::open(&folder.join(WRITER_LOCK), OFlags::RDONLY).map(Lease) {
        Ok(look) => look.0.try_lock_shared().is_err(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

fn taken(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
