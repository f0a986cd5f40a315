//! Keys and header values as Pi's files write them: text with `$VARIABLES`, or a `!command`.

use std::{process::Stdio, sync::Arc, time::Duration};

use tokio::{
    process::Command,
    sync::Mutex,
    time::{Instant, timeout},
};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// Short enough for a token that expires, long enough not to run a command for every request.
const COMMAND_LIFETIME: Duration = Duration::from_secs(300);

/// Looks up a variable, which if it is set is not blank.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Fills in `$NAME` and `${NAME}`; `$$` and `$!` stand for `$` and `!`. A value that is just the
/// name of a variable that is set, as earlier versions of Pi wrote it, is that variable.
pub fn expand(value: &str, env: Env) -> Result<String, String> {
    let value = value.trim();
    if is_name(value)
        && !value.contains(char::is_lowercase)
        && let Some(value) = env(value)
    {
        return Ok(value);
    }
    let mut expanded = String::new();
    let mut rest = value;
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        let braced = after.strip_prefix('{').and_then(|it| it.split_once('}'));
        let bare = || after.split_at(after.find(|c| !is_name_char(c)).unwrap_or(after.len()));
        let (name, after_name) = braced.unwrap_or_else(bare);
        rest = if is_name(name) {
            expanded += &env(name).ok_or_else(|| format!("the variable {name} is not set"))?;
            after_name
        } else if after.starts_with(['$', '!']) {
            expanded += &after[..1];
            &after[1..]
        } else {
            expanded += "$";
            after
        };
    }
    Ok(expanded + rest)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_name(text: &str) -> bool {
    text.chars().all(is_name_char) && text.starts_with(|c: char| !c.is_ascii_digit())
}

/// A shell command that prints a key.
pub struct KeyCommand {
    command: String,
    last: Mutex<Option<(Instant, String)>>,
}

impl KeyCommand {
    /// `None` unless `value` begins with `!`.
    pub fn parse(value: &str) -> Option<Arc<Self>> {
        let command = value.trim().strip_prefix('!')?.into();
        let last = Mutex::default();
        Some(Arc::new(Self { command, last }))
    }

    pub async fn key(self: Arc<Self>) -> Result<String, String> {
        // Held while the command runs, so that a password manager asks once.
        let mut last = self.last.lock().await;
        if let Some((_, key)) = last
            .as_ref()
            .filter(|(at, _)| at.elapsed() < COMMAND_LIFETIME)
        {
            return Ok(key.clone());
        }
        let mut shell = Command::new("sh");
        shell.args(["-c", &self.command]).stdin(Stdio::null());
        let output = timeout(COMMAND_TIMEOUT, shell.kill_on_drop(true).output())
            .await
            .map_err(|_| format!("its command took more than {COMMAND_TIMEOUT:?}"))?
            .map_err(|error| format!("its command did not start: {error}"))?;
        let key = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        if !output.status.success() || key.is_empty() {
            return Err(format!("its command gave none ({})", output.status));
        }
        *last = Some((Instant::now(), key.clone()));
        Ok(key)
    }
}
