//! Front matter as people write it, which is often not valid YAML.
//!
//! It is cut into fields by lines, and each value is read by itself. So a colon in the description
//! spoils nothing, and one bad value cannot hide the key that follows it.

use std::mem;

use serde::de::DeserializeOwned;

use super::spelling::{fold, is_near};

const MAX_LIST_BYTES: usize = 64 << 10;

/// What a key means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Name,
    Description,
    Model,
    LockModel,
    Thinking,
    Sampling,
    Tools,
    DisallowedTools,
    Skills,
    Agents,
    Output,
    Isolation,
    Context,
    Restart,
    OnChildFailure,
    Deadline,
    /// Another program's key that can make an agent read-only.
    Mode,
    /// Another program's key that is common enough to end a description.
    Foreign,
    /// Not understood, though it seems to be about access.
    Doubtful,
    Unknown,
}

impl Key {
    fn of(written: &str) -> Self {
        const DENYING: [&str; 6] = ["dis", "den", "exclu", "block", "forbid", "ban"];
        let name = fold(written);
        let about_tools = name.contains("tool");
        match name.as_str() {
            "name" => Self::Name,
            "description" => Self::Description,
            "model" => Self::Model,
            "thinking" => Self::Thinking,
            "samplingparams" => Self::Sampling,
            "skills" => Self::Skills,
            "output" => Self::Output,
            "context" => Self::Context,
            "restart" => Self::Restart,
            "permissionmode" | "readonly" => Self::Mode,
            "color" | "effort" | "hooks" | "maxturns" | "mcpservers" | "memory" => Self::Foreign,
            // Overlooking one of these would widen access, so near misses count.
            name if is_near(name, "tools") || is_near(name, "allowedtools") => Self::Tools,
            name if is_near(name, "disallowedtools") => Self::DisallowedTools,
            name if is_near(name, "agents") => Self::Agents,
            name if is_near(name, "lockmodel") => Self::LockModel,
            name if is_near(name, "isolation") => Self::Isolation,
            name if is_near(name, "onchildfailure") => Self::OnChildFailure,
            name if is_near(name, "deadlinems") => Self::Deadline,
            _ if written.contains(' ') => Self::Unknown,
            name if about_tools && DENYING.iter().any(|start| name.starts_with(start)) => {
                Self::DisallowedTools
            }
            "disallowed" | "disallow" | "deny" => Self::DisallowedTools,
            "permission" | "permissions" => Self::Doubtful,
            _ if about_tools => Self::Doubtful,
            _ => Self::Unknown,
        }
    }
}

/// A key and the text of its value.
pub(super) struct Field<'a> {
    pub key: Key,
    /// The key as it was written.
    pub written: &'a str,
    indent: usize,
    /// The rest of the key's line.
    first: &'a str,
    /// The lines after it.
    rest: Vec<&'a str>,
}

/// A Markdown file, cut into front matter and body.
#[derive(Default)]
pub(super) struct Document<'a> {
    pub fields: Vec<Field<'a>>,
    pub body: &'a str,
    pub has_front_matter: bool,
    pub is_unclosed: bool,
    /// A line of the front matter that comes before any key.
    pub stray: Option<&'a str>,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Self {
        let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let (opening, after) = text.split_once('\n').unwrap_or((text, ""));
        if !is_fence(opening) {
            return Self {
                body: text,
                ..Self::default()
            };
        }
        let parts = split_at_fence(after);
        let (front, body) = parts.unwrap_or((after, ""));
        let mut document = Self {
            body,
            has_front_matter: true,
            is_unclosed: parts.is_none(),
            ..Self::default()
        };
        document.cut(&front.lines().collect::<Vec<_>>());
        document
    }

    fn cut(&mut self, mut lines: &[&'a str]) {
        let mut described = false;
        while let Some((line, after)) = lines.split_first() {
            lines = after;
            if let Some(mut field) = Field::begin(line) {
                let may_spill =
                    field.key == Key::Description && !mem::replace(&mut described, true);
                let taken;
                (taken, lines) = after.split_at(field.extent(after, may_spill));
                field.rest = taken.to_vec();
                self.fields.push(field);
            } else if !is_blank(line) {
                self.stray.get_or_insert(line);
            }
        }
    }

    /// The field for `key`. Two that disagree are an error.
    pub fn get(&self, key: Key) -> Result<Option<&Field<'a>>, String> {
        let mut all = self.fields.iter().filter(|field| field.key == key);
        let Some(first) = all.next() else {
            return Ok(None);
        };
        let value = first.raw();
        match all.find(|other| other.raw() != value) {
            None => Ok(Some(first)),
            Some(other) if other.written == first.written => {
                Err(format!("`{}` is given twice", first.written))
            }
            Some(other) => Err(format!(
                "`{}` and `{}` mean the same; keep one",
                first.written, other.written
            )),
        }
    }

    /// The name that it claims, however broken the rest is.
    pub fn name(&self) -> Option<String> {
        self.fields
            .iter()
            .find(|field| field.key == Key::Name)?
            .word()
    }

    /// A tool list that a `---` inside the front matter has cut off from it.
    pub fn cut_off_tools(&self) -> Option<&'a str> {
        let (before, _) = split_at_fence(self.body)?;
        let mut missing = vec![Key::Tools, Key::DisallowedTools];
        missing.retain(|key| self.fields.iter().all(|field| field.key != *key));
        let mut outside_code = before.lines().take_while(|line| !line.starts_with("```"));
        outside_code.find(|line| {
            let key = line.split_once(':').map(|(key, _)| Key::of(key));
            line.starts_with(char::is_lowercase) && key.is_some_and(|key| missing.contains(&key))
        })
    }
}

impl<'a> Field<'a> {
    /// The field that `line` would begin.
    fn begin(line: &'a str) -> Option<Self> {
        let text = line.trim();
        let field = |written: &'a str, first: &'a str| Self {
            key: Key::of(written.trim()),
            written: written.trim(),
            indent: indent(line),
            first: first.trim(),
            rest: Vec::new(),
        };
        if is_blank(line) {
            return None;
        }
        let with_colon = text
            .split_once([':', '：', '='])
            .map(|(key, value)| field(key, value));
        let is_key = |field: &Self| {
            let is_plain = |c: char| c.is_alphanumeric() || "_-.$\"'".contains(c);
            field.key != Key::Unknown || field.written.chars().all(is_plain)
        };
        with_colon.filter(is_key).or_else(|| {
            let (word, value) = text.split_once(' ')?;
            let forgot_colon = indent(line) == 0
                && word.starts_with(char::is_lowercase)
                && matches!(fold(word).as_str(), "tools" | "disallowedtools");
            forgot_colon.then(|| field(word, value))
        })
    }

    /// Whether this is a key even among prose, where `Output: a table` is not.
    fn is_unmistakable(&self) -> bool {
        match self.key {
            Key::Unknown => false,
            Key::Tools | Key::DisallowedTools => true,
            Key::Context => fold(self.first) == "fork",
            Key::Restart => self.is_open() || self.first.trim_start().starts_with('{'),
            Key::Agents => fold(self.written) != "agent",
            _ => self.written.starts_with(char::is_lowercase),
        }
    }

    /// How many of the `lines` that follow belong to this field.
    fn extent(&self, lines: &[&str], may_spill: bool) -> usize {
        let nested = lines
            .iter()
            .find(|line| !is_blank(line))
            .map_or(0, |line| indent(line));
        let is_open = self.is_open();
        let ends_at = |line: &str, any_key: bool| {
            Field::begin(line).is_some_and(|next| {
                if is_open && next.indent >= nested && line.trim_start().starts_with("- ") {
                    false
                } else if next.indent <= self.indent {
                    any_key || next.is_unmistakable()
                } else {
                    // A stray space must not turn a key into part of the value above it.
                    next.is_unmistakable() && (!is_open || next.indent < nested)
                }
            })
        };
        let end = |any_key| {
            lines
                .iter()
                .take_while(|line| !ends_at(line, any_key))
                .count()
        };
        if may_spill {
            // Once prose has spilled to the margin, `user: …` is prose too.
            let far = end(false);
            let is_prose = |line: &&str| self.is_at_margin(line) && Field::begin(line).is_none();
            if self.first.ends_with(':') || lines[..far].iter().any(is_prose) {
                return far;
            }
        }
        end(true)
    }

    fn is_at_margin(&self, line: &str) -> bool {
        !is_blank(line) && indent(line) <= self.indent
    }

    /// Whether the key's line promises more lines.
    fn is_open(&self) -> bool {
        let first = without_comment(self.first);
        match first.chars().next() {
            None | Some('|' | '>') => true,
            Some('[') => !first.contains(']'),
            Some('{') => !first.ends_with('}'),
            Some('"') => !self.first[1..].replace("\\\"", "").contains('"'),
            Some('\'') => !self.first[1..].replace("''", "").contains('\''),
            Some(_) => false,
        }
    }

    fn lines(&self) -> impl Iterator<Item = &'a str> {
        [self.first].into_iter().chain(self.rest.iter().copied())
    }

    /// The value as it was written.
    pub fn raw(&self) -> String {
        let lines: Vec<_> = self.lines().map(str::trim_end).collect();
        lines.join("\n").trim().into()
    }

    /// The value as YAML, and so also as JSON.
    pub fn yaml<T: DeserializeOwned>(&self) -> Result<T, String> {
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let lines: Vec<_> = self.lines().map(str::trim_end).collect();
        serde_saphyr::from_str_with_options(&lines.join("\n"), options)
            .map_err(|error| format!("`{}` is not valid YAML: {error}", self.written))
    }

    /// The value as free text. Unless it is quoted or a YAML block, `:` and `#` mean nothing in it.
    pub fn prose(&self) -> String {
        let raw = self.raw();
        if raw.starts_with(['"', '\'', '|', '>'])
            && let Ok(text) = self.yaml::<String>()
        {
            return text.trim().into();
        }
        if self.rest.iter().any(|line| self.is_at_margin(line)) {
            return raw.trim_start_matches(['|', '>', '-']).trim_start().into();
        }
        let wrapped = self
            .rest
            .iter()
            .filter(|line| !is_blank(line))
            .map(|line| line.trim());
        let lines: Vec<_> = [self.first].into_iter().chain(wrapped).collect();
        lines.join(" ").trim().into()
    }

    /// The value as a name, or `None` if it is empty.
    pub fn word(&self) -> Option<String> {
        let lines: Vec<_> = self.bare_lines().collect();
        let word = lines.join("\n");
        let word = unquote(&word);
        (!matches!(word, "" | "~" | "null")).then(|| word.into())
    }

    /// The value as a list: with commas, brackets or dashes. `none` is the empty list.
    pub fn list(&self) -> Result<Vec<String>, String> {
        let unreadable = || format!("`{}` is not a list of names", self.written);
        if self.lines().map(str::len).sum::<usize>() > MAX_LIST_BYTES {
            return Err(format!(
                "`{}` is longer than the limit of 64 KiB",
                self.written
            ));
        }
        let mut items = Vec::new();
        let mut depth = 0_usize;
        for line in self.bare_lines() {
            let line = line.strip_prefix("- ").unwrap_or(line);
            let mut start = 0;
            for (at, c) in line.char_indices().chain([(line.len(), ',')]) {
                match c {
                    '(' => depth += 1,
                    ')' => depth = depth.checked_sub(1).ok_or_else(unreadable)?,
                    ',' | ';' | '[' | ']' if depth == 0 => {
                        items.push(unquote(&line[start..at]));
                        start = at + 1;
                    }
                    '{' | '}' if depth == 0 => return Err(unreadable()),
                    _ => {}
                }
            }
            if depth > 0 {
                return Err(unreadable());
            }
        }
        items.retain(|item| !item.is_empty());
        let is_name = |item: &&str| {
            let name = item.split('(').next().unwrap_or(item);
            !name.ends_with(':') && !name.contains(": ") && !matches!(name, "true" | "false")
        };
        match items[..] {
            [only] if matches!(&*only.to_lowercase(), "none" | "null" | "~") => Ok(Vec::new()),
            _ if items.iter().all(is_name) => Ok(items.into_iter().map(Into::into).collect()),
            _ => Err(unreadable()),
        }
    }

    /// The lines that hold something, without comments or a block's `|` or `>`.
    fn bare_lines(&self) -> impl Iterator<Item = &'a str> {
        let lines = self.lines().map(without_comment);
        lines.filter(|line| !line.trim_matches(['|', '>', '-', '+']).is_empty())
    }
}

fn is_fence(line: &str) -> bool {
    let line = line.trim();
    line.len() >= 3 && line.bytes().all(|byte| byte == b'-')
}

/// The text before and after the first fence. Two spaces in, `---` belongs to a YAML block.
fn split_at_fence(text: &str) -> Option<(&str, &str)> {
    let mut at = 0;
    for line in text.split_inclusive('\n') {
        if is_fence(line) && indent(line) < 2 {
            return Some((&text[..at], &text[at + line.len()..]));
        }
        at += line.len();
    }
    None
}

fn indent(line: &str) -> usize {
    line.chars().take_while(|c| c.is_whitespace()).count()
}

fn is_blank(line: &str) -> bool {
    let line = line.trim_start();
    line.is_empty() || line.starts_with('#')
}

fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices('#').map(|(at, _)| &line[..at]);
    let before = marks.find(|before| before.is_empty() || before.ends_with(char::is_whitespace));
    before.unwrap_or(line).trim()
}

fn unquote(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`“”‘’".contains(c))
}
