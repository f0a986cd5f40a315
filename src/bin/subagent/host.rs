//! The open session that a command works on.

use std::process::ExitCode;

use anyhow::Result;
use subagent::{Question, Session, Supervisor, Task, Thinking, config::Config};

use crate::{cli::Common, logging, setup::Startup, show};

/// A supervisor with its one session.
pub struct Host {
    pub supervisor: Supervisor,
    pub session: Session,
    pub config: Config,
    pub choice: Choice,
    /// Whether the session outlives the process.
    pub archived: bool,
    pub _log: Option<logging::Guard>,
}

/// What the flags say of the main agent. That counts for more than its file, or its last prompt.
#[derive(Clone, Default)]
pub struct Choice {
    model: Option<String>,
    thinking: Option<Thinking>,
}

impl Choice {
    pub fn apply(&self, task: Task) -> Task {
        let task = self.model.iter().fold(task, Task::model);
        self.thinking.into_iter().fold(task, Task::thinking)
    }
}

pub fn warn_of_withheld_tools(info: &subagent::Info) {
    if !info.setup.withheld_tools.is_empty() {
        let tools = info.setup.withheld_tools.join(", ");
        show::note(format_args!(
            "warning: {} goes without {tools}, which it is not granted (--tools)",
            info.id
        ));
    }
}

impl Host {
    /// Opens the session. Nothing runs until the caller starts or continues it.
    pub async fn start(setup: Startup, common: &Common) -> Result<Self> {
        let supervisor = setup.builder.start().await?;
        let session = match &common.session {
            Some(id) => supervisor.session(id.as_str()).await?,
            None => supervisor.new_session().await?,
        };
        Ok(Self {
            supervisor,
            session,
            config: setup.config,
            choice: Choice {
                model: common.model.clone(),
                thinking: common.thinking,
            },
            archived: !common.no_session,
            _log: setup.log,
        })
    }

    /// Opens the session for a command that writes to stderr, says which it is and what is wrong
    /// with any agent file.
    pub async fn open(common: &Common, setup: Startup) -> Result<Self> {
        let host = Self::start(setup, common).await?;
        for problem in &host.config.current().await.problems {
            show::note(format_args!("warning: {problem}"));
        }
        if host.archived {
            show::note(format_args!("session {}", host.session.id()));
        }
        Ok(host)
    }

    /// Shuts down after a command that ended with `code`, which is no success if the archive lacks
    /// the session's last changes.
    pub async fn shut_down(&self, code: Result<ExitCode>) -> Result<ExitCode> {
        let Err(error) = self.supervisor.try_shutdown().await else {
            return code;
        };
        show::note(format_args!(
            "the session's last changes were not archived: {error}"
        ));
        Ok(match code {
            Ok(code) if code != ExitCode::SUCCESS => code,
            _ => ExitCode::FAILURE,
        })
    }

    /// Refuses to continue work that waits for an answer which this command `cannot_give`.
    pub async fn refuse_if_waiting(
        &self,
        common: &Common,
        cannot_give: impl Fn(&Question) -> bool,
    ) -> Result<()> {
        let questions = self.session.questions().await?;
        if let Some(open) = questions
            .iter()
            .find(|it| common.carry_on && cannot_give(it))
        {
            let (id, question) = (self.session.id(), show::question(open));
            anyhow::bail!(
                "the session waits for an answer: {question}\nGive it in `subagent --session {id}`, or over `rpc`."
            );
        }
        Ok(())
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
