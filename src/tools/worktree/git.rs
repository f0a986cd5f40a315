//! Running git, with no say for the project's files and no keys.

use std::{
    collections::BTreeMap,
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
    /// Settings that take the place of the repository's own.
    pub overrides: Vec<(String, String)>,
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
        // Not `-c`, which cannot set a key that has `=` in it.
        git.env("GIT_CONFIG_COUNT", self.overrides.len().to_string());
        for (index, (key, value)) in self.overrides.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{index}"), key);
            git.env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        // Fetching a missing object would run the repository's transport command.
        git.env("GIT_ALLOW_PROTOCOL", "none");
        git.env("GIT_TERMINAL_PROMPT", "0");
        git
    }

    /// Leaves only the filters that the user has set up for all repositories, such as Git LFS. A
    /// project that came as an archive can bring a `.git/config` with commands of its own.
    pub(super) fn without_local_filters(mut self, repository: &Path) -> Result<Self, String> {
        let list = ["config", "--list", "--show-scope", "--null"];
        let listed = self.run(self.at(repository).args(list))?.stdout;
        let listed = String::from_utf8(listed).map_err(|_| "git's settings are not UTF-8")?;
        let (mut fields, mut users) = (listed.split('\0'), BTreeMap::new());
        while let Some((scope, setting)) = fields.next().zip(fields.next()) {
            let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
            if ["system", "global"].contains(&scope) {
                users.insert(key, value);
            } else if key.starts_with("filter.") {
                let value = users.get(key).copied().unwrap_or_default();
                self.overrides.push((key.into(), value.into()));
            }
        }
        Ok(self)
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
