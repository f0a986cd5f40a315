//! One active generation: what it was launched with, and what outlives a restart of its actor.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::{stop::Stop, telemetry};
use crate::{
    client::{Client, LiveView, SessionPort, ToolCaller},
    protocol::{
        self, Bounds, Caller, Place, RunId, Setup, Transcript,
        session::{Briefing, Directive, Launch, Progress, RunKey},
    },
    tools::{self, Processes},
};

/// Held by a worker and by each of its tool calls and threads. See [`Run::tasks`].
pub type TaskGuard = Arc<OwnedMutexGuard<()>>;

pub struct Run {
    pub id: RunId,
    pub place: Place,
    pub setup: Arc<Setup>,
    pub ceiling: Option<Arc<Bounds>>,
    pub briefing: Briefing,
    /// The history that it was launched with, for its first worker. A later one reads the store.
    pub first_transcript: Mutex<Option<Transcript>>,
    /// The run in whose directories it works. Without one it works in the session's.
    pub works_for: Option<Arc<Run>>,
    pub port: Arc<SessionPort>,
    pub span: Span,
    pub live_view: Arc<LiveView>,
    /// Cancelled in the very step that decides its end.
    pub cancel: CancellationToken,
    /// Locked for as long as a worker or anything that it has started exists, so getting the lock
    /// confirms that they are all gone.
    pub tasks: Arc<tokio::sync::Mutex<()>>,
    /// Its commands, and the git that makes its worktree.
    pub processes: Arc<Processes>,
    /// Its worktree as the session has it on record, and while it is in use, the way to close it.
    pub worktree: Mutex<Option<(protocol::Worktree, Option<tools::Worktree>)>>,
}

impl Run {
    pub fn new(launch: Launch, port: Arc<SessionPort>, works_for: Option<Arc<Self>>) -> Self {
        let (place, caller) = (launch.place, port.take_caller(launch.run.run));
        let parent = caller.as_ref().or(works_for.as_ref().map(|it| &it.span));
        Self {
            span: telemetry::agent_span(parent, &place, &launch.setup),
            id: launch.run,
            place,
            setup: launch.setup,
            ceiling: launch.ceiling,
            briefing: launch.briefing,
            first_transcript: Some(launch.transcript).into(),
            works_for,
            port,
            live_view: Arc::default(),
            cancel: CancellationToken::new(),
            tasks: Arc::default(),
            processes: Arc::default(),
            worktree: launch.worktree.map(|known| (known, None)).into(),
        }
    }

    pub fn key(&self) -> RunKey {
        (&self.id).into()
    }

    pub fn caller(&self) -> Caller {
        Caller::inside(self.place.subagent, self.place.generation)
    }

    /// A client of its session, for its tool call with this number.
    pub fn client(&self, number: u32) -> Client {
        Client {
            port: self.port.clone(),
            caller: self.caller(),
            tool_caller: Some(ToolCaller {
                number,
                setup: self.setup.clone(),
                ceiling: self.ceiling.clone(),
                live_view: self.live_view.clone(),
            }),
        }
    }

    pub fn tell(&self, progress: Progress) {
        self.port.tell(self.key(), progress);
    }

    /// Waits for the session's word on a step, which may take until there is a slot, or a commit.
    pub fn ask(&self, progress: Progress) -> impl Future<Output = Result<Directive, Stop>> {
        let asked = self.port.ask(self.key(), progress);
        async {
            let directive = asked.await.map_err(Stop::refused)?;
            // Its end may have been decided while that word waited for a commit.
            (!self.cancel.is_cancelled())
                .then_some(directive)
                .ok_or(Stop::DECIDED)
        }
    }
}
