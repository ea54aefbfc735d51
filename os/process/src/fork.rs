//! Forks a process that has other threads, and collects the child.

use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{io, mem, ptr};

use multitrans_os::fork::{Parent, clone};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;

/// Forks as [`clone`] does. The child runs `body` with all signals blocked, then exits with status 127.
///
/// # Safety
/// `body` must be async-signal-safe, and must not use libc's calls that reach all threads.
pub(crate) unsafe fn fork_raw(
    cgroup: Option<BorrowedFd<'_>>,
    parent: Parent,
    body: impl FnOnce(),
) -> io::Result<Pid> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the caller guarantees that `body` is safe in the child.
    let pid = unsafe {
        let pid = clone(cgroup, parent);
        if pid == Ok(0) {
            body();
            libc::_exit(127);
        }
        pid
    };
    mask.thread_set_mask()?;
    Ok(Pid::from_raw(pid?))
}

/// Whether a process can be started in `cgroup`: a container may forbid the call.
pub fn can_start_in(cgroup: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the child does nothing.
    reap(unsafe { fork_raw(Some(cgroup), Parent::ThisProcess, || ())? }).map(drop)
}

/// What a process has used, with the children that it has waited for.
pub struct Usage {
    pub cpu: Duration,
    /// The most bytes that any one of them had resident.
    pub peak_memory: u64,
}

/// Collects a child that has ended.
pub fn reap(child: Pid) -> io::Result<Usage> {
    // SAFETY: zeroes are a valid `rusage`.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: `usage` is live, and the status may be null.
    while unsafe { libc::wait4(child.as_raw(), ptr::null_mut(), 0, &mut usage) } < 0 {
        if Errno::last() != Errno::EINTR {
            return Err(io::Error::last_os_error());
        }
    }
    let time =
        |value: libc::timeval| Duration::new(value.tv_sec as u64, value.tv_usec as u32 * 1000);
    Ok(Usage {
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_memory: (usage.ru_maxrss as u64) << 10,
    })
}
