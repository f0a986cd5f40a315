//! `subagent run`, `demo` and `agents`.

use std::{fs, process::Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use subagent::testkit::{Fault, Step, script};
use tokio::io::AsyncWriteExt;

use crate::{
    common::{Ran, World, eventually, signal, write},
    rig::{assert_has, assert_says, each},
};

/// Spawns children with these scripts, joins them and passes on their outputs.
fn relay(agent: &str, children: &[&str]) -> String {
    let spawn = Step::spawn(children.iter().map(|prompt| (agent, prompt)));
    script([spawn, Step::join(), Step::text("$OUTPUTS")])
}

fn say(text: &str) -> String {
    script([Step::text(text)])
}

#[tokio::test]
async fn run_drives_three_levels_with_one_slot_or_four_and_archives_each_run() {
    for slots in [1, 4] {
        let world = World::new().await;
        write(world.workspace.join("note"), "42");
        let read = Step::call("read", json!({"path": "note"}));
        let scout = script([read, Step::text("$RESULT")]);
        let middle = relay("scout", &[&scout, &scout]);
        let task = relay("lead", &[&relay("lead", &[&middle, &middle])]);
        let limit = format!("runtime.maxConcurrentSubagents={slots}");
        let ran = world
            .run(&["run", "--session", "s", "--set", &limit, &task])
            .await;

        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert_eq!(Vec::from_iter(ran.stdout.split_whitespace()), ["42"; 4]);
        for part in ["session s", "sub-7", "usage"] {
            assert_says(&ran.stderr, part);
        }
        let log = world.model.log();
        assert!(log.rejected.is_empty());
        // The main agent takes no slot.
        assert!(log.most_open <= slots + 1);
        assert!(world.storage.join("s/journal.jsonl").is_file());
        for number in 1..=7 {
            let mut runs = fs::read_dir(world.storage.join(format!("s/sub-{number}"))).unwrap();
            let run = runs.next().unwrap().unwrap().path();
            assert_says(fs::read_to_string(run.join("result.md")).unwrap(), "42");
            for file in ["meta.json", "events.jsonl", "checkpoint.json"] {
                assert!(run.join(file).is_file(), "{file}");
            }
        }
    }
}

#[tokio::test]
async fn json_is_numbered_events_and_then_the_result() {
    let world = World::new().await;
    let task = relay("scout", &[&say("42")]);
    let mut lines = world.run(&["run", "--json", &task]).await.json_lines();
    let last = lines.pop().unwrap();
    assert_has(&last, json!({"status": "completed", "output": "42"}));
    let numbers: Value = (1..=lines.len()).collect();
    assert_eq!(each(&json!(lines), "seq"), numbers);
    lines.retain(|event| event["type"] == "ended");
    assert_eq!(each(&json!(lines), "subagentId"), json!(["sub-1", "main"]));
}

#[tokio::test]
async fn another_end_state_exits_1_and_says_why() {
    let world = World::new().await;
    let task = script([Step::text("half").always(Fault::Truncate)]);
    let ran = world.run(&["run", &task]).await;
    assert_eq!((ran.code, &*ran.stdout), (Some(1), "half\n"));
    assert_says(ran.stderr, "output limit");
}

#[tokio::test]
async fn without_a_model_it_exits_2_and_says_what_to_set() {
    let world = World::new().await;
    for args in [&["run", "x"][..], &["rpc"], &["mcp"]] {
        let mut command = world.command(args);
        command
            .env_remove("OPENAI_BASE_URL")
            .env_remove("OPENAI_MODEL");
        let ran = Ran::of(command.spawn().unwrap()).await;
        assert_eq!((ran.code, &*ran.stdout), (Some(2), ""));
        assert_says(&ran.stderr, "ANTHROPIC_API_KEY");
        assert_says(&ran.stderr, "models.json");
    }
}

#[tokio::test]
async fn bad_usage_exits_2_and_names_the_cause() {
    let world = World::new().await;
    for (flags, cause) in [
        (["--session", "a/b"], "session id"),
        (["--agent", "nobody"], "scout"),
        (["--model", "nowhere/x"], "nowhere"),
        (["--thinking", "hard"], "high"),
        (["--tools", "fly"], "fly"),
        (["--cwd", "missing"], "missing"),
        (["--agents", "missing"], "missing"),
        (["--set", "runtime.maxDepth=deep"], "runtime.maxDepth"),
        (["--set", "runtime.maxCostUsd=1"], "price"),
        (["--continue", "--json"], "--session"),
    ] {
        let ran = world.run(&["run", flags[0], flags[1], "x"]).await;
        assert_eq!((ran.code, &*ran.stdout), (Some(2), ""), "{flags:?}");
        assert_says(ran.stderr, cause);
    }
    assert_eq!(world.run(&["run"]).await.code, Some(2));
    assert_eq!(world.run(&["run", " "]).await.code, Some(2));
    assert!(world.model.log().requests.is_empty());
}

#[tokio::test]
async fn ctrl_c_shuts_the_tree_down_and_exits_130() {
    let world = World::new().await;
    let task = relay("scout", &[&script([Step::hang()])]);
    let child = world.command(&["run", "--json", &task]).spawn().unwrap();
    eventually(world.model.until(|log| log.requests.len() == 3)).await;
    signal(&child, Signal::INT);
    let ran = Ran::of(child).await;
    assert_eq!(ran.code, Some(130));
    let mut ends = ran.json_lines();
    ends.retain(|line| line["type"] == "ended" || line["type"] == "result");
    assert_eq!(each(&json!(ends), "reason"), json!(vec!["shutdown"; 3]));
}

#[tokio::test]
async fn model_text_sends_no_control_codes() {
    let world = World::new().await;
    let nasty = "a\u{1b}[2J\u{7}\r\u{9b}31m\u{7f}z";
    let spawn = Step::spawn([("scout", format!("{nasty}\n{}", say(nasty)))]);
    let spawn = spawn.and_call(nasty, json!(nasty));
    let task = script([spawn, Step::join(), Step::text(nasty)]);
    for args in [
        &["run", &task][..],
        &["run", "--json", "--session", "s", &task],
        &["show", "s"],
        &["show", "s", "main"],
        &["show", "s", "--result"],
    ] {
        let ran = world.run(args).await;
        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert_says(&ran.stdout, "31m");
        let all = ran.stdout + &ran.stderr;
        assert!(
            !all.contains(|c: char| c.is_control() && c != '\n'),
            "{all:?}"
        );
    }
}

#[tokio::test]
async fn the_grant_is_all_but_bash_unless_the_flags_say_otherwise() {
    let world = World::new().await;
    for (flags, expected) in [
        (&[][..], "delegate edit find grep ls read subagent write"),
        (
            &["--tools", "all"],
            "bash delegate edit find grep ls read subagent write",
        ),
        (&["--tools", "read,bash"], "bash delegate read subagent"),
        (&["--agent", "scout"], "find grep ls read"),
    ] {
        world.run(&[&["run", "x"], flags].concat()).await;
        let mut tools = world.model.log().requests.pop().unwrap().tools.clone();
        tools.sort();
        assert_eq!(tools.join(" "), expected);
    }
}

#[tokio::test]
async fn no_project_takes_nothing_from_it_and_no_session_writes_nothing() {
    let world = World::new().await;
    write(world.workspace.join("AGENTS.md"), "Project rules.");
    for (flags, trusted) in [(&[][..], true), (&["--no-project"], false)] {
        world
            .run(&[&["run", "--no-session", "x"], flags].concat())
            .await;
        let scene = world.model.log().requests.pop().unwrap();
        assert_eq!(scene.system.contains("Project rules."), trusted);
    }
    assert!(!world.storage.exists());
    assert_eq!(fs::read_dir(&world.home).unwrap().count(), 0);
}

#[tokio::test]
async fn a_task_may_come_from_stdin_and_a_session_remembers_the_last() {
    let world = World::new().await;
    world.run(&["run", "--session", "s", "first"]).await;
    let mut command = world.command(&["run", "--session", "s", "-"]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let task = "\u{feff}sécond".as_bytes();
    child.stdin.take().unwrap().write_all(task).await.unwrap();
    assert_eq!(Ran::of(child).await.code, Some(0));
    let scene = world.model.log().requests.pop().unwrap();
    let starts = scene.user_messages().flat_map(|text| text.lines().next());
    assert_eq!(Vec::from_iter(starts), ["first", "sécond"]);
}

#[tokio::test]
async fn the_demo_shows_a_whole_tree_with_no_model_and_leaves_nothing() {
    let world = World::new().await;
    let ran = Ran::of(world.command(&["demo"]).env_clear().spawn().unwrap()).await;
    assert_eq!(ran.code, Some(0), "{ran:?}");
    for found in ["round prices", "limit failed attempts", "0.3.1"] {
        assert_says(&ran.stdout, found);
    }
    let (preface, log) = ran.stderr.split_once("\n\n").unwrap();
    assert_says(preface, "scripted");
    for shown in ["steer", "cancelled", "restart", "And the version?"] {
        assert_says(log, shown);
    }
    assert_eq!(fs::read_dir(&world.workspace).unwrap().count(), 0);
}

#[tokio::test]
async fn agents_lists_each_source_and_problem_without_a_model() {
    let world = World::new().await;
    let agent = |tools: &str| format!("---\ndescription: x\ntools: {tools}\n---");
    let (user, project) = (
        world.agent_folder.join("agents"),
        world.workspace.join(".pi/agents"),
    );
    write(user.join("mine.md"), agent("bash"));
    write(user.join("scout.md"), agent("ls"));
    write(project.join("scout.md"), agent("read"));
    write(project.join("broken.md"), "---\ntools: read\n---");
    write(world.workspace.join("extra/worker.md"), agent("grep"));
    let list = async |flags: &[&str]| {
        let mut command = world.command(&["agents", "--agents", "extra"]);
        command.args(flags).env_remove("OPENAI_BASE_URL");
        Ran::of(command.spawn().unwrap()).await
    };

    let all = list(&["--json"]).await.json_lines().remove(0);
    let agents = &all["agents"];
    assert_eq!(
        each(agents, "name"),
        json!(["lead", "mine", "scout", "worker"])
    );
    assert_eq!(
        each(agents, "source"),
        json!(["builtin", "user", "project", "host"])
    );
    assert_eq!(agents[1]["tools"], json!(["bash"]));
    assert_eq!(
        each(&all["problems"], "path"),
        json!([project.join("broken.md")])
    );
    assert_says(&all["problems"][0]["message"], "description");

    let distrusted = list(&["--no-project"]).await.stdout;
    assert!(distrusted.contains("scout (user)") && !distrusted.contains("broken"));
    assert_says(list(&[]).await.stdout, "broken.md");
}

#[tokio::test]
async fn a_run_that_is_stopped_because_nobody_reads_it_is_no_success() {
    let world = World::new().await;
    let steps = script([Step::join().when("go"), Step::hang()]);
    let mut child = world.command(&["run", "--json", &steps]).spawn().unwrap();
    drop(child.stdout.take());
    world.model.open("go");
    assert_eq!(Ran::of(child).await.code, Some(1));
}

#[tokio::test]
async fn an_answer_ends_with_one_line_end_of_whichever_kind() {
    let world = World::new().await;
    let ran = world
        .run(&["run", &script([Step::text("one\r\ntwo\r\n")])])
        .await;
    assert_eq!(ran.stdout, "one\ntwo\n");
}
