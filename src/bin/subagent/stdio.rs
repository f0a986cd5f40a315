//! Lines on stdin and stdout, for the two servers.

use std::{
    io::{self, BufRead, BufWriter, Read, Write},
    thread,
    time::Duration,
};

use futures::Stream;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

const MAX_LINE_BYTES: usize = 16 << 20;
pub const TOO_LONG: &str = "the request line is longer than the limit of 16 MiB";
/// How long the calls in progress at the end of input may still take before their work is stopped.
pub const LAST_CALLS: Duration = Duration::from_millis(500);
/// How long an exit waits for a client that reads nothing.
const STALLED_READER: Duration = Duration::from_secs(5);
/// A client that leaves this much unread counts as gone.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
const CHUNK_BYTES: usize = 1 << 16;

pub enum Line {
    Whole(Vec<u8>),
    /// Reported as soon as it passes the limit. The rest of it is skipped.
    TooLong,
}

/// The lines of stdin. A thread reads them, since stdin may be a file, which cannot be polled.
pub fn lines() -> impl Stream<Item = io::Result<Line>> + Unpin {
    let (sender, mut lines) = mpsc::channel(16);
    thread::spawn(move || {
        let mut stdin = io::stdin().lock();
        let send = |line| {
            sender
                .blocking_send(line)
                .map_err(|_| io::Error::other("nobody reads"))
        };
        let mut read_all = || loop {
            let mut line = Vec::new();
            match (&mut stdin)
                .take(MAX_LINE_BYTES as u64 + 1)
                .read_until(b'\n', &mut line)?
            {
                0 => return Ok(()),
                bytes if bytes > MAX_LINE_BYTES && !line.ends_with(b"\n") => {
                    send(Ok(Line::TooLong))?;
                    stdin.skip_until(b'\n')?;
                }
                _ => {
                    if line.starts_with("\u{feff}".as_bytes()) {
                        line.drain(..3);
                    }
                    send(Ok(Line::Whole(line)))?;
                }
            }
        };
        read_all().or_else(|error| send(Err(error)))
    });
    futures::stream::poll_fn(move |cx| lines.poll_recv(cx))
}

/// Writes whole lines to stdout. A client that does not read them is still heard: its replies
/// queue up, and its events wait.
#[derive(Clone)]
pub struct Output {
    lines: mpsc::UnboundedSender<Vec<u8>>,
    backlog: watch::Sender<Backlog>,
}

#[derive(Default)]
struct Backlog {
    bytes: usize,
    /// The client has closed its end, or has left too much unread.
    is_gone: bool,
}

impl Output {
    pub fn new() -> Self {
        let (sender, mut lines) = mpsc::unbounded_channel::<Vec<u8>>();
        let backlog = watch::Sender::<Backlog>::default();
        let progress = backlog.clone();
        thread::spawn(move || {
            let mut stdout = BufWriter::with_capacity(CHUNK_BYTES, io::stdout().lock());
            let mut write_all = || {
                while let Some(line) = lines.blocking_recv() {
                    for chunk in line.chunks(CHUNK_BYTES) {
                        stdout.write_all(chunk)?;
                        if lines.is_empty() {
                            stdout.flush()?;
                        }
                        progress.send_modify(|backlog| backlog.bytes -= chunk.len());
                    }
                }
                io::Result::Ok(())
            };
            let _ = write_all();
            progress.send_modify(|backlog| backlog.is_gone = true);
        });
        Self {
            lines: sender,
            backlog,
        }
    }

    /// Queues a reply.
    pub fn send(&self, message: &impl serde::Serialize) {
        if let Ok(line) = crate::show::json_line(message) {
            self.backlog.send_if_modified(|backlog| {
                backlog.is_gone |= backlog.bytes > MAX_BACKLOG_BYTES;
                backlog.bytes += line.len();
                backlog.is_gone
            });
            let _ = self.lines.send(line.into());
        }
    }

    /// Returns when little is queued, which a sender of many messages should wait for.
    pub async fn has_room(&self) {
        self.until(|backlog| backlog.bytes < 4 * CHUNK_BYTES || backlog.is_gone)
            .await;
    }

    /// Returns when the client has stopped reading for good.
    pub async fn closed(&self) {
        self.until(|backlog| backlog.is_gone).await;
    }

    /// Returns when `last` is done and all is written, or the client has read nothing for a while.
    pub async fn flush(&self, last: impl Future) {
        let written = async {
            last.await;
            self.until(|backlog| backlog.bytes == 0 || backlog.is_gone)
                .await;
        };
        let mut progress = self.backlog.subscribe();
        let stalled = async { while timeout(STALLED_READER, progress.changed()).await.is_ok() {} };
        tokio::select! {
            () = written => {}
            () = stalled => {}
        }
    }

    async fn until(&self, condition: impl FnMut(&Backlog) -> bool) {
        let _ = self.backlog.subscribe().wait_for(condition).await;
    }
}
