//! The JSON of the delegation tools: reading calls and shaping replies.

pub mod ask;
pub mod delegate;
mod fields;
pub mod flat;
pub mod full;
mod size;

pub use fields::{Target, is_filler};
pub use size::{PAGE_BYTES, REPLY_BYTES, fit, page, share_out, shares};

use serde_json::{Map, Value};

/// The arguments that a model wrote.
pub fn json(arguments: &str) -> super::Result<Value> {
    serde_json::from_str(arguments)
        .map_err(|error| fields::invalid(format!("the arguments are not JSON: {error}")))
}

/// An object of the pairs whose value is not `null`.
fn present<const N: usize>(pairs: [(&str, Value); N]) -> Map<String, Value> {
    let pairs = pairs.into_iter().filter(|(_, value)| !value.is_null());
    pairs.map(|(key, value)| (key.into(), value)).collect()
}

/// `null` for an empty list, so that [`present`] leaves it out.
fn unless_empty<T: serde::Serialize>(items: &[T]) -> Value {
    serde_json::json!(Some(items).filter(|items| !items.is_empty()))
}

/// The start of each undelivered message: 32 whole ones could be 32 MiB.
fn undelivered(info: &super::Info) -> Value {
    let starts = info
        .undelivered
        .iter()
        .map(|text| super::text::head(text, 200));
    unless_empty(&starts.collect::<Vec<_>>())
}

/// The question that a steer for this subagent would answer.
fn question(info: &super::Info) -> Value {
    serde_json::json!(info.question.as_deref().map(super::notes::question_text))
}

/// Where the output goes on after the `shown` bytes of it, unless that is its end.
fn next_offset(info: &super::Info, shown: usize) -> Value {
    serde_json::json!(Some(shown).filter(|shown| *shown < info.output_bytes))
}

/// One page of an output.
fn result_page(info: &super::Info, offset: usize, text: &str) -> Map<String, Value> {
    present([
        ("text", text.into()),
        ("offset", offset.into()),
        ("nextOffset", next_offset(info, offset + text.len())),
        ("totalBytes", info.output_bytes.into()),
    ])
}
