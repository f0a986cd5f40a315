//! File operations that are private to the user and follow no link.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};

use crate::protocol::{Code, Error, Result, SessionId};

const BATCH_BYTES: u64 = 4 << 20;

/// Adds the path to an I/O error, which otherwise names none.
pub trait At<T> {
    fn at(self, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            match path.is_symlink() {
                true => is_link(path),
                false => io::Error::new(error.kind(), format!("{}: {error}", path.display())),
            }
        })
    }
}

pub fn archive_error(error: io::Error) -> Error {
    Code::Archive.with(error.to_string())
}

/// Tells what is missing or damaged from trouble that may pass, such as too many open files.
pub fn read_error(error: io::Error) -> Error {
    use io::ErrorKind::{InvalidData, NotADirectory, NotFound, Other};
    match error.kind() {
        NotFound | InvalidData | NotADirectory | Other => Code::NotFound.with(error.to_string()),
        _ => Code::Archive.with(format!("{error}; this may pass, so try again")),
    }
}

fn is_link(path: &Path) -> io::Error {
    io::Error::other(format!(
        "{} is a link, and the archive follows none",
        path.display()
    ))
}

/// Creates the storage folder, which may itself lie behind links, and gives its real path.
pub fn create_storage(path: &Path) -> Result<PathBuf> {
    let absent = path.ancestors().take_while(|it| !it.exists()).count();
    let created = DirBuilder::new().mode(0o700).recursive(true).create(path);
    let real = created
        .and_then(|()| path.canonicalize())
        .at(path)
        .map_err(archive_error)?;
    // A new folder outlives a power cut only once the one above it is synced.
    for above in real.ancestors().skip(1).take(absent) {
        File::open(above)
            .and_then(|it| it.sync_all())
            .at(above)
            .map_err(archive_error)?;
    }
    // Its paths go into JSON and into prompts.
    match real.to_str() {
        Some(_) => Ok(real),
        None => Err(Code::Archive.with(format!("the path {} is not UTF-8", real.display()))),
    }
}

/// Creates a folder unless it exists.
pub fn create_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => check_folder(path),
        created => created.at(path),
    }
}

pub fn check_folder(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path).at(path)?.is_dir() {
        true => Ok(()),
        false => Err(io::ErrorKind::NotADirectory).at(path),
    }
}

pub fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    // Without NONBLOCK, a FIFO in place of a file would stop the archivist for good.
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)
        .at(path)
        .map(File::from)
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path, OFlags::RDONLY)?
        .read_to_end(&mut bytes)
        .at(path)?;
    Ok(bytes)
}

/// The folders in `path`, leaving out links and whatever cannot be read.
pub fn folders(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path())
}

pub fn session_id(folder: &Path) -> Option<SessionId> {
    folder.file_name()?.to_str()?.parse().ok()
}

/// The lines of `bytes` that are whole. A last one without its line end is torn.
pub fn whole_lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', bytes)
        .map(move |end| &bytes[std::mem::replace(&mut start, end + 1)..=end])
}

/// Offers the whole lines of a file to `take`, a few MiB at a time, so that a large file is never
/// all in memory. `take` says how many it took; the result is all that follows those.
pub fn take_lines(path: &Path, mut take: impl FnMut(&[&[u8]]) -> usize) -> io::Result<Vec<u8>> {
    let mut file = open(path, OFlags::RDONLY)?;
    let mut rest = Vec::with_capacity(file.metadata().at(path)?.len().min(BATCH_BYTES) as usize);
    while (&mut file)
        .take(BATCH_BYTES)
        .read_to_end(&mut rest)
        .at(path)?
        > 0
    {
        let lines = Vec::from_iter(whole_lines(&rest));
        let (taken, refused) = lines.split_at(take(&lines));
        let bytes: usize = taken.iter().map(|line| line.len()).sum();
        let is_over = !refused.is_empty();
        rest.drain(..bytes);
        if is_over {
            file.read_to_end(&mut rest).at(path)?;
            break;
        }
    }
    Ok(rest)
}

/// The last `bytes` of a file, and whether that is all of it.
pub fn tail(path: &Path, bytes: u64) -> io::Result<(Vec<u8>, bool)> {
    let (mut file, mut tail) = (open(path, OFlags::RDONLY)?, Vec::new());
    let start = file.metadata().at(path)?.len().saturating_sub(bytes);
    file.seek(SeekFrom::Start(start)).at(path)?;
    file.read_to_end(&mut tail).at(path)?;
    Ok((tail, start == 0))
}

/// Appends `value` as one line of JSON.
pub fn push_line(buffer: &mut Vec<u8>, value: &impl serde::Serialize) {
    serde_json::to_writer(&mut *buffer, value).expect("archived types have text keys and paths");
    buffer.push(b'\n');
}

pub fn corrupt(path: &Path, why: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("{}: {why}", path.display()),
    )
}

/// The `format` with which the first JSON value in the file is tagged.
pub fn format_of(path: &Path) -> io::Result<String> {
    #[derive(serde::Deserialize)]
    struct Tagged {
        format: String,
    }
    let reader = io::BufReader::new(open(path, OFlags::RDONLY)?);
    let first = serde_json::Deserializer::from_reader(reader)
        .into_iter::<Tagged>()
        .next();
    Ok(first
        .and_then(|first| first.ok())
        .map(|tagged| tagged.format)
        .unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_whole_across_batches_and_nothing_after_a_refused_one_is_lost() {
        let lines = [7, 5 << 20, 1, 3 << 20, 9, 5 << 20].map(|bytes| "x".repeat(bytes) + "\n");
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, lines.concat() + "torn").unwrap();
        for wanted in 0..=lines.len() {
            let mut taken = Vec::new();
            let rest = take_lines(file.path(), |batch| {
                let count = batch.len().min(wanted - taken.len());
                taken.extend(batch[..count].iter().map(|line| line.len()));
                count
            });
            assert_eq!(
                taken,
                Vec::from_iter(lines[..wanted].iter().map(String::len))
            );
            assert!(rest.unwrap() == (lines[wanted..].concat() + "torn").as_bytes());
        }
    }
}
