//! A cgroup (v2) for each shell, so that its whole tree can be measured, limited and ended.
//!
//! Its path within the unit's is `multitrans-ID/user-UID/shell-MARKER`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use multitrans_os::identity::User;
use multitrans_profiles::UserCaps;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::enforcement::Enforcement;
use super::marker;
use super::unit_cgroup::{self, children};
use super::user_cgroup::{UserCgroup, limit_memory, or_max};
use crate::policy::{ShellId, Uid};

/// The cgroup that holds those of the users.
pub struct Cgroups {
    path: PathBuf,
    pub enforcement: Enforcement,
    users: Mutex<HashMap<Uid, Arc<UserCgroup>>>,
    max_tasks: Mutex<Option<u64>>,
}

impl Cgroups {
    /// Makes the cgroup, or fails if the host delegates none to us. It is named after the locked
    /// state directory, so whatever a killed scheduler left running is found and ended.
    pub fn claim(state_dir: &Path) -> io::Result<Self> {
        let (unit, state) = (unit_cgroup::find()?, state_dir.metadata()?);
        let path = unit.join(format!("multitrans-{:x}-{:x}", state.dev(), state.ino()));
        remove_tree(&path);
        unit_cgroup::create(&path)?;
        let usable = File::open(&path)
            .and_then(|directory| multitrans_process::fork::can_start_in(directory.as_fd()));
        usable.inspect_err(|_| remove_tree(&path))?;
        Ok(Self {
            enforcement: unit_cgroup::delegate(&unit, &path),
            path,
            users: Mutex::default(),
            max_tasks: Mutex::default(),
        })
    }

    fn users(&self) -> MutexGuard<'_, HashMap<Uid, Arc<UserCgroup>>> {
        self.users.lock().expect("no panic under this lock")
    }

    /// Limits the tasks of all shells together.
    pub fn limit_tasks(&self, tasks: Option<u64>) -> io::Result<()> {
        let mut applied = self.max_tasks.lock().expect("no panic under this lock");
        if self.enforcement.pids && *applied != tasks {
            fs::write(self.path.join("pids.max"), or_max(tasks))?;
            *applied = tasks;
        }
        Ok(())
    }

    /// Makes a shell's cgroup, under that of `user`. It may block.
    pub fn make(
        &self,
        shell: ShellId,
        memory: Option<u64>,
        user: &User,
        caps_of: impl Fn(&User) -> UserCaps,
    ) -> io::Result<Cgroup> {
        let parent = {
            let mut users = self.users();
            let make = || UserCgroup::make(&self.path, user, self.enforcement).map(Arc::new);
            let parent = users.get(&user.uid).cloned().map_or_else(make, Ok)?;
            users.entry(user.uid).or_insert(parent).clone()
        };
        parent.apply(caps_of)?;
        let path = parent.path.join(format!("shell-{}", marker::of(shell)));
        unit_cgroup::create(&path)?;
        let cgroup = Cgroup {
            directory: File::open(&path)?,
            usage: File::open(path.join("cpu.stat"))?,
            path,
            _parent: parent,
        };
        if self.enforcement.memory {
            // A shell that has lost one of its processes may give wrong answers, so all go together.
            fs::write(cgroup.path.join("memory.oom.group"), "1")?;
            if memory.is_some() {
                limit_memory(&cgroup.path, memory)?;
            }
        }
        Ok(cgroup)
    }

    /// Removes the users' cgroups that are out of use, and puts the caps of the rest in force. It
    /// may block.
    pub fn apply_caps(&self, caps_of: impl Fn(&User) -> UserCaps) -> io::Result<()> {
        let in_use = {
            let mut users = self.users();
            users.retain(|_, user| {
                Arc::strong_count(user) > 1 || user.holds_files() || !remove_empty(&user.path)
            });
            Vec::from_iter(users.values().cloned())
        };
        // One failure must not keep the other users' caps from changing.
        let results = Vec::from_iter(in_use.iter().map(|user| user.apply(&caps_of)));
        results.into_iter().collect()
    }

    /// The shell in whose cgroup the process is.
    pub fn shell_of(&self, pid: i32) -> Option<ShellId> {
        let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let prefix = format!("/{}/user-", self.path.file_name()?.to_str()?);
        let (_, rest) = memberships.split_once(&prefix)?;
        marker::parse(rest.split(['/', '\n']).nth(1)?.strip_prefix("shell-")?)
    }

    pub fn remove(&self) {
        remove_tree(&self.path);
    }
}

/// Kills every process in a cgroup and below, and removes it. One that is slow to empty is left for
/// the next scheduler.
fn remove_tree(cgroup: &Path) {
    let _ = kill_tree(cgroup);
    remove_empty(cgroup);
}

/// Returns false if processes keep some part of the cgroup from going.
fn remove_empty(cgroup: &Path) -> bool {
    children(cgroup).for_each(|child| _ = remove_empty(&child));
    fs::remove_dir(cgroup).is_ok()
}

fn kill_tree(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.kill"), "1").or_else(|_| kill_one_by_one(cgroup))
}

/// Does the work of `cgroup.kill`, which came with Linux 5.14.
fn kill_one_by_one(cgroup: &Path) -> io::Result<()> {
    // Frozen processes neither fork nor exit, so no pid comes to mean another process.
    fs::write(cgroup.join("cgroup.freeze"), "1")?;
    children(cgroup).for_each(|child| _ = kill_one_by_one(&child));
    let mut killed = HashSet::new();
    loop {
        let before = killed.len();
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // A process of another pid namespace shows as 0.
        let pids = members.lines().filter_map(|pid| pid.parse().ok());
        for pid in pids.filter(|&pid| pid > 0 && killed.insert(pid)) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        if killed.len() == before {
            return fs::write(cgroup.join("cgroup.freeze"), "0");
        }
    }
}

pub struct Cgroup {
    path: PathBuf,
    directory: File,
    usage: File,
    _parent: Arc<UserCgroup>,
}

impl Cgroup {
    pub fn cpu(&self) -> Option<Duration> {
        let mut text = [0; 64];
        let length = self.usage.read_at(&mut text, 0).ok()?;
        let line = str::from_utf8(&text[..length]).ok()?.lines().next()?;
        line.strip_prefix("usage_usec ")?
            .parse()
            .ok()
            .map(Duration::from_micros)
    }

    /// `None` without the memory controller, and before Linux 5.19.
    pub fn peak_memory(&self) -> Option<u64> {
        let text = fs::read_to_string(self.path.join("memory.peak")).ok()?;
        text.trim().parse().ok()
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        let mut lines = events.lines();
        lines.any(|line| {
            line.strip_prefix("oom_kill ")
                .is_some_and(|count| count != "0")
        })
    }

    /// Moves a process here, which blocks for some milliseconds.
    pub fn admit(&self, process: Pid) -> io::Result<()> {
        fs::write(self.path.join("cgroup.procs"), process.to_string())
    }

    pub fn kill(&self) -> io::Result<()> {
        kill_tree(&self.path)
    }

    /// Waits a moment for killed processes to go, and removes the cgroup. Returns its CPU time.
    pub async fn finish(&self) -> Option<Duration> {
        for pause in [1, 2, 4, 8, 16, 32, 64, 128, 256] {
            let cpu = self.cpu();
            if fs::remove_dir(&self.path).is_ok() {
                return cpu;
            }
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        self.cpu()
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}
