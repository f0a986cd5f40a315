//! Hearing of changes to the files that were read.

use std::{collections::BTreeSet, io};

use notify::{ErrorKind, Event, EventKindMask, PathOp, RecommendedWatcher, Watcher};

use super::disk::Footprint;

/// Calls `changed` whenever something in `footprint` changes, until the watcher is dropped.
///
/// It watches each folder on the way to a file, and never the file, so a rename, a new folder and
/// a link that is pointed elsewhere all look alike. After a change the folders may be other ones
/// under the same names: replace the watcher.
pub(super) fn watch(
    footprint: Footprint,
    changed: impl Fn() + Send + 'static,
) -> notify::Result<RecommendedWatcher> {
    let folders: BTreeSet<_> = footprint.folders().collect();
    let mut pending: Vec<_> = folders
        .into_iter()
        .map(PathOp::watch_non_recursive)
        .collect();

    let handler = move |event: notify::Result<Event>| {
        let matters = |event: Event| {
            event.need_rescan() || event.paths.iter().any(|path| footprint.depends_on(path))
        };
        if event.ok().is_none_or(matters) {
            changed();
        }
    };
    // CORE leaves out reads, which would make each reload cause the next.
    let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(handler, config)?;

    while let Err(failure) = watcher.update_paths(pending) {
        match &failure.source.kind {
            // Gone since it was read, or an ancestor that may be crossed but not listed.
            ErrorKind::PathNotFound => {}
            ErrorKind::Io(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            _ => return Err(failure.source),
        }
        pending = failure.remaining;
    }
    Ok(watcher)
}
