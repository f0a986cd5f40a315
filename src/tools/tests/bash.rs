use std::{
    env,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::Stdio,
};

use rustix::process::Pid;
use serde_json::json;

use super::*;
use crate::tools::{process_table, processes::SWEEP_AT};

/// Set in a copy of the test program that plays the host.
const AS_HOST: &str = "SUBAGENT_TEST_AS_HOST";

impl Fixture {
    async fn bash(&self, command: &str) -> Result<String, String> {
        self.call("bash", json!({"command": command})).await
    }

    /// Leaves `job` running in the background.
    async fn start(&self, job: &str) -> Pid {
        pid(&self.bash(&format!("{job} & echo $!")).await.unwrap())
    }
}

fn pid(text: &str) -> Pid {
    Pid::from_raw(text.lines().next().unwrap().parse().unwrap()).unwrap()
}

fn group_of(id: Pid) -> Option<Pid> {
    let living = process_table::living().unwrap();
    Some(living.iter().find(|process| process.id == id)?.group)
}

fn alive(id: Pid) -> bool {
    group_of(id).is_some()
}

/// Runs the current test again in a process of its own.
fn as_host() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let thread = std::thread::current();
    command
        .args(["--exact", thread.name().unwrap(), "--nocapture"])
        .env(AS_HOST, "1");
    command
}

#[tokio::test]
async fn output_and_status_come_back() {
    let it = Fixture::new();
    let cwd = it.cx().cwd().display().to_string();
    for (command, expected) in [
        ("echo a; echo b >&2; echo c", Ok("a\nb\nc\n")),
        ("printf %s \"$(pwd -P)\"", Ok(&*cwd)),
        ("cat", Ok("[No output.]")),
        (r"printf '\377'", Ok("\u{FFFD}")),
        ("echo oops; exit 3", Err("oops\n[Exit code 3.]")),
        ("kill 0", Err("[Killed by signal 15.]")),
        (" ", Err("command is empty")),
    ] {
        assert_eq!(
            it.bash(command).await.as_deref().map_err(|e| &**e),
            expected
        );
    }
    it.refuses(
        "bash",
        json!({"command": "true", "timeout": -1}),
        "negative",
    )
    .await;
    it.ok("bash", json!({"command": "true", "timeout": 1e300}))
        .await;
    let too_long = it.bash(&"#".repeat(4 << 20)).await.unwrap_err();
    assert!(too_long.contains("too long"), "{too_long}");
}

#[tokio::test]
async fn long_output_keeps_its_end_and_is_saved_whole() {
    for lines in [2001, 900_000] {
        let it = Fixture::new();
        let shown = it.bash(&format!("seq -f %.0f {lines}")).await.unwrap();
        let note = shown.strip_prefix(&numbered(lines - 1999..=lines)).unwrap();
        assert!(note.contains(&format!("2000 of {lines} lines")), "{note}");
        let saved = note.rsplit_once(" in ").unwrap().1.trim_end_matches(']');
        assert!(it.text(saved) == numbered(1..=lines));
        assert!(
            it.ok("read", json!({"path": saved}))
                .await
                .starts_with("1\n2\n")
        );
    }
}

#[tokio::test]
async fn what_is_not_saved_is_said() {
    let it = Fixture::new();
    let shown = it.bash("head -c 270000000 /dev/zero").await.unwrap();
    assert!(shown.len() < 51 * 1024 && shown.contains("The first 256 MiB are in"));
    assert_eq!(
        fs::metadata(it.path("../artifacts/bash-1.log"))
            .unwrap()
            .len(),
        256 << 20
    );

    fs::remove_dir_all(it.path("../artifacts")).unwrap();
    assert!(it.bash("seq 3000").await.unwrap().contains("3000\n[Cut"));
    assert!(
        it.bash("seq 3000")
            .await
            .unwrap()
            .contains("could not be saved: No such file")
    );
    let it = Fixture::with(|environment| environment.paths.artifacts = None);
    assert!(
        it.bash("seq 3000")
            .await
            .unwrap()
            .contains("keeps no archive")
    );
}

#[tokio::test]
async fn a_timeout_kills_that_command_alone() {
    let it = Fixture::new();
    let server = it.start("sleep 999").await;
    let command = "trap '' TERM; sleep 999 & echo $!; echo $! >job; wait";
    let call = it.call("bash", json!({"command": command, "timeout": "600"}));
    let (result, ()) = tokio::join!(call, async {
        until(|| it.path("job").exists()).await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(600)).await;
        tokio::time::resume();
    });
    let error = result.unwrap_err();
    assert!(
        error.ends_with("[Timed out after 600 s, and was killed.]"),
        "{error}"
    );
    until(|| !alive(pid(&error))).await;
    assert!(alive(server));
}

#[tokio::test]
async fn background_jobs_live_until_the_generation_ends() {
    let it = Fixture::new();
    let quiet = it.start("sleep 999 >/dev/null 2>&1").await;
    let loud = "(until [ -e go ]; do sleep 0.01; done; seq 99999 && touch done && sleep 999)";
    let loud = it.start(loud).await;
    for _ in 0..2 * SWEEP_AT {
        it.bash("touch go").await.unwrap();
    }
    until(|| it.path("done").exists()).await;
    assert!(alive(quiet) && alive(loud));
    // A job that floods the pipe does not keep the call from returning.
    it.bash("yes &").await.unwrap();

    it.environment.processes.kill().await;
    assert!(!alive(quiet) && !alive(loud));
    assert!(it.bash("true").await.unwrap_err().contains("has ended"));
    it.environment.processes.kill().await;
}

#[tokio::test]
async fn dropping_a_call_or_the_scope_kills() {
    let it = Fixture::new();
    let job = it.start("sleep 999").await;
    tokio::select! {
        result = it.bash("echo $$ >draft; mv draft shell; sleep 999") => panic!("{result:?}"),
        () = until(|| it.path("shell").exists()) => {}
    }
    until(|| !alive(pid(&it.text("shell")))).await;
    assert!(alive(job));
    drop(it);
    until(|| !alive(job)).await;
}

#[tokio::test]
async fn kill_does_not_wait_for_zombies() {
    let it = Fixture::new();
    let group = group_of(it.start("sleep 999").await).unwrap();
    // Nobody reaps this member until the test does.
    let mut command = Command::new("sleep");
    let mut zombie = command
        .arg("999")
        .process_group(group.as_raw_pid())
        .spawn()
        .unwrap();
    it.environment.processes.kill().await;
    assert!(zombie.try_wait().unwrap().is_some());
    zombie.wait().unwrap();
}

#[tokio::test]
async fn watchers_do_not_pile_up() {
    let it = Fixture::new();
    let mut watchers = Vec::new();
    for _ in 0..5 * SWEEP_AT + 1 {
        watchers.push(pid(it.bash("ps -o pgid= -p $$").await.unwrap().trim()));
    }
    watchers.retain(|&watcher| alive(watcher));
    assert!(watchers.len() < SWEEP_AT, "{watchers:?}");
}

#[test]
fn ps_gives_the_same_answer() {
    let this = (rustix::process::getpid(), rustix::process::getpgrp());
    for living in [process_table::living(), process_table::living_by_ps()] {
        assert!(
            living
                .unwrap()
                .iter()
                .any(|process| (process.id, process.group) == this)
        );
    }
}

#[tokio::test]
async fn jobs_die_with_a_killed_host() {
    if env::var_os(AS_HOST).is_some() {
        let it = Fixture::new();
        let job = it.start("trap '' HUP TERM; set -m; sleep 999").await;
        fs::remove_dir_all(it.folder.path()).unwrap();
        eprintln!("{}", job.as_raw_pid());
        std::future::pending::<()>().await;
    }
    let mut host = as_host()
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(host.stderr.take().unwrap()).lines().next();
    let job = pid(&line.unwrap().unwrap());
    assert!(alive(job));
    host.kill().unwrap();
    host.wait().unwrap();
    until(|| !alive(job)).await;
}

#[tokio::test]
async fn keys_stay_out_of_the_environment() {
    if env::var_os(AS_HOST).is_some() {
        let secrets = ["made-up-key", "x", ""].map(Arc::from);
        let it =
            Fixture::with(|environment| environment.secrets = Arc::new(move || secrets.to_vec()));
        let seen = it
            .bash("echo \"[$OPENAI_API_KEY$URL$SHORT$OTHER]\"")
            .await
            .unwrap();
        return eprint!("{seen}");
    }
    let variables = [
        ("OPENAI_API_KEY", "unused"),
        ("URL", "?key=made-up-key&a"),
        ("SHORT", "Bearer x"),
        ("OTHER", "xterm"),
    ];
    let host = as_host().envs(variables).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&host.stderr), "[xterm]\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_process_that_leaves_its_group_session_and_environment_dies_all_the_same() {
    let escape = "(setsid env -i sh -c 'echo $$; exec sleep 600 >/dev/null' &) | head -1";
    let (f, other) = (Fixture::new(), Fixture::new());
    let (job, bystander) = (
        pid(&f.bash(escape).await.unwrap()),
        pid(&other.bash(escape).await.unwrap()),
    );
    for _ in 0..2 * SWEEP_AT {
        f.bash("true").await.unwrap();
    }
    let timed_out = f.call(
        "bash",
        json!({"command": format!("{escape}; sleep 600"), "timeout": 2}),
    );
    assert!(!alive(pid(&timed_out.await.unwrap_err())) && alive(job));
    f.environment.processes.kill().await;
    assert!(!alive(job) && alive(bystander));
    other.environment.processes.kill().await;
}
