//! The random limits, folders and disk of a scenario, and the supervisors made from them.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;

use super::{
    Stress,
    player::{Cast, FOREIGN_MODEL, Player, work_tool},
    witness::{FORBIDDEN, Witness},
};
use crate::{
    Agent, CompletionNotify, Limits, RestartPolicy, Result, Session, Supervisor, models::ModelInfo,
    testkit::FaultyDisk, tools,
};

const SESSION: &str = "stress";

/// What stays the same when the session is opened again.
pub struct World<'a> {
    stress: &'a Stress,
    seed: u64,
    pub cast: Arc<Cast>,
    pub limits: Limits,
    pub folder: tempfile::TempDir,
    pub archived: bool,
    pub disk: FaultyDisk,
}

impl<'a> World<'a> {
    pub fn new(stress: &'a Stress, seed: u64, real: bool, rng: &mut Rng) -> Self {
        let folder = tempfile::tempdir().expect("a scratch folder");
        fs::create_dir(folder.path().join("workspace")).expect("a scratch folder");
        let agents = stress.agents.iter().map(|agent| agent.name.clone());
        let tools = stress
            .tools
            .iter()
            .map(|(tool, arguments)| (tool.definition().name.clone(), arguments.clone()));
        let notify = [
            CompletionNotify::Auto,
            CompletionNotify::Steer,
            CompletionNotify::None,
        ];
        Self {
            stress,
            seed,
            cast: Arc::new(Cast {
                rng: Mutex::new(rng.fork()),
                real,
                agents: agents
                    .chain(["any", "any", "plain"].map(String::from))
                    .collect(),
                tools: tools.collect(),
                calm: Default::default(),
            }),
            limits: Limits {
                max_concurrent_subagents: rng.usize(1..=4),
                max_conversations: rng.usize(6..30),
                max_depth: rng.usize(2..=5),
                max_turns: rng.u32(4..16),
                max_requests: rng.u64(10..60),
                completion_notify: notify[rng.usize(..3)],
                stall_timeout_ms: if real { 60_000 } else { 1000 },
                ..Limits::default()
            },
            folder,
            archived: rng.u8(..4) > 0,
            disk: if real {
                FaultyDisk::new()
            } else {
                FaultyDisk::inline()
            },
        }
    }

    pub fn storage(&self) -> PathBuf {
        self.folder.path().join("archive")
    }

    fn player(&self, name: &str, witness: &Arc<Witness>) -> Player {
        Player {
            info: ModelInfo::new(name),
            cast: self.cast.clone(),
            witness: witness.clone(),
        }
    }

    pub async fn supervisor(&self, witness: &Arc<Witness>) -> Result<Supervisor> {
        let backoff = Duration::from_millis(if self.cast.real { 1 } else { 100 });
        let mut builder = (self.disk.under(Supervisor::builder()))
            .model(self.player(FOREIGN_MODEL, witness))
            .agent(
                Agent::new("any", "Does anything.").tools(["*", "delegate", "subagent", FORBIDDEN]),
            )
            .agent(Agent::new("plain", "Only delegates.").tools(["*", "delegate"]))
            .restart(RestartPolicy {
                backoff,
                ..RestartPolicy::default()
            })
            .workspace(self.folder.path().join("workspace"));
        builder.root.seed = Some(self.seed);
        builder = self
            .stress
            .agents
            .iter()
            .cloned()
            .fold(builder, |builder, agent| builder.agent(agent));
        if self.archived {
            builder = builder.archive(self.storage());
        }
        (self.stress.configure)(builder).start().await
    }

    pub async fn session(
        &self,
        supervisor: &Supervisor,
        witness: &Arc<Witness>,
    ) -> Result<Session> {
        let built_in = self.cast.real.then(tools::built_in).into_iter().flatten();
        let own = self.stress.tools.iter().map(|(tool, _)| tool.clone());
        let granted: Vec<_> = built_in.chain(own).chain([work_tool("work")]).collect();
        let names: Vec<_> = granted
            .iter()
            .map(|tool| tool.definition().name.clone())
            .collect();
        let builder = supervisor
            .session(SESSION)
            .model(self.player("own/model", witness))
            .limits(self.limits);
        let all = granted.into_iter().chain([work_tool(FORBIDDEN)]);
        all.fold(builder, |builder, tool| builder.tool(witness.watch(tool)))
            .grant_only(names)
            .await
    }
}
