//! A storage folder that outlives its supervisors, and ways to look at it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use subagent::{
    Agent, Archive, Code, Report, Result, Session, Subagent, Supervisor, SupervisorBuilder, Task,
    store::Fact,
    testkit::{FaultyDisk, Scene, ScriptedModel, Step, kill_session, script},
    tool_fn,
};
use tempfile::TempDir;

pub use crate::common::eventually;

pub const DAY: Duration = Duration::from_secs(86_400);

/// Its agent `doer` may delegate, and has the tool `act`, whose effects are kept here.
pub struct Rig {
    pub model: ScriptedModel,
    pub disk: FaultyDisk,
    pub storage: PathBuf,
    pub scratch: TempDir,
    effects: Arc<Mutex<Vec<String>>>,
    supervisors: Mutex<Vec<Supervisor>>,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Act {
    name: String,
}

/// A call of `act`. One named `stuck` has its effect and never returns, and `draw` gives an image.
pub fn act(name: &str) -> Step {
    Step::call("act", json!({"name": name}))
}

pub fn says(text: &str) -> String {
    script([Step::text(text)])
}

pub fn task(steps: impl IntoIterator<Item = Step>) -> Task {
    Task::new("doer", script(steps))
}

/// An output that is far longer than its preview.
pub fn long_text() -> String {
    "grüße-".repeat(2000)
}

impl Rig {
    pub fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        Self {
            model: ScriptedModel::new(),
            disk: FaultyDisk::new(),
            storage: scratch.path().canonicalize().unwrap().join("storage"),
            scratch,
            effects: Arc::default(),
            supervisors: Mutex::default(),
        }
    }

    pub fn without_archive(&self) -> SupervisorBuilder {
        let effects = self.effects.clone();
        let act = tool_fn("act", "Acts.", move |cx, Act { name }| {
            if name == "draw" {
                cx.attach(subagent::testkit::samples::image());
            }
            effects.lock().push(name.clone());
            async move {
                if name == "stuck" {
                    std::future::pending::<()>().await;
                }
                Ok(format!("did {name}"))
            }
        });
        let doer = Agent::new("doer", "Does.").prompt("Do as you are told.");
        let builder = Supervisor::builder().model(self.model.clone()).tool(act);
        builder.agent(doer.tools(["act", "subagent"]))
    }

    pub fn builder(&self) -> SupervisorBuilder {
        self.disk
            .under(self.without_archive().archive(&self.storage))
    }

    /// Starts a supervisor that lives as long as the rig.
    pub async fn start(&self, builder: SupervisorBuilder) -> Supervisor {
        let supervisor = builder.start().await.unwrap();
        self.supervisors.lock().push(supervisor.clone());
        supervisor
    }

    /// Opens a session under a supervisor of its own, as another process would.
    pub async fn try_open(&self, id: &str) -> Result<Session> {
        self.start(self.builder()).await.session(id).await
    }

    pub async fn open(&self, id: &str) -> Session {
        self.try_open(id).await.unwrap()
    }

    pub async fn in_memory(&self) -> Session {
        let supervisor = self.start(self.without_archive()).await;
        supervisor.new_session().await.unwrap()
    }

    pub async fn crash_and_reopen(&self, session: &Session) -> Session {
        kill_session(session).await;
        self.open(session.id().as_str()).await
    }

    /// Leaves a closed session with one completed run, and gives its report.
    pub async fn closed_session(&self, id: &str, output: &str) -> Report {
        let session = self.open(id).await;
        let (_, report) = complete(&session, output).await;
        session.close().await;
        report
    }

    pub fn archive(&self) -> Archive {
        Archive::new(&self.storage)
    }

    pub fn journal(&self, session: &str) -> PathBuf {
        self.storage.join(session).join("journal.jsonl")
    }

    pub fn effects(&self) -> Vec<String> {
        self.effects.lock().clone()
    }

    pub fn requests(&self) -> usize {
        self.model.log().requests.len()
    }

    pub async fn until_requests(&self, count: usize) {
        eventually(self.model.until(|log| log.requests.len() >= count)).await;
    }

    /// The last request, once it is sure that a strict provider accepts them all.
    pub fn last_request(&self) -> Arc<Scene> {
        let log = self.model.log();
        assert_eq!(log.rejected, [""; 0]);
        log.requests.last().unwrap().clone()
    }

    /// Follows up on a subagent, and gives the history that its model was sent, as JSON.
    pub async fn history(&self, subagent: &Subagent) -> String {
        eventually(subagent.join()).await.unwrap();
        follow_up(subagent, "followed up").await;
        json!(self.last_request().messages).to_string()
    }
}

pub fn sub(session: &Session, number: u32) -> Subagent {
    session.subagent(format!("sub-{number}").parse().unwrap())
}

/// Spawns and joins a subagent that answers `output`.
pub async fn complete(session: &Session, output: &str) -> (Subagent, Report) {
    let subagent = session.spawn(task([Step::text(output)])).await.unwrap();
    let report = eventually(subagent.join()).await.unwrap();
    assert_eq!(report.output.as_deref(), Some(output));
    (subagent, report)
}

/// Resumes and joins a subagent, which answers `output`.
pub async fn follow_up(subagent: &Subagent, output: &str) -> Report {
    subagent.resume(says(output)).await.unwrap();
    let report = eventually(subagent.join()).await.unwrap();
    assert_eq!(report.output.as_deref(), Some(output), "{report:?}");
    report
}

pub fn folder(report: &Report) -> &Path {
    report.archive_dir.as_deref().unwrap()
}

/// The folder of a subagent's latest run, which may still be active.
pub async fn folder_of(subagent: &Subagent) -> PathBuf {
    subagent.info().await.unwrap().archive_dir.unwrap()
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, code: Code, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.code, code, "{error}");
    assert!(error.message.contains(words), "{error}");
}

/// Waits for what no event tells of, such as a change on the disk.
pub async fn until(mut condition: impl FnMut() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    eventually(polling).await;
}

pub fn json_lines(path: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    let whole = text.split_inclusive('\n').filter(|l| l.ends_with('\n'));
    whole.map(|line| line.parse().expect(line)).collect()
}

/// The events that the lines of a journal stand for. A line that is no fact is `null`.
pub fn events_in(journal: impl AsRef<Path>) -> Vec<Value> {
    let event = |line| {
        json!(
            serde_json::from_value::<Fact>(line)
                .ok()
                .map(|fact| fact.event())
        )
    };
    json_lines(journal).into_iter().map(event).collect()
}

/// Everything beneath `root`, with no link followed.
pub fn walk(root: &Path) -> Vec<PathBuf> {
    let entries = ignore::WalkBuilder::new(root)
        .standard_filters(false)
        .build();
    entries.map(|entry| entry.unwrap().into_path()).collect()
}

/// The files beneath `root`, by their relative paths.
pub fn contents(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = walk(root).into_iter().filter(|path| path.is_file());
    let entry = |path: PathBuf| {
        (
            path.strip_prefix(root).unwrap().into(),
            fs::read(path).unwrap(),
        )
    };
    files.map(entry).collect()
}

pub fn copy(from: &Path, to: &Path) {
    for (path, bytes) in contents(from) {
        crate::common::write(to.join(path), bytes);
    }
}

/// Makes all beneath `root` look this many days old.
pub fn age(root: &Path, days: u32) {
    for path in walk(root).iter().filter(|path| !path.is_symlink()) {
        let file = fs::File::open(path).unwrap();
        file.set_modified(SystemTime::now() - DAY * days).unwrap();
    }
}
