//! Whole requests against loopback servers.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{
    server::{Answer, Seen, Server},
    *,
};
use crate::protocol::ToolResult;

const KEY: &str = "sk-very/secret-0123456789";

fn text(api: Api) -> Answer {
    Answer::stream(&recording(api, "text"))
}

#[tokio::test]
async fn a_call_and_its_answer_share_one_connection() {
    for (api, path, credential) in [
        (
            Api::ChatCompletions,
            "chat/completions",
            "authorization: Bearer",
        ),
        (Api::Responses, "responses", "authorization: Bearer"),
        (
            Api::Messages,
            "messages",
            "anthropic-version: 2023-06-01\r\nx-api-key:",
        ),
    ] {
        let server = Server::start(
            api,
            [Answer::stream(&recording(api, "tool_auto")), text(api)],
        )
        .await;
        let model = server.provider().key(format!(" {KEY}\n")).model("m");
        let mut conversation = Conversation::new("Read notes.txt.");
        let reply = conversation.ask(&model).await.unwrap();
        let call_id = Part::calls_of(&reply.parts).next().unwrap().id.clone();
        conversation.push(Message::Assistant(reply.parts));
        conversation.push(Message::Results(vec![ToolResult {
            call_id,
            content: "Paris".into(),
            is_error: false,
        }]));
        let reply = conversation.ask(&model).await.unwrap();
        assert_eq!(
            Part::text_of(&reply.parts),
            "The capital of France is Paris."
        );

        let seen = server.seen();
        assert_eq!(seen.len(), 2);
        for Seen {
            connection, head, ..
        } in seen
        {
            assert_eq!(connection, 0);
            assert!(head.starts_with(&format!("POST /v1/{path} ")), "{head}");
            assert!(head.contains(&format!("{credential} {KEY}\r\n")), "{head}");
        }
    }
}

#[tokio::test]
async fn a_connection_to_llama_cpp_is_used_once() {
    let api = Api::ChatCompletions;
    let answer = |()| Answer::status(200, "server: llama.cpp\r\n", recording(api, "text"));
    let server = Server::start(api, [(); 3].map(answer)).await;
    let model = server.provider().model("m");
    for connection in 0..3 {
        ask(&model).await.unwrap();
        assert_eq!(server.seen()[connection].connection, connection);
    }
}

#[tokio::test]
async fn tenants_share_connections_but_not_keys_or_accounts() {
    let api = Api::ChatCompletions;
    let server = Server::start(api, [text(api), text(api)]).await;
    let provider = server.provider();
    let [one, two] = ["one", "two"].map(|key| provider.clone().key(key).model("m"));
    ask(&one).await.unwrap();
    ask(&two).await.unwrap();
    let seen = server.seen();
    assert_eq!(seen[0].connection, seen[1].connection);
    assert!(seen[0].head.contains("Bearer one") && seen[1].head.contains("Bearer two"));
    assert_ne!(one.info().account, two.info().account);
    assert_eq!(
        one.info().account,
        server.provider().key("one").model("other").info().account
    );
}

#[tokio::test]
async fn a_server_that_stays_open_does_not_hold_up_a_whole_reply() {
    let mut bodies = APIS.map(|api| (api, recording(api, "text"))).to_vec();
    let without_done = bodies[0]
        .1
        .strip_suffix(b"data: [DONE]\n\n")
        .unwrap()
        .into();
    bodies.push((Api::ChatCompletions, without_done));
    for (api, body) in bodies {
        let server = Server::start(api, [Answer::open(&body)]).await;
        let reply = ask(&server.provider().model("m")).await.unwrap();
        assert_eq!(
            Part::text_of(&reply.parts),
            "The capital of France is Paris."
        );
        server.left().await;
    }
}

#[tokio::test]
async fn a_connection_that_breaks_is_transient_and_not_tried_again() {
    for api in APIS {
        let server = Server::start(api, [Answer::cut(&recording(api, "tool_auto")[..900])]).await;
        let error = ask(&server.provider().model("m")).await.unwrap_err();
        assert!(matches!(error, ModelError::Transient { .. }), "{error}");
        assert_eq!(server.seen().len(), 1);
    }
}

#[tokio::test]
async fn a_server_that_is_down_is_transient_and_named() {
    // Bound and not listening: the port stays ours, and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}/v1", socket.local_addr().unwrap());
    let provider = Provider::new("test", Api::Responses, &format!("{url}?key={KEY}")).unwrap();
    let Err(ModelError::Transient { message, .. }) = ask(&provider.model("m")).await else {
        panic!("not transient");
    };
    assert!(
        message.contains(&format!("{url}/responses: Connection refused")),
        "{message}"
    );
}

#[tokio::test]
async fn dropping_the_future_ends_the_request() {
    let server = Server::start(Api::Messages, [Answer::open(b": wait\n\n")]).await;
    let model = server.provider().model("m");
    tokio::select! {
        outcome = ask(&model) => panic!("{outcome:?}"),
        () = server.asked() => {}
    }
    server.left().await;
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Server::start(Api::Messages, [text(Api::Messages)]).await;
    let location = format!("location: {}/messages\r\n", elsewhere.url);
    let server = Server::start(Api::Messages, [Answer::status(307, &location, "")]).await;
    let error = ask(&server.provider().key(KEY).model("m"))
        .await
        .unwrap_err();
    assert!(
        matches!(&error, ModelError::Fatal(why) if why.contains(&elsewhere.url)),
        "{error}"
    );
    assert!(elsewhere.seen().is_empty());
}

#[tokio::test]
async fn no_key_reaches_an_error_or_debug_output() {
    let echo = json!({"error": {"message": format!("bad {KEY} or gateway-token")}}).to_string();
    let answers = || {
        [
            Answer::status(401, "", &echo),
            Answer::status(500, "", echo.replace('/', r"\/")),
            Answer::status(400, "", format!("{} {KEY}", "x".repeat(935))),
            Answer::status(302, &format!("location: /login?key={KEY}\r\n"), ""),
            Answer::status(200, "", &echo),
            Answer::stream(format!("data: {echo}\n\n").as_bytes()),
            Answer::stream(format!("data: \"{KEY}\"\n\n").as_bytes()),
        ]
    };
    for api in APIS {
        let server = Server::start(api, answers().into_iter().chain(answers())).await;
        let provider = server
            .provider()
            .header("Proxy-Token", "Bearer gateway-token")
            .unwrap();
        let fetching = provider
            .clone()
            .key_fn(async || Ok::<_, String>(KEY.into()));
        for model in [provider.key(KEY).model("m"), fetching.model("m")] {
            for _ in answers() {
                let shown = format!("{:?} {model:?}", ask(&model).await.unwrap_err());
                assert!(
                    !shown.contains("sk-v") && !shown.contains("gateway-token"),
                    "{shown}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_key_function_is_asked_for_each_request() {
    let api = Api::Responses;
    let server = Server::start(api, [text(api), text(api)]).await;
    let count = AtomicUsize::new(0);
    let provider = server.provider().key_fn(move || {
        std::future::ready(match count.fetch_add(1, Ordering::Relaxed) {
            1 => Err("the vault is sealed"),
            count => Ok(format!("token-{count}")),
        })
    });
    let model = provider.model("m");
    ask(&model).await.unwrap();
    let expected = ModelError::transient("test/m: cannot get an API key: the vault is sealed");
    assert_eq!(ask(&model).await, Err(expected));
    ask(&model).await.unwrap();
    let seen = server.seen();
    assert!(seen[0].head.contains("token-0") && seen[1].head.contains("token-2"));
}

#[tokio::test]
async fn a_key_that_cannot_be_a_header_is_never_sent() {
    let server = Server::start(Api::Responses, []).await;
    let error = ask(&server.provider().key("two\nlines").model("m"))
        .await
        .unwrap_err();
    assert!(
        matches!(&error, ModelError::Fatal(why) if why.contains("line break")),
        "{error}"
    );
    assert!(server.seen().is_empty());
}

#[tokio::test]
async fn block_binding_comes_with_its_beta_header() {
    let server = Server::start(Api::Messages, [text(Api::Messages)]).await;
    ask(&server.provider().model("claude-opus-5-6"))
        .await
        .unwrap();
    let Seen { head, body, .. } = &server.seen()[0];
    assert!(head.contains("anthropic-beta: thinking-binding-controls-2026-08-01"));
    assert_eq!(
        body["thinking"]["block_binding"]["prefix_mismatch_behavior"],
        "drop_block"
    );
}

#[test]
fn an_open_request_is_small() {
    for api in APIS {
        let (model, mut heard) = (model(api, "m"), Collector::default());
        let mut conversation = Conversation::new("Hello.");
        let size = size_of_val(&*model.complete(conversation.request(), &mut heard));
        assert!(size <= 1024, "{api}: {size} bytes");
    }
}

#[test]
fn a_bad_url_or_header_is_refused_without_being_shown() {
    for url in [
        "",
        "localhost:8080",
        "ftp://host",
        "http://",
        "https://me:hunter2@host/v1",
    ] {
        let error = Provider::new("test", Api::Messages, url).unwrap_err();
        assert!(error.message.contains("base URL") && !error.message.contains("hunter2"));
    }
    assert!(Provider::new("a/b", Api::Messages, "http://127.0.0.1").is_err());
    let error = Provider::openai("")
        .header("x-key", "hunter2\nx")
        .unwrap_err();
    assert!(error.message.contains("x-key") && !error.message.contains("hunter2"));
}
