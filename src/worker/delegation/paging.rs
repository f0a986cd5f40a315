//! What the actions of `subagent` and `pi_subagent` have in common.

use crate::{
    client::Client,
    protocol::{
        Info, Result, SubagentId,
        wire::{self, PAGE_BYTES, Target},
    },
};

pub fn ids(targets: &[Target]) -> Vec<SubagentId> {
    targets.iter().map(Target::id).collect()
}

/// For a reply that shows no output.
pub fn no_outputs(lengths: &[usize]) -> Vec<usize> {
    vec![0; lengths.len()]
}

impl Client {
    /// One page of an output, from `offset`.
    pub(super) async fn page(&self, id: SubagentId, offset: usize) -> Result<(Info, String)> {
        let seen = self.look(id).await?;
        let text = self.output(&seen, offset, PAGE_BYTES).await?;
        Ok((self.info(&seen), wire::page(&text).into()))
    }
}
