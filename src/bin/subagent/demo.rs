//! `subagent demo`: the real runtime and real tools, on a scripted model.

use std::{fs, process::ExitCode, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};
use subagent::{
    BUILT_IN_TOOLS, Message, SubagentId, Supervisor, Task,
    config::{Config, Sources},
    models::Price,
    testkit::{Fault, Scene, ScriptedModel, Step},
};

use crate::{
    cli::DemoArgs,
    host::Host,
    run, show,
    signals::Signals,
    tui,
    watch::{Style, Watcher},
};

const TASK: &str = "Audit this project, and write a report.";
const GREETING: &str = "The model in this demo is scripted. The actors, tools and archive are real.
Look for a steer, a cancel, a crash with its restart, and a follow-up.";
const PRICE: Price = Price {
    input: 3.0,
    output: 15.0,
    cache_read: 0.0,
    cache_write: 0.0,
};
const FILES: [(&str, &str); 3] = [
    (
        "src/cart.rs",
        "// TODO: round prices only once\npub fn total() {}\n",
    ),
    (
        "src/login.rs",
        "// FIXME: limit failed attempts\npub fn log_in() {}\n",
    ),
    (
        "Cargo.toml",
        "[package]\nname = \"shop\"\nversion = \"0.3.1\"\n",
    ),
];

pub async fn main(args: DemoArgs) -> Result<ExitCode> {
    if args.ui {
        tui::require_terminal()?;
    }
    let scratch = tempfile::tempdir()?;
    let workspace = scratch.path().join("shop");
    fs::create_dir_all(workspace.join("src"))?;
    FILES
        .iter()
        .try_for_each(|(name, text)| fs::write(workspace.join(name), text))?;

    let style = Style::for_stderr();
    // Slow enough to watch, where somebody is watching.
    let beat = Duration::from_millis(if args.ui {
        900
    } else if style == Style::Tree {
        350
    } else {
        20
    });
    let mut model = ScriptedModel::with(move |scene| reply(scene, beat)).named("scripted/demo");
    if args.ui {
        model = model.price(PRICE);
    }
    let sources = Sources::default().agent_folder(scratch.path().join("agent"));
    let config = Config::watch(sources.set("widgetMode", "progress"))?;
    let builder = Supervisor::builder()
        .model(model)
        .config(config.clone())
        .archive(scratch.path().join("archive"));
    let files = BUILT_IN_TOOLS.into_iter().filter(|tool| *tool != "bash");
    let supervisor = builder.workspace(workspace).grant(files).start().await?;
    let session = supervisor.session("demo").await?;
    let host = Host {
        supervisor,
        session,
        config,
        choice: Default::default(),
        archived: false,
        _log: None,
    };

    if args.ui {
        let opening = tui::Opening {
            greeting: format!("{GREETING}\nThe prices are made up. Press Enter to begin."),
            draft: TASK.into(),
            ..Default::default()
        };
        return tui::run(host, opening).await;
    }
    show::note(format_args!("{GREETING}\n"));
    let watcher = Watcher::new(&host.session, style).await?;
    let signals = Signals::listen(&host)?;
    host.session.prompt(Task::main(TASK)).await?;
    let ran = run::finish(&host, watcher, signals, vec![SubagentId::MAIN], false).await;
    host.shut_down(ran).await
}

fn delegate(arguments: Value) -> Step {
    Step::call("subagent", arguments)
}

/// The next line of whichever part the latest prompt casts the model in.
fn reply(scene: &Scene, beat: Duration) -> Step {
    let mut replies = 0;
    let part = scene
        .messages
        .iter()
        .rev()
        .find_map(|message| match &**message {
            Message::User(text) => part(text.lines().next()?, scene),
            message => {
                replies += usize::from(matches!(message, Message::Assistant(_)));
                None
            }
        });
    let step = part.and_then(|steps| steps.into_iter().nth(replies));
    step.unwrap_or_else(|| {
        Step::text(format!(
            "I am a **scripted** model, and know only one task:\n\n> {TASK}"
        ))
    })
    .after(beat)
}

fn part(prompt: &str, scene: &Scene) -> Option<Vec<Step>> {
    let grep = |pattern| Step::call("grep", json!({"pattern": pattern}));
    let found = || {
        scene
            .results()
            .filter(|result| result.starts_with("src/"))
            .map(str::trim)
            .collect::<Vec<_>>()
    };
    Some(match prompt {
        TASK => vec![
            Step::spawn([("lead", "Audit the shop")]),
            Step::join(),
            Step::text("## Audit of `shop`\n\n$OUTPUTS"),
        ],
        "Audit the shop" => vec![
            Step::spawn([
                ("lead", "Review the code"),
                ("scout", "Read the manifest"),
                ("scout", "Dig through history"),
            ]),
            delegate(json!({"action": "join", "subagentIds": ["$2"]})),
            delegate(json!({"action": "cancel", "subagentIds": ["$3"]})),
            delegate(
                json!({"action": "resume", "resumes": [{"subagentId": "$2", "prompt": "And the version?"}]}),
            ),
            Step::join(),
            Step::text("$OUTPUTS"),
        ],
        "Review the code" => vec![
            Step::spawn([("scout", "Find the TODOs")]),
            delegate(
                json!({"action": "steer", "messages": [{"subagentId": "$1", "message": "FIXMEs count too."}]}),
            ),
            Step::join(),
            Step::spawn([("worker", "Write the report")]),
            delegate(json!({"action": "join", "subagentIds": ["$1", "$2"]})),
            Step::text("$OUTPUTS"),
        ],
        // It goes on looking until the steering message arrives.
        "Find the TODOs" => vec![grep("TODO"); 50],
        "FIXMEs count too." => vec![
            grep("TODO|FIXME"),
            Step::text(
                Vec::from_iter(
                    found()
                        .last()
                        .into_iter()
                        .flat_map(|hits| hits.lines())
                        .map(|hit| format!("- `{hit}`")),
                )
                .join("\n"),
            ),
        ],
        "Write the report" => vec![
            Step::call(
                "write",
                json!({"path": "AUDIT.md", "content": "# Audit\n\nTwo notes are open.\n"}),
            ),
            Step::text("- The report is in `AUDIT.md`."),
        ],
        "Read the manifest" => vec![
            Step::call("read", json!({"path": "Cargo.toml"})),
            Step::text("The package is called shop.").once(Fault::Panic),
        ],
        "And the version?" => {
            let line = scene
                .results()
                .flat_map(str::lines)
                .find(|line| line.starts_with("version"));
            vec![Step::text(format!(
                "- The manifest says `{}`.",
                line.unwrap_or_default()
            ))]
        }
        "Dig through history" => vec![Step::hang()],
        _ => return None,
    })
}
