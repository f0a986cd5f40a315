//! How much of a tool's output reaches the model.

use memchr::{memchr, memchr_iter, memrchr, memrchr_iter};
use serde::de::IgnoredAny;

use crate::protocol::text;

pub(super) const MAX_LINES: usize = 2000;
pub(super) const MAX_BYTES: usize = 50 * 1024;

/// Cuts `output` to `limit` bytes, or else to the usual limits, and says what was left out. JSON that is cut
/// is an error, since its start could pass for the whole.
pub(crate) fn fit(output: String, limit: Option<usize>) -> Result<String, String> {
    let kept = limit.map_or_else(
        || first_lines(&output, MAX_LINES),
        |limit| text::head(&output, limit),
    );
    if kept.len() == output.len() {
        return Ok(output);
    }
    if output.trim_start().starts_with(['{', '['])
        && serde_json::from_str::<IgnoredAny>(&output).is_ok()
    {
        let (bytes, limit) = (output.len(), limit.unwrap_or(MAX_BYTES));
        return match bytes <= limit {
            true => Ok(output),
            false => Err(format!(
                "[The call has run, but its JSON has {bytes} bytes and the limit is {limit}. This is only the \
                 start of it. Ask for less to see the rest.]\n{}",
                text::head(&output, limit)
            )),
        };
    }
    let note = format!(
        "Cut: this is the first {} of {} bytes, {} of {} lines. Ask for less to see the rest.",
        kept.len(),
        output.len(),
        count_lines(kept),
        count_lines(&output),
    );
    Ok(with_note(kept.to_owned(), &note))
}

/// The first whole lines of `all`, at most `lines` and [`MAX_BYTES`]; or the start of the first
/// line, if that alone is too long.
pub(super) fn first_lines(all: &str, lines: usize) -> &str {
    let mut kept = text::head(all, MAX_BYTES);
    if kept.len() < all.len()
        && let Some(end) = memrchr(b'\n', kept.as_bytes())
    {
        kept = &kept[..=end];
    }
    match memchr_iter(b'\n', kept.as_bytes()).nth(lines - 1) {
        Some(end) => &kept[..=end],
        None => kept,
    }
}

/// The last whole lines of `all` within the limits; or the end of the last line, if that alone is
/// too long.
pub(super) fn last_lines(all: &str) -> &str {
    fn but_last_byte(text: &str) -> &[u8] {
        &text.as_bytes()[..text.len().saturating_sub(1)]
    }
    let mut kept = text::tail(all, MAX_BYTES);
    if kept.len() < all.len()
        && let Some(end) = memchr(b'\n', but_last_byte(kept))
    {
        kept = &kept[end + 1..];
    }
    match memrchr_iter(b'\n', but_last_byte(kept)).nth(MAX_LINES - 1) {
        Some(end) => &kept[end + 1..],
        None => kept,
    }
}

pub(super) fn count_lines(text: &str) -> usize {
    let unfinished = !text.is_empty() && !text.ends_with('\n');
    memchr_iter(b'\n', text.as_bytes()).count() + usize::from(unfinished)
}

/// Adds a remark of the tool's own to `output`, in brackets on the last line.
pub(super) fn with_note(mut output: String, note: &str) -> String {
    if !output.is_empty() && !output.ends_with('\n') {
        output.push('\n');
    }
    output + "[" + note + "]"
}

/// How many lines or entries to show. `0` is filler, and means the default.
pub(super) fn limit_or(asked: Option<usize>, default: usize) -> usize {
    asked
        .filter(|&asked| asked > 0)
        .unwrap_or(default)
        .min(MAX_LINES)
}

/// Lists up to `limit` of `entries`. One more than that tells the model that there are more.
pub(super) fn list(entries: &[String], limit: usize, noun: &str, narrow: &str) -> String {
    let all = entries[..limit.min(entries.len())].join("\n");
    let kept = first_lines(&all, MAX_LINES);
    let note = if entries.is_empty() {
        format!("No {noun}.")
    } else if kept.len() < all.len() || (entries.len() > limit && limit == MAX_LINES) {
        format!("Cut at the output limit; there are more {noun}. To see them, {narrow}.")
    } else if entries.len() > limit {
        format!("There are more than {limit} {noun}. To see them, raise limit or {narrow}.")
    } else {
        return all;
    };
    with_note(kept.to_owned(), &note)
}
