//! A multi-tenant service that survives deploys. Its model is scripted, so it needs no key.
//!
//! ```sh
//! cargo run --example service -- /tmp/refunds 8080
//! curl localhost:8080/acme/tasks -H 'Idempotency-Key: 1' -H 'User: u7' -d 'Refund orders 7 8 9'
//! curl -N localhost:8080/acme/tasks/sub-1/stream   # with Last-Event-ID, it goes on from there
//! curl localhost:8080/acme/tasks/sub-1/photos --data-binary @parcel.jpg
//! curl localhost:8080/acme/tasks/sub-1/transcript
//! curl localhost:8080/acme/tasks/sub-1        # waits for the result
//! curl -X DELETE localhost:8080/acme/tasks/sub-1
//! curl localhost:8080/acme/usage
//! curl localhost:8080/metrics
//! ```
//!
//! Send it SIGTERM in the middle of a task and start it again: the task goes on where it was.

use std::{
    collections::HashMap, error::Error, fs::File, io::Write, path::PathBuf, str::FromStr,
    sync::Arc, time::Duration,
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response, Sse, sse},
    routing::{get, post},
};
use futures::{Stream, StreamExt};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use subagent::{
    Agent, Code, Limits, Media, Message, Report, Sampling, Session, SubagentId, Supervisor, Task,
    Update, Usage,
    models::{Fallback, Price},
    testkit::{ScriptedModel, Step},
    tool_fn,
};
use tokio::signal::unix::{SignalKind, signal};

const TENANTS: [&str; 2] = ["acme", "globex"];

/// What a tool learns of its tenant. No model can choose or change it.
struct Ledger(File);

/// What it learns of its task, which is stored with that.
#[derive(serde::Serialize, serde::Deserialize)]
struct User(String);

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
            let line = format!("refunded {} for {}\n", args.order, cx.context::<User>()?.0);
            cx.blocking(move |cx| Ok((&cx.get::<Ledger>()?.0).write_all(line.as_bytes())?))
                .await?;
            Ok("refunded")
        },
    );
    let support = Agent::new("support", "Handles refunds.").tools(["refund"]);
    let supervisor = Supervisor::builder()
        .tool(refund)
        .agent(support.sampling(Sampling::new().temperature(0.2)))
        .without_built_in_agents()
        .guardrail(|passage| async move { Ok(passage.content.map_text(without_cards)) })
        .limits(Limits {
            max_cost_usd: Some(0.05),
            max_session_cost_usd: Some(50.0),
            ..Limits::default()
        })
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
            .model(Fallback::new(model("scripted/usual")).or(model("scripted/spare")))
            .context(Ledger(ledger));
        // In a rolling deploy, the last process may still be draining.
        let session = session.wait_for_lock(Duration::from_secs(60)).await?;
        session.continue_interrupted().await?;
        tenants.insert(tenant, session);
    }

    let metrics = PrometheusBuilder::new().install_recorder()?;
    let app = Router::new()
        .route("/metrics", get(async move || metrics.render()))
        .route("/{tenant}/tasks", post(start))
        .route("/{tenant}/tasks/{id}", get(result).delete(cancel))
        .route("/{tenant}/tasks/{id}/stream", get(stream))
        .route("/{tenant}/tasks/{id}/photos", post(photo))
        .route("/{tenant}/tasks/{id}/transcript", get(transcript))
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
    let user = User(header(&headers, "user").unwrap_or("a guest".into()));
    let mut task = Task::new("support", prompt).context(&user);
    if let Some(key) = header::<String>(&headers, "idempotency-key") {
        task = task.key(format!("{}/{key}", user.0));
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

/// A browser that loses the connection sends the id of the last event, and so misses nothing.
async fn stream(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
    headers: HeaderMap,
) -> Result<Sse<impl Stream<Item = Result<sse::Event, axum::Error>>>, Refusal> {
    let subagent = session(&tenants, &tenant)?.subagent(id);
    let updates = subagent.stream(header(&headers, "last-event-id")).await?;
    Ok(Sse::new(updates.map(|update| {
        match &update {
            Update::Event(event) => sse::Event::default()
                .id(event.seq.to_string())
                .json_data(&update),
            _ => sse::Event::default().json_data(&update),
        }
    })))
}

async fn photo(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
    photo: Bytes,
) -> Result<(), Refusal> {
    let subagent = session(&tenants, &tenant)?.subagent(id);
    Ok(subagent
        .steer_with("The customer sent this.", [Media::file("photo", &*photo)])
        .await?)
}

async fn transcript(
    State(tenants): State<Tenants>,
    Path((tenant, id)): Path<(String, SubagentId)>,
) -> Result<Json<Vec<Message>>, Refusal> {
    Ok(Json(
        session(&tenants, &tenant)?
            .subagent(id)
            .transcript()
            .await?,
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

fn header<T: FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// Card numbers are to reach neither the provider nor the archive.
fn without_cards(text: &str) -> String {
    let is_card = |word: &str| word.bytes().filter(u8::is_ascii_digit).count() >= 13;
    let words = text
        .split(' ')
        .map(|word| if is_card(word) { "[card]" } else { word });
    Vec::from_iter(words).join(" ")
}

fn outcome(report: Report) -> Json<Value> {
    Json(
        json!({"status": report.status, "reason": report.reason, "output": report.output, "cost": report.usage.cost}),
    )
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
fn model(name: &str) -> ScriptedModel {
    let model = ScriptedModel::with(|scene| {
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
        step.paced(Duration::from_millis(130))
    });
    model.named(name).price(Price {
        input: 1.0,
        output: 5.0,
        ..Price::default()
    })
}
