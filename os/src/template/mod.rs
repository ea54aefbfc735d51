//! The Linux calls of a template: a process that has run a TP's start-up, and from then on only forks.
//!
//! A shell must be the scheduler's child and start in its own cgroup, which only `clone` can do. But
//! libraries' fork handlers run only in the C library's `fork`. So the template clones a *monitor*,
//! which takes the shell's identity, forks the shell, and then only waits for it.

pub mod inheritance;
mod initial_variable;
mod monitor;
pub mod privilege;
mod settings;
mod udp;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{fs, io, mem, ptr, thread};

use nix::errno::Errno;
use rustix::process::{Pid, WaitOptions};

pub use self::initial_variable::InitialVariable;
pub use self::monitor::Monitor;
pub use self::settings::Settings;
use crate::fork::{self, Parent};
use crate::signal_mask::SignalMask;
use crate::threads;

/// How long a thread that a fork handler has stopped may take to disappear.
const THREAD_END_TIME: Duration = Duration::from_millis(200);

/// This process, once it has no other thread and runs no signal handler.
#[derive(Debug)]
pub struct Template {
    /// The mask that start-up left, for the shells.
    signal_mask: SignalMask,
}

/// The side of a clone that the caller is on.
pub enum Cloned<'a> {
    Template { monitor: Pid },
    Monitor(Monitor<'a>),
}

impl Template {
    /// Fails with the name of another thread, unless a fork handler stops it, as OpenBLAS's does.
    pub fn new() -> io::Result<Result<Self, String>> {
        // SAFETY: a null stream stands for all. Each shell would otherwise write their buffers again.
        unsafe { libc::fflush(ptr::null_mut()) };
        crate::stdio::flush_output();
        if other_thread()?.is_some() {
            run_fork_handlers()?;
        }
        let deadline = Instant::now() + THREAD_END_TIME;
        while let Some(thread) = other_thread()? {
            if Instant::now() > deadline {
                let name = fs::read(format!("/proc/self/task/{thread}/comm")).unwrap_or_default();
                return Ok(Err(String::from_utf8_lossy(name.trim_ascii()).into_owned()));
            }
            thread::sleep(Duration::from_millis(1));
        }
        let signal_mask = SignalMask::capture();
        block_handled_signals();
        Ok(Ok(Self { signal_mask }))
    }

    /// Makes a monitor, as a child of our own parent.
    pub fn clone_monitor(&self, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Cloned<'_>> {
        // SAFETY: there is no other thread, so no lock is held. The monitor's stale thread id does no
        // harm, since it is the only thread there too, and `fork` gives the shell the right one.
        let clone = || unsafe { fork::clone(cgroup, Parent::OurParent) };
        let pid = match cgroup {
            Some(_) => privilege::with_root_file_access(clone)?,
            None => clone(),
        }?;
        Ok(match Pid::from_raw(pid) {
            Some(monitor) => Cloned::Template { monitor },
            None => Cloned::Monitor(Monitor::new(&self.signal_mask)),
        })
    }
}

/// Ends a template or a monitor. The program's own clean-up is for its shells to run.
pub fn exit(status: i32) -> ! {
    // SAFETY: takes no pointer.
    unsafe { libc::_exit(status) }
}

fn other_thread() -> io::Result<Option<Pid>> {
    let own = rustix::thread::gettid();
    Ok(threads::list()?.into_iter().find(|&thread| thread != own))
}

/// A fork is the only way to run them.
fn run_fork_handlers() -> io::Result<()> {
    // SAFETY: the child only exits.
    match Pid::from_raw(Errno::result(unsafe { libc::fork() })?) {
        // A program that ignores SIGCHLD has nothing to wait for.
        Some(child) => _ = rustix::process::waitpid(Some(child), WaitOptions::empty()),
        None => exit(0),
    }
    Ok(())
}

/// What a handler did in the template, every later shell would inherit.
fn block_handled_signals() {
    // SAFETY: zeroes are a valid `sigset_t` and `sigaction`, and no action is changed.
    unsafe {
        let mut handled: libc::sigset_t = mem::zeroed();
        for signal in 1..=libc::SIGRTMAX() {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            if action.sa_sigaction != libc::SIG_DFL {
                libc::sigaddset(&mut handled, signal);
            }
        }
        libc::sigprocmask(libc::SIG_BLOCK, &handled, ptr::null_mut());
    }
}
