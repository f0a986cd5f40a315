//! `subagent` through `subagent rpc`, the program in `BENCH_PROGRAM`. Only that process is measured.

use std::{
    collections::HashMap,
    env, fs,
    process::Stdio,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bench_common::{Answer, FirstText, Peer, Process, Result, SYSTEM_PROMPT};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};
use subagent::Status;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, Command},
    sync::oneshot,
    task::JoinSet,
};

struct Rpc {
    child: Child,
    stdin: tokio::sync::Mutex<ChildStdin>,
    waiting: Arc<Mutex<HashMap<u64, oneshot::Sender<String>>>>,
    next_id: AtomicU64,
    held: Mutex<Vec<Value>>,
}

#[derive(Deserialize)]
struct Response<T> {
    id: u64,
    result: Option<T>,
}

#[derive(Deserialize)]
struct Reply<T> {
    results: Vec<T>,
}

#[derive(Deserialize)]
struct Ended {
    status: Status,
}

impl Rpc {
    /// The results of one call of the `subagent` tool.
    async fn call<T: DeserializeOwned>(&self, params: Value) -> Result<Vec<T>> {
        let (id, (reply, replied)) = (self.next_id.fetch_add(1, Relaxed), oneshot::channel());
        self.waiting.lock().unwrap().insert(id, reply);
        let request = json!({"jsonrpc": "2.0", "id": id, "method": "subagent", "params": params});
        self.stdin
            .lock()
            .await
            .write_all(format!("{request}\n").as_bytes())
            .await?;
        let line = replied.await?;
        let response: Response<Reply<T>> = serde_json::from_str(&line)?;
        Ok(response.result.ok_or(line)?.results)
    }

    /// The result of a call with one item.
    async fn item(&self, params: Value) -> Result<Value> {
        match self.call::<Value>(params).await?.pop() {
            Some(item) if item["ok"] == true => Ok(item),
            other => Err(json!(other).to_string().into()),
        }
    }

    async fn act(&self, action: &str, id: &Value) -> Result<Value> {
        self.item(json!({"action": action, "subagentIds": [id]}))
            .await
    }
}

impl Peer for Rpc {
    const NAME: &str = "subagent-rpc";

    async fn new(base_url: &str, concurrency: usize) -> Result<Self> {
        let workspace = peer_subagent::workspace()?;
        let agents = workspace.join("agents");
        fs::create_dir_all(&agents)?;
        fs::write(
            agents.join("reader.md"),
            format!("---\ndescription: Reads\ntools: read\n---\n{SYSTEM_PROMPT}"),
        )?;
        let mut command = Command::new(env::var("BENCH_PROGRAM")?);
        command
            .args([
                "rpc",
                "--no-project",
                "--model",
                "openai/scripted",
                "--agents",
            ])
            .arg(agents);
        for (key, value) in [
            ("maxConcurrentSubagents", concurrency),
            ("maxConversations", 1_000_000),
            ("maxTurns", 200),
        ] {
            command.arg("--set").arg(format!("runtime.{key}={value}"));
        }
        match peer_subagent::storage()? {
            Some(storage) => command.env("PI_SUBAGENT_STORAGE_DIR", storage),
            None => command.arg("--no-session"),
        };
        command
            .current_dir(workspace)
            .env("OPENAI_BASE_URL", base_url)
            .env("OPENAI_API_KEY", "unused");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;

        let waiting = Arc::<Mutex<HashMap<u64, oneshot::Sender<String>>>>::default();
        let mut lines = BufReader::new(child.stdout.take().ok_or("no stdout")?).lines();
        let callers = waiting.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                let response: Response<IgnoredAny> =
                    serde_json::from_str(&line).expect("a response");
                let caller = callers.lock().unwrap().remove(&response.id);
                let _ = caller.expect("a response to a request").send(line);
            }
            callers.lock().unwrap().clear();
        });
        let stdin = child.stdin.take().ok_or("no stdin")?.into();
        Ok(Self {
            child,
            stdin,
            waiting,
            next_id: 0.into(),
            held: Mutex::default(),
        })
    }

    async fn run(&self, prompt: &str, first: FirstText) -> Result<Answer> {
        let spawn = json!({"action": "spawn", "spawns": [{"agent": "reader", "label": "bench", "prompt": prompt}]});
        let id = self.item(spawn).await?["subagentId"].take();
        if first.is_some() {
            while self.act("inspect", &id).await?["latestText"].is_null() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            self.held.lock().unwrap().push(id);
            return Ok(Answer {
                text: String::new(),
                input_tokens: 0,
            });
        }
        let text = self.act("join", &id).await?["output"]
            .as_str()
            .ok_or("no output")?
            .into();
        let input_tokens = self.act("inspect", &id).await?["activity"]["usage"]["input"]
            .as_u64()
            .ok_or("no usage")?;
        self.act("remove", &id).await?;
        Ok(Answer { text, input_tokens })
    }

    async fn cancel_all(&self, _: JoinSet<Result<()>>) -> Result<usize> {
        let ids = std::mem::take(&mut *self.held.lock().unwrap());
        let ended: Vec<Ended> = self
            .call(json!({"action": "cancel", "subagentIds": ids}))
            .await?;
        Ok(ended
            .iter()
            .filter(|ended| ended.status == Status::Cancelled)
            .count())
    }

    fn process(&self) -> Process {
        Process(self.child.id().expect("it is running"))
    }
}

fn main() -> Result<()> {
    bench_common::main::<Rpc>()
}
