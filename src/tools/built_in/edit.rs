//! `edit`: exact replacements in a text file, which stays in the form that it was saved in.

use std::{io::Read, path::Path, sync::Arc};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    change::{Changes, save},
    failed,
    replace::{Edit, replace},
    require_file, require_text,
};
use crate::{
    protocol::text,
    tools::{Tool, ToolError, reach, tool_fn},
};

const DESCRIPTION: &str = "Replace text in a file. Each oldText must match exactly one place in \
    the file as it was before this call, whitespace included, and must not overlap another. \
    All edits are made, or none.";

/// The whole file is held in memory.
const MAX_MIB: u64 = 16;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    edits: Vec<Edit>,
}

pub(super) fn tool(changes: Arc<Changes>) -> impl Tool {
    tool_fn("edit", DESCRIPTION, move |cx, Arguments { path, edits }| {
        let changes = changes.clone();
        async move {
            let lines = changes
                .apply(&cx, path.clone(), move |file| edit(file, &edits))
                .await
                .map_err(|error| failed("edit", &path, error))?;
            let plural = if lines.len() == 1 { "" } else { "s" };
            Ok(format!(
                "Edited {path} at line{plural} {}.",
                text::some_of(lines)
            ))
        }
    })
}

/// Returns the lines of the new file at which the replacements start.
fn edit(path: &Path, edits: &[Edit]) -> Result<Vec<usize>, ToolError> {
    let file = reach::open_resolved(path)?;
    let metadata = file.metadata()?;
    require_file(&metadata)?;
    if metadata.len() > MAX_MIB << 20 {
        return Err(format!("it is larger than {MAX_MIB} MiB").into());
    }
    let mut bytes = Vec::new();
    (&file).read_to_end(&mut bytes)?;

    let (edited, lines) = match &bytes[..] {
        [0xFF, 0xFE, ..] => edit_utf16(&bytes, edits, u16::from_le_bytes, u16::to_le_bytes)?,
        [0xFE, 0xFF, ..] => edit_utf16(&bytes, edits, u16::from_be_bytes, u16::to_be_bytes)?,
        _ => edit_bytes(&bytes, edits)?,
    };
    if edited == bytes {
        return Err("the edits change nothing".into());
    }
    save(path, &edited)?;
    Ok(lines)
}

/// Edits UTF-8, or the ASCII parts of a file whose encoding is unknown.
fn edit_bytes(bytes: &[u8], edits: &[Edit]) -> Result<(Vec<u8>, Vec<usize>), ToolError> {
    require_text(bytes)?;
    let is_ascii = |edit: &Edit| edit.old_text.is_ascii() && edit.new_text.is_ascii();
    if !edits.iter().all(is_ascii) && str::from_utf8(bytes).is_err() {
        return Err("it is not UTF-8, so oldText and newText may hold only ASCII".into());
    }
    Ok(replace(bytes, edits)?)
}

fn edit_utf16(
    bytes: &[u8],
    edits: &[Edit],
    decode: fn([u8; 2]) -> u16,
    encode: fn(u16) -> [u8; 2],
) -> Result<(Vec<u8>, Vec<usize>), ToolError> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(decode)).collect();
    let (Ok(text), []) = (text, odd) else {
        return Err("it starts as UTF-16 but is not valid UTF-16".into());
    };
    let (edited, lines) = edit_bytes(text.as_bytes(), edits)?;
    let edited = str::from_utf8(&edited)?.encode_utf16().flat_map(encode);
    Ok((edited.collect(), lines))
}
