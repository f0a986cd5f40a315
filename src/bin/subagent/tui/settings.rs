//! The page with the settings.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    text::Span,
    widgets::Paragraph,
};
use subagent::config::{self, Definitions};

use super::{
    intent::{Form, Intent},
    message::{Call, Purpose},
    scroll::Cursor,
    text,
};

pub const HINTS: [(&str, &str); 5] = [
    ("enter", "change"),
    ("d", "default"),
    ("↑↓", "select"),
    ("esc", "chat"),
    ("tab", "next"),
];

#[derive(Default)]
pub struct Settings {
    cursor: Cursor,
}

impl Settings {
    pub fn key(&mut self, key: KeyEvent, definitions: &Definitions) -> Option<Intent> {
        let entries = definitions.settings.entries();
        self.cursor.key(key, entries.len());
        let (name, value) = &entries[self.cursor.index];
        let save = |value: &str| Intent::Call(Call::Submit(Purpose::Save(name), value.into()));
        Some(match (key.code, choices(name)) {
            (KeyCode::Enter, []) => Intent::Type(Form::new(Purpose::Save(name), value)),
            (KeyCode::Enter, choices) => {
                let next = choices.iter().skip_while(|choice| *choice != value).nth(1);
                save(next.unwrap_or(&choices[0]))
            }
            (KeyCode::Char('d'), _) if key.modifiers.is_empty() => save(""),
            _ => return None,
        })
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, definitions: &Definitions) {
        let entries = definitions.settings.entries();
        let defaults = config::Settings::default().entries();
        let [list, about] = Layout::vertical([Fill(1), Length(4)]).areas(area);
        let block = text::panel("Saved at once, for every session");
        let inner = block.inner(list);
        let row = |index: usize| {
            let ((name, value), (_, default)) = (&entries[index], &defaults[index]);
            let mut row = text::fit(*name, 33.min(inner.width * 2 / 3));
            match value == default {
                true => row.push_span(Span::raw(value.clone())),
                false => row.extend([
                    value.clone().cyan().bold(),
                    format!("  (default {default})").dim(),
                ]),
            }
            text::fit(row, inner.width)
        };
        self.cursor.draw(frame, inner, entries.len(), row);
        frame.render_widget(block, list);

        let (name, _) = entries[self.cursor.index];
        let lines = text::paragraphs(meaning(name), text::PLAIN, inner.width);
        frame.render_widget(Paragraph::new(lines).block(text::panel("")), about);
    }
}

/// The values that Enter steps through, for a setting that has only a few.
fn choices(name: &str) -> &'static [&'static str] {
    match name {
        "widgetMode" => &["summary", "progress"],
        "runtime.completionNotify" => &["auto", "steer", "none"],
        _ => &[],
    }
}

pub fn meaning(name: &str) -> &'static str {
    match name.trim_start_matches("runtime.") {
        "maxConcurrentSubagents" => "How many subagents work at once. More are queued.",
        "maxConversations" => "How many subagents a session keeps on record, ended ones included.",
        "maxTasksPerCall" => "How many items a model may put in one spawn, resume or steer call.",
        "maxDepth" => "How many levels the tree may have.",
        "timeoutMs" => {
            "Working time per generation, in milliseconds. Queueing and waiting are free."
        }
        "maxTurns" => "Turns per generation.",
        "maxRequests" => "Model requests for one prompt of yours, with all that is spawned for it.",
        "maxTokens" => "Tokens for one prompt of yours, with all that is spawned for it, or none.",
        "maxCostUsd" => {
            "US dollars for one prompt of yours, or none. Needs models with known prices."
        }
        "maxSessionTokens" => "Tokens for a whole session, however often it is opened, or none.",
        "maxSessionCostUsd" => {
            "US dollars for a whole session, or none. Needs models with known prices."
        }
        "completionNotify" => {
            "When a model hears that a child has ended: auto when it would go idle, steer also \
             between turns, none only when it asks."
        }
        "stallTimeoutMs" => "How many milliseconds a model may be silent before it is asked again.",
        "modelAliases" => r#"Other names for models, as JSON: {"fast": "ollama/qwen3"}"#,
        "widgetMode" => "Above the chat: summary is one line, progress a row per active subagent.",
        "display.widgetMaxRowsPerSection" => {
            "In progress mode, the most rows for running subagents, and for queued ones."
        }
        _ => "",
    }
}
