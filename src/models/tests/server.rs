//! A loopback server that checks each request strictly and answers with scripted bytes.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::strict;
use crate::models::{Api, Provider};

pub struct Answer {
    bytes: Vec<u8>,
    hang_up: bool,
}

impl Answer {
    /// `headers` are whole lines.
    pub fn status(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Self {
        let body = body.as_ref();
        let head = format!(
            "HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n",
            body.len()
        );
        let bytes = [head.as_bytes(), body].concat();
        Self {
            bytes,
            hang_up: false,
        }
    }

    /// A stream that stays open after `body`.
    pub fn open(body: &[u8]) -> Self {
        let head =
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked";
        let head = format!("{head}\r\n\r\n{:x}\r\n", body.len());
        let bytes = [head.as_bytes(), body, b"\r\n"].concat();
        Self {
            bytes,
            hang_up: false,
        }
    }

    pub fn stream(body: &[u8]) -> Self {
        let mut answer = Self::open(body);
        answer.bytes.extend(b"0\r\n\r\n");
        answer
    }

    pub fn cut(body: &[u8]) -> Self {
        Self {
            hang_up: true,
            ..Self::open(body)
        }
    }
}

#[derive(Clone)]
pub struct Seen {
    pub connection: usize,
    /// The request line and headers.
    pub head: String,
    pub body: Value,
}

#[derive(Default)]
struct State {
    answers: Mutex<VecDeque<Answer>>,
    seen: Mutex<Vec<Seen>>,
    asked: Notify,
    left: Notify,
}

pub struct Server {
    pub url: String,
    api: Api,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    pub async fn start(api: Api, answers: impl IntoIterator<Item = Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let state = Arc::new(State::default());
        state.answers.lock().extend(answers);
        let shared = state.clone();
        let _task = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve(socket, connections.len(), api, shared.clone()));
            }
        }));
        Self {
            url,
            api,
            state,
            _task,
        }
    }

    pub fn provider(&self) -> Provider {
        Provider::new("test", self.api, &self.url).unwrap()
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().clone()
    }

    /// Waits until a request has been answered.
    pub async fn asked(&self) {
        self.state.asked.notified().await;
    }

    /// Waits until a client closes its connection.
    pub async fn left(&self) {
        self.state.left.notified().await;
    }
}

async fn serve(socket: TcpStream, connection: usize, api: Api, state: Arc<State>) {
    let mut socket = BufReader::new(socket);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if socket.read_line(&mut head).await.unwrap_or(0) == 0 {
                return state.left.notify_one();
            }
        }
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        socket.read_exact(&mut body).await.unwrap();
        let body: Value = serde_json::from_slice(&body).unwrap();
        let answer = match strict::check(api, &body) {
            Ok(()) => state.answers.lock().pop_front().unwrap(),
            Err(complaint) => Answer::status(400, "", complaint),
        };
        state.seen.lock().push(Seen {
            connection,
            head,
            body,
        });
        let written = socket.write_all(&answer.bytes).await;
        state.asked.notify_one();
        if answer.hang_up || written.is_err() {
            return;
        }
    }
}
