//! Coming back to a session with `subagent run`.

use rustix::process::Signal;

use super::{
    common::{Ran, World, signal},
    *,
};

fn write_step() -> Step {
    Step::call("write", json!({"path": "made.txt", "content": "here"}))
}

#[tokio::test]
async fn interrupted_work_goes_on_in_its_own_workspace_and_says_what_it_now_lacks() {
    let world = World::new().await;
    let prompt = script([write_step().when("go")]);
    let first = world
        .command(&[
            "run",
            "--session",
            "s",
            "--tools",
            "all",
            "--agent",
            "worker",
            &prompt,
        ])
        .spawn()
        .unwrap();
    world.model.until(|log| log.open == 1).await;
    signal(&first, Signal::INT);
    assert_eq!(Ran::of(first).await.code, Some(130));

    world.model.open("go");
    let mut elsewhere = world.command(&["run", "--session", "s", "--continue"]);
    let ran = Ran::of(elsewhere.current_dir(&world.home).spawn().unwrap()).await;
    assert!(
        world.workspace.join("made.txt").exists() && !world.home.join("made.txt").exists(),
        "{}",
        ran.stderr
    );
    assert!(ran.stderr.contains("goes without bash"), "{}", ran.stderr);
}

#[tokio::test]
async fn a_second_prompt_goes_to_the_same_agent() {
    let world = World::new().await;
    world
        .run(&["run", "--session", "s", "--agent", "scout", "look"])
        .await;
    let ran = world
        .run(&[
            "run",
            "--session",
            "s",
            &script([write_step(), Step::text("$RESULT")]),
        ])
        .await;
    assert!(
        ran.stdout.contains("You have no tool \"write\""),
        "{}",
        ran.stdout
    );
}

#[tokio::test]
async fn a_start_that_fails_leaves_no_session_and_deletes_no_older_one() {
    let world = World::new().await;
    world.run(&["run", "--session", "old", "look"]).await;
    for id in ["old", "new"] {
        assert_eq!(
            world
                .run(&["run", "--session", id, "--agent", "scot", "look"])
                .await
                .code,
            Some(2)
        );
    }
    assert!(world.storage.join("old").exists() && !world.storage.join("new").exists());
}
