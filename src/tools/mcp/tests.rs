use std::{fs, sync::Weak, time::Duration};

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    routing::post,
};
use futures::future::join_all;
use serde_json::{Value, json};

use super::*;
use crate::{
    protocol::{Place, RunId, SessionId, SubagentId},
    tools::{PathGrant, Tool, ToolContext, ToolEnvironment, process_table},
};

/// One server named `my.db`, and the folder that it works in.
struct Setup {
    dir: tempfile::TempDir,
    source: Arc<dyn ToolSource>,
}

impl Setup {
    /// The test server, with `changes` to its entry.
    fn new(changes: Value) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("server.sh"), include_str!("test_server.sh")).unwrap();
        let mut entry = json!({"command": "sh", "args": ["server.sh"], "cwd": dir.path()});
        for (key, value) in changes.as_object().unwrap() {
            entry[key] = value.clone();
        }
        let servers = load(&json!({"mcpServers": {"my.db": entry}}).to_string()).unwrap();
        let source = servers.sources().remove(0);
        Self { dir, source }
    }

    async fn tool(&self, name: &str) -> Arc<dyn Tool> {
        let mut tools = self.source.tools().await.unwrap().into_iter();
        tools
            .find(|tool| {
                tool.definition()
                    .name
                    .starts_with(&format!("mcp__my_db__{name}"))
            })
            .unwrap()
    }

    async fn start_error(&self) -> String {
        self.source.tools().await.err().unwrap().to_string()
    }

    fn noted(&self, file: &str) -> String {
        fs::read_to_string(self.dir.path().join(file)).unwrap_or_default()
    }
}

fn load(text: &str) -> Result<McpServers> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    McpServers::load(&file)
}

async fn call(tool: &Arc<dyn Tool>, what: &str) -> Result<String, String> {
    let (session, subagent) = (SessionId::generate(), SubagentId::MAIN);
    let environment = ToolEnvironment {
        owner: std::sync::Weak::<()>::new(),
        place: Place {
            session: session.clone(),
            subagent,
            ancestors: Vec::new(),
            agent: "main".into(),
            generation: 1,
            context: None,
        },
        run: RunId {
            session,
            subagent,
            run: uuid::Uuid::nil(),
        },
        paths: PathGrant {
            cwd: "/".into(),
            writable: [].into(),
            readable: Vec::new(),
            artifacts: None,
        },
        cancel: Default::default(),
        values: Default::default(),
        secrets: Arc::new(Vec::new),
        attachments: Default::default(),
        stamps: Some(Default::default()),
        processes: Default::default(),
    };
    let cx = ToolContext::new(Arc::new(environment), 1, Weak::<()>::new());
    let arguments = json!({"what": what}).to_string();
    tool.call(cx, &arguments)
        .await
        .map_err(|error| error.to_string())
}

/// No event tells of another process's progress, so this polls.
async fn until(condition: impl Fn() -> bool) {
    let mut ticks = tokio::time::interval(Duration::from_millis(10));
    let met = async {
        while !condition() {
            ticks.tick().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), met)
        .await
        .unwrap();
}

fn is_alive(pid: &str) -> bool {
    let living = process_table::living().unwrap();
    living
        .iter()
        .any(|process| process.id.as_raw_pid().to_string() == pid)
}

#[test]
fn the_file_is_checked_when_it_is_loaded() {
    let dir = tempfile::tempdir().unwrap();
    assert!(
        McpServers::load(dir.path().join("none.json"))
            .unwrap()
            .sources()
            .is_empty()
    );
    let usual = "\u{feff}{\"mcpServers\": { // two\r\n\"a\": {\"url\": \"u\", \"x\": 1}, \"b\": {\"disabled\": true},}}";
    assert_eq!(format!("{:?}", load(usual).unwrap()), r#"["a"]"#);
    for (servers, cause) in [
        (r#"{"a": {}}"#, "`a` needs either"),
        (
            r#"{"a": {"command": "x", "args": "y"}}"#,
            "mcpServers.a.args",
        ),
        (
            r#"{"a": {"url": "u"}, "a__b": {"url": "u"}}"#,
            "both begin with `mcp__a__`",
        ),
        (
            r#"{"a.b": {"url": "u"}, "a_b": {"url": "u"}}"#,
            "rename one",
        ),
        ("{", "not valid JSON"),
    ] {
        let message = load(&format!(r#"{{"mcpServers": {servers}}}"#))
            .unwrap_err()
            .message;
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn it_starts_once_for_all_and_stops_with_its_last_user() {
    let setup = Setup::new(json!({}));
    assert_eq!(setup.noted("starts"), "");
    let tools = join_all((0..8).map(|_| setup.tool("do"))).await;
    let pid = call(&tools[0], "pid").await.unwrap();
    assert_eq!(setup.noted("starts").trim(), pid);

    drop(setup.source);
    assert_eq!(call(&tools[7], "pid").await.unwrap(), pid);
    drop(tools);
    until(|| !is_alive(&pid)).await;
}

#[tokio::test]
async fn names_are_valid_distinct_and_lead_to_their_tool() {
    let setup = Setup::new(json!({}));
    let tools = setup.source.tools().await.unwrap();
    let names: Vec<_> = tools
        .iter()
        .map(|tool| tool.definition().name.clone())
        .collect();
    assert!(names[..2].iter().all(|name| name.len() == 64));
    assert_eq!(
        names[2..],
        [
            "mcp__my_db__a_b",
            "mcp__my_db__a_b_108bf50c",
            "mcp__my_db__do"
        ]
    );
    assert_eq!(
        tools[2].definition().parameters,
        json!({"type": "object", "properties": {}})
    );
    assert_eq!(call(&tools[3], "").await.unwrap(), "dotted");
}

#[tokio::test]
async fn results_become_text() {
    let setup = Setup::new(json!({}));
    let tool = setup.tool("do").await;
    assert_eq!(call(&tool, "fail").await.unwrap_err(), "no such order");
    assert_eq!(
        call(&tool, "picture").await.unwrap(),
        "[image/png left out]\n{\"n\":1}"
    );
    #[cfg(all(feature = "media", feature = "testkit"))]
    {
        use crate::testkit::{ToolHarness, samples};
        let shown = ToolHarness::new().call(&tool, json!({"what": "dot"})).await;
        assert_eq!(
            shown.unwrap().media().next().unwrap().data,
            samples::image().data
        );
    }
    assert_eq!(call(&tool, "flood").await.unwrap(), "flooded");
}

#[tokio::test]
async fn it_gets_only_the_environment_that_it_is_given() {
    // Cargo sets this variable for the tests that it runs.
    let setup = Setup::new(json!({"env": {"A": "x-${CARGO_PKG_NAME}", "B": "${NEVER_SET_1:-b}"}}));
    let env = call(&setup.tool("do").await, "env").await.unwrap();
    assert!(
        ["A=x-subagent", "B=b", "PATH="]
            .iter()
            .all(|part| env.contains(part)),
        "{env}"
    );
    assert!(!env.contains("CARGO_PKG_NAME"));
}

#[tokio::test]
async fn a_death_fails_one_call_and_the_next_starts_it_again() {
    let setup = Setup::new(json!({"env": {"TOKEN": "a-secret-token"}}));
    let tool = setup.tool("do").await;
    let error = call(&tool, "die").await.unwrap_err();
    assert!(
        ["`my.db`", "exit status: 3", "bad token [hidden]"]
            .iter()
            .all(|part| error.contains(part)),
        "{error}"
    );
    assert!(
        call(&tool, "orphan")
            .await
            .unwrap_err()
            .contains("exit status: 4")
    );
    call(&tool, "pid").await.unwrap();
    assert_eq!(setup.noted("starts").lines().count(), 3);
    assert_eq!(setup.noted("heard").matches("\"die\"").count(), 1);
}

#[tokio::test]
async fn a_dropped_call_is_cancelled() {
    let setup = Setup::new(json!({}));
    let tool = setup.tool("do").await;
    tokio::select! {
        result = call(&tool, "ignore") => panic!("{result:?}"),
        () = until(|| setup.noted("heard").contains("ignore")) => {}
    }
    until(|| setup.noted("heard").contains("notifications/cancelled")).await;
}

#[tokio::test]
async fn a_slow_call_spares_the_server_and_a_frozen_one_is_replaced() {
    let setup = Setup::new(json!({}));
    let tool = setup.tool("do").await;
    let pid = call(&tool, "pid").await.unwrap();
    let skip = async |heard: &str, times, seconds| {
        until(|| setup.noted("heard").matches(heard).count() == times).await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(seconds)).await;
        tokio::time::resume();
    };

    let (result, ()) = tokio::join!(call(&tool, "ignore"), skip("ignore", 1, 300));
    assert!(result.unwrap_err().contains("did not answer within 300s"));
    assert_eq!(call(&tool, "pid").await.unwrap(), pid);

    let (result, ()) = tokio::join!(call(&tool, "freeze"), async {
        skip("freeze", 1, 300).await;
        tokio::time::pause();
    });
    tokio::time::resume();
    assert!(result.unwrap_err().contains("did not answer"));
    assert_ne!(call(&tool, "pid").await.unwrap(), pid);
    until(|| !is_alive(&pid)).await;
}

#[tokio::test]
async fn a_failed_start_names_its_cause() {
    let cases = [
        (
            json!({"command": "no-such-program"}),
            "cannot run `no-such-program`",
        ),
        (
            json!({"args": ["-c", "echo no config >&2; exit 1"]}),
            "no config",
        ),
        (
            json!({"args": ["-c", "sleep 999"], "startupTimeoutMs": 1}),
            "`startupTimeoutMs`",
        ),
        (json!({"args": ["${NEVER_SET_1}"]}), "variable NEVER_SET_1"),
        (
            json!({"command": null, "url": "nowhere"}),
            "`url` is not valid",
        ),
        (
            json!({"command": null, "url": "nowhere", "type": "sse"}),
            "streamable HTTP",
        ),
    ];
    for (changes, cause) in cases {
        let error = Setup::new(changes).start_error().await;
        assert!(
            error.contains("`my.db` did not start") && error.contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn it_speaks_streamable_http() {
    async fn answer(headers: HeaderMap, Json(request): Json<Value>) -> axum::response::Response {
        let result = match request["method"].as_str().unwrap() {
            _ if !headers.contains_key("authorization") => {
                return StatusCode::UNAUTHORIZED.into_response();
            }
            _ if request["params"]["arguments"]["what"] == "break" => {
                return StatusCode::BAD_GATEWAY.into_response();
            }
            "initialize" => json!({
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "t", "version": "1"},
            }),
            "tools/list" => json!({"tools": [{"name": "do", "inputSchema": {"type": "object"}}]}),
            "tools/call" => {
                json!({"content": [{"type": "text", "text": request["params"]["arguments"]["what"]}]})
            }
            _ => return StatusCode::ACCEPTED.into_response(),
        };
        Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
    }
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!(
        "http://{}/mcp?key=in-the-url",
        listener.local_addr().unwrap()
    );
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/mcp", post(answer))).into_future(),
    );

    let error = Setup::new(json!({"command": null, "url": url}))
        .start_error()
        .await;
    assert!(
        error.contains("401") && !error.contains("in-the-url"),
        "{error}"
    );
    let setup =
        Setup::new(json!({"command": null, "url": url, "headers": {"Authorization": "Bearer t"}}));
    let tool = setup.tool("do").await;
    let error = call(&tool, "break").await.unwrap_err();
    assert!(
        error.contains("502") && !error.contains("in-the-url"),
        "{error}"
    );
    assert_eq!(call(&tool, "héllo").await.unwrap(), "héllo");
}
