//! Text for people. Whatever a model or a file wrote goes through here, and stays text.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, Write},
};

use subagent::{Info, Phase, Question, Status, Usage, Wait};

/// `text` without what could command a terminal or reorder what it shows.
pub fn plain(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control() && !"\n\t".contains(c)
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    match text.contains(is_unsafe) {
        true => text
            .replace("\r\n", "\n")
            .replace(is_unsafe, "\u{fffd}")
            .into(),
        false => text.into(),
    }
}

/// The start of `text` on one line, in at most `most` characters.
pub fn one_line(text: &str, most: usize) -> String {
    let words = text
        .split_whitespace()
        .flat_map(|word| " ".chars().chain(word.chars()));
    plain(&cut(words.skip(1), most)).into()
}

/// At most `most` characters, of which the last is `…` if there were more.
pub fn cut(text: impl Iterator<Item = char>, most: usize) -> String {
    let mut line: Vec<_> = text.take(most + 1).collect();
    if line.len() > most {
        line.truncate(most.saturating_sub(1));
        line.push('…');
    }
    String::from_iter(line)
}

/// Writes a line to stderr. If nobody reads that, the work goes on all the same.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", plain(&text.to_string())).as_bytes());
}

/// Writes a line to stdout.
pub fn print(text: impl Display) -> io::Result<()> {
    io::stdout().write_all(format!("{}\n", plain(&text.to_string())).as_bytes())
}

/// A line of JSON, with the control codes that JSON leaves raw escaped too.
pub fn json_line(value: &impl serde::Serialize) -> io::Result<String> {
    let mut line = serde_json::to_string(value)?;
    // Those codes are DEL and the ones whose first byte is this.
    if memchr::memchr2(0x7f, 0xc2, line.as_bytes()).is_some() {
        for code in Vec::from_iter(('\u{7f}'..='\u{9f}').filter(|code| line.contains(*code))) {
            line = line.replace(code, &format!("\\u{:04x}", code as u32));
        }
    }
    Ok(line + "\n")
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    io::stdout().write_all(json_line(value)?.as_bytes())
}

/// What a program is told of each subagent in a tree.
pub fn summary(info: &Info) -> serde_json::Value {
    serde_json::json!({
        "subagentId": info.id, "parent": info.parent, "label": info.label, "agent": info.setup.agent,
        "generation": info.generation, "status": info.status, "reason": info.reason, "activity": info.activity,
    })
}

pub fn duration(ms: u64) -> String {
    match ms / 1000 {
        0..10 => format!("{:.1}s", ms as f64 / 1000.0),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        1000..1_000_000 => format!("{:.1}k", count as f64 / 1e3),
        _ => format!("{:.1}M", count as f64 / 1e6),
    }
}

/// `1 run`, `2 runs`.
pub fn counted(count: impl Display, noun: &str) -> String {
    match count.to_string().as_str() {
        "1" => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Whether continuing the session would carry it on.
pub fn is_cut_off(info: &Info) -> bool {
    info.depth <= 1 && info.resumable && info.continuable
}

/// A question or an approval, on one line.
pub fn question(question: &Question) -> String {
    let call = (question.call.as_ref()).map(|it| {
        format!(
            " ({} {})",
            one_line(&it.tool, 64),
            one_line(&it.arguments, 200)
        )
    });
    let (id, asker, text) = (
        question.id,
        question.place.subagent,
        one_line(&question.text, 400),
    );
    format!("{id} from {asker}: {text}{}", call.unwrap_or_default())
}

pub fn how_to_carry_on(id: &subagent::SessionId) -> String {
    format!(
        "to carry on: subagent run --session {id} --continue\n\
         Add the --tools and --allow-path that it had: continuing grants nothing by itself."
    )
}

/// Tokens, and dollars where the price is known.
pub fn usage(usage: &Usage) -> String {
    match usage.cost {
        0.0 => format!("{} tokens", count(usage.tokens())),
        cost => format!("{} tokens, ${cost:.4}", count(usage.tokens())),
    }
}

pub fn usage_in_full(all: &Usage) -> String {
    let input = count(all.input + all.cache_write);
    let cached = count(all.cache_read);
    let output = count(all.output);
    let estimated = match all.estimated {
        0 => String::new(),
        tokens => format!("; {} estimated", count(tokens)),
    };
    format!(
        "{} ({input} in, {cached} cached, {output} out{estimated})",
        usage(all)
    )
}

/// A sign and a few words for where a subagent stands.
pub fn standing(info: &Info) -> (char, String) {
    let sign = match (info.status, info.phase) {
        (Status::Queued, _) => '·',
        (Status::Running, Phase::Working) => '●',
        (Status::Running, _) => '○',
        (Status::Completed, _) => '✓',
        (Status::Failed, _) => '✗',
        (Status::Cancelled | Status::Stopped, _) => '■',
    };
    let words = match (info.phase, info.reason) {
        (Phase::Waiting, _) if info.waiting_for == Some(Wait::Answer) => "asking".into(),
        (Phase::Waiting, _) => "waiting".into(),
        (Phase::Ending, _) => "ending".into(),
        (_, Some(reason)) => format!("{} ({reason})", info.status),
        (_, None) => info.status.to_string(),
    };
    (sign, words)
}

/// The lines that lead to each of `tree`, which is in depth-first order.
pub fn branches(tree: &[Info]) -> Vec<String> {
    let top = tree.iter().map(|info| info.depth).min().unwrap_or(0);
    // Going backwards, a level has more to come if it was met since anything above it.
    let mut more_at = Vec::new();
    let branch = |info: &Info| {
        let level = info.depth - top;
        more_at.resize(level + 1, false);
        let through = more_at[..level]
            .iter()
            .skip(1)
            .map(|more| if *more { "│  " } else { "   " });
        let own = if more_at[level] { "├─ " } else { "└─ " };
        let branch = through.chain((level > 0).then_some(own)).collect();
        more_at[level] = true;
        branch
    };
    let mut branches: Vec<_> = tree.iter().rev().map(branch).collect();
    branches.reverse();
    branches
}

/// A line for each of `tree`, which is in depth-first order.
pub fn tree(tree: &[Info]) -> Vec<String> {
    let name = |(branch, info): (String, &Info)| match info.depth {
        0 => format!("{} main", standing(info).0),
        _ => format!(
            "{branch}{} {} {}: {}",
            standing(info).0,
            info.id,
            one_line(&info.setup.agent, 16),
            one_line(&info.label, 28)
        ),
    };
    let names: Vec<_> = branches(tree).into_iter().zip(tree).map(name).collect();
    let width = names
        .iter()
        .map(|name| name.chars().count())
        .max()
        .unwrap_or(0);
    let line = |(name, info): (&String, &Info)| {
        let activity = &info.activity;
        let mut facts = vec![
            standing(info).1,
            duration(activity.elapsed_ms),
            usage(&activity.usage),
        ];
        facts.extend((info.generation > 1).then(|| format!("generation {}", info.generation)));
        facts.extend((activity.restarts > 0).then(|| format!("restarted {}×", activity.restarts)));
        facts.extend(
            activity
                .last_tool
                .as_ref()
                .filter(|_| info.phase == Phase::Working)
                .map(|tool| one_line(tool, 24)),
        );
        format!("{name:width$}  {}", facts.join(", "))
    };
    names.iter().zip(tree).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_command_a_terminal() {
        assert_eq!(plain("a\x1b[2J\u{9b}\r\u{202e}\r\n\tü"), "a�[2J���\n\tü");
        assert_eq!(one_line("  one\ntwo\x07 three", 10), "one two� …");
    }
}
