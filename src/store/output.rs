//! Reading a generation's output, from memory if that holds it and else from its run.

use std::{
    io::{
        self,
        ErrorKind::{InvalidData, NotFound, Other},
        Read, Seek,
    },
    path::Path,
    sync::Arc,
};

use rustix::fs::OFlags;

use super::{
    files::{self, At},
    run,
};
use crate::protocol::{Code, Entry, Error, Message, Part, Reason, Record, Result, text};

/// A part of an output, cut between characters.
pub enum Output {
    InMemory(String),
    OnDisk(Page),
}

pub struct Page {
    record: Arc<Record>,
    offset: usize,
    max_bytes: usize,
}

impl Output {
    /// Up to `max_bytes` from `offset` of the latest output of `record`, which may be `whole`.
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
            let record = record.clone();
            return Ok(Self::OnDisk(Page {
                record,
                offset,
                max_bytes,
            }));
        }
        let rest = known
            .get(offset..)
            .ok_or_else(|| bad_offset(record, offset))?;
        Ok(Self::InMemory(text::head(rest, max_bytes).into()))
    }
}

impl Page {
    pub fn read(&self, storage: Option<&Path>) -> Result<String> {
        self.text(self.bytes(storage))
    }

    /// `None` if the run's files are gone or damaged.
    pub fn read_unless_lost(&self, storage: Option<&Path>) -> Result<Option<String>> {
        match self.bytes(storage) {
            // An error that the system numbers, such as too many open files, may pass.
            Err(error) if matches!(error.kind(), NotFound | InvalidData | Other) => Ok(None),
            bytes => self.text(bytes).map(Some),
        }
    }

    fn text(&self, bytes: io::Result<Vec<u8>>) -> Result<String> {
        let id = self.record.id;
        let bytes = bytes.map_err(|error| {
            Code::Archive.with(format!("the output of {id} cannot be read: {error}"))
        })?;
        match bytes.utf8_chunks().next().map(|chunk| chunk.valid()) {
            Some("") => Err(bad_offset(&self.record, self.offset)),
            text => Ok(text.unwrap_or_default().into()),
        }
    }

    fn bytes(&self, storage: Option<&Path>) -> io::Result<Vec<u8>> {
        let latest = &self.record.latest;
        let folder = run::locate(storage, &latest.run)?;
        let path = folder.join(run::RESULT);
        // A snapshot may show as cut off a run that went on to a result of its own.
        if latest.reason() != Some(Reason::Interrupted)
            && let Ok(mut file) = files::open(&path, OFlags::RDONLY)
            && file.metadata().at(&path)?.len() == latest.output_bytes as u64
        {
            let mut bytes = Vec::new();
            file.seek(io::SeekFrom::Start(self.offset as u64))
                .at(&path)?;
            file.take(self.max_bytes as u64)
                .read_to_end(&mut bytes)
                .at(&path)?;
            return Ok(bytes);
        }
        let mut entries = run::entries(&folder.join(run::LOG), u64::MAX)?
            .into_iter()
            .rev();
        let output = entries.find_map(|entry| self.output_in(entry));
        let output = output.ok_or_else(|| files::corrupt(&path, "missing or damaged"))?;
        Ok(output
            .bytes()
            .skip(self.offset)
            .take(self.max_bytes)
            .collect())
    }

    /// The whole output, if this is the reply that it came from.
    fn output_in(&self, entry: Entry) -> Option<String> {
        let Entry::Message(message) = entry else {
            return None;
        };
        let Message::Assistant(parts) = &*message else {
            return None;
        };
        let (latest, reply) = (&self.record.latest, Part::text_of(parts));
        let preview = latest.preview.as_deref().unwrap_or_default();
        let is_output =
            |text: &&str| text.len() == latest.output_bytes && text.starts_with(preview);
        [&reply, text::unfence(&reply)]
            .into_iter()
            .find(is_output)
            .map(Into::into)
    }
}

fn bad_offset(record: &Record, offset: usize) -> Error {
    let (id, total) = (record.id, record.latest.output_bytes);
    Code::InvalidRequest.with(format!(
        "{id} has {total} bytes of output, and no character begins at {offset}: use a `nextOffset`"
    ))
}
