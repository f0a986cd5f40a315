//! The tools as a model uses them: JSON in and text out, on real files and processes.

mod bash;
mod change;
mod confinement;
mod function;
mod read;
mod search;

use std::{
    any::Any,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;
use uuid::Uuid;

use super::*;
use crate::protocol::{Place, RunId, SessionId, SubagentId};

/// One generation, whose `work` lies beside `artifacts`, a read-only `skill` and `outside`.
struct Fixture {
    environment: Arc<ToolEnvironment>,
    busy: Arc<dyn Any + Send + Sync>,
    tools: Vec<Arc<dyn Tool>>,
    folder: Arc<TempDir>,
}

impl Fixture {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(adjust: impl FnOnce(&mut ToolEnvironment)) -> Self {
        let folder = TempDir::new().unwrap();
        for name in ["work", "artifacts", "skill", "outside"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let mut environment = environment(folder.path());
        adjust(&mut environment);
        Self {
            environment: Arc::new(environment),
            busy: Arc::new(()),
            tools: built_in(),
            folder: Arc::new(folder),
        }
    }

    /// Another generation, in the same workspace and with the same tools.
    fn sibling(&self) -> Self {
        Self {
            environment: Arc::new(environment(self.folder.path())),
            busy: Arc::new(()),
            tools: self.tools.clone(),
            folder: self.folder.clone(),
        }
    }

    fn cx(&self) -> ToolContext {
        ToolContext::new(self.environment.clone(), 1, Arc::downgrade(&self.busy))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.environment.paths.cwd.join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    fn fifo(&self, name: &str) {
        assert!(
            Command::new("mkfifo")
                .arg(self.path(name))
                .status()
                .unwrap()
                .success()
        );
    }

    /// A call that is a reply of its own.
    async fn call(&self, name: &str, arguments: Value) -> Result<String, String> {
        let result = self.call_within_reply(name, arguments).await;
        self.cx().environment().end_reply();
        result
    }

    async fn call_within_reply(&self, name: &str, arguments: Value) -> Result<String, String> {
        let tool = self
            .tools
            .iter()
            .find(|tool| tool.definition().name == name)
            .unwrap();
        let result = tool.call(self.cx(), &arguments.to_string()).await;
        result.map_err(|error| error.to_string())
    }

    async fn ok(&self, name: &str, arguments: Value) -> String {
        self.call(name, arguments).await.unwrap()
    }

    async fn refuses(&self, name: &str, arguments: Value, why: &str) {
        let error = self.call(name, arguments.clone()).await.unwrap_err();
        assert!(error.contains(why), "{name} {arguments}: {error}");
    }
}

fn environment(folder: &Path) -> ToolEnvironment {
    let folder = folder.canonicalize().unwrap();
    let (session, subagent) = (SessionId::generate(), SubagentId(1));
    ToolEnvironment {
        owner: std::sync::Weak::<()>::new(),
        place: Place {
            session: session.clone(),
            subagent,
            ancestors: Vec::new(),
            agent: "worker".into(),
            generation: 1,
            context: None,
        },
        run: RunId {
            session,
            subagent,
            run: Uuid::now_v7(),
        },
        paths: PathGrant {
            cwd: folder.join("work"),
            writable: [folder.join("work")].into(),
            readable: vec![folder.join("skill")],
            artifacts: Some(folder.join("artifacts")),
        },
        cancel: Default::default(),
        values: Default::default(),
        secrets: Arc::new(Vec::new),
        attachments: Default::default(),
        stamps: Some(Default::default()),
        processes: Default::default(),
    }
}

/// Waits for something that another process or thread does.
async fn until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .expect("it never happened");
}

fn numbered(lines: std::ops::RangeInclusive<usize>) -> String {
    lines.map(|line| format!("{line}\n")).collect()
}

fn utf16(text: &str, encode: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{FEFF}{text}")
        .encode_utf16()
        .flat_map(encode)
        .collect()
}
