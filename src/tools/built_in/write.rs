//! `write`: a whole file.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    change::{Changes, save},
    failed,
};
use crate::tools::{Tool, tool_fn};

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
                let bytes = content.len();
                changes
                    .apply(&cx, path.clone(), move |file| {
                        Ok(save(file, content.as_bytes())?)
                    })
                    .await
                    .map_err(|error| failed("write", &path, error))?;
                Ok(format!("Wrote {bytes} bytes to {path}."))
            }
        },
    )
}
