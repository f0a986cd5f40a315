use std::{os::unix::fs::PermissionsExt, sync::LazyLock};

use tokio::runtime::Runtime;

use super::*;

/// A scratch folder with a repository at `repo`.
struct Repo(tempfile::TempDir);

impl Repo {
    fn new() -> Self {
        let repo = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(repo.path("repo/src")).unwrap();
        fs::write(repo.path("repo/src/é.txt"), "one\n").unwrap();
        fs::write(repo.path("repo/.gitignore"), "*.log\n").unwrap();
        sh(&repo.path("repo"), "init");
        sh(&repo.path("repo"), "config status.showUntrackedFiles no");
        commit(&repo.path("repo"));
        repo
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn open(&self, name: &str, base: Option<&str>) -> Worktree {
        let path = self.path("trees").join(name);
        open(&self.path("repo/src"), &path, &format!("sub/{name}"), base).unwrap()
    }

    fn branches(&self) -> String {
        sh(
            &self.path("repo"),
            "branch --list --format=%(refname:short) sub/*",
        )
    }
}

/// Processes are watched through tokio. This makes the thread one of a runtime's, for good.
fn enter_runtime() {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    std::mem::forget(RUNTIME.enter());
}

fn open(cwd: &Path, path: &Path, branch: &str, base: Option<&str>) -> Result<Worktree, String> {
    enter_runtime();
    let worktree = Worktree::plan(Git::default(), cwd, cwd, path, branch, base)?;
    worktree.open().map(|_| worktree)
}

fn sh(dir: &Path, args: &str) -> String {
    enter_runtime();
    let mut git = Git::default().at(dir);
    git.env("GIT_CONFIG_GLOBAL", "/dev/null");
    git.args(["-c", "user.name=T", "-c", "user.email=t@example.com"]);
    as_text(Git::default().run(git.args(args.split(' '))).unwrap())
}

fn commit(dir: &Path) {
    sh(dir, "add --all");
    sh(dir, "commit --allow-empty -m work");
}

fn write(tree: &Worktree, name: &str) {
    fs::write(tree.cwd.join(name), "two\n").unwrap();
}

#[test]
fn an_untouched_worktree_leaves_nothing_behind() {
    let repo = Repo::new();
    let tree = repo.open("a", None);
    assert_eq!(tree.cwd, repo.path("trees/a/src"));
    assert_eq!(fs::read(tree.cwd.join("é.txt")).unwrap(), b"one\n");
    assert_eq!(tree.base, sh(&repo.path("repo"), "rev-parse HEAD"));
    assert_eq!(repo.branches(), "sub/a");

    assert_eq!(tree.close(), None);
    assert!(!repo.path("trees/a").exists());
    assert_eq!(repo.branches(), "");
}

#[test]
fn any_change_or_doubt_keeps_it() {
    type Change = fn(&Worktree);
    let cases: [(Change, &str); 8] = [
        (|tree| write(tree, "é.txt"), "changed (1): src/é.txt"),
        (|tree| write(tree, "new"), "untracked (1): src/new"),
        (|tree| write(tree, "run.log"), "ignored (1): src/run.log"),
        (|tree| commit(&tree.path), "commits: 1"),
        (
            |tree| {
                sh(&tree.path, "checkout --detach");
                commit(&tree.path);
                sh(&tree.path, &format!("checkout {}", tree.branch));
            },
            "HEAD has moved",
        ),
        (
            |tree| (0..500).for_each(|n| write(tree, &format!("{n:0200}"))),
            "untracked (500)",
        ),
        (
            |tree| fs::remove_file(tree.path.join(".git")).unwrap(),
            "could not be checked",
        ),
        (
            |tree| drop(sh(&tree.path, "worktree lock .")),
            "could not be removed",
        ),
    ];
    let repo = Repo::new();
    for (n, (change, expected)) in cases.into_iter().enumerate() {
        let tree = repo.open(&n.to_string(), None);
        change(&tree);
        let cwd = tree.cwd.clone();
        let summary = tree.close().expect(expected);
        assert!(
            summary.contains(expected) && summary.len() <= MAX_TEXT_BYTES,
            "{summary}"
        );
        assert!(cwd.join("é.txt").exists());
        assert_eq!(repo.branches().lines().count(), n + 1);
    }
}

#[test]
fn a_follow_up_gets_back_what_is_left() {
    let repo = Repo::new();
    let tree = repo.open("a", None);
    let base = tree.base.clone();
    assert_eq!(tree.close(), None);
    commit(&repo.path("repo"));

    let tree = repo.open("a", Some(&base));
    assert_eq!(sh(&tree.path, "rev-parse HEAD"), base);
    write(&tree, "new");
    assert!(tree.close().is_some());

    let tree = repo.open("a", Some(&base));
    commit(&tree.path);
    fs::remove_dir_all(&tree.path).unwrap();
    let summary = repo.open("a", Some(&base)).close();
    assert_eq!(summary.unwrap(), "commits: 1; changed (1): src/new");
}

#[test]
fn a_worktree_of_a_worktree_outlives_it() {
    let repo = Repo::new();
    let parent = repo.open("a", None);
    let untracked = parent.cwd.join("empty.log");
    fs::create_dir(&untracked).unwrap();
    let child = open(&untracked, &repo.path("b"), "sub/b", None).unwrap();
    assert_eq!(child.cwd, repo.path("b/src/empty.log"));
    assert_eq!((parent.close(), child.close()), (None, None));
}

#[test]
fn many_open_and_close_at_once() {
    let repo = &Repo::new();
    std::thread::scope(|scope| {
        for n in 0..12 {
            scope.spawn(move || assert_eq!(repo.open(&n.to_string(), None).close(), None));
        }
    });
    assert_eq!(repo.branches(), "");
}

#[test]
fn hooks_do_not_run() {
    let repo = Repo::new();
    let hook = repo.path("repo/.git/hooks/post-checkout");
    fs::create_dir_all(hook.parent().unwrap()).unwrap();
    fs::write(&hook, "#!/bin/sh\ntouch ran\n").unwrap();
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(repo.open("a", None).close(), None);
}

#[test]
fn what_is_missing_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let open = || {
        open(dir.path(), &dir.path().join("tree"), "b", None)
            .err()
            .unwrap()
    };
    assert!(open().contains("needs a git repository"), "{}", open());
    sh(dir.path(), "init");
    assert!(open().contains("needs a commit"), "{}", open());
    let without_git = Git::default().run(Git::default().at(dir.path()).env("PATH", dir.path()));
    assert!(without_git.unwrap_err().contains("not installed"));
}
