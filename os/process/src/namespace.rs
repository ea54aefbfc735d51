//! The user namespace through which the kernel enforces a shell's ceiling.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use multitrans_os::fork::Parent;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::fork::fork_raw;

/// A user namespace owned by this process's user. Only the ids in its maps exist inside it.
#[derive(Debug)]
pub struct UserNamespace(OwnedFd);

impl UserNamespace {
    /// The maps are in the format of `/proc/PID/uid_map`.
    pub fn create(uid_map: &str, gid_map: &str) -> io::Result<Self> {
        // Only a single-threaded process can make a user namespace, so a child does that, and then
        // waits to be killed.
        let (mut errno_reader, errno_writer) = io::pipe()?;
        // SAFETY: the child makes only async-signal-safe calls, and never returns.
        let child = unsafe {
            fork_raw(None, Parent::ThisProcess, || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                let errno = match libc::unshare(libc::CLONE_NEWUSER) {
                    0 => 0,
                    _ => Errno::last_raw() as u8,
                };
                libc::write(errno_writer.as_raw_fd(), (&raw const errno).cast(), 1);
                libc::pause();
            })?
        };
        drop(errno_writer);
        let mut errno = [0];
        let namespace = errno_reader
            .read_exact(&mut errno)
            .and_then(|()| match errno {
                [0] => Self::adopt(child, uid_map, gid_map),
                [errno] => Err(io::Error::from_raw_os_error(errno.into())),
            });
        kill(child, Signal::SIGKILL)?;
        while waitpid(child, None) == Err(Errno::EINTR) {}
        namespace
    }

    fn adopt(child: Pid, uid_map: &str, gid_map: &str) -> io::Result<Self> {
        fs::write(format!("/proc/{child}/uid_map"), uid_map)?;
        fs::write(format!("/proc/{child}/gid_map"), gid_map)?;
        Ok(Self(File::open(format!("/proc/{child}/ns/user"))?.into()))
    }
}

impl AsFd for UserNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
