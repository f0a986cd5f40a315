//! `read`: a page of a text file, or an image or a PDF.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    checks::{failed, require_file, require_text},
    stamp::{ABSENT, WINDOW, stamp},
};
use crate::protocol::Media;
use crate::tools::{
    Tool, ToolContext, media,
    output::{self, MAX_LINES},
    tool_fn,
};

const DESCRIPTION: &str = "Read a text file, up to 2000 lines or 50 KiB per call. \
    If there is more, the last line gives the offset to continue from. Also shows images and PDFs.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    /// First line, from 1
    offset: Option<usize>,
    /// Number of lines
    limit: Option<usize>,
}

pub(super) fn tool() -> impl Tool {
    tool_fn("read", DESCRIPTION, |cx, args: Arguments| async move {
        cx.blocking(move |cx| read(cx, &args).map_err(|error| failed("read", &args.path, error)))
            .await
    })
}

fn read(cx: &ToolContext, args: &Arguments) -> io::Result<String> {
    let first = args.offset.unwrap_or(1).max(1);
    let (path, file) = cx
        .environment()
        .paths
        .open(args.path.as_ref())
        .inspect_err(|error| {
            if let (io::ErrorKind::NotFound, Ok(path)) = (error.kind(), cx.readable(&args.path)) {
                cx.stamp_read(&path, ABSENT, true);
            }
        })?;
    let metadata = file.metadata()?;
    require_file(&metadata)?;

    let mut window = Vec::with_capacity(metadata.len().min(WINDOW) as usize + 1);
    (&file).take(WINDOW).read_to_end(&mut window)?;
    let seen = cx
        .environment()
        .stamps
        .as_ref()
        .map(|_| stamp(&metadata, &window));
    if media::is_known(&window) {
        // One byte over the limit is enough to have it refused.
        (&file)
            .take(media::MAX_FILE_BYTES + 1)
            .read_to_end(&mut window)?;
        seen.inspect(|stamp| cx.stamp_read(&path, *stamp, true));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        cx.attach(Media::file(&name, window));
        return Ok(String::new());
    }
    let has_bom = encoding_rs::Encoding::for_bom(&window).is_some();
    if !has_bom {
        require_text(&window)?;
    }
    // Most reads are from the top of a plain UTF-8 file, and have all that they need by now.
    if first > 1 || has_bom {
        let bytes = cx.until_cancelled(window.chain(&file));
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
        window = window_at(first, BufReader::with_capacity(64 * 1024, text))?;
        require_text(&window)?;
    }

    let mut text = String::from_utf8(window)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
    }
    // Before the cut, which could leave half of a key.
    let text = cx.mask(text);
    let page = output::first_lines(&text, output::limit_or(args.limit, MAX_LINES));
    if let Some(stamp) = seen {
        cx.stamp_read(&path, stamp, first == 1 && page.len() == text.len());
    }
    let note = if text.is_empty() {
        "The file is empty.".into()
    } else if page.len() == text.len() {
        return Ok(text);
    } else if page.ends_with('\n') {
        let next = first + output::count_lines(page);
        let (last, size) = (next - 1, metadata.len());
        format!("Lines {first}-{last} of a file of {size} bytes. Continue with offset={next}.")
    } else {
        format!(
            "Line {first} is cut at 50 KiB; grep or bash can show other parts of it. \
             Any further lines start at offset={}.",
            first + 1
        )
    };
    Ok(output::with_note(page.to_owned(), &note))
}

/// The [`WINDOW`] bytes from the start of line `first`.
fn window_at(first: usize, mut text: impl BufRead) -> io::Result<Vec<u8>> {
    let mut skipped = 0;
    while skipped + 1 < first && text.skip_until(b'\n')? > 0 {
        skipped += 1;
    }
    let mut window = Vec::new();
    text.take(WINDOW).read_to_end(&mut window)?;
    if window.is_empty() && first > 1 {
        let message = format!("offset {first} is past its end; it has {skipped} lines");
        return Err(io::Error::other(message));
    }
    Ok(window)
}
