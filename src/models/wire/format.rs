//! What each wire format has to supply.

use super::{
    body::Body,
    draft::{Draft, Fault},
};
use crate::{
    models::{ModelError, Request, profile::Profile},
    protocol::{Part, ToolResult},
};

/// One wire format. A value holds what it must remember between the events of one reply.
pub trait Format: Default + Send {
    /// How the names of its events begin. Any other event is skipped if it cannot be read.
    const EVENTS: &[&str];

    /// Writes all that comes before the messages, up to the `[` that opens them.
    fn head(body: &mut Body, request: &Request);

    /// Writes a user's message, whose text is not blank.
    fn user(body: &mut Body, text: &str);

    /// Writes a reply, whose last part is a call or text that is not blank.
    fn assistant(body: &mut Body, parts: &[Part]);

    /// Writes the results of the reply just before.
    fn results(body: &mut Body, results: &[ToolResult]);

    /// Reads the data of one event.
    fn event(&mut self, data: &str, draft: &mut Draft) -> Result<(), Fault>;

    /// The parts of a reply that has ended.
    fn parts(self, profile: &Profile) -> Result<Vec<Part>, ModelError>;
}
