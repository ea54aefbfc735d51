//! Forks, and tells a forked child from the process that made a value.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Counts the forks that led to this process. A value stores it to detect that it has been copied
/// into a child.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn current() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| in_every_child(count_fork));
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Returns false in a forked child. It makes no system call.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

pub(crate) extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// `handler` must be async-signal-safe.
pub(crate) fn in_every_child(handler: unsafe extern "C" fn()) {
    // SAFETY: the handlers in this crate touch only atomics and make plain system calls.
    let result = unsafe { libc::pthread_atfork(None, None, Some(handler)) };
    assert_eq!(result, 0, "no memory for a fork handler");
}

/// Whose child a new process is.
#[derive(Clone, Copy, PartialEq)]
pub enum Parent {
    ThisProcess,
    OurParent,
}

/// Forks, straight into `cgroup` if given: moving a process afterwards takes milliseconds. Returns 0
/// in the child.
///
/// # Safety
/// Fork handlers may not run, and the C library may keep the parent's thread id. So the child must not
/// use the library's calls that reach all threads, or a lock that another thread may have held.
pub unsafe fn clone(cgroup: Option<BorrowedFd<'_>>, parent: Parent) -> nix::Result<i32> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    const AS_SIBLING: u64 = libc::CLONE_PARENT as u64;
    // SAFETY: without CLONE_VM the child has its own copy of memory, and zeroes are a valid request.
    Errno::result(unsafe {
        match (cgroup, parent) {
            (Some(cgroup), _) => {
                let mut request: libc::clone_args = std::mem::zeroed();
                request.flags = CLONE_INTO_CGROUP;
                // A sibling has our own exit signal.
                match parent {
                    Parent::ThisProcess => request.exit_signal = libc::SIGCHLD as u64,
                    Parent::OurParent => request.flags |= AS_SIBLING,
                }
                request.cgroup = cgroup.as_raw_fd() as u64;
                libc::syscall(libc::SYS_clone3, &raw mut request, size_of_val(&request)) as i32
            }
            (None, Parent::ThisProcess) => libc::fork(),
            // A container may forbid `clone3`. On s390x, `clone` takes the stack before the flags.
            (None, Parent::OurParent) => {
                let [first, second] = match cfg!(target_arch = "s390x") {
                    true => [0, AS_SIBLING],
                    false => [AS_SIBLING, 0],
                };
                libc::syscall(libc::SYS_clone, first, second, 0usize, 0usize, 0usize) as i32
            }
        }
    })
}
