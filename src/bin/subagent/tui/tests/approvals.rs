use std::sync::{Arc, Mutex};

use crossterm::event::KeyCode::*;
use insta::assert_snapshot;
use serde_json::{Value, json};
use subagent::tool_fn;

use super::*;
use crate::tui::{ask_before_bash, question};

fn parts(prompt: &str) -> Vec<Step> {
    let bash = |command: &str| Step::call("bash", json!({"command": command}));
    match prompt {
        "Test" => vec![bash("cargo test &&\n  echo 'ok'")],
        "Twice" => vec![bash("ls").and_call("bash", json!({"command": "ls"}))],
        "Long" => vec![bash(&format!("true{}echo end", "\n".repeat(30)))],
        "Ask" => vec![
            Step::call("ask", json!({"question": "Which \u{1b}[2Jbranch?"})),
            Step::text("<$RESULT>"),
        ],
        _ => Vec::new(),
    }
}

/// A UI whose `bash` only notes the commands that it is given.
async fn asking() -> (Ui, Arc<Mutex<Vec<Value>>>) {
    let ran = Arc::<Mutex<Vec<Value>>>::default();
    let noted = ran.clone();
    let bash = tool_fn(
        "bash",
        "Notes.",
        move |_, arguments: serde_json::Map<String, Value>| {
            noted.lock().unwrap().push(arguments["command"].clone());
            async { Ok("ok") }
        },
    );
    (
        Ui::with(parts, |builder| {
            ask_before_bash(builder.tool(bash).workspace(std::env::temp_dir()))
        })
        .await,
        ran,
    )
}

#[tokio::test(start_paused = true)]
async fn typing_goes_on_and_answers_nothing() {
    let (mut ui, ran) = asking().await;
    ui.enter("Test").await;
    ui.write("yes and no");
    ui.pass().await;
    assert_snapshot!(ui.screen());
    ui.fits_anywhere();
    ui.press(Enter).await;
    assert!(ran.lock().unwrap().is_empty());
    ui.press(ctrl('y')).await;
    assert_eq!(*ran.lock().unwrap(), ["cargo test &&\n  echo 'ok'"]);
}

#[tokio::test(start_paused = true)]
async fn a_repeated_key_does_not_answer_the_next_question() {
    let (mut ui, ran) = asking().await;
    ui.enter("Twice").await;
    ui.shows("1 more");
    ui.tap(ctrl('y'));
    ui.press(ctrl('y')).await;
    ui.shows("Run this command?");
    ui.press(ctrl('n')).await;
    ui.shows("A call of bash was refused.");
    assert_eq!(*ran.lock().unwrap(), ["ls"]);
}

#[tokio::test(start_paused = true)]
async fn a_command_runs_only_once_its_end_was_shown() {
    let (mut ui, ran) = asking().await;
    ui.enter("Long").await;
    ui.press(ctrl('y')).await;
    ui.shows("PgDn shows the rest");
    assert!(ran.lock().unwrap().is_empty());
    ui.tap(PageDown);
    ui.shows("echo end");
    ui.press(ctrl('y')).await;
    assert_eq!(ran.lock().unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_question_goes_with_its_call() {
    let (mut ui, ran) = asking().await;
    ui.enter("Test").await;
    ui.press(Esc).await;
    ui.lacks("Run this command?");
    assert!(ran.lock().unwrap().is_empty());
}

#[test]
fn nothing_of_a_command_is_hidden() {
    let hidden = json!({"command": "ls\r\u{200b}\u{202e}\x1b 'é'", "timeout": 5});
    assert_eq!(
        question::command(&hidden.to_string()),
        r"ls\r\u{200b}\u{202e}\u{1b} 'é'"
    );
    for doubtful in [
        r#"{"command":"ls","command":"pwd"}"#,
        r#"{"command":"ls","x":1}"#,
        "{",
    ] {
        assert_eq!(question::command(doubtful), doubtful);
    }
}

#[tokio::test(start_paused = true)]
async fn a_command_is_changed_or_refused_with_a_reason() {
    let (mut ui, ran) = asking().await;
    ui.enter("Twice").await;
    ui.press(ctrl('o')).await;
    ui.enter(" -l").await;
    ui.press(ctrl('r')).await;
    ui.enter("once is enough").await;
    ui.lacks("Run this command?");
    assert_eq!(*ran.lock().unwrap(), ["ls -l"]);
    let request = ui.model.log().requests.pop().unwrap();
    let results = Vec::from_iter(request.results());
    assert!(
        results[0].contains("ls -l") && results[1].ends_with("once is enough"),
        "{results:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_question_is_answered_or_declined() {
    let curious = subagent::Agent::new("curious", "Asks.").tools(["ask"]);
    let mut ui = Ui::with(parts, |builder| builder.agent(curious)).await;
    let spawn = async |ui: &Ui| {
        ui.session
            .user()
            .spawn(subagent::Task::new("curious", "Ask"))
            .await
            .unwrap()
    };
    let (first, second) = (spawn(&ui).await, spawn(&ui).await);
    ui.pass().await;
    ui.shows("sub-1 (curious) asks");
    ui.shows("Which \u{fffd}[2Jbranch?");
    ui.fits_anywhere();
    ui.press(ctrl('y')).await;
    ui.enter("main").await;
    ui.shows("sub-2 (curious) asks");
    ui.press(ctrl('n')).await;
    assert_eq!(first.join().await.unwrap().output.unwrap(), "<main>");
    assert!(
        second
            .join()
            .await
            .unwrap()
            .output
            .unwrap()
            .contains("the user declined")
    );
}
