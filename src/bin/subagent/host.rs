//! From flags, variables and files to an open session.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use subagent::{
    Archive, BUILT_IN_TOOLS, READ_ONLY_TOOLS, Retention, Session, Supervisor, SupervisorBuilder,
    config::{self, Config, Sources},
    models::Models,
    tools::McpServers,
};

use crate::{cli::Common, logging, show};

/// What is granted where `--tools` does not say.
#[derive(Clone, Copy)]
pub enum DefaultGrant {
    AllButBash,
    ReadOnly,
}

/// Everything that a command needs to start, resolved once.
pub struct Setup {
    pub builder: SupervisorBuilder,
    pub config: Config,
    pub grant: Vec<String>,
    pub workspace: PathBuf,
    log: Option<logging::Guard>,
}

/// A supervisor with its one session.
pub struct Host {
    pub supervisor: Supervisor,
    pub session: Session,
    pub config: Config,
    /// Whether the session outlives the process.
    pub archived: bool,
    pub _log: Option<logging::Guard>,
}

fn variable(name: &str) -> Option<String> {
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
    let recorded = reopened.and_then(|id| {
        Some(
            Archive::new(storage().ok()?)
                .session(id)
                .ok()?
                .workspace()?
                .to_owned(),
        )
    });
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
    let mut models = Models::discover(&folder, variable)?;
    if let Some(name) = &common.model {
        let definitions = config.current().await;
        let name = definitions.settings.model_aliases.get(name).unwrap_or(name);
        match models.clone().with_default(name) {
            Ok(with_default) => models = with_default,
            Err(error) if models.default_model().is_some() => bail!(
                "--model: {error}\nA provider is there only if its key is set; see `subagent --help`."
            ),
            Err(error) => bail!("--model: {error}\n{}", no_model(&folder)),
        }
    }
    ensure!(models.default_model().is_some(), no_model(&folder));
    Ok(models)
}

fn no_model(agent_folder: &std::path::Path) -> String {
    format!(
        "no model is configured. Do one of these:
  - set ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY or OPENROUTER_API_KEY
  - set OPENAI_BASE_URL (and OPENAI_MODEL) for a server that speaks OpenAI's API
  - describe a provider in {}
`subagent demo` needs none of them.",
        agent_folder.join("models.json").display()
    )
}

pub fn warn_of_withheld_tools(info: &subagent::Info) {
    if !info.setup.withheld_tools.is_empty() {
        let tools = info.setup.withheld_tools.join(", ");
        show::note(format_args!(
            "warning: {} goes without {tools}, which --tools does not grant",
            info.id
        ));
    }
}

impl Setup {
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

    /// Opens the session. Nothing runs until the caller starts or continues it.
    pub async fn open(self, common: &Common) -> Result<Host> {
        let supervisor = self.builder.start().await?;
        let session = match &common.session {
            Some(id) => supervisor.session(id.as_str()).await?,
            None => supervisor.new_session().await?,
        };
        Ok(Host {
            supervisor,
            session,
            config: self.config,
            archived: !common.no_session,
            _log: self.log,
        })
    }
}

impl Host {
    /// Opens the session for a command that writes to stderr, says which it is and what is wrong
    /// with any agent file.
    pub async fn open(common: &Common, default: DefaultGrant) -> Result<Self> {
        let host = Setup::resolve(common, default).await?.open(common).await?;
        for problem in &host.config.current().await.problems {
            show::note(format_args!("warning: {problem}"));
        }
        if host.archived {
            show::note(format_args!("session {}", host.session.id()));
        }
        Ok(host)
    }

    /// Applies `--continue` to the subagents, and gives the ids of the top-level ones that go on.
    pub async fn carry_on(&self, common: &Common) -> Result<Vec<subagent::SubagentId>> {
        let mut top_level = Vec::new();
        if common.carry_on {
            for continued in self.session.continue_interrupted().await? {
                match continued {
                    Ok(info) => {
                        warn_of_withheld_tools(&info);
                        top_level.extend((info.depth == 1).then_some(info.id));
                    }
                    Err(error) => show::note(format_args!("warning: {error}")),
                }
            }
        }
        Ok(top_level)
    }
}
