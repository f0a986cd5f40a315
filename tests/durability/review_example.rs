//! `kill -9` of the review example: in its 500 reviews, during its question and in its post.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

use serde_json::json;
use subagent::{
    Archive, ArchivedSession, Status,
    testkit::{Scene, ScriptedModel, Step},
};
use tokio::process::Command;

use crate::{
    common::{Ran, World, example, write},
    rig::*,
};

const FILES: usize = 500;
const KILLS: usize = 100;

fn prompt(scene: &Scene) -> &str {
    scene.user_messages().next().unwrap()
}

fn review(world: &World, data: &Path) -> Command {
    let mut command = example("review");
    command.arg(data).current_dir(&world.workspace);
    command
        .env("OPENAI_BASE_URL", world.server.base_url())
        .env("OPENAI_MODEL", "scripted");
    command
}

async fn printed(command: &mut Command) -> String {
    Ran::of(command.spawn().unwrap()).await.stdout
}

fn archived(data: &Path) -> Option<ArchivedSession> {
    Archive::new(data.join("archive"))
        .session(&"reviews".parse().unwrap())
        .ok()
}

fn requests(world: &World) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for scene in world.model.log().requests {
        *counts.entry(prompt(&scene).to_owned()).or_default() += 1;
    }
    counts
}

/// A socket that takes no more, so that a process stands still when it prints. Keep its other end.
fn full_socket() -> (OwnedFd, UnixStream) {
    let (mut socket, other) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 4096]).is_ok() {}
    socket.set_nonblocking(false).unwrap();
    (socket.into(), other)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_finished_item_is_paid_for_once_and_the_post_is_never_repeated_or_dropped_in_silence()
{
    let model =
        ScriptedModel::with(|scene| Step::text(json!({"problems": [prompt(scene)]}).to_string()));
    let world = World::with(model).await;
    let data = world.home.join("data");
    write(
        data.join("files.txt"),
        String::from_iter((0..FILES).map(|n| format!("{n}.rs\n"))),
    );

    let (mut rng, mut paid) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    let mut before = BTreeMap::new();
    // What a process sends just before it dies can arrive after the next has begun.
    let mut count_requests = || {
        let counts = requests(&world);
        let is_repeated =
            |(item, count): &(&String, &usize)| **count > before.get(*item).unwrap_or(&0) + 1;
        assert!(
            counts.iter().filter(is_repeated).count() <= 4,
            "one process has asked twice"
        );
        before.clone_from(&counts);
        counts
    };
    for _ in 0..KILLS {
        let moment = world.model.log().requests.len() + rng.usize(1..9);
        let (stdout, _other) = full_socket();
        let mut process = review(&world, &data).stdout(stdout).spawn().unwrap();
        let has_asked = until(|| {
            paid.len() > FILES * 9 / 10 && !archived(&data).unwrap().questions().is_empty()
        });
        tokio::select! {
            () = world.model.until(|log| log.requests.len() >= moment) => {}
            () = has_asked => {}
        }
        (0..rng.u32(..200)).for_each(|_| std::thread::yield_now());
        process.kill().await.unwrap();
        let counts = count_requests();
        for info in archived(&data)
            .unwrap()
            .tree()
            .iter()
            .filter(|it| it.status == Status::Completed)
        {
            paid.entry(info.prompt.to_string())
                .or_insert(counts[&*info.prompt]);
        }
    }
    assert!(
        paid.len() > KILLS,
        "only {} items finished between the kills",
        paid.len()
    );

    let (stdout, _other) = full_socket();
    let mut process = review(&world, &data).stdout(stdout).spawn().unwrap();
    until(|| !archived(&data).unwrap().questions().is_empty()).await;
    process.kill().await.unwrap();
    let counts = count_requests();
    assert_eq!(counts.len(), FILES);
    assert!(
        counts.values().sum::<usize>() <= FILES + KILLS * 4,
        "a kill costs only the four requests in flight"
    );
    paid.iter()
        .for_each(|(item, count)| assert_eq!(counts[item], *count, "{item}"));
    assert!(
        printed(&mut review(&world, &data))
            .await
            .starts_with("Post 500 problems")
    );

    // In a copy, the post stands still on a FIFO that nobody reads.
    let cut = world.home.join("cut");
    copy(&data, &cut);
    assert!(
        Command::new("mkfifo")
            .arg(cut.join("posts.txt"))
            .status()
            .await
            .unwrap()
            .success()
    );
    let mut process = review(&world, &cut).arg("yes").spawn().unwrap();
    until(|| archived(&cut).unwrap().tree()[0].activity.tool_calls == 1).await;
    process.kill().await.unwrap();
    fs::remove_file(cut.join("posts.txt")).unwrap();
    assert!(
        printed(&mut review(&world, &cut))
            .await
            .starts_with("cut off while posting")
    );
    assert!(!cut.join("posts.txt").exists());

    for _ in 0..2 {
        assert_eq!(printed(review(&world, &data).arg("yes")).await, "posted\n");
    }
    let all = Vec::from_iter((0..FILES).map(|n| format!("Review {n}.rs."))).join("; ");
    assert_eq!(
        fs::read_to_string(data.join("posts.txt")).unwrap(),
        format!("change 17: {all}\n")
    );
    assert_eq!(requests(&world), counts);
}
