//! What each wire format has to supply.

use serde_json::Value;

use super::{
    body::Body,
    draft::{Draft, Fault},
};
use crate::{
    models::{ModelError, Request, profile::Profile},
    protocol::{ContentPart, Part, ToolResult},
};

/// One wire format. A value holds what it must remember between the events of one reply.
pub trait Format: Default + Send {
    /// How the names of its events begin. Any other event is skipped if it cannot be read.
    const EVENTS: &[&str];

    /// What it calls the texts that end a reply, if it has those.
    const STOP: Option<&str>;

    /// Opens the body, and writes its small fields.
    fn options(body: &mut Body, request: &Request);

    /// The fields that hold an answer to `schema`.
    fn output(schema: Value) -> Value;

    /// Writes the rest of what comes before the messages, up to the `[` that opens them.
    fn head(body: &mut Body, request: &Request);

    /// Writes a user's message, whose text is not blank.
    fn user(body: &mut Body, text: &str);

    /// Writes one that has images or documents.
    fn user_parts(body: &mut Body, parts: &[ContentPart]) {
        body.element().raw(r#"{"role":"user""#);
        body.array("content", parts, Self::part).raw("}");
    }

    /// Writes a part of a message or a result.
    fn part(body: &mut Body, part: &ContentPart);

    /// Writes a reply, whose last part is a call or text that is not blank.
    fn assistant(body: &mut Body, parts: &[Part]);

    /// Writes the results of the reply just before.
    fn results(body: &mut Body, results: &[ToolResult]);

    /// Reads the data of one event.
    fn event(&mut self, data: &str, draft: &mut Draft) -> Result<(), Fault>;

    /// The parts of a reply that has ended.
    fn parts(self, profile: &Profile) -> Result<Vec<Part>, ModelError>;
}
