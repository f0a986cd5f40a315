//! Windows onto more rows than fit.

use std::ops::Range;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{Frame, layout::Rect, style::Style, text::Line};

/// A position in a text.
#[derive(Default)]
pub struct Scroll {
    top: usize,
    /// As of the last drawing.
    last_top: usize,
    height: usize,
}

impl Scroll {
    pub fn key(&mut self, key: KeyEvent) {
        let page = self.height.saturating_sub(1).max(1);
        self.top = step(key, self.top, page, self.last_top);
    }

    /// How many rows are below the window.
    pub fn below(&self) -> usize {
        self.last_top - self.top
    }

    pub fn overflows(&self) -> bool {
        self.last_top > 0
    }

    pub fn go_to_end(&mut self) {
        self.top = self.last_top;
    }

    /// Draws `parts`, one after the other. With `follow`, a window that is at the end stays there.
    pub fn draw(&mut self, frame: &mut Frame, area: Rect, parts: &[&[Line]], follow: bool) {
        let follow = follow && self.below() == 0;
        let rows: usize = parts.iter().map(|part| part.len()).sum();
        self.height = area.height.into();
        self.last_top = rows.saturating_sub(self.height);
        if follow || self.top > self.last_top {
            self.go_to_end();
        }
        let shown = parts.iter().copied().flatten().skip(self.top);
        (shown.zip(area.rows())).for_each(|(line, row)| frame.render_widget(line, row));
    }
}

/// The selected item of a list.
#[derive(Default)]
pub struct Cursor {
    pub index: usize,
    top: usize,
}

impl Cursor {
    pub fn key(&mut self, key: KeyEvent, items: usize) {
        let last = items.saturating_sub(1);
        self.index = match key.code {
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => last,
            KeyCode::Char('k') => step(KeyCode::Up.into(), self.index, 0, last),
            KeyCode::Char('j') => step(KeyCode::Down.into(), self.index, 0, last),
            _ => step(key, self.index, 10, last),
        };
    }

    /// The items to show in `height` rows, with the selected one among them.
    fn window(&mut self, items: usize, height: u16) -> Range<usize> {
        let height = usize::from(height).max(1);
        self.index = self.index.min(items.saturating_sub(1));
        self.top = (self.top.min(items.saturating_sub(height)))
            .clamp((self.index + 1).saturating_sub(height), self.index);
        self.top..items.min(self.top + height)
    }

    /// Draws the rows that are in view, and no others.
    pub fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        items: usize,
        row: impl Fn(usize) -> Line<'static>,
    ) {
        for (index, area) in self.window(items, area.height).zip(area.rows()) {
            frame.render_widget(row(index), area);
            if index == self.index {
                // One colour, or reversing would make stripes.
                let style = Style::reset().reversed();
                frame.buffer_mut().set_style(area, style);
            }
        }
    }
}

pub fn is_paging(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::PageUp | KeyCode::PageDown)
}

fn step(key: KeyEvent, from: usize, page: usize, last: usize) -> usize {
    let to = match key.code {
        KeyCode::Up => from.saturating_sub(1),
        KeyCode::Down => from + 1,
        KeyCode::PageUp => from.saturating_sub(page),
        KeyCode::PageDown => from + page,
        KeyCode::Home => 0,
        KeyCode::End => last,
        _ => from,
    };
    to.min(last)
}
