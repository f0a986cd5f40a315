//! The chat with the main agent.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::{
    Frame,
    layout::{Margin, Rect},
    style::Stylize,
    text::Line,
};
use subagent::{Event, EventKind, Phase};

use super::{
    editor::Editor,
    intent::{Intent, Page},
    message::{Call, Purpose},
    scroll::Scroll,
    text::{self, Hints},
    transcript::{Tone, Transcript},
    widget,
    world::World,
};
use crate::show;

const COMMANDS: [(&str, &str); 5] = [
    ("/subagents", "the tree"),
    ("/agents", "start one"),
    ("/settings", "edit"),
    ("/continue", "go on"),
    ("/quit", "leave"),
];
const SPINNER: [char; 4] = ['◐', '◓', '◑', '◒'];

pub struct Chat {
    pub transcript: Transcript,
    pub editor: Editor,
    scroll: Scroll,
}

impl Chat {
    pub fn new(draft: &str) -> Self {
        Self {
            transcript: Transcript::default(),
            editor: Editor::new(draft),
            scroll: Scroll::default(),
        }
    }

    pub fn event(&mut self, event: &Event) -> Option<Call> {
        let call = self.transcript.event(event);
        if matches!(event.kind, EventKind::Ended { .. }) && !self.transcript.pending.is_empty() {
            let unseen = std::mem::take(&mut self.transcript.pending).join("\n");
            self.give_back(&unseen);
            let text = "What it had yet to read is back in the input line.";
            self.transcript.note(Tone::Warning, text);
        }
        call
    }

    /// Puts text that went nowhere back in the input line, before whatever was typed since.
    pub fn give_back(&mut self, text: &str) {
        self.editor = match self.editor.text() {
            "" => Editor::new(text),
            draft => Editor::new(&format!("{text}\n{draft}")),
        };
    }

    /// The commands that the input line is the start of.
    fn commands(&self) -> Hints {
        let typed = self.editor.text();
        let begun = |(name, _): &(&str, _)| !typed.is_empty() && name.starts_with(typed);
        COMMANDS.into_iter().filter(begun).collect()
    }

    /// Finishes the name of a command, if one is begun.
    pub fn complete(&mut self) -> bool {
        let name = self.commands().first().map(|(name, _)| *name);
        name.map(|name| self.editor = Editor::new(name)).is_some()
    }

    pub fn key(&mut self, key: KeyEvent) -> Option<Intent> {
        let is_empty = self.editor.text().is_empty();
        match key.code {
            KeyCode::Char('d') if is_empty && key.modifiers == KeyModifiers::CONTROL => {
                return Some(Intent::Leave);
            }
            KeyCode::Up | KeyCode::Down | KeyCode::PageUp | KeyCode::PageDown => {
                self.scroll.key(key)
            }
            KeyCode::Home | KeyCode::End if is_empty => self.scroll.key(key),
            _ => return self.editor.key(key).and_then(|text| self.enter(text)),
        }
        None
    }

    fn enter(&mut self, text: String) -> Option<Intent> {
        let is_word = |name: &str| name.chars().all(char::is_alphabetic);
        let intent = match text.trim() {
            "" => return None,
            "/subagents" => Intent::Open(Page::Conversations),
            "/agents" => Intent::Open(Page::Agents),
            "/settings" => Intent::Open(Page::Settings),
            "/continue" => Intent::Call(Call::Continue),
            "/quit" | "/exit" => Intent::Leave,
            other if other.strip_prefix('/').is_some_and(is_word) => {
                let names = COMMANDS.map(|(name, _)| name).join(", ");
                return Some(Intent::Refuse(format!("The commands are {names}.")));
            }
            _ => Intent::Call(Call::Submit(Purpose::Chat, text)),
        };
        self.editor.clear();
        self.scroll.go_to_end();
        Some(intent)
    }

    pub fn hints(&self, world: &World) -> Hints {
        let first: &[_] = match (self.commands(), world.busy_main()) {
            (commands, _) if !commands.is_empty() => return commands,
            (_, Some(_)) => &[("enter", "steer"), ("esc", "cancel")],
            (_, None) => &[("enter", "send")],
        };
        let rest = [
            ("tab", "/subagents"),
            ("↑↓", "scroll"),
            ("ctrl-c", "quit"),
            ("ctrl-j", "new line"),
        ];
        [first, &rest].concat()
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, world: &World) {
        let area = widget::draw(frame, area, world).inner(Margin::new(1, 0));
        let waiting = |message: &str| {
            let message = show::one_line(message, area.width.into());
            text::fit(format!("❯ (waiting) {message}").dim(), area.width)
        };
        let pending = Vec::from_iter(self.transcript.pending.iter().map(|text| waiting(text)));
        let gap = [Line::default()];
        let mut parts = self.transcript.rows(area.width, &gap);
        if !pending.is_empty() {
            parts.extend([&gap[..], &pending]);
        }
        self.scroll.draw(frame, area, &parts, true);
        if let (below @ 1.., Some(last)) = (self.scroll.below(), area.rows().next_back()) {
            let more = Line::from(format!(" ↓ {below} more ").cyan().reversed());
            frame.render_widget(more.right_aligned(), last);
        }
    }

    /// Draws the input line at the foot of `area`, and gives what is left.
    pub fn draw_input(&self, frame: &mut Frame, area: Rect, world: &World) -> Rect {
        let mut block = text::panel("");
        if let Some(main) = &world.main {
            let model = format!(" {} ", show::one_line(&main.setup.model, 40));
            block = block.title_bottom(Line::from(model).right_aligned());
        }
        let Some(main) = world.busy_main() else {
            return self.editor.draw(frame, area, block, "Ask for something");
        };
        let elapsed = main.activity.elapsed_ms;
        let doing = match main.phase {
            Phase::Waiting => "waiting",
            Phase::Ending => "ending",
            _ => "working",
        };
        let spinner = SPINNER[(elapsed / 200) as usize % SPINNER.len()];
        let title = format!(" {spinner} {doing} {} ", show::duration(elapsed));
        let block = block.title(title.cyan().not_dim());
        self.editor.draw(frame, area, block, "Type to steer it")
    }
}
