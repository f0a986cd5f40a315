//! The process groups of one generation's commands.
//!
//! Each command runs in a group of its own, led by a *watcher*: a shell that waits on a pipe from
//! this process and kills its group when the pipe closes. A process may leave its group, as under
//! `timeout` or `setsid`, so those of `bash` also carry a [`Mark`], and are killed by that too.
//!
//! 1. A group dies with this process, however that dies, because the kernel closes the pipe.
//! 2. A group's id is its watcher's process id, which cannot be reused until the watcher is
//!    reaped. A group is signalled only before that, so a signal never reaches a stranger.
//! 3. Commands start under the lock that [`Processes::kill`] takes, so none slips past it.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{ExitStatus, Output, Stdio},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    task,
};
use tokio_util::task::AbortOnDropHandle;

use super::process_table::{self, Mark};

/// It ignores the signals that a command or a terminal may send to the whole group. It looks for
/// the mark in `$0` several times, since a process may fork as it is found.
const WATCHER: &str = r#"trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTIN TTOU; read _
[ "$0" ] && for look in 1 2 3; do
    kill -s KILL $(grep -l "^Max file locks .* $0 " /proc/[0-9]*/limits | cut -d/ -f3)
done
kill -s KILL 0"#;

/// Reading the process table costs more than a short command does, so finished commands are
/// checked for background jobs this many at a time.
pub(super) const SWEEP_AT: usize = 4;

/// A generation's process groups. Dropping it kills them.
#[derive(Default)]
pub(crate) struct Processes(Mutex<GroupSet>);

#[derive(Default)]
struct GroupSet {
    killed: bool,
    groups: Vec<Arc<Group>>,
}

impl Processes {
    /// Kills every group, refuses new ones, and returns once their processes are gone.
    ///
    /// Dropping the future ends only the wait, which has no limit of its own.
    pub async fn kill(&self) {
        let groups = {
            let mut state = self.0.lock();
            state.killed = true;
            state.groups.clone()
        };
        if !groups.is_empty() {
            kill_and_wait(groups).await;
            self.0.lock().groups = Vec::new();
        }
    }

    /// Kills every group and refuses new ones, without waiting.
    pub fn kill_now(&self) {
        let mut state = self.0.lock();
        state.killed = true;
        state
            .groups
            .iter()
            .for_each(|group| group.kill_without_waiting());
    }

    pub(super) fn is_killed(&self) -> bool {
        self.0.lock().killed
    }

    /// Starts `command`, which sets any `mark` itself, in a new group.
    pub(super) fn spawn(&self, mut command: Command, mark: Option<Mark>) -> io::Result<Job<'_>> {
        let (group, child) = self.start(mark, |group| command.process_group(group).spawn())?;
        Ok(Job {
            processes: self,
            group,
            child,
        })
    }

    /// Runs `command` in a new group, and blocks until it has ended or is killed.
    pub(super) fn output(&self, command: &mut std::process::Command) -> io::Result<Output> {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let (group, child) = self.start(None, |group| command.process_group(group).spawn())?;
        let output = child.wait_with_output();
        self.0
            .lock()
            .groups
            .retain(|other| !Arc::ptr_eq(other, &group));
        output
    }

    fn start<C>(
        &self,
        mark: Option<Mark>,
        spawn: impl FnOnce(i32) -> io::Result<C>,
    ) -> io::Result<(Arc<Group>, C)> {
        let mut state = self.0.lock();
        if state.killed {
            return Err(io::Error::other("the generation has ended"));
        }
        let group = Arc::new(Group::new(mark)?);
        let child = spawn(group.id.as_raw_pid())?;
        state.groups.push(group.clone());
        Ok((group, child))
    }

    /// Lets go of the groups of finished commands that have only their watcher left.
    async fn sweep(&self) {
        let mut idle = self.0.lock().groups.clone();
        idle.retain(|group| group.background.get().is_some());
        if idle.len() < SWEEP_AT {
            return;
        }
        let find_idle = move || {
            // Twice, because one look can miss a job that forks and exits meanwhile.
            for _ in 0..2 {
                let living = process_table::living().ok()?;
                let marked = Mark::holders(&marks_of(&idle));
                idle.retain(|group| marked.iter().all(|(_, mark)| Some(*mark) != group.mark));
                idle.retain(|group| {
                    living
                        .iter()
                        .all(|p| p.group != group.id || p.id == group.id)
                });
            }
            Some(idle)
        };
        if let Ok(Some(idle)) = task::spawn_blocking(find_idle).await {
            kill_and_wait(idle.clone()).await;
            let in_use = |group: &Arc<Group>| !idle.iter().any(|idle| Arc::ptr_eq(idle, group));
            self.0.lock().groups.retain(in_use);
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill_now();
    }
}

/// A running command. Dropping it kills its group, unless it was [released](Self::release).
pub(super) struct Job<'a> {
    processes: &'a Processes,
    group: Arc<Group>,
    child: Child,
}

impl Job<'_> {
    /// Waits for the command itself, not for its background jobs. Cancel safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// Kills the command and all that it started, without waiting.
    pub fn kill(&mut self) {
        self.group.kill_without_waiting();
        // The command itself may have left the group.
        _ = self.child.start_kill();
    }

    pub async fn kill_and_wait(&mut self) {
        _ = self.child.start_kill();
        kill_and_wait(vec![self.group.clone()]).await;
    }

    /// Leaves the background jobs to run until the generation ends, and `background` with them.
    pub async fn release(self, background: impl Future<Output = ()> + Send + 'static) {
        let task = AbortOnDropHandle::new(task::spawn(background));
        _ = self.group.background.set(task);
        self.processes.sweep().await;
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if self.group.background.get().is_none() {
            self.kill();
        }
    }
}

struct Group {
    id: Pid,
    mark: Option<Mark>,
    /// Some thread is killing the holders of the mark, or has.
    is_hunted: AtomicBool,
    /// Holds the pipe, as its `stdin`.
    watcher: Mutex<Child>,
    /// Set once the command has finished.
    background: OnceLock<AbortOnDropHandle<()>>,
}

impl Group {
    fn new(mark: Option<Mark>) -> io::Result<Self> {
        let watcher = Command::new("/bin/sh")
            .args([
                "-c",
                WATCHER,
                &mark.map_or(String::new(), |mark| mark.number.to_string()),
            ])
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let id = watcher.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self {
            id: id.expect("a child has an id until it is reaped"),
            mark,
            is_hunted: AtomicBool::new(false),
            watcher: Mutex::new(watcher),
            background: OnceLock::new(),
        })
    }

    fn kill_without_waiting(&self) {
        self.kill_members();
        if let Some(mark) = self.mark.filter(|_| !self.is_hunted.swap(true, Relaxed)) {
            thread::spawn(move || {
                pauses()
                    .take(20)
                    .take_while(|_| kill_holders(&[mark]))
                    .for_each(thread::sleep)
            });
        }
    }

    fn kill_members(&self) {
        let watcher = self.watcher.lock();
        if watcher.id().is_some() {
            // It fails only if nothing is left that we may kill.
            _ = kill_process_group(self.id, Signal::KILL);
        }
    }

    /// Reaps the watcher of a killed group, and says whether the group is empty even of zombies.
    fn reap(&self) -> bool {
        let reaped = !matches!(self.watcher.lock().try_wait(), Ok(None));
        reaped && test_kill_process_group(self.id).is_err()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill_without_waiting();
    }
}

fn marks_of(groups: &[Arc<Group>]) -> Vec<Mark> {
    groups.iter().filter_map(|group| group.mark).collect()
}

/// Kills the processes that have these marks, and says whether there were any that we may kill.
fn kill_holders(marks: &[Mark]) -> bool {
    let killed = Mark::holders(marks)
        .into_iter()
        .filter(|(id, _)| kill_process(*id, Signal::KILL).is_ok());
    killed.count() > 0
}

fn pauses() -> impl Iterator<Item = Duration> {
    let doubled = |pause: &Duration| Some((*pause * 2).min(Duration::from_millis(100)));
    std::iter::successors(Some(Duration::from_micros(250)), doubled)
}

async fn kill_and_wait(mut groups: Vec<Arc<Group>>) {
    for group in &groups {
        group.is_hunted.store(true, Relaxed);
        group.kill_members();
    }
    // No event tells of another process's child ending, so this polls. It does so on a thread,
    // in real time, because processes take no notice of a paused tokio clock.
    let (waiter, gone) = oneshot::channel::<()>();
    task::spawn_blocking(move || {
        let mut marks = marks_of(&groups);
        for pause in pauses() {
            thread::sleep(pause);
            if !kill_holders(&marks) {
                marks.clear();
            }
            groups.retain(|group| !group.reap());
            // What lingers may be zombies, which stay for good where no init reaps them.
            if !groups.is_empty()
                && pause >= Duration::from_millis(4)
                && let Ok(living) = process_table::living()
            {
                groups.retain(|group| living.iter().any(|process| process.group == group.id));
            }
            if groups.is_empty() && marks.is_empty() || waiter.is_closed() {
                return;
            }
        }
    });
    _ = gone.await;
}
