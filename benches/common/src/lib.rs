//! The workloads and measurements that the Rust drivers share. See `docs/performance.md`.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub const SYSTEM_PROMPT: &str = "You are a subagent. Do the task.";
pub const READ_DESCRIPTION: &str = "Read a text file.";
const FILE_BYTES: usize = 4096;
const WORDS: usize = 200;
const PATIENCE: Duration = Duration::from_secs(20);

pub fn read_parameters() -> Value {
    json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]})
}

pub struct Answer {
    pub text: String,
    /// Summed over all of the subagent's requests.
    pub input_tokens: u64,
}

/// Dropped by a peer when its subagent first streams text.
pub type FirstText = Option<OwnedSemaphorePermit>;

pub trait Peer: Send + Sync + Sized + 'static {
    const NAME: &str;

    fn new(base_url: &str, concurrency: usize) -> impl Future<Output = Result<Self>>;

    /// Runs one subagent to its final answer.
    fn run(&self, prompt: &str, first: FirstText) -> impl Future<Output = Result<Answer>> + Send;

    /// Cancels every subagent, and counts those that ended as cancelled. By default, dropping the
    /// future of `run` cancels it.
    fn cancel_all(&self, mut runs: JoinSet<Result<()>>) -> impl Future<Output = Result<usize>> {
        async move {
            runs.abort_all();
            let mut cancelled = 0;
            while let Some(outcome) = runs.join_next().await {
                cancelled += usize::from(outcome.is_err_and(|error| error.is_cancelled()));
            }
            Ok(cancelled)
        }
    }

    /// The process whose CPU and memory count.
    fn process(&self) -> Process {
        Process(std::process::id())
    }
}

pub fn main<P: Peer>() -> Result<()> {
    let started = Instant::now();
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [base_url, workload, n, concurrency] = args.as_slice() else {
        return Err("usage: BASE_URL fanout|long|paced|hold N CONCURRENCY".into());
    };
    let (n, concurrency) = (n.parse()?, concurrency.parse()?);

    tokio::runtime::Runtime::new()?.block_on(async {
        let at_once = if workload == "hold" { n } else { concurrency };
        let peer = Arc::new(P::new(base_url, at_once).await?);
        let process = peer.process();
        let server = Server::new(base_url)?;
        if work(&peer, (1, 0), 1, 1).await?["completed"] != 1 {
            return Err("the warm-up subagent failed".into());
        }
        server.reset().await?;
        let mut report = json!({
            "peer": P::NAME, "workload": workload, "n": n, "concurrency": concurrency,
            "startupMs": ms(started), "startupCpuMs": process.cpu_ms(), "baseRssKb": process.status_kb("VmRSS:"),
        });

        let (begun, cpu_before) = (Instant::now(), process.cpu_ms());
        let result = match workload.as_str() {
            "paced" => work(&peer, (3, 5), n, concurrency).await?,
            "fanout" => work(&peer, (3, 0), n, concurrency).await?,
            "long" => work(&peer, (99, 0), n, concurrency).await?,
            "hold" => hold(&peer, &server, n, concurrency).await?,
            _ => return Err("unknown workload".into()),
        };
        report["wallMs"] = ms(begun).into();
        report["cpuMs"] = (process.cpu_ms() - cpu_before).into();
        report["peakRssKb"] = process.status_kb("VmHWM:").into();
        report["server"] = server.stats().await?;
        for (key, value) in result.as_object().into_iter().flatten() {
            report[key] = value.clone();
        }
        println!("{report}");
        Ok(())
    })
}

fn prompt(steps: Value) -> Arc<str> {
    format!("Do the task.\nSCRIPT {}", json!({"steps": steps})).into()
}

/// Runs `n` subagents that each read the file `reads` times and then answer, a word
/// every `pace_ms`.
async fn work<P: Peer>(
    peer: &Arc<P>,
    (reads, pace_ms): (usize, u64),
    n: usize,
    concurrency: usize,
) -> Result<Value> {
    let call = json!({"name": "read", "arguments": {"path": std::env::var("BENCH_FILE")?}});
    let answer = match pace_ms {
        0 => json!({"words": WORDS}),
        _ => json!({"words": WORDS, "paceMs": pace_ms}),
    };
    let prompt = prompt(json!([{"repeat": reads, "toolCalls": [call]}, answer]));
    let words: Vec<String> = (0..WORDS).map(|i| format!("w{i}")).collect();
    let expected: Arc<str> = words.join(" ").into();
    // Reached only if every request carried every earlier copy of the file.
    let min_tokens = (reads * (reads + 1) / 2 * FILE_BYTES / 4) as u64;

    let slots = Arc::new(Semaphore::new(concurrency));
    let mut tasks = JoinSet::new();
    for _ in 0..n {
        let slot = slots.clone().acquire_owned().await?;
        let (peer, prompt, expected) = (peer.clone(), prompt.clone(), expected.clone());
        tasks.spawn(async move {
            let _slot = slot;
            let answer = peer.run(&prompt, None).await;
            answer
                .inspect_err(|error| eprintln!("{error}"))
                .is_ok_and(|answer| answer.text == *expected && answer.input_tokens >= min_tokens)
        });
    }
    let completed = tasks.join_all().await.into_iter().filter(|ok| *ok).count();
    Ok(json!({"completed": completed}))
}

/// Starts `n` subagents that hang mid-stream, `concurrency` at a time, then cancels them all.
async fn hold<P: Peer>(
    peer: &Arc<P>,
    server: &Server,
    n: usize,
    concurrency: usize,
) -> Result<Value> {
    let (prompt, process) = (prompt(json!([{"hang": true}])), peer.process());
    let rss_before = process.status_kb("VmRSS:");
    let begun = Instant::now();
    let cpu_before = process.cpu_ms();
    let slots = Arc::new(Semaphore::new(concurrency));
    let mut tasks = JoinSet::new();
    for _ in 0..n {
        let slot = timeout(PATIENCE, slots.clone().acquire_owned()).await??;
        let (peer, prompt) = (peer.clone(), prompt.clone());
        tasks.spawn(async move { peer.run(&prompt, Some(slot)).await.map(drop) });
        // A task that has only handed its subagent over is no part of what that costs.
        while let Some(ended) = tasks.try_join_next() {
            ended??;
        }
    }
    drop(timeout(PATIENCE, slots.acquire_many(concurrency.try_into()?)).await??);
    let (spawn_ms, spawn_cpu_ms) = (ms(begun), process.cpu_ms() - cpu_before);
    let live = server.stats().await?["open"].take();
    let rss_growth = process.status_kb("VmRSS:") - rss_before;

    let (cancelled, cpu_before) = (Instant::now(), process.cpu_ms());
    let completed = peer.cancel_all(tasks).await?;
    let settled_ms = ms(cancelled);
    while server.stats().await?["open"] != 0 && cancelled.elapsed() < PATIENCE {
        sleep(Duration::from_millis(2)).await;
    }
    Ok(json!({
        "completed": completed, "live": live, "spawnMs": spawn_ms, "spawnCpuMs": spawn_cpu_ms,
        "rssPerLiveKb": rss_growth / n as f64, "settledMs": settled_ms,
        "cancelMs": ms(cancelled), "cancelCpuMs": process.cpu_ms() - cpu_before,
    }))
}

struct Server {
    http: reqwest::Client,
    stats_url: String,
}

impl Server {
    fn new(base_url: &str) -> Result<Self> {
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().build()?,
            stats_url: format!("{}/stats", base_url.trim_end_matches("/v1")),
        })
    }

    async fn stats(&self) -> Result<Value> {
        Ok(self.http.get(&self.stats_url).send().await?.json().await?)
    }

    async fn reset(&self) -> Result<()> {
        let request = self.http.post(format!("{}/reset", self.stats_url));
        request.send().await?.error_for_status()?;
        Ok(())
    }
}

fn ms(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// User plus system time of all its threads.
    pub fn cpu_ms(self) -> f64 {
        let mut clock = 0;
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: `clock` and `time` are valid for the calls to write to.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.0 as libc::pid_t, &mut clock)
                | libc::clock_gettime(clock, &mut time)
        };
        assert_eq!(failed, 0, "the process has a CPU clock");
        time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
    }

    pub fn status_kb(self, field: &str) -> f64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.0)).expect("needs Linux /proc");
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        let kb = value.and_then(|value| value.trim_end_matches("kB").trim().parse().ok());
        kb.expect("a field of /proc/PID/status")
    }
}
