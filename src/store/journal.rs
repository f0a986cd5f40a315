//! A session's journal: its state at one time, with a line for each record, then the events since.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{
    files::{self, At},
    spread,
};
use crate::protocol::{Event, Record, Snapshot};

pub const FILE: &str = "journal.jsonl";
/// Where a new journal is written before it takes the place of the old one.
pub const NEXT_FILE: &str = "journal.jsonl.new";
const FORMAT: &str = "subagent.journal";
/// How every journal begins.
const OPENING: &[u8] = br#"{"format":"subagent.journal""#;
/// How each line with a record begins.
const RECORD: &[u8] = br#"{"record":"#;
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
    Event(Event),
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
        let event = serde_json::from_str(text).map(Self::Event);
        event
            .or_else(|_| serde_json::from_str(text).map(Self::Header))
            .ok()
    }
}

/// The lines with which a journal of `state` begins.
fn beginning(state: &Snapshot) -> Vec<u8> {
    let mut lines = Vec::new();
    let header = Header {
        format: FORMAT.into(),
        state: Snapshot::new(state.tree.without_records(), state.inline.clone()),
    };
    files::push_line(&mut lines, &header);
    for record in state.tree.records().cloned() {
        files::push_line(&mut lines, &RecordLine { record });
    }
    lines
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
    pub state: Snapshot,
    /// How many events followed the state.
    pub events: usize,
    /// How many lines are sound, and where they end.
    lines: usize,
    bytes: usize,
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
    // Only a last event can be torn: records are synced before their journal is put in place.
    let may_be_torn = usize::from(replayed.lines > 0);
    if refused.len() > may_be_torn || files::whole_lines(&tail).any(|line| line.starts_with(RECORD))
    {
        let why = format!("line {} is damaged", replayed.lines + 1);
        return Err(files::corrupt(&path, why));
    }
    Ok(replayed)
}

impl Replayed {
    /// Applies `lines` up to the first that cannot come next, and says how many that were.
    fn take_all(&mut self, lines: &[&[u8]]) -> usize {
        let before = self.lines;
        for (line, parsed) in lines.iter().zip(spread(lines, |line| Line::parse(line))) {
            if !parsed.is_some_and(|parsed| self.take(parsed)) {
                break;
            }
            self.lines += 1;
            self.bytes += line.len();
        }
        self.lines - before
    }

    /// Applies `line` if it can come next, and says whether it could.
    fn take(&mut self, line: Line) -> bool {
        let tree = &mut self.state.tree;
        match line {
            Line::Header(header) if self.lines == 0 && header.format == FORMAT => {
                self.state = header.state;
                true
            }
            _ if self.lines == 0 => false,
            Line::Record(record) => self.events == 0 && tree.adopt(record).is_ok(),
            Line::Event(event) if tree.admits(&event) => {
                tree.apply(&event);
                self.events += 1;
                true
            }
            Line::Header(_) | Line::Event(_) => false,
        }
    }
}

/// The workspace that a replay would give, from only the lines that can name one.
pub fn workspace(folder: &Path) -> io::Result<Option<PathBuf>> {
    let (field, mut latest) = (memchr::memmem::Finder::new(r#""workspace":"#), None);
    files::take_lines(&folder.join(FILE), |lines| {
        let naming = lines.iter().filter(|line| field.find(line).is_some());
        let mut named = naming.filter_map(|line| match Line::parse(line)? {
            Line::Header(header) => header.state.tree.workspace,
            Line::Event(event) => event.new_workspace().cloned(),
            Line::Record(_) => None,
        });
        latest = named.next_back().or(latest.take());
        lines.len()
    })?;
    Ok(latest)
}

/// What a journal has yet to hold.
#[derive(Default)]
pub struct JournalWrite {
    state: Option<Snapshot>,
    lines: Vec<u8>,
}

impl JournalWrite {
    pub fn push(&mut self, event: &Event) {
        files::push_line(&mut self.lines, event);
    }

    /// Starts the journal afresh from `state`, which must hold the effect of every event so far.
    pub fn restart(&mut self, state: Snapshot) {
        self.state = Some(state);
        self.lines.clear();
    }

    fn then(&mut self, later: Self) {
        if later.state.is_some() || self.is_empty() {
            *self = later;
        } else {
            self.lines.extend(later.lines);
        }
    }

    fn is_empty(&self) -> bool {
        self.state.is_none() && self.lines.is_empty()
    }
}

/// The writing end. It never leaves a gap: what it failed to write goes first the next time.
pub struct Journal {
    folder: PathBuf,
    file: Arc<File>,
    len: u64,
    backlog: JournalWrite,
    unsynced: bool,
}

impl Journal {
    /// The caller must be the folder's writer.
    pub fn open(folder: &Path) -> io::Result<(Self, Replayed)> {
        let path = folder.join(FILE);
        let file = files::open(&path, OFlags::CREATE | OFlags::WRONLY)?;
        let replayed = replay(folder)?;
        let mut journal = Self {
            folder: folder.into(),
            file: file.into(),
            len: replayed.bytes as u64,
            backlog: JournalWrite::default(),
            unsynced: false,
        };
        if journal.file.metadata().at(&path)?.len() > journal.len {
            journal.file.set_len(journal.len).at(&path)?;
        }
        if journal.len == 0 {
            let header = beginning(&replayed.state);
            journal.file.write_all_at(&header, 0).at(&path)?;
            journal.len = header.len() as u64;
        }
        Ok((journal, replayed))
    }

    pub fn write(
        &mut self,
        next: JournalWrite,
        fault: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        self.backlog.then(next);
        if self.backlog.is_empty() {
            return Ok(());
        }
        let written = fault().and_then(|()| self.write_backlog());
        written.map_err(|error| files::corrupt(&self.folder.join(FILE), error))
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        if let Some(state) = &self.backlog.state {
            let header = beginning(state);
            let mut next = tempfile::Builder::new()
                .prefix(NEXT_FILE)
                .rand_bytes(0)
                .make_in(&self.folder, |path| {
                    files::open(path, OFlags::CREATE | OFlags::TRUNC | OFlags::WRONLY)
                })?;
            next.write_all(&header)?;
            next.as_file().sync_data()?;
            self.file = next.persist(self.folder.join(FILE))?.into();
            (self.len, self.backlog.state) = (header.len() as u64, None);
            File::open(&self.folder)?.sync_all()?;
        }
        // A failed write may leave a start of these very bytes, which the next one overwrites.
        self.file.write_all_at(&self.backlog.lines, self.len)?;
        self.len += std::mem::take(&mut self.backlog.lines).len() as u64;
        self.unsynced = true;
        Ok(())
    }

    /// The file, if it has been written since this was last asked.
    pub fn take_unsynced(&mut self) -> Option<Arc<File>> {
        std::mem::take(&mut self.unsynced).then(|| self.file.clone())
    }
}
