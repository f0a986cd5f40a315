//! The pure part of `edit` and `write`: finding and replacing text whatever its line ends.

use std::ops::Range;

use memchr::{memchr_iter, memmem};
use schemars::JsonSchema;
use serde::Deserialize;

const BOM: &str = "\u{FEFF}";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Edit {
    pub old_text: String,
    pub new_text: String,
}

/// Returns `file` with all the `edits` made, and the lines at which the new texts start.
///
/// Every byte outside the matches stays as it is, a byte order mark too.
pub(super) fn replace(file: &[u8], edits: &[Edit]) -> Result<(Vec<u8>, Vec<usize>), String> {
    if edits.is_empty() {
        return Err("edits is empty".into());
    }
    let body = file.strip_prefix(BOM.as_bytes()).unwrap_or(file);
    let text = Text::new(body);

    let mut places = Vec::new();
    for (index, edit) in edits.iter().enumerate() {
        let place = find_once(&text.plain, &plain(&edit.old_text))
            .map_err(|why| format!("edits[{index}].oldText {why}. Nothing was changed."))?;
        places.push((place, index));
    }
    places.sort_by_key(|(place, _)| place.start);
    if let Some([(_, a), (_, b)]) = places.array_windows().find(|[a, b]| a.0.end > b.0.start) {
        return Err(format!(
            "edits[{a}] and edits[{b}] overlap; merge them into one. Nothing was changed."
        ));
    }

    let mut edited = file[..file.len() - body.len()].to_vec();
    let mut lines = Vec::new();
    let (mut copied, mut line) = (0, 1);
    let mut line_ends = text.line_ends();
    for (place, index) in places {
        let (kept, old) = (&text.plain[copied..place.start], &text.plain[place.clone()]);
        let new = plain(&edits[index].new_text);
        lines.push(line + newlines(kept));
        line += newlines(kept) + newlines(&new);
        line_ends.copy(kept, &mut edited);
        line_ends.replace(old, &new, &mut edited);
        copied = place.end;
    }
    line_ends.copy(&text.plain[copied..], &mut edited);
    Ok((edited, lines))
}

/// Returns `new` with the byte order mark of `file`, and with its line ends unless `new` spells out
/// its own.
pub(super) fn replace_all(file: &[u8], new: &str) -> Vec<u8> {
    let body = file.strip_prefix(BOM.as_bytes()).unwrap_or(file);
    let mut replaced = file[..file.len() - body.len()].to_vec();
    let new = new
        .strip_prefix(BOM)
        .filter(|_| !replaced.is_empty())
        .unwrap_or(new);
    if new.contains("\r\n") {
        replaced.extend(new.as_bytes());
    } else {
        // `read` shows a CR that stands alone, so in `new` that is text and no line end.
        let text = Text::new(body);
        let has_lone_cr = new.contains('\r');
        let text = if has_lone_cr {
            text.keeping_lone_cr()
        } else {
            text
        };
        text.line_ends()
            .replace(&text.plain, new.as_bytes(), &mut replaced);
    }
    replaced
}

fn find_once(text: &[u8], old: &[u8]) -> Result<Range<usize>, String> {
    let line_at = |offset| newlines(&text[..offset]) + 1;
    if old.is_empty() {
        return Err("is empty".into());
    }
    let Some(start) = memmem::find(text, old) else {
        let first_line = old.trim_ascii().split(|&byte| byte == b'\n').next();
        let first_line = first_line.unwrap_or_default().trim_ascii();
        return Err(match memmem::find(text, first_line) {
            Some(near) if !first_line.is_empty() => format!(
                "is not in the file, though its first line is like line {}; \
                 check the whitespace and the lines after it",
                line_at(near)
            ),
            _ => "is not in the file; read the file and copy the text exactly".into(),
        });
    };
    match memmem::find(&text[start + 1..], old) {
        None => Ok(start..start + old.len()),
        Some(gap) => Err(format!(
            "matches more than one place, first at lines {} and {}; add the text around it",
            line_at(start),
            line_at(start + 1 + gap)
        )),
    }
}

/// A model's text, as [`Text::plain`] would have it.
fn plain(text: &str) -> Vec<u8> {
    Text::new(text.strip_prefix(BOM).unwrap_or(text).as_bytes()).plain
}

fn newlines(text: &[u8]) -> usize {
    memchr_iter(b'\n', text).count()
}

/// Text taken apart from its line ends.
struct Text {
    /// With LF for every line end.
    plain: Vec<u8>,
    /// What each of those was.
    ends: Vec<LineEnd>,
}

#[derive(Clone, Copy)]
enum LineEnd {
    Lf,
    CrLf,
    Cr,
}

impl Text {
    fn new(mut rest: &[u8]) -> Self {
        let (mut plain, mut ends) = (Vec::with_capacity(rest.len()), Vec::new());
        while let Some(at) = memchr::memchr2(b'\r', b'\n', rest) {
            let end = match rest[at..] {
                [b'\r', b'\n', ..] => LineEnd::CrLf,
                [b'\r', ..] => LineEnd::Cr,
                _ => LineEnd::Lf,
            };
            plain.extend_from_slice(&rest[..at]);
            plain.push(b'\n');
            ends.push(end);
            rest = &rest[at + end.bytes().len()..];
        }
        plain.extend_from_slice(rest);
        Self { plain, ends }
    }

    fn keeping_lone_cr(mut self) -> Self {
        let line_feeds = self.plain.iter_mut().filter(|byte| **byte == b'\n');
        for (byte, end) in line_feeds.zip(&self.ends) {
            *byte = *end.bytes().last().expect("a line end has a byte");
        }
        self.ends.retain(|end| !matches!(end, LineEnd::Cr));
        self
    }

    fn line_ends(&self) -> LineEnds<'_> {
        LineEnds {
            all: &self.ends,
            line: 0,
        }
    }
}

impl LineEnd {
    fn bytes(self) -> &'static [u8] {
        match self {
            Self::Lf => b"\n",
            Self::CrLf => b"\r\n",
            Self::Cr => b"\r",
        }
    }
}

/// Puts the line ends back, going through the old text from its start.
struct LineEnds<'a> {
    all: &'a [LineEnd],
    /// The line of the old text that comes next, from 0.
    line: usize,
}

impl LineEnds<'_> {
    /// Writes the next part of the old text as it was.
    fn copy(&mut self, old: &[u8], out: &mut Vec<u8>) {
        self.write(old, newlines(old), out);
    }

    /// Writes `new` for the next part of the old text. What the two share at either end is copied.
    fn replace(&mut self, old: &[u8], new: &[u8], out: &mut Vec<u8>) {
        let same = |(old, new): &(&u8, &u8)| old == new;
        let head = old.iter().zip(new).take_while(same).count();
        let from_the_end = old[head..].iter().rev().zip(new[head..].iter().rev());
        let tail = from_the_end.take_while(same).count();
        let replaced = newlines(&old[head..old.len() - tail]);
        self.copy(&old[..head], out);
        self.write(&new[head..new.len() - tail], replaced, out);
        self.copy(&old[old.len() - tail..], out);
    }

    /// Writes `text` in place of `replaced` line ends, which it uses in turn. Any further lines end
    /// as the nearest old one does.
    fn write(&mut self, text: &[u8], replaced: usize, out: &mut Vec<u8>) {
        for (index, line) in text.split(|&byte| byte == b'\n').enumerate() {
            if index > 0 {
                let end = self.all.get(self.line + replaced.min(index - 1));
                let end = end.or(self.all.last()).unwrap_or(&LineEnd::Lf);
                out.extend_from_slice(end.bytes());
            }
            out.extend_from_slice(line);
        }
        self.line += replaced;
    }
}
