//! Laying text out in cells. Whatever a model or a file wrote goes through here, and stays text.

use ratatui::{
    buffer::CellWidth,
    style::{Style, Stylize},
    text::{Line, Span, StyledGrapheme},
    widgets::{Block, BorderType, Padding},
};
use tui_markdown::{Options, StyleSheet};

use crate::show;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const QUIET: Style = Style::new().dim();
pub const ACCENT: Style = Style::new().cyan();
pub const GOOD: Style = Style::new().green();
pub const WARNING: Style = Style::new().yellow();
pub const BAD: Style = Style::new().red();

pub type Lines = Vec<Line<'static>>;
/// Keys with what they do, the most useful first.
pub type Hints = Vec<(&'static str, &'static str)>;

pub fn panel(title: &str) -> Block<'static> {
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(QUIET)
        .padding(Padding::horizontal(1));
    match show::one_line(title, 200) {
        title if title.is_empty() => block,
        title => block.title(format!(" {title} ").bold().not_dim()),
    }
}

/// As many of the hints as fit.
pub fn hints(hints: &[(&'static str, &'static str)], width: u16) -> Line<'static> {
    let mut line = Line::default();
    for (key, action) in hints {
        let hint = Line::from(vec![
            format!(" {key}").cyan().bold(),
            format!(" {action} ").dim(),
        ]);
        if line.width() + hint.width() <= width.into() {
            line.spans.extend(hint.spans);
        }
    }
    line
}

fn printable(text: &str) -> String {
    show::plain(text).replace('\t', "    ")
}

fn join(graphemes: &[StyledGrapheme]) -> Line<'static> {
    let runs = graphemes.chunk_by(|a, b| a.style == b.style);
    Line::from_iter(runs.map(|run| {
        Span::styled(
            String::from_iter(run.iter().map(|g| g.symbol)),
            run[0].style,
        )
    }))
}

/// How many of `graphemes` fit in `width` cells.
fn fitting(graphemes: &[StyledGrapheme], width: usize) -> usize {
    let mut used = 0;
    let fits = |grapheme: &&StyledGrapheme| {
        used += usize::from(grapheme.symbol.cell_width());
        used <= width
    };
    graphemes.iter().take_while(fits).count()
}

fn with_graphemes<T>(mut line: Line, then: impl FnOnce(&[StyledGrapheme]) -> T) -> T {
    for span in &mut line.spans {
        span.content = printable(&span.content).into();
    }
    then(&Vec::from_iter(line.styled_graphemes(PLAIN)))
}

/// `line` in exactly `width` cells, cut or padded.
pub fn fit<'a>(line: impl Into<Line<'a>>, width: u16) -> Line<'static> {
    let width = usize::from(width);
    let mut line = with_graphemes(line.into(), |all| match fitting(all, width) {
        count if count == all.len() || width == 0 => join(&all[..count]),
        _ => join(&all[..fitting(all, width - 1)]) + "…".dim(),
    });
    line.push_span(" ".repeat(width.saturating_sub(line.width())));
    line
}

/// Breaks `line` between words. The later rows line up with the text of a list item.
pub fn wrap(line: Line, width: u16) -> Lines {
    let width = usize::from(width);
    with_graphemes(line, |mut rest| {
        let hang = hang(rest).min(width / 2);
        let mut rows = Vec::new();
        loop {
            let indent = if rows.is_empty() { 0 } else { hang };
            let most = fitting(rest, width - indent).max(1);
            let end = match rest.get(..=most) {
                Some(row) => (row.iter().rposition(|grapheme| grapheme.symbol == " "))
                    .filter(|space| indent + space > hang)
                    .unwrap_or(most),
                None => rest.len(),
            };
            let mut row = join(&rest[..end]);
            row.spans.insert(0, " ".repeat(indent).into());
            rows.push(row);
            let spaces = rest[end..].iter().take_while(|g| g.symbol == " ").count();
            rest = &rest[end + spaces..];
            if rest.is_empty() {
                return rows;
            }
        }
    })
}

/// The width of a line's indentation and list marker.
fn hang(line: &[StyledGrapheme]) -> usize {
    let start = String::from_iter(line.iter().take(40).map(|grapheme| grapheme.symbol));
    let text = start.trim_start_matches(' ');
    let marker = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let after = ["- ", ". ", "> "]
        .iter()
        .find_map(|mark| marker.strip_prefix(mark));
    start.len() - after.unwrap_or(text).len()
}

/// Breaks `text` where the row is full, and keeps every space.
pub fn fold(text: &str, width: u16) -> Lines {
    let mut rows = Vec::new();
    for line in text.split('\n') {
        with_graphemes(line.into(), |mut rest| {
            loop {
                let (row, more) = rest.split_at(fitting(rest, width.into()).max(1).min(rest.len()));
                rows.push(join(row));
                rest = more;
                if rest.is_empty() {
                    break;
                }
            }
        });
    }
    rows
}

pub fn paragraphs(text: &str, style: Style, width: u16) -> Lines {
    let lines = text.lines().map(|line| Line::styled(line, style));
    lines.flat_map(|line| wrap(line, width)).collect()
}

/// Puts `mark` before the first of the rows that `lay_out` makes, and indents the others as far.
pub fn marked(mark: Span<'static>, width: u16, lay_out: impl FnOnce(u16) -> Lines) -> Lines {
    let indent = Span::raw(" ".repeat(mark.width()));
    let mut rows = lay_out(width.saturating_sub(mark.width() as u16));
    let marks = std::iter::once(mark).chain(std::iter::repeat(indent));
    (rows.iter_mut().zip(marks)).for_each(|(row, mark)| row.spans.insert(0, mark));
    rows
}

/// A name with its value beside it, or nothing if there is no value.
pub fn field(name: &str, value: &str, style: Style, width: u16) -> Lines {
    marked(field_name(name), width, |width| {
        paragraphs(value, style, width)
    })
}

pub fn field_name(name: &str) -> Span<'static> {
    format!("{name:10}").dim()
}

pub fn markdown(source: &str, width: u16) -> Lines {
    let options = Options::new(Markup).table_width(width);
    let text = tui_markdown::from_str_with_options(source, &options);
    text.lines
        .into_iter()
        .flat_map(|line| wrap(line, width))
        .collect()
}

/// Styles that suit a light background as well as a dark one.
#[derive(Clone)]
struct Markup;

impl StyleSheet for Markup {
    fn heading(&self, _: u8) -> Style {
        ACCENT.bold()
    }

    fn heading_marker(&self, _: u8) -> &str {
        ""
    }

    fn code(&self) -> Style {
        WARNING
    }

    fn link(&self) -> Style {
        ACCENT.underlined()
    }
}

/// Rows that are laid out again only when the width changes.
#[derive(Default)]
pub struct Cached(Option<(u16, Lines)>);

impl Cached {
    pub fn get(&mut self, width: u16, lay_out: impl FnOnce() -> Lines) -> &[Line<'static>] {
        self.0.take_if(|(cached, _)| *cached != width);
        &self.0.get_or_insert_with(|| (width, lay_out())).1
    }
}

/// What matters most in a tool call's arguments, which may be cut off anywhere.
pub fn gist(arguments: &str) -> String {
    const TELLING: [&str; 6] = [
        "action",
        "command",
        "pattern",
        "path",
        "subagentId",
        "subagentIds",
    ];
    let (mut rest, mut key, mut values) = (arguments, String::new(), Vec::new());
    while let Some(quote) = rest.find('"') {
        let mut strings = serde_json::Deserializer::from_str(&rest[quote..]).into_iter();
        let Some(Ok::<String, _>(string)) = strings.next() else {
            values.push((key, format!("{}…", &rest[quote + 1..])));
            break;
        };
        rest = &rest[quote + strings.byte_offset()..];
        match rest.trim_start().starts_with(':') {
            true => key = string,
            false => values.push((key.clone(), string)),
        }
    }
    if values.iter().any(|(key, _)| TELLING.contains(&&**key)) {
        values.retain(|(key, _)| TELLING.contains(&&**key));
    }
    let words: Vec<_> = values.into_iter().map(|(_, value)| value).collect();
    show::one_line(&words.join(" "), 200)
}
