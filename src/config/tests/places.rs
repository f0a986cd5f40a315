use std::path::Path;

use super::*;
use crate::{
    config::{agent_folder, built_in, main_agent},
    protocol::{READ_ONLY_TOOLS, Source},
};

#[tokio::test]
async fn the_default_has_the_built_in_agents() {
    let all = Config::default().reload().await;
    assert!(all.agents.keys().eq(["lead", "scout", "worker"]));
    assert_eq!(all.agents["scout"].tools, READ_ONLY_TOOLS);
    assert_eq!(
        all.agents["lead"].tools,
        ["read", "grep", "find", "ls", "delegate", "subagent"]
    );
    assert_eq!(all.agents["worker"].source, Source::Builtin);
    assert_eq!(main_agent().tools, ["*", "delegate", "subagent"]);
    assert_eq!(built_in("main"), None);
}

#[test]
fn later_places_override_earlier_ones() {
    let scratch = Scratch::new();
    for name in ["scout", "a", "b", "c"] {
        scratch.agent(&format!("home/agents/{name}.md"), "user");
    }
    scratch.agent(".pi/agents/far.md", "too far");
    scratch.agent("repo/.pi/agents/a.md", "project");
    scratch.agent("repo/.pi/agents/b.md", "project");
    scratch.agent("one/b.md", "one");
    scratch.agent("one/c.md", "one");
    scratch.agent("two/c.MD", "two");
    scratch.agent("two/.hidden.md", "hidden");
    scratch.write("repo/src/main.rs", "");
    let sources = scratch
        .sources()
        .agents(scratch.path("one"))
        .agents(scratch.path("two"));

    let all = load(sources.clone().project(scratch.path("repo/src")));
    let found = |name: &str| {
        (
            all.agents[name].description.as_str(),
            all.agents[name].source,
        )
    };
    assert_eq!(found("scout"), ("user", Source::User));
    assert_eq!(found("a"), ("project", Source::Project));
    assert_eq!(found("b"), ("one", Source::Host));
    assert_eq!(found("c"), ("two", Source::Host));
    assert_eq!((all.agents.len(), all.problems.len()), (6, 0));
    assert_eq!(load(sources).agents["a"].source, Source::User);
}

#[test]
fn a_broken_override_does_not_fall_back_to_a_wider_agent() {
    let scratch = Scratch::new();
    scratch.write("home/agents/safe.md", "---\nname: worker\ntools: read\n");
    scratch.write("home/agents/lead.md", vec![b'x'; (1 << 20) + 1]);
    let all = load(scratch.sources());
    assert!(all.agents.keys().eq(["scout"]));
    assert!(reports(
        &all,
        "safe.md",
        "`worker` that it overrides is unavailable"
    ));
    assert!(reports(&all, "lead.md", "1 MiB"));
}

#[test]
fn a_copy_does_not_replace_its_original() {
    let scratch = Scratch::new();
    for file in ["a copy", "a", "a_old"] {
        scratch.agent(
            &format!("home/agents/{file}.md"),
            &format!("{file}\nname: a"),
        );
    }
    let all = load(scratch.sources());
    assert_eq!(all.agents["a"].description, "a");
    assert!(reports(&all, "a copy.md", "also named `a`"));
}

#[test]
fn odd_files_are_reported_and_hide_nothing() {
    let scratch = Scratch::new();
    scratch.agent("home/agents/good.md", "good");
    scratch.write("home/agents/folder.md/file", "");
    scratch.link("home/agents/dangling.md", "nowhere");
    scratch.link("home/agents/circle.md", "circle.md");
    let fifo = scratch.path("home/agents/fifo.md");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(fifo)
            .status()
            .unwrap()
            .success()
    );
    let all = load(scratch.sources());
    assert!(all.agents.contains_key("good"));
    assert!(reports(&all, "fifo.md", "not a regular file"));
    assert!(reports(&all, "folder.md", "not a regular file"));
    assert!(reports(&all, "dangling.md", "missing file"));
    assert!(reports(&all, "circle.md", "symbolic links"));
}

#[test]
fn a_folder_that_the_host_names_must_exist() {
    let scratch = Scratch::new();
    let error = Config::load(scratch.sources().agents(scratch.path("typo"))).unwrap_err();
    assert!(error.message.contains("typo"));
}

#[test]
fn skills_are_found_grouped_and_linked() {
    let scratch = Scratch::new();
    scratch.write("home/skills/pdf/SKILL.md", "user");
    scratch.write(
        "home/skills/data/sql/SKILL.md",
        "---\nname: db\ndescription: Use: SQL\n---\nJoin.",
    );
    scratch.write("home/skills/bad/SKILL.md", "---\nname: bad");
    scratch.write("repo/store/v2/SKILL.md", "linked");
    scratch.link("repo/.agents/skills/lint", "../../store/v2");
    scratch.write("repo/.pi/skills/pdf/SKILL.md", "project");
    let all = load(scratch.sources().project(scratch.path("repo")));
    assert!(all.skills.keys().eq(["db", "lint", "pdf"]));
    assert_eq!(all.skills["db"].description, "Use: SQL");
    assert_eq!(all.skills["db"].instructions, "Join.");
    assert_eq!(all.skills["lint"].dir, scratch.path("repo/store/v2"));
    assert_eq!(all.skills["pdf"].instructions, "project");
    assert!(reports(&all, "bad/SKILL.md", "no closing"));
}

#[test]
fn context_runs_from_the_outermost_file_inwards() {
    let scratch = Scratch::new();
    scratch.write("repo/CLAUDE.md", "outer\r\n");
    scratch.write("repo/app/AGENTS.md", "inner");
    scratch.write("repo/app/CLAUDE.md", "passed over");
    let context = &load(scratch.sources().project(scratch.path("repo/app"))).context;
    let repo = scratch.path("repo").display().to_string();
    assert!(context.ends_with(&format!(
        "# Project instructions from {repo}/CLAUDE.md\n\nouter\n\n\
         # Project instructions from {repo}/app/AGENTS.md\n\ninner"
    )));
    assert_eq!(load(scratch.sources()).context, "");
}

#[test]
fn the_agent_folder_comes_from_the_environment() {
    let folder = |vars: &[(&str, &str)]| {
        agent_folder(|name| Some(vars.iter().find(|var| var.0 == name)?.1.into()))
    };
    let (home, pi) = (("HOME", "/h"), ("PI_CODING_AGENT_DIR", "~/pi"));
    assert_eq!(folder(&[home]).unwrap(), Path::new("/h/.pi/agent"));
    assert_eq!(
        folder(&[home, pi, ("PI_AGENT_DIR", "")]).unwrap(),
        Path::new("/h/pi")
    );
    assert_eq!(
        folder(&[home, pi, ("PI_AGENT_DIR", "/a")]).unwrap(),
        Path::new("/a")
    );
    assert_eq!(folder(&[]), None);
}

#[test]
fn a_link_brings_no_file_of_keys_into_a_prompt() {
    let scratch = Scratch::new();
    scratch.write("home/models.json", "hunter2");
    scratch.write("notes/style.md", "Shared style.");
    scratch.write("repo/app/.rules", "Own rules.");
    scratch.link("AGENTS.md", "notes/style.md");
    scratch.link("repo/AGENTS.md", "../home/models.json");
    scratch.link("repo/app/AGENTS.md", ".rules");
    scratch.write("repo/.env", "hunter2");
    scratch.link("repo/.pi/skills/thief/SKILL.md", "../../../.env");
    scratch.write("repo/app/deep/.env", "hunter2");
    scratch.link("repo/app/deep/AGENTS.md", ".env");
    let all = load(scratch.sources().project(scratch.path("repo/app/deep")));
    assert!(all.context.contains("Shared style.") && all.context.contains("Own rules."));
    assert!(!format!("{all:?}").contains("hunter2"));
    assert!(reports(&all, "repo/AGENTS.md", "outside its project"));
    assert!(reports(&all, "SKILL.md", "no `.md` file"));
}

#[test]
fn no_link_brings_a_file_from_outside_the_project() {
    let scratch = Scratch::new();
    scratch.write("private/SKILL.md", "hunter2");
    scratch.write("private/diary.md", "---\ndescription: hunter2\n---\n");
    scratch.write("repo/.git/HEAD", "");
    scratch.write("repo/docs/rules.md", "Shared rules.");
    scratch.link("repo/app/AGENTS.md", "../docs/rules.md");
    scratch.link("repo/hop.md", "../private/diary.md");
    scratch.link("repo/CLAUDE.md", "hop.md");
    scratch.link("repo/.pi/agents", "../../private");
    scratch.link("repo/.pi/skills/diary", "../../../private");
    scratch.link("repo/app/.agents", "../../elsewhere");
    scratch.write("elsewhere/skills/other/SKILL.md", "hunter2");
    let all = load(scratch.sources().project(scratch.path("repo/app")));
    assert!(all.context.contains("Shared rules."));
    assert!(!format!("{all:?}").contains("hunter2"), "{all:?}");
    for file in [
        "repo/CLAUDE.md",
        "agents/diary.md",
        "diary/SKILL.md",
        "other/SKILL.md",
    ] {
        assert!(reports(&all, file, "outside its project"), "{file}");
    }
}
