//! What a builder gathers.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use super::{guardrail::Guardrail, policy::Policy, toolbox::Toolbox};
use crate::{
    config::Config,
    models::Models,
    protocol::{Agent, Bound, Limits, RestartPolicy, Result, Returns, Thinking},
    tools::Values,
};

/// A supervisor's options, which each of its sessions begins with and may change.
#[derive(Clone, Default)]
pub struct Options {
    pub models: Models,
    /// They go before those of the settings.
    pub model_aliases: BTreeMap<String, String>,
    pub thinking: Option<Thinking>,
    pub toolbox: Toolbox,
    pub agents: BTreeMap<String, Arc<Agent>>,
    /// The agents whose body is the host's own, each with its signature if that is a function.
    pub bodies: BTreeMap<String, Option<Signature>>,
    pub lacks_built_in_agents: bool,
    pub is_attended: bool,
    pub config: Config,
    /// Without these, those of the settings in `config` apply.
    pub limits: Option<Limits>,
    pub workspace: Option<PathBuf>,
    pub allowed_paths: Vec<PathBuf>,
    pub values: Values,
    pub policies: Vec<Policy>,
    pub guardrails: Vec<Guardrail>,
    pub lifted: Vec<Bound>,
    /// How long a key outlives its record, unless that is the default.
    pub key_lifetime: Option<Duration>,
    pub restart: RestartPolicy,
}

/// What a function takes and gives.
#[derive(Clone, Copy)]
pub struct Signature {
    /// Says why a prompt is not its input.
    pub check: fn(&str) -> Result<(), String>,
    /// Whether two prompts are the same input.
    pub is_same: fn(&str, &str) -> bool,
    pub returns: Returns,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        self.limits.as_ref().map(Limits::check).transpose()?;
        self.toolbox.check()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("models", &self.models)
            .field("agents", &self.agents.keys())
            .field("grant", &self.toolbox.grant)
            .field("workspace", &self.workspace)
            .field("allowed_paths", &self.allowed_paths)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
