//! One configured server, across its restarts.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rmcp::{Peer, RoleClient, ServiceError, model::ClientRequest};
use tokio::time::timeout;

use super::{
    connection::{Connection, cause},
    file::Entry,
};
use crate::protocol::text::as_name;

/// Leaves a tool's own name 17 of the 64 characters that providers allow.
const MAX_NAME_BYTES: usize = 40;
/// How long a server that let a request time out has to show that it is alive.
const PING_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Server {
    pub name: String,
    /// `mcp__<name>__`
    pub prefix: String,
    entry: Entry,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Server {
    /// Refuses names under which granting one server's tools would grant another's.
    pub fn all(entries: BTreeMap<String, Entry>) -> Result<Vec<Arc<Self>>, String> {
        let mut servers = Vec::new();
        for (name, entry) in entries {
            let valid = as_name(name.trim());
            if valid.is_empty() || valid.len() > MAX_NAME_BYTES {
                return Err(format!(
                    "server `{name}` needs a name of 1 to {MAX_NAME_BYTES} characters"
                ));
            }
            servers.push(Arc::new(Self {
                name,
                prefix: format!("mcp__{valid}__"),
                entry,
                connection: Mutex::new(None),
            }));
        }
        servers.sort_by(|a, b| a.prefix.cmp(&b.prefix));
        match servers
            .array_windows()
            .find(|[a, b]| b.prefix.starts_with(&a.prefix))
        {
            Some([a, b]) => Err(format!(
                "the tools of `{}` and `{}` would both begin with `{}`; rename one",
                a.name, b.name, a.prefix
            )),
            None => Ok(servers),
        }
    }

    /// Sends one request, at most once, starting the server first if need be.
    ///
    /// Dropping the future cancels the request, but not the start.
    pub async fn request<T, F: Future<Output = Result<T, ServiceError>>>(
        &self,
        send: impl FnOnce(Peer<RoleClient>) -> F,
    ) -> Result<T, String> {
        let fail = |what: String| format!("MCP server `{}` {what}", self.name);
        let not_started = |cause| {
            fail(format!(
                "did not start: {cause}\nMend it in mcp.json, or give it `\"disabled\": true` there."
            ))
        };
        let connection = self.connection().map_err(not_started)?;
        let peer = connection.ready().await.map_err(not_started)?;

        let limit = self.entry.timeout();
        let lost = match timeout(limit, send(peer.clone())).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(ServiceError::McpError(error))) => {
                return Err(fail(format!(
                    "refused: {}",
                    connection.censor(&error.message)
                )));
            }
            Ok(Err(error @ (ServiceError::TransportClosed | ServiceError::TransportSend(_)))) => {
                self.retire(&connection);
                let last_words = connection.last_words().await;
                format!(
                    "was lost: {}",
                    last_words.unwrap_or_else(|| connection.censor(&cause(&error)))
                )
            }
            Ok(Err(error)) => format!("answered badly: {}", connection.censor(&cause(&error))),
            Err(_) => {
                let ping = peer.send_request(ClientRequest::PingRequest(Default::default()));
                let pong = timeout(limit.min(PING_TIMEOUT), ping).await;
                if !matches!(pong, Ok(Ok(_) | Err(ServiceError::McpError(_)))) {
                    self.retire(&connection);
                }
                format!("did not answer within {limit:?} (`timeoutMs`)")
            }
        };
        Err(fail(lost) + "\nThe request may or may not have taken effect, and was not repeated.")
    }

    fn connection(&self) -> Result<Arc<Connection>, String> {
        let mut current = self.connection.lock();
        if let Some(connection) = current
            .as_ref()
            .filter(|connection| !connection.has_ended())
        {
            return Ok(connection.clone());
        }
        Ok(current
            .insert(Arc::new(Connection::start(&self.entry)?))
            .clone())
    }

    /// Makes the next request start afresh. `connection` closes once its own requests have ended.
    fn retire(&self, connection: &Arc<Connection>) {
        self.connection
            .lock()
            .take_if(|current| Arc::ptr_eq(current, connection));
    }
}
