//! Lines on stdin and stdout, for the two servers.

use std::{
    io::{self, BufRead, BufWriter, Read, Write},
    thread,
    time::Duration,
};

use futures::Stream;
use tokio::sync::{mpsc, oneshot};

const MAX_LINE_BYTES: usize = 16 << 20;
pub const TOO_LONG: &str = "the request line is longer than the limit of 16 MiB";
/// How long the calls in progress at the end of input may still take before their work is stopped.
pub const LAST_CALLS: Duration = Duration::from_millis(500);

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

/// Writes whole lines to stdout. A client that does not read them holds up its own replies only.
#[derive(Clone)]
pub struct Output(mpsc::Sender<Vec<u8>>);

/// The way to stdout, and a future for when its last clone is gone and all is written.
pub fn output() -> (Output, impl Future) {
    let (sender, mut lines) = mpsc::channel::<Vec<u8>>(256);
    let (done, written) = oneshot::channel::<()>();
    thread::spawn(move || {
        let (_done, mut stdout) = (done, BufWriter::with_capacity(1 << 16, io::stdout().lock()));
        while let Some(line) = lines.blocking_recv() {
            stdout.write_all(&line)?;
            if lines.is_empty() {
                stdout.flush()?;
            }
        }
        io::Result::Ok(())
    });
    (Output(sender), written)
}

impl Output {
    pub async fn send(&self, message: &impl serde::Serialize) {
        if let Ok(line) = crate::show::json_line(message) {
            let _ = self.0.send(line.into()).await;
        }
    }

    /// Returns when the client has stopped reading for good.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}
