//! What a scripted model is to do.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// One reply of a [`ScriptedModel`](super::ScriptedModel).
///
/// In the arguments of a call, the strings `"$1"`, `"$2"` and so on stand for the ids of the
/// subagents that this conversation has spawned, in order. In a text, `$RESULT` stands for the
/// last tool result, and `$OUTPUTS` for the outputs in it if that was a join.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Step {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) delay_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pace_ms: Option<u64>,
    /// What goes wrong with the first attempts at this reply, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) faults: Vec<Fault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) always: Option<Fault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) gate: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Call {
    pub name: String,
    pub arguments: Value,
}

/// What can go wrong with a model request. The step's text streams first, unless the request is
/// refused outright.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Fault {
    /// The stream goes silent, and stays open.
    Hang,
    /// The stream ends without its closing event.
    Cut,
    /// The reply reaches the output limit.
    Truncate,
    /// The model's code panics. Behind a server, the stream is cut.
    Panic,
    /// Refused with 500.
    ServerError,
    /// Refused with 429, and a `Retry-After` of this many seconds.
    RateLimit(u64),
    /// Refused with 401.
    BadKey,
    /// Refused as too long for the context window.
    Overflow,
}

impl Step {
    /// Answers with this text.
    pub fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// Calls a tool.
    pub fn call(tool: impl Into<String>, arguments: Value) -> Self {
        Self::default().and_call(tool, arguments)
    }

    /// Calls `delegate` once for each pair of an agent and a prompt, all in one reply.
    pub fn delegate(
        children: impl IntoIterator<Item = (impl fmt::Display, impl fmt::Display)>,
    ) -> Self {
        children
            .into_iter()
            .fold(Self::default(), |step, (agent, prompt)| {
                let arguments = json!({"agent": agent.to_string(), "prompt": prompt.to_string()});
                step.and_call("delegate", arguments)
            })
    }

    /// Spawns a subagent for each pair of an agent and a prompt, labelled by the prompt's first line.
    pub fn spawn(
        children: impl IntoIterator<Item = (impl fmt::Display, impl fmt::Display)>,
    ) -> Self {
        let spawns = children.into_iter().map(|(agent, prompt)| {
            let prompt = prompt.to_string();
            let label = prompt.lines().next().filter(|line| !line.starts_with(MARK));
            json!({"agent": agent.to_string(), "label": label.unwrap_or("child"), "prompt": prompt})
        });
        Self::call(
            "subagent",
            json!({"action": "spawn", "spawns": Vec::from_iter(spawns)}),
        )
    }

    /// Joins every child that is not yet collected.
    pub fn join() -> Self {
        Self::call("subagent", json!({"action": "join"}))
    }

    /// Streams `working`, and never finishes.
    pub fn hang() -> Self {
        Self::text("working").always(Fault::Hang)
    }

    /// Also calls this tool, in the same reply.
    pub fn and_call(mut self, tool: impl Into<String>, arguments: Value) -> Self {
        self.tool_calls.push(Call {
            name: tool.into(),
            arguments,
        });
        self
    }

    /// Waits this long first.
    pub fn after(mut self, delay: Duration) -> Self {
        self.delay_ms = Some(delay.as_millis() as u64);
        self
    }

    /// Waits this long after each word of its text. Behind a server the text still comes at once.
    pub fn paced(mut self, delay: Duration) -> Self {
        self.pace_ms = Some(delay.as_millis() as u64);
        self
    }

    /// Waits until the test [opens](super::ScriptedModel::open) the gate of this name.
    pub fn when(mut self, gate: impl Into<String>) -> Self {
        self.gate = Some(gate.into());
        self
    }

    /// Fails one more attempt in this way before it succeeds.
    pub fn once(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Fails every attempt in this way.
    pub fn always(mut self, fault: Fault) -> Self {
        self.always = Some(fault);
        self
    }
}

const MARK: &str = "SCRIPT ";

#[derive(Serialize, Deserialize)]
struct Script {
    steps: Vec<Step>,
}

/// A line for a prompt, which has a [`ScriptedModel::new`](super::ScriptedModel::new) give these
/// replies in turn. Scripts nest, since a spawn's prompt can be one.
pub fn script(steps: impl IntoIterator<Item = Step>) -> String {
    let steps = steps.into_iter().collect();
    format!("{MARK}{}", json!(Script { steps }))
}

/// The steps of the script in `text`, if there is one.
pub(super) fn parse(text: &str) -> Option<Result<Vec<Step>, String>> {
    let json = text.lines().find_map(|line| line.strip_prefix(MARK))?;
    let script = serde_json::from_str::<Script>(json);
    Some(
        script
            .map(|script| script.steps)
            .map_err(|error| format!("bad script: {error}")),
    )
}
