use serde_json::json;

use super::*;

#[tokio::test]
async fn grep_has_its_options() {
    let it = Fixture::new();
    it.put("src/a.rs", "one\nTwo(\nthree\nfour\nfive\ntwo\n");
    it.put("b.txt", "two");
    for (arguments, expected) in [
        (json!({"pattern": "t.o"}), "b.txt:1: two\nsrc/a.rs:6: two"),
        (json!({"pattern": "two", "glob": "*.rs"}), "src/a.rs:6: two"),
        (json!({"pattern": "two", "glob": "!*.rs"}), "b.txt:1: two"),
        (json!({"pattern": "two", "path": "b.txt"}), "b.txt:1: two"),
        (
            json!({"pattern": "two(", "literal": true, "ignoreCase": "true"}),
            "src/a.rs:2: Two(",
        ),
        (
            json!({"pattern": "Two|five", "context": 1, "path": "", "glob": "", "limit": null}),
            "src/a.rs-1- one\nsrc/a.rs:2: Two(\nsrc/a.rs-3- three\n\
             src/a.rs-4- four\nsrc/a.rs:5: five\nsrc/a.rs-6- two",
        ),
    ] {
        assert_eq!(it.ok("grep", arguments).await, expected);
    }
    it.refuses("grep", json!({"pattern": "two("}), "unclosed group")
        .await;
    it.refuses("grep", json!({"pattern": "a\nb"}), "one-line")
        .await;
    it.refuses("grep", json!({"pattern": "a", "glob": "[a"}), "glob '[a'")
        .await;
    it.refuses(
        "grep",
        json!({"pattern": "a", "path": "gone"}),
        "No such file",
    )
    .await;
}

#[tokio::test]
async fn anchors_work_with_either_line_end() {
    let it = Fixture::new();
    for end in ["\n", "\r\n"] {
        it.put("a", "x\n\nx \n".replace('\n', end));
        for (pattern, line) in [
            ("x$", "1: x"),
            ("^$", "2: "),
            (r"^\s*$", "2: "),
            (r"\s$", "3: x "),
        ] {
            let found = it.ok("grep", json!({"pattern": pattern})).await;
            assert_eq!(found, format!("a:{line}"), "{pattern} {end:?}");
        }
    }
}

#[tokio::test]
async fn grep_copes_with_long_lines_and_binary_files() {
    let it = Fixture::new();
    it.put("binary", b"needle\n\0");
    it.put("minified", format!("{0}needle{0}", "é".repeat(100_000)));
    it.put("vast", vec![b'a'; 17 << 20]);
    let found = it.ok("grep", json!({"pattern": "needle"})).await;
    let (before, after) = ("é".repeat(63), "é".repeat(184));
    assert_eq!(
        found,
        format!(
            "minified:1: …{before}needle{after}…\n\
             [vast was not searched: a line is longer than 16 MiB]"
        )
    );
    let found = it
        .ok("grep", json!({"pattern": "needle", "path": "binary"}))
        .await;
    assert_eq!(found, "[binary was not searched: it is a binary file]");
}

#[tokio::test]
async fn gitignore_counts_in_and_out_of_a_repository() {
    for repository in [false, true] {
        let it = Fixture::new();
        if repository {
            it.put(".git/a.log", "needle");
            it.put("../.gitignore", "*");
        }
        it.put(".gitignore", "\u{FEFF}target/\r\n*.log\r\n");
        it.put("sub/.gitignore", "!kept.log");
        for name in [
            ".hidden.log2",
            "a.log",
            "target/a.log2",
            "sub/a.log",
            "sub/kept.log",
        ] {
            it.put(name, "needle");
        }
        assert_eq!(
            it.ok("find", json!({"pattern": "*.log*"})).await,
            ".hidden.log2\nsub/kept.log"
        );
        let grep = |path| {
            it.ok(
                "grep",
                json!({"pattern": "needle", "glob": "*", "path": path}),
            )
        };
        assert_eq!(
            grep(".").await,
            ".hidden.log2:1: needle\nsub/kept.log:1: needle"
        );
        assert_eq!(grep("sub").await, "sub/kept.log:1: needle");
        assert_eq!(grep("target").await, "target/a.log2:1: needle");
        assert_eq!(grep("a.log").await, "a.log:1: needle");
    }
}

#[tokio::test]
async fn find_matches_names_or_paths() {
    let it = Fixture::new();
    for name in ["a.rs", "src/b.rs", "src/deep/c.rs", "src/deep/src"] {
        it.put(name, "");
    }
    for (pattern, path, expected) in [
        ("*.rs", ".", "a.rs\nsrc/b.rs\nsrc/deep/c.rs"),
        ("**/*.{rs,md}", ".", "a.rs\nsrc/b.rs\nsrc/deep/c.rs"),
        ("./*.rs", ".", "a.rs"),
        ("src/*.rs", ".", "src/b.rs"),
        ("src/*.rs", "src", "src/b.rs"),
        ("deep/*.rs", "src", "src/deep/c.rs"),
        (it.path("src/*.rs").to_str().unwrap(), ".", "src/b.rs"),
        ("src", ".", "src/\nsrc/deep/src"),
        ("src/", ".", "src/"),
    ] {
        let found = it
            .ok("find", json!({"pattern": pattern, "path": path}))
            .await;
        assert_eq!(found, expected, "{pattern} in {path}");
    }
}

#[tokio::test]
async fn a_limit_keeps_the_first_in_path_order() {
    let it = Fixture::new();
    for n in 0..400 {
        it.put(&format!("{:02}/{:02}", n % 20, n / 20), "x\nx\n");
    }
    for (tool, arguments, expected) in [
        (
            "grep",
            json!({"pattern": "x", "limit": 3}),
            "00/00:1: x\n00/00:2: x\n00/01:1: x",
        ),
        (
            "find",
            json!({"pattern": "*/07", "limit": 3}),
            "00/07\n01/07\n02/07",
        ),
        ("ls", json!({"limit": 3}), "00/\n01/\n02/"),
    ] {
        let found = it.ok(tool, arguments).await;
        let (found, note) = found.split_once("\n[").unwrap();
        assert_eq!(found, expected);
        assert!(note.contains("more than 3"), "{note}");
    }
    assert!(!it.ok("ls", json!({"limit": 20})).await.contains('['));
    assert!(
        !it.ok("grep", json!({"pattern": "x", "limit": 800}))
            .await
            .contains('[')
    );
}

#[tokio::test]
async fn no_limit_passes_the_output_limit() {
    let it = Fixture::new();
    for width in [1, 400] {
        it.put("a", ("x".repeat(width) + "\n").repeat(5000));
        let found = it
            .ok(
                "grep",
                json!({"pattern": "x", "limit": 1e9, "context": 1e9}),
            )
            .await;
        let (found, note) = found.split_once("\n[").unwrap();
        assert!(found.len() <= 50 * 1024 && found.lines().count() <= 2000);
        assert!(note.starts_with("Cut at the output limit"), "{note}");
    }
}
