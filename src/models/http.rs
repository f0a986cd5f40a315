//! One request over HTTP, the same for every wire format.

use std::{borrow::Borrow, net::IpAddr, sync::OnceLock, time::Duration};

use bytes::Bytes;
use reqwest::{
    Client, Method, Response, Url,
    header::{HeaderMap, SERVER},
    redirect, retry,
};
use tokio::time::timeout;

use super::{
    ModelError, failure,
    wire::{Format, Progress, Reader},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the usage of a whole reply, or the explanation of an error status.
const AFTERWORD: Duration = Duration::from_secs(2);
/// How long to wait for the end of a closed stream, without which the connection is not reused.
const LINGER: Duration = Duration::from_millis(100);

/// A client's type is nested so deeply that proving a handle which holds one `Send` could exceed the
/// compiler's recursion limit, also in a host's crate. The proof stops at a trait object.
type OpaqueClient = Box<dyn Borrow<Client> + Send + Sync>;

/// A URL to post to, and the connections to it.
pub struct Endpoint {
    url: Url,
    /// Built on first use, since loading certificates takes longer than the rest of start-up.
    client: OnceLock<Result<OpaqueClient, ModelError>>,
    /// Takes over once the server has shown itself to be llama.cpp, which promises to keep a
    /// connection open and closes it after each stream: a quick next request would be lost.
    unpooled: OnceLock<Result<OpaqueClient, ModelError>>,
    /// The client is the host's, so nothing takes over from it.
    is_hosts: bool,
}

impl Endpoint {
    pub fn new(url: Url) -> Self {
        Self {
            url,
            client: OnceLock::new(),
            unpooled: OnceLock::new(),
            is_hosts: false,
        }
    }

    /// The same URL, reached with a client of the host's.
    pub fn through(&self, client: Client) -> Self {
        Self {
            client: Ok(Box::new(client) as OpaqueClient).into(),
            is_hosts: true,
            ..Self::new(self.url.clone())
        }
    }

    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// The values in the URL's query that look like keys.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let pairs = self
            .url
            .query()
            .unwrap_or_default()
            .split('&')
            .filter_map(|pair| pair.split_once('='));
        pairs
            .filter(|(name, _)| names_secret(name))
            .map(|(_, value)| value)
    }

    /// The URL without its query, which may hold a key.
    fn address(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }

    /// Sends a request and waits for a successful status.
    pub async fn post(&self, headers: HeaderMap, body: Bytes) -> Result<Response, ModelError> {
        let client = self
            .unpooled
            .get()
            .unwrap_or_else(|| self.client.get_or_init(|| self.build_client(usize::MAX)));
        let pending = {
            let mut request = reqwest::Request::new(Method::POST, self.url.clone());
            *request.headers_mut() = headers;
            *request.body_mut() = Some(body.into());
            let client: &Client = (**client.as_ref().map_err(Clone::clone)?).borrow();
            client.execute(request)
        };
        let mut response = pending.await.map_err(|error| {
            failure::of_transport(&format!("no answer from {}", self.address()), error)
        })?;
        if !response.status().is_success() {
            return Err(Box::pin(explain(self.address(), response)).await);
        }
        if response
            .headers()
            .get(SERVER)
            .is_some_and(|name| name == "llama.cpp" && !self.is_hosts)
        {
            self.unpooled.get_or_init(|| self.build_client(0));
        }
        // The headers point into the connection's first buffer, and would keep it alive.
        *response.headers_mut() = HeaderMap::new();
        *response.extensions_mut() = Default::default();
        Ok(response)
    }

    fn build_client(&self, max_idle: usize) -> Result<OpaqueClient, ModelError> {
        let mut builder = Client::builder()
            .user_agent(concat!("subagent/", env!("CARGO_PKG_VERSION")))
            .pool_max_idle_per_host(max_idle)
            .redirect(redirect::Policy::none())
            .retry(retry::never());
        if self.url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        builder = match is_local(self.host()) {
            true => builder.no_proxy(),
            false => builder.connect_timeout(CONNECT_TIMEOUT),
        };
        let client = builder.build().map_err(|error| {
            let error = failure::of_transport("cannot set up an HTTP client", error);
            ModelError::Fatal(error.to_string())
        })?;
        Ok(Box::new(client))
    }
}

/// Whether a header or query parameter of this name may hold a key.
pub fn names_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let words = [
        "auth",
        "code",
        "cookie",
        "credential",
        "key",
        "pass",
        "secret",
        "sig",
        "token",
    ];
    words.iter().any(|word| name.contains(word))
}

/// The `abc` of `Bearer abc`, which a server may echo, or a variable hold, alone.
pub fn bare_key(value: &str) -> Option<&str> {
    value.split_whitespace().next_back()
}

fn is_local(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

async fn explain(address: String, mut response: Response) -> ModelError {
    let mut body = Vec::new();
    let read = async {
        while let Ok(Some(chunk)) = response.chunk().await
            && failure::keep(&mut body, &chunk)
        {}
    };
    // The status says enough if the body never comes.
    let _ = timeout(AFTERWORD, read).await;
    failure::of_response(&address, response.status(), response.headers(), &body)
}

/// Feeds `reader` all that `response` has to say.
pub async fn receive<F: Format>(
    response: &mut Response,
    reader: &mut Reader<'_, F>,
) -> Result<(), ModelError> {
    read_until(Progress::Whole, response, reader).await?;
    if reader.progress() == Progress::Whole {
        let rest = read_until(Progress::Closed, response, reader);
        timeout(AFTERWORD, rest).await.unwrap_or(Ok(()))?;
    }
    if reader.progress() == Progress::Closed {
        let drain = async { while let Ok(Some(_)) = response.chunk().await {} };
        let _ = timeout(LINGER, drain).await;
    }
    Ok(())
}

/// Feeds `reader` until it reaches `goal` or the body ends.
async fn read_until<F: Format>(
    goal: Progress,
    response: &mut Response,
    reader: &mut Reader<'_, F>,
) -> Result<(), ModelError> {
    let broken = |error| failure::of_transport("the stream broke off", error);
    while reader.progress() < goal
        && let Some(chunk) = response.chunk().await.map_err(broken)?
    {
        reader.feed(&chunk)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::is_local;

    #[test]
    fn only_this_machine_bypasses_proxies() {
        for host in ["localhost", "a.localhost", "127.0.0.2", "[::1]", "0.0.0.0"] {
            assert!(is_local(host), "{host}");
        }
        for host in ["localhost.example", "127.0.0.1.example", "192.0.2.1"] {
            assert!(!is_local(host), "{host}");
        }
    }
}
