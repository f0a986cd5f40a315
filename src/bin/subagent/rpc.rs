//! `subagent rpc`: JSON-RPC 2.0, one message a line.

use std::{collections::HashMap, io, process::ExitCode};

use futures::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use subagent::{Answer, Code, Delegation, Missed, Session, Snapshot, SubagentId};
use tokio::task::{AbortHandle, JoinSet};

use crate::{
    cli::{Common, RpcArgs},
    host::Host,
    setup::{self, DefaultGrant, Startup},
    show,
    signals::Signals,
    stdio::{self, Line, Output},
    watch,
};

/// Requests in progress at once. Further ones are refused, so that `$/cancelRequest` is still read.
const MAX_IN_PROGRESS: usize = 65_536;

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;
const REFUSED: i32 = -32000;
const CANCELLED: i32 = -32800;

struct Failure {
    number: i32,
    code: Code,
    message: String,
}

impl From<subagent::Error> for Failure {
    fn from(error: subagent::Error) -> Self {
        let number = if error.code == Code::InvalidRequest {
            INVALID_PARAMS
        } else {
            REFUSED
        };
        Self {
            number,
            code: error.code,
            message: error.message,
        }
    }
}

fn failure(number: i32, message: impl Into<String>) -> Failure {
    Failure {
        number,
        code: Code::InvalidRequest,
        message: message.into(),
    }
}

type Outcome = Result<Box<RawValue>, Failure>;

fn success(result: impl Serialize) -> Outcome {
    to_raw_value(&result).map_err(|error| failure(INTERNAL_ERROR, error.to_string()))
}

fn response(id: Value, outcome: Outcome) -> impl Serialize {
    #[derive(Serialize)]
    struct Response {
        jsonrpc: &'static str,
        id: Value,
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Value>,
    }
    let error = outcome
        .as_ref()
        .err()
        .map(|it| json!({"code": it.number, "message": it.message, "data": {"code": it.code}}));
    Response {
        jsonrpc: "2.0",
        id,
        result: outcome.ok(),
        error,
    }
}

struct Server {
    session: Session,
    output: Output,
    calls: JoinSet<Outcome>,
    /// The request that each call answers, unless that was a notification.
    ids: HashMap<tokio::task::Id, Value>,
    /// The latest call in progress for each request id.
    cancellable: HashMap<Value, AbortHandle>,
    subscription: JoinSet<()>,
}

pub async fn main(common: &Common, args: RpcArgs) -> anyhow::Result<ExitCode> {
    let mut setup = Startup::resolve(common, DefaultGrant::AllButBash).await?;
    if !args.approve.is_empty() {
        setup.builder = setup::ask_before(setup.builder, args.approve, "Run this call?");
    } else if args.attended {
        setup.builder = setup.builder.attended();
    }
    let host = Host::open(common, setup).await?;
    let mut signals = Signals::listen(&host)?;
    host.carry_on(common).await?;
    let mut server = Server {
        session: host.session.clone(),
        output: Output::new(),
        calls: JoinSet::new(),
        ids: HashMap::new(),
        cancellable: HashMap::new(),
        subscription: JoinSet::new(),
    };
    let code = tokio::select! {
        served = server.serve() => served.map(|()| ExitCode::SUCCESS),
        code = signals.next() => Ok(code),
    };
    // Calls that wait for nothing get their replies, and then so do those that wait for work.
    let wound_up = async {
        let _ = tokio::time::timeout(stdio::LAST_CALLS, server.answer_all()).await;
        let _ = host.session.stop().await;
        server.answer_all().await;
        let code = host.shut_down(code.map_err(Into::into)).await;
        server.output.flush(server.subscription.join_next()).await;
        code
    };
    tokio::select! {
        code = wound_up => code,
        code = signals.next() => Ok(code),
    }
}

impl Server {
    async fn serve(&mut self) -> io::Result<()> {
        let (mut lines, output) = (stdio::lines(), self.output.clone());
        let mut closed = std::pin::pin!(output.closed());
        loop {
            tokio::select! {
                biased;
                Some(done) = self.calls.join_next_with_id() => self.answer(done),
                () = &mut closed => return Ok(()),
                line = lines.next() => match line.transpose()? {
                    Some(line) => self.take(line).await,
                    None => return Ok(()),
                },
            }
        }
    }

    async fn answer_all(&mut self) {
        while let Some(done) = self.calls.join_next_with_id().await {
            self.answer(done);
        }
    }

    fn answer(&mut self, done: Result<(tokio::task::Id, Outcome), tokio::task::JoinError>) {
        let (task, outcome) = done.unwrap_or_else(|error| {
            (
                error.id(),
                Err(failure(CANCELLED, "the request was cancelled")),
            )
        });
        if let Some(id) = self.ids.remove(&task) {
            if self
                .cancellable
                .get(&id)
                .is_some_and(|call| call.id() == task)
            {
                self.cancellable.remove(&id);
            }
            self.output.send(&response(id, outcome));
        }
    }

    async fn take(&mut self, line: Line) {
        let request = match line {
            Line::TooLong => Err(failure(INVALID_REQUEST, stdio::TOO_LONG)),
            Line::Whole(line) if line.trim_ascii().is_empty() => return,
            Line::Whole(line) => serde_json::from_slice::<Value>(&line)
                .map_err(|error| failure(PARSE_ERROR, format!("the line is not JSON: {error}"))),
        };
        let mut request = match request {
            Ok(request) => request,
            Err(failure) => return self.output.send(&response(Value::Null, Err(failure))),
        };
        let mut field = |name| request.get_mut(name).map(Value::take);
        let (id, params) = (field("id"), field("params").unwrap_or_default());
        let Some(Value::String(method)) = field("method") else {
            let wrong = failure(INVALID_REQUEST, "a request is one object with a `method`");
            return self
                .output
                .send(&response(id.unwrap_or_default(), Err(wrong)));
        };
        let outcome = match method.as_str() {
            "$/cancelRequest" => {
                if let Some(call) = self.cancellable.get(&params["id"]) {
                    call.abort();
                }
                success(())
            }
            // In line, so that its events cover every request that follows it.
            "subscribe" => return self.subscribe(id).await,
            "stream" => self.stream(params).await,
            _ if self.calls.len() >= MAX_IN_PROGRESS => {
                Err(Code::Busy.with("too many requests are in progress").into())
            }
            _ => {
                let call = self.calls.spawn(call(self.session.clone(), method, params));
                if let Some(id) = id {
                    self.ids.insert(call.id(), id.clone());
                    self.cancellable.insert(id, call);
                }
                return;
            }
        };
        if let Some(id) = id {
            self.output.send(&response(id, outcome));
        }
    }

    async fn stream(&mut self, params: Value) -> Outcome {
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        struct Params {
            subagent_id: Option<SubagentId>,
            after: Option<u64>,
        }
        let wrong = |error| {
            failure(
                INVALID_PARAMS,
                format!("`stream` takes {{subagentId?, after?}}: {error:.200}"),
            )
        };
        let params =
            serde_json::from_value::<Option<Params>>(params).map_err(|it| wrong(it.to_string()))?;
        let Params { subagent_id, after } = params.unwrap_or_default();
        let mut updates = match subagent_id {
            Some(id) => self.session.subagent(id).stream(after).await?,
            None => self.session.stream(after).await?,
        };
        self.subscription.shutdown().await;
        let output = self.output.clone();
        self.subscription.spawn(async move {
            while let Some(update) = updates.next().await {
                output.send(&json!({"jsonrpc": "2.0", "method": "update", "params": update}));
                output.has_room().await;
            }
        });
        success(json!({}))
    }

    async fn subscribe(&mut self, id: Option<Value>) {
        self.subscription.shutdown().await;
        let (state, events) = match self.session.subscribe().await {
            Ok((tree, events)) => (
                success(json!({"subagents": Vec::from_iter(tree.iter().map(show::summary))})),
                Some(events),
            ),
            Err(error) => (Err(error.into()), None),
        };
        if let Some(id) = id {
            self.output.send(&response(id, state));
        }
        let output = self.output.clone();
        self.subscription.spawn(async move {
            let mut events = futures::stream::iter(events).flatten();
            while let Some(event) = events.next().await {
                let event =
                    event.map_or_else(|Missed(count)| watch::missed(count), |event| json!(event));
                output.send(&Value::from_iter([
                    ("jsonrpc", "2.0".into()),
                    ("method", "event".into()),
                    ("params", event),
                ]));
                output.has_room().await;
            }
        });
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answering {
    id: String,
    answer: Answer,
}

async fn call(session: Session, method: String, params: Value) -> Outcome {
    let (session, tool) = match method.as_str() {
        "subagent" => (session, Delegation::Subagent),
        "delegate" => (session, Delegation::Delegate),
        "pi_subagent" => (session, Delegation::PiSubagent),
        "user" => (session.user(), Delegation::Subagent),
        "notices" => return success(session.notices().await?),
        "questions" => return success(session.questions().await?),
        "answer" => {
            let expected = r#"{id, answer}, with the answer {"text": …}, "allow", {"allowWith": {…}} or {"deny": …}"#;
            let wrong = |error| {
                failure(
                    INVALID_PARAMS,
                    format!("`answer` takes {expected}: {error:.200}"),
                )
            };
            let Answering { id, answer } =
                serde_json::from_value(params).map_err(|it| wrong(it.to_string()))?;
            session.answer(id.parse()?, answer).await?;
            return success(json!({}));
        }
        "snapshot" => return success(session.snapshot().await?),
        "restore" => {
            let snapshot = params
                .get("snapshot")
                .ok_or(failure(INVALID_PARAMS, "`restore` takes {snapshot}"))?;
            session
                .restore(Snapshot::from_json(snapshot)?)
                .boxed()
                .await?;
            return success(json!({}));
        }
        _ => {
            let known = "delegate, subagent, pi_subagent, user, notices, questions, answer, snapshot, restore, subscribe, stream, $/cancelRequest";
            return Err(failure(
                METHOD_NOT_FOUND,
                format!("there is no method {method:.80?}; the methods: {known}"),
            ));
        }
    };
    Ok(session.call_raw(tool, params).boxed().await?)
}
