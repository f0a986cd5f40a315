//! Everything but the request loop, each at a usual size and at ten times that.
//!
//! `wide [CASE...]` prints one table. `BENCH_PROGRAM` is the `subagent` program, and `BENCH_TREE` a
//! large folder of source code.

mod model;
mod orchestration;
mod program;
mod requests;
mod sessions;
mod tools;

use std::time::Instant;

use futures::future::LocalBoxFuture;

#[global_allocator]
static HEAP: cap::Cap<mimalloc::MiMalloc> = cap::Cap::new(mimalloc::MiMalloc, usize::MAX);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
/// What was measured, each with its unit in its name.
type Figures = Vec<(&'static str, f64)>;
type Case = fn(usize) -> LocalBoxFuture<'static, Result<Figures>>;

const CASES: [(&str, usize, Case); 15] = [
    ("records", 1000, |n| Box::pin(sessions::records(n))),
    ("tasks", 10_000, |n| Box::pin(sessions::tasks(n))),
    ("churn", 1000, |n| Box::pin(sessions::churn(n))),
    ("sessions", 100, |n| Box::pin(sessions::side_by_side(n))),
    ("tree", 1000, |n| Box::pin(sessions::tree(n))),
    ("forks", 100, |n| Box::pin(sessions::forks(n))),
    ("waiters", 1000, |n| Box::pin(orchestration::waiters(n))),
    ("map", 1000, |n| Box::pin(orchestration::map(n))),
    ("steps", 1000, |n| Box::pin(orchestration::steps(n))),
    ("streams", 1000, |n| Box::pin(requests::streams(n))),
    ("history", 1000, |n| Box::pin(requests::history(n))),
    ("cleanup", 10_000, |n| Box::pin(sessions::cleanup(n))),
    ("bash", 10, |n| Box::pin(tools::bash(n))),
    ("search", 1, |n| Box::pin(tools::search(n))),
    ("program", 10, |n| Box::pin(program::round_trips(n))),
];

#[tokio::main]
async fn main() -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    println!("| case | n | figure | at n | at 10 n |\n|---|---|---|---|---|");
    for (name, n, case) in CASES {
        if wanted.is_empty() || wanted.iter().any(|other| other == name) {
            for ((figure, small), (_, large)) in case(n).await?.into_iter().zip(case(10 * n).await?)
            {
                println!("| {name} | {n} | {figure} | {small:.2} | {large:.2} |");
            }
        }
    }
    Ok(())
}

/// The milliseconds that `work` takes, and its value.
async fn timed<T, E: Into<Box<dyn std::error::Error>>>(
    work: impl IntoFuture<Output = std::result::Result<T, E>>,
) -> Result<(f64, T)> {
    let began = Instant::now();
    let value = work.await.map_err(Into::into)?;
    Ok((began.elapsed().as_secs_f64() * 1e3, value))
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn heap_kb() -> f64 {
    HEAP.allocated() as f64 / 1024.0
}

fn descriptors() -> Result<f64> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count() as f64)
}
