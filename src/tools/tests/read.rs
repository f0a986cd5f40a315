use serde_json::json;

use super::*;

#[tokio::test]
async fn every_way_to_save_a_file_reads_the_same() {
    let it = Fixture::new();
    let text = "één\ntwo\n";
    for saved in [
        text.into(),
        "\u{FEFF}één\r\ntwo\r\n".into(),
        utf16("één\r\ntwo\n", u16::to_le_bytes),
        utf16(text, u16::to_be_bytes),
    ] {
        it.put("a", saved);
        assert_eq!(it.ok("read", json!({"path": "a"})).await, text);
        assert_eq!(
            it.ok("read", json!({"path": "a", "offset": 2})).await,
            "two\n"
        );
        assert_eq!(it.ok("grep", json!({"pattern": "^één$"})).await, "a:1: één");
    }
    it.put("a", b"caf\xE9");
    assert_eq!(it.ok("read", json!({"path": "a"})).await, "caf\u{FFFD}");
}

#[tokio::test]
async fn pages_join_to_the_whole_file() {
    let it = Fixture::new();
    for (width, end) in [(0, "\n"), (24, "\r\n"), (25, "\r\n"), (90, "\n")] {
        let text: String = (1..=4500)
            .map(|line| format!("{line:é>width$}\n"))
            .collect();
        it.put("a", text.replace('\n', end));
        let (mut joined, mut offset) = (String::new(), "1".to_owned());
        loop {
            let page = it.ok("read", json!({"path": "a", "offset": offset})).await;
            let (page, note) = page.split_once('[').unwrap_or((&page, ""));
            assert!(page.len() <= 50 * 1024 && page.lines().count() <= 2000);
            joined += page;
            match note.split_once("offset=") {
                Some((_, next)) => offset = next.trim_end_matches(".]").into(),
                None => break,
            }
        }
        assert!(joined == text, "width {width}");
    }
}

#[tokio::test]
async fn offset_and_limit_choose_lines() {
    let it = Fixture::new();
    it.put("a", numbered(1..=5));
    assert_eq!(
        it.ok("read", json!({"path": "a", "offset": 2, "limit": "2"}))
            .await,
        "2\n3\n[Lines 2-3 of a file of 10 bytes. Continue with offset=4.]"
    );
    for filler in [json!(null), json!(0), json!(""), json!(false)] {
        let arguments = json!({"path": "a", "offset": filler, "limit": filler});
        assert_eq!(it.ok("read", arguments).await, numbered(1..=5));
    }
    it.refuses("read", json!({"path": "a", "offset": 6}), "it has 5 lines")
        .await;
    it.refuses(
        "read",
        json!({"path": "a", "offset": u64::MAX}),
        "it has 5 lines",
    )
    .await;
    it.refuses("read", json!({"path": "a", "offset": -1}), "offset")
        .await;
}

#[tokio::test]
async fn a_huge_line_is_cut_and_can_be_passed() {
    let it = Fixture::new();
    it.put("a", "€".repeat(1 << 20) + "\nnext");
    let page = it.ok("read", json!({"path": "a"})).await;
    let (line, note) = page.split_once('\n').unwrap();
    assert!(line == "€".repeat(50 * 1024 / 3));
    assert!(note.contains("offset=2"), "{note}");
    assert_eq!(
        it.ok("read", json!({"path": "a", "offset": 2})).await,
        "next"
    );
}

#[tokio::test]
async fn what_has_no_text_says_so() {
    let it = Fixture::new();
    it.put("empty", "");
    it.put("binary", b"\x7FELF\0\n\n");
    assert_eq!(
        it.ok("read", json!({"path": "empty"})).await,
        "[The file is empty.]"
    );
    it.refuses("read", json!({"path": "binary"}), "binary file")
        .await;
    it.refuses(
        "read",
        json!({"path": "binary", "offset": 2}),
        "binary file",
    )
    .await;
    it.refuses("read", json!({"path": "."}), "a directory")
        .await;
    it.refuses(
        "read",
        json!({"path": "gone"}),
        "cannot read gone: No such file",
    )
    .await;
}

#[test]
fn cut_keeps_the_start_and_says_what_is_missing() {
    let cut = |output| fit(output, None).unwrap();
    assert_eq!(cut(numbered(1..=2000)), numbered(1..=2000));
    assert_eq!(cut("x".repeat(50 * 1024)).len(), 50 * 1024);
    let long = cut(numbered(1..=2001));
    let note = long.strip_prefix(&numbered(1..=2000)).unwrap();
    assert!(note.contains("2000 of 2001 lines"), "{note}");
    assert!(cut("€".repeat(20_000)).contains("€\n[Cut: this is the first 51198 of 60000 bytes"));
}
