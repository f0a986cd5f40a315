//! Reading a part of a generation's output.

use std::{ops::Range, sync::Arc};

use super::{Code, Error, Record, Result, RunId, text};

/// A part of a run's output, which is asked of a [`Store`](crate::store::Store).
#[derive(Clone, Debug)]
pub struct OutputRange {
    record: Arc<Record>,
    range: Range<usize>,
}

/// Where a part of an output is to be had.
pub(crate) enum Page {
    Known(String),
    Stored(OutputRange),
}

impl Page {
    /// Up to `max_bytes` from `offset` of the latest output of `record`, which may be at hand as `whole`.
    pub fn of(
        record: &Arc<Record>,
        whole: Option<&str>,
        offset: usize,
        max_bytes: usize,
    ) -> Result<Self> {
        let latest = &record.latest;
        let known = whole.or(latest.preview.as_deref()).unwrap_or_default();
        let end = latest.output_bytes.min(offset.saturating_add(max_bytes));
        if offset <= latest.output_bytes && end > known.len() {
            let (record, range) = (record.clone(), offset..end);
            return Ok(Self::Stored(OutputRange { record, range }));
        }
        let rest = known
            .get(offset..)
            .ok_or_else(|| bad_offset(record, offset))?;
        Ok(Self::Known(text::head(rest, max_bytes).into()))
    }
}

impl OutputRange {
    /// The run that wrote the output.
    pub fn run(&self) -> &RunId {
        &self.record.latest.run
    }

    /// The bytes that are wanted. They may begin or end inside a character.
    pub fn bytes(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The length of the whole output. Refuse with `NotFound` if the stored one has another length or
    /// another [start](Self::preview): a snapshot can show a run that went on to write something else.
    pub fn total_bytes(&self) -> usize {
        self.record.latest.output_bytes
    }

    /// The first 2 KiB of the whole output.
    pub fn preview(&self) -> &str {
        self.record.latest.preview.as_deref().unwrap_or_default()
    }

    /// The whole characters in what a store gave.
    pub(crate) fn text(&self, read: Result<Vec<u8>>) -> Result<String> {
        let id = self.record.id;
        let unreadable =
            |error| Code::Archive.with(format!("the output of {id} cannot be read: {error}"));
        match read
            .map_err(unreadable)?
            .utf8_chunks()
            .next()
            .map(|chunk| chunk.valid())
        {
            Some("") => Err(bad_offset(&self.record, self.range.start)),
            text => Ok(text.unwrap_or_default().into()),
        }
    }
}

fn bad_offset(record: &Record, offset: usize) -> Error {
    let (id, total) = (record.id, record.latest.output_bytes);
    Code::InvalidRequest.with(format!(
        "{id} has {total} bytes of output, and no character begins at {offset}: use a `nextOffset`"
    ))
}
