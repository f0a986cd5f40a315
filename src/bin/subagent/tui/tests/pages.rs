use std::{fs, sync::Arc};

use crossterm::event::KeyCode::*;
use insta::assert_snapshot;
use subagent::{Agent, Limits, Status, Task, config::Definitions, testkit::Fault};

use super::*;
use crate::tui::settings;

fn parts(prompt: &str) -> Vec<Step> {
    let next = |step: Step| step.after(Duration::from_millis(100));
    match prompt {
        "Audit" => vec![Step::spawn([("lead", "Audit the shop")]), Step::join()],
        "Audit the shop" => vec![
            Step::spawn([("lead", "Review the code"), ("scout", "Read the manifest")]),
            Step::join(),
        ],
        "Review the code" => vec![
            next(Step::spawn([
                ("scout", "Find the TODOs"),
                ("scout", "Dig 歴史 \x1b[2J"),
            ])),
            Step::join(),
        ],
        "Read the manifest" => vec![Step::text("It is **fine**.").once(Fault::Panic)],
        "Find the TODOs" | "Dig 歴史 \x1b[2J" | "Hang" => vec![Step::hang()],
        "Once more" => vec![Step::text("Found it.")],
        "Wait" => vec![Step::text("Waited.").when("go")],
        _ => Vec::new(),
    }
}

async fn receipts(ui: &Ui) -> Vec<bool> {
    let top_level = ui.session.user().list().await.unwrap();
    top_level.iter().map(|info| info.collected).collect()
}

async fn spawn(ui: &Ui, prompt: &str) {
    let task = Task::new("scout", prompt).label(prompt);
    ui.session.user().spawn(task).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_tree_and_its_filter() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Audit").await;
    ui.enter("/subagents").await;
    ui.press(End).await;
    assert_snapshot!("tree", ui.screen());
    assert_snapshot!("tree_narrow", ui.screen_of(44, 14));
    assert_snapshot!("tree_wide", ui.screen_of(160, 12));
    ui.fits_anywhere();
    ui.write("/todos");
    ui.pass().await;
    assert_snapshot!("filter", ui.screen());
    ui.fits_anywhere();

    ui.tap(Enter);
    ui.write("s");
    ui.shows("sub-4 belongs to sub-2");
    ui.press(Char('c')).await;
    ui.shows("sub-4 is cancelled.");
    ui.tap(Esc);
    ui.shows("3 of 5");
}

#[tokio::test(start_paused = true)]
async fn start_steer_cancel_resume_and_remove() {
    let mut ui = Ui::new(parts).await;
    ui.enter("/agents").await;
    ui.tap(Down);
    ui.tap(Enter);
    ui.enter("Hang").await;
    ui.shows("sub-1 scout: Hang");
    ui.write("x");
    ui.shows("still at work");
    ui.write("s");
    ui.fits_anywhere();
    ui.enter("Hurry").await;
    ui.shows("Hurry (pending)");
    ui.press(Char('c')).await;
    ui.shows("Hurry (undelivered)");
    ui.write("r");
    ui.enter("Once more").await;
    assert_snapshot!(ui.screen());
    ui.write("xn");
    ui.pass().await;
    assert_eq!(ui.app.world.tree.len(), 1);
    ui.write("xy");
    ui.pass().await;
    ui.shows("No subagents yet");
    ui.fits_anywhere();
}

#[tokio::test(start_paused = true)]
async fn selecting_is_what_sets_the_users_receipt() {
    let mut ui = Ui::new(parts).await;
    for prompt in ["One", "Two", "Wait", "Wait", "Five"] {
        spawn(&ui, prompt).await;
    }
    ui.pass().await;
    ui.shows("✓ sub-2 completed: Two");
    assert_eq!(receipts(&ui).await, [false; 5]);

    ui.press(Tab).await;
    assert_eq!(receipts(&ui).await, [true, false, false, false, false]);
    // In passing, over one that has ended and one that has not.
    (0..3).for_each(|_| ui.tap(Down));
    ui.pass().await;
    assert_eq!(receipts(&ui).await, [true, true, false, false, false]);
    ui.model.open("go");
    ui.pass().await;
    assert_eq!(receipts(&ui).await, [true, true, false, true, false]);

    ui.tap(Esc);
    ui.shows("sub-3 completed");
    ui.lacks("sub-4 completed");
    assert!(
        ui.session
            .list()
            .await
            .unwrap()
            .iter()
            .all(|info| !info.collected)
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_collected_behind_another_page() {
    let mut ui = Ui::new(parts).await;
    spawn(&ui, "Wait").await;
    ui.press(Tab).await;
    ui.press(Tab).await;
    ui.model.open("go");
    ui.pass().await;
    ui.shows("sub-1 completed: Wait");
    assert_eq!(receipts(&ui).await, [false]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_follow_up_keeps_its_text() {
    let mut ui = Ui::new(parts).await;
    ui.session.spawn(Task::new("scout", "One")).await.unwrap();
    ui.press(Tab).await;
    ui.write("r");
    ui.enter("Once more").await;
    ui.shows("the model began the latest work of sub-1");
    assert_eq!(ui.app.form.unwrap().editor.text(), "Once more");
}

#[tokio::test(start_paused = true)]
async fn settings_are_saved_at_once_and_the_widget_follows() {
    let mut ui = Ui::new(parts).await;
    ui.enter("/settings").await;
    ui.tap(Enter);
    ui.write("x");
    ui.press(Enter).await;
    ui.shows("runtime.maxConcurrentSubagents: ");
    ui.tap(ctrl('u'));
    ui.enter("1").await;
    ui.tap(End);
    ui.tap(Up);
    ui.press(Enter).await;
    assert_snapshot!("settings", ui.screen());
    ui.fits_anywhere();
    let saved = fs::read(ui.folder.path().join("subagent/settings.json")).unwrap();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&saved).unwrap(),
        serde_json::json!({"runtime": {"maxConcurrentSubagents": 1}, "widgetMode": "progress"})
    );

    ui.tap(Esc);
    ui.enter("Audit").await;
    assert_snapshot!("widget", ui.screen());
    ui.fits_anywhere();
    ui.tap(BackTab);
    ui.press(Char('d')).await;
    ui.tap(Esc);
    ui.shows("── ● 1 running");
}

#[test]
fn every_setting_is_explained() {
    for (key, _) in Definitions::default().settings.entries() {
        assert_ne!(settings::meaning(key), "", "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn agents_and_the_problems_of_their_files() {
    let mut ui = Ui::new(parts).await;
    ui.pass().await;
    fs::create_dir(ui.folder.path().join("agents")).unwrap();
    fs::write(
        ui.folder.path().join("agents/broken.md"),
        "---\nname: x\n---",
    )
    .unwrap();
    let config = Config::load(Sources::default().agent_folder(ui.folder.path())).unwrap();
    let mut definitions = Definitions::clone(&*config.current().await);
    definitions.problems[0].path = "agents/broken.md".into();
    definitions.problems[0].message = "`description` is missing".into();
    let agents = [
        Agent::new("reviewer", "Reviews a change.").prompt("Be brief.\n\nName the line."),
        Agent::new("translator", "Translates the docs."),
    ];
    definitions.agents = agents
        .map(|agent| (agent.name.clone(), agent.into()))
        .into();
    let definitions = Arc::new(definitions);
    (0..2).for_each(|_| ui.update(Update::Defined(definitions.clone())));
    assert_eq!(ui.screen().matches("! agents/broken.md").count(), 1);
    ui.enter("/agents").await;
    assert_snapshot!(ui.screen());
    ui.fits_anywhere();
}

#[tokio::test(start_paused = true)]
async fn a_thousand_subagents() {
    let limits = Limits {
        max_conversations: 1000,
        ..Limits::default()
    };
    let mut ui = Ui::with(parts, |builder| builder.limits(limits)).await;
    for _ in 0..1000 {
        spawn(&ui, "Wait").await;
    }
    ui.press(Tab).await;
    ui.press(End).await;
    ui.shows("● 4 running  · 996 queued");
    ui.shows("sub-1000 scout: Wait");
    ui.model.open("go");
    assert!(ui.pass().await < 10, "a burst of events is one reading");
    assert!(
        ui.app
            .world
            .tree
            .iter()
            .all(|info| info.status == Status::Completed)
    );
    ui.shows("999 subagents completed");
}
