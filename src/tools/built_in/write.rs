//! `write`: a whole file.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    change::{Changes, Existing},
    checks::{failed, refuse_mask, require_text},
    form::Decoded,
    replace::replace_all,
};
use crate::tools::{Tool, ToolContext, ToolError, tool_fn};

const DESCRIPTION: &str = "Create a file or replace all of its content, making any missing \
    folders. To change part of a file, use edit.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    content: String,
}

pub(super) fn tool(changes: Arc<Changes>) -> impl Tool {
    tool_fn(
        "write",
        DESCRIPTION,
        move |cx, Arguments { path, content }| {
            let changes = changes.clone();
            async move {
                let bytes = changes
                    .apply(&cx, path.clone(), move |cx, file| {
                        let content = in_form_of(cx, file, content)?;
                        let bytes = content.len();
                        Ok((content, bytes))
                    })
                    .await
                    .map_err(|error| failed("write", &path, error))?;
                Ok(format!("Wrote {bytes} bytes to {path}."))
            }
        },
    )
}

/// `content` with the encoding, byte order mark and line ends of the file that it replaces, which
/// `read` does not show.
fn in_form_of(
    cx: &ToolContext,
    file: Option<&Existing>,
    content: String,
) -> Result<Vec<u8>, ToolError> {
    refuse_mask(cx, &content)?;
    let Some(file) = file else {
        return Ok(content.into());
    };
    if file.is_stale {
        return Err("it has changed since you read it. Read all of it again, or use edit".into());
    }
    let Some(old) = Decoded::new(&file.bytes)
        .ok()
        .filter(|it| require_text(&it.bytes).is_ok())
    else {
        return Ok(content.into());
    };
    if !old.can_hold(&content) {
        Err("it is not UTF-8, so only ASCII can be written. Use edit, which keeps the rest".into())
    } else {
        old.encode(replace_all(&old.bytes, &content))
    }
}
