//! A session's state as a value.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, de};
use uuid::Uuid;

use super::{Code, Result, Transcript, Tree};

/// The version of snapshots, journals and run files that this release writes.
pub(crate) const FORMAT_VERSION: u32 = 2;

/// The state of a session at one instant, for [`Session::restore`](crate::Session::restore).
///
/// Store it with serde. With an archive it is small: records, receipts, previews and relative
/// references to checkpoints. Without one it holds the histories too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    version: Version,
    pub(crate) tree: Tree,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) inline: Inline,
}

/// The outputs and histories that a snapshot carries, by run.
pub(crate) type Inline = BTreeMap<Uuid, InlineRun>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct InlineRun {
    pub output: Option<Arc<str>>,
    pub checkpoint: Option<Transcript>,
}

impl Snapshot {
    pub(crate) fn new(tree: Tree, inline: Inline) -> Self {
        Self {
            version: Version,
            tree,
            inline,
        }
    }

    /// Reads a snapshot from JSON.
    ///
    /// # Errors
    /// [`Code::InvalidRequest`], naming the cause, if it is malformed or from a later release.
    pub fn from_json(json: &serde_json::Value) -> Result<Self> {
        let bad = |error: &dyn Display| Code::InvalidRequest.with(format!("bad snapshot: {error}"));
        // The version comes first: a later format is not a malformed one.
        let version = json.get("version").map(Version::deserialize).transpose();
        version.map_err(|error| bad(&error))?;
        serde_path_to_error::deserialize(json).map_err(|error| bad(&error))
    }
}

/// A version field, which refuses any version that this release cannot read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Version;

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        FORMAT_VERSION.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            1..=FORMAT_VERSION => Ok(Self),
            other => Err(de::Error::custom(format!(
                "it has format version {other}, and this release reads versions 1 to {FORMAT_VERSION}"
            ))),
        }
    }
}
