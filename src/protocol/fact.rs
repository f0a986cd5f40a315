//! What a session stores of each thing that happens.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Awaited, Bounds, Event, EventKind, History, Keyed, SubagentId, Timestamp, Usage, Wait, is_zero,
};

/// One entry of a session's journal: an [`Event`], with whatever else a replay needs.
///
/// A [`Store`](crate::store::Store) keeps it with serde.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fact {
    pub(crate) seq: u64,
    pub(crate) at: Timestamp,
    pub(crate) subagent_id: SubagentId,
    pub(crate) generation: u32,
    #[serde(flatten)]
    pub(crate) kind: EventKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) detail: Option<Detail>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Detail {
    /// With `Spawned` and `Resumed`.
    Terms(Box<Terms>),
    /// With `Requested`: what to count for the request if the process dies before it is over.
    Estimate(Estimate),
    /// With `Used`.
    Model(Arc<str>),
    /// With `Said`.
    Turn(u32),
    /// With `Waiting`.
    Wait(Wait),
    /// With the first `Asked` of a question: what its subagent knows it by.
    Key(Arc<str>),
    /// With `Delivered`: how many steering messages, unless it is all of them.
    Count(usize),
}

/// The terms on which a generation was accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Terms {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaited: Option<Awaited>,
    #[serde(skip_serializing_if = "is_zero", rename = "skipsParent")]
    pub skips_parent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keyed: Option<Keyed>,
    /// The session's bounds, if those are not the ones under which the last generation began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Arc<Bounds>>,
    /// The bounds of continued work, and of all that it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Arc<Bounds>>,
    /// For a fork: its parent's history, which its own begins with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited: Option<History>,
}

/// The tokens and dollars of a request's prompt, as guessed from its length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Estimate(pub u64, pub f64);

impl From<Estimate> for Usage {
    fn from(Estimate(input, cost): Estimate) -> Self {
        Self {
            input,
            estimated: input,
            cost,
            ..Self::default()
        }
    }
}

impl Fact {
    /// Its place in the journal, which is the [`Event::seq`] of its event.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// What subscribers are told of it.
    pub fn event(&self) -> Event {
        Event {
            seq: self.seq,
            at: self.at,
            subagent_id: self.subagent_id,
            generation: self.generation,
            kind: self.kind.clone(),
            wait: self.wait(),
            model: self.model().cloned(),
            turn: match self.detail {
                Some(Detail::Turn(turn)) => Some(turn),
                _ => None,
            },
        }
    }

    pub(crate) fn terms(&self) -> &Terms {
        static USUAL: Terms = Terms {
            awaited: None,
            skips_parent: false,
            step: None,
            keyed: None,
            bounds: None,
            ceiling: None,
            inherited: None,
        };
        match &self.detail {
            Some(Detail::Terms(terms)) => terms,
            _ => &USUAL,
        }
    }

    pub(crate) fn estimate(&self) -> Option<Estimate> {
        match self.detail {
            Some(Detail::Estimate(estimate)) => Some(estimate),
            _ => None,
        }
    }

    pub(crate) fn delivered(&self) -> usize {
        match self.detail {
            Some(Detail::Count(count)) => count,
            _ => usize::MAX,
        }
    }

    pub(crate) fn model(&self) -> Option<&Arc<str>> {
        match &self.detail {
            Some(Detail::Model(model)) => Some(model),
            _ => None,
        }
    }

    pub(crate) fn wait(&self) -> Option<Wait> {
        match self.detail {
            Some(Detail::Wait(wait)) => Some(wait),
            _ => None,
        }
    }

    /// The session's workspace, if this begins a generation in another than the last.
    pub(crate) fn new_workspace(&self) -> Option<&PathBuf> {
        match &self.kind {
            EventKind::Spawned { start, .. } | EventKind::Resumed { start, .. } => {
                start.workspace.as_ref()
            }
            _ => None,
        }
    }
}
