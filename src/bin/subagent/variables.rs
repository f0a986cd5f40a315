//! The environment variables that say where the archive is, and how long it keeps runs.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use subagent::{Retention, config};

/// The value of a variable, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn storage() -> Result<PathBuf> {
    let folder = variable("PI_SUBAGENT_STORAGE_DIR").unwrap_or("~/.pi/subagents".into());
    let folder = config::expand_home(&folder, variable);
    ensure!(
        !folder.starts_with("~"),
        "HOME is not set: set it, or PI_SUBAGENT_STORAGE_DIR"
    );
    Ok(folder)
}

pub fn retention() -> Result<Retention> {
    let limit = |name, default: f64| {
        let text = variable(name).unwrap_or(default.to_string());
        let number = text
            .trim()
            .parse()
            .ok()
            .filter(|number: &f64| (0.0..1e12).contains(number));
        let number = number
            .with_context(|| format!("{name} must be a number, or 0 for never, not {text:?}"))?;
        anyhow::Ok(Some(number).filter(|number| *number > 0.0))
    };
    Ok(Retention {
        max_age: limit("PI_SUBAGENT_RETENTION_DAYS", 30.0)?
            .map(|days| Duration::from_secs_f64(days * 86_400.0)),
        max_bytes: limit("PI_SUBAGENT_MAX_STORAGE_MB", 1024.0)?
            .map(|mib| (mib * 1_048_576.0) as u64),
    })
}
