//! A multi-tenant service that survives deploys. Its model is scripted, so it needs no key.
//!
//! ```sh
//! cargo run --example service -- /tmp/refunds 8080
//! curl localhost:8080/acme/tasks -H 'Idempotency-Key: 1' -d 'Refund orders 7 8 9'
//! curl -N localhost:8080/acme/tasks/sub-1/stream
//! curl localhost:8080/acme/tasks/sub-1        # waits for the result
//! curl -X DELETE localhost:8080/acme/tasks/sub-1
//! curl localhost:8080/acme/usage
//! ```
//!
//! Send it SIGTERM in the middle of a task and start it again: the task goes on where it was.

use std::{
    collections::HashMap, error::Error, fs::File, io::Write, path::PathBuf, sync::Arc,
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response, Sse, sse},
    routing::{get, post},
};
use futures::{Stream, StreamExt, future::ready};
use serde_json::{Value, json};
use subagent::{
    Agent, Code, Report, Session, SubagentId, Supervisor, Task, Usage,
    testkit::{ScriptedModel, Step},
    tool_fn,
};
use tokio::signal::unix::{SignalKind, signal};

const TENANTS: [&str; 2] = ["acme", "globex"];

/// What a tool learns of its tenant. No model can choose or change it.
struct Ledger(File);

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: u32,
}

type Tenants = Arc<HashMap<&'static str, Session>>;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let data = PathBuf::from(args.next().ok_or("usage: service DATA_FOLDER [PORT]")?);
    let port: u16 = args.next().map_or(Ok(8080), |port| port.parse())?;

    let refund = tool_fn(
        "refund",
        "Refund one order.",
        |cx, args: Refund| async move {
            let line = format!("refunded {}\n", args.order);
            cx.blocking(move |cx| Ok((&cx.get::<Ledger>()?.0).write_all(line.as_bytes())?))
                .await?;
            Ok("refunded")
        },
    );
    let supervisor = Supervisor::builder()
        .tool(refund)
        .agent(Agent::new("support", "Handles refunds.").tools(["refund"]))
        .max_concurrent(32)
        .archive(data.join("archive"))
        .start()
        .await?;

    let mut tenants = HashMap::new();
    for tenant in TENANTS {
        let ledger = File::options()
            .create(true)
            .append(true)
            .open(data.join(format!("{tenant}.ledger")))?;
        // A real service gives each tenant its own key here: `Provider::anthropic(key).model(…)`.
        let session = supervisor
            .session(tenant)
            .model(model())
            .context(Ledger(ledger));
        // In a rolling deploy, the last process may still be draining.
        let session = session.wait_for_lock(Duration::from_secs(60)).await?;
        session.continue_interrupted().await?;
        tenants.insert(tenant, session);
    }

    let app = Router::new()
        .route("/{tenant}/tasks", post(start))
        .route("/{tenant}/tasks/{id}", get(result).delete(cancel))
        .route("/{tenant}/tasks/{id}/stream", get(stream))
        .route("/{tenant}/usage", get(usage))
        .with_state(Arc::new(tenants));
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let drained = async move {
        terminate.recv().await;
        supervisor.drain(Duration::from_secs(30)).await;
    };
    Ok(axum::serve(listener, app)
        .with_graceful_shutdown(drained)
        .await?)
}

async fn start(
    State(tenants): State<Tenants>,
    Path(tenant): Path<String>,
    headers: HeaderMap,
    prompt: String,
) -> Result<Json<Value>, Refusal> {
    let mut task = Task::new("support", prompt);
    if let Some(key) = headers
        .get("idempotency-key")
        .and_then(|key| key.to_str().ok())
    {
        task = task.key(key);
    }
    let subagent = session(&tenants, &tenant)?.spawn(task).await?;
    Ok(Json(json!({"id": subagent.id()})))
}

/// A client that hangs up drops this future, which stops nothing.
async fn result(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
) -> Result<Json<Value>, Refusal> {
    Ok(outcome(
        session(&tenants, &tenant)?.subagent(id).join().await?,
    ))
}

/// Answers only when the task's requests and tool calls are gone.
async fn cancel(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
) -> Result<Json<Value>, Refusal> {
    Ok(outcome(
        session(&tenants, &tenant)?.subagent(id).cancel().await?,
    ))
}

async fn stream(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
) -> Result<Sse<impl Stream<Item = Result<sse::Event, axum::Error>>>, Refusal> {
    let deltas = session(&tenants, &tenant)?.subagent(id).deltas().await?;
    let deltas = deltas.take_while(|delta| ready(delta.is_ok()));
    Ok(Sse::new(
        deltas.map(|delta| sse::Event::default().json_data(delta.ok())),
    ))
}

async fn usage(
    State(tenants): State<Tenants>,
    Path(tenant): Path<String>,
) -> Result<Json<Usage>, Refusal> {
    Ok(Json(session(&tenants, &tenant)?.usage().await?))
}

fn session(tenants: &Tenants, tenant: &str) -> subagent::Result<Session> {
    tenants
        .get(tenant)
        .cloned()
        .ok_or(Code::NotFound.with("no such tenant"))
}

fn outcome(report: Report) -> Json<Value> {
    Json(json!({"status": report.status, "reason": report.reason, "output": report.output}))
}

struct Refusal(subagent::Error);

impl From<subagent::Error> for Refusal {
    fn from(error: subagent::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Closed | Code::Capacity | Code::Archive => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, Json(self.0)).into_response()
    }
}

/// Refunds each number in the prompt, one a turn, and then says so.
fn model() -> ScriptedModel {
    ScriptedModel::with(|scene| {
        let words = scene
            .user_messages()
            .next()
            .unwrap_or_default()
            .split_whitespace();
        let mut orders = words.filter_map(|word| word.parse::<u32>().ok());
        let step = match orders.nth(scene.results().count()) {
            Some(order) => Step::text(format!("Refunding order {order}. "))
                .and_call("refund", json!({"order": order})),
            None => Step::text(format!("I refunded {} orders.", scene.results().count())),
        };
        step.after(Duration::from_millis(400))
    })
}
