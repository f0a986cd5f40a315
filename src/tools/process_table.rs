//! Which processes are alive, in which groups and with which marks. No system call lists a group's members.

use std::{fmt, io};

use rustix::process::Pid;

/// What all the processes of one command have in common, whatever group, session or environment
/// they move to: an absurdly high limit on file locks. Linux passes that limit on to every child,
/// shows it in `/proc`, and has not enforced it since 2.4.
///
/// The outermost command has it as its soft and its hard limit. If this program itself runs under
/// a mark, its commands get a soft limit of their own and keep that hard one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mark {
    pub number: u64,
    is_outermost: bool,
}

impl Mark {
    /// `None` where the system has no such limit, or it is too low to tell commands apart.
    pub fn new() -> Option<Self> {
        #[cfg(target_os = "linux")]
        let hard = rustix::process::getrlimit(rustix::process::Resource::Locks).maximum;
        #[cfg(not(target_os = "linux"))]
        let hard = Some(0);
        let most = Some(hard.unwrap_or(1 << 62)).filter(|most| *most > 1 << 40)?;
        Some(Self {
            number: fastrand::u64(most / 2..most),
            is_outermost: hard.is_none(),
        })
    }

    /// The living processes that have any of these marks, with the mark. Blocks.
    pub fn holders(marks: &[Self]) -> Vec<(Pid, Self)> {
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let holders = processes
            .take_while(|_| !marks.is_empty())
            .filter_map(|entry| {
                let id = pid(entry.file_name().to_str()?)?;
                let read = |name| std::fs::read(entry.path().join(name)).ok();
                let limits = String::from_utf8(read("limits")?).ok()?;
                let (_, limits) = limits.split_once("Max file locks")?;
                let mut limits = limits
                    .split_whitespace()
                    .take(2)
                    .flat_map(str::parse::<u64>);
                let mark =
                    limits.find_map(|limit| marks.iter().find(|mark| mark.number == limit))?;
                living_group(&read("stat")?).map(|_| (id, *mark))
            });
        holders.collect()
    }
}

/// The bash command that sets it.
impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let which = if self.is_outermost { "-SH" } else { "-S" };
        write!(f, "ulimit {which} -x {} 2>/dev/null", self.number)
    }
}

/// The group of the process with this `/proc/<id>/stat`, unless it is a zombie.
fn living_group(stat: &[u8]) -> Option<Pid> {
    // `id (name) state parent group …`, where the name may hold anything.
    let stat = String::from_utf8_lossy(stat);
    let mut fields = stat.rsplit(')').next()?.split_whitespace();
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    pid(fields.nth(1)?)
}

pub(super) struct Process {
    pub id: Pid,
    pub group: Pid,
}

/// Every process but the zombies. Blocks.
#[cfg(target_os = "linux")]
pub(super) fn living() -> io::Result<Vec<Process>> {
    use std::{fs, io::Read};

    use rustix::io::Errno;

    let mut living = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let Some(id) = entry.file_name().to_str().and_then(pid) else {
            continue;
        };
        let mut stat = [0; 512];
        let read = fs::File::open(entry.path().join("stat")).and_then(|mut f| f.read(&mut stat));
        let stat = match read {
            Ok(length) => &stat[..length],
            Err(error) => match Errno::from_io_error(&error) {
                // It has just ended, or is another user's.
                Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => continue,
                _ => return Err(error),
            },
        };
        living.extend(living_group(stat).map(|group| Process { id, group }));
    }
    Ok(living)
}

#[cfg(not(target_os = "linux"))]
pub(super) use living_by_ps as living;

/// Every process but the zombies, where there is no `/proc`. Blocks.
#[cfg(any(test, not(target_os = "linux")))]
pub(super) fn living_by_ps() -> io::Result<Vec<Process>> {
    let ps = std::process::Command::new("/bin/ps")
        .args(["-A", "-o", "pid=", "-o", "pgid=", "-o", "stat="])
        .output()?;
    if !ps.status.success() {
        return Err(io::Error::other(format!("ps failed: {}", ps.status)));
    }
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let (id, group) = (pid(fields.next()?)?, pid(fields.next()?)?);
        (!fields.next()?.starts_with('Z')).then_some(Process { id, group })
    };
    Ok(String::from_utf8_lossy(&ps.stdout)
        .lines()
        .filter_map(parse)
        .collect())
}

fn pid(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok().filter(|&id| id > 0)?)
}
