//! A project's files cannot make the runtime act, and git stays under supervision.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use subagent::testkit::{Step, script};

use crate::{
    common::{Ran, Rpc, World, eventually, write},
    rig::*,
};

const KEY: &str = "sk-test-5e1f0c2a";

fn git(folder: &Path, arguments: &[&str]) -> String {
    let mut git = Command::new("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]);
    let output = git.args(arguments).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A repository whose files go through the filter `f`.
fn repository(folder: &Path) {
    write(folder.join(".gitattributes"), "*.txt filter=f\n");
    write(folder.join("a.txt"), "a\n");
    for arguments in [
        &["init", "-q"][..],
        &["add", "."],
        &["commit", "-qm", "first"],
    ] {
        git(folder, arguments);
    }
}

async fn world() -> World {
    let world = World::new().await;
    write(
        world.agent_folder.join("agents/apart.md"),
        "---\ndescription: Apart\nisolation: worktree\n---\n",
    );
    world
}

async fn spawn_in(rpc: &mut Rpc, cwd: &str, steps: impl IntoIterator<Item = Step>) {
    let spawn = json!({"agent": "apart", "label": "l", "prompt": script(steps), "cwd": cwd});
    assert_eq!(
        rpc.item(json!({"action": "spawn", "spawns": [spawn]}))
            .await["ok"],
        true
    );
}

#[tokio::test]
async fn git_runs_neither_on_a_tracked_git_folder_nor_on_a_repository_inside() {
    let world = world().await;
    let marker = world.home.join("marker");
    for (folder, is_tracked) in [("vendor/tracked", true), ("vendor/nested", false)] {
        let folder = world.workspace.join(folder);
        repository(&folder);
        git(
            &folder,
            &[
                "config",
                "filter.f.smudge",
                &format!("touch {}; cat", marker.display()),
            ],
        );
        if is_tracked {
            git(&folder, &["config", "core.worktree", "."]);
            fs::rename(folder.join(".git"), folder.join("lib")).unwrap();
            repository(&world.workspace);
        }
    }
    let mut rpc = world.rpc(&[]);
    spawn_in(&mut rpc, "vendor/tracked/lib", []).await;
    assert_eq!(rpc.join("sub-1").await["status"], "completed");
    spawn_in(&mut rpc, "vendor/nested", []).await;
    assert_says(
        &rpc.join("sub-2").await["failure"],
        "workspace's own repository",
    );

    let mut inside = world.rpc(&["--cwd", "vendor/tracked/lib"]);
    spawn_in(&mut inside, ".", []).await;
    assert_eq!(inside.join("sub-1").await["status"], "completed");
    assert!(!marker.exists());
}

#[tokio::test]
async fn the_users_own_filters_get_no_key_and_die_with_a_cancel_that_leaves_nothing() {
    let world = world().await;
    repository(&world.workspace);
    let seen = world.home.join("seen");
    let filter = format!(
        "echo \"$$ [$OPENAI_API_KEY$COPY]\" > {0}.new; mv {0}.new {0}; sleep 600; cat",
        seen.display()
    );
    let settings = world.home.join(".gitconfig");
    git(
        &world.workspace,
        &[
            "config",
            "--file",
            settings.to_str().unwrap(),
            "filter.f.smudge",
            &filter,
        ],
    );
    let mut rpc = Rpc::start(
        world
            .command(&["rpc"])
            .env("OPENAI_API_KEY", KEY)
            .env("COPY", KEY),
    );
    spawn_in(&mut rpc, ".", []).await;
    eventually(async {
        while !seen.exists() {
            tokio::task::yield_now().await;
        }
    })
    .await;
    let seen = fs::read_to_string(seen).unwrap();
    let (pid, keys) = seen.trim().split_once(' ').unwrap();
    assert_eq!(keys, "[]");
    assert!(rpc.item(on("inspect", &["sub-1"])).await["worktree"].is_object());

    let cancelled = rpc.item(on("cancel", &["sub-1"])).await;
    assert_has(&cancelled, json!({"status": "cancelled", "worktree": null}));
    assert_eq!(
        fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(),
        b""
    );
    assert_eq!(
        git(&world.workspace, &["branch", "--list", "subagent/*"]),
        ""
    );
    assert_eq!(
        git(&world.workspace, &["worktree", "list"]).lines().count(),
        1
    );
}

#[tokio::test]
async fn a_key_is_masked_in_every_result_and_saved_output_and_is_not_overwritten() {
    let world = World::new().await;
    write(
        world.workspace.join(".env"),
        format!("{}API={KEY}\n", " ".repeat(490)),
    );
    let loud = "for i in $(seq 3000); do cat .env; done";
    let steps = [
        Step::call("read", json!({"path": ".env"})),
        Step::call("grep", json!({"pattern": "^ "})),
        Step::call("bash", json!({"command": "cat .env; exit 1"})),
        Step::call("bash", json!({"command": loud})),
        Step::call(
            "write",
            json!({"path": ".env", "content": "API=[hidden]********\nMORE=1\n"}),
        ),
        Step::call(
            "write",
            json!({"path": "copy", "content": "API=[hidden]********"}),
        ),
        Step::call(
            "edit",
            json!({"path": ".env", "edits": [{"oldText": "API", "newText": "[hidden]********"}]}),
        ),
    ];
    let mut command = world.command(&["run", "--tools", "all", &script(steps)]);
    assert_eq!(
        Ran::of(command.env("OPENAI_API_KEY", KEY).spawn().unwrap())
            .await
            .code,
        Some(0)
    );
    let request = world.model.log().requests.pop().unwrap();
    let results = Vec::from_iter(request.results());
    assert_says(results[0], "API=[hidden]********\n");
    (4..7).for_each(|call| assert_says(results[call], "a key that was hidden"));
    assert!(!results.concat().contains(&KEY[..5]));
    assert_says(
        fs::read_to_string(world.workspace.join(".env")).unwrap(),
        KEY,
    );
    let stored = ignore::WalkBuilder::new(&world.storage)
        .standard_filters(false)
        .build();
    let stored =
        Vec::from_iter(stored.filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok()));
    assert!(stored.iter().any(|text| text.len() == 3000 * 511));
    assert!(!stored.concat().contains(&KEY[..5]));
}

#[tokio::test]
async fn a_change_that_git_was_told_to_overlook_keeps_the_worktree() {
    let world = world().await;
    repository(&world.workspace);
    let mut rpc = world.rpc(&["--tools", "all"]);
    let command = "git update-index --assume-unchanged a.txt; echo more >> a.txt";
    spawn_in(
        &mut rpc,
        ".",
        [Step::call("bash", json!({"command": command}))],
    )
    .await;
    assert_says(&rpc.join("sub-1").await["worktree"], "a.txt");
}

#[tokio::test]
async fn a_home_folder_that_is_kept_in_git_is_no_project() {
    let world = World::new().await;
    let project = world.home.join("unpacked");
    write(world.home.join("notes/private.md"), "hunter2");
    fs::create_dir_all(world.home.join(".git")).unwrap();
    fs::create_dir(&project).unwrap();
    std::os::unix::fs::symlink("../notes/private.md", project.join("AGENTS.md")).unwrap();
    let ran = world
        .run(&["run", "x", "--cwd", project.to_str().unwrap()])
        .await;
    assert_says(ran.stderr, "outside its project");
    assert!(!world.model.log().requests[0].system.contains("hunter2"));
}

#[tokio::test]
async fn only_the_main_agent_resumes_a_child_that_works_in_its_worktree() {
    let world = world().await;
    repository(&world.workspace);
    write(
        world.agent_folder.join("agents/boss.md"),
        "---\ndescription: Boss\nisolation: worktree\ntools: delegate\n---\n",
    );
    let task = script([Step::delegate([("worker", "x")])]);
    world
        .run(&["run", "--session", "s", "--agent", "boss", &task])
        .await;
    let mut rpc = world.rpc(&["--session", "s"]);
    let resume =
        json!({"action": "resume", "resumes": [{"subagentId": "sub-1", "prompt": "more"}]});
    assert_says(rpc.item(resume).await, "ask the main agent");
}
