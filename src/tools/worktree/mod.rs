//! A git worktree and branch for one subagent. Everything here blocks.
//!
//! Work is never lost: a worktree is removed only when git confirms that nothing in it changed.

#[cfg(test)]
mod tests;

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File},
    io::ErrorKind,
    os::unix::{ffi::OsStringExt, fs::DirBuilderExt},
    path::{self, Path, PathBuf},
    process::{Command, Output},
};

use crate::protocol::text::{head, some_of};

/// The most that a summary or an error may take.
const MAX_TEXT_BYTES: usize = 1500;

/// Variables that would point git at another repository, as they do under a git hook.
const REDIRECTS: [&str; 5] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
];

/// An open worktree. Dropping it leaves it on disk.
#[derive(Debug)]
pub(crate) struct Worktree {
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
    /// Creates a worktree at `path` on the new `branch`, from the `HEAD` of `cwd`'s repository.
    ///
    /// A follow-up passes the `base` of the first, and gets back whatever is left of that one.
    pub fn open(cwd: &Path, path: &Path, branch: &str, base: Option<&str>) -> Result<Self, String> {
        let ask = |args: &[&str]| run(git(cwd).arg("rev-parse").args(args));
        let repository = ask(&["--git-common-dir"]).map_err(|cause| {
            format!(
                "a worktree needs a git repository at {}: {cause}",
                cwd.display()
            )
        })?;
        let subfolder = as_path(ask(&["--show-prefix"])?);
        let latest_commit = || {
            let head = ask(&["--verify", "HEAD^{commit}"]).map(as_text);
            head.map_err(|_| format!("a worktree needs a commit, and {} has none", cwd.display()))
        };
        let path = path::absolute(path).map_err(|error| describe(path, error))?;
        let mut worktree = Self {
            cwd: path.join(subfolder),
            path,
            origin: as_path(ask(&["--show-toplevel"])?),
            branch: branch.into(),
            base: base.map_or_else(latest_commit, |base| Ok(base.into()))?,
            repository: (cwd.join(as_path(repository)).canonicalize())
                .map_err(|error| describe(cwd, error))?,
        };
        worktree.check_out(base.is_some())?;

        // Git makes no folder that has no tracked file.
        let resolve = |dir: &Path| {
            let made = fs::create_dir_all(dir).and_then(|()| dir.canonicalize());
            made.map_err(|error| describe(dir, error))
        };
        worktree.path = resolve(&worktree.path)?;
        worktree.cwd = resolve(&worktree.cwd)?;
        if !worktree.cwd.starts_with(&worktree.path) {
            return Err(format!(
                "{} is outside the worktree",
                worktree.cwd.display()
            ));
        }
        Ok(worktree)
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
        let kept = match self.changes() {
            Ok(None) => self.remove().err()?,
            Ok(Some(summary)) => summary,
            Err(cause) => format!("kept, as its changes could not be checked: {cause}"),
        };
        Some(head(&kept, MAX_TEXT_BYTES).into())
    }

    fn check_out(&self, is_follow_up: bool) -> Result<(), String> {
        if is_follow_up && self.path.join(".git").exists() {
            return run(self.inside().args(["rev-parse", "HEAD"])).map(drop);
        }
        let _lock = self.lock()?;
        let mut add = self.outside();
        add.args(["worktree", "add", "--quiet"]);
        if is_follow_up {
            // Git still lists a worktree whose folder was deleted by hand.
            _ = run(self.outside().args(["worktree", "remove"]).arg(&self.path));
        }
        if is_follow_up
            && run(self
                .outside()
                .args(["show-ref", "--verify", &self.reference()]))
            .is_ok()
        {
            add.arg("--").arg(&self.path).arg(&self.branch);
        } else {
            add.args(["-b", &self.branch, "--"])
                .arg(&self.path)
                .arg(&self.base);
        }
        // Git would make it readable by all, also in a folder for temporary files.
        let private = DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&self.path);
        private.map_err(|error| describe(&self.path, error))?;
        run(&mut add).map(drop).map_err(|cause| {
            _ = fs::remove_dir(&self.path);
            format!("cannot create a worktree: {cause}")
        })
    }

    fn changes(&self) -> Result<Option<String>, String> {
        let read = |args: &[&str]| run(self.inside().args(args)).map(as_text);
        let status = run(self.inside().args([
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
        run(self.outside().args(["worktree", "remove"]).arg(&self.path)).map_err(kept)?;
        run(self
            .outside()
            .args(["update-ref", "-d", &self.reference(), &self.base]))
        .map(drop)
        .map_err(|cause| format!("unchanged and removed, but its branch remains: {cause}"))
    }

    /// Git fails when it meets another worktree that is half made or half removed.
    fn lock(&self) -> Result<File, String> {
        let locked = File::open(&self.repository).and_then(|dir| dir.lock().map(|()| dir));
        locked.map_err(|error| describe(&self.repository, error))
    }

    fn reference(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    /// Git in the worktree. If that is damaged it fails, and never finds an enclosing repository.
    fn inside(&self) -> Command {
        let mut git = git(&self.path);
        git.args(["--git-dir=.git", "--work-tree=."]);
        git
    }

    /// Git in the repository, which outlives the folder that the worktree was opened from.
    fn outside(&self) -> Command {
        let mut git = git(&self.repository);
        git.arg("--git-dir=.");
        git
    }
}

fn git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.arg("-C").arg(dir);
    // Hooks would run the repository's code with no grant; the two shortcuts can hide a change.
    for setting in [
        "core.hooksPath=/dev/null",
        "core.fsmonitor=false",
        "core.ignoreStat=false",
        "core.quotePath=false",
    ] {
        git.args(["-c", setting]);
    }
    for name in REDIRECTS {
        git.env_remove(name);
    }
    git.env("GIT_TERMINAL_PROMPT", "0");
    git
}

/// The output of a command that succeeded, less its last line end.
fn run(git: &mut Command) -> Result<Output, String> {
    let mut output = git.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => "the git program is not installed, or not on PATH".into(),
        _ => format!("cannot run git: {error}"),
    })?;
    if !output.status.success() {
        return Err(complaint(&output));
    }
    output.stdout.pop_if(|byte| *byte == b'\n');
    Ok(output)
}

fn complaint(output: &Output) -> String {
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" => format!("git ended with {}", output.status),
        text => head(text, MAX_TEXT_BYTES).into(),
    }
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
