use crossterm::event::KeyCode::*;
use insta::assert_snapshot;
use serde_json::json;
use subagent::{Archive, SubagentId, Task, testkit::Fault};

use super::*;
use crate::tui::transcript::Transcript;

fn parts(prompt: &str) -> Vec<Step> {
    match prompt {
        "Audit" => vec![
            Step::spawn([("scout", "Read the manifest")]),
            Step::join().after(Duration::from_millis(300)),
            Step::text(
                "## Audit\n\nThe **manifest** is `fine`.\n\n1. An item that is far too long for \
                 one row of the screen, and so goes on in a second\n2. 日本語 \x1b[2J &#27;[2J",
            ),
        ],
        "Wait" => vec![Step::text("First.").when("go")],
        "Hang" => vec![Step::hang()],
        "Cut" => vec![Step::text("Only once.").once(Fault::Cut)],
        "Crash" => vec![Step::text("Only once.").once(Fault::Panic)],
        "Slip" => vec![
            Step::call("subagent", json!({"action": "list"}))
                .and_call("subagent", json!({"action": "dance"})),
        ],
        "Fail" => vec![Step::text("").always(Fault::BadKey)],
        "Long" => vec![Step::text(String::from_iter(
            (1..=400).map(|n| format!("- item {n}.\n")),
        ))],
        "Leave it" => vec![
            Step::spawn([("scout", "Look")]),
            Step::text("It is on its way."),
        ],
        "Look" => vec![Step::text("Seen.").after(Duration::from_millis(200))],
        _ => Vec::new(),
    }
}

#[tokio::test(start_paused = true)]
async fn shows_calls_notices_and_markdown_and_then_rests() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Audit").await;
    assert_snapshot!(ui.screen());
    assert_eq!(ui.pass().await, 0);
    ui.fits_anywhere();
}

#[tokio::test(start_paused = true)]
async fn typing_steers_it_while_it_works() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Wait").await;
    ui.enter("And the docs").await;
    ui.shows("❯ (waiting) And the docs");
    ui.model.open("go");
    ui.pass().await;
    assert_snapshot!(ui.screen());
    assert_eq!(ui.session.main_agent().info().await.unwrap().generation, 1);
}

#[tokio::test(start_paused = true)]
async fn esc_cancels_and_gives_back_what_it_never_read() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Hang").await;
    ui.enter("And the docs").await;
    ui.tap(Tab);
    ui.tap(Esc);
    ui.press(Esc).await;
    ui.shows("esc cancel");
    ui.press(Esc).await;
    ui.shows("Cancelled.");
    assert_eq!(ui.app.chat.editor.text(), "And the docs");
}

#[tokio::test(start_paused = true)]
async fn what_is_typed_right_after_esc_is_a_new_prompt() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Hang").await;
    ui.tap(Esc);
    ui.enter("Look").await;
    ui.shows("Seen.");
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_broke_off_is_shown_once() {
    for prompt in ["Cut", "Crash"] {
        let mut ui = Ui::new(parts).await;
        ui.enter(prompt).await;
        while ui.app.world.busy_main().is_some() {
            ui.pass().await;
        }
        assert_eq!(ui.screen().matches("Only once.").count(), 1, "{prompt}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_named_and_a_refused_text_is_kept() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Slip").await;
    ui.shows("Failed: subagent dance");
    ui.lacks("Failed: subagent list");
    ui.enter("Fail").await;
    ui.shows("✗ The main agent failed:");
    ui.enter(&"long ".repeat(300_000)).await;
    ui.shows("1 MiB");
    assert_eq!(ui.app.chat.editor.text().len(), 1_500_000);
}

#[tokio::test(start_paused = true)]
async fn a_long_reply_is_whole_even_without_its_deltas_and_scrolls() {
    let mut ui = Ui::new(parts).await;
    ui.write("Long");
    ui.tap(Enter);
    while !ui.screen().contains("item 400.") {
        let message = timeout_at(Instant::now() + Duration::from_secs(9), ui.link.next(None));
        match message.await.unwrap().unwrap() {
            Update::Delta(_) => {}
            message => ui.update(message),
        }
    }
    ui.tap(Home);
    ui.shows("item 1.");
    ui.tap(PageDown);
    ui.shows("item 20.");
    ui.enter("Look").await;
    ui.shows("Seen.");
}

#[tokio::test(start_paused = true)]
async fn a_paste_is_never_sent_by_itself() {
    let mut ui = Ui::new(parts).await;
    ui.write("<>");
    ui.tap(Left);
    ui.update(Update::Input(Event::Paste("one\rtwo\r\n三".into())));
    ui.write("!");
    ui.pass().await;
    assert_eq!(ui.app.chat.editor.text(), "<one\ntwo\n三!>");
    assert!(ui.app.world.main.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_command_stays_in_the_line_and_a_path_is_sent() {
    let mut ui = Ui::new(parts).await;
    ui.enter("/subagent").await;
    ui.shows("The commands are /subagents,");
    ui.tap(Tab);
    assert_eq!(ui.app.chat.editor.text(), "/subagents");
    ui.tap(ctrl('u'));
    ui.enter("/etc/hosts").await;
    ui.shows("Done.");
}

#[tokio::test(start_paused = true)]
async fn leaving_asks_only_while_work_is_active() {
    let mut ui = Ui::new(parts).await;
    ui.enter("/quit").await;
    assert_eq!(ui.exit.take(), Some(0));
    ui.tap(ctrl('c'));
    assert_eq!(ui.exit.take(), Some(130));

    ui.session
        .user()
        .spawn(Task::new("scout", "Hang"))
        .await
        .unwrap();
    ui.enter("Hang").await;
    ui.tap(ctrl('d'));
    ui.shows("Stop the main agent and 1 subagent, and leave?");
    ui.fits_anywhere();
    ui.write("n");
    assert_eq!(ui.exit, None);
    ui.tap(ctrl('d'));
    ui.write("y");
    assert_eq!(ui.exit.take(), Some(0));
    ui.tap(ctrl('c'));
    assert_eq!(ui.exit, None);
    ui.tap(ctrl('c'));
    assert_eq!(ui.exit, Some(130));
}

#[tokio::test(start_paused = true)]
async fn interrupted_work_is_pointed_out_and_continued() {
    let mut ui = Ui::new(parts).await;
    ui.enter("Wait").await;
    ui.session.stop().await.unwrap();
    ui.pass().await;
    ui.shows("/continue carries it on");
    ui.model.open("go");
    ui.enter("/continue").await;
    ui.shows("First.");
}

#[tokio::test(start_paused = true)]
async fn the_earlier_chat_holds_only_what_the_user_typed() {
    let storage = TempDir::new().unwrap();
    let archive = |builder: SupervisorBuilder| {
        builder
            .archive(storage.path())
            .workspace(storage.path())
            .grant(["write"])
    };
    let ui = Ui::with(parts, archive).await;
    let main = ui.session.prompt(Task::main("Leave it")).await.unwrap();
    main.join().await.unwrap();
    ui.session.prompt(Task::main("Wait")).await.unwrap();
    ui.session.stop().await.unwrap();
    main.join().await.unwrap();
    ui.model.open("go");
    ui.session.continue_main_agent().await.unwrap();
    main.join().await.unwrap();

    let archived = Archive::new(storage.path())
        .session(ui.session.id())
        .unwrap();
    let mut transcript = Transcript::default();
    transcript.recall(&archived.transcript(SubagentId::MAIN).unwrap());
    let rows = transcript.rows(80, &[]).concat();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row.to_string().trim().to_owned())),
        [
            "❯ Leave it",
            "▸ subagent spawn",
            "It is on its way.",
            "Done.",
            "❯ Wait",
            "First."
        ]
    );
}
