//! `find`: the paths that match a glob.

use std::fs;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    checks::{failed, path_or_cwd},
    walk::Walk,
};
use crate::tools::{Tool, ToolContext, ToolError, output, tool_fn};

const DESCRIPTION: &str = "Find files and directories by glob, in path order. \
    Skips what .gitignore excludes.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// For names at any depth (*.rs), or for paths (src/**/*.rs)
    pattern: String,
    /// Directory to search (default: the working directory)
    path: Option<String>,
    /// Most results (default 1000)
    limit: Option<usize>,
}

pub(super) fn tool() -> impl Tool {
    tool_fn("find", DESCRIPTION, |cx, args: Arguments| async move {
        cx.blocking(move |cx| {
            let path = path_or_cwd(&args.path);
            find(cx, path, &args).map_err(|error| failed("search", path, error))
        })
        .await
    })
}

fn find(cx: &ToolContext, path: &str, args: &Arguments) -> Result<String, ToolError> {
    if args.pattern.is_empty() {
        return Err("pattern is empty; * matches everything".into());
    }
    let root = cx.readable(path)?;
    if !fs::metadata(&root)?.is_dir() {
        return Err("it is not a directory".into());
    }
    let walk = Walk::new(cx, root);
    let glob = walk.glob(&args.pattern)?;
    let only_directories = args.pattern.ends_with('/');
    let limit = output::limit_or(args.limit, 1000);
    let paths = walk.collect(limit, || {
        |entry| {
            let is_directory = entry.file_type().is_some_and(|kind| kind.is_dir());
            if entry.depth() == 0 || (only_directories && !is_directory) || !glob(entry.path()) {
                return Vec::new();
            }
            vec![walk.name(entry.path()) + if is_directory { "/" } else { "" }]
        }
    })?;
    Ok(output::list(
        &paths,
        limit,
        "matches",
        "narrow pattern or path",
    ))
}
