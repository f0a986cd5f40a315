//! Subagents as rows of a table, and as a summary.

use ratatui::{
    style::{Style, Stylize},
    text::{Line, Span},
};
use subagent::{Info, Phase, Status};

use super::{message::awaits_receipt, text};
use crate::show;

/// The least that the tree and the names get before a column is dropped.
const NAME_WIDTH: u16 = 34;

pub fn style(info: &Info) -> Style {
    match (info.status, info.phase) {
        (Status::Queued, _) => text::QUIET,
        (Status::Running, Phase::Working) => text::ACCENT,
        (Status::Running, _) => Style::new().blue(),
        (Status::Completed, _) => text::GOOD,
        (Status::Failed, _) => text::BAD,
        (Status::Cancelled | Status::Stopped, _) => text::WARNING,
    }
}

/// The columns that fit in a width.
pub struct Columns {
    name: u16,
    /// Of the status, time, tokens and cost, as far as they are shown.
    others: Vec<u16>,
}

impl Columns {
    pub fn new(width: u16, has_cost: bool) -> Self {
        let mut others = vec![if width < 70 { 11 } else { 16 }, 7, 8];
        others.extend(has_cost.then_some(9));
        while others.len() > 1 && others.iter().sum::<u16>() + NAME_WIDTH > width {
            others.pop();
        }
        let name = width.saturating_sub(others.iter().sum());
        Self { name, others }
    }

    fn line(&self, name: Line, [status, numbers @ ..]: [Span; 4]) -> Line<'static> {
        let mut line = text::fit(name, self.name);
        line.spans
            .extend(text::fit(vec![" ".into(), status], self.others[0]));
        for (number, width) in numbers.into_iter().zip(&self.others[1..]) {
            let padded = format!("{:>1$}", number.content, usize::from(*width));
            line.push_span(Span::styled(padded, number.style));
        }
        line
    }

    pub fn heading(&self) -> Line<'static> {
        let others = ["STATUS", "TIME", "TOKENS", "COST"].map(Span::raw);
        self.line("SUBAGENT".into(), others).dim()
    }

    pub fn row(&self, branch: &str, info: &Info) -> Line<'static> {
        let (activity, style) = (&info.activity, style(info));
        let mut name = Line::from(vec![
            branch.dim(),
            Span::styled(format!("{} ", show::standing(info).0), style),
            format!("{} ", info.id).dim(),
            format!("{} ", show::one_line(&info.setup.agent, 20)).bold(),
        ]);
        name.extend((info.generation > 1).then(|| format!("#{} ", info.generation).magenta()));
        name.extend((activity.restarts > 0).then(|| format!("↻{} ", activity.restarts).yellow()));
        name.push_span(show::one_line(&info.label, 120));
        let status = match (info.phase, &activity.last_tool) {
            (Phase::Working, Some(tool)) if !matches!(&**tool, "delegate" | "subagent") => {
                format!("running · {tool}")
            }
            (Phase::Ended, _) if awaits_receipt(info) => format!("{} new", info.status),
            (Phase::Ended, _) => info.status.to_string(),
            _ => show::standing(info).1,
        };
        let usage = &activity.usage;
        let numbers = [
            activity
                .started_at
                .map(|_| show::duration(activity.elapsed_ms)),
            (usage.tokens() > 0).then(|| show::count(usage.tokens())),
            (usage.cost > 0.0).then(|| format!("${:.4}", usage.cost)),
        ];
        let [time, tokens, cost] = numbers.map(|number| number.unwrap_or_default().into());
        self.line(name, [Span::styled(status, style), time, tokens, cost])
    }
}

/// How many subagents stand where.
pub fn summary(tree: &[Info]) -> Line<'static> {
    let words = [
        "running",
        "waiting",
        "queued",
        "completed",
        "failed",
        "cancelled",
        "stopped",
    ];
    let mut groups = [(0, None); 7];
    for info in tree {
        let group = match (info.status, info.phase) {
            (Status::Running, Phase::Working) => 0,
            (Status::Running, _) => 1,
            (Status::Queued, _) => 2,
            (Status::Completed, _) => 3,
            (Status::Failed, _) => 4,
            (Status::Cancelled, _) => 5,
            (Status::Stopped, _) => 6,
        };
        groups[group] = (groups[group].0 + 1, Some(info));
    }
    let group = |((count, example), word): ((usize, Option<&Info>), &str)| {
        let (sign, style) = (show::standing(example?).0, style(example?));
        Some(Span::styled(
            format!(" {sign} {count} {word} "),
            style.not_dim(),
        ))
    };
    groups.into_iter().zip(words).filter_map(group).collect()
}
