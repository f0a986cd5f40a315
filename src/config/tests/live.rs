use std::time::Duration;

use super::*;
use crate::config::{Settings, disk::Disk, watcher};

const PATIENCE: Duration = Duration::from_secs(30);

/// A config whose watcher is running, so that only the watcher can explain an update.
async fn watching(sources: Sources) -> Config {
    let config = Config::watch(sources).unwrap();
    config.current().await;
    config
}

async fn until(config: &Config, condition: impl Fn(&Definitions) -> bool) {
    let mut updates = config.subscribe();
    let update = tokio::time::timeout(PATIENCE, updates.wait_for(|all| condition(all)));
    drop(update.await.expect("no update came").unwrap());
    // Lets the watcher catch up with any new folders before the next edit.
    config.current().await;
}

async fn until_described(config: &Config, text: &str) {
    until(config, |all| {
        all.agents.get("a").is_some_and(|a| a.description == text)
    })
    .await;
}

#[tokio::test]
async fn edits_are_followed_however_they_are_saved() {
    let scratch = Scratch::new();
    let config = watching(scratch.sources()).await;

    scratch.agent("home/agents/a.md", "in a new folder");
    until_described(&config, "in a new folder").await;
    scratch.agent("home/agents/a.md", "in place");
    until_described(&config, "in place").await;
    scratch.agent("home/agents/a.tmp", "by rename");
    scratch.rename("home/agents/a.tmp", "home/agents/a.md");
    until_described(&config, "by rename").await;

    scratch.rename("home", "old");
    scratch.agent("home/agents/a.md", "replaced");
    until_described(&config, "replaced").await;
    scratch.agent("home/agents/a.md", "edited again");
    until_described(&config, "edited again").await;

    fs::remove_dir_all(scratch.path("home")).unwrap();
    until(&config, |all| !all.agents.contains_key("a")).await;
}

#[tokio::test]
async fn links_are_followed() {
    let scratch = Scratch::new();
    scratch.agent("files/a.md", "first");
    scratch.link("v1/a.md", "../files/a.md");
    scratch.link("home/agents", "../current");
    scratch.link("current", "v1");
    let config = watching(scratch.sources()).await;

    scratch.agent("files/new", "behind three links");
    scratch.rename("files/new", "files/a.md");
    until_described(&config, "behind three links").await;

    scratch.agent("v2/a.md", "switched");
    scratch.link("next", "v2");
    scratch.rename("next", "current");
    until_described(&config, "switched").await;
}

#[tokio::test]
async fn a_project_is_followed() {
    let scratch = Scratch::new();
    scratch.write("repo/src/main.rs", "");
    let config = watching(Sources::default().project(scratch.path("repo/src"))).await;

    scratch.agent("repo/.pi/agents/a.md", "new");
    until_described(&config, "new").await;
    scratch.write("repo/AGENTS.md", "Be brief.");
    until(&config, |all| all.context.ends_with("Be brief.")).await;
    for name in ["pdf", "sql"] {
        scratch.write(&format!("repo/.agents/skills/{name}/SKILL.md"), "Use it.");
        until(&config, |all| all.skills.contains_key(name)).await;
    }
}

#[tokio::test]
async fn an_edit_before_the_watcher_runs_is_not_missed() {
    let scratch = Scratch::new();
    let config = Config::watch(scratch.sources()).unwrap();
    scratch.agent("home/agents/a.md", "early");
    assert_eq!(config.current().await.agents["a"].description, "early");
}

#[tokio::test]
async fn a_bad_edit_keeps_the_last_good_settings() {
    let scratch = Scratch::new();
    let write = |text| scratch.write("home/subagent/settings.json", text);
    write(r#"{"runtime": {"maxDepth": 2}}"#);
    let config = watching(scratch.sources()).await;

    write("");
    assert_eq!(config.reload().await.settings.runtime.max_depth, 2);
    write(r#"{"runtime": {"maxDepth": "deep"}}"#);
    until(&config, |all| {
        reports(all, "settings.json", "runtime.maxDepth")
    })
    .await;
    assert_eq!(config.current().await.settings.runtime.max_depth, 2);
    write(r#"{"runtime": {"maxDepth": 3}}"#);
    until(&config, |all| {
        all.settings.runtime.max_depth == 3 && all.problems.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_loaded_config_changes_only_when_reloaded() {
    let scratch = Scratch::new();
    let config = Config::load(scratch.sources()).unwrap();
    scratch.agent("home/agents/a.md", "new");
    assert!(!config.current().await.agents.contains_key("a"));
    assert!(config.reload().await.agents.contains_key("a"));
}

#[cfg(target_os = "linux")]
#[test]
fn reads_and_unrelated_files_are_not_changes() {
    let scratch = Scratch::new();
    scratch.agent("repo/.pi/agents/a.md", "a");
    scratch.write("repo/src/main.rs", "");
    let read = || {
        let mut disk = Disk::default();
        let sources = Sources::default().project(scratch.path("repo"));
        Definitions::read(&sources, Settings::default(), &mut disk);
        disk.footprint
    };
    assert!(read().folders().all(|dir| !dir.ends_with("src")));
    let (changed, changes) = std::sync::mpsc::channel();
    let watcher = watcher::watch(read(), move || changed.send(()).unwrap()).unwrap();

    read();
    for name in [
        "repo/notes.md",
        "repo/.pi/agents/.a.md.swp",
        "repo/.pi/agents/a.md~",
    ] {
        scratch.write(name, "x");
    }
    // Events come in order, so this one follows any that the lines above caused.
    fs::remove_file(scratch.path("repo/.pi/agents/a.md")).unwrap();
    changes.recv_timeout(PATIENCE).unwrap();
    drop(watcher);
    assert_eq!(changes.iter().count(), 0);
}

#[tokio::test]
async fn nothing_outlives_the_last_handle() {
    let scratch = Scratch::new();
    drop(watching(scratch.sources()).await);
    // The task ends only once the watcher's thread has let go of its sender.
    let metrics = tokio::runtime::Handle::current().metrics();
    let ended = async {
        while metrics.num_alive_tasks() > 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(PATIENCE, ended).await.unwrap();
}
