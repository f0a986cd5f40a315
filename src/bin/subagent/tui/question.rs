//! A tool call that waits for a yes or a no, in words.

use serde::Deserialize;
use subagent::{Approval, SubagentId};

pub struct Question {
    pub number: u64,
    pub title: String,
    pub command: String,
}

impl Question {
    pub fn new(number: u64, approval: &Approval) -> Self {
        let (place, question) = (&approval.place, &approval.question);
        let title = match place.subagent {
            SubagentId::MAIN => format!("{question} The main agent asks"),
            id => format!("{question} {id} ({}) asks", place.agent),
        };
        let command = command(&approval.arguments);
        Self {
            number,
            title,
            command,
        }
    }
}

/// The command in `arguments`, or all of them if there is any doubt, with nothing invisible.
pub fn command(arguments: &str) -> String {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Bash {
        command: String,
        #[serde(rename = "timeout")]
        _timeout: Option<f64>,
    }
    let command =
        serde_json::from_str(arguments).map_or(arguments.into(), |bash: Bash| bash.command);
    let visible = |c: char| match c {
        ' '..='~' | '\n' | '\t' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    command.chars().map(visible).collect()
}
