//! Reading outputs.

use super::Client;
use crate::{
    actors::session::Seen,
    protocol::{Report, Result, text},
    store::Output,
};

impl Client {
    /// Up to `max_bytes` of an output from `offset`, cut between characters.
    pub async fn output(&self, seen: &Seen, offset: usize, max_bytes: usize) -> Result<String> {
        let output = Output::of(&seen.record, seen.output.as_deref(), offset, max_bytes)?;
        match output {
            Output::InMemory(text) => Ok(text),
            Output::OnDisk(page) => {
                let shared = self.session.env.shared.clone();
                let read = move || page.read(shared.storage.as_deref());
                self.session.env.shared.disk.run(read).await?
            }
        }
    }

    /// Shows up to `max_bytes` of the output of one that has ended, or of its preview if the
    /// archive has lost the whole.
    pub(super) async fn report(&self, seen: &Seen, max_bytes: usize) -> Report {
        let info = self.info(seen);
        let output = match info.preview.as_deref().filter(|_| info.status.has_ended()) {
            Some(preview) => {
                let output = self.output(seen, 0, max_bytes).await;
                Some(output.unwrap_or_else(|_| text::head(preview, max_bytes).into()))
            }
            None => None,
        };
        Report { info, output }
    }
}
