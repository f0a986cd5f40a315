//! Running git, with no say for the project's files and no keys.

use std::{
    ffi::OsString,
    io::ErrorKind,
    path::Path,
    process::{Command, Output},
    sync::Arc,
};

use crate::{protocol::text::head, tools::Processes};

/// The most that a summary or an error may take.
pub(super) const MAX_TEXT_BYTES: usize = 1500;

/// Variables that would point git at another repository, as they do under a git hook.
const REDIRECTS: [&str; 5] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
];

/// Runs git as some of `processes`, so that whoever owns those can stop it.
#[derive(Clone, Default)]
pub(crate) struct Git {
    pub processes: Arc<Processes>,
    /// The variables that hold keys.
    pub hidden: Vec<OsString>,
}

impl Git {
    pub(super) fn at(&self, dir: &Path) -> Command {
        let mut git = Command::new("git");
        git.arg("-C").arg(dir);
        // Hooks would run the repository's code with no grant; the two shortcuts can hide a change.
        for setting in [
            "core.hooksPath=/dev/null",
            "core.fsmonitor=false",
            "core.ignoreStat=false",
            "core.quotePath=false",
            "safe.bareRepository=explicit",
        ] {
            git.args(["-c", setting]);
        }
        for name in REDIRECTS
            .iter()
            .map(OsString::from)
            .chain(self.hidden.clone())
        {
            git.env_remove(name);
        }
        git.env("GIT_TERMINAL_PROMPT", "0");
        git
    }

    /// The output of a command that succeeded, less its last line end. Blocks.
    pub(super) fn run(&self, command: &mut Command) -> Result<Output, String> {
        let mut output = self
            .processes
            .output(command)
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => "the git program is not installed, or not on PATH".into(),
                _ => format!("cannot run git: {error}"),
            })?;
        if !output.status.success() {
            return Err(complaint(&output));
        }
        output.stdout.pop_if(|byte| *byte == b'\n');
        Ok(output)
    }
}

pub(super) fn complaint(output: &Output) -> String {
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" => format!("git ended with {}", output.status),
        text => head(text, MAX_TEXT_BYTES).into(),
    }
}
