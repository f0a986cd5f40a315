//! Traces, metrics and the list of sessions. Each test has a runtime of one thread, to which its recorder is local.

use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::trace::{SpanKind, Status as SpanStatus, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use subagent::{Code, models::Price, testkit::Fault};
use tracing::{Instrument, Level};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

use super::*;

/// A parent whose child's tool fails and whose own second request does.
async fn work(session: &Session) -> Report {
    let child = script([call("broken"), Step::text("fine")]);
    let steps = [
        Step::delegate([("any", child)]),
        Step::text("").always(Fault::BadKey),
    ];
    session.run(task(steps)).await.unwrap()
}

fn failing() -> SupervisorBuilder {
    let broken = tool_fn("broken", "Fails.", |_, (): ()| async {
        Err::<(), _>("a private matter".into())
    });
    let model = ScriptedModel::new().price(Price {
        input: 1.0,
        ..Price::default()
    });
    builder(&model)
        .tool(broken)
        .agent(Agent::new("any", "Does.").tools(["broken", "delegate"]))
}

#[tokio::test]
async fn each_task_lies_under_its_callers_span_and_errors_are_marked() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(exporter.clone())
        .build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let filter = Targets::new()
        .with_default(Level::INFO)
        .with_target("ractor", Level::WARN);
    let _subscriber =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(layer).with(filter));
    let (supervisor, session) = open(failing()).await;
    work(&session)
        .instrument(tracing::info_span!("request"))
        .await;
    session.run(task([])).await.unwrap();
    supervisor.shutdown().await;

    let spans = exporter.get_finished_spans().unwrap();
    let attribute = |span: &SpanData, key: &str| {
        span.attributes
            .iter()
            .rfind(|it| it.key.as_str() == key)
            .map(|it| it.value.clone())
    };
    let line = |span: &SpanData| {
        let parent = |span: &&SpanData| {
            spans
                .iter()
                .find(|it| it.span_context.span_id() == span.parent_span_id)
        };
        let mut path =
            Vec::from_iter(std::iter::successors(Some(span), parent).map(|it| &*it.name));
        path.reverse();
        let error = attribute(span, "error.type").map(|it| format!(" ! {it}"));
        assert_eq!(
            matches!(span.status, SpanStatus::Error { .. }),
            error.is_some()
        );
        path.join(" > ") + &error.unwrap_or_default()
    };
    let mut lines = Vec::from_iter(spans.iter().map(line));
    lines.sort();
    let (top, child) = (
        "request > invoke_agent any",
        "request > invoke_agent any > execute_tool delegate > invoke_agent any",
    );
    let expected = format!(
        "invoke_agent any
invoke_agent any > chat model
request
{top} ! model_error
{top} > chat model
{top} > chat model ! fatal
{top} > execute_tool delegate
{child}
{child} > chat model
{child} > chat model
{child} > execute_tool broken ! tool_error"
    );
    assert_eq!(lines.join("\n"), expected);

    let chat = spans.iter().find(|it| it.name == "chat model").unwrap();
    assert_eq!(
        (&chat.span_kind, attribute(chat, "gen_ai.provider.name")),
        (&SpanKind::Client, Some("scripted".into()))
    );
    assert!(matches!(
        attribute(chat, "gen_ai.usage.input_tokens"),
        Some(opentelemetry::Value::I64(1..))
    ));
    assert!(!format!("{spans:?}").contains("private"));
}

#[tokio::test]
async fn metrics_reach_prometheus_and_agree_with_the_session() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recorder = metrics::set_default_local_recorder(&recorder);
    let (supervisor, session) = open(failing()).await;
    let usage = work(&session).await.usage;
    let has = |line: &str| {
        let page = recorder.handle().render();
        assert!(page.lines().any(|it| it == line), "{line} in {page}");
    };
    has("subagent_sessions_open 1");
    supervisor.shutdown().await;
    for line in [
        "subagent_sessions_open 0",
        r#"subagent_generations_active{agent="any"} 0"#,
        r#"subagent_generations_total{agent="any",status="failed",reason="model_error"} 1"#,
        r#"subagent_requests_total{model="scripted/model",outcome="ok"} 3"#,
        r#"subagent_requests_total{model="scripted/model",outcome="error"} 1"#,
        r#"subagent_request_duration_seconds_count{model="scripted/model"} 4"#,
        r#"subagent_tool_calls_total{tool="broken",outcome="tool_error"} 1"#,
        &format!(
            r#"subagent_tokens_total{{model="scripted/model",kind="input"}} {}"#,
            usage.input
        ),
        &format!(
            r#"subagent_cost_nanodollars_total{{model="scripted/model"}} {}"#,
            usage.input * 1000
        ),
    ] {
        has(line);
    }
}

#[tokio::test]
async fn a_host_lists_its_open_sessions_and_opens_one_only_if_it_exists() {
    let storage = tempfile::tempdir().unwrap();
    let plain = || builder(&ScriptedModel::new());
    for (builder, keeps) in [(plain().archive(storage.path()), true), (plain(), false)] {
        let (supervisor, session) = open(builder).await;
        let _other = supervisor.session("other").await.unwrap();
        let listed = async || {
            Vec::from_iter(
                supervisor
                    .sessions()
                    .await
                    .iter()
                    .map(|it| it.id().to_string()),
            )
        };
        assert_refused(
            supervisor.session("typo").existing().await,
            Code::NotFound,
            "no session typo",
        );
        supervisor.session("test").existing().await.unwrap();
        assert_eq!(listed().await, ["other", "test"]);
        session.close().await;
        assert_eq!(listed().await, ["other"]);
        assert_eq!(supervisor.session("test").existing().await.is_ok(), keeps);
        assert!(!storage.path().join("typo").exists());
    }
}
