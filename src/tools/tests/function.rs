use std::{collections::BTreeMap, io::Read, panic::AssertUnwindSafe, sync::mpsc};

use futures::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;

/// Not for the model.
#[derive(Deserialize, Serialize, JsonSchema)]
struct Order {
    /// What to call it.
    title: String,
    items: Vec<Item>,
    #[serde(default)]
    urgent: bool,
    size: Option<Size>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
struct Item {
    count: u32,
}

#[derive(Deserialize, Serialize, JsonSchema)]
enum Size {
    Small,
    Large,
}

fn echo() -> impl Tool {
    tool_fn("echo", "Echo.", |_, order: Order| async move { Ok(order) })
}

async fn call(tool: impl Tool, arguments: &str) -> Result<String, String> {
    let it = Fixture::with(|environment| Arc::make_mut(&mut environment.values).insert(7_u8));
    tool.call(it.cx(), arguments)
        .await
        .map_err(|error| error.to_string())
}

#[test]
fn a_schema_is_plain() {
    let count = json!({"type": "integer", "minimum": 0});
    let item = json!({"type": "object", "properties": {"count": count}, "required": ["count"]});
    assert_eq!(
        echo().definition().parameters,
        json!({
            "type": "object",
            "properties": {
                "title": {"type": "string", "description": "What to call it."},
                "items": {"type": "array", "items": item},
                "urgent": {"type": "boolean", "default": false},
                "size": {"type": "string", "enum": ["Small", "Large"]},
            },
            "required": ["title", "items"],
        })
    );
}

#[test]
fn the_built_in_definitions_are_short() {
    let all: Vec<_> = built_in().iter().map(|tool| tool.definition()).collect();
    let json = serde_json::to_string(&all).unwrap();
    assert!(json.len() < 4000, "{}", json.len());
    assert!(
        ["$ref", "anyOf", "null"]
            .iter()
            .all(|noise| !json.contains(noise)),
        "{json}"
    );
}

#[tokio::test]
async fn sloppy_arguments_mean_the_same() {
    let clean = json!({"title": "12", "items": [{"count": 2}]});
    let expected = r#"{"title":"12","items":[{"count":2}],"urgent":false,"size":null}"#;
    for arguments in [
        json!({"title": "12", "items": [{"count": "2"}], "urgent": null, "size": ""}),
        json!({"title": "12", "items": r#"[{"count": 2.0}]"#, "urgent": "false", "size": []}),
        json!({"title": "12", "items": {"count": 2}, "urgent": 0}),
        clean.to_string().into(),
        clean,
    ] {
        assert_eq!(
            call(echo(), &arguments.to_string()).await.unwrap(),
            expected
        );
    }
}

#[tokio::test]
async fn bad_arguments_are_named() {
    for (arguments, why) in [
        (
            r#"{"title": "", "items": [{"count": 1.5}]}"#,
            "items[0].count: invalid type",
        ),
        (
            r#"{"title": "", "items": [], "size": "Huge"}"#,
            "size: unknown variant",
        ),
        (" ", "missing field `title`"),
        (r#"{"title": "#, "not valid JSON"),
    ] {
        let error = call(echo(), arguments).await.unwrap_err();
        assert!(error.contains(why), "{error}");
    }
    let it = Fixture::new();
    it.refuses("ls", json!({"folder": "a"}), "unknown field `folder`")
        .await;
    assert_eq!(it.ok("ls", json!({"folder": null})).await, "[No entries.]");
}

#[tokio::test]
async fn a_tool_may_take_nothing_and_return_any_text() {
    for arguments in ["", "{}", "null"] {
        let unit = tool_fn("a", "", |_, (): ()| async { Ok("say \"hi\"") });
        assert_eq!(
            unit.definition().parameters,
            json!({"type": "object", "properties": {}})
        );
        assert_eq!(call(unit, arguments).await.unwrap(), "say \"hi\"");
        let map = tool_fn("a", "", |_, map: BTreeMap<String, u8>| async { Ok(map) });
        assert_eq!(call(map, arguments).await.unwrap(), "{}");
    }
}

#[tokio::test]
async fn a_context_value_is_found_by_type() {
    let present = tool_fn("a", "", |cx, (): ()| async move { Ok(*cx.get::<u8>()?) });
    let missing = tool_fn("a", "", |cx, (): ()| async move { Ok(*cx.get::<i64>()?) });
    assert_eq!(call(present, "").await.unwrap(), "7");
    assert!(call(missing, "").await.unwrap_err().contains("of type i64"));
}

#[tokio::test]
async fn abandoned_blocking_work_stays_busy_until_it_stops() {
    let it = Fixture::new();
    let (cx, busy) = (it.cx(), Arc::downgrade(&it.busy));
    let (started, running) = mpsc::channel();
    let work = cx.blocking::<()>(move |cx| {
        started.send(())?;
        let mut endless = cx.until_cancelled(std::io::repeat(0));
        loop {
            endless.read_exact(&mut [0; 64])?;
        }
    });
    assert!(work.now_or_never().is_none());
    running.recv().unwrap();
    drop(it.busy);
    assert_eq!(busy.strong_count(), 1);
    it.environment.cancel.cancel();
    until(|| busy.strong_count() == 0).await;
    assert!(cx.blocking(|_| Ok(())).await.is_err());
}

#[tokio::test]
async fn a_panic_in_blocking_work_reaches_the_caller() {
    let it = Fixture::new();
    let cx = it.cx();
    let work = AssertUnwindSafe(cx.blocking::<()>(|_| panic!("boom")));
    let panic = work.catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"boom"));
}
