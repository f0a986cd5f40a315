//! Showing a session's progress while a command runs.

use std::{
    io::{self, IsTerminal, Write},
    sync::Arc,
    time::Duration,
};

use crossterm::{
    cursor::MoveToPreviousLine,
    queue,
    terminal::{self, Clear, ClearType, DisableLineWrap, EnableLineWrap},
};
use subagent::{Answer, Event, EventKind, Missed, Session, SubagentId, Subscription};

use crate::show;

const FRAME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Each event as JSON, on stdout.
    Json,
    /// A line for each event that matters, on stderr.
    Lines,
    /// A tree that is redrawn in place, on stderr.
    Tree,
}

impl Style {
    pub fn for_stderr() -> Self {
        let capable =
            io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        if capable { Self::Tree } else { Self::Lines }
    }
}

pub struct Watcher {
    session: Session,
    events: Subscription<Arc<Event>>,
    style: Style,
    /// How many lines of the tree are on the screen.
    drawn: u16,
}

impl Watcher {
    /// Sees every event from now on.
    pub async fn new(session: &Session, style: Style) -> subagent::Result<Self> {
        let (_, events) = session.subscribe().await?;
        Ok(Self {
            session: session.clone(),
            events,
            style,
            drawn: 0,
        })
    }

    /// Shows progress until `work` is done. If nobody reads the events any more, it stops the work.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (mut work, mut frames) = (std::pin::pin!(work), tokio::time::interval(FRAME));
        frames.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let done = loop {
            tokio::select! {
                biased;
                done = &mut work => break done,
                Some(event) = self.events.recv() => {
                    if self.event(event).is_err() {
                        let _ = self.session.stop().await;
                    }
                }
                _ = frames.tick(), if self.style == Style::Tree => self.draw().await,
            }
        };
        // Whatever `work` was told of is in the feed by now.
        while let Some(Some(event)) =
            futures::FutureExt::now_or_never(tokio::task::unconstrained(self.events.recv()))
        {
            let _ = self.event(event);
        }
        if self.style == Style::Tree {
            self.draw().await;
        }
        done
    }

    fn event(&self, event: Result<Arc<Event>, Missed>) -> io::Result<()> {
        match (self.style, event) {
            (Style::Json, Ok(event)) => show::print_json(&event)?,
            (Style::Json, Err(Missed(count))) => show::print_json(&missed(count))?,
            (Style::Lines, Ok(event)) => describe(&event).into_iter().for_each(show::note),
            (Style::Lines, Err(missed)) => show::note(missed),
            (Style::Tree, _) => {}
        }
        Ok(())
    }

    async fn draw(&mut self) {
        let Ok((mut tree, _)) = self.session.subscribe().await else {
            return;
        };
        let (columns, rows) = terminal::size()
            .ok()
            .filter(|size| size.0 > 0)
            .unwrap_or((80, 24));
        let room = usize::from(rows).max(4) - 2;
        let all = tree.len();
        if all > room {
            tree.retain(|info| !info.status.has_ended());
            tree.truncate(room - 1);
        }
        let mut lines = show::tree(&tree);
        lines.extend((all > tree.len()).then(|| format!("and {} more", all - tree.len())));

        let mut frame = Vec::new();
        if self.drawn > 0 {
            let _ = queue!(frame, MoveToPreviousLine(self.drawn));
        }
        let _ = queue!(frame, Clear(ClearType::FromCursorDown), DisableLineWrap);
        for line in &lines {
            let _ = writeln!(frame, "{}", show::cut(line.chars(), columns.into()));
        }
        let _ = queue!(frame, EnableLineWrap);
        let _ = io::stderr().write_all(&frame);
        self.drawn = lines.len() as u16;
    }
}

/// What stands in a stream of events for those that its reader was too slow for.
pub fn missed(count: u64) -> serde_json::Value {
    serde_json::json!({"type": "missed", "count": count})
}

/// An event in words, if a person would care about it.
pub fn describe(event: &Event) -> Option<String> {
    let what = match &event.kind {
        EventKind::Spawned { parent, .. } if *parent == event.subagent_id => return None,
        EventKind::Spawned {
            parent,
            label,
            start,
            ..
        } => {
            format!(
                "spawned by {parent} as {}: {}",
                start.setup.agent,
                show::one_line(label, 60)
            )
        }
        EventKind::Resumed {
            continued: true, ..
        } => "continued".into(),
        EventKind::Resumed { start, .. } => {
            format!("resumed: {}", show::one_line(&start.prompt, 60))
        }
        EventKind::ToolStarted {
            tool, arguments, ..
        } => {
            format!("{tool} {}", show::one_line(arguments, 70))
        }
        EventKind::Steered { message, .. } => format!("steered: {}", show::one_line(message, 60)),
        EventKind::ToolFinished {
            tool,
            is_error: true,
            ..
        } => format!("{tool} failed"),
        EventKind::Asked { question } => {
            let to = question.to.map_or("the user".into(), |it| it.to_string());
            format!("asks {to}: {}", show::one_line(&question.text, 200))
        }
        EventKind::Answered { answer, .. } => match &**answer {
            Answer::Text(text) => format!("is told: {}", show::one_line(text, 60)),
            Answer::Deny(why) => format!("goes without: {}", show::one_line(why, 60)),
            _ => return None,
        },
        EventKind::Requested { turn: false } => "asks its model again".into(),
        // The command says itself how that went.
        EventKind::Ended { .. } if event.subagent_id == SubagentId::MAIN => return None,
        EventKind::Compacted => "summarised its old turns".into(),
        EventKind::Restarted { cause } => format!("restarted after {}", show::one_line(cause, 80)),
        EventKind::Ended { outcome, .. } => match &outcome.failure {
            Some(failure) => format!("{}: {}", outcome.status, show::one_line(failure, 200)),
            None => outcome.status.to_string(),
        },
        _ => return None,
    };
    Some(format!("{:>6}  {what}", event.subagent_id.to_string()))
}
