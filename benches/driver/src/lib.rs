//! What the two `subagent` drivers share.

use std::{
    env,
    path::{Path, PathBuf},
};

use bench_common::Result;

/// The folder of the file that the subagents read.
pub fn workspace() -> Result<PathBuf> {
    let file = env::var("BENCH_FILE")?;
    Ok(Path::new(&file)
        .parent()
        .ok_or("BENCH_FILE has no folder")?
        .into())
}

/// A new folder for the archive if `BENCH_ARCHIVE` is set. It is left for the caller to delete.
pub fn storage() -> Result<Option<PathBuf>> {
    match env::var_os("BENCH_ARCHIVE") {
        Some(_) => Ok(Some(tempfile::tempdir_in(workspace()?)?.keep())),
        None => Ok(None),
    }
}
