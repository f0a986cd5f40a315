//! Reading outputs.

use super::Client;
use crate::{
    actors::session::Seen,
    protocol::{Code, KeyHash, Report, Result, SubagentId, text},
    store::{
        Output,
        reports::{self, KeptReport},
    },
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
    /// archive has lost the whole. A read that may work later is an error, and collects nothing.
    pub(super) async fn report(&self, seen: &Seen, max_bytes: usize) -> Result<Report> {
        let info = self.info(seen);
        let Some(preview) = info.preview.as_deref().filter(|_| info.status.has_ended()) else {
            return Ok(Report { info, output: None });
        };
        let output = match Output::of(&seen.record, seen.output.as_deref(), 0, max_bytes)? {
            Output::InMemory(text) => Some(text),
            Output::OnDisk(page) => {
                let shared = self.session.env.shared.clone();
                let read = move || page.read_unless_lost(shared.storage.as_deref());
                self.session.env.shared.disk.run(read).await??
            }
        };
        let output = output.or_else(|| Some(text::head(preview, max_bytes).into()));
        Ok(Report { info, output })
    }

    /// The report of work that a key had done, and whose record is gone.
    pub async fn earlier_report(
        &self,
        key: KeyHash,
        in_memory: Option<KeptReport>,
    ) -> Result<Report> {
        let session = self.session.clone();
        let ran = "the task with this key has run";
        let KeptReport { record, output } = match in_memory {
            Some(report) => report,
            None if session.env.storage().is_none() => {
                return Err(
                    Code::NotFound.with(format!("{ran}, and memory no longer holds its report"))
                );
            }
            None => {
                let read =
                    move || Some(reports::read(session.env.storage()?, &session.env.id, key));
                let read = self
                    .session
                    .env
                    .shared
                    .disk
                    .run(read)
                    .await?
                    .expect("there is an archive");
                read.map_err(|error| {
                    Code::Archive.with(format!("{ran}, and its report cannot be read: {error}"))
                })?
            }
        };
        let depth = usize::from(record.id != SubagentId::MAIN);
        let mut report = self
            .report(
                &Seen {
                    record,
                    depth,
                    output,
                },
                usize::MAX,
            )
            .await?;
        (report.info.resumable, report.info.continuable) = (false, false);
        report.info.hints.clear();
        Ok(report)
    }
}
