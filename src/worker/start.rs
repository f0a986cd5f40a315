//! A generation's start-up: its model, directories, worktree and tools.

use std::{path::PathBuf, sync::Arc};

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::{
    ask,
    calls::Toolset,
    delegation,
    run::{Run, TaskGuard},
    stop::Stop,
};
use crate::{
    environment::Directories,
    models::Model,
    protocol::{self, DELEGATE_TOOL, Reason, Transcript, session::Progress},
    tools::{Git, Secrets, Stamps, ToolEnvironment, Worktree},
};

fn failed(why: impl ToString) -> Stop {
    Stop::by_runtime(Reason::Startup, why.to_string())
}

/// Its model, which is still paused if the work was cut off while the provider asked for that.
pub fn model(run: &Run) -> Result<Option<Arc<dyn Model>>, Stop> {
    let (env, name) = (&run.port.env, &run.setup.model);
    let model = (!name.is_empty()).then(|| env.options.models.resolve(name));
    let model = model.transpose().map_err(failed)?;
    if let Some((model, until)) = model.as_ref().zip(run.briefing.paused_until) {
        let left = env.shared.clock.instant(until) - Instant::now();
        env.shared.cooldowns.begin(model.info().account, left);
    }
    Ok(model)
}

pub async fn toolset(
    run: &Arc<Run>,
    guard: TaskGuard,
    transcript: &Transcript,
) -> Result<Toolset, Stop> {
    let (env, setup) = (&run.port.env, &run.setup);
    let directories = directories(run, &guard).await?;
    let artifacts = env.store.folder().map(|folder| run.id.artifacts(folder));
    let stamps = || {
        let (by_path, unseen) = transcript.stamps();
        Stamps {
            by_path,
            unseen,
            ..Stamps::default()
        }
    };
    let environment = ToolEnvironment {
        place: run.place.clone(),
        run: run.id.clone(),
        owner: Arc::downgrade(run) as _,
        paths: directories.grant(skill_folders(run).await, artifacts),
        cancel: run.cancel.clone(),
        values: env.values.clone(),
        secrets: env.secrets.clone(),
        processes: run.processes.clone(),
        stamps: setup.has_tool("write").then(|| stamps().into()),
        attachments: Default::default(),
    };
    let is_from_code = env.options.agents.contains_key(&*setup.agent);
    let mut tools = env
        .options
        .toolbox
        .equip(setup, is_from_code)
        .await
        .map_err(failed)?;
    tools.extend(delegation::tools(run).chain(ask::tool(run)));
    // Small models favour the tools that come first.
    tools.sort_by_key(|offered| offered.definition.name != DELEGATE_TOOL);
    Ok(Toolset::new(tools, environment, guard))
}

async fn skill_folders(run: &Run) -> Vec<PathBuf> {
    if run.setup.skills.is_empty() {
        return Vec::new();
    }
    let definitions = run.port.env.options.config.current().await;
    let skills = run
        .setup
        .skills
        .iter()
        .filter_map(|name| definitions.skills.get(name));
    skills.map(|skill| skill.dir.clone()).collect()
}

/// Where `run` works: where its parent does, then in its `cwd`, then in its worktree's copy of that.
/// A child that is continued may need its parent's directories before the parent has started.
pub fn directories<'a>(
    run: &'a Run,
    guard: &'a TaskGuard,
) -> BoxFuture<'a, Result<&'a Directories, Stop>> {
    Box::pin(
        run.live_view
            .directories
            .get_or_try_init(move || async move {
                let above = match &run.works_for {
                    Some(parent) => directories(parent, guard).await?.clone(),
                    None => run.port.env.directories_within(run.ceiling.as_deref()),
                };
                let own = match run.setup.cwd.clone() {
                    Some(cwd) => blocking(run, guard, move || above.enter(&cwd)).await?,
                    None => above,
                };
                match run.setup.worktree {
                    true => isolate(run, own, guard).await,
                    false => Ok(own),
                }
            }),
    )
}

/// Runs `work` on a thread, which a stop waits for.
async fn blocking<T: Send + 'static>(
    run: &Run,
    guard: &TaskGuard,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Stop> {
    let guard = guard.clone();
    let done = run.port.env.shared.disk.run(move || {
        let _guard = guard;
        work()
    });
    done.await.map_err(failed)?.map_err(failed)
}

/// The worktree's copy of `directories`.
async fn isolate(
    run: &Run,
    directories: Directories,
    guard: &TaskGuard,
) -> Result<Directories, Stop> {
    let env = &run.port.env;
    // Only the id and the commit are taken from the record, which may come from a snapshot.
    let known = run.worktree.lock().as_ref().map(|(known, _)| known.clone());
    let id = known.as_ref().map_or(run.id.run, |known| known.id);
    let path = match env.store.folder() {
        Some(folder) => folder.join(format!(".worktrees/{id}")),
        None => std::env::temp_dir().join(format!("subagent-{id}")),
    };
    let branch = format!("subagent/{}-{:08x}", run.id.subagent, id.as_u128() as u32);
    let git = Git {
        processes: run.processes.clone(),
        hidden: Secrets((env.secrets)()).variables(),
    };
    let root = directories
        .root
        .clone()
        .ok_or_else(|| failed("a worktree needs a workspace"))?;
    let (cwd, base) = (
        directories.cwd.clone(),
        known.as_ref().map(|it| it.base.clone()),
    );
    let plan = move || Worktree::plan(git, &root, &cwd, &path, &branch, base.as_deref());
    let worktree = blocking(run, guard, plan).await?;

    let record = protocol::Worktree {
        id,
        path: worktree.path.clone(),
        branch: worktree.branch.clone(),
        base: worktree.base.clone(),
        changes: known.and_then(|known| known.changes),
    };
    *run.worktree.lock() = Some((record.clone(), Some(worktree.clone())));
    run.ask(Progress::PlanWorktree(record)).await?;
    // It may touch the worktree's copy of what it could touch without one, and no more.
    let root = directories
        .root
        .as_deref()
        .and_then(|root| worktree.counterpart(root));
    let others = directories.other_paths();
    let copies = others.iter().filter_map(|path| worktree.counterpart(path));
    let paths = Vec::from_iter(copies.chain(others.iter().cloned()));
    Ok(Directories {
        cwd: blocking(run, guard, move || worktree.open()).await?,
        ..Directories::new(root, paths)
    })
}
