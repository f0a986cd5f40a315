//! `subagent mcp`: the delegation tools, for any MCP client.

use std::{
    convert::Infallible,
    future::{pending, ready},
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use anyhow::anyhow;
use futures::{StreamExt, sink};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ClientJsonRpcMessage,
        ContentBlock, Implementation, ListToolsResult, PaginatedRequestParams,
        ProgressNotificationParam, ServerCapabilities, ServerConfig, ServerJsonRpcMessage, Tool,
    },
    service::RequestContext,
};
use serde_json::{Value, json};
use subagent::{Delegation, Offer, Session};
use tokio_util::sync::CancellationToken;

use crate::{
    cli::{self, Common},
    host::Host,
    setup::{DefaultGrant, Startup},
    signals::Signals,
    stdio::{self, Line, Output},
};

/// Clients cut longer results, or refuse them.
const MAX_REPLY_BYTES: usize = 19_500;
/// The part of a reply that is kept for notices, and how many that holds.
const NOTICE_BYTES: usize = 2500;
const MAX_NOTICES: usize = 20;
/// Clients give up on a call that shows no progress for 60 seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(50);
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

struct Server {
    session: Session,
    tools: Vec<Delegation>,
    offer: Offer,
    /// Fires when the client can no longer be counted on to read a reply.
    leaving: CancellationToken,
}

pub async fn main(common: &Common, asked: &[cli::Tool]) -> anyhow::Result<ExitCode> {
    let mut tools = Vec::new();
    for tool in asked.iter().map(|tool| Delegation::from(*tool)) {
        tools.extend((!tools.contains(&tool)).then_some(tool));
    }
    let host = Host::open(
        common,
        Startup::resolve(common, DefaultGrant::ReadOnly).await?,
    )
    .await?;
    let can_steer = tools.iter().any(|it| *it != Delegation::Delegate);
    host.refuse_if_waiting(common, |it| {
        it.call.is_some() || it.to.is_none() && !can_steer
    })
    .await?;
    let mut signals = Signals::listen(&host)?;
    host.carry_on(common).await?;
    let (output, end_of_input) = (Output::new(), CancellationToken::new());
    let (refusals, reading) = (output.clone(), end_of_input.clone().drop_guard());
    let requests = stdio::lines().take_while(|line| ready(line.is_ok()));
    let requests = requests.filter_map(move |line| ready(read(line.ok(), &refusals)));
    // The stream never ends, or rmcp would drop the calls in progress as if they were cancelled.
    let after_the_last = futures::stream::once(async {
        drop(reading);
        pending().await
    });
    let requests = requests.chain(after_the_last);
    let replies = sink::unfold(
        output.clone(),
        |output, reply: ServerJsonRpcMessage| async move {
            output.send(&reply);
            Ok::<_, Infallible>(output)
        },
    );

    let leaving = CancellationToken::new();
    let server = Server {
        session: host.session.clone(),
        offer: host.session.offer(tools.clone()).max_bytes(MAX_REPLY_BYTES),
        tools,
        leaving: leaving.clone(),
    };
    let mut served = Box::pin(async {
        let running = server.serve((Box::pin(replies), Box::pin(requests))).await;
        let running = running.map_err(|error| anyhow!("the MCP handshake failed: {error}"))?;
        drop(running.waiting().await);
        Ok(ExitCode::SUCCESS)
    });
    // A client that has left no longer waits for its join, so the work must not go on spending.
    let abandoned = async {
        tokio::select! {
            () = end_of_input.cancelled() => {}
            () = output.closed() => {}
        }
        tokio::time::sleep(stdio::LAST_CALLS).await;
        Ok(ExitCode::SUCCESS)
    };
    let code = tokio::select! {
        code = &mut served => code,
        code = abandoned => code,
        code = signals.next() => Ok(code),
    };
    leaving.cancel();
    let code = host.shut_down(code).await;
    drop(served);
    output.flush(ready(())).await;
    code
}

/// The message in a line. A bad line is answered here, and the server goes on.
fn read(line: Option<Line>, output: &Output) -> Option<ClientJsonRpcMessage> {
    let (id, error) = match line? {
        Line::TooLong => (None, ErrorData::invalid_request(stdio::TOO_LONG, None)),
        Line::Whole(line) if line.trim_ascii().is_empty() => return None,
        Line::Whole(line) => {
            let why = match serde_json::from_slice(&line) {
                Ok(message) => return Some(message),
                Err(error) => format!("the line is no MCP message: {error}"),
            };
            // Without its id, the client would wait for the answer for ever.
            match serde_json::from_slice::<Value>(&line) {
                Ok(json) => (
                    json.get("id").cloned(),
                    ErrorData::invalid_request(why, None),
                ),
                Err(_) => (None, ErrorData::parse_error(why, None)),
            }
        }
    };
    output.send(&json!({"jsonrpc": "2.0", "id": id, "error": error}));
    None
}

impl Server {
    /// Runs a call, and keeps the client from giving up on a long wait.
    async fn call(
        &self,
        tool: Delegation,
        arguments: Value,
        context: &RequestContext<RoleServer>,
    ) -> subagent::Result<Value> {
        let Some(token) = context.meta.get_progress_token() else {
            let offer = self.offer.clone().max_wait(LONGEST_SILENCE);
            return offer.call(tool.name(), arguments).await;
        };
        let (mut call, mut beats) = (pin!(self.offer.call(tool.name(), arguments)), 0.0);
        loop {
            if let Ok(reply) = tokio::time::timeout(PROGRESS_EVERY, &mut call).await {
                return reply;
            }
            beats += 1.0;
            let tree = self.session.tree().await.unwrap_or_default();
            let active = tree.iter().filter(|info| !info.status.has_ended()).count();
            let progress = ProgressNotificationParam::new(token.clone(), beats)
                .with_message(format!("subagents at work: {active}"));
            let _ = context.peer.notify_progress(progress).await;
        }
    }

    async fn notices(&self, tool: Delegation) -> Option<String> {
        let notices = match tool {
            Delegation::Subagent => self.session.notices().await.ok()?,
            _ => return None,
        };
        let (shown, more) = notices.split_at(notices.len().min(MAX_NOTICES));
        let more = if more.is_empty() {
            String::new()
        } else {
            format!(" and {} more; use `list`", more.len())
        };
        (!shown.is_empty()).then(|| format!("Notices: {}{more}", json!(shown)))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("subagent", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.offer.definitions().await.into_iter().map(|tool| {
            let schema = tool.parameters.as_object().cloned().unwrap_or_default();
            Tool::new(tool.name, tool.description, schema)
        });
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(&tool) = self.tools.iter().find(|tool| tool.name() == request.name) else {
            let names = Vec::from_iter(self.tools.iter().map(|tool| tool.name())).join("`, `");
            return Err(ErrorData::invalid_params(
                format!("the tools are: `{names}`"),
                None,
            ));
        };
        let call = self.call(tool, request.arguments.unwrap_or_default().into(), &context);
        let mut call = pin!(call);
        let reply = tokio::select! {
            biased;
            // The call stays as it is until the session has closed: finishing it would collect a
            // result that nobody reads, and dropping it would cancel work that can be continued.
            () = self.leaving.cancelled() => {
                self.session.closed().await;
                return Err(ErrorData::internal_error("the server is shutting down", None));
            }
            () = context.ct.cancelled() => {
                return Err(ErrorData::internal_error("the call was cancelled", None));
            }
            reply = &mut call => reply,
        };
        let (is_error, notices) = (reply.is_err(), self.notices(tool).await);
        let text = match reply {
            Ok(Value::String(text)) => text,
            Ok(mut reply) => {
                if notices.is_some() {
                    Delegation::fit(&mut reply, MAX_REPLY_BYTES - NOTICE_BYTES);
                }
                reply.to_string()
            }
            Err(error) if tool == Delegation::Delegate => error.message,
            Err(error) => {
                json!({"ok": false, "code": error.code, "error": error.message}).to_string()
            }
        };
        let content = [text]
            .into_iter()
            .chain(notices)
            .map(ContentBlock::text)
            .collect();
        Ok(if is_error {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
        .into())
    }
}
