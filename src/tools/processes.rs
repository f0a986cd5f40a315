//! The process groups of one generation's commands.
//!
//! Each command runs in a group of its own, led by a *watcher*: a shell that waits on a pipe from
//! this process and kills its group when the pipe closes.
//!
//! 1. A group dies with this process, however that dies, because the kernel closes the pipe.
//! 2. A group's id is its watcher's process id, which cannot be reused until the watcher is
//!    reaped. A group is signalled only before that, so a signal never reaches a stranger.
//! 3. Commands start under the lock that [`Processes::kill`] takes, so none slips past it.

use std::{
    io,
    process::{ExitStatus, Stdio},
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    task,
};
use tokio_util::task::AbortOnDropHandle;

use super::process_table;

/// It ignores the signals that a command or a terminal may send to the whole group.
const WATCHER: &str = "trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTIN TTOU; read _; kill -s KILL 0";

/// Reading the process table costs more than a short command does, so finished commands are
/// checked for background jobs this many at a time.
pub(super) const SWEEP_AT: usize = 4;

/// A generation's process groups. Dropping it kills them.
#[derive(Default)]
pub(crate) struct Processes(Mutex<State>);

#[derive(Default)]
struct State {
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

    /// Starts `command` in a new group.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Job<'_>> {
        let mut state = self.0.lock();
        if state.killed {
            return Err(io::Error::other("the generation has ended"));
        }
        let group = Arc::new(Group::new()?);
        let child = command.process_group(group.id.as_raw_pid()).spawn()?;
        state.groups.push(group.clone());
        Ok(Job {
            processes: self,
            group,
            child,
        })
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
        self.0
            .get_mut()
            .groups
            .iter()
            .for_each(|group| group.kill());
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

    /// Kills the command and all that it started in its group.
    pub fn kill(&mut self) {
        self.group.kill();
        // The command itself may have left the group.
        _ = self.child.start_kill();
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
    /// Holds the pipe, as its `stdin`.
    watcher: Mutex<Child>,
    /// Set once the command has finished.
    background: OnceLock<AbortOnDropHandle<()>>,
}

impl Group {
    fn new() -> io::Result<Self> {
        let watcher = Command::new("/bin/sh")
            .args(["-c", WATCHER])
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
            watcher: Mutex::new(watcher),
            background: OnceLock::new(),
        })
    }

    fn kill(&self) {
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
        self.kill();
    }
}

async fn kill_and_wait(mut groups: Vec<Arc<Group>>) {
    groups.iter().for_each(|group| group.kill());
    // No event tells of another process's child ending, so this polls. It does so on a thread,
    // in real time, because processes take no notice of a paused tokio clock.
    let (waiter, gone) = oneshot::channel::<()>();
    task::spawn_blocking(move || {
        let mut pause = Duration::from_micros(250);
        loop {
            thread::sleep(pause);
            groups.retain(|group| !group.reap());
            // What lingers may be zombies, which stay for good where no init reaps them.
            if !groups.is_empty()
                && pause >= Duration::from_millis(4)
                && let Ok(living) = process_table::living()
            {
                groups.retain(|group| living.iter().any(|process| process.group == group.id));
            }
            if groups.is_empty() || waiter.is_closed() {
                return;
            }
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    });
    _ = gone.await;
}
