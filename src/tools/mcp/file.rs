//! The `mcpServers` format.

use std::{collections::BTreeMap, env, num::NonZeroU64, time::Duration};

use serde::Deserialize;

/// Shorter values are no keys, and hiding them would garble messages.
const MIN_SECRET_BYTES: usize = 8;

#[derive(Default, Deserialize)]
pub(super) struct File {
    #[serde(rename = "mcpServers", alias = "servers")]
    servers: BTreeMap<String, Entry>,
}

/// One server. Keys that only other programs know are ignored.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Entry {
    #[serde(rename = "type")]
    pub transport: Option<String>,
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    disabled: bool,
    enabled: Option<bool>,
    timeout_ms: Option<NonZeroU64>,
    startup_timeout_ms: Option<NonZeroU64>,
}

impl File {
    /// The servers that are turned on, by name.
    pub fn enabled(mut self) -> Result<BTreeMap<String, Entry>, String> {
        let servers = &mut self.servers;
        servers.retain(|_, entry| !entry.disabled && entry.enabled != Some(false));
        match servers
            .iter()
            .find(|(_, entry)| entry.command.is_some() == entry.url.is_some())
        {
            Some((name, _)) => Err(format!("server `{name}` needs either `command` or `url`")),
            None => Ok(self.servers),
        }
    }
}

impl Entry {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.map_or(300_000, NonZeroU64::get))
    }

    pub fn startup_timeout(&self) -> Duration {
        Duration::from_millis(self.startup_timeout_ms.map_or(60_000, NonZeroU64::get))
    }

    /// This entry with its variables filled in, and the values in it that no message may show.
    pub fn expand(&self) -> Result<(Self, Vec<String>), String> {
        let mut entry = self.clone();
        let mut secrets = Vec::new();
        let single = [&mut entry.command, &mut entry.cwd, &mut entry.url];
        let texts = (single.into_iter().flatten())
            .chain(&mut entry.args)
            .chain(entry.env.values_mut())
            .chain(entry.headers.values_mut());
        for text in texts {
            *text = expand(text, &mut secrets)?;
        }
        secrets.extend(entry.env.values().chain(entry.headers.values()).cloned());
        // What follows `Bearer`.
        let tokens = entry
            .headers
            .values()
            .filter_map(|value| value.rsplit(' ').next());
        secrets.extend(tokens.map(Into::into));
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok((entry, secrets))
    }
}

/// Fills in `${NAME}` and `${NAME:-default}`, and adds what it took from the environment to `used`.
fn expand(mut text: &str, used: &mut Vec<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((variable, after)) = rest.split_once('}')
    {
        let (name, default) = match variable.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (variable, None),
        };
        let value = env::var(name)
            .ok()
            .filter(|value| !value.is_empty() || default.is_none());
        expanded += before;
        expanded += (value.as_deref().or(default))
            .ok_or_else(|| format!("it needs the environment variable {name}"))?;
        used.extend(value);
        text = after;
    }
    Ok(expanded + text)
}
