//! The walk that `grep` and `find` share: parallel, yet with the same result every time.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use globset::{GlobBuilder, GlobMatcher};
use ignore::{DirEntry, WalkBuilder, WalkState};
use parking_lot::RwLock;

use crate::tools::{ToolContext, ToolError, output::MAX_BYTES, path_grant};

/// A file or tree to search. No link beneath its root is followed, so the walk stays inside it.
pub(super) struct Walk<'a> {
    cx: &'a ToolContext,
    root: PathBuf,
}

impl<'a> Walk<'a> {
    pub fn new(cx: &'a ToolContext, root: PathBuf) -> Self {
        Self { cx, root }
    }

    /// `path` as the model should write it in its next call.
    pub fn name(&self, path: &Path) -> String {
        let short = path.strip_prefix(self.cx.cwd()).unwrap_or(path);
        short.to_string_lossy().into_owned()
    }

    /// Makes a test of paths from a glob. One with no `/` is for the name, at any depth; any other
    /// is for the path from the root, or as [`Self::name`] gives it. A leading `!` inverts it.
    pub fn glob(&self, pattern: &str) -> Result<impl Fn(&Path) -> bool + Sync, ToolError> {
        let (inverted, pattern) = match pattern.strip_prefix('!') {
            Some(rest) => (true, rest),
            None => (false, pattern),
        };
        let pattern = pattern.trim_end_matches('/');
        let by_name = !pattern.contains('/');
        let glob: GlobMatcher = GlobBuilder::new(pattern.trim_start_matches("./"))
            .literal_separator(true)
            .empty_alternates(true)
            .build()?
            .compile_matcher();
        let bases = match pattern.starts_with('/') {
            true => vec![PathBuf::new()],
            false => vec![self.root.clone(), self.cx.cwd().to_owned()],
        };
        Ok(move |path: &Path| {
            let from = |base| {
                path.strip_prefix(base)
                    .is_ok_and(|rest| glob.is_match(rest))
            };
            let matches = match by_name {
                true => path.file_name().is_some_and(|name| glob.is_match(name)),
                false => bases.iter().any(from),
            };
            matches != inverted
        })
    }

    /// Returns what the visitors make of the entries that are not ignored, in path order. That is
    /// everything, or else more than fits in `limit` results and the output.
    ///
    /// `visitor` is called once for each thread.
    pub fn collect<V>(
        &self,
        limit: usize,
        visitor: impl Fn() -> V,
    ) -> Result<Vec<String>, ToolError>
    where
        V: FnMut(&DirEntry) -> Vec<String> + Send,
    {
        let first = &RwLock::new(First::new(limit));
        self.builder().build_parallel().run(|| {
            let mut visit = visitor();
            Box::new(move |entry| {
                if self.cx.cancellation().is_cancelled() {
                    return WalkState::Quit;
                }
                let (path, results) = match entry {
                    Ok(entry) if first.read().is_past(entry.path()) => return WalkState::Skip,
                    Ok(entry) => {
                        let results = visit(&entry);
                        (entry.into_path(), results)
                    }
                    Err(error) => match unreadable(&error) {
                        Some((path, why)) => (path.to_owned(), vec![self.skipped(path, why)]),
                        None => return WalkState::Continue,
                    },
                };
                if !results.is_empty() {
                    first.write().insert(path, results);
                }
                WalkState::Continue
            })
        });
        self.cx.check_cancelled()?;
        let by_path = std::mem::take(&mut first.write().by_path);
        Ok(by_path.into_values().flatten().collect())
    }

    /// A result that says why `path` was not searched, so that nobody takes it for having no match.
    pub fn skipped(&self, path: &Path, why: impl std::fmt::Display) -> String {
        format!("[{} was not searched: {why}]", self.name(path))
    }

    fn builder(&self) -> WalkBuilder {
        let above = || self.root.ancestors();
        let mut builder = WalkBuilder::new(&self.root);
        builder
            .standard_filters(false)
            .parents(true)
            .git_exclude(true)
            .git_ignore(!above().any(has_endless_gitignore))
            // Inside a repository this keeps out the rules of the folders above it.
            .require_git(above().any(|folder| folder.join(".git").exists()))
            .filter_entry(|entry| {
                let is_directory = entry.file_type().is_some_and(|kind| kind.is_dir());
                !(path_grant::is_git(entry.file_name())
                    || (is_directory && has_endless_gitignore(entry.path())))
            });
        builder
    }
}

/// The walker would read a FIFO or a device by that name for ever.
fn has_endless_gitignore(folder: &Path) -> bool {
    fs::metadata(folder.join(".gitignore")).is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// What could not be read and why, unless `error` is only about a bad rule in an ignore file.
fn unreadable(error: &ignore::Error) -> Option<(&Path, &std::io::Error)> {
    match error {
        ignore::Error::WithDepth { err, .. } => unreadable(err),
        ignore::Error::WithPath { path, err } => Some((path, err.io_error()?)),
        _ => None,
    }
}

/// The results that come first in path order, in whatever order they arrive.
struct First {
    by_path: BTreeMap<PathBuf, Vec<String>>,
    limit: usize,
    count: usize,
    bytes: usize,
}

impl First {
    fn new(limit: usize) -> Self {
        Self {
            by_path: BTreeMap::new(),
            limit,
            count: 0,
            bytes: 0,
        }
    }

    fn overflows(&self, count: usize, bytes: usize) -> bool {
        count > self.limit || bytes > MAX_BYTES
    }

    /// Whether nothing at or beneath `path` can be among the first any more.
    fn is_past(&self, path: &Path) -> bool {
        self.overflows(self.count, self.bytes)
            && self
                .by_path
                .last_key_value()
                .is_some_and(|(last, _)| path > last)
    }

    fn insert(&mut self, path: PathBuf, results: Vec<String>) {
        let size = |results: &[String]| results.iter().map(String::len).sum::<usize>();
        self.count += results.len();
        self.bytes += size(&results);
        self.by_path.entry(path).or_default().extend(results);
        while let Some((_, last)) = self.by_path.last_key_value()
            && let (count, bytes) = (self.count - last.len(), self.bytes - size(last))
            && self.overflows(count, bytes)
        {
            (self.count, self.bytes) = (count, bytes);
            self.by_path.pop_last();
        }
    }
}
