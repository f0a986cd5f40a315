//! Reading and cleaning an archive without opening any session.

use std::{fs, io, path::PathBuf, sync::Arc, time::SystemTime};

use rustix::fs::OFlags;

use super::{
    files::{self, archive_error},
    journal,
    lock::{self, Lease},
    output,
    retention::{self, Cleanup, Pruned, Retention},
    run, wal,
};
use crate::{
    protocol::{
        Caller, Code, Info, Message, Page, Party, Question, Record, Result, Saved, SessionId,
        Snapshot, SubagentId, Usage, text,
    },
    store::disk::Disk,
};

/// A storage folder, for looking at sessions whether or not a process is running them.
///
/// Every method blocks on the disk. Looking at a session whose process has died first finishes
/// writing out its last commits.
#[derive(Clone, Debug)]
pub struct Archive {
    storage: PathBuf,
}

/// A session in an [`Archive`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct SessionEntry {
    /// The id that opens it.
    pub id: SessionId,
    /// When its journal was last written.
    pub modified: SystemTime,
}

/// A session as its journal stood when it was read.
#[derive(Debug)]
pub struct ArchivedSession {
    storage: PathBuf,
    state: Snapshot,
    open: bool,
}

impl Archive {
    /// The archive in this folder, which need not exist.
    pub fn new(storage: impl Into<PathBuf>) -> Self {
        Self {
            storage: storage.into(),
        }
    }

    /// The sessions, latest first.
    pub fn sessions(&self) -> Vec<SessionEntry> {
        let entry = |folder: PathBuf| {
            let modified = fs::symlink_metadata(folder.join(journal::FILE))
                .ok()?
                .modified()
                .ok()?;
            let id = files::session_id(&folder)?;
            Some(SessionEntry { id, modified })
        };
        let named = files::folders(&self.storage).filter(|it| files::session_id(it).is_some());
        let ours = named
            .inspect(|folder| _ = catch_up(folder))
            .filter(|folder| journal::is_in(folder));
        let mut sessions: Vec<_> = ours.filter_map(entry).collect();
        sessions.sort_by_key(|session| std::cmp::Reverse(session.modified));
        sessions
    }

    /// Reads a session's journal. If no process has it open, its active work shows as interrupted.
    pub fn session(&self, id: &SessionId) -> Result<ArchivedSession> {
        let folder = self.folder(id)?;
        let open = lock::has_writer(&folder);
        let mut state = journal::replay(&folder)
            .map_err(archive_error)?
            .session
            .state;
        if !open {
            state.tree.interrupt(Saved::Log, 0);
        }
        let storage = self.storage.clone();
        Ok(ArchivedSession {
            storage,
            state,
            open,
        })
    }

    /// The workspace in which a session's latest generation began, which is where interrupted work
    /// should go on. This is far quicker than reading the session.
    pub fn workspace(&self, id: &SessionId) -> Result<Option<PathBuf>> {
        journal::workspace(&self.folder(id)?).map_err(archive_error)
    }

    /// Deletes now what `retention` allows. Open sessions are left alone.
    pub fn prune(&self, retention: Retention) -> Pruned {
        let cleanup = Cleanup {
            storage: &self.storage,
            retention,
            disk: &Disk::default(),
            is_own: &|_| false,
            stopped: &|| false,
        };
        cleanup.run()
    }

    /// Deletes a session's journal and runs. Worktrees stay.
    ///
    /// # Errors
    /// [`Code::Locked`] while the session, or one that refers to its runs, is open.
    pub fn delete_session(&self, id: &SessionId) -> Result<()> {
        let folder = self.folder(id)?;
        match Lease::clean(&folder).map_err(archive_error)? {
            Some(_hold) if !lock::has_writer(&folder) => {
                retention::delete_session(&folder).map_err(archive_error)
            }
            _ => Err(Code::Locked.with(format!("the session {id} is in use"))),
        }
    }

    fn folder(&self, id: &SessionId) -> Result<PathBuf> {
        let folder = self.storage.join(id.as_str());
        let journal = files::check_folder(&folder).and_then(|()| {
            catch_up(&folder)?;
            files::open(&folder.join(journal::FILE), OFlags::RDONLY)
        });
        journal.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Code::NotFound.with(format!("{} has no session {id}", self.storage.display()))
            }
            _ => archive_error(error),
        })?;
        Ok(folder)
    }
}

fn catch_up(session: &std::path::Path) -> io::Result<()> {
    wal::catch_up(session, journal::FILE, &Disk::default())
}

impl ArchivedSession {
    /// Whether a process had it open.
    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Everything that it has ever used.
    pub fn usage(&self) -> Usage {
        self.state.tree.usage()
    }

    /// The main agent if there is one, and then every subagent, depth first.
    pub fn tree(&self) -> Vec<Info> {
        self.state
            .tree
            .all()
            .map(|record| self.info(record))
            .collect()
    }

    /// The questions and approvals that are open, oldest first.
    pub fn questions(&self) -> Vec<Arc<Question>> {
        self.state.tree.questions.open().cloned().collect()
    }

    /// The whole output of a subagent's latest generation.
    pub fn output(&self, id: SubagentId) -> Result<Option<String>> {
        let record = self.record(id)?;
        let inline = self.state.inline.get(&record.latest.run.run);
        let whole = inline.and_then(|run| run.output.as_deref());
        let output = match Page::of(record, whole, 0, usize::MAX)? {
            Page::Known(text) => text,
            Page::Stored(all) => {
                all.text(output::read(&self.storage, &all).map_err(archive_error))?
            }
        };
        Ok(Some(output).filter(|output| !output.is_empty()))
    }

    /// A subagent's conversation, up to now if it is at work.
    pub fn transcript(&self, id: SubagentId) -> Result<Vec<Arc<Message>>> {
        let record = self.record(id)?;
        let mut history = record.history.clone();
        if record.latest.has_ended() && !history.exists() {
            return Err(Code::NotResumable.with(format!("the history of {id} is gone")));
        }
        if !record.latest.has_ended() {
            history.push_log(&record.latest.run);
        }
        // A journal of format 1 may hold the checkpoint itself.
        let inline = history
            .checkpoint()
            .and_then(|id| self.state.inline.get(&id.run)?.checkpoint.clone());
        let read = || run::read_history(&self.storage, &history, &[]).map_err(archive_error);
        let mut transcript = inline
            .filter(|_| history.logs.is_empty())
            .map_or_else(read, Ok)?;
        if record.latest.has_ended() && !record.latest.may_be_continued() {
            transcript.close();
        }
        Ok(transcript.messages().to_vec())
    }

    fn record(&self, id: SubagentId) -> Result<&Arc<Record>> {
        let tree = &self.state.tree;
        tree.get(id).ok_or_else(|| {
            let known = text::some_of(tree.records().map(|record| record.id));
            Code::NotFound.with(format!("the session has no {id}; it has: {known}"))
        })
    }

    fn info(&self, record: &Record) -> Info {
        let depth = self.state.tree.lineage(record.id).count();
        let user = Caller::outside(Party::User);
        let info = record.info(
            depth,
            user,
            record.latest.last_activity_at,
            Some(&self.storage),
        );
        Info {
            question: self.state.tree.questions.passing(record.id).next().cloned(),
            ..info
        }
    }
}
