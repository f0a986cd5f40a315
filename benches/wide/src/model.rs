//! A model that costs nothing and remembers nothing. Its prompt is its instruction.

use serde_json::{Value, json};
use subagent::{
    Agent, Limits, Message, Part, Report, Status, Supervisor, SupervisorBuilder, ToolCall,
    models::{Completion, Model, ModelInfo, Reply, Request, Stream},
};

use crate::Result;

/// With line ends and quotes, which JSON has to escape.
const PROSE: &str = "- `src/retry.rs` sets the \"backoff\" of each request, and doubles it.\n";

/// `say N` answers with N bytes; `call TOOL JSON` calls a tool and answers with its result;
/// `ask …` asks a question, whatever follows; `tree A B…` has A children, each with B children, and so on.
struct Obedient(ModelInfo);

impl Model for Obedient {
    fn info(&self) -> &ModelInfo {
        &self.0
    }

    fn complete<'a>(&'a self, request: Request<'a>, _: &'a mut dyn Stream) -> Completion<'a> {
        let prompt = request
            .messages
            .iter()
            .rev()
            .find_map(|message| message.typed())
            .unwrap_or_default();
        let (verb, rest) = prompt.split_once(' ').unwrap_or((prompt, ""));
        let (first, more) = rest.split_once(' ').unwrap_or((rest, ""));
        let call = |name: &str, arguments: String| {
            Part::Call(ToolCall {
                name: name.into(),
                arguments,
                ..ToolCall::default()
            })
        };
        let delegate = |arguments: Value| call("subagent", arguments.to_string());
        let part = match (
            verb,
            first.parse(),
            request.messages.len(),
            request.messages.last().map(|last| &**last),
        ) {
            ("say", Ok(bytes), ..) => Part::Text(PROSE.chars().cycle().take(bytes).collect()),
            ("call", _, _, Some(Message::Results(results))) => {
                Part::Text(results[0].content.to_string())
            }
            ("call", ..) => call(first, more.into()),
            ("ask", _, 1, _) => call("ask", json!({"question": "Which branch?"}).to_string()),
            ("tree", Ok(children), 1, _) => {
                let child =
                    json!({"agent": "any", "label": "child", "prompt": format!("tree {more}")});
                delegate(json!({"action": "spawn", "spawns": vec![child; children]}))
            }
            ("tree", _, 3, _) => delegate(json!({"action": "join"})),
            _ => Part::Text("done".into()),
        };
        Box::pin(async {
            Ok(Reply {
                parts: vec![part],
                truncated: false,
            })
        })
    }
}

pub fn limits() -> Limits {
    Limits {
        max_concurrent_subagents: 64,
        max_conversations: usize::MAX,
        max_tasks_per_call: usize::MAX,
        max_requests: u64::MAX,
        ..Limits::default()
    }
}

pub fn builder() -> SupervisorBuilder {
    let any = Agent::new("any", "Obeys.").tools(["*", "subagent", "ask"]);
    Supervisor::builder()
        .model(Obedient(ModelInfo::new("bench/obedient")))
        .agent(any)
        .limits(limits())
}

/// The output of a generation that must have completed.
pub fn completed(report: Report) -> Result<String> {
    match report.status {
        Status::Completed => Ok(report.output.unwrap_or_default()),
        _ => Err(format!("{:?}", report.failure).into()),
    }
}
