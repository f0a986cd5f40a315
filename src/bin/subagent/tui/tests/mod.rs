//! The UI on a real session with a scripted model, seen through its screen.

mod approvals;
mod chat;
mod pages;
mod text;

use std::time::Duration;

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::{Terminal, backend::TestBackend};
use subagent::{
    Session, Supervisor, SupervisorBuilder, Usage,
    config::{Config, Sources},
    testkit::{Scene, ScriptedModel, Step},
};
use tempfile::TempDir;
use tokio::time::{Instant, timeout_at};

use super::{
    app::App,
    frame,
    link::Link,
    message::{Command, Look, Update},
};

/// The first line of a prompt picks the replies to it.
type Parts = fn(&str) -> Vec<Step>;

struct Ui {
    app: App,
    link: Link,
    model: ScriptedModel,
    session: Session,
    exit: Option<u8>,
    folder: TempDir,
    _supervisor: Supervisor,
}

fn play(parts: Parts, scene: &Scene) -> Step {
    let mut replies = 0;
    for message in scene.messages.iter().rev() {
        match &**message {
            subagent::Message::User(text) => match parts(text.lines().next().unwrap()) {
                steps if steps.is_empty() => {}
                steps => {
                    return steps
                        .into_iter()
                        .nth(replies)
                        .unwrap_or(Step::text("Done."));
                }
            },
            subagent::Message::Assistant(_) => replies += 1,
            subagent::Message::Results(_) => {}
        }
    }
    Step::text("Done.")
}

fn ctrl(letter: char) -> KeyEvent {
    KeyEvent::new(KeyCode::Char(letter), KeyModifiers::CONTROL)
}

/// Counts by turns, so that the screens do not change with the wording of system prompts.
fn round_usage(look: &mut Look) {
    let usage = |turns: u32| Usage {
        input: 1200 * u64::from(turns),
        cost: 0.004 * f64::from(turns),
        ..Usage::default()
    };
    look.usage = Usage::default();
    for info in look.main.iter_mut().chain(&mut look.tree) {
        info.activity.usage = usage(info.activity.model_turns);
        look.usage += info.activity.usage;
    }
    if let Some(detail) = &mut look.detail {
        let it = &mut detail.inspection;
        it.subtree_usage = usage(it.activity.model_turns);
        it.info.activity.usage = it.subtree_usage;
    }
}

impl Ui {
    async fn new(parts: Parts) -> Self {
        Self::with(parts, |builder| builder).await
    }

    async fn with(parts: Parts, more: impl FnOnce(SupervisorBuilder) -> SupervisorBuilder) -> Self {
        let folder = TempDir::new().unwrap();
        let config = Config::load(Sources::default().agent_folder(folder.path())).unwrap();
        let model = ScriptedModel::with(move |scene| play(parts, scene)).named("scripted/test");
        let builder = Supervisor::builder()
            .model(model.clone())
            .attended()
            .config(config.clone());
        let supervisor = more(builder).start().await.unwrap();
        let session = supervisor.session("test").await.unwrap();
        Self {
            app: App::new("", Instant::now()),
            link: Link::new(&session, &config, &Default::default())
                .await
                .unwrap(),
            model,
            session,
            exit: None,
            folder,
            _supervisor: supervisor,
        }
    }

    fn update(&mut self, mut message: Update) {
        if let Update::Looked(look) = &mut message {
            round_usage(look);
        }
        match self.app.update(message, Instant::now()) {
            Some(Command::Call(call)) => self.link.start(call),
            Some(Command::Exit(status)) => self.exit = Some(status),
            Some(Command::Repaint) | None => {}
        }
    }

    /// Lets a second pass on the paused clock, and gives the number of messages in it.
    async fn pass(&mut self) -> usize {
        let (end, mut count) = (Instant::now() + Duration::from_millis(1050), 0);
        while let Ok(message) = timeout_at(end, self.link.next(self.app.focus())).await {
            self.update(message.unwrap());
            count += 1;
        }
        count
    }

    /// Presses a key, and lets no time pass.
    fn tap(&mut self, key: impl Into<KeyEvent>) {
        self.screen();
        self.update(Update::Input(Event::Key(key.into())));
    }

    async fn press(&mut self, key: impl Into<KeyEvent>) {
        self.tap(key);
        self.pass().await;
    }

    fn write(&mut self, text: &str) {
        text.chars()
            .for_each(|letter| self.tap(KeyCode::Char(letter)));
    }

    async fn enter(&mut self, text: &str) {
        self.update(Update::Input(Event::Paste(text.into())));
        self.press(KeyCode::Enter).await;
    }

    fn screen(&mut self) -> String {
        self.screen_of(80, 24)
    }

    fn screen_of(&mut self, width: u16, height: u16) -> String {
        self.draw(width, height).backend().to_string()
    }

    fn draw(&mut self, width: u16, height: u16) -> Terminal<TestBackend> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal
            .draw(|frame| frame::draw(frame, &mut self.app))
            .unwrap();
        terminal
    }

    #[track_caller]
    fn shows(&mut self, text: &str) {
        let screen = self.screen();
        assert!(screen.contains(text), "no {text:?} in\n{screen}");
    }

    #[track_caller]
    fn lacks(&mut self, text: &str) {
        let screen = self.screen();
        assert!(!screen.contains(text), "{text:?} in\n{screen}");
    }

    /// Draws it at every awkward size.
    fn fits_anywhere(&mut self) {
        for width in [0, 1, 2, 3, 4, 5, 6, 11, 14, 30, 69, 150] {
            for height in [0, 1, 2, 3, 4, 5, 6, 7, 9, 12] {
                self.draw(width, height);
            }
        }
    }
}
