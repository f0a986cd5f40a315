//! Holding a session's events against the strategies of its agents.

use std::collections::BTreeMap;

use crate::{Event, EventKind, OnChildFailure, Reason, Start, Strategy, SubagentId, Timestamp};

/// The generations that have begun since the session was opened, and whose ends are not yet decided.
#[derive(Default)]
pub struct Strategies(BTreeMap<SubagentId, Watched>);

struct Watched {
    /// The parent that it works for, unless it works for the host.
    parent: Option<SubagentId>,
    strategy: Strategy,
    due: Option<Timestamp>,
    /// The sibling whose failure it should have been cancelled with.
    failed_sibling: Option<SubagentId>,
}

impl Strategies {
    /// Says how `event` goes against a strategy, if it does. `parent` is that of its subagent.
    pub fn hear(&mut self, event: &Event, parent: Option<SubagentId>) -> Option<String> {
        let id = event.subagent_id;
        match &event.kind {
            EventKind::Spawned { start, .. } | EventKind::Resumed { start, .. } => {
                self.began(event, start, parent)
            }
            EventKind::Ending { outcome } => {
                let ended = self.0.remove(&id)?;
                if let Some(sibling) = ended
                    .failed_sibling
                    .filter(|_| outcome.reason != Some(Reason::SiblingFailed))
                {
                    return Some(format!("{id} was not cancelled when {sibling} failed"));
                }
                let parent = ended.parent.filter(|it| {
                    self.0
                        .get(it)
                        .is_some_and(|it| it.strategy.on_child_failure == OnChildFailure::Cancel)
                });
                if outcome.reason == Some(Reason::SiblingFailed)
                    && ended.failed_sibling.is_none()
                    && ended.parent.is_some_and(|it| self.0.contains_key(&it))
                {
                    return Some(format!(
                        "{id} was cancelled for a sibling, and need not have been"
                    ));
                } else if parent.is_some() && outcome.is_failure() {
                    let siblings = self.0.values_mut().filter(|it| it.parent == parent);
                    siblings.for_each(|it| it.failed_sibling = Some(id));
                }
            }
            EventKind::Requested { .. } | EventKind::ToolStarted { .. } => {
                let watched = self.0.get(&id)?;
                if let Some(sibling) = watched.failed_sibling {
                    return Some(format!("{id} works on after {sibling} has failed"));
                } else if watched.due.is_some_and(|due| event.at >= due) {
                    return Some(format!("{id} works on past its deadline"));
                }
            }
            _ => {}
        }
        None
    }

    fn began(&mut self, event: &Event, start: &Start, parent: Option<SubagentId>) {
        let (id, strategy) = (event.subagent_id, start.setup.strategy);
        let watched = Watched {
            parent: parent.filter(|_| start.payer != id),
            strategy,
            due: strategy.deadline_ms.map(|it| event.at + it),
            failed_sibling: None,
        };
        self.0.insert(id, watched);
    }
}
