//! `edit`: exact replacements in a text file, which stays in the form that it was saved in.

use std::{io, sync::Arc};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    change::{Changes, Existing},
    checks::{failed, refuse_mask, require_text},
    form::Decoded,
    replace::{Edit, replace},
};
use crate::{
    protocol::text,
    tools::{Tool, ToolError, tool_fn},
};

const DESCRIPTION: &str = "Replace text in a file. Each oldText must match exactly one place in \
    the file as it was before this call, whitespace included, and must not overlap another. \
    All edits are made, or none.";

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
                .apply(&cx, path.clone(), move |cx, file| {
                    (edits.iter()).try_for_each(|edit| refuse_mask(cx, &edit.new_text))?;
                    edit(file, &edits)
                })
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

/// Gives the new content, and its lines at which the replacements start.
fn edit(file: Option<&Existing>, edits: &[Edit]) -> Result<(Vec<u8>, Vec<usize>), ToolError> {
    let file = file.ok_or(io::Error::from(rustix::io::Errno::NOENT))?;
    let decoded = Decoded::new(&file.bytes)?;
    require_text(&decoded.bytes)?;
    let mut texts = edits
        .iter()
        .flat_map(|edit| [&edit.old_text, &edit.new_text]);
    if texts
        .find(|text| !text.is_ascii())
        .is_some_and(|text| !decoded.can_hold(text))
    {
        return Err("it is not UTF-8, so oldText and newText may hold only ASCII".into());
    }
    let (edited, lines) = replace(&decoded.bytes, edits)?;
    if edited == *decoded.bytes {
        return Err("the edits change nothing".into());
    }
    Ok((decoded.encode(edited)?, lines))
}
