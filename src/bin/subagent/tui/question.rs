//! A question, or a tool call that waits for an approval, in words.

use serde::Deserialize;
use serde_json::Value;
use subagent::{Code, Question, SubagentId};

use crate::show;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Bash {
    command: String,
    timeout: Option<f64>,
}

pub fn title(question: &Question) -> String {
    let place = &question.place;
    let asks = match place.subagent {
        SubagentId::MAIN => "The main agent asks".into(),
        id => format!("{id} ({}) asks", show::one_line(&place.agent, 40)),
    };
    match question.call {
        Some(_) => format!("{} {asks}", show::one_line(&question.text, 200)),
        None => asks,
    }
}

pub fn body(question: &Question) -> String {
    (question.call.as_ref()).map_or_else(
        || show::plain(&question.text).into(),
        |call| command(&call.arguments),
    )
}

/// The arguments that stand for `edited`, which was the [`command`] of `arguments`.
pub fn with_command(arguments: &str, edited: String) -> subagent::Result<Value> {
    match serde_json::from_str(arguments) {
        Ok(Bash { timeout, .. }) => Ok(serde_json::json!({"command": edited, "timeout": timeout})),
        Err(_) => (edited.parse())
            .map_err(|error| Code::InvalidRequest.with(format!("That is not JSON: {error}"))),
    }
}

/// The command in `arguments`, or all of them if there is any doubt, with nothing invisible.
pub fn command(arguments: &str) -> String {
    let command =
        serde_json::from_str(arguments).map_or(arguments.into(), |bash: Bash| bash.command);
    let visible = |c: char| match c {
        ' '..='~' | '\n' | '\t' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    command.chars().map(visible).collect()
}
