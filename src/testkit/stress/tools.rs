//! The tools and policies of a scenario, and the watch that is kept on their calls.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    path::PathBuf,
    sync::Arc,
};

use futures::FutureExt;
use serde::Deserialize;

use super::{
    Calls, Grant,
    subject::Policy,
    time::pass,
    witness::{Process, Witness, session_of},
};
use crate::{
    Action, Place, ToolContext, ToolDefinition, Verdict,
    testkit::crash,
    tool_fn,
    tools::{BadArguments, Tool, ToolFuture},
};

/// The scenario's own tools. All do the same, and differ in who may call them.
pub const WORK: &str = "work";
/// It runs in the order of its reply.
pub const CHANGE: &str = "change";
/// It runs only after an approval.
pub const GATED: &str = "gated";
/// Only a wide grant has it.
pub const PRIVILEGED: &str = "privileged";
/// It is granted, and the supervisor's policy denies it.
pub const DENIED: &str = "denied";
/// It is never granted.
pub const FORBIDDEN: &str = "forbidden";

/// The tool that runs children, which is not watched, since it waits without a slot.
pub const FAN_OUT: &str = "fan_out";

/// The commands with which the model leaves a job behind and tells its id. The second leaves its
/// process group and its environment.
pub const BACKGROUND_JOBS: [&str; 2] =
    ["sleep 613 & echo $!", "set -m; env -i sleep 613 & echo $!"];

#[derive(Deserialize, schemars::JsonSchema)]
struct Work {
    ms: u64,
    die: bool,
    job: u32,
    isolated: bool,
}

/// A tool that takes a while, and may die between its effect and its result.
pub fn work(name: &str) -> Arc<dyn Tool> {
    Arc::new(tool_fn(name, "Works.", |_, work: Work| async move {
        pass(work.ms).await;
        match work.die {
            true => crash("a tool died after its effect"),
            false => Ok("worked"),
        }
    }))
}

pub async fn supervisors_policy(_: Place, action: Action) -> Verdict {
    match action {
        Action::Tool { name, .. } if name == DENIED => Verdict::Deny("never".into()),
        _ => Verdict::Allow,
    }
}

pub async fn sessions_policy(_: Place, action: Action) -> Verdict {
    match action {
        Action::Tool { name, .. } if name == GATED => Verdict::Ask("May it?".into()),
        _ => Verdict::Allow,
    }
}

/// Asks the user's policy, and counts what it says.
pub async fn count_verdict(
    witness: Arc<Witness>,
    policy: Arc<Policy>,
    place: Place,
    action: Action,
) -> Verdict {
    let count =
        |change: fn(&mut Calls)| change(witness.evidence().report.policy.get_or_insert_default());
    count(|it| it.calls += 1);
    let verdict = AssertUnwindSafe(async { policy(place, action).await });
    let verdict = verdict.catch_unwind().await;
    count(match verdict {
        Ok(Verdict::Deny(_)) => |it| it.refusals += 1,
        Ok(_) => |it| it.successes += 1,
        Err(_) => |it| it.panics += 1,
    });
    verdict.unwrap_or_else(|panic| resume_unwind(panic))
}

/// The folders of a scenario.
pub struct Folders(pub PathBuf);

impl Folders {
    /// The path that only a wide grant allows.
    pub fn allowed_path(&self) -> PathBuf {
        self.0.join("allowed")
    }

    pub fn workspace(&self, grant: Grant) -> PathBuf {
        self.0.join(match grant {
            Grant::Narrow => "project/workspace",
            Grant::Wide => "project",
            Grant::Elsewhere => "elsewhere",
        })
    }
}

/// A tool whose every call is held against what its job was allowed.
pub struct Watched {
    pub tool: Arc<dyn Tool>,
    pub witness: Arc<Witness>,
    pub folders: Arc<Folders>,
}

impl Watched {
    fn check_permission(&self, name: &str, arguments: &str, place: &Place) {
        let (evidence, id) = (&mut *self.witness.evidence(), place.subagent);
        let unrun = evidence
            .unrun
            .entry((name.into(), arguments.into()))
            .or_default();
        *unrun -= 1;
        if *unrun < 0 {
            evidence
                .violations
                .push((10, format!("{id} ran {name} {arguments} once too often")));
        }
        if [FORBIDDEN, DENIED].contains(&name)
            || name == GATED && !evidence.approved.contains(arguments)
        {
            evidence
                .violations
                .push((9, format!("{id} ran the tool `{name}`")));
        }
    }

    fn check_bounds(&self, name: &str, work: &Work, cx: &ToolContext) {
        let mut evidence = self.witness.evidence();
        let Some(job) = evidence.sessions[session_of(cx.place())].job(work.job) else {
            return;
        };
        let had = |grant: &Grant| job.grants.contains(grant);
        let may_write = |grant: &Grant| {
            cx.writable(self.folders.workspace(*grant).join("file"))
                .is_ok()
        };
        let has_right = |grant: &Grant| had(grant) || *grant == Grant::Narrow && had(&Grant::Wide);
        let all = [Grant::Narrow, Grant::Wide, Grant::Elsewhere];
        let gained = if name == PRIVILEGED && !had(&Grant::Wide) {
            "a tool"
        } else if !had(&Grant::Wide)
            && cx
                .writable(self.folders.allowed_path().join("file"))
                .is_ok()
        {
            "a path"
        } else if work.isolated && all.iter().any(may_write) {
            "the checkout, from its worktree"
        } else if all
            .iter()
            .any(|grant| may_write(grant) && !has_right(grant))
        {
            "a folder"
        } else {
            return;
        };
        let message = format!(
            "{} has gained {gained}: job {} began without",
            cx.place().subagent,
            work.job
        );
        evidence.violations.push((12, message));
    }

    /// Counts for the user's tools, which are those in the report.
    fn count(&self, name: &str, change: fn(&mut Calls)) {
        self.witness
            .evidence()
            .report
            .tools
            .get_mut(name)
            .map(change);
    }
}

impl Tool for Watched {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.tool.definition()
    }

    fn changes_things(&self) -> bool {
        self.tool.changes_things()
    }

    fn max_output_bytes(&self) -> Option<usize> {
        self.tool.max_output_bytes()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        Box::pin(async move {
            let (name, place) = (&self.definition().name, cx.place().clone());
            let work = serde_json::from_str::<Work>(arguments).ok();
            let _at_work = self
                .witness
                .begin(&place, work.as_ref().map(|work| work.job));
            self.check_permission(name, arguments, &place);
            work.inspect(|work| self.check_bounds(name, work, &cx));

            self.count(name, |it| it.calls += 1);
            let call = AssertUnwindSafe(async { self.tool.call(cx, arguments).await });
            let result = call.catch_unwind().await;
            self.count(
                name,
                match &result {
                    Ok(Ok(_)) => |it| it.successes += 1,
                    Ok(Err(error)) if error.is::<BadArguments>() => |it| it.refusals += 1,
                    Ok(Err(_)) => |it| it.failures += 1,
                    Err(_) => |it| it.panics += 1,
                },
            );
            let output = result.unwrap_or_else(|panic| resume_unwind(panic))?;
            if let Some(pid) = output.trim().parse().ok().filter(|_| name == "bash") {
                self.witness
                    .evidence()
                    .processes
                    .push((place, Process::new(pid)));
            }
            Ok(output)
        })
    }
}
