//! Spans, as OpenTelemetry's conventions for generative AI name them, and metrics.
//!
//! Neither holds a prompt, a reply, or a tool's arguments or result.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::{Span, field::Empty, info_span};

use crate::protocol::{Outcome, Place, Reason, Setup, Status, ToolCall, Usage};

/// Updates a metric, if the feature is on.
macro_rules! measure {
    ($kind:ident $name:literal { $($label:literal: $value:expr),* }.$update:ident($amount:expr)) => {
        #[cfg(feature = "metrics")]
        metrics::$kind!($name $(, $label => $value.to_string())*).$update($amount);
        #[cfg(not(feature = "metrics"))]
        let _ = || _ = ($(&$value,)* &$amount);
    };
}

/// Counts an open session until it is dropped.
pub struct OpenSession(());

impl OpenSession {
    pub fn begin() -> Self {
        measure!(gauge "subagent_sessions_open" {}.increment(1));
        Self(())
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        measure!(gauge "subagent_sessions_open" {}.decrement(1));
    }
}

/// The span of a generation. Without a `parent` it begins a trace.
pub fn agent_span(parent: Option<&Span>, place: &Place, setup: &Setup) -> Span {
    info_span!(
        parent: parent.and_then(Span::id),
        "invoke_agent",
        otel.name = format!("invoke_agent {}", place.agent),
        otel.status_description = Empty,
        gen_ai.operation.name = "invoke_agent",
        gen_ai.provider.name = provider(&setup.model),
        gen_ai.request.model = model_id(&setup.model),
        gen_ai.agent.name = &*place.agent,
        gen_ai.agent.id = %place.subagent,
        gen_ai.conversation.id = %place.session,
        generation = i64::from(place.generation),
        error.type = Empty,
    )
}

/// Counts an active generation until it is dropped.
pub struct ActiveGeneration {
    agent: Arc<str>,
    began: Instant,
}

impl ActiveGeneration {
    pub fn begin(agent: Arc<str>) -> Self {
        measure!(gauge "subagent_generations_active" { "agent": agent }.increment(1));
        let began = Instant::now();
        Self { agent, began }
    }

    pub fn end(&self, span: &Span, outcome: &Outcome) {
        let Outcome {
            status,
            reason,
            failure,
        } = outcome;
        tracing::info!(parent: span, %status, failure, "ended");
        // A cancel or a deploy is what somebody wanted.
        if let Some(reason) =
            reason.filter(|it| *status != Status::Cancelled && *it != Reason::Shutdown)
        {
            // A function's error and a schema's complaint may quote the work itself.
            let is_runtimes = !matches!(reason, Reason::FunctionError | Reason::InvalidOutput);
            let kind = reason.to_string();
            fail(
                span,
                &kind,
                failure.as_deref().filter(|_| is_runtimes).unwrap_or(&kind),
            );
        }
        let reason = || reason.map(|it| it.to_string()).unwrap_or_default();
        measure!(counter "subagent_generations_total" { "agent": self.agent, "status": status, "reason": reason() }.increment(1));
        measure!(histogram "subagent_generation_duration_seconds" { "agent": self.agent }.record(self.began.elapsed()));
    }
}

impl Drop for ActiveGeneration {
    fn drop(&mut self) {
        measure!(gauge "subagent_generations_active" { "agent": self.agent }.decrement(1));
    }
}

pub fn crashed(agent: &str) {
    measure!(counter "subagent_crashes_total" { "agent": agent }.increment(1));
}

pub fn request_span(parent: &Span, place: &Place, model: &str) -> Span {
    info_span!(
        parent: parent,
        "chat",
        otel.name = format!("chat {}", model_id(model)),
        otel.kind = "client",
        otel.status_description = Empty,
        gen_ai.operation.name = "chat",
        gen_ai.provider.name = provider(model),
        gen_ai.request.model = model_id(model),
        gen_ai.response.model = Empty,
        gen_ai.conversation.id = %place.session,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        error.type = Empty,
    )
}

/// A request to `model` is over. Its `outcome` is `ok`, `error` or `cut`.
pub fn request_ended(span: &Span, model: &str, outcome: &str, usage: &Usage, began: Instant) {
    if !span.is_disabled() {
        // The bridge to OpenTelemetry makes text of an unsigned number.
        let signed = |tokens: u64| i64::try_from(tokens).unwrap_or(i64::MAX);
        span.record("gen_ai.response.model", model_id(model))
            .record(
                "gen_ai.usage.input_tokens",
                signed(usage.tokens().saturating_sub(usage.output)),
            )
            .record("gen_ai.usage.output_tokens", signed(usage.output))
            .record(
                "gen_ai.usage.cache_read.input_tokens",
                signed(usage.cache_read),
            )
            .record(
                "gen_ai.usage.cache_creation.input_tokens",
                signed(usage.cache_write),
            );
    }
    measure!(counter "subagent_requests_total" { "model": model, "outcome": outcome }.increment(1));
    measure!(histogram "subagent_request_duration_seconds" { "model": model }.record(began.elapsed()));
    let kinds = [
        ("input", usage.input),
        ("output", usage.output),
        ("cache_read", usage.cache_read),
        ("cache_write", usage.cache_write),
    ];
    for (kind, tokens) in kinds {
        measure!(counter "subagent_tokens_total" { "model": model, "kind": kind }.increment(tokens));
    }
    // Counters are whole numbers, and a request can cost less than a millionth of a dollar.
    measure!(counter "subagent_cost_nanodollars_total" { "model": model }.increment((usage.cost * 1e9).round() as u64));
}

pub fn tool_span(parent: &Span, call: &ToolCall) -> Span {
    info_span!(
        parent: parent,
        "execute_tool",
        otel.name = format!("execute_tool {}", call.name),
        otel.status_description = Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = call.name,
        gen_ai.tool.call.id = call.id,
        error.type = Empty,
    )
}

/// The call of the current span is over. Its `outcome` is `ok`, `tool_error` or `refused`.
pub fn tool_ended(tool: &str, outcome: &str, began: Instant) {
    if outcome != "ok" {
        fail(&Span::current(), outcome, outcome);
    }
    measure!(counter "subagent_tool_calls_total" { "tool": tool, "outcome": outcome }.increment(1));
    measure!(histogram "subagent_tool_call_duration_seconds" { "tool": tool }.record(began.elapsed()));
}

/// Gives `span` the status of an error.
pub fn fail(span: &Span, kind: &str, description: &str) {
    span.record("error.type", kind)
        .record("otel.status_description", description);
}

fn provider(model: &str) -> Option<&str> {
    Some(match model.split_once('/')?.0 {
        "google" => "gcp.gemini",
        other => other,
    })
}

fn model_id(model: &str) -> &str {
    model.split_once('/').map_or(model, |(_, id)| id)
}
