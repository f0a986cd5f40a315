//! A command's output: its end in memory, and the whole on disk once it is too long to show.

use std::{
    fs::File,
    io::{self, Write},
    mem,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::tools::{
    ToolContext, ToolError,
    output::{self, MAX_BYTES},
};

/// How much output gathers in memory before it goes to the disk.
const BATCH: usize = 1 << 20;
/// Keeps a command that never stops printing from filling the disk.
const MAX_SAVED_MIB: usize = 256;

#[derive(Default)]
pub(super) struct Capture {
    /// The end of the output.
    buffer: Vec<u8>,
    /// How much of `buffer` has been counted and saved.
    spilled: usize,
    bytes: usize,
    newlines: usize,
    log: Log,
}

#[derive(Default)]
enum Log {
    #[default]
    Unopened,
    Open(File),
    /// With the reason why the output is not saved.
    Lost(String),
}

impl Capture {
    /// Reads once, and says whether there may be more. Cancel safe.
    pub async fn read(&mut self, pipe: &mut (impl AsyncRead + Unpin)) -> io::Result<bool> {
        // A quiet command stays small, and a loud one is read a whole pipe at a time.
        self.buffer
            .reserve(self.buffer.len().clamp(1024, 64 * 1024));
        Ok(pipe.read_buf(&mut self.buffer).await? > 0)
    }

    /// Moves output to the disk, if enough has gathered.
    pub async fn make_room(&mut self, cx: &ToolContext) -> Result<(), ToolError> {
        if self.buffer.len() >= BATCH {
            self.spill(cx, false).await?;
        }
        Ok(())
    }

    /// The output, or its end and a note on where the rest is.
    pub async fn finish(mut self, cx: &ToolContext) -> Result<String, ToolError> {
        cx.secrets().mask_bytes(&mut self.buffer);
        let text = String::from_utf8_lossy(&self.buffer).into_owned();
        let end = output::last_lines(&text);
        if end.len() == text.len() {
            return Ok(text);
        }
        self.spill(cx, true).await?;
        let rest = match (&self.log, log_path(cx)) {
            (Log::Lost(why), _) => format!("The rest could not be saved: {why}."),
            (_, None) => "The rest is not saved, as this session keeps no archive; \
                          send it to a file to see it."
                .into(),
            (_, Some(path)) if self.bytes > MAX_SAVED_MIB << 20 => {
                format!("The first {MAX_SAVED_MIB} MiB are in {}", path.display())
            }
            (_, Some(path)) => format!("The whole output is in {}", path.display()),
        };
        let note = format!(
            "Cut: this is the end, {} of {} lines ({} bytes in all). {rest}",
            output::count_lines(end),
            self.newlines + usize::from(!end.ends_with('\n')),
            self.bytes,
        );
        Ok(output::with_note(end.to_owned(), &note))
    }

    async fn spill(&mut self, cx: &ToolContext, is_all: bool) -> Result<(), ToolError> {
        let mut capture = mem::take(self);
        let spill = move |cx: &ToolContext| {
            let secrets = cx.secrets();
            secrets.mask_bytes(&mut capture.buffer);
            // The end may be the start of a key, so it waits for what follows.
            let held = if is_all {
                0
            } else {
                secrets.longest().min(MAX_BYTES)
            };
            let end = capture.buffer.len() - held;
            if let Err(error) = capture.save(cx, end) {
                capture.log = Log::Lost(error.to_string());
            }
            let fresh = &capture.buffer[capture.spilled..end];
            capture.bytes += fresh.len();
            capture.newlines += memchr::memchr_iter(b'\n', fresh).count();
            // More than can be shown stays, so that a character split here is never seen.
            capture
                .buffer
                .drain(..capture.buffer.len().saturating_sub(MAX_BYTES + 4));
            capture.spilled = capture.buffer.len() - held;
            Ok(capture)
        };
        *self = cx.blocking(spill).await?;
        Ok(())
    }

    fn save(&mut self, cx: &ToolContext, end: usize) -> io::Result<()> {
        if let Log::Unopened = self.log
            && let Some(path) = log_path(cx)
        {
            self.log = Log::Open(
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(path)?,
            );
        }
        if let Log::Open(file) = &mut self.log {
            let fresh = &self.buffer[self.spilled..end];
            let room = (MAX_SAVED_MIB << 20).saturating_sub(self.bytes);
            file.write_all(&fresh[..fresh.len().min(room)])?;
        }
        Ok(())
    }
}

fn log_path(cx: &ToolContext) -> Option<PathBuf> {
    Some(cx.artifacts()?.join(format!("bash-{}.log", cx.call())))
}
