//! `grep`: the lines that match a pattern.

use std::{fs, io, mem, path::Path};

use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{
    BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    checks::{failed, path_or_cwd, require_file},
    walk::Walk,
};
use crate::tools::{
    Secrets, Tool, ToolContext, ToolError,
    output::{self, MAX_BYTES},
    path_grant, tool_fn,
};

const DESCRIPTION: &str = "Search file contents. Gives path:line: text for each match, in path \
    order. Skips binary files and what .gitignore excludes.";

/// How much of a line is shown.
const LINE_BYTES: usize = 500;
/// With this many lines of that length before it, a match still fits in the output.
const MAX_CONTEXT: usize = 50;
/// The most that one thread holds of a file: a line and its context.
const BUFFER_MIB: usize = 16;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Arguments {
    /// Regular expression, matched within one line
    pattern: String,
    /// File or directory (default: the working directory)
    path: Option<String>,
    /// Only these files, such as *.rs or src/**/*.ts
    glob: Option<String>,
    ignore_case: Option<bool>,
    /// Take pattern as plain text
    literal: Option<bool>,
    /// Lines to show around each match
    context: Option<usize>,
    /// Most matches (default 100)
    limit: Option<usize>,
}

pub(super) fn tool() -> impl Tool {
    tool_fn("grep", DESCRIPTION, |cx, args: Arguments| async move {
        cx.blocking(move |cx| {
            let path = path_or_cwd(&args.path);
            grep(cx, path, &args).map_err(|error| failed("search", path, error))
        })
        .await
    })
}

fn grep(cx: &ToolContext, path: &str, args: &Arguments) -> Result<String, ToolError> {
    let matcher = RegexMatcherBuilder::new()
        .case_insensitive(args.ignore_case == Some(true))
        .fixed_strings(args.literal == Some(true))
        .multi_line(true)
        .crlf(true)
        .build(&args.pattern)
        .map_err(|error| {
            format!("pattern must be a one-line regular expression, or text with literal: {error}")
        })?;
    let root = cx.readable(path)?;
    let metadata = fs::metadata(&root)?;
    if !metadata.is_dir() {
        require_file(&metadata)?;
    }
    let walk = &Walk::new(cx, root);
    let glob = args.glob.as_deref().filter(|glob| !glob.is_empty());
    let glob = &glob.map(|glob| walk.glob(glob)).transpose()?;
    let limit = output::limit_or(args.limit, 100);
    let context = args.context.unwrap_or(0).min(MAX_CONTEXT);

    let secrets = &cx.secrets();

    let matches = walk.collect(limit, || {
        let matcher = matcher.clone();
        let mut searcher = SearcherBuilder::new()
            .line_terminator(LineTerminator::crlf())
            .binary_detection(BinaryDetection::quit(0))
            .heap_limit(Some(BUFFER_MIB << 20))
            .before_context(context)
            .after_context(context)
            .build();
        move |entry| {
            let path = entry.path();
            if !entry.file_type().is_some_and(|kind| kind.is_file())
                || glob.as_ref().is_some_and(|glob| !glob(path))
            {
                return Vec::new();
            }
            let mut sink = Matches::new(walk, path, &matcher, secrets, limit);
            let searched = path_grant::open_resolved(path).and_then(|file| {
                searcher.search_reader(&matcher, cx.until_cancelled(file), &mut sink)
            });
            match searched {
                Ok(()) if !sink.binary => {}
                Ok(()) if entry.depth() > 0 => sink.found.clear(),
                Ok(()) => sink.found = vec![walk.skipped(path, "it is a binary file")],
                // The system's errors have a code; the searcher's own is its memory limit.
                Err(error) if error.raw_os_error().is_none() => {
                    let why = format!("a line is longer than {BUFFER_MIB} MiB");
                    sink.found.push(walk.skipped(path, why));
                }
                Err(error) => sink.found.push(walk.skipped(path, error)),
            }
            sink.found
        }
    })?;
    Ok(output::list(
        &matches,
        limit,
        "matches",
        "narrow pattern, path or glob",
    ))
}

/// Collects one file's matches, until there are more than can be shown.
struct Matches<'a> {
    walk: &'a Walk<'a>,
    path: &'a Path,
    matcher: &'a RegexMatcher,
    secrets: &'a Secrets,
    limit: usize,
    /// Each match, with its context.
    found: Vec<String>,
    bytes: usize,
    /// The context of a match that has yet to come.
    before: String,
    binary: bool,
}

impl<'a> Matches<'a> {
    fn new(
        walk: &'a Walk,
        path: &'a Path,
        matcher: &'a RegexMatcher,
        secrets: &'a Secrets,
        limit: usize,
    ) -> Self {
        let (found, bytes, before, binary) = Default::default();
        Self {
            walk,
            path,
            matcher,
            secrets,
            limit,
            found,
            bytes,
            before,
            binary,
        }
    }

    /// Formats a line, showing the part around `focus` if it is long.
    fn row(&self, mark: char, number: Option<u64>, line: &[u8], focus: usize) -> String {
        // Before the cut, which could leave half of a key.
        let mut line = line.to_vec();
        self.secrets.mask_bytes(&mut line);
        let line = line.strip_suffix(b"\n").unwrap_or(&line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // Back to the first byte of a UTF-8 character.
        let boundary = |at: usize| {
            let starts = |&at: &usize| line.get(at).is_none_or(|byte| byte & 0xC0 != 0x80);
            (at.saturating_sub(3)..=at).rfind(starts).unwrap_or(at)
        };
        let latest = line.len().saturating_sub(LINE_BYTES);
        let start = focus.saturating_sub(LINE_BYTES / 4).min(latest);
        let (start, end) = (
            boundary(start),
            boundary(line.len().min(start + LINE_BYTES)),
        );
        format!(
            "{}{mark}{}{mark} {}{}{}",
            self.walk.name(self.path),
            number.unwrap_or_default(),
            if start > 0 { "…" } else { "" },
            String::from_utf8_lossy(&line[start..end]),
            if end < line.len() { "…" } else { "" },
        )
    }
}

impl Sink for Matches<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        let place = self.matcher.find(line.bytes()).ok().flatten();
        let focus = place.map_or(0, |place| place.start());
        let row = self.row(':', line.line_number(), line.bytes(), focus);
        let result = mem::take(&mut self.before) + &row;
        self.bytes += result.len();
        self.found.push(result);
        Ok(self.found.len() <= self.limit && self.bytes <= MAX_BYTES)
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        let row = self.row('-', line.line_number(), line.bytes(), 0);
        match (line.kind(), self.found.last_mut()) {
            (SinkContextKind::After, Some(last)) => {
                self.bytes += row.len();
                last.extend(["\n", &row]);
            }
            _ => self.before.extend([&row, "\n"]),
        }
        Ok(true)
    }

    fn binary_data(&mut self, _: &Searcher, _offset: u64) -> io::Result<bool> {
        self.binary = true;
        Ok(false)
    }
}
