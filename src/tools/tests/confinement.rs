use serde_json::json;

use super::*;

/// A call of each file tool on `path`; the last two change it.
fn calls(path: &str) -> [(&'static str, Value); 6] {
    [
        ("read", json!({"path": path})),
        ("grep", json!({"path": path, "pattern": "x"})),
        ("find", json!({"path": path, "pattern": "*"})),
        ("ls", json!({"path": path})),
        (
            "edit",
            json!({"path": path, "edits": [{"oldText": "x", "newText": "y"}]}),
        ),
        ("write", json!({"path": path, "content": "y"})),
    ]
}

#[tokio::test]
async fn no_path_leads_outside() {
    let it = Fixture::new();
    it.put("../outside/file", "x");
    it.put("../work-too/file", "x");
    it.link("to-file", "../outside/file");
    it.link("to-folder", "../outside");
    it.link("dangling", "../outside/new");
    it.link("chain", "dangling");
    for path in [
        "../outside/file",
        it.path("../outside/file")
            .canonicalize()
            .unwrap()
            .to_str()
            .unwrap(),
        "../work-too/file",
        "..",
        "to-file",
        "to-folder",
        "to-folder/file",
        "to-folder/new/deep",
        "to-folder/../outside/file",
        "dangling",
        "chain/deep",
        "missing/../../outside/file",
        "missing/../to-file",
    ] {
        for (tool, arguments) in calls(path) {
            it.refuses(tool, arguments, "leads outside").await;
        }
        assert!(it.environment.paths.directory(path.as_ref()).is_err());
    }
    assert_eq!(
        it.ok("grep", json!({"pattern": "x"})).await,
        "[No matches.]"
    );
    assert_eq!(
        it.ok("find", json!({"pattern": "file"})).await,
        "[No matches.]"
    );
    assert_eq!(fs::read_dir(it.path("../outside")).unwrap().count(), 1);
    assert_eq!(it.text("../outside/file"), "x");
}

#[tokio::test]
async fn paths_that_end_up_inside_work() {
    let it = Fixture::new();
    it.put("sub/file", "x");
    it.link("../outside/back", "../work/sub");
    it.link("dangling", "sub/new");
    for path in ["sub/./file", "../work/sub/file", "../outside/back/file"] {
        assert_eq!(it.ok("read", json!({"path": path})).await, "x");
    }
    it.ok("write", json!({"path": "dangling", "content": "y"}))
        .await;
    it.ok(
        "write",
        json!({"path": "../artifacts/note", "content": "z"}),
    )
    .await;
    assert_eq!(it.text("sub/new") + &it.text("../artifacts/note"), "yz");
}

#[tokio::test]
async fn skills_and_git_are_only_read() {
    let it = Fixture::new();
    it.put("../skill/file", "x");
    it.put(".git/config", "x");
    it.put("worktree/.git", "x");
    it.put("moved/store/config", "x");
    it.link("moved/.git", "store");
    it.link("config", ".git/config");
    for (path, why) in [
        ("../skill/file", "may be written"),
        (".git/config", "never written"),
        ("worktree/.git", "never written"),
        ("moved/.git/config", "never written"),
        ("config", "never written"),
    ] {
        for (tool, arguments) in calls(path).into_iter().skip(4) {
            it.refuses(tool, arguments, why).await;
        }
        assert_eq!(it.ok("read", json!({"path": path})).await, "x");
    }
    it.refuses(
        "write",
        json!({"path": "new/.GIT/a", "content": ""}),
        "never written",
    )
    .await;
    it.ok(
        "write",
        json!({"path": ".github/.gitignore", "content": ""}),
    )
    .await;
}

#[tokio::test]
async fn odd_paths_are_errors_not_hangs() {
    let it = Fixture::new();
    it.fifo("fifo");
    it.link("loop", "loop");
    for (path, why) in [
        ("fifo", "ot a "),
        ("loop", "too many links"),
        (&"a/".repeat(3000), ""),
        ("a\0b", ""),
    ] {
        for (tool, arguments) in calls(path) {
            it.refuses(tool, arguments, why).await;
        }
    }
    it.put("sub/file", "x");
    it.fifo("sub/.gitignore");
    assert_eq!(
        it.ok("grep", json!({"pattern": "x"})).await,
        "[No matches.]"
    );
    assert_eq!(
        it.ok("grep", json!({"pattern": "x", "path": "sub"})).await,
        "sub/file:1: x"
    );
}

#[test]
fn a_childs_directory_exists_in_the_workspace() {
    let it = Fixture::new();
    it.put("sub/file", "");
    it.link("alias", "sub");
    let directory = |path: &str| it.environment.paths.directory(path.as_ref());
    assert_eq!(directory("alias"), Ok(it.path("sub")));
    assert!(
        directory("sub/file")
            .unwrap_err()
            .contains("not a directory")
    );
    assert!(directory("gone").unwrap_err().contains("No such file"));
    assert!(directory("../skill").unwrap_err().contains("outside"));
}

/// Root is denied nothing, so this holds the tools to what the system says.
#[tokio::test]
async fn file_permissions_are_honoured() {
    use std::os::unix::fs::PermissionsExt;

    let it = Fixture::new();
    let chmod =
        |name, mode| fs::set_permissions(it.path(name), fs::Permissions::from_mode(mode)).unwrap();
    it.put("read-only", "");
    it.put("shut/file", "x");
    chmod("read-only", 0o444);
    chmod("shut", 0);
    let denied = fs::read_dir(it.path("shut")).is_err();
    let written = it
        .call("write", json!({"path": "read-only", "content": "y"}))
        .await;
    let found = it.ok("grep", json!({"pattern": "x"})).await;
    chmod("shut", 0o700);

    assert_eq!(written.is_err(), denied);
    assert_eq!(
        found.starts_with("[shut was not searched: Permission denied"),
        denied,
        "{found}"
    );
}
