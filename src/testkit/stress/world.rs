//! The random limits, folders and disk of a scenario, and the supervisors made from them.

use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};

use fastrand::Rng;
use serde_json::json;

use super::{
    Grant, Stress,
    player::{FOREIGN_MODEL, ISOLATED, Player, Script, TYPED},
    tools::{self, CHANGE, DENIED, FORBIDDEN, Folders, GATED, PRIVILEGED, WORK, Watched},
    witness::{SESSIONS, Witness},
};
use crate::{
    Agent, CompletionNotify, Limits, RestartPolicy, Result, Session, SessionBuilder, Supervisor,
    models::ModelInfo, testkit::FaultyDisk, tools::Tool,
};

/// What the seed decides, other than the steps and the model's replies.
#[derive(Clone, Copy)]
pub struct Setting {
    pub seed: u64,
    pub real: bool,
    pub archived: bool,
    /// Whether the workspaces are in a git repository, so that agents can have worktrees.
    git: bool,
    limits: Limits,
    all_slots: usize,
    context_window: Option<u64>,
}

impl Setting {
    pub fn draw(stress: &Stress, seed: u64, real: bool, rng: &mut Rng) -> Self {
        use CompletionNotify::{Auto, Steer};
        Self {
            seed,
            real,
            archived: rng.u8(..4) > 0,
            git: rng.u8(..4) == 0 && real || stress.agents.iter().any(|agent| agent.worktree),
            limits: Limits {
                max_concurrent_subagents: rng.usize(1..=4),
                max_conversations: rng.usize(6..30),
                max_depth: rng.usize(2..=5),
                max_turns: rng.u32(4..16),
                max_requests: rng.u64(10..60),
                max_tokens: (rng.u8(..3) == 0).then(|| rng.u64(500..5000)),
                completion_notify: [Auto, Steer, CompletionNotify::None][rng.usize(..3)],
                stall_timeout_ms: if real { 60_000 } else { 1000 },
                ..Limits::default()
            },
            all_slots: rng.usize(1..=8),
            context_window: (rng.u8(..4) == 0).then_some(600),
        }
    }

    /// The agents to spawn, each as often as it should be drawn.
    pub fn agents<'a>(&self, stress: &'a Stress) -> Vec<&'a str> {
        let own = ["any", "any", "any", "plain", TYPED].into_iter();
        let own = own.chain(self.git.then_some(ISOLATED));
        own.chain(stress.agents.iter().map(|agent| &*agent.name))
            .collect()
    }

    pub fn limits(&self, grant: Grant) -> Limits {
        let more = if grant == Grant::Wide { 3 } else { 1 };
        Limits {
            max_depth: self.limits.max_depth * more as usize,
            max_turns: self.limits.max_turns * more,
            max_requests: self.limits.max_requests * u64::from(more),
            max_tokens: self.limits.max_tokens.map(|it| it * u64::from(more)),
            ..self.limits
        }
    }

    pub fn describe(&self) -> String {
        let Limits {
            max_concurrent_subagents: slots,
            max_turns,
            max_requests,
            ..
        } = self.limits;
        let archive = if self.archived {
            "an archive"
        } else {
            "no archive"
        };
        format!("{archive}; slots: {slots}, turns: {max_turns}, requests: {max_requests}")
    }
}

/// What stays the same when the sessions are opened again.
pub struct World<'a> {
    stress: &'a Stress,
    pub setting: Setting,
    pub witness: Arc<Witness>,
    pub script: Arc<Script>,
    pub folders: Arc<Folders>,
    pub disk: FaultyDisk,
    _scratch: tempfile::TempDir,
}

impl<'a> World<'a> {
    pub fn new(stress: &'a Stress, setting: Setting) -> Self {
        let scratch = tempfile::tempdir().expect("a scratch folder");
        let folders = Folders(scratch.path().canonicalize().expect("a scratch folder"));
        for grant in [Grant::Narrow, Grant::Elsewhere] {
            fs::create_dir_all(folders.workspace(grant)).expect("a scratch folder");
        }
        fs::create_dir(folders.allowed_path()).expect("a scratch folder");
        if setting.git {
            let commit = "-c user.name=stress -c user.email=stress@example.invalid -c commit.gpgSign=false \
                commit -q --no-verify --allow-empty -m first";
            for arguments in ["init -q", commit] {
                let mut git = Command::new("git");
                let git = git
                    .env_clear()
                    .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
                let git = git
                    .args(arguments.split_whitespace())
                    .current_dir(&folders.0);
                assert!(
                    git.status().is_ok_and(|it| it.success()),
                    "worktrees need git"
                );
            }
        }
        let witness = Witness::new((setting.limits.max_concurrent_subagents, setting.all_slots));
        witness.evidence().report = stress.blank_report();
        Self {
            stress,
            setting,
            witness,
            script: Arc::new(Script::new(stress, setting)),
            folders: Arc::new(folders),
            disk: FaultyDisk::volatile(!setting.real),
            _scratch: scratch,
        }
    }

    pub fn storage(&self) -> PathBuf {
        self.folders.0.join("archive")
    }

    fn player(&self, name: &str) -> Player {
        let mut info = ModelInfo::new(name);
        info.context_window = self.setting.context_window;
        Player {
            info,
            script: self.script.clone(),
            witness: self.witness.clone(),
        }
    }

    pub async fn supervisor(&self) -> Result<Supervisor> {
        let backoff = Duration::from_millis(if self.setting.real { 1 } else { 100 });
        let any = |name| {
            Agent::new(name, "Does anything.").tools(["*", "delegate", "subagent", FORBIDDEN])
        };
        let agents = [
            any("any"),
            any("plain").tools(["*", "delegate"]),
            any(TYPED).output(json!({"type": "string"})),
            any(ISOLATED).worktree(),
        ];
        let mut builder = (self.disk.under(Supervisor::builder()))
            .model(self.player(FOREIGN_MODEL))
            .policy(tools::supervisors_policy)
            .max_concurrent(self.setting.all_slots)
            .restart(RestartPolicy {
                backoff,
                ..RestartPolicy::default()
            });
        builder.root.seed = Some(self.setting.seed);
        let agents = agents.into_iter().chain(self.stress.agents.iter().cloned());
        builder = agents.fold(builder, |builder, agent| builder.agent(agent));
        if let Some(policy) = self.stress.policy.clone() {
            let witness = self.witness.clone();
            builder = builder.policy(move |place, action| {
                tools::count_verdict(witness.clone(), policy.clone(), place, action)
            });
        }
        if self.setting.archived {
            builder = builder.archive(self.storage());
        }
        (self.stress.configure)(builder).start().await
    }

    pub async fn session(
        &self,
        supervisor: &Supervisor,
        index: usize,
        grant: Grant,
    ) -> Result<Session> {
        let built_in = self
            .setting
            .real
            .then(crate::tools::built_in)
            .into_iter()
            .flatten();
        let users = self.stress.tools.iter().map(|(tool, _)| tool.clone());
        let own = [WORK, DENIED, PRIVILEGED, FORBIDDEN].map(tools::work);
        let own = own
            .into_iter()
            .chain([GATED, CHANGE].map(|name| Arc::new(tools::work(name).in_order()) as _));
        let all = Vec::from_iter(built_in.chain(users).chain(own));
        let names = all.iter().map(|tool| tool.definition().name.clone());
        let granted = Vec::from_iter(
            names.filter(|name| name != FORBIDDEN && (name != PRIVILEGED || grant == Grant::Wide)),
        );
        let builder = supervisor
            .session(SESSIONS[index])
            .model(self.player("own/model"))
            .policy(tools::sessions_policy)
            .workspace(self.folders.workspace(grant))
            .limits(self.setting.limits(grant));
        let paths = (grant == Grant::Wide).then(|| self.folders.allowed_path());
        let builder = paths.into_iter().fold(builder, SessionBuilder::allow_path);
        let watched = all.into_iter().map(|tool| Watched {
            tool,
            witness: self.witness.clone(),
            folders: self.folders.clone(),
        });
        watched
            .fold(builder, |builder, tool| builder.tool(tool))
            .grant_only(granted)
            .await
    }
}
