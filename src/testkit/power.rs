//! What a power cut does to files: it keeps what was synced, and any part of the rest.
//!
//! It assumes no more than POSIX promises. Syncing a file keeps its contents, and only syncing its
//! folder keeps its name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    mem::take,
    path::{Path, PathBuf},
};

use fastrand::Rng;

use crate::store::DiskOp;

/// A disk writes each of these whole or not at all, in any order.
const SECTOR: usize = 512;

#[derive(Debug, Default)]
pub struct Unsynced {
    /// What each changed file held when it was last synced.
    contents: BTreeMap<PathBuf, Vec<u8>>,
    /// The files and folders that were made since the folder above them was last synced.
    names: BTreeSet<PathBuf>,
}

impl Unsynced {
    /// `op` is about to happen.
    pub fn note(&mut self, op: DiskOp) {
        match op {
            DiskOp::MakeFolder(path) => self.note_name(path),
            DiskOp::Write(path) => {
                self.note_name(path);
                (self.contents.entry(path.into()))
                    .or_insert_with(|| fs::read(path).unwrap_or_default());
            }
            DiskOp::Sync(path) => {
                self.contents.remove(path);
                self.names.retain(|name| name.parent() != Some(path));
            }
            DiskOp::SyncAll => *self = Self::default(),
        }
    }

    fn note_name(&mut self, path: &Path) {
        self.names.extend((!path.exists()).then(|| path.into()));
    }

    /// One cut in three loses everything that it may. The others lose each part or keep it, at random.
    pub fn lose_some(&mut self, rng: &mut Rng) {
        let loses_all = rng.u8(..3) == 0;
        let mut loses = || loses_all || rng.bool();
        for (path, synced) in take(&mut self.contents) {
            let written = fs::read(&path).unwrap_or_default();
            let mut left = vec![0; if loses() { synced.len() } else { written.len() }];
            for (index, sector) in left.chunks_mut(SECTOR).enumerate() {
                let source = if loses() { &synced } else { &written };
                let source = source.get(index * SECTOR..).unwrap_or_default();
                sector
                    .iter_mut()
                    .zip(source)
                    .for_each(|(byte, kept)| *byte = *kept);
            }
            // Its folder may be gone.
            let _ = fs::write(path, left);
        }
        for path in take(&mut self.names).into_iter().filter(|_| loses()) {
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
}
