//! Identifiers. Each becomes a folder name, so none can be made from text that holds a path.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize, de};
use uuid::Uuid;

use super::{Code, Error};

/// The folder within a run's in which its worker may leave files.
pub(crate) const ARTIFACTS: &str = "artifacts";

/// Names a session: 1 to 128 of `A-Za-z0-9_-`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SessionId(Arc<str>);

impl SessionId {
    /// A new id. Later ones sort after earlier ones.
    pub fn generate() -> Self {
        Self(Uuid::now_v7().to_string().into())
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SessionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if super::text::is_name(text, 128) {
            return Ok(Self(text.into()));
        }
        Err(Code::InvalidRequest.with(format!(
            "{:?} is not a session id: use 1 to 128 of A-Z, a-z, 0-9, _ and -",
            super::text::head(text, 140)
        )))
    }
}

impl TryFrom<String> for SessionId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Names a subagent within its session: `sub-1`, `sub-2` and so on, never reused.
///
/// Ids sort in the order of spawning, so a parent comes before its children.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubagentId(pub(crate) u32);

impl SubagentId {
    /// The root of the tree, written `main`: the parent of every top-level subagent, and the
    /// main agent where a session has one.
    pub const MAIN: Self = Self(0);
}

impl FromStr for SubagentId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text == "main" {
            return Ok(Self::MAIN);
        }
        text.strip_prefix("sub-")
            .filter(|digits| !digits.starts_with(['0', '+']))
            .and_then(|digits| digits.parse().ok())
            .map(Self)
            .ok_or_else(|| {
                let text = super::text::head(text, 140);
                Code::NotFound.with(format!("{text:?} is not a subagent id such as sub-1"))
            })
    }
}

impl fmt::Display for SubagentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::MAIN => f.write_str("main"),
            Self(number) => write!(f, "sub-{number}"),
        }
    }
}

/// Has an id be the text that it shows and parses, in JSON and in debug output too.
macro_rules! written_as_displayed {
    ($name:ty) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(super) use written_as_displayed;

written_as_displayed!(SubagentId);

/// Names one generation's folder, relative to the storage folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    /// The session that ran it. After a restore, that may be another one.
    pub session: SessionId,
    /// The subagent whose generation it was.
    pub subagent: SubagentId,
    /// Sorts by time of creation.
    pub run: Uuid,
}

impl RunId {
    /// Its folder in the archive at `storage`.
    pub(crate) fn folder(&self, storage: &Path) -> PathBuf {
        storage.join(self.to_string())
    }

    /// `<storage>/<session>/<subagent>/<run>/artifacts`, where its tools may leave files.
    pub fn artifacts(&self, storage: &Path) -> PathBuf {
        self.folder(storage).join(ARTIFACTS)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.session, self.subagent, self.run)
    }
}

/// Where in which tree a model request or tool call comes from. No model can influence it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Place {
    /// The session.
    pub session: SessionId,
    /// The subagent, or [`SubagentId::MAIN`] for the main agent.
    pub subagent: SubagentId,
    /// The subagents above it, top level first.
    pub ancestors: Vec<SubagentId>,
    /// The name of the agent that it was made from.
    pub agent: Arc<str>,
    /// Its current generation, from 1.
    pub generation: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) context: Option<Arc<serde_json::Value>>,
}

impl Place {
    /// The place of the first subagent of a session called `test`, for calling a policy or a model in a test.
    pub fn new(agent: &str) -> Self {
        Self {
            session: SessionId("test".into()),
            subagent: SubagentId(1),
            ancestors: Vec::new(),
            agent: agent.into(),
            generation: 1,
            context: None,
        }
    }

    /// The same place, with this as the context of its task.
    ///
    /// # Panics
    /// If JSON cannot hold it.
    #[must_use]
    pub fn with_context(self, context: impl Serialize) -> Self {
        let context = Some(serde_json::json!(context).into());
        Self { context, ..self }
    }

    /// The [context](crate::Task::context) of the task that it works for.
    ///
    /// # Errors
    /// If there is none, or that is no `T`.
    pub fn context<T: de::DeserializeOwned>(&self) -> Result<T, Error> {
        read_context(self.context.as_deref())
    }
}

pub(crate) fn read_context<T: de::DeserializeOwned>(
    context: Option<&serde_json::Value>,
) -> Result<T, Error> {
    let context = context.ok_or_else(|| Code::NotFound.with("the task has no context"))?;
    // The error of serde would quote the value, and a model may read it.
    T::deserialize(context).map_err(|_| {
        let wanted = std::any::type_name::<T>();
        Code::InvalidRequest.with(format!("the task's context is no {wanted}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_id_holds_a_path() {
        for text in ["", "..", "a/b", "a b", "ü", &"a".repeat(129)] {
            assert!(text.parse::<SessionId>().is_err(), "{text}");
            assert!(serde_json::from_value::<SessionId>(text.into()).is_err());
        }
        for text in ["", "sub-", "sub-0", "sub-01", "sub-+1", "sub-1/..", "1"] {
            assert!(text.parse::<SubagentId>().is_err(), "{text}");
        }
        assert_eq!("sub-12".parse(), Ok(SubagentId(12)));
    }
}
