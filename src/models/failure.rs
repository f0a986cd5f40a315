//! Deciding what a server's complaint means, and wording it without keys.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, header::HeaderMap};
use serde_json::Value;

use super::ModelError;
use crate::protocol::text;

/// How much of a body that is not a stream is read.
const MAX_BODY: usize = 16 << 10;
const MAX_MESSAGE: usize = 1000;
/// Anything shorter is a placeholder, and hiding it would only garble the message.
const MIN_SECRET: usize = 4;

// Servers agree on no codes for these, so a complaint is searched for their words, in lower case.
const OVERFLOW: &[&str] = &[
    "context length",
    "context_length",
    "context size",
    "context window",
    "context_window",
    "context limit",
    "prompt is too long",
    "prompt too long",
    "input is too long",
    "input token count",
    "maximum prompt length",
    "maximum model length",
    "maximum allowed input length",
    "exceeded model token limit",
    "reduce the length of the messages",
    "request_too_large",
    "too much media",
    "too many images",
    "maximum number of images",
    "pdf pages may be provided",
];
const SCHEMA: &[&str] = &[
    "schema",
    "response_format",
    "output_config",
    "text.format",
    "grammar",
    "structured output",
];
const NO_CREDIT: &[&str] = &[
    "insufficient_quota",
    "billing_error",
    "billing_hard_limit",
    "credit balance",
    "insufficient balance",
    "insufficient credits",
    "usage limit",
    "spend limit",
    "perday",
];
const BAD_KEY: &[&str] = &[
    "authentication_error",
    "invalid_api_key",
    "api_key_invalid",
    "valid api key",
    "api key not valid",
];
const REFUSAL: &[&str] = &[
    "refusal",
    "content_filter",
    "_policy",
    "invalid_prompt",
    "prohibited_content",
    "recitation",
    "safety",
    "sensitive",
];

/// Adds to a body that explains a failure. False once enough of it is kept.
pub fn keep(body: &mut Vec<u8>, chunk: &[u8]) -> bool {
    body.extend_from_slice(&chunk[..chunk.len().min(MAX_BODY - body.len())]);
    body.len() < MAX_BODY
}

/// A response from `address` whose status is not a success.
pub fn of_response(
    address: &str,
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
) -> ModelError {
    let body = String::from_utf8_lossy(body);
    let mut said = format!("HTTP {status}");
    if !body.trim().is_empty() {
        said = format!("{said}: {}", Complaint::read(&body).message);
    }
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let advice = match status.as_u16() {
        300..400 => {
            let to = header("location").and_then(|to| to.split('?').next());
            let to = to.unwrap_or("another address");
            return ModelError::Fatal(format!(
                "redirects are not followed, so correct the base URL: HTTP {status} to {to}"
            ));
        }
        403 => "access was denied; check what the API key may use",
        404 => &format!("not found at {address}; check the model's id and the base URL"),
        _ => "the request was refused",
    };
    let busy = matches!(status.as_u16(), 408 | 409 | 429 | 500..);
    let retry_after = retry_after(header("retry-after-ms"), header("retry-after"));
    // A server that says when to come back, or that it is unavailable, means that, whatever its words.
    let will_pass = busy && (retry_after.is_some() || status == StatusCode::SERVICE_UNAVAILABLE);
    if let Some(error) = well_known(Some(status.as_u16()), &body, &said).filter(|_| !will_pass) {
        return error;
    }
    match header("x-should-retry").map_or(busy, |verdict| verdict == "true") {
        true => ModelError::Transient {
            message: said,
            retry_after,
        },
        false => ModelError::Fatal(format!("{advice}: {said}")),
    }
}

/// An error inside a stream that began well.
pub fn in_stream(data: &str) -> ModelError {
    let Complaint { message, code } = Complaint::read(data);
    well_known(code.parse().ok(), data, &message).unwrap_or_else(|| match is_refusal(&code) {
        true => refused(&message),
        false => ModelError::transient(format!("the stream carried an error: {message}")),
    })
}

/// A successful response that held no event.
pub fn not_a_stream(body: &[u8]) -> ModelError {
    let body = String::from_utf8_lossy(body);
    match serde_json::from_str::<Value>(&body) {
        Ok(json) if !json["error"].is_null() => in_stream(&body),
        _ if body.trim().is_empty() => ModelError::transient("the server's response was empty"),
        _ => ModelError::transient(format!(
            "the response is not a stream of events; check the base URL: {}",
            Complaint::read(&body).message
        )),
    }
}

/// A request that could not be sent, or a response that broke off.
pub fn of_transport(doing: &str, error: reqwest::Error) -> ModelError {
    // The URL's query may hold a key, and only the innermost error names the cause.
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    ModelError::transient(format!("{doing}: {cause}"))
}

/// Whether an error code or a reason for stopping, in lower case, means a refusal.
pub fn is_refusal(code: &str) -> bool {
    REFUSAL.iter().any(|word| code.contains(word))
}

/// Whether the server has complained of the schema for the answer, or of having been sent one.
pub fn is_about_schema(error: &ModelError) -> bool {
    let said = error.to_string().to_lowercase();
    !matches!(error, ModelError::Overflow(_)) && SCHEMA.iter().any(|word| said.contains(word))
}

pub fn refused(why: &str) -> ModelError {
    ModelError::Fatal(format!(
        "the model or its content filter refused to answer: {why}"
    ))
}

/// Makes `error` fit to show: it names the model, holds none of `secrets`, and is one short line.
pub fn publish<'a>(
    mut error: ModelError,
    model: &str,
    secrets: impl Iterator<Item = &'a str>,
) -> ModelError {
    let (ModelError::Transient { message, .. }
    | ModelError::Overflow(message)
    | ModelError::Fatal(message)) = &mut error;
    for secret in secrets.filter(|secret| secret.len() >= MIN_SECRET) {
        *message = message.replace(secret, "[redacted]");
    }
    // Cut last, or half a key could be left.
    let words: Vec<_> = text::head(message, MAX_MESSAGE)
        .split_whitespace()
        .collect();
    *message = format!("{model}: {}", words.join(" "));
    error
}

/// The failures that mean the same whatever status they come with.
fn well_known(status: Option<u16>, body: &str, said: &str) -> Option<ModelError> {
    let body = body.to_lowercase();
    let mentions = |words: &[&str]| !is_html(&body) && words.iter().any(|word| body.contains(word));
    if status == Some(401) || mentions(BAD_KEY) {
        Some(ModelError::Fatal(format!(
            "the API key is missing or was refused; set a valid one: {said}"
        )))
    } else if status == Some(402) || mentions(NO_CREDIT) {
        Some(ModelError::Fatal(format!(
            "the account's quota or credit is used up; add some, or use another model: {said}"
        )))
    } else if status == Some(413) || (status != Some(429) && mentions(OVERFLOW)) {
        Some(ModelError::Overflow(said.into()))
    } else {
        None
    }
}

fn retry_after(milliseconds: Option<&str>, seconds_or_date: Option<&str>) -> Option<Duration> {
    let number = |text: Option<&str>, unit: f64| {
        Duration::try_from_secs_f64(text?.parse::<f64>().ok()? / unit).ok()
    };
    let date = || {
        let date = httpdate::parse_http_date(seconds_or_date?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    };
    number(milliseconds, 1000.0)
        .or_else(|| number(seconds_or_date, 1.0))
        .or_else(date)
}

fn is_html(body: &str) -> bool {
    body.trim_start().starts_with('<')
}

/// The readable part of an error's body.
struct Complaint {
    message: String,
    /// In lower case.
    code: String,
}

impl Complaint {
    fn read(body: &str) -> Self {
        let Ok(json) = serde_json::from_str::<Value>(body) else {
            let title = || Some(body.split_once("<title>")?.1.split_once('<')?.0.trim());
            let message = match is_html(body) {
                true => format!("an HTML page ({})", title().unwrap_or("untitled")),
                false => body.into(),
            };
            let code = String::new();
            return Self { message, code };
        };
        // Gemini wraps its error in an array.
        let json = json.get(0).unwrap_or(&json);
        let error = json.get("error").unwrap_or(json);
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let mut message = plain(error.get("message").unwrap_or(error));
        // Where OpenRouter puts the words of the provider behind it.
        if let Some(raw) = error["metadata"]["raw"].as_str() {
            message = format!("{message}: {raw}");
        }
        let code = plain(&error["code"]).to_lowercase();
        Self { message, code }
    }
}
