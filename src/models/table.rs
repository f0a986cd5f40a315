//! The models whose sizes, prices and thinking levels are built in. See `docs/models.md`.

use super::Price;
use crate::protocol::Thinking::{self, High, Low, Max, Medium, Minimal, Off, XHigh};
use Style::{Adaptive, Bound, Budget};

/// How the Messages API is asked to think.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// With a number of tokens.
    Budget,
    /// With a level of effort.
    Adaptive,
    /// The same, but a thinking block is bound to all that came before it. The server must be told
    /// to drop those that compaction has cut loose, or it refuses the history for good.
    Bound,
}

pub struct Row {
    pub id: &'static str,
    pub context_window: u64,
    pub max_tokens: u64,
    pub price: Price,
    pub style: Style,
    pub levels: &'static [Thinking],
}

/// Each provider's models, its default first.
#[rustfmt::skip]
const TABLE: &[(&str, &[Row])] = &[
    ("anthropic", &[
        row("claude-opus-5-6", 1_000_000, 128_000, [4.0, 20.0, 0.2, 5.0], Bound, &[Low, Medium, High, XHigh, Max]),
        row("claude-opus-5-5", 1_000_000, 128_000, [4.0, 20.0, 0.2, 5.0], Bound, &[Low, Medium, High, XHigh, Max]),
        row("claude-opus-5", 1_000_000, 128_000, [5.0, 25.0, 0.5, 6.25], Bound, &[Off, Low, Medium, High, XHigh, Max]),
        row("claude-opus-4-8", 1_000_000, 128_000, [5.0, 25.0, 0.5, 6.25], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("claude-opus-4-7", 1_000_000, 128_000, [5.0, 25.0, 0.5, 6.25], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("claude-opus-4-6", 1_000_000, 128_000, [5.0, 25.0, 0.5, 6.25], Adaptive, &[Off, Low, Medium, High, Max]),
        row("claude-sonnet-5-6", 1_000_000, 128_000, [2.0, 10.0, 0.1, 2.5], Bound, &[Low, Medium, High, XHigh, Max]),
        row("claude-sonnet-5-5", 1_000_000, 128_000, [2.0, 10.0, 0.1, 2.5], Bound, &[Low, Medium, High, XHigh, Max]),
        row("claude-sonnet-5", 1_000_000, 128_000, [2.0, 10.0, 0.2, 2.5], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("claude-sonnet-4-6", 1_000_000, 128_000, [3.0, 15.0, 0.3, 3.75], Adaptive, &[Off, Low, Medium, High, Max]),
        row("claude-fable-5-2", 1_000_000, 128_000, [8.0, 40.0, 0.2, 10.0], Bound, &[Low, Medium, High, XHigh, Max]),
        row("claude-haiku-5-5", 100_000, 50_000, [0.1, 0.5, 0.01, 0.125], Bound, &[Off, Low, Medium, High, XHigh, Max]),
        row("claude-haiku-4-5", 200_000, 64_000, [1.0, 5.0, 0.1, 1.25], Budget, &[Off, Minimal, Low, Medium, High, XHigh, Max]),
    ]),
    ("openai", &[
        row("gpt-6.2-sol", 272_000, 128_000, [2.0, 10.0, 0.1, 2.5], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("gpt-6.1-sol", 272_000, 128_000, [2.0, 10.0, 0.1, 2.5], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("gpt-6.3-astra", 272_000, 128_000, [8.0, 40.0, 0.4, 10.0], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("gpt-6.1-terra", 272_000, 128_000, [1.0, 5.0, 0.05, 1.25], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("gpt-6-luna", 272_000, 128_000, [0.1, 0.5, 0.01, 0.125], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("gpt-5.6-sol", 272_000, 128_000, [4.0, 20.0, 0.4, 5.0], Adaptive, &[Off, Low, Medium, High, XHigh, Max]),
        row("gpt-5.5", 272_000, 128_000, [5.0, 30.0, 0.5, 0.0], Adaptive, &[Off, Low, Medium, High, XHigh]),
        row("gpt-5.4", 272_000, 128_000, [2.5, 15.0, 0.25, 0.0], Adaptive, &[Off, Low, Medium, High, XHigh]),
        row("gpt-5.4-mini", 400_000, 128_000, [0.75, 4.5, 0.075, 0.0], Adaptive, &[Off, Low, Medium, High, XHigh]),
        row("gpt-4.1", 1_047_576, 32_768, [2.0, 8.0, 0.5, 0.0], Adaptive, &[]),
        row("gpt-4.1-mini", 1_047_576, 32_768, [0.4, 1.6, 0.1, 0.0], Adaptive, &[]),
        row("gpt-4o", 128_000, 16_384, [2.5, 10.0, 1.25, 0.0], Adaptive, &[]),
        row("gpt-4o-mini", 128_000, 16_384, [0.15, 0.6, 0.075, 0.0], Adaptive, &[]),
    ]),
    ("google", &[
        row("gemini-4-argon", 1_048_576, 32_768, [4.0, 20.0, 0.2, 0.0], Adaptive, &[Low, Medium, High]),
        row("gemini-4-neon", 1_048_576, 65_536, [3.0, 15.0, 0.15, 0.0], Adaptive, &[Low, Medium, High, XHigh]),
        row("gemini-4-hydrogen", 1_048_576, 65_536, [1.5, 7.5, 0.075, 0.0], Adaptive, &[Low, Medium, High, XHigh]),
        row("gemini-3.8-flash", 1_048_576, 65_536, [1.5, 7.5, 0.15, 0.0], Adaptive, &[Low, Medium, High]),
        row("gemini-3.5-flash-lite", 1_048_576, 65_536, [0.3, 2.5, 0.03, 0.0], Adaptive, &[Minimal, Low, Medium, High]),
    ]),
    ("openrouter", &[
        row("anthropic/claude-sonnet-5.6", 1_000_000, 128_000, [2.0, 10.0, 0.1, 2.5], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("anthropic/claude-opus-5.6", 1_000_000, 128_000, [4.0, 20.0, 0.2, 5.0], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("openai/gpt-6.2-sol", 272_000, 128_000, [2.0, 10.0, 0.1, 2.5], Adaptive, &[Low, Medium, High, XHigh, Max]),
        row("google/gemini-4-argon", 1_048_576, 32_768, [4.0, 20.0, 0.2, 0.0], Adaptive, &[Low, Medium, High]),
        row("moonshotai/kimi-k2.7-code", 262_144, 131_072, [0.63, 3.5, 0.15, 0.0], Adaptive, &[Low, Medium, High]),
    ]),
];

const fn row(
    id: &'static str,
    context_window: u64,
    max_tokens: u64,
    [input, output, cache_read, cache_write]: [f64; 4],
    style: Style,
    levels: &'static [Thinking],
) -> Row {
    let price = Price {
        input,
        output,
        cache_read,
        cache_write,
    };
    Row {
        id,
        context_window,
        max_tokens,
        price,
        style,
        levels,
    }
}

/// The models of one provider, its default first.
pub fn of_provider(provider: &str) -> &'static [Row] {
    let entry = TABLE.iter().find(|(name, _)| *name == provider);
    entry.map_or(&[], |(_, rows)| rows)
}

/// The model with this id, or of which this id is a dated snapshot, whoever serves it.
pub fn find(id: &str) -> Option<&'static Row> {
    let is_date = |text: &str| {
        text.starts_with("-20")
            && text
                .bytes()
                .all(|byte| byte == b'-' || byte.is_ascii_digit())
    };
    let mut rows = TABLE.iter().flat_map(|(_, rows)| *rows);
    rows.find(|row| {
        id.strip_prefix(row.id)
            .is_some_and(|rest| rest.is_empty() || is_date(rest))
    })
}
