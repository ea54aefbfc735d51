//! Starts shells, waits for them, and ends whatever they leave behind.

mod cgroup;
mod launch;
mod tree;

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use multitrans_os::spawn::{self, Child};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use rustix::process::Rlimit;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use self::cgroup::Cgroup;
pub use self::cgroup::Cgroups;
pub use self::tree::{Standing, standing};
use crate::admission::{Account, Blueprint};
use crate::dispatcher::Handle;
use crate::policy::ShellId;

/// A shell to start.
pub struct Job {
    pub id: ShellId,
    pub blueprint: Arc<Blueprint>,
    pub owner: Arc<Account>,
    pub link: OwnedFd,
    pub output: OwnedFd,
}

/// A running shell, as the kernel sees it.
pub struct Process {
    pub pid: u32,
    cgroup: Option<Arc<Cgroup>>,
}

impl Process {
    /// With its children. Without a cgroup, only those that it has waited for.
    pub fn cpu(&self) -> Option<Duration> {
        self.cgroup
            .as_ref()
            .map_or_else(|| tree::cpu(self.pid), |cgroup| cgroup.cpu())
    }

    pub fn resident(&self) -> Option<u64> {
        tree::resident(self.pid)
    }
}

pub struct Exit {
    /// Completes "the shell ...".
    pub how: String,
    pub clean: bool,
    pub cpu: Duration,
}

pub struct Supervisor {
    runtime: tokio::runtime::Handle,
    socket: PathBuf,
    cgroups: Option<Cgroups>,
    /// The limit that the scheduler was started with, before it raised its own.
    open_files: Rlimit,
    pids: Mutex<HashSet<Pid>>,
}

impl Supervisor {
    pub fn new(socket: PathBuf, cgroups: Option<Cgroups>, open_files: Rlimit) -> Self {
        Self {
            runtime: tokio::runtime::Handle::current(),
            socket,
            cgroups,
            open_files,
            pids: Mutex::default(),
        }
    }

    fn pids(&self) -> MutexGuard<'_, HashSet<Pid>> {
        self.pids.lock().expect("no panic under this lock")
    }

    /// Whether `pid` is a shell, or a process in a shell's session.
    pub fn runs(&self, pid: i32) -> bool {
        pid > 0
            && nix::unistd::getsid(Some(Pid::from_raw(pid)))
                .is_ok_and(|leader| self.pids().contains(&leader))
    }

    /// Runs `job`, and tells the dispatcher of its start and, whatever happens, of its end.
    pub fn run(self: &Arc<Self>, job: Job, kill: oneshot::Receiver<()>, dispatcher: Handle) {
        let supervisor = self.clone();
        self.runtime.spawn(async move {
            let id = job.id;
            let exit = supervisor
                .supervise(job, kill, &dispatcher)
                .await
                .unwrap_or_else(|error| Exit {
                    how: format!("could not be started ({error:#})"),
                    clean: false,
                    cpu: Duration::ZERO,
                });
            dispatcher.tell(move |dispatcher| dispatcher.shell_exited(id, exit));
        });
    }

    async fn supervise(
        self: Arc<Self>,
        job: Job,
        mut kill: oneshot::Receiver<()>,
        dispatcher: &Handle,
    ) -> anyhow::Result<Exit> {
        let mut children = signal(SignalKind::child())?;
        let (id, supervisor) = (job.id, self.clone());
        let (Child { pid, lifeline }, cgroup) =
            spawn_blocking(move || supervisor.launch(&job)).await??;
        self.pids().insert(pid);
        let process = Process {
            pid: pid.as_raw() as u32,
            cgroup: cgroup.clone(),
        };
        dispatcher.tell(move |dispatcher| dispatcher.shell_spawned(id, process));

        let kill_tree = || async {
            match &cgroup {
                Some(cgroup) if cgroup.kill().is_ok() => {}
                _ => tree::kill(pid, &launch::marker(id)).await,
            }
        };
        let (mut killed, mut stopped) = (false, false);
        // The child is not reaped yet, so its pid can't come to mean another process.
        let ended = WaitPidFlag::WEXITED
            | WaitPidFlag::WSTOPPED
            | WaitPidFlag::WNOHANG
            | WaitPidFlag::WNOWAIT;
        let (how, clean) = loop {
            match waitid(Id::Pid(pid), ended) {
                Ok(WaitStatus::Exited(_, status)) => {
                    break (format!("exited with status {status}"), status == 0);
                }
                Ok(WaitStatus::Signaled(..)) if stopped => {
                    break ("was stopped by a signal, and so ended".to_owned(), false);
                }
                Ok(WaitStatus::Signaled(_, signal, _)) => {
                    break (format!("was killed by {signal}"), false);
                }
                // A caller can stop the shell that runs as them, and must not keep it that way.
                Ok(WaitStatus::Stopped(..)) if !stopped => {
                    stopped = true;
                    kill_tree().await;
                }
                Ok(_) => {}
                // A real-time signal has no name here.
                Err(_) if tree::is_zombie(pid) => {
                    break ("was killed by a signal".to_owned(), false);
                }
                Err(_) => {}
            }
            tokio::select! {
                _ = children.recv() => {}
                _ = &mut kill, if !killed => {
                    killed = true;
                    kill_tree().await;
                }
            }
        };
        let _ = killpg(pid, Signal::SIGKILL);
        if cgroup.is_some() || !clean {
            kill_tree().await;
        }
        drop(lifeline);
        self.pids().remove(&pid);
        let own_cpu = spawn::reap(pid)?;
        let cpu = match cgroup {
            Some(cgroup) => cgroup.finish().await.unwrap_or_default().max(own_cpu),
            None => own_cpu,
        };
        Ok(Exit { how, clean, cpu })
    }

    /// Removes what the scheduler has made in the cgroup tree.
    pub fn clean_up(&self) {
        self.cgroups.iter().for_each(Cgroups::remove);
    }
}
