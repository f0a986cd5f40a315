//! The folders and disk of a scenario, and the supervisors made from them.

use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};

use serde_json::json;

use super::{
    Grant, function,
    player::{FOREIGN_MODEL, Player, Script},
    setting::{FUNCTION, HEIR, ISOLATED, STRICT, Setting, TYPED},
    subject::Subject,
    tools::{self, CHANGE, DENIED, FORBIDDEN, Folders, GATED, PRIVILEGED, WORK, Watched},
    witness::{SESSIONS, Witness},
};
use crate::{
    Agent, OnChildFailure, RestartPolicy, Result, Session, SessionBuilder, Supervisor,
    models::ModelInfo, testkit::FaultyDisk, tools::Tool,
};

/// What stays the same when the sessions are opened again.
pub struct World<'a> {
    subject: &'a Subject,
    pub setting: Setting,
    pub witness: Arc<Witness>,
    pub script: Arc<Script>,
    pub folders: Arc<Folders>,
    pub disk: FaultyDisk,
    _scratch: tempfile::TempDir,
}

impl<'a> World<'a> {
    pub fn new(subject: &'a Subject, setting: Setting) -> Self {
        let scratch = tempfile::tempdir().expect("a scratch folder");
        let folders = Folders(scratch.path().canonicalize().expect("a scratch folder"));
        for grant in [Grant::Narrow, Grant::Elsewhere] {
            fs::create_dir_all(folders.workspace(grant)).expect("a scratch folder");
        }
        fs::create_dir(folders.allowed_path()).expect("a scratch folder");
        if setting.git {
            let commit = "-c user.name=subject -c user.email=subject@example.invalid -c commit.gpgSign=false \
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
        witness.evidence().report = subject.blank_report();
        Self {
            subject,
            setting,
            witness,
            script: Arc::new(Script::new(subject, setting)),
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
            Agent::new(name, "Does anything.")
                .tools(["*", "delegate", "subagent", "ask", FORBIDDEN])
        };
        let agents = [
            any("any"),
            any("plain").tools(["*", "delegate", "ask"]),
            any(TYPED).output(json!({"type": "string"})),
            any(ISOLATED).worktree(),
            any(HEIR).fork(),
            any(STRICT)
                .on_child_failure(OnChildFailure::Cancel)
                .deadline(Duration::from_millis(if self.setting.real {
                    40
                } else {
                    1500
                }))
                .restart(RestartPolicy {
                    max_restarts: 1,
                    backoff,
                    ..RestartPolicy::default()
                }),
        ];
        let mut builder = (self.disk.under(Supervisor::builder()))
            .model(self.player(FOREIGN_MODEL))
            .policy(tools::supervisors_policy)
            .max_concurrent(self.setting.all_slots)
            .restart(RestartPolicy {
                backoff,
                ..RestartPolicy::default()
            });
        let (script, witness) = (self.script.clone(), self.witness.clone());
        let call = move |cx, prompt| function::call(cx, prompt, script.clone(), witness.clone());
        builder = builder.agent_fn(Agent::new(FUNCTION, "Orchestrates."), call);
        if self.setting.attended {
            builder = builder.attended();
        }
        builder.root.seed = Some(self.setting.seed);
        let agents = agents
            .into_iter()
            .chain(self.subject.agents.iter().cloned());
        builder = agents.fold(builder, |builder, agent| builder.agent(agent));
        if let Some(policy) = self.subject.policy.clone() {
            let witness = self.witness.clone();
            builder = builder.policy(move |place, action| {
                tools::count_verdict(witness.clone(), policy.clone(), place, action)
            });
        }
        if self.setting.archived {
            builder = builder.archive(self.storage());
        }
        (self.subject.configure)(builder).start().await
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
        let users = self.subject.tools.iter().map(|(tool, _)| tool.clone());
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
            .tool(function::fan_out())
            .await
    }
}
