//! A git worktree and branch for one subagent. Everything here blocks.
//!
//! Work is never lost: a worktree is removed only when git confirms that nothing in it changed.

mod git;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, TryLockError},
    os::unix::{ffi::OsStringExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
    process::{Command, Output},
    thread,
    time::Duration,
};

pub(crate) use git::Git;
use git::{MAX_TEXT_BYTES, complaint};

use crate::protocol::text::{head, some_of};

/// A worktree, which need not exist yet. Dropping it leaves it on disk.
#[derive(Clone)]
pub(crate) struct Worktree {
    pub git: Git,
    pub path: PathBuf,
    /// The folder inside it that answers to the one it was opened from.
    pub cwd: PathBuf,
    pub branch: String,
    /// The commit that it began from.
    pub base: String,
    /// The top of the checkout that it was opened from.
    origin: PathBuf,
    /// The `.git` folder that all the repository's worktrees share.
    repository: PathBuf,
}

impl Worktree {
    /// Works out a worktree at `path` on `branch`, from the `HEAD` of the repository that `root` is
    /// in, for a subagent that would otherwise work in `cwd`. It creates only the folder above `path`.
    ///
    /// A follow-up passes the `base` of the first, and gets back whatever is left of that one.
    pub fn plan(
        git: Git,
        root: &Path,
        cwd: &Path,
        path: &Path,
        branch: &str,
        base: Option<&str>,
    ) -> Result<Self, String> {
        // Git is never left to find the repository from `cwd`: a tracked folder can be laid out as
        // one, with a configuration that runs commands. No clone can bring a `.git` along.
        let top = |folder: &'_ Path| {
            folder
                .ancestors()
                .find(|it| it.join(".git").exists())
                .map(PathBuf::from)
        };
        let origin = top(root)
            .ok_or_else(|| format!("a worktree needs a git repository at {}", root.display()))?;
        let subfolder = cwd
            .strip_prefix(&origin)
            .ok()
            .filter(|_| top(cwd).as_ref() == Some(&origin));
        let subfolder = subfolder.ok_or_else(|| {
            format!("a worktree is made only of the workspace's own repository, and {} is not part of that", cwd.display())
        })?;
        let ask = |args: &[&str]| git.run(git.at(&origin).arg("rev-parse").args(args));
        let repository = ask(&["--git-common-dir"]).map_err(|cause| {
            format!(
                "a worktree needs a git repository at {}: {cause}",
                root.display()
            )
        })?;
        let latest_commit = || {
            let head = ask(&["--verify", "HEAD^{commit}"]).map(as_text);
            head.map_err(|_| format!("a worktree needs a commit, and {} has none", root.display()))
        };
        let (folder, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or("a worktree needs a name")?;
        let made = private_folder(folder).and_then(|()| folder.canonicalize());
        let path = made.map_err(|error| describe(folder, error))?.join(name);
        Ok(Self {
            cwd: path.join(subfolder).components().collect(),
            path,
            branch: branch.into(),
            base: base.map_or_else(latest_commit, |base| Ok(base.into()))?,
            repository: (origin.join(as_path(repository)).canonicalize())
                .map_err(|error| describe(&origin, error))?,
            origin,
            git,
        })
    }

    /// Makes it exist, and gives the real path of [`Self::cwd`].
    pub fn open(&self) -> Result<PathBuf, String> {
        match self.is_whole() {
            true => self
                .git
                .run(self.inside().args(["rev-parse", "HEAD"]))
                .map(drop)?,
            false => self.check_out()?,
        }
        // Git makes no folder that has no tracked file.
        let made = fs::create_dir_all(&self.cwd).and_then(|()| self.cwd.canonicalize());
        let cwd = made.map_err(|error| describe(&self.cwd, error))?;
        match cwd.starts_with(&self.path) {
            true => Ok(cwd),
            false => Err(format!("{} is outside the worktree", cwd.display())),
        }
    }

    /// The part of the worktree that answers to `folder`, if that holds any of the checkout.
    pub fn counterpart(&self, folder: &Path) -> Option<PathBuf> {
        match folder.strip_prefix(&self.origin) {
            Ok(within) => Some(self.path.join(within).components().collect()),
            Err(_) => self.origin.starts_with(folder).then(|| self.path.clone()),
        }
    }

    /// Removes the worktree and its branch if nothing changed. Otherwise says what is kept, and why.
    pub fn close(self) -> Option<String> {
        if !self.is_whole() {
            let cleared = self
                .lock()
                .and_then(|_lock| self.clear().and_then(|()| self.delete_branch()));
            return cleared.err().map(|cause| {
                format!(
                    "it has no folder, and its branch is kept: {}",
                    head(&cause, MAX_TEXT_BYTES)
                )
            });
        }
        let kept = match self.changes() {
            Ok(None) => self.remove().err()?,
            Ok(Some(summary)) => summary,
            Err(cause) => format!("kept, as its changes could not be checked: {cause}"),
        };
        Some(head(&kept, MAX_TEXT_BYTES).into())
    }

    /// A file that exists while git makes or removes the worktree, which a stop may cut short.
    fn partial_mark(&self) -> PathBuf {
        self.path.with_extension("partial")
    }

    fn is_whole(&self) -> bool {
        self.path.exists() && !self.partial_mark().exists()
    }

    /// Runs `work` under the mark, which stays if that was killed.
    fn marked(&self, work: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
        let mark = self.partial_mark();
        File::create(&mark).map_err(|error| describe(&mark, error))?;
        let done = work();
        if done.is_ok() || !self.git.processes.is_killed() {
            _ = fs::remove_file(mark);
        }
        done
    }

    /// Removes what there is of a worktree that is not whole, and so holds nobody's work.
    fn clear(&self) -> Result<(), String> {
        if self.path.exists() {
            fs::remove_dir_all(&self.path).map_err(|error| describe(&self.path, error))?;
        }
        // Git may still list it, and have it locked as being set up.
        _ = self.git.run(
            self.outside()
                .args(["worktree", "remove", "-ff"])
                .arg(&self.path),
        );
        _ = fs::remove_file(self.partial_mark());
        Ok(())
    }

    fn has_branch(&self) -> bool {
        self.git
            .run(
                self.outside()
                    .args(["show-ref", "--verify", &self.reference()]),
            )
            .is_ok()
    }

    /// Git refuses if the branch has moved from its base.
    fn delete_branch(&self) -> Result<(), String> {
        let deleted =
            self.git.run(
                self.outside()
                    .args(["update-ref", "-d", &self.reference(), &self.base]),
            );
        deleted.map(drop).or_else(|cause| {
            match self.has_branch() || self.git.processes.is_killed() {
                true => Err(cause),
                false => Ok(()),
            }
        })
    }

    fn check_out(&self) -> Result<(), String> {
        let _lock = self.lock()?;
        self.clear()?;
        let mut add = self.outside();
        add.args(["worktree", "add", "--quiet"]);
        match self.has_branch() {
            true => add.arg("--").arg(&self.path).arg(&self.branch),
            false => add
                .args(["-b", &self.branch, "--"])
                .arg(&self.path)
                .arg(&self.base),
        };
        self.marked(|| {
            // Git would make it readable by all, also in a folder for temporary files.
            private_folder(&self.path).map_err(|error| describe(&self.path, error))?;
            self.git.run(&mut add).map(drop).map_err(|cause| {
                _ = fs::remove_dir(&self.path);
                format!("cannot create a worktree: {cause}")
            })
        })
    }

    fn changes(&self) -> Result<Option<String>, String> {
        let read = |args: &[&str]| self.git.run(self.inside().args(args)).map(as_text);
        // Git overlooks changes to a file that is marked `--assume-unchanged`.
        self.git
            .run(
                self.inside()
                    .args(["update-index", "-q", "--really-refresh"]),
            )
            .ok();
        let status = self.git.run(self.inside().args([
            "status",
            "--porcelain",
            "--ignored",
            "--untracked-files=normal",
            "--ignore-submodules=none",
        ]))?;
        // A folder that git cannot read is only a warning to it.
        if !status.stderr.is_empty() {
            return Err(complaint(&status));
        }
        let status = as_text(status);
        let tips = read(&["rev-parse", "HEAD", &self.reference()])?;
        // Commits that were made and then left are reachable from this log alone.
        let visited = read(&["log", "--walk-reflogs", "--format=%H", "HEAD", "--"])?;
        if status.is_empty()
            && tips
                .lines()
                .chain(visited.lines())
                .all(|id| id == self.base)
        {
            return Ok(None);
        }

        let mut parts = Vec::new();
        let commits = read(&[
            "rev-list",
            "--count",
            "HEAD",
            &self.reference(),
            "--not",
            &self.base,
            "--",
        ])?;
        if commits != "0" {
            parts.push(format!("commits: {commits}"));
        }
        let changed = read(&["diff", "--name-only", &self.base, "--"])?;
        let marked = |mark| {
            status
                .lines()
                .filter_map(move |line| line.strip_prefix(mark))
        };
        for (kind, files) in [
            ("changed", changed.lines().collect::<Vec<_>>()),
            ("untracked", marked("?? ").collect()),
            ("ignored", marked("!! ").collect()),
        ] {
            if !files.is_empty() {
                parts.push(format!("{kind} ({}): {}", files.len(), some_of(files)));
            }
        }
        if parts.is_empty() {
            parts.push("its files are as they were, but its index or HEAD has moved".into());
        }
        Ok(Some(parts.join("; ")))
    }

    /// Both steps check again for themselves: neither is forced.
    fn remove(&self) -> Result<(), String> {
        let kept = |cause| format!("unchanged, but it could not be removed: {cause}");
        let _lock = self.lock().map_err(kept)?;
        let mut remove = self.outside();
        remove.args(["worktree", "remove"]).arg(&self.path);
        self.marked(|| self.git.run(&mut remove).map(drop))
            .map_err(kept)?;
        (self.delete_branch())
            .map_err(|cause| format!("unchanged and removed, but its branch remains: {cause}"))
    }

    /// Git fails when it meets another worktree that is half made or half removed.
    fn lock(&self) -> Result<Lock, String> {
        let folder =
            File::open(&self.repository).map_err(|error| describe(&self.repository, error))?;
        // A thread that blocked on the lock could not be stopped.
        while !self.git.processes.is_killed() {
            match folder.try_lock() {
                Ok(()) => return Ok(Lock(folder)),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
                Err(TryLockError::Error(error)) => return Err(describe(&self.repository, error)),
            }
        }
        Err("it was stopped".into())
    }

    fn reference(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    /// Git in the worktree. If that is damaged it fails, and never finds an enclosing repository.
    fn inside(&self) -> Command {
        let mut git = self.git.at(&self.path);
        git.args(["--git-dir=.git", "--work-tree=."]);
        git
    }

    /// Git in the repository, which outlives the folder that the worktree was opened from.
    fn outside(&self) -> Command {
        let mut git = self.git.at(&self.repository);
        git.arg("--git-dir=.");
        git
    }
}

struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child process between fork and exec shares the descriptor.
        _ = self.0.unlock();
    }
}

fn private_folder(path: &Path) -> std::io::Result<()> {
    DirBuilder::new().mode(0o700).recursive(true).create(path)
}

fn as_text(output: Output) -> String {
    String::from_utf8_lossy(&output.stdout).into()
}

fn as_path(output: Output) -> PathBuf {
    OsString::from_vec(output.stdout).into()
}

fn describe(path: &Path, error: std::io::Error) -> String {
    format!("{}: {error}", path.display())
}
