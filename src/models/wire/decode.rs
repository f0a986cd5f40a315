//! Reading a stream of server-sent events into a reply, in bounded memory.

use std::num::NonZeroUsize;

use sse_core::{MessageEvent, SseDecoder, SseEvent};

use super::{
    draft::{Draft, Fault, Progress, too_large, unfinished},
    format::Format,
};
use crate::{
    models::{ModelError, Reply, Stream, failure, profile::Profile},
    protocol::Part,
};

const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(16 << 20).unwrap();
/// Each token costs a few hundred bytes on the wire.
const MAX_STREAM: usize = 256 << 20;

/// Turns the bytes of one response into a reply.
pub struct Reader<'a, F> {
    events: SseDecoder,
    format: F,
    draft: Draft<'a>,
    received: usize,
    /// What came before the first event. If none comes, this is the server's explanation.
    preamble: Option<Vec<u8>>,
}

impl<'a, F: Format> Reader<'a, F> {
    pub fn new(profile: &'a Profile, stream: &'a mut dyn Stream) -> Self {
        Self {
            events: SseDecoder::with_limit(MAX_EVENT),
            format: F::default(),
            draft: Draft::new(profile, stream),
            received: 0,
            preamble: Some(Vec::new()),
        }
    }

    pub fn progress(&self) -> Progress {
        self.draft.progress
    }

    /// Takes the next bytes, which may begin and end anywhere.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<(), ModelError> {
        self.draft.stream.alive();
        self.received += chunk.len();
        if self.received > MAX_STREAM {
            return Err(too_large("stream", MAX_STREAM));
        }
        let mut rest = chunk;
        while self.progress() < Progress::Closed
            && let Some(event) = self.events.next(&mut rest)
        {
            let event = event.map_err(|_| too_large("event", MAX_EVENT.get()))?;
            if let SseEvent::Message(event) = event {
                self.preamble = None;
                self.event(&event)?;
            }
        }
        if let Some(preamble) = &mut self.preamble {
            failure::keep(preamble, chunk);
        }
        Ok(())
    }

    fn event(&mut self, MessageEvent { event, data, .. }: &MessageEvent) -> Result<(), ModelError> {
        if event == "error" {
            return Err(failure::in_stream(data));
        }
        match self.format.event(data, &mut self.draft) {
            Ok(()) => Ok(()),
            Err(Fault::Failed(error)) => Err(error),
            Err(Fault::Unreadable(error)) => {
                let ours = event == "message" || F::EVENTS.iter().any(|e| event.starts_with(e));
                match ours && !data.trim().is_empty() {
                    true => Err(ModelError::transient(format!(
                        "the server sent an unreadable event: {error}"
                    ))),
                    false => Ok(()),
                }
            }
        }
    }

    /// The reply, now that no more bytes will come.
    pub fn finish(self) -> Result<Reply, ModelError> {
        if self.progress() == Progress::Open {
            return Err(match self.preamble {
                Some(body) => failure::not_a_stream(&body),
                None => unfinished(),
            });
        }
        let truncated = self.draft.truncated;
        let mut parts = self.format.parts(self.draft.profile)?;
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        for part in &mut parts {
            // How a call to a tool without parameters is streamed.
            if let Part::Call(call) = part
                && call.arguments.trim().is_empty()
            {
                call.arguments = "{}".into();
            }
        }
        Ok(Reply { parts, truncated })
    }
}
