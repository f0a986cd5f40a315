//! Cutting and listing text.

use std::borrow::Cow;

/// The start of `text`, at most `bytes` long and cut between characters.
pub fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The [start](head) of `text`, with `…` after it unless that is all.
pub fn excerpt(text: &str, bytes: usize) -> Cow<'_, str> {
    match head(text, bytes) {
        start if start.len() < text.len() => format!("{start}…").into(),
        whole => whole.into(),
    }
}

/// The end of `text`, at most `bytes` long and cut between characters.
pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// Lists the first few `items` for a message, and says how many are left out.
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(20)
        .map(|item| item.to_string())
        .collect();
    match (shown.is_empty(), items.next()) {
        (true, _) => "none".into(),
        (false, None) => shown.join(", "),
        (false, Some(_)) => shown.join(", ") + " and more",
    }
}

/// `text` without a Markdown code fence around it, which models add to JSON unasked.
pub fn unfence(text: &str) -> &str {
    let text = text.trim();
    let fenced = text
        .strip_prefix("```")
        .and_then(|rest| rest.strip_suffix("```"));
    fenced
        .and_then(|rest| rest.split_once('\n'))
        .map_or(text, |(_, body)| body.trim())
}

/// `value` as JSON, except that a string is without its quotes.
pub fn from_value(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(serde_json::from_str(&json).unwrap_or(json))
}

/// Divides `room` among texts of these lengths: equally, with what short ones leave going to the rest.
pub fn shares(lengths: &[usize], mut room: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    order.sort_by_key(|&index| lengths[index]);
    let mut shares = vec![0; lengths.len()];
    for (served, index) in order.into_iter().enumerate() {
        shares[index] = lengths[index].min(room / (lengths.len() - served));
        room -= shares[index];
    }
    shares
}

/// Whether `c` is one of `A-Za-z0-9_-`, which every file system and provider takes in a name.
fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// `text` with `_` for every other character.
pub fn as_name(text: &str) -> String {
    text.replace(|c| !is_name_char(c), "_")
}

/// Whether `text` is 1 to `most` such characters.
pub fn is_name(text: &str, most: usize) -> bool {
    (1..=most).contains(&text.len()) && text.chars().all(is_name_char)
}

/// What a panic said.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("a panic with no message")
}
