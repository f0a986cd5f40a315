//! A session's journal: its state at one time, with a line for each record, then the facts since.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{files, format1, parallel};
use crate::protocol::{FORMAT_VERSION, Fact, Record, Snapshot, StoredSession};

pub const FILE: &str = "journal.jsonl";
const FORMAT: &str = "subagent.journal";
/// How every journal begins.
const OPENING: &[u8] = br#"{"format":"subagent.journal""#;
/// How each line with a record begins.
const RECORD: &[u8] = br#"{"record":"#;
/// About fifty facts.
const FIRST_TAIL_BYTES: u64 = 16 << 10;
/// Every disk writes in multiples of this.
const SECTOR: usize = 512;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    state: Snapshot,
}

#[derive(Serialize, Deserialize)]
struct RecordLine {
    record: Arc<Record>,
}

enum Line {
    Header(Box<Header>),
    Record(Arc<Record>),
    Fact(Fact),
}

impl Line {
    fn parse(line: &[u8]) -> Option<Self> {
        // Checking the whole line at once is quicker than having serde check each of its strings.
        let text = str::from_utf8(line).ok()?;
        if line.starts_with(RECORD) {
            return Some(Self::Record(
                serde_json::from_str::<RecordLine>(text).ok()?.record,
            ));
        }
        let fact = serde_json::from_str(text).map(Self::Fact);
        fact.or_else(|_| serde_json::from_str(text).map(Self::Header))
            .ok()
    }
}

/// Appends the lines with which a journal of `state` begins.
pub fn push_state(lines: &mut Vec<u8>, state: &Snapshot) {
    let header = Header {
        format: FORMAT.into(),
        state: Snapshot::new(state.tree.without_records(), state.inline.clone()),
    };
    files::push_line(lines, &header);
    for record in state.tree.records().cloned() {
        files::push_line(lines, &RecordLine { record });
    }
}

/// Whether the folder has a journal, sound or not, that this program wrote.
pub fn is_in(folder: &Path) -> bool {
    let mut opening = [0; OPENING.len()];
    let file = files::open(&folder.join(FILE), OFlags::RDONLY);
    file.and_then(|mut file| file.read_exact(&mut opening))
        .is_ok_and(|()| opening == OPENING)
}

/// What comes before any hole that a power cut has left: zeros to the end of a sector or the file.
/// `tail` begins at `offset` in the file.
fn before_hole(tail: &[u8], offset: usize) -> &[u8] {
    let start = memchr::memchr(0, tail).unwrap_or(tail.len());
    let end = tail
        .len()
        .min((offset + start + 1).next_multiple_of(SECTOR) - offset);
    match tail[start..end].iter().all(|byte| *byte == 0) {
        true => &tail[..start],
        false => tail,
    }
}

#[derive(Default)]
pub struct Replayed {
    pub session: StoredSession,
    /// It is of an earlier format than this release writes.
    pub is_outdated: bool,
    /// How many lines are sound, and where they end.
    lines: usize,
    pub bytes: usize,
}

/// Reads a journal, which may be in the middle of a write or of a crash.
pub fn replay(folder: &Path) -> io::Result<Replayed> {
    let path = folder.join(FILE);
    let mut replayed = Replayed::default();
    let tail = files::take_lines(&path, |lines| replayed.take_all(lines))?;
    let written = before_hole(&tail, replayed.bytes);
    let refused = Vec::from_iter(files::whole_lines(written));
    if replayed.lines == 0 {
        if !(written.starts_with(OPENING) || OPENING.starts_with(written))
            && files::format_of(&path)? != FORMAT
        {
            return Err(files::corrupt(&path, "it belongs to another program"));
        }
        if let Some(Err(error)) = refused
            .first()
            .map(|it| serde_json::from_slice::<Header>(it))
        {
            return Err(files::corrupt(&path, error));
        }
    }
    // Only a last fact can be torn: a journal takes its place with all its records.
    let may_be_torn = usize::from(replayed.lines > 0);
    if refused.len() > may_be_torn || files::whole_lines(&tail).any(|line| line.starts_with(RECORD))
    {
        let why = format!("line {} is damaged", replayed.lines + 1);
        return Err(files::corrupt(&path, why));
    }
    if replayed.is_outdated {
        format1::fence_logs(&path, replayed.lines, &mut replayed.session.state.tree)?;
    }
    Ok(replayed)
}

impl Replayed {
    /// Applies `lines` up to the first that cannot come next, and says how many that were.
    fn take_all(&mut self, lines: &[&[u8]]) -> usize {
        let before = self.lines;
        for (line, parsed) in lines
            .iter()
            .zip(parallel::map(lines, |line| Line::parse(line)))
        {
            if !parsed.is_some_and(|parsed| self.take(parsed)) {
                break;
            }
            self.is_outdated |= self.lines == 0 && version_of(line) < FORMAT_VERSION;
            self.lines += 1;
            self.bytes += line.len();
        }
        self.lines - before
    }

    /// Applies `line` if it can come next, and says whether it could.
    fn take(&mut self, line: Line) -> bool {
        let session = &mut self.session;
        match line {
            Line::Header(header) if self.lines == 0 && header.format == FORMAT => {
                session.state = header.state;
                true
            }
            _ if self.lines == 0 => false,
            Line::Record(record) => session.facts == 0 && session.state.tree.adopt(record).is_ok(),
            Line::Fact(fact) => session.apply(&fact).is_ok(),
            Line::Header(_) => false,
        }
    }
}

fn version_of(header: &[u8]) -> u32 {
    #[derive(Deserialize)]
    struct Header {
        state: State,
    }
    #[derive(Deserialize)]
    struct State {
        version: u32,
    }
    serde_json::from_slice::<Header>(header).map_or(FORMAT_VERSION, |it| it.state.version)
}

/// The facts after the one numbered `after`. Most who ask want only the latest, so it reads from the end.
pub fn facts(folder: &Path, after: u64) -> io::Result<Vec<Fact>> {
    let is_wanted = |line: &&[u8]| seq_of(line).is_some_and(|seq| seq > after);
    let mut bytes = FIRST_TAIL_BYTES;
    loop {
        let (tail, is_whole) = files::tail(&folder.join(FILE), bytes)?;
        // A tail may begin in the middle of a line.
        let mut lines = files::whole_lines(&tail)
            .skip(usize::from(!is_whole))
            .peekable();
        let reaches_back =
            |line: &&[u8]| line.starts_with(RECORD) || seq_of(line).is_some_and(|seq| seq <= after);
        if is_whole || lines.peek().is_some_and(reaches_back) {
            let facts = lines
                .filter(is_wanted)
                .filter_map(|line| serde_json::from_slice(line).ok());
            return Ok(facts.collect());
        }
        bytes *= 8;
    }
}

/// The number with which the line of a fact begins. Reading only that is far quicker than parsing it.
fn seq_of(line: &[u8]) -> Option<u64> {
    let digits = line
        .strip_prefix(br#"{"seq":"#)?
        .split(|it| *it == b',')
        .next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The workspace that a replay would give, from only the lines that can name one.
pub fn workspace(folder: &Path) -> io::Result<Option<PathBuf>> {
    let (field, mut latest) = (memchr::memmem::Finder::new(r#""workspace":"#), None);
    files::take_lines(&folder.join(FILE), |lines| {
        let naming = lines.iter().filter(|line| field.find(line).is_some());
        let mut named = naming.filter_map(|line| match Line::parse(line)? {
            Line::Header(header) => header.state.tree.workspace,
            Line::Fact(fact) => fact.new_workspace().cloned(),
            Line::Record(_) => None,
        });
        latest = named.next_back().or(latest.take());
        lines.len()
    })?;
    Ok(latest)
}
