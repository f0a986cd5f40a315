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
    tools::{Processes, Scope, Worktree},
};

impl Turns {
    pub(super) async fn start(
        job: Arc<Job>,
        busy: Arc<OwnedMutexGuard<()>>,
    ) -> Result<Self, String> {
        let (env, setup) = (&job.session.env, &job.plan.setup);
        let site = job.site(&busy).await?;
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
                processes: Processes::default(),
            })
        });
        let mut tools = env.options.toolbox.equip(setup).await?;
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
                None => env.site.clone(),
            };
            if setup.cwd.is_none() && !setup.worktree {
                return Ok(above);
            }
            let (job, busy) = (self.clone(), busy.clone());
            let entered = env.shared.disk.run(move || {
                let _busy = busy;
                job.enter(above)
            });
            entered.await.map_err(|error| error.message)?
        }))
    }

    /// Blocks.
    fn enter(self: &Arc<Self>, mut site: Site) -> Result<Site, String> {
        let (env, setup) = (&self.session.env, &self.plan.setup);
        if let Some(cwd) = &setup.cwd {
            site = site.enter(cwd)?;
        }
        if !setup.worktree {
            return Ok(site);
        }
        // Only the id and the commit are taken from the record, which may come from a snapshot.
        let known = self.isolation.lock().known.clone();
        let id = known.as_ref().map_or(self.run.run, |known| known.id);
        let path = match env.storage() {
            Some(storage) => storage.join(format!(".worktrees/{id}")),
            None => std::env::temp_dir().join(format!("subagent-{id}")),
        };
        let branch = format!("subagent/{}-{:08x}", self.id(), id.as_u128() as u32);
        let open = Worktree::open(
            &site.cwd,
            &path,
            &branch,
            known.as_ref().map(|known| &*known.base),
        )?;

        // It may touch the worktree's copy of what it could touch without one, and no more.
        let writable = site
            .writable
            .iter()
            .filter_map(|folder| open.counterpart(folder));
        let site = Site {
            cwd: open.cwd.clone(),
            writable: writable.chain(env.allowed_paths.iter().cloned()).collect(),
        };
        let worktree = protocol::Worktree {
            id,
            path: open.path.clone(),
            branch,
            base: open.base.clone(),
            changes: known.and_then(|known| known.changes),
        };
        *self.isolation.lock() = Isolation {
            known: Some(worktree.clone()),
            open: Some(open),
        };
        self.tell(move |state, job| state.isolated(job, Some(worktree)));
        Ok(site)
    }
}
