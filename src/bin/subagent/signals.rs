//! Being told to stop.

use std::{fs, io, process::ExitCode, time::Duration};

use subagent::Info;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::host::Host;

/// How long a command has for its last output, once a signal has stopped its work.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// SIGINT, SIGTERM and SIGHUP. From the moment that this exists, none of them kills the process.
pub struct Signals(Vec<(Signal, SignalKind)>);

impl Signals {
    /// The command may be stuck in a write that nobody reads. So a task of its own also stops the
    /// work at the first signal, and ends the process if the command does not.
    pub fn listen(host: &Host) -> io::Result<Self> {
        let hangup = Some(SignalKind::hangup()).filter(|kind| !is_ignored(*kind));
        let listen = || {
            let kinds = [SignalKind::interrupt(), SignalKind::terminate()]
                .into_iter()
                .chain(hangup);
            kinds
                .map(|kind| Ok((signal(kind)?, kind)))
                .collect::<io::Result<_>>()
                .map(Self)
        };
        let (mut own, supervisor, session) =
            (listen()?, host.supervisor.clone(), host.session.clone());
        tokio::spawn(async move {
            let status = own.next_status().await;
            let _ = session.stop().await;
            let is_active = |info: &Info| !info.status.has_ended();
            while let Ok((tree, _)) = session.subscribe().await
                && tree.iter().any(is_active)
            {
                tokio::time::sleep(LAST_WORDS / 20).await;
            }
            tokio::time::sleep(LAST_WORDS).await;
            supervisor.shutdown().await;
            std::process::exit(status.into());
        });
        listen()
    }

    /// Waits for one, and gives the exit status that a shell would report for it.
    pub async fn next(&mut self) -> ExitCode {
        self.next_status().await.into()
    }

    async fn next_status(&mut self) -> u8 {
        let waits = (self.0.iter_mut())
            .map(|(signal, kind)| Box::pin(async { signal.recv().await.map(|()| *kind) }));
        let kind = futures::future::select_all(waits).await.0;
        128 + kind.map_or(0, |kind| kind.as_raw_value() as u8)
    }
}

/// Whether the process was started with this signal ignored, as `nohup` does. Only Linux says.
fn is_ignored(kind: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1)
}
