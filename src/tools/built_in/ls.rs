//! `ls`: the entries of one directory.

use std::{collections::BinaryHeap, fs};

use schemars::JsonSchema;
use serde::Deserialize;

use super::checks::{failed, path_or_cwd};
use crate::tools::{Tool, ToolContext, ToolError, output, tool_fn};

const DESCRIPTION: &str = "List a directory in name order, hidden entries included. \
    Directories end in /.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// Default: the working directory
    path: Option<String>,
    /// Most entries (default 500)
    limit: Option<usize>,
}

pub(super) fn tool() -> impl Tool {
    tool_fn("ls", DESCRIPTION, |cx, args: Arguments| async move {
        cx.blocking(move |cx| {
            let path = path_or_cwd(&args.path);
            ls(cx, path, output::limit_or(args.limit, 500)).map_err(|e| failed("list", path, e))
        })
        .await
    })
}

fn ls(cx: &ToolContext, path: &str, limit: usize) -> Result<String, ToolError> {
    let directory = cx.readable(path)?;
    let mut first = BinaryHeap::new();
    for entry in fs::read_dir(&directory)? {
        cx.check_cancelled()?;
        let entry = entry?;
        let is_directory = entry.file_type().is_ok_and(|kind| {
            let leads_to_one = || cx.readable(entry.path()).is_ok_and(|real| real.is_dir());
            kind.is_dir() || (kind.is_symlink() && leads_to_one())
        });
        first.push((entry.file_name(), if is_directory { "/" } else { "" }));
        if first.len() > limit + 1 {
            first.pop();
        }
    }
    let entries = first.into_sorted_vec().into_iter();
    let entries: Vec<_> = entries
        .map(|(name, slash)| format!("{}{slash}", name.display()))
        .collect();
    Ok(output::list(
        &entries,
        limit,
        "entries",
        "use find with a pattern",
    ))
}
