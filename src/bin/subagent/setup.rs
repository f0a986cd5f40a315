//! From flags, variables and files to a configured supervisor.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use subagent::{
    Action, Archive, BUILT_IN_TOOLS, Bound, READ_ONLY_TOOLS, Supervisor, SupervisorBuilder,
    Verdict,
    config::{self, Config, Sources},
    models::Models,
    tools::McpServers,
};

use crate::{
    cli::Common,
    logging, show,
    variables::{retention, storage, variable},
};

/// What is granted where `--tools` does not say.
#[derive(Clone, Copy)]
pub enum DefaultGrant {
    AllButBash,
    ReadOnly,
}

/// Everything that a command needs to start, resolved once.
pub struct Startup {
    pub builder: SupervisorBuilder,
    pub config: Config,
    pub grant: Vec<String>,
    pub workspace: PathBuf,
    pub log: Option<logging::Guard>,
}

impl Startup {
    pub async fn resolve(common: &Common, default: DefaultGrant) -> Result<Self> {
        ensure!(
            !common.carry_on || common.session.is_some(),
            "--continue needs --session ID; `subagent sessions` lists them"
        );
        let (sources, workspace) = sources(common)?;
        let config = Config::watch(sources)?;
        let mut builder = Supervisor::builder().models(models(common, &config).await?);
        builder = builder.config(config.clone()).workspace(&workspace);
        builder = common
            .allow_path
            .iter()
            .fold(builder, SupervisorBuilder::allow_path);
        builder = builder.lift(lifted(common));
        if let Some(thinking) = common.thinking {
            builder = builder.thinking(thinking);
        }

        let mcp_file =
            config::agent_folder(variable).map(|folder| folder.join("subagent/mcp.json"));
        let servers = mcp_file
            .map(McpServers::load)
            .transpose()?
            .unwrap_or_default()
            .sources();
        let grant = grant(
            common,
            default,
            servers
                .iter()
                .map(|server| format!("{}*", server.prefix()))
                .collect(),
        );
        builder = servers
            .into_iter()
            .fold(builder, SupervisorBuilder::tool_source)
            .grant_only(&grant);

        let mut log = None;
        if !common.no_session {
            let storage = storage()?;
            builder = builder.archive(&storage).retention(retention()?);
            log = logging::start(&storage);
        }
        Ok(Self {
            builder,
            config,
            grant,
            workspace,
            log,
        })
    }
}

/// Grants `tools`, and has each of their calls wait for an approval with this question.
pub fn ask_before(
    builder: SupervisorBuilder,
    tools: Vec<String>,
    question: &'static str,
) -> SupervisorBuilder {
    let is_listed = |tool: &str, name: &str| {
        tool.strip_suffix('*')
            .map_or(tool == name, |it| name.starts_with(it))
    };
    builder.attended().grant(&tools).policy(move |_, action| {
        std::future::ready(match action {
            Action::Tool { name, .. } if tools.iter().any(|it| is_listed(it, &name)) => {
                Verdict::Ask(question.into())
            }
            _ => Verdict::Allow,
        })
    })
}

/// Continued work has at most what it had, except where a flag says what it is to have.
fn lifted(common: &Common) -> impl Iterator<Item = Bound> {
    let is_set =
        |key: &str| (common.set.iter()).any(|(set, _)| set.strip_prefix("runtime.") == Some(key));
    let given = [
        (Bound::Tools, common.tools.is_some()),
        (Bound::Model, common.model.is_some()),
        (Bound::Workspace, common.cwd.is_some()),
        (Bound::Paths, !common.allow_path.is_empty()),
        (Bound::MaxDepth, is_set("maxDepth")),
        (Bound::TimeoutMs, is_set("timeoutMs")),
        (Bound::MaxTurns, is_set("maxTurns")),
        (Bound::MaxRequests, is_set("maxRequests")),
        (Bound::MaxTokens, is_set("maxTokens")),
        (Bound::MaxCostUsd, is_set("maxCostUsd")),
    ];
    given
        .into_iter()
        .filter_map(|(bound, is_given)| is_given.then_some(bound))
}

/// Interrupted work goes on in the folder that it began in, unless `--cwd` names another.
fn workspace(common: &Common) -> Result<PathBuf> {
    let folder = common.cwd.clone().unwrap_or(".".into());
    let here = folder
        .canonicalize()
        .with_context(|| format!("the workspace {}", folder.display()))?;
    let reopened = common
        .session
        .as_ref()
        .filter(|_| common.cwd.is_none() && !common.no_session);
    let recorded = reopened.and_then(|id| Archive::new(storage().ok()?).workspace(id).ok()?);
    match recorded.filter(|recorded| *recorded != here) {
        Some(recorded) if common.carry_on => {
            ensure!(
                recorded.is_dir(),
                "the session worked in {}, which is gone: say where with --cwd",
                recorded.display()
            );
            show::note(format_args!("continuing in {}", recorded.display()));
            return Ok(recorded);
        }
        Some(recorded) => show::note(format_args!(
            "warning: the session last worked in {}",
            recorded.display()
        )),
        None => {}
    }
    Ok(here)
}

/// The places to read agents, skills and settings from, and the workspace.
pub fn sources(common: &Common) -> Result<(Sources, PathBuf)> {
    let workspace = workspace(common)?;
    let mut sources = Sources::default();
    if let Some(folder) = config::agent_folder(variable) {
        sources = sources.agent_folder(folder);
    }
    if !common.no_project {
        sources = sources.project(&workspace);
    }
    sources = common.agents.iter().fold(sources, Sources::agents);
    sources = common
        .set
        .iter()
        .fold(sources, |sources, (key, value)| sources.set(key, value));
    Ok((sources, workspace))
}

fn grant(common: &Common, default: DefaultGrant, mcp_families: Vec<String>) -> Vec<String> {
    let all = BUILT_IN_TOOLS
        .into_iter()
        .map(String::from)
        .chain(mcp_families);
    let Some(tools) = &common.tools else {
        return match default {
            DefaultGrant::AllButBash => all.filter(|tool| tool != "bash").collect(),
            DefaultGrant::ReadOnly => READ_ONLY_TOOLS.map(String::from).into(),
        };
    };
    let all: Vec<_> = all.collect();
    let named = tools.iter().flat_map(|tool| match tool.trim() {
        "all" | "*" => all.clone(),
        "none" | "" => Vec::new(),
        server if all.contains(&format!("{server}__*")) => vec![format!("{server}__*")],
        tool => vec![tool.into()],
    });
    named.collect()
}

async fn models(common: &Common, config: &Config) -> Result<Models> {
    let folder = config::agent_folder(variable).unwrap_or_default();
    let models = Models::discover(&folder, variable)?;
    let no_default = (models.default_model().err())
        .map(|why| format!("{why}\n--model chooses a model, and `subagent demo` needs none."));
    let Some(name) = &common.model else {
        return no_default.map_or(Ok(models), |why| Err(anyhow!(why)));
    };
    let definitions = config.current().await;
    let name = definitions.settings.model_aliases.get(name).unwrap_or(name);
    let hint = "A provider is there only if its key is set; see `subagent --help`.";
    let hint = no_default.as_deref().unwrap_or(hint);
    models
        .with_default(name)
        .map_err(|error| match hint.contains(&error.message) {
            true => anyhow!("--model: {error}"),
            false => anyhow!("--model: {error}\n{hint}"),
        })
}
