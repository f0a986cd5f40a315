//! Writing a request body, each message once.

use std::mem;

use bytes::Bytes;
use serde_json::Value;

use super::{
    body::{Body, non_blank},
    fields,
    format::Format,
};
use crate::{
    models::{ModelError, Request, model::LastBody, profile::Profile},
    protocol::{Message, Part},
};

/// The body for `request`: the previous one, with the new messages added in place. It holds the answer to
/// `schema`, where that can be put as providers want it.
pub fn encode<F: Format>(
    profile: &Profile,
    request: &mut Request,
    schema: Option<&Value>,
) -> Result<Bytes, ModelError> {
    let previous = request
        .encoded_by(&profile.info, schema.is_some())
        .map(mem::take)
        .unwrap_or_default();
    // No copy, unless the HTTP client still holds the previous body.
    let mut bytes = Vec::from(previous.body);
    bytes.truncate(previous.prefix);
    let first = bytes.is_empty();
    let mut body = Body { bytes, profile };
    if first {
        body.bytes.reserve(request.system.len() + 4096);
        F::options(&mut body, request);
        fields::add::<F>(&mut body, schema)?;
        F::head(&mut body, request);
    }
    for message in &request.messages[previous.messages..] {
        match &**message {
            Message::User(content) if let Some(parts) = body.parts(content) => {
                F::user_parts(&mut body, &parts)
            }
            Message::User(text) => F::user(&mut body, non_blank(text).unwrap_or("(empty)")),
            Message::Results(results) => F::results(&mut body, results),
            // Providers refuse an empty reply, and reasoning that leads to nothing.
            Message::Assistant(parts) => {
                if let Some(last) = parts.iter().rposition(says_something) {
                    F::assistant(&mut body, &parts[..=last]);
                }
            }
        }
    }
    let prefix = body.bytes.len();
    body.raw("]}");
    // Many conversations end after one request, so only later bodies keep room to grow.
    let body = match first {
        true => Bytes::copy_from_slice(&body.bytes),
        false => Bytes::from(body.bytes),
    };
    let messages = request.messages.len();
    if let Some(last) = request.encoded_by(&profile.info, schema.is_some()) {
        *last = LastBody {
            body: body.clone(),
            prefix,
            messages,
        };
    }
    Ok(body)
}

fn says_something(part: &Part) -> bool {
    match part {
        Part::Text(text) => non_blank(text).is_some(),
        Part::Call(_) => true,
        Part::Opaque(_) => false,
    }
}
