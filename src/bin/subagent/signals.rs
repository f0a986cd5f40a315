//! Being told to stop.

use std::{io, process::ExitCode};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGINT, SIGTERM and SIGHUP. From the moment that this exists, none of them kills the process.
pub struct Signals([(Signal, SignalKind); 3]);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let listen = |kind| io::Result::Ok((signal(kind)?, kind));
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    /// Waits for one, and gives the exit status that a shell would report for it.
    pub async fn next(&mut self) -> ExitCode {
        let waits = self
            .0
            .iter_mut()
            .map(|(signal, kind)| Box::pin(async { signal.recv().await.map(|()| *kind) }));
        let kind = futures::future::select_all(waits).await.0;
        ExitCode::from(128 + kind.map_or(0, |kind| kind.as_raw_value() as u8))
    }
}
