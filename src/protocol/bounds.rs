//! What work may use. It is on record, so that carrying work on never gives it more.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Code, Limits, Result, narrower};

/// One thing that continued work keeps as it had it, unless the host
/// [lifts](crate::SupervisorBuilder::lift) that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// The granted tools.
    Tools,
    /// The model, for the main agent and for work that had the default one. Lifting it gives those
    /// the session's default.
    Model,
    /// The workspace.
    Workspace,
    /// The allowed paths.
    Paths,
    /// Whether a [project's](crate::config::Sources::project) agents and context are trusted.
    Project,
    /// [`Limits::max_depth`].
    MaxDepth,
    /// [`Limits::timeout_ms`].
    TimeoutMs,
    /// [`Limits::max_turns`].
    MaxTurns,
    /// [`Limits::max_requests`].
    MaxRequests,
    /// [`Limits::max_tokens`].
    MaxTokens,
    /// [`Limits::max_cost_usd`].
    MaxCostUsd,
}

/// The tools, folders and limits of a session, or of work that was continued.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bounds {
    /// Names, and families that end in `*`.
    pub tools: Vec<String>,
    /// `None` in a snapshot, which names no folder of the machine that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folders: Option<Folders>,
    pub limits: Limits,
    /// No project's agent files are read.
    #[serde(
        default,
        skip_serializing_if = "std::ops::Not::not",
        rename = "noProject"
    )]
    pub no_project: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Folders {
    /// The workspace.
    pub root: Option<PathBuf>,
    /// The other paths that file tools may reach.
    pub paths: Vec<PathBuf>,
}

impl Bounds {
    /// What work that had these bounds gets in a session that has `now`: what both allow, except
    /// that it takes the `lifted` ones from `now`.
    pub fn continued(&self, now: &Self, lifted: &[Bound]) -> Result<Self> {
        let in_both = |had: &'_ String| {
            let narrower = now.tools.iter().filter_map(|now| narrower(had, now));
            Vec::from_iter(narrower.map(String::from))
        };
        if self.no_project && !now.no_project && !lifted.contains(&Bound::Project) {
            return Err(Code::InvalidRequest.with(
                "the work began without the project's agents and context: leave them out again \
                 (--no-project), or lift `Bound::Project`",
            ));
        }
        Ok(Self {
            no_project: now.no_project,
            tools: match lifted.contains(&Bound::Tools) {
                true => now.tools.clone(),
                false => self.tools.iter().flat_map(in_both).collect(),
            },
            folders: match (&self.folders, &now.folders) {
                (Some(had), Some(now)) => Some(had.continued(now, lifted)?),
                (_, now) => now.clone(),
            },
            limits: now.limits.within(&self.limits, lifted),
        })
    }

    pub fn without_folders(&self) -> Self {
        Self {
            folders: None,
            ..self.clone()
        }
    }
}

impl Folders {
    fn continued(&self, now: &Self, lifted: &[Bound]) -> Result<Self> {
        let granted = || now.root.iter().chain(&now.paths);
        let root = match &self.root {
            _ if now.root.is_none() || lifted.contains(&Bound::Workspace) => now.root.clone(),
            Some(had) if !granted().any(|now| had.starts_with(now)) => {
                return Err(Code::InvalidRequest.with(format!(
                    "the work began in {}, which the session cannot reach now: open it there, or \
                     lift `Bound::Workspace` (--cwd) to move the work",
                    had.display()
                )));
            }
            had => had.clone(),
        };
        let in_both = |had: &PathBuf| Vec::from_iter(granted().filter_map(|now| inner(had, now)));
        let paths = match lifted.contains(&Bound::Paths) {
            true => now.paths.clone(),
            false => self.paths.iter().flat_map(in_both).collect(),
        };
        Ok(Self { root, paths })
    }
}

/// Of two paths, the one that lies within the other.
fn inner(a: &Path, b: &Path) -> Option<PathBuf> {
    (a.starts_with(b).then_some(a))
        .or(b.starts_with(a).then_some(b))
        .map(Into::into)
}

impl Limits {
    /// These limits, with those on one piece of work no higher than in `ceiling` unless `lifted`.
    pub(crate) fn within(&self, ceiling: &Self, lifted: &[Bound]) -> Self {
        let of = |bound| {
            if lifted.contains(&bound) {
                self
            } else {
                ceiling
            }
        };
        let tokens = self
            .max_tokens
            .into_iter()
            .chain(of(Bound::MaxTokens).max_tokens);
        let dollars = self
            .max_cost_usd
            .into_iter()
            .chain(of(Bound::MaxCostUsd).max_cost_usd);
        Self {
            max_depth: self.max_depth.min(of(Bound::MaxDepth).max_depth),
            timeout_ms: self.timeout_ms.min(of(Bound::TimeoutMs).timeout_ms),
            max_turns: self.max_turns.min(of(Bound::MaxTurns).max_turns),
            max_requests: self.max_requests.min(of(Bound::MaxRequests).max_requests),
            max_tokens: tokens.min(),
            max_cost_usd: dollars.reduce(f64::min),
            ..*self
        }
    }
}
