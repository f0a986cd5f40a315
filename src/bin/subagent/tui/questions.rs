//! The questions that wait for an answer, of which the first is shown.
//!
//! The keys are Ctrl-Y, Ctrl-N, Ctrl-R and Ctrl-O, which no text contains. So a question takes no key
//! from whatever is being typed, and no such key can answer it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use crossterm::event::KeyEvent;
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    text::Line,
};
use subagent::{Answer, Question, QuestionId};
use tokio::time::Instant;

use super::{
    intent::{Form, Intent},
    message::{Call, Purpose},
    question,
    scroll::{self, Scroll},
    text::{self, Cached},
};

/// An answer that comes sooner than this was meant for the question before.
const GLANCE: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Questions {
    waiting: Vec<Arc<Question>>,
    /// Those whose answers are on their way, which a reading of the session may still show.
    answered: BTreeSet<QuestionId>,
    first: Option<Showing>,
}

struct Showing {
    since: Instant,
    rows: Cached,
    scroll: Scroll,
    /// Whether its last row has been on the screen.
    is_read: bool,
}

impl Questions {
    pub fn update(&mut self, mut open: Vec<Arc<Question>>, now: Instant) {
        self.answered
            .retain(|id| open.iter().any(|it| it.id == *id));
        open.retain(|it| it.to.is_none() && !self.answered.contains(&it.id));
        self.change(now, |waiting| *waiting = open);
    }

    /// The answer to `id` was refused, so it is shown again if it is still open.
    pub fn reopen(&mut self, id: QuestionId) {
        self.answered.remove(&id);
    }

    fn change(&mut self, now: Instant, change: impl FnOnce(&mut Vec<Arc<Question>>)) {
        let first = |waiting: &[Arc<Question>]| waiting.first().map(|first| first.id);
        let before = first(&self.waiting);
        change(&mut self.waiting);
        if first(&self.waiting) != before {
            self.first = self.waiting.first().map(|_| Showing {
                since: now,
                rows: Cached::default(),
                scroll: Scroll::default(),
                is_read: false,
            });
        }
    }

    /// What Ctrl and `letter` make of the first question.
    pub fn key(&mut self, letter: char, now: Instant) -> Option<Intent> {
        let first = self
            .first
            .as_ref()
            .filter(|first| now >= first.since + GLANCE)?;
        let asked = self.waiting.first()?.clone();
        let form = |purpose, text: &str| Some(Intent::Type(Form::new(purpose, text)));
        let answer = match (letter, &asked.call) {
            ('y', None) => return form(Purpose::Answer(asked.id), ""),
            ('y' | 'o', Some(_)) if !first.is_read => {
                return Some(Intent::Refuse(
                    "The command goes on: PgDn shows the rest.".into(),
                ));
            }
            ('y', Some(_)) => Answer::Allow,
            ('o', Some(call)) => {
                return form(
                    Purpose::Amend(asked.id, call.arguments.clone()),
                    &question::body(&asked),
                );
            }
            ('r', Some(_)) => return form(Purpose::Refuse(asked.id), ""),
            ('n', Some(_)) => Answer::Deny("the user did not approve it".into()),
            ('n', None) => Answer::Deny("the user declined".into()),
            _ => return None,
        };
        self.answered.insert(asked.id);
        self.change(now, |waiting| _ = waiting.remove(0));
        Some(Intent::Call(Call::Answer(asked.id, answer)))
    }

    /// Whether the key was for paging through a long command.
    pub fn scroll(&mut self, key: KeyEvent) -> bool {
        let long = self.first.as_mut().filter(|first| first.scroll.overflows());
        let paged = long.filter(|_| scroll::is_paging(key));
        paged.map(|first| first.scroll.key(key)).is_some()
    }

    /// Draws the first question at the foot of `area`, and gives what is left.
    pub fn draw(&mut self, frame: &mut Frame, area: Rect) -> Rect {
        let (Some(asked), Some(first)) = (self.waiting.first(), &mut self.first) else {
            return area;
        };
        let title = question::title(asked);
        let mut block = text::panel(&title).border_style(text::WARNING);
        let width = block.inner(area).width;
        let rows = first
            .rows
            .get(width, || text::fold(&question::body(asked), width));
        let height = (rows.len() + 2).min(area.height.into()) as u16;
        let [rest, own] = Layout::vertical([Fill(1), Length(height)]).areas(area);
        let inner = block.inner(own);
        first.scroll.draw(frame, inner, &[rows], false);
        first.is_read |= first.scroll.below() == 0 && !inner.is_empty();

        let mut hints = match asked.call {
            Some(_) => vec![
                ("ctrl-y", "run it"),
                ("ctrl-n", "refuse"),
                ("ctrl-r", "say why not"),
                ("ctrl-o", "change it"),
            ],
            None => vec![("ctrl-y", "answer"), ("ctrl-n", "decline")],
        };
        match first.scroll.below() {
            0 if first.scroll.overflows() => hints.push(("pgup", "back")),
            0 => {}
            _ => hints.insert(0, ("pgdn", "it goes on")),
        }
        block = block.title_bottom(text::hints(&hints, width));
        if let more @ 1.. = self.waiting.len() - 1 {
            block = block.title_bottom(Line::from(format!(" {more} more ").bold()).right_aligned());
        }
        frame.render_widget(block, own);
        rest
    }
}
