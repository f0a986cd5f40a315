//! The stress kit finds a real bug in a tool: `cargo run --example careless_tool`.
//!
//! A tool's future can be dropped at any `await`, when its subagent is cancelled or restarted. The
//! careless transfer has one between its two halves, and so loses money.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::json;
use subagent::{
    testkit::{Clock, Stress, StressReport},
    tool_fn,
    tools::Tool,
};

type Accounts = Arc<Mutex<[i64; 2]>>;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Transfer {
    amount: i64,
}

async fn ask_the_bank() {
    tokio::time::sleep(Duration::from_millis(100)).await;
}

fn careless() -> impl Tool {
    tool_fn("transfer", "Move money.", |cx, args: Transfer| async move {
        let accounts = cx.get::<Accounts>()?;
        accounts.lock().unwrap()[0] -= args.amount;
        ask_the_bank().await;
        accounts.lock().unwrap()[1] += args.amount;
        Ok("moved")
    })
}

fn careful() -> impl Tool {
    tool_fn("transfer", "Move money.", |cx, args: Transfer| async move {
        ask_the_bank().await;
        let mut accounts = cx.get::<Accounts>()?.lock().unwrap();
        accounts[0] -= args.amount;
        accounts[1] += args.amount;
        Ok("moved")
    })
}

fn stress(transfer: impl Tool) -> StressReport {
    let accounts = Accounts::default();
    let books = accounts.clone();
    Stress::new()
        .scenarios(50)
        .clock(Clock::Paused)
        .tool(transfer, |random| json!({"amount": 1 + random % 100}))
        .configure(move |supervisor| supervisor.context(accounts.clone()))
        .check(move || {
            let missing = -books.lock().unwrap().iter().sum::<i64>();
            async move {
                if missing == 0 {
                    Ok(())
                } else {
                    Err(format!("${missing} went missing"))
                }
            }
        })
        .run()
}

fn main() {
    let (careless, careful) = (stress(careless()), stress(careful()));
    println!("The careless tool:\n{careless}\n\nThe careful tool:\n{careful}");
    assert!(!careless.violations.is_empty() && careful.violations.is_empty());
}
