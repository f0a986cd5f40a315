//! The questions that wait for an answer, of which the first is shown.
//!
//! The answers are Ctrl-Y and Ctrl-N, which no text contains. So a question takes no key from
//! whatever is being typed, and no such key can answer it.

use std::{collections::VecDeque, time::Duration};

use crossterm::event::KeyEvent;
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    text::Line,
};
use tokio::time::Instant;

use super::{
    intent::Intent,
    message::Call,
    question::Question,
    scroll::{self, Scroll},
    text::{self, Cached},
};

/// An answer that comes sooner than this was meant for the question before.
const GLANCE: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Approvals {
    waiting: VecDeque<Question>,
    first: Option<Showing>,
}

struct Showing {
    since: Instant,
    rows: Cached,
    scroll: Scroll,
    /// Whether its last row has been on the screen.
    is_read: bool,
}

impl Approvals {
    pub fn push(&mut self, question: Question, now: Instant) {
        self.change(now, |waiting| waiting.push_back(question));
    }

    pub fn withdraw(&mut self, numbers: &[u64], now: Instant) {
        self.change(now, |waiting| {
            waiting.retain(|q| !numbers.contains(&q.number))
        });
    }

    fn change(&mut self, now: Instant, change: impl FnOnce(&mut VecDeque<Question>)) {
        let first = |waiting: &VecDeque<Question>| waiting.front().map(|first| first.number);
        let before = first(&self.waiting);
        change(&mut self.waiting);
        if first(&self.waiting) != before {
            self.first = self.waiting.front().map(|_| Showing {
                since: now,
                rows: Cached::default(),
                scroll: Scroll::default(),
                is_read: false,
            });
        }
    }

    pub fn answer(&mut self, allow: bool, now: Instant) -> Option<Intent> {
        let first = self
            .first
            .as_ref()
            .filter(|first| now >= first.since + GLANCE)?;
        if allow && !first.is_read {
            return Some(Intent::Refuse(
                "The command goes on: PgDn shows the rest.".into(),
            ));
        }
        let number = self.waiting.front()?.number;
        self.withdraw(&[number], now);
        Some(Intent::Call(Call::Answer(number, allow)))
    }

    /// Whether the key was for paging through a long command.
    pub fn scroll(&mut self, key: KeyEvent) -> bool {
        let long = self.first.as_mut().filter(|first| first.scroll.overflows());
        let paged = long.filter(|_| scroll::is_paging(key));
        paged.map(|first| first.scroll.key(key)).is_some()
    }

    /// Draws the first question at the foot of `area`, and gives what is left.
    pub fn draw(&mut self, frame: &mut Frame, area: Rect) -> Rect {
        let (Some(question), Some(first)) = (self.waiting.front(), &mut self.first) else {
            return area;
        };
        let mut block = text::panel(&question.title).border_style(text::WARNING);
        let width = block.inner(area).width;
        let rows = first
            .rows
            .get(width, || text::fold(&question.command, width));
        let height = (rows.len() + 2).min(area.height.into()) as u16;
        let [rest, own] = Layout::vertical([Fill(1), Length(height)]).areas(area);
        let inner = block.inner(own);
        first.scroll.draw(frame, inner, &[rows], false);
        first.is_read |= first.scroll.below() == 0 && !inner.is_empty();

        let mut hints = vec![("ctrl-y", "run it"), ("ctrl-n", "refuse")];
        match first.scroll.below() {
            0 if first.scroll.overflows() => hints.push(("pgup", "back")),
            0 => {}
            _ => hints.insert(0, ("pgdn", "the command goes on")),
        }
        block = block.title_bottom(text::hints(&hints, width));
        if let more @ 1.. = self.waiting.len() - 1 {
            block = block.title_bottom(Line::from(format!(" {more} more ").bold()).right_aligned());
        }
        frame.render_widget(block, own);
        rest
    }
}
