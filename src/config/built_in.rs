//! The agents that ship with the library.

use std::sync::Arc;

use crate::protocol::{Agent, DELEGATION_TOOLS, READ_ONLY_TOOLS, Source};

pub(super) const NAMES: [&str; 3] = ["scout", "worker", "lead"];

const DELEGATING: &str = include_str!("prompts/delegating.md");
const REPORTING: &str = include_str!("prompts/reporting.md");

/// `scout`, `worker` or `lead` as shipped, whatever files override them.
pub(crate) fn built_in(name: &str) -> Option<Arc<Agent>> {
    let agent = match name {
        "scout" => shipped(
            name,
            "Finds and reads files to answer a question. Changes nothing.",
            &[include_str!("prompts/scout.md"), REPORTING],
        )
        .tools(READ_ONLY_TOOLS),
        "worker" => shipped(
            name,
            "Carries out one well-defined task: edits files and runs commands.",
            &[include_str!("prompts/worker.md"), REPORTING],
        ),
        "lead" => shipped(
            name,
            "Splits a large task among other agents, checks their work and reports the whole.",
            &[include_str!("prompts/lead.md"), DELEGATING, REPORTING],
        )
        .tools(READ_ONLY_TOOLS.into_iter().chain(DELEGATION_TOOLS)),
        _ => return None,
    };
    Some(Arc::new(agent))
}

/// The agent that talks with the user at the root of a session.
pub(crate) fn main_agent() -> Agent {
    shipped(
        "main",
        "Talks with the user, and delegates when it pays.",
        &[include_str!("prompts/main.md"), DELEGATING],
    )
    .tools(["*"].into_iter().chain(DELEGATION_TOOLS))
}

fn shipped(name: &str, description: &str, prompt: &[&str]) -> Agent {
    Agent {
        source: Source::Builtin,
        ..Agent::new(name, description).prompt(prompt.join("\n").trim_end())
    }
}
