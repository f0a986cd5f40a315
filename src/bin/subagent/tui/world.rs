//! The session as the UI last saw it.

use std::sync::Arc;

use subagent::{Info, Usage, config::Definitions};

use crate::show;

/// What the pages show.
#[derive(Default)]
pub struct World {
    pub main: Option<Info>,
    /// Depth first.
    pub tree: Vec<Info>,
    pub usage: Usage,
    pub definitions: Arc<Definitions>,
}

impl World {
    /// The main agent, if it is at work.
    pub fn busy_main(&self) -> Option<&Info> {
        self.main.as_ref().filter(|main| !main.status.has_ended())
    }

    pub fn is_cut_off(&self) -> bool {
        self.main.iter().chain(&self.tree).any(show::is_cut_off)
    }
}
