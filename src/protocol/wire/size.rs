//! Keeping replies small enough for a model's context.

use serde_json::{Map, Value};

use crate::protocol::text;

/// The most bytes and lines of one output in a reply.
pub const PAGE_BYTES: usize = 16 * 1024;
const PAGE_LINES: usize = 400;
/// The most bytes of all outputs in a reply.
pub const REPLY_BYTES: usize = 64 * 1024;

/// The start of `text` that fits in one page.
pub fn page(text: &str) -> &str {
    let text = text::head(text, PAGE_BYTES);
    let last_line_end = memchr::memchr_iter(b'\n', text.as_bytes()).nth(PAGE_LINES - 1);
    last_line_end.map_or(text, |end| &text[..=end])
}

/// How many bytes each of the outputs in one reply may show.
pub fn shares(lengths: &[usize]) -> Vec<usize> {
    let pages: Vec<_> = lengths
        .iter()
        .map(|length| PAGE_BYTES.min(*length))
        .collect();
    text::shares(&pages, REPLY_BYTES)
}

/// Cuts the outputs of one reply to their [`shares`].
pub fn share_out(outputs: Vec<&mut String>) {
    let shares = shares(&Vec::from_iter(outputs.iter().map(|text| text.len())));
    for (text, share) in outputs.into_iter().zip(shares) {
        text.truncate(text.floor_char_boundary(share));
    }
}

/// What items lose when they do not fit, one group after the other. What says how a subagent
/// ended, what it left behind and where to read on is in none, and `inspect` has the rest.
const DETAILS: [&[&str]; 5] = [
    &[
        "archiveDir",
        "artifactsDir",
        "tools",
        "skills",
        "history",
        "lastTools",
    ],
    &[
        "activity",
        "subtreeUsage",
        "steering",
        "latestText",
        "descendants",
    ],
    &["task", "prompt", "description", "model", "thinking", "cwd"],
    &["label", "agent", "role", "initiatedBy", "actionHints"],
    &["failure", "error", "undelivered"],
];
/// Outputs are cut to this many bytes before anything else goes.
const LEAST_OUTPUT: usize = 64;

/// Shrinks a reply of either tool to `max_bytes` of JSON: first its outputs, which can be paged,
/// then the details of its items, and last their number.
pub fn fit(reply: &mut Value, max_bytes: usize) {
    let fits = |reply: &Value| reply.to_string().len() <= max_bytes;
    let cut = |reply: &Value, output_bytes| {
        let mut reply = reply.clone();
        objects(&mut reply).for_each(|item| cut_outputs(item, output_bytes));
        reply
    };
    if fits(reply) {
        return;
    }
    for details in DETAILS {
        if fits(&cut(reply, LEAST_OUTPUT)) {
            break;
        }
        objects(reply).for_each(|item| item.retain(|key, _| !details.contains(&key.as_str())));
    }
    let sizes = Vec::from_iter((LEAST_OUTPUT..=PAGE_BYTES).step_by(LEAST_OUTPUT));
    let fitting = sizes.partition_point(|&bytes| fits(&cut(reply, bytes)));
    *reply = cut(reply, sizes[fitting.saturating_sub(1)]);

    let all = objects(reply).count();
    let mut kept = all;
    while !fits(reply) && kept > 0 {
        kept = kept * 7 / 8;
        if let Some(items) = items(reply) {
            items.truncate(kept);
            items.push(serde_json::json!({"omitted": all - kept}));
        }
    }
}

fn items(reply: &mut Value) -> Option<&mut Vec<Value>> {
    match reply {
        Value::Array(items) => Some(items),
        reply => reply.get_mut("results")?.as_array_mut(),
    }
}

fn objects(reply: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    items(reply)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
}

fn cut_outputs(item: &mut Map<String, Value>, max_bytes: usize) {
    let offset = item.get("offset").and_then(Value::as_u64).unwrap_or(0);
    for key in ["output", "text"] {
        if let Some(Value::String(text)) = item
            .get_mut(key)
            .filter(|v| v.as_str().is_some_and(|t| t.len() > max_bytes))
        {
            text.truncate(text.floor_char_boundary(max_bytes));
            let next = offset + text.len() as u64;
            item.insert("nextOffset".into(), next.into());
        }
    }
    if let Some(Value::Object(page)) = item.get_mut("result") {
        cut_outputs(page, max_bytes);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn short_outputs_leave_their_share_to_long_ones() {
        assert_eq!(shares(&[10, 100_000]), [10, PAGE_BYTES]);
        let crowded = shares(&[100_000, 1536, 100_000, 100_000, 100_000, 100_000]);
        assert_eq!(crowded, [12_800, 1536, 12_800, 12_800, 12_800, 12_800]);
    }

    #[test]
    fn details_go_by_degrees_and_leave_their_room_to_outputs() {
        let item = json!({"task": "t", "archiveDir": "/".repeat(1200), "error": "e", "output": "o".repeat(5000)});
        let mut reply = json!(vec![item; 18]);
        fit(&mut reply, 20_000);
        let shown =
            json!({"task": "t", "error": "e", "output": "o".repeat(1024), "nextOffset": 1024});
        assert_eq!(reply, json!(vec![shown; 18]));
    }

    #[test]
    fn long_failures_go_before_any_item_does() {
        let item = json!({"status": "failed", "failure": "f".repeat(600)});
        let mut reply = json!(vec![item; 44]);
        fit(&mut reply, 20_000);
        assert_eq!(reply, json!(vec![json!({"status": "failed"}); 44]));
    }

    #[test]
    fn a_reply_fits_whatever_it_holds() {
        let item = json!({"ok": true, "label": "x".repeat(100), "output": "\u{1}é".repeat(5000)});
        for count in [1, 8, 100, 2000] {
            let mut reply = json!({"action": "join", "results": vec![item.clone(); count]});
            fit(&mut reply, 20_000);
            assert!(reply.to_string().len() <= 20_000);
            let first = &reply["results"][0];
            assert_eq!(first["nextOffset"], first["output"].as_str().unwrap().len());
        }
    }
}
