//! What has been said in the chat.
//!
//! Text arrives at once and events only when they are archived, so each entry is filed by the turn
//! that it belongs to, whenever it comes.

use std::{collections::HashMap, sync::Arc};

use ratatui::{
    style::{Style, Stylize},
    text::Line,
};
use subagent::{
    Delta, Event, EventKind, Message, Notice, Outcome, Part, Party, Reason, Status, SubagentId,
};

use super::{
    message::{Call, Turn},
    text::{self, Cached, Lines},
};
use crate::show;

/// More notices than this at once are counted, not listed.
const MOST_NOTICES: usize = 4;

/// Where in its turn an entry belongs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Heard,
    Replied,
    Acted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Quiet,
    Good,
    Warning,
    Bad,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    User,
    Reply { is_whole: bool },
    Step,
    Note(Tone),
}

struct Entry {
    place: (Turn, Stage),
    kind: Kind,
    text: String,
    rows: Cached,
}

#[derive(Default)]
pub struct Transcript {
    entries: Vec<Entry>,
    /// The latest turn that events have told of.
    turn: Turn,
    /// The lines of the tool calls that have no result yet, by number.
    running: HashMap<u32, String>,
    /// Steering messages that the main agent has yet to see.
    pub pending: Vec<Arc<str>>,
}

impl Tone {
    pub fn style(self) -> Style {
        match self {
            Self::Quiet => text::QUIET,
            Self::Good => text::GOOD,
            Self::Warning => text::WARNING,
            Self::Bad => text::BAD,
        }
    }

    fn of(status: Status) -> Self {
        match status {
            Status::Completed => Self::Good,
            Status::Failed => Self::Bad,
            _ => Self::Warning,
        }
    }
}

impl Transcript {
    fn add(&mut self, place: (Turn, Stage), kind: Kind, text: impl Into<String>) -> usize {
        let index = self.entries.partition_point(|entry| entry.place <= place);
        let (text, rows) = (text.into(), Cached::default());
        self.entries.insert(
            index,
            Entry {
                place,
                kind,
                text,
                rows,
            },
        );
        index
    }

    /// Files an entry in the latest turn: after its reply if that has begun, and else before it.
    fn act(&mut self, kind: Kind, text: impl Into<String>) {
        let has_replied =
            (self.entries.last()).is_some_and(|last| last.place > (self.turn, Stage::Heard));
        let stage = if has_replied {
            Stage::Acted
        } else {
            Stage::Heard
        };
        self.add((self.turn, stage), kind, text);
    }

    pub fn note(&mut self, tone: Tone, text: impl Into<String>) {
        self.act(Kind::Note(tone), text);
    }

    pub fn prompt(&mut self, generation: u32, text: String) {
        let turn = Turn {
            generation,
            number: 0,
        };
        self.add((turn, Stage::Heard), Kind::User, text);
    }

    /// The reply of `turn`, to be changed.
    fn reply(&mut self, turn: Turn) -> &mut Entry {
        let place = (turn, Stage::Replied);
        let found = self
            .entries
            .binary_search_by_key(&place, |entry| entry.place);
        let index = found.unwrap_or_else(|_| self.add(place, Kind::Reply { is_whole: false }, ""));
        let entry = &mut self.entries[index];
        entry.rows = Cached::default();
        entry
    }

    pub fn delta(&mut self, delta: &Delta) {
        let (generation, number) = (delta.generation, delta.turn);
        let reply = self.reply(Turn { generation, number });
        if reply.kind == (Kind::Reply { is_whole: false }) {
            if delta.reset {
                reply.text.clear();
            }
            reply.text += &delta.text;
        }
    }

    pub fn mend(&mut self, turn: Turn, text: String) {
        let reply = self.reply(turn);
        (reply.kind, reply.text) = (Kind::Reply { is_whole: true }, text);
    }

    /// Files an event, and may ask for the rest of a reply.
    pub fn event(&mut self, event: &Event) -> Option<Call> {
        let generation = event.generation;
        match &event.kind {
            EventKind::Spawned { label, start, .. } if event.subagent_id != SubagentId::MAIN => {
                let (id, agent) = (event.subagent_id, &start.setup.agent);
                match start.initiated_by {
                    Party::Model => self.act(Kind::Step, format!("started {id} {agent}: {label}")),
                    Party::User => {
                        self.note(Tone::Quiet, format!("You started {id} {agent}: {label}"))
                    }
                }
            }
            EventKind::Spawned { .. } | EventKind::Resumed { .. } => {
                self.running.clear();
                self.turn = Turn {
                    generation,
                    number: 0,
                };
            }
            EventKind::Requested { turn: true } => self.turn.number += 1,
            EventKind::Said { preview, bytes } => {
                let (turn, reply) = (self.turn, self.reply(self.turn));
                if preview.len() == *bytes {
                    self.mend(turn, preview.to_string());
                } else if reply.text.len() != *bytes {
                    if reply.text.is_empty() {
                        self.mend(turn, format!("{preview}…"));
                    }
                    return Some(Call::ReadReply(turn, *bytes));
                }
            }
            EventKind::ToolStarted {
                call,
                tool,
                arguments,
                ..
            } => {
                let step = self.call(tool, arguments);
                self.running.insert(*call, step);
            }
            EventKind::ToolFinished {
                call,
                tool,
                is_error,
                ..
            } => match self.running.remove(call) {
                Some(step) if *is_error => {
                    self.note(
                        Tone::Warning,
                        format!("Failed: {}", show::one_line(&step, 60)),
                    );
                }
                Some(_) => {}
                None => self.note(Tone::Warning, format!("A call of {tool} was refused.")),
            },
            EventKind::Steered { message, .. } => self.pending.push(message.clone()),
            EventKind::Delivered => {
                // They open a turn whose request is still to come.
                let mut next = self.turn;
                next.number += 1;
                for message in std::mem::take(&mut self.pending) {
                    self.add((next, Stage::Heard), Kind::User, &*message);
                }
            }
            EventKind::Answered { answer, .. } => {
                if let subagent::Answer::Text(text) = &**answer {
                    self.note(Tone::Quiet, format!("You answered: {text}"));
                }
            }
            EventKind::Compacted => self.note(Tone::Quiet, "The earlier turns were summarised."),
            EventKind::Restarted { cause } => {
                self.note(Tone::Warning, format!("Restarted after a crash: {cause}"));
            }
            EventKind::Ended { outcome, .. } => self.ended(outcome),
            _ => {}
        }
        None
    }

    /// Files a tool call, and gives its line.
    fn call(&mut self, tool: &str, arguments: &str) -> String {
        let step = format!("{tool} {}", text::gist(arguments));
        self.act(Kind::Step, &step);
        step
    }

    fn ended(&mut self, outcome: &Outcome) {
        let text = match (outcome.reason, &outcome.failure) {
            (Some(Reason::Requested), _) => "Cancelled.".into(),
            (_, Some(failure)) => format!("The main agent {}: {failure}", outcome.status),
            (_, None) => return,
        };
        self.note(Tone::of(outcome.status), text);
    }

    /// Files the user's notices, and gives the last thing that it made of them.
    pub fn notices(&mut self, notices: &[Notice]) -> Option<(Tone, String)> {
        let tell = |notice: &Notice| {
            let (id, label) = (notice.subagent_id, show::one_line(&notice.label, 60));
            (
                Tone::of(notice.status),
                format!("{id} {}: {label}", notice.status),
            )
        };
        let count = |status| {
            let count = notices
                .iter()
                .filter(|notice| notice.status == status)
                .count();
            let text = format!("{} {status}", show::counted(count, "subagent"));
            (count > 0).then(|| (Tone::of(status), text))
        };
        let ends = [
            Status::Completed,
            Status::Cancelled,
            Status::Stopped,
            Status::Failed,
        ];
        let mut told: Vec<_> = match notices.len() {
            ..=MOST_NOTICES => notices.iter().map(tell).collect(),
            _ => ends.into_iter().filter_map(count).collect(),
        };
        told.iter().for_each(|(tone, text)| self.note(*tone, text));
        told.pop()
    }

    /// Files the history from before the session was opened.
    pub fn recall(&mut self, history: &[Arc<Message>]) {
        for message in history {
            match &**message {
                Message::User(_) => message
                    .typed()
                    .into_iter()
                    .for_each(|typed| self.act(Kind::User, typed)),
                Message::Assistant(parts) => {
                    self.act(Kind::Reply { is_whole: true }, Part::text_of(parts));
                    for call in Part::calls_of(parts) {
                        self.call(&call.name, &call.arguments);
                    }
                }
                Message::Results(results) => {
                    for failed in results.iter().filter(|result| result.is_error) {
                        self.note(Tone::Warning, show::one_line(&failed.content, 150));
                    }
                }
            }
        }
    }

    /// The rows of each entry, with `gap` around what the user and the model said.
    pub fn rows<'a>(
        &'a mut self,
        width: u16,
        gap: &'a [Line<'static>],
    ) -> Vec<&'a [Line<'static>]> {
        let (mut parts, mut was_minor) = (Vec::new(), false);
        for Entry {
            kind, text, rows, ..
        } in &mut self.entries
        {
            let is_minor = matches!(kind, Kind::Step | Kind::Note(_));
            let rows = rows.get(width, || lay_out(*kind, text, width));
            if !rows.is_empty() {
                parts.extend((!(is_minor && was_minor)).then_some(gap));
                parts.push(rows);
                was_minor = is_minor;
            }
        }
        parts
    }
}

fn lay_out(kind: Kind, said: &str, width: u16) -> Lines {
    let mark = match kind {
        Kind::User => "❯ ".cyan().bold(),
        Kind::Reply { .. } => "  ".into(),
        Kind::Step => "  ▸ ".cyan(),
        Kind::Note(Tone::Quiet) => "  ".into(),
        Kind::Note(Tone::Good) => "  ✓ ".green(),
        Kind::Note(Tone::Warning) => "  ! ".yellow(),
        Kind::Note(Tone::Bad) => "  ✗ ".red(),
    };
    text::marked(mark, width, |width| match kind {
        Kind::User => text::paragraphs(said, text::BOLD, width),
        Kind::Reply { .. } => text::markdown(said, width),
        Kind::Step => {
            let (verb, rest) = said.split_once(' ').unwrap_or((said, ""));
            vec![text::fit(vec![verb.into(), " ".into(), rest.dim()], width)]
        }
        Kind::Note(tone) => text::paragraphs(said, tone.style(), width),
    })
}
