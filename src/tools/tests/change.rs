use std::os::unix::fs::PermissionsExt;

use futures::future::join_all;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;

fn edits(pairs: &[(&str, &str)]) -> Value {
    let edit = |(old, new): &(&str, &str)| json!({"oldText": old, "newText": new});
    json!({"path": "a", "edits": pairs.iter().map(edit).collect::<Value>()})
}

async fn edited(before: impl AsRef<[u8]>, pairs: &[(&str, &str)]) -> Vec<u8> {
    let it = Fixture::new();
    it.put("a", before);
    it.ok("edit", edits(pairs)).await;
    fs::read(it.path("a")).unwrap()
}

#[tokio::test]
async fn edits_match_the_file_as_it_was() {
    let it = Fixture::new();
    it.put("a", "one\ntwo\nthree\n");
    let reply = it
        .ok("edit", edits(&[("three", "one"), ("one\n", "three\n\n")]))
        .await;
    assert_eq!(reply, "Edited a at lines 1, 4.");
    assert_eq!(it.text("a"), "three\n\ntwo\none\n");
}

#[tokio::test]
async fn one_bad_edit_changes_nothing() {
    let it = Fixture::new();
    let text = "good\naaa\n  fn x() {\n  }\n";
    it.put("a", text);
    for (old, why) in [
        ("absent", "edits[1].oldText is not in the file"),
        ("fn x() {\n}", "like line 3"),
        ("aa", "more than one place"),
        ("", "edits[1].oldText is empty"),
        ("d\naaa", "edits[0] and edits[1] overlap"),
        ("good", "overlap"),
    ] {
        it.refuses("edit", edits(&[("good", "better"), (old, "x")]), why)
            .await;
    }
    it.refuses("edit", edits(&[]), "edits is empty").await;
    it.refuses("edit", edits(&[("good", "good")]), "change nothing")
        .await;
    let no_new_text = json!({"path": "a", "edits": [{"oldText": "good", "newText": null}]});
    it.refuses("edit", no_new_text, "edits[0].newText").await;
    assert_eq!(it.text("a"), text);
}

#[tokio::test]
async fn line_ends_and_the_bom_stay() {
    for (before, old, new, after) in [
        ("a\r\nb\r\n", "a\nb", "x\ny\nz", "x\r\ny\r\nz\r\n"),
        ("a\nb\n", "a\r\nb", "x\r\ny", "x\ny\n"),
        ("a\rb\r", "a\nb", "x\ny", "x\ry\r"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a", "a", "a\nb", "a\nb"),
        (
            "a\r\nb\nc\r\nd\n",
            "a\nb\nc\nd",
            "A\nb\nc\nD",
            "A\r\nb\nc\r\nD\n",
        ),
        ("a\r\nb\nc\r\n", "a\nb\nc\n", "b\nc\n", "b\nc\r\n"),
        ("\u{FEFF}a\r\n", "a", "b", "\u{FEFF}b\r\n"),
        ("\u{FEFF}a\n", "\u{FEFF}a", "b", "\u{FEFF}b\n"),
    ] {
        assert_eq!(
            edited(before, &[(old, new)]).await,
            after.as_bytes(),
            "{before:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_the_match_changes(
        before in "(a|é|\n|\r\n){0,6}",
        old in "(a|\n|\r\n){0,4}",
        new in "[ab\n]{0,6}",
        after in "(a|é|\n|\r\n){0,6}",
    ) {
        let (old, new) = (format!("<{old}>"), format!("<{new}!>"));
        let pairs = [(&*old.replace('\r', ""), &*new)];
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let result = runtime.block_on(edited(format!("{before}{old}{after}"), &pairs));
        let result = String::from_utf8(result).unwrap();
        let middle = result.strip_prefix(&before).and_then(|rest| rest.strip_suffix(&after));
        prop_assert_eq!(middle.map(|middle| middle.replace("\r\n", "\n")), Some(new));
    }
}

#[tokio::test]
async fn other_encodings_are_kept_or_refused() {
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let after = edited(utf16("é\r\nb\r\n", encode), &[("é\nb", "🦀\nc")]).await;
        assert_eq!(after, utf16("🦀\r\nc\r\n", encode));
    }
    assert_eq!(edited(b"caf\xE9 = 1", &[("1", "2")]).await, b"caf\xE9 = 2");

    let it = Fixture::new();
    for (content, why) in [
        (&b"caf\xE9 = 1"[..], "not UTF-8"),
        (b"1\0", "binary"),
        (b"\xFF\xFE1\0\0\xD8", "not valid UTF-16"),
        (b"\xFF\xFE1\0a", "not valid UTF-16"),
        (&vec![b'1'; (16 << 20) + 1], "larger than 16 MiB"),
    ] {
        it.put("a", content);
        it.refuses("edit", edits(&[("1", "é")]), why).await;
        assert!(fs::read(it.path("a")).unwrap() == content);
    }
}

#[tokio::test]
async fn a_change_keeps_the_mode_and_the_link_and_leaves_nothing_behind() {
    let it = Fixture::new();
    let mode = |name| fs::metadata(it.path(name)).unwrap().permissions().mode();
    it.put("real", "one");
    it.link("a", "real");
    let usual = mode("real");
    fs::set_permissions(it.path("real"), fs::Permissions::from_mode(0o751)).unwrap();
    it.ok("edit", edits(&[("one", "two")])).await;
    it.ok("write", json!({"path": "a", "content": "three"}))
        .await;
    it.ok("write", json!({"path": "new/deep/file", "content": ""}))
        .await;

    assert_eq!((&*it.text("real"), mode("real") & 0o7777), ("three", 0o751));
    assert!(it.path("a").is_symlink());
    assert_eq!(mode("new/deep/file"), usual);
    assert_eq!(it.ok("ls", json!({})).await, "a\nnew/\nreal");
    it.refuses(
        "write",
        json!({"path": "new", "content": ""}),
        "a directory",
    )
    .await;
    it.refuses(
        "write",
        json!({"path": "other/", "content": ""}),
        "a directory",
    )
    .await;
}

#[tokio::test]
async fn a_reader_never_sees_half_a_write() {
    let it = Fixture::new();
    it.put("a", "old");
    let reader = fs::File::open(it.path("a")).unwrap();
    it.ok("write", json!({"path": "a", "content": "new"})).await;
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
}

#[tokio::test]
async fn eight_workers_edit_one_file_by_any_name() {
    let it = Fixture::new();
    let padding = numbered(100..=20_000);
    it.put("a", format!("<0><1><2><3><4><5><6><7>{padding}"));
    it.link("alias", "a");
    let workers: Vec<_> = (0..8).map(|_| it.sibling()).collect();
    join_all(workers.iter().enumerate().map(|(n, worker)| {
        let mut arguments = edits(&[(&format!("<{n}>"), &format!("[{n}]"))]);
        arguments["path"] = ["a", "alias"][n % 2].into();
        worker.ok("edit", arguments)
    }))
    .await;
    assert!(it.text("a") == format!("[0][1][2][3][4][5][6][7]{padding}"));
}

#[tokio::test]
async fn write_keeps_the_form_of_the_file_that_it_replaces() {
    let f = Fixture::new();
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
    for (before, content, after) in [
        (
            "\u{feff}a\r\nb\r\n".into(),
            "a\nc\nd\n",
            Vec::from("\u{feff}a\r\nc\r\nd\r\n"),
        ),
        ("a\nb\r\nc\n".into(), "a\nb\nx\n", "a\nb\r\nx\n".into()),
        ("a\n".into(), "a\r\n", "a\r\n".into()),
        (
            "a\r\nx\ry\r\n".into(),
            "b\nx\ry\nz\n",
            "b\r\nx\ry\r\nz\r\n".into(),
        ),
        (utf16("\u{feff}a\r\n"), "é\n", utf16("\u{feff}é\r\n")),
        (b"gr\xfc\xdfe\n".into(), "plain\n", "plain\n".into()),
        (b"\0\r\n".into(), "a\n", "a\n".into()),
    ] {
        let f = f.sibling();
        f.put("file", before);
        f.call("read", json!({"path": "file"})).await.ok();
        f.ok("write", json!({"path": "file", "content": content}))
            .await;
        assert_eq!(fs::read(f.path("file")).unwrap(), after, "{content:?}");
    }
    f.put("latin", b"gr\xfc\xdfe\n");
    f.refuses(
        "write",
        json!({"path": "latin", "content": "gr\u{fffd}e\n"}),
        "not UTF-8",
    )
    .await;
}

#[tokio::test]
async fn an_edit_of_ones_own_does_not_hide_that_of_another_from_write() {
    for padding in [0, 100_000] {
        let (f, edit) = (
            Fixture::new(),
            |old: &str| json!({"path": "f", "edits": [{"oldText": old, "newText": "changed"}]}),
        );
        let write = json!({"path": "f", "content": "mine"});
        f.put("f", format!("one two three{}", "\n".repeat(padding)));
        f.link("alias", "f");
        f.ok("read", json!({"path": "alias"})).await;
        f.sibling().ok("edit", edit("one")).await;
        f.ok("edit", edit("two")).await;
        f.refuses("write", write.clone(), "changed since you read it")
            .await;
        f.ok("read", json!({"path": "f"})).await;
        f.ok("edit", edit("three")).await;
        // One page of a long file does not show what has changed in it.
        assert_eq!(f.call("write", write).await.is_ok(), padding == 0);
    }
}

#[tokio::test]
async fn write_needs_the_model_to_have_seen_what_became_of_a_file() {
    let (f, read) = (Fixture::new(), json!({"path": "f"}));
    let write = || json!({"path": "f", "content": "mine"});
    f.refuses("read", read.clone(), "No such file").await;
    f.put("f", "made\nby another\n");
    f.refuses("write", write(), "changed since").await;
    f.refuses("read", json!({"path": "f", "offset": 99}), "past its end")
        .await;
    f.ok("read", json!({"path": "f", "limit": 1})).await;
    f.call_within_reply("read", read).await.unwrap();
    f.refuses("write", write(), "changed since").await;
    f.ok("write", write()).await;

    fs::remove_file(f.path("f")).unwrap();
    f.refuses("write", write(), "moved or deleted").await;
    f.ok("write", write()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn edits_through_separate_sets_of_tools_do_not_overwrite_each_other() {
    let f = Fixture::new();
    f.put("f", String::from_iter((0..200).map(|n| format!("<{n}>\n"))));
    let edits = (0..200).map(|n| {
        // Each has locks of its own, as another process has.
        let other = Fixture { tools: built_in(), ..f.sibling() };
        async move { other.ok("edit", json!({"path": "f", "edits": [{"oldText": format!("<{n}>"), "newText": "done"}]})).await }
    });
    futures::future::join_all(edits).await;
    assert_eq!(f.text("f"), "done\n".repeat(200));
}
