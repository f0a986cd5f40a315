//! Reading a generation's output from its run.

use std::{io, os::unix::fs::FileExt, path::Path};

use rustix::fs::OFlags;

use super::{
    files::{self, At},
    run,
};
use crate::protocol::{Entry, Message, OutputRange, Part, text};

/// Reads from `result.md`, or else from the reply in the log that the output came from.
pub fn read(storage: &Path, part: &OutputRange) -> io::Result<Vec<u8>> {
    let folder = run::locate(storage, part.run())?;
    let path = folder.join(run::RESULT);
    match files::open(&path, OFlags::RDONLY) {
        Ok(file) if file.metadata().at(&path)?.len() == part.total_bytes() as u64 => {
            let read = |offset: usize, length| {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset as u64)
                    .at(&path)
                    .map(|()| bytes)
            };
            // A snapshot may show a run that went on to another output.
            if read(0, part.preview().len())? == part.preview().as_bytes() {
                return read(part.bytes().start, part.bytes().len());
            }
        }
        _ => {}
    }
    let mut entries = run::read_log(&folder, None, 0)?.into_iter().rev();
    let output = entries.find_map(|entry| output_in(entry, part));
    let output = output.ok_or_else(|| files::corrupt(&path, "missing or damaged"))?;
    Ok(output.as_bytes()[part.bytes()].to_vec())
}

/// The whole output, if this is the reply that it came from.
fn output_in(entry: Entry, part: &OutputRange) -> Option<String> {
    let Entry::Message(message) = entry else {
        return None;
    };
    let Message::Assistant(parts) = &*message else {
        return None;
    };
    let reply = Part::text_of(parts);
    let is_output =
        |text: &&str| text.len() == part.total_bytes() && text.starts_with(part.preview());
    [&reply, text::unfence(&reply)]
        .into_iter()
        .find(is_output)
        .map(Into::into)
}
