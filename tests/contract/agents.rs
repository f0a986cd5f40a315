//! How definitions, grants and settings reach a spawn.

use std::fs;

use serde_json::json;
use subagent::{
    Agent, BUILT_IN_TOOLS, Code, READ_ONLY_TOOLS, Status, Task, Thinking,
    config::{Config, Sources},
    testkit::{ScriptedModel, Step, script},
};
use tempfile::{TempDir, tempdir};

use crate::{
    common::{eventually, write},
    rig::*,
};

/// A session that watches these files: `agent/` is the agent folder, and `project/` the workspace.
async fn with_files(files: &[(&str, &str)]) -> (Rig, Config, TempDir) {
    let root = tempdir().unwrap();
    let (agent, project) = (root.path().join("agent"), root.path().join("project"));
    fs::create_dir(&project).unwrap();
    for (path, content) in files {
        write(root.path().join(path), content);
    }
    let config = Config::watch(Sources::default().agent_folder(agent).project(&project)).unwrap();
    let rig = Rig::with(|builder| {
        let builder = builder.model(ScriptedModel::new().named("other/big-1"));
        let builder = builder.workspace(project).grant(READ_ONLY_TOOLS);
        builder.config(config.clone())
    });
    (rig.await, config, root)
}

async fn system_prompt(rig: &Rig, task: Task) -> String {
    let report = rig.run(task).await.unwrap();
    rig.last_request(report.id).system.clone()
}

#[tokio::test]
async fn tools_are_the_agents_cut_to_the_grant() {
    let (rig, _, _root) = with_files(&[
        ("agent/agents/absent.md", "---\ndescription: x\n---"),
        (
            "agent/agents/none.md",
            "---\ndescription: x\ntools: none\n---",
        ),
        (
            "agent/agents/all.md",
            "---\ndescription: x\ntools: '*'\n---",
        ),
        (
            "agent/agents/boss.md",
            "---\ndescription: x\ntools: ls, bash, subagent\n---",
        ),
    ])
    .await;
    for (agent, offered, withheld) in [
        (
            "absent",
            "find grep ls read",
            json!(["bash", "edit", "write"]),
        ),
        ("none", "", json!(null)),
        ("all", "find grep ls nap read", json!(null)),
        ("boss", "ls subagent", json!(["bash"])),
    ] {
        let spawns = json!([{"agent": agent, "prompt": "x", "label": "x"}]);
        let item = rig.item(json!({"action": "spawn", "spawns": spawns})).await;
        assert_eq!(item["withheldTools"], withheld, "{agent}");
        rig.tool(json!({"action": "join"})).await;
        let mut tools = rig.model.log().requests.pop().unwrap().tools.clone();
        tools.sort();
        assert_eq!(tools.join(" "), offered);
    }
}

#[tokio::test(start_paused = true)]
async fn the_library_grants_nothing_unasked_and_a_scout_cannot_delegate() {
    let rig = Rig::new().await;
    let task = Task::new("scout", script([child([])]));
    rig.spawn(task).await.unwrap().join().await.unwrap();
    assert_eq!(rig.last_request(id(1)).tools, [""; 0]);
    assert_says(&rig.replies(id(1))[0], "no tool");
    assert_eq!(rig.tree().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_narrow_lead_may_start_a_wider_worker_but_nobody_outranks_the_host() {
    for (grant, writes) in [(&BUILT_IN_TOOLS[..], true), (&READ_ONLY_TOOLS, false)] {
        let folder = tempdir().unwrap();
        let rig = Rig::with(|it| it.workspace(folder.path()).grant(grant.to_vec())).await;
        let write = Step::call("write", json!({"path": "made", "content": "x"}));
        let middle = script([Step::spawn([("worker", script([write]))]), Step::join()]);
        let top = script([Step::spawn([("lead", middle)]), Step::join()]);
        rig.run(Task::new("lead", top)).await.unwrap();
        assert_eq!(folder.path().join("made").exists(), writes);
    }
}

#[tokio::test]
async fn a_follow_up_is_cut_to_the_grant_of_the_day() {
    let folder = tempdir().unwrap();
    let rig = Rig::with(|it| it.workspace(folder.path()).grant(["read", "write"])).await;
    rig.finish([]).await;
    let narrower = rig.supervisor.new_session().grant_only(["read"]);
    let narrower = narrower.await.unwrap();
    let snapshot = rig.snapshot().await.unwrap();
    narrower.restore(snapshot).await.unwrap();
    narrower.subagent(id(1)).resume("more").await.unwrap();
    narrower.subagent(id(1)).join().await.unwrap();
    assert_eq!(rig.last_request(id(1)).tools, ["read", "subagent"]);
}

#[tokio::test]
async fn a_working_directory_is_inherited_and_stays_inside_the_workspace() {
    let (rig, _, _root) = with_files(&[("project/part/note", "inner"), ("agent/x", "")]).await;
    let read = Step::call("read", json!({"path": "note"}));
    let parent = task([child([read]), Step::join()]);
    rig.run(parent.cwd("part")).await.unwrap();
    assert_says(&rig.replies(id(2))[0], "inner");
    for cwd in ["../agent", "missing", "part/note"] {
        let refused = rig.spawn(task([]).cwd(cwd)).await;
        assert_eq!(code(refused), Code::InvalidRequest, "{cwd}");
    }
}

#[tokio::test]
async fn eight_workers_edit_one_file_and_lose_nothing() {
    let folder = tempdir().unwrap();
    let lines = |word| String::from_iter((0..8).map(|line| format!("{word} {line}\n")));
    write(folder.path().join("shared"), lines("old"));
    let rig = Rig::with(|builder| {
        let builder = builder.workspace(folder.path()).grant(["edit"]);
        builder.limits(limits(|limits| limits.max_concurrent_subagents = 8))
    })
    .await;
    for line in 0..8 {
        let edits = [json!({"oldText": format!("old {line}"), "newText": format!("new {line}")})];
        let edit = Step::call("edit", json!({"path": "shared", "edits": edits}));
        rig.start([edit.when("all")]).await;
    }
    eventually(rig.model.until(|log| log.open == 8)).await;
    rig.model.open("all");
    rig.tool(json!({"action": "join"})).await;
    let edited = fs::read_to_string(folder.path().join("shared")).unwrap();
    assert_eq!(edited, lines("new"));
}

#[tokio::test(start_paused = true)]
async fn a_list_of_agents_binds_everything_beneath() {
    let gate = Agent::new("gate", "x").tools(["subagent"]);
    let rig = Rig::with(|builder| builder.agent(gate.agents(["lead", "scout"]))).await;
    let attempt = Step::spawn([("worker", "x"), ("scout", "x")]);
    let lead = script([attempt, delegate(json!({"action": "agents"}))]);
    let gate = script([Step::spawn([("lead", lead)]), Step::join()]);
    rig.run(Task::new("gate", gate)).await.unwrap();
    let replies = rig.replies(id(2));
    assert_eq!(each(&replies[0], "code"), json!(["unknown_agent", null]));
    assert_eq!(each(&replies[1], "name"), json!(["lead", "scout"]));
}

#[tokio::test(start_paused = true)]
async fn model_and_thinking_are_the_spawns_the_agents_the_parents_or_the_sessions() {
    let model = ScriptedModel::new();
    let rig = Rig::on(model.clone(), |builder| {
        let picky = Agent::new("picky", "x").model("a/agents");
        let builder = builder.agent(picky.thinking(Thinking::High));
        let names = ["a/spawns", "a/agents", "a/parents"].into_iter();
        names.fold(builder.thinking(Thinking::Minimal), |builder, name| {
            builder.model(model.clone().named(name))
        })
    })
    .await;
    let spawns = json!([
        {"agent": "picky", "prompt": "x", "label": "x", "model": "spawns", "thinking": "off"},
        {"agent": "picky", "prompt": "x", "label": "x"},
        {"agent": "any", "prompt": "x", "label": "x"},
        {"agent": "picky", "prompt": "x", "label": "x", "model": "inherit"},
    ]);
    let parent = task([delegate(json!({"action": "spawn", "spawns": spawns}))]);
    let parent = parent.model("a/parents").thinking(Thinking::Low);
    rig.spawn(parent).await.unwrap().join().await.unwrap();
    rig.finish([]).await;
    for (number, model, thinking) in [
        (2, "a/spawns", Thinking::Off),
        (3, "a/agents", Thinking::High),
        (4, "a/parents", Thinking::Low),
        (5, "a/parents", Thinking::High),
        (6, "scripted/model", Thinking::Minimal),
    ] {
        assert_eq!(&*rig.sub(number).info().await.unwrap().setup.model, model);
        assert_eq!(rig.last_request(id(number)).thinking, Some(thinking));
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_must_exist_and_a_bare_id_be_unambiguous() {
    let rig = Rig::with(|it| it.model(ScriptedModel::new().named("twin/model"))).await;
    let error = rig.spawn(task([]).model("model")).await.unwrap_err();
    assert_eq!(error.code, Code::UnknownModel);
    assert_says(error, "twin/model");
    let bare = rig.supervisor.new_session().models(Default::default());
    let refused = bare.await.unwrap().spawn(task([])).await;
    assert_eq!(code(refused), Code::UnknownModel);
}

#[tokio::test]
async fn an_alias_resolves_and_a_files_alias_with_no_entry_is_the_parents_model() {
    let (rig, _, _root) = with_files(&[
        (
            "agent/subagent/settings.json",
            r#"{"modelAliases": {"sonnet": "other/big-1"}}"#,
        ),
        (
            "agent/agents/known.md",
            "---\ndescription: x\nmodel: sonnet\n---",
        ),
        (
            "agent/agents/foreign.md",
            "---\ndescription: x\nmodel: opus\n---",
        ),
    ])
    .await;
    let model = async |task| rig.run(task).await.unwrap().setup.model.to_string();
    assert_eq!(model(Task::new("known", "x")).await, "other/big-1");
    assert_eq!(model(task([]).model("sonnet")).await, "other/big-1");
    assert_eq!(model(Task::new("foreign", "x")).await, "scripted/model");
    let refused = rig.spawn(task([]).model("opus")).await;
    assert_eq!(code(refused), Code::UnknownModel);
}

#[tokio::test]
async fn instructions_context_and_the_named_skills_make_the_system_prompt() {
    let (rig, _, root) = with_files(&[
        (
            "project/.pi/agents/cook.md",
            "---\ndescription: x\nskills: soup\n---\nYou cook.",
        ),
        ("project/AGENTS.md", "Project rules."),
        ("CLAUDE.md", "Outer rules."),
        ("agent/skills/soup/SKILL.md", "Boil it."),
        ("agent/skills/soup/recipe", "Leeks."),
        ("project/.agents/skills/cake/SKILL.md", "Bake it."),
    ])
    .await;
    let own = system_prompt(&rig, Task::new("cook", "x")).await;
    for part in ["You cook.", "Outer rules.", "Project rules.", "Boil it."] {
        assert_says(&own, part);
    }
    assert!(!own.contains("Bake it."));
    let named = system_prompt(&rig, Task::new("cook", "x").skills(["cake"])).await;
    assert!(named.contains("Bake it.") && !named.contains("Boil it."));

    let recipe = root.path().join("agent/skills/soup/recipe");
    let read = script([
        Step::call("read", json!({"path": recipe})),
        Step::text("$RESULT"),
    ]);
    for (agent, may_read) in [("cook", true), ("scout", false)] {
        let output = rig.run(Task::new(agent, &read)).await.unwrap().output;
        assert_eq!(output.unwrap().contains("Leeks."), may_read);
    }
}

#[tokio::test]
async fn the_paths_of_a_run_follow_its_task_and_stay_out_of_the_system_prompt() {
    let (workspace, storage) = (tempdir().unwrap(), tempdir().unwrap());
    let rig = Rig::with(|builder| {
        let builder = builder.workspace(workspace.path()).archive(storage.path());
        builder.grant(["write"])
    })
    .await;
    for _ in 0..2 {
        let report = rig.run(Task::new("worker", "The task.")).await.unwrap();
        let scene = rig.last_request(report.id);
        let prompt = scene.user_messages().next().unwrap();
        assert!(prompt.starts_with("The task."));
        assert_says(prompt, report.artifacts_dir().unwrap().to_str().unwrap());
    }
    assert_eq!(
        rig.last_request(id(1)).system,
        rig.last_request(id(2)).system
    );
}

#[tokio::test]
async fn an_edit_applies_to_the_next_spawn_and_not_to_a_follow_up() {
    let (rig, config, root) = with_files(&[]).await;
    let file = root.path().join("project/.pi/agents/poet.md");
    write(&file, "---\ndescription: old\nthinking: low\n---\nRhyme.");
    let old = rig.spawn(Task::new("poet", "x")).await.unwrap();
    old.join().await.unwrap();

    let draft = file.with_extension("tmp");
    write(
        &draft,
        "---\ndescription: new\nthinking: high\n---\nDo not rhyme.",
    );
    fs::rename(draft, file).unwrap();
    let mut definitions = config.subscribe();
    let edited = definitions.wait_for(|it| {
        it.agents
            .get("poet")
            .is_some_and(|it| it.description == "new")
    });
    eventually(edited).await.unwrap();
    assert_says(system_prompt(&rig, Task::new("poet", "x")).await, "Do not");

    old.resume("more").await.unwrap();
    old.join().await.unwrap();
    let scene = rig.last_request(old.id());
    assert!(scene.system.starts_with("Rhyme."));
    assert_eq!(scene.thinking, Some(Thinking::Low));
}

#[tokio::test]
async fn more_slots_in_the_settings_start_queued_work() {
    let slots = |count: u32| json!({"runtime": {"maxConcurrentSubagents": count}}).to_string();
    let file = "agent/subagent/settings.json";
    let (rig, _, root) = with_files(&[(file, &slots(1))]).await;
    rig.start([Step::hang()]).await;
    let queued = rig.start([]).await;
    eventually(rig.model.until(|log| log.open == 1)).await;
    assert_eq!(rig.status(2).await, Status::Queued);
    write(root.path().join(file), slots(2));
    let report = eventually(queued.join()).await.unwrap();
    assert_eq!(report.status, Status::Completed);
}
