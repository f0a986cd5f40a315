//! A box to type in.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    widgets::{Block, Paragraph},
};
use tui_input::{Input, backend::crossterm::EventHandler};

use super::text;

const MOST_ROWS: usize = 6;
/// How many bytes on each side of the cursor are laid out, however much was pasted.
const REACH: usize = 4096;

#[derive(Default)]
pub struct Editor(Input);

impl Editor {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn text(&self) -> &str {
        self.0.value()
    }

    pub fn clear(&mut self) {
        self.0.reset();
    }

    /// Edits, and gives the text when it is entered.
    pub fn key(&mut self, key: KeyEvent) -> Option<String> {
        match (key.code, key.modifiers) {
            (KeyCode::Enter, KeyModifiers::NONE) => return Some(self.text().into()),
            (KeyCode::Enter, _) | (KeyCode::Char('j'), KeyModifiers::CONTROL) => self.paste("\n"),
            _ => drop(self.0.handle_event(&Event::Key(key))),
        }
        None
    }

    pub fn paste(&mut self, text: &str) {
        // Terminals paste a line end as a carriage return.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (before, after) = self.halves();
        let cursor = self.0.cursor() + text.chars().count();
        self.0 = Input::new(format!("{before}{text}{after}")).with_cursor(cursor);
    }

    fn halves(&self) -> (&str, &str) {
        let text = self.text();
        let cursor = text.char_indices().nth(self.0.cursor());
        text.split_at(cursor.map_or(text.len(), |(byte, _)| byte))
    }

    /// Draws it at the foot of `area`, and gives what is left.
    pub fn draw(&self, frame: &mut Frame, area: Rect, block: Block, placeholder: &str) -> Rect {
        let (before, after) = self.halves();
        let before = &before[before.ceil_char_boundary(before.len().saturating_sub(REACH))..];
        let after = &after[..after.floor_char_boundary(REACH)];
        let width = block.inner(area).width;
        // The space stands for the cursor, which needs a cell too.
        let to_cursor = text::fold(&format!("{before} "), width);
        let x = to_cursor[to_cursor.len() - 1].width() - 1;
        let y = to_cursor.len() - 1;
        let mut rows = text::fold(&format!("{before}{after} "), width);
        if self.text().is_empty() {
            rows = vec![text::fit(placeholder.dim(), width)];
        }

        let height = rows.len().min(MOST_ROWS) as u16 + 2;
        let [rest, own] = Layout::vertical([Fill(1), Length(height)]).areas(area);
        let inner = block.inner(own);
        let top = (y + 1).saturating_sub(inner.height.into());
        let rows = Vec::from_iter(rows.into_iter().skip(top));
        frame.render_widget(Paragraph::new(rows).block(block), own);
        if !inner.is_empty() {
            frame.set_cursor_position((inner.x + x as u16, inner.y + (y - top) as u16));
        }
        rest
    }
}
