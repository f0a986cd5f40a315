//! The program stops when told to, reads its input and reports truly, whatever its reader does.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;
use subagent::testkit::{Fault, ScriptedModel, Step, script};
use tokio::io::AsyncWriteExt;

use crate::{
    common::{Ran, World, eventually, signal, write},
    rig::*,
};

/// A model that never stops calling `ls`, and fills the pipes with events.
async fn chatty() -> World {
    let step = Step::text("x".repeat(2000)).and_call("ls", json!({"path": "n".repeat(200)}));
    World::with(ScriptedModel::with(move |_| {
        (0..8).fold(step.clone(), |step, _| {
            step.and_call("ls", json!({"path": "n".repeat(200)}))
        })
    }))
    .await
}

#[tokio::test]
async fn a_signal_ends_a_run_whose_stdout_or_stderr_nobody_reads() {
    for flags in [&["--json"][..], &[]] {
        let world = chatty().await;
        let mut command = world.command(&["run", "x", "--set", "runtime.maxTurns=9999"]);
        let mut run = command.args(flags).spawn().unwrap();
        eventually(world.model.until(|log| log.requests.len() > 90)).await;
        signal(&run, Signal::TERM);
        assert_eq!(eventually(run.wait()).await.unwrap().code(), Some(143));
        assert_says(world.run(&["sessions"]).await.stdout, "interrupted");
    }
}

#[tokio::test]
async fn a_client_that_reads_nothing_can_still_cancel_and_leave() {
    let world = World::new().await;
    let mut rpc = world.rpc(&[]);
    rpc.spawn("scout", &script([Step::hang()])).await;
    eventually(world.model.until(|log| log.open == 1)).await;
    for _ in 0..2000 {
        rpc.send("subagent", json!({"action": "agents"})).await;
    }
    rpc.send("subagent", on("cancel", &["sub-1"])).await;
    eventually(world.model.until(|log| log.open == 0)).await;
    assert_eq!(rpc.leave_unread().await, Some(0));
}

#[tokio::test]
async fn a_hangup_that_was_ignored_stays_ignored() {
    let world = World::new().await;
    let program = world.command(&["run", &script([Step::text("answer").when("go")])]);
    let (program, mut nohup) = (program.as_std(), tokio::process::Command::new("nohup"));
    nohup
        .arg(program.get_program())
        .args(program.get_args())
        .current_dir(&world.workspace);
    nohup.env_clear().envs(
        program
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let run = nohup
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually(world.model.until(|log| log.open == 1)).await;
    signal(&run, Signal::HUP);
    world.model.open("go");
    let ran = Ran::of(run).await;
    assert_eq!((ran.code, &*ran.stdout), (Some(0), "answer\n"));
}

#[tokio::test]
async fn the_timeout_is_for_the_whole_tree_and_is_final() {
    let world = World::new().await;
    let task = script([Step::delegate([("scout", script([Step::hang()]))])]);
    let ran = world.run(&["run", "--json", "--timeout", "1", &task]).await;
    assert_eq!(
        (ran.code, &ran.json_lines().pop().unwrap()["reason"]),
        (Some(1), &json!("deadline"))
    );
    assert_says(world.run(&["sessions"]).await.stdout, "closed");
}

#[tokio::test]
async fn the_exit_status_is_the_runs_when_stdout_is_closed_or_full() {
    let world = World::new().await;
    for (step, expected) in [
        (Step::text("fine"), 0),
        (Step::text("half").always(Fault::Truncate), 1),
    ] {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let full = std::fs::File::options()
            .write(true)
            .open("/dev/full")
            .unwrap();
        for stdout in [Stdio::from(closed), full.into()] {
            let run = world
                .command(&["run", &script([step.clone()])])
                .stdout(stdout)
                .spawn();
            assert_eq!(Ran::of(run.unwrap()).await.code, Some(expected));
        }
    }
}

#[tokio::test]
async fn piped_input_follows_the_task_and_a_silent_pipe_is_left() {
    let world = World::new().await;
    let start = || {
        world
            .command(&["run", "review this"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let prompt = || {
        world
            .model
            .log()
            .requests
            .pop()
            .unwrap()
            .user_messages()
            .next()
            .map(String::from)
    };
    let mut run = start();
    run.stdin
        .take()
        .unwrap()
        .write_all("\u{feff}the diff".as_bytes())
        .await
        .unwrap();
    Ran::of(run).await;
    assert_eq!(prompt().unwrap(), "review this\n\nthe diff");

    let mut run = start();
    let _silent = run.stdin.take();
    assert_says(Ran::of(run).await.stderr, "nothing came on stdin");
    assert_eq!(prompt().unwrap(), "review this");
}

#[tokio::test]
async fn a_command_refuses_a_flag_that_it_would_ignore() {
    let world = World::new().await;
    for (arguments, flag) in [
        (&["prune", "--session", "a"][..], "--session"),
        (&["--model", "m", "sessions"], "--model"),
        (&["show", "--tools", "all"], "--tools"),
        (&["show", "a", "--session", "b"], "--session"),
        (&["agents", "--continue"], "--continue"),
        (&["demo", "--no-session"], "--no-session"),
        (
            &["run", "--session", "a", "--continue", "--agent", "scout"],
            "--agent",
        ),
    ] {
        let ran = world.run(arguments).await;
        assert_eq!(ran.code, Some(2), "{arguments:?}");
        assert_says(ran.stderr, flag);
    }
    assert!(
        !world
            .run(&["prune", "--help"])
            .await
            .stdout
            .contains("--session")
    );
}

#[tokio::test]
async fn only_a_flag_gives_continued_work_more_and_only_what_it_names() {
    let world = World::new().await;
    let outside = world.home.join("outside");
    write(world.home.join("keep"), "");
    let save = |path: &str| Step::call("write", json!({"path": path, "content": "x"}));
    let worker = script([save("inside"), save(outside.to_str().unwrap())]);
    let task = script([Step::delegate([("worker", worker)]).when("go")]);
    for (number, session) in ["plain", "flagged"].into_iter().enumerate() {
        let mut run = world
            .command(&["run", "--session", session, "--tools", "read", &task])
            .spawn()
            .unwrap();
        eventually(world.model.until(|log| log.requests.len() > number)).await;
        run.kill().await.unwrap();
    }
    world.model.open("go");
    let home = world.home.to_str().unwrap();
    world
        .run(&[
            "run",
            "--session",
            "plain",
            "--continue",
            "--allow-path",
            home,
        ])
        .await;
    assert!(!world.workspace.join("inside").exists() && !outside.exists());
    world
        .run(&[
            "run",
            "--session",
            "flagged",
            "--continue",
            "--tools",
            "write",
        ])
        .await;
    assert!(world.workspace.join("inside").exists() && !outside.exists());
}

#[tokio::test]
async fn cleanup_takes_saved_output_first_counts_no_protected_run_and_logs_what_it_deletes() {
    let world = World::new().await;
    let loud = script([Step::call(
        "bash",
        json!({"command": "yes | head -c 3000000"}),
    )]);
    world.run(&["run", "--session", "quiet", "hello"]).await;
    world
        .run(&["run", "--session", "loud", "--tools", "all", &loud])
        .await;
    let mut open = world.rpc(&["--tools", "all"]);
    open.spawn("worker", &loud).await;
    open.join("sub-1").await;

    let prune = world
        .command(&["prune"])
        .env("PI_SUBAGENT_MAX_STORAGE_MB", "1")
        .spawn();
    assert_says(
        Ran::of(prune.unwrap()).await.stdout,
        "deleted 1 command log, 0 runs",
    );
    for session in ["quiet", "loud"] {
        assert_eq!(
            world.run(&["run", "--session", session, "more"]).await.code,
            Some(0)
        );
    }
    let logs = std::fs::read_dir(world.storage.join(".logs")).unwrap();
    let log =
        String::from_iter(logs.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    assert!(
        log.contains("deleted an artifact") && log.contains("/loud/main/"),
        "{log}"
    );
}

#[tokio::test]
async fn the_timeout_covers_a_stdin_that_stays_open() {
    let world = World::new().await;
    let mut command = world.command(&["run", "x", "--timeout", "1"]);
    let mut run = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = run.stdin.take().unwrap();
    stdin.write_all(b"a line\n").await.unwrap();
    assert_says(Ran::of(run).await.stderr, "stdin was still open");
}

#[tokio::test]
async fn a_run_that_could_never_fit_the_archive_loses_its_artifacts_and_no_conversation_goes() {
    let world = World::new().await;
    for session in ["old", "new"] {
        world.run(&["run", "x", "--session", session]).await;
    }
    let mut runs = std::fs::read_dir(world.storage.join("new/main")).unwrap();
    let bulk = runs
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("artifacts/out/build.bin");
    write(&bulk, vec![0; 2 << 20]);
    let mut prune = world.command(&["prune"]);
    Ran::of(
        prune
            .env("PI_SUBAGENT_MAX_STORAGE_MB", "1")
            .spawn()
            .unwrap(),
    )
    .await;
    assert!(!bulk.exists());
    for session in ["old", "new"] {
        assert_eq!(
            world.run(&["run", "y", "--session", session]).await.code,
            Some(0)
        );
    }
}
