//! The real program, in a scratch home, against a scripted model on loopback.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use subagent::testkit::{ScriptedModel, Server};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

/// Turns a hang into a failure.
pub async fn eventually<T>(future: impl Future<Output = T>) -> T {
    let patience = Duration::from_secs(60);
    let done = tokio::time::timeout(patience, future).await;
    done.expect("it never happened")
}

/// Writes a file, and the folders above it.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// One of the examples. `cargo test` builds them; for one test file alone, build them first.
pub fn example(name: &str) -> Command {
    let program = Path::new(env!("CARGO_BIN_EXE_subagent"))
        .with_file_name("examples")
        .join(name);
    assert!(program.exists(), "run `cargo build --examples` first");
    let mut command = Command::new(program);
    command
        .env_clear()
        .kill_on_drop(true)
        .stdout(Stdio::piped());
    command
}

/// All that the program can see. Each process started from one shares its folders and its model.
pub struct World {
    pub model: ScriptedModel,
    pub home: PathBuf,
    /// Not there until something is written to it.
    pub agent_folder: PathBuf,
    /// Not there until the program makes it.
    pub storage: PathBuf,
    pub workspace: PathBuf,
    pub server: Server,
    _scratch: TempDir,
}

/// How a process ended, and what it wrote.
#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl World {
    pub async fn new() -> Self {
        Self::with(ScriptedModel::new()).await
    }

    pub async fn with(model: ScriptedModel) -> Self {
        let scratch = TempDir::new().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let (home, workspace) = (root.join("home"), root.join("workspace"));
        fs::create_dir(&home).unwrap();
        fs::create_dir(&workspace).unwrap();
        Self {
            server: model.serve().await.unwrap(),
            model,
            agent_folder: home.join(".pi/agent"),
            storage: root.join("storage"),
            home,
            workspace,
            _scratch: scratch,
        }
    }

    /// The program with these arguments, whose only model is `openai/scripted`.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(assert_cmd::cargo::cargo_bin!("subagent"));
        command
            .args(args)
            .current_dir(&self.workspace)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", &self.home)
            .env("PI_SUBAGENT_STORAGE_DIR", &self.storage)
            .env("OPENAI_BASE_URL", self.server.base_url())
            .env("OPENAI_MODEL", "scripted")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    /// Runs the program to its end.
    pub async fn run(&self, args: &[&str]) -> Ran {
        Ran::of(self.command(args).spawn().unwrap()).await
    }

    /// Starts `subagent rpc` with these flags.
    pub fn rpc(&self, flags: &[&str]) -> Rpc {
        Rpc::start(self.command(&["rpc"]).args(flags))
    }
}

impl Ran {
    /// Waits for the end of a process.
    pub async fn of(child: Child) -> Self {
        let output = eventually(child.wait_with_output()).await.unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Each line of stdout, as JSON.
    pub fn json_lines(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|line| line.parse().expect(line)).collect()
    }
}

/// Sends a signal to a process that a test started.
pub fn signal(child: &Child, signal: Signal) {
    let pid = Pid::from_raw(child.id().unwrap() as i32).unwrap();
    kill_process(pid, signal).unwrap();
}

/// A JSON-RPC client of a process, which dies with it. The process's stderr is the test's.
pub struct Rpc {
    pub child: Child,
    stdin: ChildStdin,
    stdout: Lines<BufReader<ChildStdout>>,
    /// Messages that were read while another was awaited.
    pub unread: Vec<Value>,
    last_id: u64,
}

impl Rpc {
    pub fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        Self {
            stdin: child.stdin.take().unwrap(),
            stdout: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
            unread: Vec::new(),
            last_id: 0,
        }
    }

    /// Writes these bytes and a line end.
    pub async fn line(&mut self, line: impl AsRef<[u8]>) {
        let line = [line.as_ref(), b"\n"].concat();
        eventually(self.stdin.write_all(&line)).await.unwrap();
    }

    pub async fn notify(&mut self, method: &str, params: Value) {
        let message = json!({"jsonrpc": "2.0", "method": method, "params": params});
        self.line(message.to_string()).await;
    }

    /// Sends a request, and gives its id without waiting for the response.
    pub async fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        let id = self.last_id;
        let message = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.line(message.to_string()).await;
        id
    }

    /// Takes the first message that is `wanted`.
    pub async fn next(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(index) = self.unread.iter().position(&wanted) {
                return self.unread.remove(index);
            }
            let line = eventually(self.stdout.next_line()).await.unwrap();
            let line = line.expect("the program closed its output");
            self.unread.push(line.parse().expect(&line));
        }
    }

    /// The `result` or the `error` of the response to a request.
    pub async fn response(&mut self, id: impl Into<Value>) -> Result<Value, Value> {
        let id = id.into();
        let mut response = self.next(|message| message.get("id") == Some(&id)).await;
        match response.get_mut("error") {
            Some(error) => Err(error.take()),
            None => Ok(response["result"].take()),
        }
    }

    pub async fn request(&mut self, method: &str, params: Value) -> Result<Value, Value> {
        let id = self.send(method, params).await;
        self.response(id).await
    }

    /// The result of a request that must succeed.
    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        self.request(method, params).await.unwrap()
    }

    /// The first item in the reply of the `subagent` tool.
    pub async fn item(&mut self, arguments: Value) -> Value {
        self.call("subagent", arguments).await["results"][0].take()
    }

    /// Spawns a subagent, and gives its id.
    pub async fn spawn(&mut self, agent: &str, prompt: &str) -> String {
        let spawns = [json!({"agent": agent, "prompt": prompt, "label": agent})];
        let item = self
            .item(json!({"action": "spawn", "spawns": spawns}))
            .await;
        let id = item["subagentId"].as_str().filter(|_| item["ok"] == true);
        id.unwrap_or_else(|| panic!("refused: {item}")).into()
    }

    /// Joins a subagent, and gives its item.
    pub async fn join(&mut self, id: &str) -> Value {
        let join = json!({"action": "join", "subagentIds": [id]});
        self.item(join).await
    }

    /// Ends the input, and gives the exit status with every message that is left.
    pub async fn finish(mut self) -> (Option<i32>, Vec<Value>) {
        drop(self.stdin);
        while let Some(line) = eventually(self.stdout.next_line()).await.unwrap() {
            self.unread.push(line.parse().expect(&line));
        }
        let status = eventually(self.child.wait()).await.unwrap();
        (status.code(), self.unread)
    }

    /// Ends the input, and gives the exit status without reading any more.
    pub async fn leave_unread(mut self) -> Option<i32> {
        drop(self.stdin);
        eventually(self.child.wait()).await.unwrap().code()
    }

    /// Does as `kill -9`, and waits until the process is gone.
    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }
}
