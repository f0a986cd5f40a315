//! The whole screen: tabs, the page, whatever has the keyboard, and the key hints.

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Margin, Rect},
    style::Stylize,
    text::{Line, Span},
    widgets::Paragraph,
};

use super::{
    agents,
    app::App,
    intent::Page,
    message::Purpose,
    text::{self, Hints},
};
use crate::show;

const MOST_FLASH_ROWS: usize = 4;

pub fn draw(frame: &mut Frame, app: &mut App) {
    let screen = frame.area();
    let flash = app.flash.iter().flat_map(|(tone, said)| {
        text::paragraphs(said, tone.style(), screen.width.saturating_sub(2))
    });
    let flash: Vec<_> = flash.take(MOST_FLASH_ROWS).collect();
    let [top, rest, flashed, bottom] =
        Layout::vertical([Length(1), Fill(1), Length(flash.len() as u16), Length(1)]).areas(screen);

    draw_tabs(frame, top, app);
    let rest = draw_entry(frame, rest, app);
    let page = app.questions.draw(frame, rest);
    let world = &app.world;
    match app.page {
        Page::Chat => app.chat.draw(frame, page, world),
        Page::Conversations => app.conversations.draw(frame, page, world),
        Page::Agents => app.agents.draw(frame, page, &world.definitions),
        Page::Settings => app.settings.draw(frame, page, &world.definitions),
    }
    frame.render_widget(Paragraph::new(flash), flashed.inner(Margin::new(1, 0)));
    frame.render_widget(text::hints(&hints(app), bottom.width), bottom);
}

fn draw_tabs(frame: &mut Frame, area: Rect, app: &App) {
    let tab = |page: Page| match Span::raw(format!(" {page:?} ")) {
        name if page == app.page => name.cyan().reversed().bold(),
        name => name.dim(),
    };
    let mut tabs = Line::from_iter(Page::ALL.map(tab));
    if tabs.width() > area.width.into() {
        tabs = tab(app.page).into();
    }
    let usage = Line::raw(show::usage(&app.world.usage) + " ").right_aligned();
    if tabs.width() + usage.width() < area.width.into() {
        frame.render_widget(usage, area);
    }
    frame.render_widget(tabs, area);
}

/// Draws what has the keyboard at the foot of `area`, and gives what is left.
fn draw_entry(frame: &mut Frame, area: Rect, app: &App) -> Rect {
    if let Some(confirm) = &app.confirm {
        let lines = text::paragraphs(&confirm.question, text::BOLD, area.width.saturating_sub(4));
        let [rest, own] = Layout::vertical([Fill(1), Length(lines.len() as u16 + 2)]).areas(area);
        let block = text::panel("").border_style(text::WARNING);
        frame.render_widget(Paragraph::new(lines).block(block), own);
        return rest;
    }
    match (&app.form, app.page) {
        (Some(form), _) => {
            let (title, placeholder) = match &form.purpose {
                Purpose::Chat => ("Chat".into(), ""),
                Purpose::Steer(id) => (format!("Steer {id}"), "What should it know?"),
                Purpose::Resume(id) => (format!("Resume {id}"), "What should it do next?"),
                Purpose::Spawn(agent) => (format!("Start {agent}"), "What should it do?"),
                Purpose::Answer(_) => ("Answer".into(), "What should it know?"),
                Purpose::Refuse(_) => ("Refuse".into(), "Why not, and what instead?"),
                Purpose::Amend(..) => ("Run this instead".into(), ""),
                Purpose::Save(key) => (key.to_string(), "Empty means the default"),
            };
            form.editor
                .draw(frame, area, text::panel(&title), placeholder)
        }
        (None, Page::Chat) => app.chat.draw_input(frame, area, &app.world),
        (None, Page::Conversations) => app.conversations.draw_filter(frame, area),
        (None, Page::Agents | Page::Settings) => area,
    }
}

fn hints(app: &App) -> Hints {
    match (&app.confirm, &app.form, app.page) {
        (Some(_), ..) => vec![("y", "yes"), ("n", "no")],
        (_, Some(form), _) => match form.purpose {
            Purpose::Save(_) => vec![("enter", "save"), ("esc", "back"), ("ctrl-u", "clear")],
            _ => vec![("enter", "send"), ("esc", "back"), ("ctrl-j", "new line")],
        },
        (.., Page::Chat) => app.chat.hints(&app.world),
        (.., Page::Conversations) => app.conversations.hints(),
        (.., Page::Agents) => agents::HINTS.into(),
        (.., Page::Settings) => super::settings::HINTS.into(),
    }
}
