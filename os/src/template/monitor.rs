//! The process between the scheduler and a forked shell.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::{InitialVariable, exit, privilege};
use crate::signal_mask::SignalMask;

/// This process, while it is a clone of the template with one thread and every signal blocked.
pub struct Monitor<'a> {
    signal_mask: &'a SignalMask,
}

impl<'a> Monitor<'a> {
    pub(super) fn new(signal_mask: &'a SignalMask) -> Self {
        crate::fork::count_fork();
        let _ = SigSet::all().thread_block();
        Self { signal_mask }
    }

    pub fn set_variable(&self, name: &OsStr, value: Option<&OsStr>) {
        // SAFETY: there is no other thread.
        unsafe {
            match value {
                Some(value) => std::env::set_var(name, value),
                None => std::env::remove_var(name),
            }
        }
    }

    /// Changes what /proc shows of a variable, for all descendants too. A longer value is cut short.
    pub fn overwrite(&self, variable: &InitialVariable, value: &[u8]) {
        // SAFETY: the memory is writable and has that length, and there is no other thread.
        unsafe {
            ptr::write_bytes(variable.value, 0, variable.length);
            ptr::copy(
                value.as_ptr(),
                variable.value,
                value.len().min(variable.length),
            );
        }
    }

    /// Seeds the C library's `rand`, `random` and `drand48` afresh.
    pub fn reseed(&self) -> io::Result<()> {
        unsafe extern "C" {
            fn srandom(seed: libc::c_uint);
        }
        let mut seeds = [[0; 4]; 2];
        rustix::rand::getrandom(
            seeds.as_flattened_mut(),
            rustix::rand::GetRandomFlags::empty(),
        )?;
        let [first, second] = seeds.map(u32::from_ne_bytes);
        // SAFETY: neither call takes a pointer, and there is no other thread.
        unsafe {
            srandom(first);
            libc::srand48(second.into());
        }
        Ok(())
    }

    /// Forks the shell, which keeps whatever capabilities the monitor still has. Returns `None` in
    /// the shell. An interpreter passes its own `fork`, which must return what the C library's does.
    pub fn fork_shell(
        &self,
        fork: Option<&dyn Fn() -> io::Result<i32>>,
    ) -> io::Result<Option<Pid>> {
        // SAFETY: there is no other thread.
        let plain = || Ok(Errno::result(unsafe { libc::fork() })?);
        crate::capabilities::pass_to_next_child();
        let shell = Pid::from_raw(fork.unwrap_or(&plain)()?);
        if shell.is_none() {
            self.signal_mask.restore()?;
        }
        Ok(shell)
    }

    /// Closes every descriptor but `lifeline`, waits for the shell, and ends in the same way. It
    /// also stops when the shell does.
    pub fn follow(self, shell: Pid, lifeline: BorrowedFd<'_>) -> ! {
        let own = process::getpid();
        // SAFETY: no code that owns a descriptor or handles a signal runs again in this process.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::dup2(lifeline.as_raw_fd(), 0);
            libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
        }
        if privilege::drop_all().is_err() {
            exit(1);
        }
        let _ = rustix::thread::set_name(c"multitrans-wait");
        loop {
            let wait = || process::waitpid(Some(shell), WaitOptions::UNTRACED);
            let Ok(Some((_, status))) = rustix::io::retry_on_intr(wait) else {
                exit(1);
            };
            if status.stopped() {
                let _ = process::kill_process(own, Signal::STOP);
                continue;
            }
            if let Some(signal) = status.terminating_signal() {
                let no_core = libc::rlimit {
                    rlim_cur: 1,
                    rlim_max: 1,
                };
                // SAFETY: the pointers are to live values, and the default action runs no code of ours.
                unsafe {
                    libc::setrlimit(libc::RLIMIT_CORE, &no_core);
                    libc::signal(signal, libc::SIG_DFL);
                    let mut only: libc::sigset_t = std::mem::zeroed();
                    libc::sigaddset(&mut only, signal);
                    libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
                    libc::kill(own.as_raw_pid(), signal);
                }
            }
            exit(status.exit_status().unwrap_or(1));
        }
    }
}
