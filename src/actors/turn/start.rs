//! A generation's start-up: its directory, worktree and tools.

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::OwnedMutexGuard;

use super::Turns;
use crate::{
    actors::{
        delegate,
        environment::Site,
        job::{Isolation, Job},
    },
    protocol::{self, DELEGATE_TOOL},
    store::run,
    tools::{Git, Scope, Secrets, Stamps, Worktree},
};

impl Turns {
    pub(super) async fn start(
        job: Arc<Job>,
        busy: Arc<OwnedMutexGuard<()>>,
    ) -> Result<Self, String> {
        let (env, setup) = (&job.session.env, &job.plan.setup);
        let site = job.site(&busy).await?;
        let stamps = match setup.has_tool("write") && job.scope.get().is_none() {
            true => job.ask(|state, job| state.file_stamps(job)).await,
            false => None,
        };
        let scope = job.scope.get_or_init(|| {
            let artifacts = env
                .storage()
                .map(|storage| run::artifacts(storage, &job.run));
            Arc::new(Scope {
                place: job.place.clone(),
                run: job.run.clone(),
                reach: site.reach(job.plan.skill_folders.clone(), artifacts),
                cancel: job.cancel.clone(),
                values: env.values.clone(),
                secrets: env.secrets.clone(),
                processes: job.processes.clone(),
                stamps: stamps.map(|by_path| {
                    Stamps {
                        by_path,
                        ..Stamps::default()
                    }
                    .into()
                }),
            })
        });
        let is_from_code = env.options.agents.contains_key(&*setup.agent);
        let mut tools = env.options.toolbox.equip(setup, is_from_code).await?;
        tools.extend(delegate::tools(&job));
        // Small models favour the tools that come first.
        tools.sort_by_key(|offered| offered.definition.name != DELEGATE_TOOL);
        Ok(Self {
            scope: scope.clone(),
            definitions: tools
                .iter()
                .map(|offered| offered.definition.clone())
                .collect(),
            tools,
            conversation: Default::default(),
            busy,
            job,
        })
    }
}

impl Job {
    /// Where it works. A child that is continued may need this before the job itself has started.
    fn site<'a>(
        self: &'a Arc<Self>,
        busy: &'a Arc<OwnedMutexGuard<()>>,
    ) -> BoxFuture<'a, Result<&'a Site, String>> {
        Box::pin(self.site.get_or_try_init(|| async {
            let (env, setup) = (&self.session.env, &self.plan.setup);
            let above = match &self.parent {
                Some(parent) => parent.site(busy).await?.clone(),
                None => env.site_within(self.plan.ceiling.as_deref()),
            };
            let site = match setup.cwd.clone() {
                Some(cwd) => self.blocking(busy, move || above.enter(&cwd)).await?,
                None => above,
            };
            match setup.worktree {
                true => self.isolate(site, busy).await,
                false => Ok(site),
            }
        }))
    }

    /// Runs `work` on a thread, which a stop waits for.
    async fn blocking<T: Send + 'static>(
        &self,
        busy: &Arc<OwnedMutexGuard<()>>,
        work: impl FnOnce() -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let busy = busy.clone();
        let done = self.session.env.shared.disk.run(move || {
            let _busy = busy;
            work()
        });
        done.await.map_err(|error| error.message)?
    }

    /// The worktree's copy of `site`.
    async fn isolate(
        self: &Arc<Self>,
        site: Site,
        busy: &Arc<OwnedMutexGuard<()>>,
    ) -> Result<Site, String> {
        let env = &self.session.env;
        // Only the id and the commit are taken from the record, which may come from a snapshot.
        let known = self.isolation.lock().known.clone();
        let id = known.as_ref().map_or(self.run.run, |known| known.id);
        let path = match env.storage() {
            Some(storage) => storage.join(format!(".worktrees/{id}")),
            None => std::env::temp_dir().join(format!("subagent-{id}")),
        };
        let branch = format!("subagent/{}-{:08x}", self.id(), id.as_u128() as u32);
        let git = Git {
            processes: self.processes.clone(),
            hidden: Secrets((env.secrets)()).variables(),
        };
        let root = site.root.clone().ok_or("a worktree needs a workspace")?;
        let (cwd, base) = (site.cwd.clone(), known.as_ref().map(|it| it.base.clone()));
        let plan = move || Worktree::plan(git, &root, &cwd, &path, &branch, base.as_deref());
        let worktree = self.blocking(busy, plan).await?;

        let record = protocol::Worktree {
            id,
            path: worktree.path.clone(),
            branch: worktree.branch.clone(),
            base: worktree.base.clone(),
            changes: known.and_then(|known| known.changes),
        };
        *self.isolation.lock() = Isolation {
            known: Some(record.clone()),
            open: Some(worktree.clone()),
        };
        let recorded = self.with_slot(move |state, job| state.plan_worktree(job, record));
        recorded.await.ok_or("it was stopped")?;
        // It may touch the worktree's copy of what it could touch without one, and no more.
        let root = site
            .root
            .as_deref()
            .and_then(|root| worktree.counterpart(root));
        let copies = site
            .other_paths()
            .iter()
            .filter_map(|path| worktree.counterpart(path));
        let paths = Vec::from_iter(copies.chain(site.other_paths().iter().cloned()));
        Ok(Site {
            cwd: self.blocking(busy, move || worktree.open()).await?,
            ..Site::new(root, paths)
        })
    }
}
