//! `subagent agents`: the definitions and their problems.

use std::process::ExitCode;

use serde_json::json;
use subagent::config::Config;

use crate::{cli::Common, setup, show};

pub async fn main(common: &Common, as_json: bool) -> anyhow::Result<ExitCode> {
    let definitions = Config::load(setup::sources(common)?.0)?.current().await;
    let agents: Vec<_> = definitions.agents.values().collect();
    if as_json {
        show::print_json(&json!({"agents": agents, "problems": definitions.problems}))?;
        return Ok(ExitCode::SUCCESS);
    }
    for agent in agents {
        let list = |items: &[String]| Some(items.join(", ")).filter(|list| !list.is_empty());
        show::print(format_args!(
            "{} ({})",
            show::one_line(&agent.name, 100),
            agent.source
        ))?;
        show::print(format_args!(
            "  {}",
            show::one_line(&agent.description, 300)
        ))?;
        let facts = [
            ("tools", list(&agent.tools).or(Some("none".into()))),
            ("model", agent.model.clone()),
            ("thinking", agent.thinking.map(|level| level.to_string())),
            ("skills", list(&agent.skills)),
            ("context", agent.fork.then(|| "fork".into())),
            (
                "strategy",
                Some(serde_json::json!(agent.strategy).to_string()).filter(|it| it != "{}"),
            ),
            (
                "may spawn",
                agent
                    .agents
                    .as_ref()
                    .map(|names| list(names).unwrap_or("nobody".into())),
            ),
        ];
        for (name, value) in facts
            .iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)))
        {
            show::print(format_args!("  {name}: {}", show::one_line(value, 300)))?;
        }
        show::print("")?;
    }
    for problem in &definitions.problems {
        show::print(format_args!("problem: {problem}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
