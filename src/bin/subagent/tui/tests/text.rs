use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use crate::tui::text::*;

fn strings(lines: Lines) -> Vec<String> {
    lines.iter().map(ToString::to_string).collect()
}

#[test]
fn rows_break_between_words_and_hang_under_list_items() {
    let wrapped = |text: &str| strings(wrap(text.into(), 10));
    assert_eq!(
        wrapped("12. one two three"),
        ["12. one", "    two", "    three"]
    );
    assert_eq!(wrapped("日本語のテキスト"), ["日本語のテ", "キスト"]);
    assert_eq!(wrapped(""), [""]);
    assert_eq!(fit("日本語", 4).to_string(), "日… ");
    assert_eq!(strings(fold("a  b c\n\td", 3)), ["a  ", "b c", "   ", " d"]);
}

#[test]
fn a_gist_needs_no_whole_json() {
    assert_eq!(
        gist(r#"{"pattern": "a\"b", "glob": "*.rs", "path": "src"}"#),
        "a\"b src"
    );
    assert_eq!(gist(r#"{"path":"a.md","content":"cut he"#), "a.md");
    assert_eq!(gist(r#"{"command":"cut he"#), "cut he…");
    assert_eq!(
        gist(r#"{"action":"cancel","subagentIds":["sub-1","sub-2"]}"#),
        "cancel sub-1 sub-2"
    );
    assert_eq!(gist(r#"{"city":"Oslo","days":3}"#), "Oslo");
}

const PIECES: &[&str] = &[
    "\n",
    "\n\n",
    " ",
    "    ",
    "\t",
    "\r",
    "word",
    "日本",
    "👩‍💻",
    "e\u{301}",
    "\u{200b}",
    "\x1b[2J",
    "\u{9b}",
    "\u{202e}",
    "&#27;",
    "&#10;",
    "&#x202e;",
    "# ",
    "- ",
    "1. ",
    "> ",
    "- [x] ",
    "*",
    "**",
    "`",
    "```",
    "|",
    "|-|-|\n",
    "| a | b |\n",
    "[a](b)",
    "![a](b)",
    "[^1]",
    "[^1]: ",
    ": ",
    "---",
    "<b>",
    "$",
    "$$",
    "~~",
    "> [!NOTE]\n",
    "\\",
    "\"",
    "{#a}",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_stays_text_and_within_its_width(
        pieces in prop::collection::vec(select(PIECES), 0..30),
        width in 0..40u16,
    ) {
        let text = pieces.concat();
        let fitted = vec![fit(&*text, width), fit(gist(&text), width)];
        for row in [markdown(&text, width), fold(&text, width), fitted].concat() {
            let shown = row.to_string();
            prop_assert!(!shown.contains(|c: char| c.is_control() || c == '\u{202e}'), "{shown:?}");
            // A row always takes one character, or there would be no end of rows.
            prop_assert!(width < 4 || row.width() <= width.into(), "{shown:?}");
        }
    }
}
