//! Reading files, while noting what went wrong and which changes would alter the result.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::file;

/// Something wrong with a file. The other files are used all the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// The file or folder.
    pub path: PathBuf,
    /// The cause, and what came of it.
    pub message: String,
}

impl Problem {
    pub(super) fn new(path: &Path, message: impl ToString) -> Self {
        Self {
            // JSON cannot hold a name that is not UTF-8.
            path: path.to_string_lossy().into_owned().into(),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.message)
    }
}

/// The entries of a folder that count. Hidden ones, such as editors' lock files, never do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entries {
    Markdown,
    Folders,
}

impl Entries {
    fn include(self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        !name.as_encoded_bytes().starts_with(b".")
            && match self {
                Self::Markdown => is_markdown(path),
                Self::Folders => path.is_dir() || path.is_symlink(),
            }
    }
}

/// Everything that one reading depended on. No path in it passes through a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Footprint {
    /// Each name that was looked up, on the way to a file too, and where it led, if anywhere.
    lookups: BTreeMap<PathBuf, Option<PathBuf>>,
    listings: Vec<(PathBuf, Entries)>,
}

impl Footprint {
    /// The folders in which a change can matter, some more than once.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        let listed = self.listings.iter().map(|(dir, _)| dir.as_path());
        let searched = self.lookups.keys().filter_map(|path| path.parent());
        searched.chain(listed)
    }

    pub fn depends_on(&self, path: &Path) -> bool {
        self.lookups.contains_key(path)
            || (self.listings.iter())
                .any(|(dir, entries)| path.parent() == Some(dir) && entries.include(path))
    }

    /// Follows `path` as the kernel would, noting each step.
    fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let Some(parent) = path.parent() else {
            return Some(path.into());
        };
        let mut dir = self.resolve(parent)?;
        let Some(name) = path.file_name() else {
            dir.pop();
            return Some(dir);
        };
        let entry = dir.join(name);
        if let Some(known) = self.lookups.get(&entry) {
            return known.clone();
        }
        // Noted before it is followed, so that a circle of links ends.
        self.lookups.insert(entry.clone(), None);
        let real = match fs::read_link(&entry) {
            Ok(target) => self.resolve(&dir.join(target))?,
            Err(not_a_link) if not_a_link.kind() == ErrorKind::InvalidInput => entry.clone(),
            Err(_) => return None,
        };
        self.lookups.insert(entry, Some(real.clone()));
        Some(real)
    }
}

/// One reading of the disk.
#[derive(Default)]
pub(super) struct Disk {
    pub footprint: Footprint,
    pub problems: Vec<Problem>,
    /// While a project's files are read: the folder that their links must not leave.
    pub project: Option<PathBuf>,
}

impl Disk {
    pub fn report(&mut self, path: &Path, message: impl ToString) {
        self.problems.push(Problem::new(path, message));
    }

    /// `path` with its links resolved, if it exists.
    pub fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        self.footprint.resolve(path)
    }

    /// The nearest folder `name` at or above `start`, whose project it enters.
    pub fn nearest(&mut self, start: &Path, name: &str) -> Option<PathBuf> {
        let has_it = |dir: &&Path| {
            self.resolve(&dir.join(name))
                .is_some_and(|real| real.is_dir())
        };
        let dir = start.ancestors().find(has_it)?;
        self.enter_project(dir);
        Some(dir.join(name))
    }

    /// The `entries` of `dir` in order of name. A missing folder has none.
    pub fn list(&mut self, dir: &Path, entries: Entries) -> Vec<PathBuf> {
        if let Some(real) = self.resolve(dir) {
            self.footprint.listings.push((real, entries));
        }
        let listing = fs::read_dir(dir).and_then(|all| all.map(|e| Ok(e?.path())).collect());
        let mut paths: Vec<_> = listing.unwrap_or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                self.report(dir, error);
            }
            Vec::new()
        });
        paths.retain(|path| entries.include(path));
        paths.sort();
        paths
    }

    /// The text of a file, or `None` if there is no such file.
    pub fn read(&mut self, path: &Path) -> Result<Option<String>, String> {
        self.resolve(path);
        let text = file::text(path)?;
        if text
            .iter()
            .any(|text| text.contains([char::REPLACEMENT_CHARACTER, '\0']))
        {
            self.report(path, "some characters are unreadable; save it as UTF-8");
        }
        Ok(text)
    }

    /// From now on, files come from the project that `folder` is part of: its git repository, or
    /// else that folder. A home folder that is kept in git is no project of all that lies in it.
    pub fn enter_project(&mut self, folder: &Path) {
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let mut above = (folder.ancestors()).take_while(|it| Some(*it) != home.as_deref());
        let repository = above.find(|it| it.join(".git").exists());
        self.project = Some(repository.unwrap_or(folder).into());
    }

    /// The same as [`Self::read`], for a file that joins a prompt. A project must not get the
    /// user's other files or a file of keys in there by linking to them.
    pub fn read_markdown(&mut self, path: &Path) -> Result<Option<String>, String> {
        if let Some((real, project)) = self.resolve(path).zip(self.project.as_ref())
            && !real.starts_with(project)
        {
            return Err(format!(
                "it leads to {}, outside its project",
                real.display()
            ));
        }
        match self.resolve(path).filter(|_| path.is_symlink()) {
            Some(real) if !is_markdown(&real) && !is_rules(&real) => Err(format!(
                "it is a link to {}, which is no `.md` file",
                real.display()
            )),
            _ => self.read(path),
        }
    }
}

fn is_markdown(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("md"))
}

/// Other programs keep their instructions in `.rules`, `.cursorrules` and the like.
fn is_rules(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"rules")
}
