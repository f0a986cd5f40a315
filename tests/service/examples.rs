//! The examples, as programs.

use std::{collections::BTreeMap, fs, path::Path};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use crate::common::example;

async fn printed_by(name: &str) -> String {
    let output = example(name).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn the_delegation_example_is_three_levels_deep() {
    let printed = printed_by("delegation").await;
    assert_eq!(printed.matches("\n    sub-").count(), 2, "{printed}");
    assert!(printed.contains("open source in 1998"), "{printed}");
}

#[tokio::test]
async fn the_stress_kit_catches_the_careless_tool() {
    assert!(printed_by("careless_tool").await.contains("went missing"));
}

struct Service {
    process: Child,
    url: String,
    http: reqwest::Client,
}

impl Service {
    async fn start(data: &Path) -> Self {
        let mut process = example("service").arg(data).arg("0").spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap()
            .unwrap();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self {
            process,
            url: line.rsplit(' ').next().unwrap().into(),
            http,
        }
    }

    fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        self.http
            .request(method.parse().unwrap(), format!("{}/{path}", self.url))
    }

    async fn json(&self, method: &str, path: &str, body: &'static str) -> Value {
        let response = self
            .request(method, path)
            .header("idempotency-key", body)
            .body(body)
            .send()
            .await
            .unwrap();
        serde_json::from_slice(&response.bytes().await.unwrap()).unwrap()
    }
}

#[tokio::test]
async fn the_service_finishes_every_task_across_a_restart_with_no_call_lost_or_repeated() {
    let data = tempfile::tempdir().unwrap();
    let mut service = Service::start(data.path()).await;
    for (tenant, prompt) in [
        ("acme", "Refund 1 2 3 4 5 6"),
        ("acme", "Refund 1 2 3 4 5 6"),
        ("globex", "Refund 7 8 9 10 11 12"),
    ] {
        assert_eq!(
            service
                .json("POST", &format!("{tenant}/tasks"), prompt)
                .await["id"],
            "sub-1"
        );
    }
    service.json("POST", "acme/tasks", "Do nothing").await;
    assert_eq!(
        service.json("DELETE", "acme/tasks/sub-2", "").await["status"],
        "cancelled"
    );
    let mut stream = service
        .request("GET", "acme/tasks/sub-1/stream")
        .send()
        .await
        .unwrap();
    while !String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap()).contains(r#""text":"#) {
    }

    kill_process(
        Pid::from_raw(service.process.id().unwrap() as i32).unwrap(),
        Signal::TERM,
    )
    .unwrap();
    assert!(service.process.wait().await.unwrap().success());
    let ledger = |tenant| fs::read_to_string(data.path().join(format!("{tenant}.ledger"))).unwrap();
    assert!(
        (1..6).contains(&ledger("acme").lines().count()),
        "it was in mid-work"
    );

    let service = Service::start(data.path()).await;
    for (tenant, orders) in [("acme", 1..=6), ("globex", 7..=12)] {
        assert_eq!(
            service
                .json("GET", &format!("{tenant}/tasks/sub-1"), "")
                .await["output"],
            "I refunded 6 orders."
        );
        assert_eq!(
            ledger(tenant),
            String::from_iter(orders.map(|order| format!("refunded {order} for a guest\n")))
        );
        assert!(
            service.json("GET", &format!("{tenant}/usage"), "").await["output"].as_u64() > Some(0)
        );
    }
}

#[tokio::test]
async fn the_services_stream_reconnects_in_mid_answer_and_loses_no_word() {
    let data = tempfile::tempdir().unwrap();
    let service = Service::start(data.path()).await;
    service
        .json("POST", "acme/tasks", "Refund 1 2 to 4242424242424242")
        .await;
    let (mut turns, mut last_id, mut connections) =
        (BTreeMap::<u64, String>::new(), String::new(), 0);
    'reconnecting: loop {
        connections += 1;
        let request = service
            .request("GET", "acme/tasks/sub-1/stream")
            .header("last-event-id", &last_id);
        let (mut stream, mut unread) = (request.send().await.unwrap(), String::new());
        while let Some(chunk) = stream.chunk().await.unwrap() {
            unread += str::from_utf8(&chunk).unwrap();
            while let Some(end) = unread.find('\n') {
                let line = String::from_iter(unread.drain(..=end));
                let Some(Ok(update)) = line.strip_prefix("data: ").map(str::parse::<Value>) else {
                    last_id = line
                        .strip_prefix("id: ")
                        .map_or(last_id, |id| id.trim().into());
                    continue;
                };
                let Some(words) = update["text"]["text"].as_str() else {
                    continue;
                };
                let text = turns
                    .entry(update["text"]["turn"].as_u64().unwrap())
                    .or_default();
                let is_first = text.is_empty();
                if update["text"]["reset"] == true {
                    text.clear();
                }
                *text += words;
                if is_first {
                    continue 'reconnecting;
                }
            }
        }
        break;
    }
    let expected = [
        "Refunding order 1. ",
        "Refunding order 2. ",
        "I refunded 2 orders.",
    ];
    assert_eq!(
        (
            Vec::from_iter(turns.values().map(String::as_str)),
            connections
        ),
        (expected.into(), 4)
    );

    let transcript = service.json("GET", "acme/tasks/sub-1/transcript", "").await;
    assert_eq!(transcript[0]["user"], "Refund 1 2 to [card]");
    let metrics = service
        .request("GET", "metrics")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(
        metrics.contains(r#"subagent_requests_total{model="scripted/usual",outcome="ok"} 3"#),
        "{metrics}"
    );
}
