//! An OpenAI-compatible chat server whose answers are scripted by the request.
//!
//! `scripted-model [--port N]` binds 127.0.0.1 and prints its base URL.
//!
//! `POST /v1/chat/completions` keeps no state. The latest user message with a line
//! `SCRIPT {"steps":[...]}` gives the script, and the number of assistant messages after it
//! selects the step. Past the last step, or with no script, the answer is `done`.
//!
//! | Step field  | Meaning                                                          |
//! |-------------|------------------------------------------------------------------|
//! | `repeat`    | Counts as this many steps.                                       |
//! | `delayMs`   | Waits before the first byte.                                     |
//! | `paceMs`    | Waits between events.                                            |
//! | `hang`      | Streams one content chunk and never finishes.                    |
//! | `text`      | Answers this text, in one chunk.                                 |
//! | `words`     | Answers `w0 w1 w2 ...`, one word per chunk.                      |
//! | `toolCalls` | Calls `[{"name":..,"arguments":{..}}]`, arguments in fragments.  |
//! | `finish`    | Overrides the finish reason.                                     |
//! | `status`    | Fails with this HTTP status and an OpenAI-shaped error.          |
//!
//! Unpaired tool calls or results, and malformed requests or scripts, get a 400. Usage counts
//! one prompt token per four request bytes and one completion token per delta.
//!
//! `POST /v1/messages` and `/v1/responses` play the same scripts in those formats.
//!
//! `GET /stats` returns `requests`, `open` (responses in flight), `maxOpen` and `rejected`
//! (400s that the script did not ask for). `POST /stats/reset` restarts the counters; `open`
//! keeps counting responses that are still in flight.

mod other_apis;
mod reply;
mod request;
mod script;
mod stats;

use std::{convert::Infallible, io, net::Ipv4Addr, process::ExitCode, time::Duration};

use http_body_util::BodyExt;
use hyper::{
    Method, Request, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpSocket, time::sleep};

use crate::{
    reply::{Completion, Events, Response},
    request::ChatRequest,
    stats::{InFlight, STATS},
};

/// The kernel caps this at its own limit (`net.core.somaxconn` on Linux).
const BACKLOG: u32 = 65_535;

#[tokio::main]
async fn main() -> ExitCode {
    let Some(port) = port_from_args() else {
        eprintln!("usage: scripted-model [--port N]");
        return ExitCode::from(2);
    };
    let Err(error) = serve(port).await;
    eprintln!("scripted-model: {error}");
    ExitCode::FAILURE
}

fn port_from_args() -> Option<u16> {
    match std::env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [] => Some(0),
        [flag, port] if flag == "--port" => port.parse().ok(),
        _ => None,
    }
}

async fn serve(port: u16) -> io::Result<Infallible> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    let listener = socket.listen(BACKLOG)?;
    println!("listening on http://{}/v1", listener.local_addr()?);

    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(async move {
                    // Errors here are clients hanging up, which is how they cancel.
                    let _ = stream.set_nodelay(true);
                    let _ = http1::Builder::new()
                        .writev(false) // Copy the many small events into one write.
                        .serve_connection(TokioIo::new(stream), service_fn(route))
                        .await;
                });
            }
            Err(error) => {
                // Usually out of file descriptors: wait for connections to close.
                eprintln!("scripted-model: accept: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn route(request: Request<Incoming>) -> hyper::Result<Response> {
    Ok(match (request.method(), request.uri().path()) {
        (&Method::POST, "/v1/chat/completions") => {
            let body = request.into_body().collect().await?.to_bytes();
            complete(&body)
                .await
                .unwrap_or_else(|problem| reject(&problem))
        }
        (&Method::POST, path @ ("/v1/messages" | "/v1/responses")) => {
            let render = if path == "/v1/messages" {
                other_apis::messages
            } else {
                other_apis::responses
            };
            let body = request.into_body().collect().await?.to_bytes();
            match other_apis::step(&body) {
                Ok((step, turn)) => Events::respond(
                    render(&step, turn, body.len() / 4),
                    &step,
                    InFlight::begin(),
                ),
                Err(problem) => reject(&problem),
            }
        }
        (&Method::GET, "/stats") => reply::json(&STATS),
        (&Method::POST, "/stats/reset") => {
            STATS.reset();
            reply::json(&STATS)
        }
        _ => reply::error(StatusCode::NOT_FOUND, "no such route"),
    })
}

fn reject(problem: &str) -> Response {
    STATS.reject();
    reply::error(StatusCode::BAD_REQUEST, problem)
}

/// Answers a chat request, or says what is wrong with it.
async fn complete(body: &[u8]) -> Result<Response, String> {
    let in_flight = InFlight::begin();
    let request = ChatRequest::parse(body)?;
    let step = request.step()?;
    if step.delay_ms > 0 {
        sleep(Duration::from_millis(step.delay_ms)).await;
    }
    if let Some(code) = step.status {
        let status = StatusCode::from_u16(code).map_err(|error| format!("bad SCRIPT: {error}"))?;
        return Ok(reply::error(status, "scripted failure"));
    }

    let completion = Completion::new(&request, &step, body.len());
    Ok(match (request.stream.unwrap_or(false), step.hang) {
        (true, false) => completion.streamed(in_flight),
        (true, true) => completion.stalled(in_flight),
        (false, false) => completion.whole(),
        (false, true) => std::future::pending().await,
    })
}
