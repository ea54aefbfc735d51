//! Makes a developer's process a shell. The scheduler has not started it, and never signals it: to
//! kill such a shell is to close its link.

use std::os::fd::AsFd;
use std::time::Duration;

use multitrans_os::socket;
use multitrans_protocol::{Error, message};
use procfs::process::Stat;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::{Exit, LaunchJob, Process, SchedParams, ShellEvent, proc_stats};
use crate::diversion::Diversion;
use crate::policy::ShellId;

/// How many of a caller's ancestors are compared with the shell.
const MAX_ANCESTORS: usize = 32;

/// Nothing is measured, since no limit applies, and the pid may come to mean another process.
struct Diverted(u32);

impl Process for Diverted {
    fn pid(&self) -> u32 {
        self.0
    }

    fn cpu(&self) -> Option<Duration> {
        None
    }

    fn runnable(&self) -> Option<Duration> {
        None
    }

    fn resident(&self) -> Option<u64> {
        None
    }

    fn peak_memory(&self) -> Option<u64> {
        None
    }

    fn sched_params(&self) -> Option<SchedParams> {
        None
    }
}

/// Gives the job's link to the next process that asks, and waits until that has gone.
pub async fn supervise(
    diversion: &Diversion,
    mut job: LaunchJob,
    report: &impl Fn(ShellId, ShellEvent),
) -> Exit {
    let (id, link) = (job.id, job.link);
    let serve = async move {
        while let Some(candidate) = diversion.next_candidate().await {
            let Ok(mut connection) = UnixStream::from_std(candidate.connection.into()) else {
                continue;
            };
            let answer = message::encode(&Ok::<_, Error>(()));
            if socket::send(&connection, &answer, &[link.as_fd()]).is_ok() {
                drop(link);
                diversion.shell_added(candidate.pid);
                report(id, ShellEvent::Spawned(Box::new(Diverted(candidate.pid))));
                // The process sends nothing, so this is its end.
                return drop(connection.read_u8().await);
            }
        }
    };
    tokio::select! {
        () = serve => {}
        _ = &mut job.kill => {}
    }
    Exit {
        how: "ended".into(),
        clean: false,
        cpu: Duration::ZERO,
        peak_memory: 0,
        refusal: None,
        is_template_lost: false,
    }
}

/// Whether the process is the diversion's shell, or one that the shell has started.
pub fn is_within_shell(diversion: &Diversion, pid: i32) -> bool {
    let parent = |pid: &i32| Some(proc_stats::read::<Stat>(pid, "stat")?.ppid);
    std::iter::successors(Some(pid), parent)
        .take(MAX_ANCESTORS)
        .any(|pid| pid > 0 && diversion.has_shell(pid as u32))
}
