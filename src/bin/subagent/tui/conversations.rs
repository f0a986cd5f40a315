//! The page with the live tree, and a closer look at one subagent.

use std::collections::HashSet;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    text::{Line, Span},
    widgets::Paragraph,
};
use subagent::{Hint, Info, Inspection, SubagentId};

use super::{
    editor::Editor,
    intent::{Confirm, Form, Intent},
    message::{Call, Command, Detail, Purpose, awaits_receipt},
    rows::{self, Columns},
    scroll::{Cursor, Scroll},
    text::{self, Cached, Hints, Lines},
    world::World,
};
use crate::show;

/// From this width on, the tree and the closer look stand side by side.
const WIDE: u16 = 150;
const ACTIONS: [(Hint, &str, &str); 4] = [
    (Hint::Steer, "s", "steer"),
    (Hint::Cancel, "c", "cancel"),
    (Hint::Resume, "r", "resume"),
    (Hint::Remove, "x", "remove"),
];

#[derive(Default)]
pub struct Conversations {
    /// Those that match the filter and all above them, depth first.
    listed: Vec<Info>,
    branches: Vec<String>,
    cursor: Cursor,
    filter: Editor,
    is_filtering: bool,
    detail: Option<Detail>,
    output: Cached,
    scroll: Scroll,
    /// Whether the closer look has the whole page.
    is_zoomed: bool,
}

impl Conversations {
    pub fn selected(&self) -> Option<&Info> {
        self.listed.get(self.cursor.index)
    }

    /// The call that sets the user's receipt on the selected one, if that is due.
    pub fn receipt(&self) -> Option<Call> {
        let due = self.selected().filter(|info| awaits_receipt(info));
        due.map(|info| Call::Collect(info.id))
    }

    pub fn select(&mut self, id: SubagentId, tree: &[Info]) {
        self.filter.clear();
        self.list(tree, |info| info.id == id);
    }

    pub fn update(&mut self, tree: &[Info], detail: Option<Detail>) {
        let selected = self.selected().map(|info| info.id);
        self.list(tree, |info| Some(info.id) == selected);
        let (old, new) = (self.detail.as_ref(), detail.as_ref());
        if old.map(|old| &old.output) != new.map(|new| &new.output) {
            self.output = Cached::default();
        }
        if old.map(|old| &old.inspection.run) != new.map(|new| &new.inspection.run) {
            self.scroll = Scroll::default();
        }
        self.detail = detail;
    }

    /// Lists what the filter lets through, and moves to the first that is `preferred`, if any is.
    fn list(&mut self, tree: &[Info], preferred: impl Fn(&Info) -> bool) {
        let (filter, mut parents) = (self.filter.text().to_lowercase(), HashSet::new());
        let mut is_listed = |info: &Info| {
            let listed = parents.contains(&info.id) || matches(info, &filter);
            parents.extend(listed.then_some(info.parent));
            listed
        };
        self.listed = tree
            .iter()
            .rev()
            .filter(|info| is_listed(info))
            .cloned()
            .collect();
        self.listed.reverse();
        self.branches = show::branches(&self.listed);
        let nearest = self.cursor.index.min(self.listed.len().saturating_sub(1));
        self.cursor.index = self.listed.iter().position(preferred).unwrap_or(nearest);
        self.is_zoomed &= !self.listed.is_empty();
    }

    fn refilter(&mut self, tree: &[Info]) {
        let filter = self.filter.text().to_lowercase();
        let selected = self
            .selected()
            .filter(|info| matches(info, &filter))
            .map(|info| info.id);
        self.list(tree, |info| {
            selected.map_or_else(|| matches(info, &filter), |id| id == info.id)
        });
    }

    pub fn paste(&mut self, text: &str, tree: &[Info]) {
        if self.is_filtering {
            self.filter.paste(text);
            self.refilter(tree);
        }
    }

    /// Undoes the zoom or else the filter, and says whether there was either.
    pub fn back(&mut self, tree: &[Info]) -> bool {
        if std::mem::take(&mut self.is_zoomed) {
            return true;
        }
        let had_filter = std::mem::take(&mut self.is_filtering) || !self.filter.text().is_empty();
        self.filter.clear();
        self.refilter(tree);
        had_filter
    }

    pub fn key(&mut self, key: KeyEvent, tree: &[Info]) -> Option<Intent> {
        match key.code {
            KeyCode::Up | KeyCode::Down if !self.is_zoomed => {
                self.cursor.key(key, self.listed.len())
            }
            _ if self.is_filtering => {
                self.is_filtering = self.filter.key(key).is_none();
                self.refilter(tree);
            }
            KeyCode::Char('/') => (self.is_filtering, self.is_zoomed) = (true, false),
            KeyCode::Enter => self.is_zoomed = !self.is_zoomed && self.selected().is_some(),
            KeyCode::Char(letter @ ('s' | 'c' | 'r' | 'x')) if key.modifiers.is_empty() => {
                return Some(act(letter, self.selected()?));
            }
            _ if self.is_zoomed => self.scroll.key(key),
            _ => self.cursor.key(key, self.listed.len()),
        }
        None
    }

    pub fn hints(&self) -> Hints {
        if self.is_filtering {
            return vec![("enter", "keep"), ("esc", "clear"), ("↑↓", "select")];
        }
        let back = match self.filter.text() {
            "" => "chat",
            _ => "show all",
        };
        let Some(Info { hints: allowed, .. }) = self.selected() else {
            return vec![("esc", back), ("tab", "next")];
        };
        let actions = ACTIONS
            .into_iter()
            .filter(|(hint, ..)| allowed.contains(hint));
        let mut hints: Hints = actions.map(|(_, key, action)| (key, action)).collect();
        hints.extend_from_slice(&match self.is_zoomed {
            true => vec![("↑↓", "scroll"), ("esc", "tree")],
            false => vec![
                ("↑↓", "select"),
                ("enter", "read"),
                ("/", "filter"),
                ("esc", back),
                ("tab", "next"),
            ],
        });
        hints
    }

    /// Draws the filter at the foot of `area` while it is typed, and gives what is left.
    pub fn draw_filter(&self, frame: &mut Frame, area: Rect) -> Rect {
        let placeholder = "Part of an id, agent, label or status";
        match self.is_filtering {
            true => self
                .filter
                .draw(frame, area, text::panel("Filter"), placeholder),
            false => area,
        }
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, world: &World) {
        if self.listed.is_empty() {
            let why = match world.tree.is_empty() {
                true => {
                    "No subagents yet. Ask for some in the chat, or start one on the next page."
                }
                false => "Nothing matches the filter.",
            };
            let lines = text::paragraphs(why, text::QUIET, area.width.saturating_sub(4));
            return frame.render_widget(Paragraph::new(lines).block(text::panel("")), area);
        }
        let rows = (self.listed.len() + 3).min(usize::from(area.height / 2).max(4)) as u16;
        let [tree, detail] = match (self.is_zoomed, area.width) {
            (true, _) => [Rect::ZERO, area],
            (false, WIDE..) => Layout::horizontal([Fill(1), Fill(1)]).areas(area),
            (false, _) => Layout::vertical([Length(rows), Fill(1)]).areas(area),
        };
        self.draw_tree(frame, tree, world);
        self.draw_detail(frame, detail);
    }

    fn draw_tree(&mut self, frame: &mut Frame, area: Rect, world: &World) {
        let mut place = format!(" {} of {} ", self.cursor.index + 1, self.listed.len());
        if !self.filter.text().is_empty() {
            place = format!(
                " filter: {} ·{place}",
                show::one_line(self.filter.text(), 30)
            );
        }
        let block = text::panel("")
            .title(rows::summary(&world.tree))
            .title_bottom(Line::from(place).right_aligned());
        let [heading, list] = Layout::vertical([Length(1), Fill(1)]).areas(block.inner(area));
        let columns = Columns::new(list.width, world.usage.cost > 0.0);
        frame.render_widget(block, area);
        frame.render_widget(columns.heading(), heading);
        let row = |index: usize| columns.row(&self.branches[index], &self.listed[index]);
        self.cursor.draw(frame, list, self.listed.len(), row);
    }

    fn draw_detail(&mut self, frame: &mut Frame, area: Rect) {
        let Some(Detail { inspection, output }) = &self.detail else {
            return frame.render_widget(text::panel(""), area);
        };
        let (id, agent, label) = (inspection.id, &inspection.setup.agent, &inspection.label);
        let mut block = text::panel(&format!("{id} {agent}: {label}"));
        let inner = block.inner(area);
        let output = self.output.get(inner.width, || {
            text::marked(text::field_name("Output"), inner.width, |width| {
                text::markdown(output, width)
            })
        });
        let before = standing(inspection, inner.width);
        let after = facts(inspection, inner.width);
        let follow = self.scroll.overflows() && !inspection.status.has_ended();
        self.scroll
            .draw(frame, inner, &[&before, output, &after], follow);
        if let below @ 1.. = self.scroll.below() {
            let how = if self.is_zoomed { "" } else { ": enter" };
            block =
                block.title_bottom(Line::from(format!(" ↓ {below} more{how} ")).right_aligned());
        }
        frame.render_widget(block, area);
    }
}

/// Whether `filter`, which is in lower case, is part of what the row says.
fn matches(info: &Info, filter: &str) -> bool {
    let (id, agent, label, status) = (info.id, &info.setup.agent, &info.label, info.status);
    let row = || format!("{id} {agent} {label} {status} {}", show::standing(info).1);
    filter.is_empty() || row().to_lowercase().contains(filter.trim())
}

fn act(key: char, info: &Info) -> Intent {
    let (id, can) = (info.id, |hint| info.hints.contains(&hint));
    let has_ended = info.status.has_ended();
    match key {
        's' if can(Hint::Steer) => Intent::Type(Form::new(Purpose::Steer(id), "")),
        'c' if can(Hint::Cancel) => Intent::Call(Call::Cancel(id)),
        // Its receipt may still be on the way, and a refusal says what else is missing.
        'r' if info.depth == 1 && has_ended => Intent::Type(Form::new(Purpose::Resume(id), "")),
        'x' if can(Hint::Remove) => Intent::Confirm(Confirm {
            question: format!("Remove {id} and all beneath it from the session, for good?"),
            then: Command::Call(Call::Remove(id)),
        }),
        's' | 'r' | 'x' if info.depth > 1 => Intent::Refuse(format!(
            "{id} belongs to {}: below the top level you can only look and cancel.",
            info.parent
        )),
        'r' | 'x' => Intent::Refuse(format!("{id} is still at work: wait, or cancel it first.")),
        _ if has_ended => Intent::Refuse(format!("{id} has ended.")),
        _ => Intent::Refuse(format!("{id} is {}.", show::standing(info).1)),
    }
}

/// What comes before the output: where it stands, and what it was asked.
fn standing(it: &Inspection, width: u16) -> Lines {
    let activity = &it.activity;
    let mut facts = vec![
        show::duration(activity.elapsed_ms),
        show::counted(activity.model_turns, "turn"),
        show::counted(activity.tool_calls, "tool call"),
    ];
    facts.extend((activity.restarts > 0).then(|| show::counted(activity.restarts, "restart")));
    let status = Line::from(vec![
        Span::styled(show::standing(it).1, rows::style(it)),
        format!(" · {}", facts.join(" · ")).into(),
    ]);
    let failure = it.failure.as_deref().unwrap_or_default();
    let mut lines = text::marked(text::field_name("Status"), width, |width| {
        text::wrap(status, width)
    });
    lines.extend(text::field("", failure, rows::style(it), width));
    lines.extend(text::field("Prompt", &it.prompt, text::PLAIN, width));
    let steering = it
        .steering
        .iter()
        .map(|sent| format!("{} ({})", sent.message, sent.state));
    lines.extend(list("Steering", steering, width));
    let calls = it
        .last_tools
        .iter()
        .filter(|_| !it.status.has_ended())
        .map(|call| {
            let (tool, arguments) = call.split_once(' ').unwrap_or((call, ""));
            format!("{tool} {}", text::gist(arguments))
        });
    lines.extend(list("Activity", calls, width));
    lines
}

/// What comes after the output.
fn facts(it: &Inspection, width: u16) -> Lines {
    let earlier = it.history.iter().rev().map(|past| {
        let (number, status, by) = (past.generation, past.status, past.initiated_by);
        format!("#{number} {status}, begun by the {by}: {}", past.prompt)
    });
    let mut usage = show::usage_in_full(&it.activity.usage);
    if it.subtree_usage.tokens() != it.activity.usage.tokens() {
        usage += &format!(
            "\n{} with earlier and nested work",
            show::usage(&it.subtree_usage)
        );
    }
    let thinking = it.setup.thinking.map(|level| format!(", thinking {level}"));
    let worktree = it.worktree.as_ref().map(|worktree| {
        let changes = worktree.changes.as_deref().unwrap_or_default();
        format!(
            "{} in {}\n{changes}",
            worktree.branch,
            worktree.path.display()
        )
    });
    let archive = it
        .archive_dir
        .as_ref()
        .map(|folder| folder.display().to_string());
    let mut lines = list("Earlier", earlier, width);
    for (name, value) in [
        ("Usage", usage),
        (
            "Model",
            format!("{}{}", it.setup.model, thinking.unwrap_or_default()),
        ),
        ("Tools", it.setup.tools.join(", ")),
        ("Begun by", format!("the {}", it.initiated_by)),
        ("Worktree", worktree.unwrap_or_default()),
        ("Archive", archive.unwrap_or_default()),
    ] {
        lines.extend(text::field(name, &value, text::PLAIN, width));
    }
    lines
}

/// A field with one row for each item.
fn list(name: &str, items: impl Iterator<Item = String>, width: u16) -> Lines {
    text::marked(text::field_name(name), width, |width| {
        items
            .map(|item| text::fit(show::one_line(&item, 400), width))
            .collect()
    })
}
