//! One life of a server: a task that owns its process and its MCP session.

use std::{env, error::Error, io, iter, sync::Arc, time::Duration};

use reqwest::header::{HeaderName, HeaderValue};
use rmcp::{
    Peer, RoleClient, ServiceExt,
    model::{ClientConfig, Implementation},
    service::ClientInitializeError,
    transport::{
        IntoTransport, StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    process::Command,
    select,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::file::Entry;
use crate::{protocol::text, tools::Processes};

/// All that a server inherits. Anything else, keys above all, it gets only through `env`.
const INHERITED: [&str; 18] = [
    "HOME",
    "LANG",
    "LC_ALL",
    "LOGNAME",
    "PATH",
    "SHELL",
    "TMPDIR",
    "TZ",
    "USER",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];
/// How long a server has to end by itself once its session is over.
const GRACE: Duration = Duration::from_secs(1);
/// How much of what a server says goes into a message.
const MAX_QUOTE_BYTES: usize = 2000;
const CLOSED: &str = "it closed the connection";

enum State {
    Starting,
    Ready(Peer<RoleClient>),
    Ended(String),
}

/// Dropping it ends the session, and then the process.
pub(super) struct Connection {
    state: watch::Receiver<State>,
    is_process: bool,
    secrets: Vec<String>,
}

impl Connection {
    pub fn start(entry: &Entry) -> Result<Self, String> {
        let (entry, secrets) = entry.expand()?;
        let (sender, state) = watch::channel(State::Starting);
        let connection = Self {
            state,
            is_process: entry.command.is_some(),
            secrets,
        };
        tokio::spawn(async move {
            let why = match &entry.command {
                Some(program) => {
                    over_stdio(program, &entry, &sender)
                        .await
                        .unwrap_or_else(|error| {
                            let place = entry.cwd.as_ref().map(|cwd| format!(" in {cwd}"));
                            format!(
                                "cannot run `{program}`{}: {error}",
                                place.unwrap_or_default()
                            )
                        })
                }
                None => match http(&entry) {
                    Ok(config) => {
                        let transport = StreamableHttpClientTransport::from_config(config);
                        converse(transport, &entry, &sender).await
                    }
                    Err(why) => why,
                },
            };
            sender.send_replace(State::Ended(why));
        });
        Ok(connection)
    }

    /// Waits until the server has started, or has failed to.
    pub async fn ready(&self) -> Result<Peer<RoleClient>, String> {
        let mut state = self.state.clone();
        let state = state
            .wait_for(|state| !matches!(state, State::Starting))
            .await;
        match state.as_deref() {
            Ok(State::Ready(peer)) => Ok(peer.clone()),
            Ok(State::Ended(why)) => Err(self.censor(why)),
            _ => Err("its task ended early".into()),
        }
    }

    pub fn has_ended(&self) -> bool {
        match &*self.state.borrow() {
            State::Starting => self.state.has_changed().is_err(),
            State::Ready(peer) => peer.is_transport_closed(),
            State::Ended(_) => true,
        }
    }

    /// How a process that can no longer be reached ended, and what it wrote last.
    pub async fn last_words(&self) -> Option<String> {
        if !self.is_process {
            return None;
        }
        let mut state = self.state.clone();
        let ended = state.wait_for(|state| matches!(state, State::Ended(_)));
        match &*timeout(GRACE * 3, ended).await.ok()?.ok()? {
            State::Ended(why) => Some(self.censor(why)),
            _ => None,
        }
    }

    /// `text`, bounded and without the keys that the server was given.
    pub fn censor(&self, text: &str) -> String {
        let hide = |text: String, secret: &String| text.replace(secret, "[hidden]");
        let text = self.secrets.iter().fold(text.to_owned(), hide);
        text::head(&text, 2 * MAX_QUOTE_BYTES).into()
    }
}

/// Runs the server in a process group that dies with this future, or with this process.
async fn over_stdio(
    program: &str,
    entry: &Entry,
    state: &watch::Sender<State>,
) -> io::Result<String> {
    let (input, stdin) = pipe::pipe()?;
    let (stdout, output) = pipe::pipe()?;
    let (stderr, log) = pipe::pipe()?;
    let inherited = INHERITED
        .into_iter()
        .filter_map(|name| Some((name, env::var_os(name)?)));
    let mut command = Command::new(program);
    command
        .args(&entry.args)
        .env_clear()
        .envs(inherited)
        .envs(&entry.env);
    command.stdin(stdin.into_blocking_fd()?);
    command
        .stdout(stdout.into_blocking_fd()?)
        .stderr(stderr.into_blocking_fd()?);
    if let Some(cwd) = &entry.cwd {
        command.current_dir(cwd);
    }
    let processes = Processes::default();
    let mut job = processes.spawn(command, None)?;

    let log = AbortOnDropHandle::new(tokio::spawn(end_of(log)));

    let mut why = select! {
        why = converse((output, input), entry, state) => why,
        // Something that it started may hold its output open.
        () = async { _ = job.wait().await; sleep(GRACE).await } => "it stopped".into(),
    };
    if let Ok(Ok(status)) = timeout(GRACE, job.wait()).await {
        why += &format!(" ({status})");
    }
    job.kill();
    if let Ok(Ok(words)) = timeout(GRACE, log).await
        && !words.is_empty()
    {
        why += &format!("; its log ends:\n{words}");
    }
    Ok(why)
}

/// Drains a server's log, so that writing it never blocks, and keeps the end.
async fn end_of(mut log: pipe::Receiver) -> String {
    let (mut chunk, mut end) = (vec![0; 8192], Vec::new());
    while let Ok(length @ 1..) = log.read(&mut chunk).await {
        end.extend(&chunk[..length]);
        end.drain(..end.len().saturating_sub(MAX_QUOTE_BYTES));
    }
    String::from_utf8_lossy(&end).trim().into()
}

fn http(entry: &Entry) -> Result<StreamableHttpClientTransportConfig, String> {
    if entry.transport.as_deref() == Some("sse") {
        return Err("the `sse` transport is not supported; use its streamable HTTP address".into());
    }
    let url = entry.url.as_deref().unwrap_or_default().trim();
    let url = reqwest::Url::parse(url).map_err(|error| format!("`url` is not valid: {error}"))?;
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
    // By default a broken reply stream is sought for ever, so a dead server would only time out.
    let mut reconnect = ExponentialBackoff::default();
    reconnect.max_times = Some(3);
    config.retry_config = Arc::new(reconnect);
    for (name, value) in &entry.headers {
        let invalid = || format!("header `{name}` is not valid");
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        let name = HeaderName::try_from(name.trim()).map_err(|_| invalid())?;
        config.custom_headers.insert(name, value);
    }
    Ok(config)
}

/// Holds a session until the server ends it or the [`Connection`] is dropped, and says why it ended.
async fn converse<E: Error + Send + Sync + 'static, A>(
    transport: impl IntoTransport<RoleClient, E, A>,
    entry: &Entry,
    state: &watch::Sender<State>,
) -> String {
    let us = Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
    let limit = entry.startup_timeout();
    let session = async {
        let client = ClientConfig::new(Default::default(), us);
        match timeout(limit, client.serve(transport)).await {
            Ok(Ok(session)) => {
                state.send_replace(State::Ready(session.peer().clone()));
                _ = session.waiting().await;
                CLOSED.into()
            }
            Ok(Err(ClientInitializeError::ConnectionClosed(_))) => CLOSED.into(),
            Ok(Err(ClientInitializeError::TransportError { error, .. })) => cause(&*error.error),
            Ok(Err(error)) => cause(&error),
            Err(_) => format!("it did not answer within {limit:?} (`startupTimeoutMs`)"),
        }
    };
    select! {
        why = session => why,
        () = state.closed() => "it is no longer needed".into(),
    }
}

/// The innermost cause. The layers around it name Rust types, and the URL, which may hold a key.
pub(super) fn cause(error: &(dyn Error + 'static)) -> String {
    let chain = iter::successors(Some(error), |&error| match error.downcast_ref() {
        Some(StreamableHttpError::<reqwest::Error>::Client(inner)) => Some(inner as _),
        _ => error.source(),
    });
    let innermost = chain.last().unwrap_or(error);
    let url = innermost.downcast_ref().and_then(reqwest::Error::url);
    match url {
        Some(url) => innermost.to_string().replace(url.as_str(), "…"),
        None => innermost.to_string(),
    }
}
