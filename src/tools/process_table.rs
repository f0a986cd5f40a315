//! Which processes are alive, and in which groups. No system call lists a group's members.

use std::io;

use rustix::process::Pid;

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
            Ok(length) => String::from_utf8_lossy(&stat[..length]),
            Err(error) => match Errno::from_io_error(&error) {
                // It has just ended, or is another user's.
                Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => continue,
                _ => return Err(error),
            },
        };
        // `id (name) state parent group …`, where the name may hold anything.
        let mut fields = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        if !matches!(fields.next(), Some("Z" | "X"))
            && let Some(group) = fields.nth(1).and_then(pid)
        {
            living.push(Process { id, group });
        }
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
