//! Which paths a generation's file tools may touch.
//!
//! A path is judged by where it really leads, and the tool then works on that resolved path.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};

use crate::protocol::text;

/// Linux's own limits.
const MAX_PATH_BYTES: usize = 4096;
const MAX_LINKS: u32 = 40;

/// Opening a FIFO must not wait for a writer, nor opening a terminal adopt it.
const READ: OFlags = OFlags::RDONLY
    .union(OFlags::CLOEXEC)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY);

/// The granted paths. All are absolute, with links resolved. Every method may block.
#[derive(Clone, Debug)]
pub(crate) struct PathGrant {
    pub cwd: PathBuf,
    pub writable: Arc<[PathBuf]>,
    /// Those that may only be read.
    pub readable: Vec<PathBuf>,
    /// Writable too.
    pub artifacts: Option<PathBuf>,
}

impl PathGrant {
    /// Resolves the working directory for a child, which must exist inside `writable`.
    pub fn directory(&self, path: &Path) -> Result<PathBuf, String> {
        let real = self.resolve(path)?.path;
        let real = confine(path, real, self.writable.iter(), "used as a directory")?;
        match fs::metadata(&real) {
            Ok(metadata) if metadata.is_dir() => Ok(real),
            Ok(_) => Err(format!("{} is not a directory", path.display())),
            Err(error) => Err(format!("{}: {error}", path.display())),
        }
    }

    pub(super) fn for_reading(&self, path: &Path) -> Result<PathBuf, String> {
        confine(path, self.resolve(path)?.path, self.read_roots(), "read")
    }

    pub(super) fn for_writing(&self, path: &Path) -> Result<PathBuf, String> {
        let resolved = self.resolve(path)?;
        if resolved.through_git {
            let path = path.display();
            return Err(format!("{path} is part of .git, which is never written"));
        }
        confine(path, resolved.path, self.write_roots(), "written")
    }

    /// Opens `path` for reading, if it is granted, and gives where it leads.
    pub(super) fn open(&self, path: &Path) -> io::Result<(PathBuf, File)> {
        // A path with no link or `..` in it is already resolved, and Linux can check that as it
        // opens the file, which saves a system call for each component.
        #[cfg(target_os = "linux")]
        {
            let plain = self.absolute(path);
            let no_links = rustix::fs::ResolveFlags::NO_SYMLINKS;
            if plain.components().all(|part| part != Component::ParentDir)
                && self.read_roots().any(|root| plain.starts_with(root))
                && let Ok(file) =
                    rustix::fs::openat2(rustix::fs::CWD, &plain, READ, Mode::empty(), no_links)
            {
                return Ok((plain.components().collect(), file.into()));
            }
        }
        let real = self.for_reading(path).map_err(io::Error::other)?;
        open_resolved(&real).map(|file| (real, file))
    }

    fn write_roots(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.writable.iter().chain(&self.artifacts)
    }

    fn read_roots(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.write_roots().chain(&self.readable)
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        let in_home = |rest| Some(env::home_dir()?.join(rest));
        let expanded = path.strip_prefix("~").ok().and_then(in_home);
        self.cwd.join(expanded.as_deref().unwrap_or(path))
    }

    fn resolve(&self, path: &Path) -> Result<Resolved, String> {
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return Err(format!("the path is longer than {MAX_PATH_BYTES} bytes"));
        }
        let mut resolved = Resolved::default();
        match resolved.follow(&self.absolute(path)) {
            Some(()) => Ok(resolved),
            None => Err(format!("{} leads through too many links", path.display())),
        }
    }
}

/// Opens for reading a path that is already resolved and confined.
pub(super) fn open_resolved(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, READ, Mode::empty())?.into())
}

/// Ignores case, as some file systems do.
pub(super) fn is_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

fn confine<'a>(
    asked: &Path,
    real: PathBuf,
    roots: impl Iterator<Item = &'a PathBuf> + Clone,
    verb: &str,
) -> Result<PathBuf, String> {
    if roots.clone().any(|root| real.starts_with(root)) {
        return Ok(real);
    }
    Err(format!(
        "{} leads outside the paths that may be {verb}: {}",
        asked.display(),
        text::some_of(roots.map(|root| root.display()))
    ))
}

/// Where a path leads. Unlike with [`fs::canonicalize`], that need not exist.
#[derive(Default)]
struct Resolved {
    path: PathBuf,
    links: u32,
    through_git: bool,
}

impl Resolved {
    /// Goes on along `path`. `None` if there are too many links.
    fn follow(&mut self, path: &Path) -> Option<()> {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => _ = self.path.pop(),
                Component::RootDir | Component::Prefix(_) => self.path.push(component),
                Component::Normal(name) => {
                    self.through_git |= is_git(name);
                    self.path.push(name);
                    // What cannot be read as a link is not one, or cannot be opened either.
                    if let Ok(target) = fs::read_link(&self.path) {
                        self.links += 1;
                        if self.links > MAX_LINKS {
                            return None;
                        }
                        self.path.pop();
                        self.follow(&target)?;
                    }
                }
            }
        }
        Some(())
    }
}
