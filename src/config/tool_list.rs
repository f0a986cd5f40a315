//! The entries of `tools` and `disallowedTools`. In doubt, the first gives less and the second
//! takes more.

use super::spelling::{fold, is_near};
use crate::protocol::{
    ASK_TOOL, BUILT_IN_TOOLS, DELEGATE_TOOL, DELEGATION_TOOLS, SUBAGENT_TOOL, text::some_of,
};

/// Claude Code's names for our tools, where more than the case differs. One of its names may
/// stand for two of ours.
const ALIASES: [(&str, &str); 6] = [
    ("glob", "find"),
    ("multiedit", "edit"),
    ("task", DELEGATE_TOOL),
    ("task", SUBAGENT_TOOL),
    ("agent", DELEGATE_TOOL),
    ("agent", SUBAGENT_TOOL),
];

/// The tools that `entries` ask for. What is not understood is left out, with a remark.
pub(super) fn allowed(
    entries: &[String],
    host: &[String],
    remarks: &mut Vec<String>,
) -> Vec<String> {
    let (mut tools, mut unknown) = (Vec::new(), Vec::new());
    for entry in entries {
        // `read grep` is two tools, but `anything but bash` is not one.
        let words = entry.split_whitespace().map(|word| resolve(word, host));
        match words.collect::<Option<Vec<_>>>() {
            Some(names) => tools.extend(names.concat()),
            None => unknown.push(format!("`{entry}`")),
        }
    }
    if !unknown.is_empty() {
        let mut remark = format!("`tools`: no such tool, so left out: {}", some_of(unknown));
        if tools.iter().any(|tool| tool == "*") {
            tools.retain(|tool| tool != "*");
            remark += "; so is `*`, in case an exception was meant (use `disallowedTools`)";
        }
        remarks.push(remark);
    }
    distinct(tools)
}

/// The tools that `entries` forbid. A narrowed or misspelt entry forbids the whole tool.
pub(super) fn denied(
    entries: &[String],
    host: &[String],
    remarks: &mut Vec<String>,
) -> Vec<String> {
    let (mut tools, mut unclear) = (Vec::new(), Vec::new());
    for entry in entries {
        let mut is_clear = !entry.contains('(');
        for word in words_outside_parentheses(entry) {
            match resolve(word, host) {
                Some(names) => tools.extend(names),
                None => {
                    is_clear = false;
                    tools.extend(guesses(word, host));
                }
            }
        }
        if !is_clear {
            unclear.push(format!("`{entry}`"));
        }
    }
    // `*` never stands for delegation, but whoever forbids everything means that too.
    if tools.iter().any(|tool| tool == "*") {
        tools.extend(DELEGATION_TOOLS.map(String::from));
    }
    let tools = distinct(tools);
    if !unclear.is_empty() {
        remarks.push(format!(
            "`disallowedTools`: not exactly a tool: {}; the list now forbids {}",
            some_of(unclear),
            some_of(&tools)
        ));
    }
    tools
}

/// Our names or pattern for `word`.
fn resolve(word: &str, host: &[String]) -> Option<Vec<String>> {
    if host.iter().any(|name| name == word) {
        return Some(vec![word.into()]);
    }
    let start = word.strip_suffix('*').unwrap_or(word);
    if !start
        .chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c))
    {
        return None;
    }
    if let Some((mcp, rest)) = word.split_once("__")
        && mcp.eq_ignore_ascii_case("mcp")
    {
        // Spelt as the tools of MCP servers are offered to models.
        let rest = rest.replace(
            |c: char| !c.is_ascii_alphanumeric() && !"-*".contains(c),
            "_",
        );
        let is_server = !rest.contains("__") && !rest.ends_with('*');
        let family = if is_server { "__*" } else { "" };
        return Some(vec![format!("mcp__{rest}{family}")]);
    }
    if start != word {
        let matches_any = spellings(host).any(|(_, name)| name.starts_with(start));
        return matches_any.then(|| vec![word.into()]);
    }
    let (known, _) = spellings(host).find(|(spelling, _)| spelling.eq_ignore_ascii_case(word))?;
    let is_hosts = host.iter().any(|name| name == known);
    let meant = spellings(host).filter(|(spelling, _)| *spelling == known);
    let meant = meant.take(if is_hosts { 1 } else { usize::MAX });
    Some(meant.map(|(_, name)| name.into()).collect())
}

/// Every tool that an unknown `word` in a deny list may have meant.
fn guesses(word: &str, host: &[String]) -> Vec<String> {
    let folded = fold(word);
    if matches!(folded.as_str(), "all" | "everything") {
        return vec!["*".into()];
    }
    if let Some((start, _)) = word.split_once('*') {
        let pattern = |start: &str| resolve(&format!("{start}*"), host);
        let pattern = pattern(start).or_else(|| pattern(&start.to_lowercase()));
        return pattern.unwrap_or_default();
    }
    let near = spellings(host).filter(|(spelling, _)| is_near(&fold(spelling), &folded));
    near.map(|(_, name)| name.into()).collect()
}

/// Each way to write a tool, with its real name.
fn spellings(host: &[String]) -> impl Iterator<Item = (&str, &str)> {
    let names = host.iter().map(String::as_str).chain(BUILT_IN_TOOLS);
    names
        .chain(DELEGATION_TOOLS)
        .chain([ASK_TOOL])
        .map(|name| (name, name))
        .chain(ALIASES)
}

fn words_outside_parentheses(entry: &str) -> impl Iterator<Item = &str> {
    let outside = entry.split(')').filter_map(|part| part.split('(').next());
    outside
        .flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && !"_-.*".contains(c)))
        .filter(|word| !word.is_empty())
}

fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}
