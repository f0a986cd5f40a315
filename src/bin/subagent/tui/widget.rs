//! The subagents at a glance, above the chat.

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    widgets::{Block, Borders, Paragraph},
};
use subagent::{Status, config::WidgetMode};

use super::{
    rows::{self, Columns},
    text,
    world::World,
};
use crate::show;

/// Draws it at the head of `area`, and gives what is left.
pub fn draw(frame: &mut Frame, area: Rect, world: &World) -> Rect {
    if world.tree.is_empty() {
        return area;
    }
    let settings = &world.definitions.settings;
    let sections = [Status::Running, Status::Queued].map(|status| {
        let shown = world
            .tree
            .iter()
            .filter(|_| settings.widget_mode == WidgetMode::Progress);
        (
            status,
            Vec::from_iter(shown.filter(|info| info.status == status)),
        )
    });
    let sections = Vec::from_iter(sections.iter().filter(|(_, all)| !all.is_empty()));
    // The chat keeps a third of the room. A section may need one more row, to count the rest.
    let room = usize::from(area.height - area.height / 3).saturating_sub(2);
    let share = room.checked_div(sections.len()).unwrap_or(0);
    let summary = rows::summary(&world.tree);
    if share < 2 {
        let [own, rest] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        let rule = Block::new().borders(Borders::TOP).border_style(text::QUIET);
        frame.render_widget(rule.title("─").title(summary), own);
        return rest;
    }

    let block = text::panel("").title(summary);
    let columns = Columns::new(block.inner(area).width, world.usage.cost > 0.0);
    let mut lines = Vec::new();
    for (status, all) in sections {
        let fit = if all.len() > share { share - 1 } else { share };
        let most = fit.min(settings.display.widget_max_rows_per_section);
        let shown = Vec::from_iter(all.iter().take(most).map(|info| (*info).clone()));
        let branches = match status {
            Status::Running => show::branches(&shown),
            _ => vec![String::new(); shown.len()],
        };
        lines.extend(
            branches
                .iter()
                .zip(&shown)
                .map(|(branch, info)| columns.row(branch, info)),
        );
        if let more @ 1.. = all.len() - shown.len() {
            lines.push(format!("  and {more} more {status}").dim().into());
        }
    }
    let [own, rest] = Layout::vertical([Length(lines.len() as u16 + 2), Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(lines).block(block), own);
    rest
}
