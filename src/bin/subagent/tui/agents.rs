//! The page with the agents, and what is wrong with their files.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    text::Line,
    widgets::Paragraph,
};
use subagent::{Agent, config::Definitions};

use super::{
    intent::{Form, Intent},
    message::Purpose,
    scroll::{self, Cursor, Scroll},
    text::{self, Lines},
};
use crate::show;

pub const HINTS: [(&str, &str); 5] = [
    ("enter", "start one"),
    ("↑↓", "select"),
    ("pgup/pgdn", "scroll"),
    ("esc", "chat"),
    ("tab", "next"),
];

#[derive(Default)]
pub struct Agents {
    cursor: Cursor,
    scroll: Scroll,
}

impl Agents {
    pub fn key(&mut self, key: KeyEvent, definitions: &Definitions) -> Option<Intent> {
        if key.code == KeyCode::Enter {
            let name = definitions.agents.keys().nth(self.cursor.index)?;
            return Some(Intent::Type(Form::new(Purpose::Spawn(name.clone()), "")));
        } else if scroll::is_paging(key) {
            self.scroll.key(key);
        } else {
            self.cursor.key(key, definitions.agents.len());
            self.scroll = Scroll::default();
        }
        None
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, definitions: &Definitions) {
        let agents = Vec::from_iter(definitions.agents.values());
        let width = area.width.saturating_sub(4);
        let problems = (definitions.problems.iter())
            .flat_map(|problem| text::paragraphs(&problem.to_string(), text::WARNING, width));
        let problems = Vec::from_iter(problems);
        let height = |rows: usize| match rows {
            0 => Length(0),
            _ => Length((rows + 2).min(usize::from(area.height / 3).max(3)) as u16),
        };
        let [list, detail, trouble] =
            Layout::vertical([height(agents.len()), Fill(1), height(problems.len())]).areas(area);

        let block = text::panel(&show::counted(agents.len(), "agent"));
        let longest = agents
            .iter()
            .map(|agent| Line::raw(&agent.name).width())
            .max();
        let name_width = longest.unwrap_or(0).min(28) as u16;
        let row = |index: usize| {
            let agent = agents[index];
            let mut row = text::fit(agent.name.as_str().bold(), name_width);
            row.push_span(format!("  {:9}", agent.source.to_string()).dim());
            row.push_span(show::one_line(&agent.description, 300));
            text::fit(row, width)
        };
        self.cursor
            .draw(frame, block.inner(list), agents.len(), row);
        frame.render_widget(block, list);

        if let Some(agent) = agents.get(self.cursor.index) {
            let block = text::panel(&agent.name);
            self.scroll.draw(
                frame,
                block.inner(detail),
                &[&describe(agent, width)],
                false,
            );
            frame.render_widget(block, detail);
        }
        let title = show::counted(definitions.problems.len(), "problem");
        let block = text::panel(&format!("{title} (`subagent agents` lists all)"));
        frame.render_widget(Paragraph::new(problems).block(block), trouble);
    }
}

fn describe(agent: &Agent, width: u16) -> Lines {
    let or = |items: &[String], none: &str| match items {
        [] => none.into(),
        _ => items.join(", "),
    };
    let fields = [
        ("About", agent.description.clone()),
        ("Tools", or(&agent.tools, "none")),
        (
            "Model",
            agent.model.clone().unwrap_or("its parent's".into()),
        ),
        (
            "Thinking",
            agent
                .thinking
                .map(|level| level.to_string())
                .unwrap_or_default(),
        ),
        ("Skills", or(&agent.skills, "")),
        (
            "May spawn",
            agent
                .agents
                .as_ref()
                .map(|names| or(names, "nobody"))
                .unwrap_or_default(),
        ),
        (
            "Works in",
            String::from(if agent.worktree {
                "a git worktree of its own"
            } else {
                ""
            }),
        ),
        ("Prompt", agent.prompt.clone()),
    ];
    let fields = fields.iter();
    fields
        .flat_map(|(name, value)| text::field(name, value, text::PLAIN, width))
        .collect()
}
