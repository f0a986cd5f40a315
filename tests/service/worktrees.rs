//! Subagents that work in git worktrees of their own.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use tempfile::TempDir;

use super::*;

fn git(repository: &Path, arguments: &str) {
    let mut git = Command::new("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"])
        .args(arguments.split(' '));
    assert!(
        git.current_dir(repository)
            .output()
            .unwrap()
            .status
            .success()
    );
}

async fn isolated(is_repository: bool) -> (TempDir, Supervisor, Session) {
    let scratch = tempfile::tempdir().unwrap();
    let workspace = scratch.path().join("project");
    fs::create_dir(&workspace).unwrap();
    if is_repository {
        git(&workspace, "init -q");
        git(&workspace, "commit -q --allow-empty -m first");
    }
    let agent = Agent::new("apart", "Works apart.")
        .tools(["*", "subagent"])
        .worktree();
    let builder = builder(&ScriptedModel::new())
        .agent(agent)
        .workspace(workspace)
        .grant(["read", "write"]);
    let (supervisor, session) = open(builder.archive(scratch.path().join("archive"))).await;
    (scratch, supervisor, session)
}

fn write(path: impl AsRef<Path>) -> Step {
    Step::call("write", json!({"path": path.as_ref(), "content": "mine"}))
}

#[tokio::test]
async fn changes_stay_in_the_worktree_through_follow_ups_and_removal() {
    let (scratch, supervisor, session) = isolated(true).await;
    let escape = scratch.path().join("project/escaped.txt");
    let steps = delegating([write("new.txt"), write(&escape), Step::text("fine")]);
    let subagent = session
        .spawn(Task::new("apart", script(steps)))
        .await
        .unwrap();
    let worktree = subagent.join().await.unwrap().info.worktree.unwrap();
    assert!(
        worktree.branch.starts_with("subagent/sub-1")
            && worktree.changes.unwrap().contains("new.txt")
    );
    assert!(!escape.exists() && !scratch.path().join("project/new.txt").exists());

    subagent
        .resume(script([
            Step::call("read", json!({"path": "new.txt"})),
            Step::text("$RESULT"),
        ]))
        .await
        .unwrap();
    assert_completed(&subagent.join().await.unwrap(), "mine");
    subagent.remove().await.unwrap();
    supervisor.delete_session("test").await.unwrap();
    assert!(worktree.path.join("new.txt").exists());
}

#[tokio::test]
async fn a_worktree_without_changes_goes() {
    let (scratch, _supervisor, session) = isolated(true).await;
    assert_eq!(
        session
            .run(Task::new("apart", "look"))
            .await
            .unwrap()
            .worktree,
        None
    );
    assert_eq!(
        fs::read_dir(scratch.path().join("archive/.worktrees"))
            .unwrap()
            .count(),
        0
    );
}

#[tokio::test]
async fn without_a_repository_the_start_up_fails_and_says_so() {
    let (_scratch, _supervisor, session) = isolated(false).await;
    assert_ended(
        &session.run(Task::new("apart", "look")).await.unwrap(),
        Reason::Startup,
        "git repository",
    );
}

#[tokio::test]
async fn a_worktree_reaches_no_further_than_the_workspace_does_and_is_private() {
    let (scratch, supervisor, _session) = isolated(true).await;
    let workspace = scratch.path().join("project/public");
    fs::create_dir(&workspace).unwrap();
    let session = supervisor.new_session().workspace(workspace).await.unwrap();
    let steps = [
        write("inside.txt"),
        write("../outside.txt"),
        Step::text("$RESULT"),
    ];
    let report = session
        .run(Task::new("apart", script(steps)))
        .await
        .unwrap();
    assert!(report.output.unwrap().contains("leads outside"));
    let worktree = report.info.worktree.unwrap().path;
    assert!(worktree.join("public/inside.txt").exists() && !worktree.join("outside.txt").exists());
    assert_eq!(fs::metadata(worktree).unwrap().mode() & 0o077, 0);
}
