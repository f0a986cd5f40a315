//! Long outputs: bounded in a reply, and whole when paged.

use serde_json::{Value, json};
use subagent::testkit::Step;

use crate::rig::*;

const PAGE: usize = 16 * 1024;

/// Runs `check` on a session without an archive, and on one with.
async fn both_ways(check: impl AsyncFn(Rig)) {
    let storage = tempfile::tempdir().unwrap();
    check(Rig::new().await).await;
    check(Rig::with(|builder| builder.archive(storage.path())).await).await;
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[tokio::test]
async fn pages_are_bounded_and_join_to_exactly_the_output() {
    both_ways(async |rig| {
        for output in [
            "short".into(),
            "x".repeat(PAGE),
            "x".repeat(PAGE + 1),
            "a€🙂é".repeat(5000),
            "line\n".repeat(400),
            "line\r\n".repeat(1000),
            format!("\u{feff}{}x", "\n".repeat(3000)),
        ] {
            let report = rig.finish([Step::text(&output)]).await;
            assert_eq!(report.output.as_ref(), Some(&output));
            let id = report.id.to_string();
            let joined = rig.item(on("join", &[&id])).await;
            let waited = rig.flat(json!({"action": "wait", "id": id})).await;
            assert_eq!(waited[0]["output"], joined["output"]);

            let mut pages = vec![text(&joined["output"]).to_owned()];
            let mut next = joined.get("nextOffset").cloned();
            while let Some(offset) = next {
                let call = json!({"action": "result", "subagentIds": [id], "offset": offset});
                let page = rig.item(call).await;
                assert_has(&page, json!({"offset": offset, "totalBytes": output.len()}));
                let flat = json!({"action": "result", "id": id, "offset": offset});
                assert_has(&page, rig.flat(flat).await[0]["result"].take());
                pages.push(text(&page["text"]).into());
                next = page.get("nextOffset").cloned();
            }
            assert_eq!(pages.concat(), output);
            for page in pages {
                assert!((1..=PAGE).contains(&page.len()) && page.lines().count() <= 400);
            }
        }
    })
    .await;
}

#[tokio::test]
async fn the_outputs_of_one_reply_share_64_kibibytes() {
    both_ways(async |rig| {
        for _ in 0..8 {
            rig.start([Step::text("é".repeat(PAGE))]).await;
        }
        rig.start([Step::text("short")]).await;
        let reply = rig.tool(json!({"action": "join"})).await;
        let (short, long) = reply["results"].as_array().unwrap().split_last().unwrap();
        assert_has(short, json!({"output": "short", "nextOffset": null}));
        let mut total = 5;
        for item in long {
            assert_eq!(item["nextOffset"], text(&item["output"]).len());
            total += text(&item["output"]).len();
        }
        assert!((60_000..=64 * 1024).contains(&total), "{total}");
    })
    .await;
}

#[tokio::test]
async fn an_offset_past_the_end_or_inside_a_character_is_refused() {
    both_ways(async |rig| {
        rig.finish([Step::text("é".repeat(PAGE))]).await;
        let at = |offset| json!({"action": "result", "subagentIds": ["sub-1"], "offset": offset});
        for offset in [1, 20_001, 2 * PAGE - 1, 2 * PAGE + 1, usize::MAX] {
            let item = rig.item(at(offset)).await;
            assert_eq!(item["code"], "invalid_request", "{offset}");
        }
        let end = rig.item(at(2 * PAGE)).await;
        assert_has(&end, json!({"ok": true, "text": "", "nextOffset": null}));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_texts_of_many_inspections_share_64_kibibytes() {
    let (rig, mut ids) = (Rig::new().await, Vec::new());
    for _ in 0..50 {
        ids.push(rig.finish([Step::text("é".repeat(2000))]).await.id);
    }
    let reply = rig
        .tool(json!({"action": "inspect", "subagentIds": ids}))
        .await;
    let texts = each(&reply, "latestText");
    let lengths = texts.as_array().unwrap().iter().map(|it| text(it).len());
    assert!((60_000..=64 * 1024).contains(&lengths.sum::<usize>()));
}
