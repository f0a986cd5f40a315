//! `subagent` through its Rust API: one session, and its own `read` tool.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use bench_common::{Answer, FirstText, Peer, Result, SYSTEM_PROMPT};
use subagent::{
    Agent, Limits, Session, Status, SubagentId, Supervisor, Task,
    models::{Api, Provider},
};
use tokio::{sync::OnceCell, task::JoinSet};

struct Embedded {
    _supervisor: Supervisor,
    session: Session,
    /// The subagents that have yet to stream text.
    silent: Arc<Mutex<HashMap<SubagentId, FirstText>>>,
    listening: OnceCell<()>,
    held: Mutex<Vec<SubagentId>>,
}

impl Peer for Embedded {
    const NAME: &str = "subagent";

    async fn new(base_url: &str, concurrency: usize) -> Result<Self> {
        let (api, base_url) = match std::env::var("BENCH_API").as_deref() {
            Ok("messages") => (Api::Messages, base_url.trim_end_matches("/v1")),
            Ok("responses") => (Api::Responses, base_url),
            _ => (Api::ChatCompletions, base_url),
        };
        let provider = Provider::new("bench", api, base_url)?.key("unused");
        let mut builder = Supervisor::builder()
            .model(provider.model("scripted"))
            .agent(Agent::new("reader", SYSTEM_PROMPT).tools(["read"]))
            .workspace(peer_subagent::workspace()?)
            .grant(["read"])
            .limits(Limits {
                max_concurrent_subagents: concurrency,
                max_conversations: usize::MAX,
                max_turns: 200,
                ..Limits::default()
            });
        if let Some(storage) = peer_subagent::storage()? {
            builder = builder.archive(storage);
        }
        let supervisor = builder.start().await?;
        Ok(Self {
            session: supervisor.new_session().await?,
            _supervisor: supervisor,
            silent: Arc::default(),
            listening: OnceCell::new(),
            held: Mutex::default(),
        })
    }

    async fn run(&self, prompt: &str, first: FirstText) -> Result<Answer> {
        let task = Task::new("reader", prompt);
        let report = match first {
            None => self.session.run(task).await?,
            first => {
                self.listening.get_or_init(|| async { self.listen() }).await;
                let subagent = self.session.spawn(task).await?;
                self.held.lock().unwrap().push(subagent.id());
                self.silent.lock().unwrap().insert(subagent.id(), first);
                if subagent.streaming().is_some() {
                    self.silent.lock().unwrap().remove(&subagent.id());
                }
                // Unlike a peer's future, a subagent needs nobody to wait for it.
                return Ok(Answer {
                    text: String::new(),
                    input_tokens: 0,
                });
            }
        };
        Ok(Answer {
            input_tokens: report.activity.usage.input,
            text: report.output.ok_or(format!("{:?}", report.info.failure))?,
        })
    }

    async fn cancel_all(&self, _: JoinSet<Result<()>>) -> Result<usize> {
        let ids = std::mem::take(&mut *self.held.lock().unwrap());
        let reports = self.session.cancel(ids).await?.into_iter().flatten();
        Ok(reports
            .filter(|report| report.status == Status::Cancelled)
            .count())
    }
}

impl Embedded {
    fn listen(&self) {
        let (mut deltas, silent) = (self.session.deltas(), self.silent.clone());
        tokio::spawn(async move {
            while let Some(Ok(delta)) = deltas.recv().await {
                silent.lock().unwrap().remove(&delta.subagent_id);
            }
        });
    }
}

fn main() -> Result<()> {
    bench_common::main::<Embedded>()
}
