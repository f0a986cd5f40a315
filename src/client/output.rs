//! Reading outputs.

use super::calls::Client;
use crate::protocol::{
    Code, KeptReport, KeyHash, Page, Report, Result, SubagentId, session::Seen, text,
};

impl Client {
    /// Up to `max_bytes` of an output from `offset`, cut between characters.
    pub async fn output(&self, seen: &Seen, offset: usize, max_bytes: usize) -> Result<String> {
        match Page::of(&seen.record, seen.output.as_deref(), offset, max_bytes)? {
            Page::Known(text) => Ok(text),
            Page::Stored(part) => part.text(self.port.env.store.output(&part).await),
        }
    }

    /// Shows up to `max_bytes` of the output of one that has ended, or of its preview if the store
    /// has lost the whole. A read that may work later is an error, and collects nothing.
    pub async fn report(&self, seen: &Seen, max_bytes: usize) -> Result<Report> {
        let info = self.info(seen);
        let Some(preview) = info.preview.as_deref().filter(|_| info.status.has_ended()) else {
            return Ok(Report { info, output: None });
        };
        let output = match Page::of(&seen.record, seen.output.as_deref(), 0, max_bytes)? {
            Page::Known(text) => text,
            Page::Stored(part) => match self.port.env.store.output(&part).await {
                Err(_) if self.port.last_commit.get().is_some() => return Err(self.port.closed()),
                Err(error) if error.code == Code::NotFound => text::head(preview, max_bytes).into(),
                read => part.text(read)?,
            },
        };
        Ok(Report {
            info,
            output: Some(output),
        })
    }

    /// The report of work that a key had done, and whose record is gone.
    pub async fn earlier_report(&self, key: KeyHash) -> Result<Report> {
        let env = &self.port.env;
        let kept = env.store.report(&env.id, key).await.map_err(|error| {
            error.code.with(format!(
                "the task with this key has run, and its report cannot be read: {error}"
            ))
        })?;
        self.kept_report(usize::from(kept.record.id != SubagentId::MAIN), kept)
            .await
    }

    /// A report that has outlived its record, or may do so.
    pub async fn kept_report(
        &self,
        depth: usize,
        KeptReport { record, output }: KeptReport,
    ) -> Result<Report> {
        let mut report = self
            .report(
                &Seen {
                    record,
                    depth,
                    output,
                    question: None,
                },
                usize::MAX,
            )
            .await?;
        (report.info.resumable, report.info.continuable) = (false, false);
        report.info.hints.clear();
        Ok(report)
    }
}
