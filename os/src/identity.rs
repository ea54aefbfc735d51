//! Who a process is, and the switch from one identity to another.

use std::io;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

const UNCHANGED: u32 = u32::MAX;

/// A Unix account, as the directory describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// Every group, the primary one included, in ascending order.
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl User {
    /// Whether the two have the same uid, gid and groups.
    pub fn has_ids_of(&self, other: &Self) -> bool {
        (self.uid, self.gid, &self.groups) == (other.uid, other.gid, &other.groups)
    }

    /// Whether no id is -1. To the kernel that means "leave as it is", so a switch to it would seem
    /// to work.
    pub fn has_valid_ids(&self) -> bool {
        self.uid != u32::MAX && self.gid != u32::MAX && !self.groups.contains(&u32::MAX)
    }
}

/// Changes the groups and the real and effective ids of every thread. The saved ids stay.
///
/// The real ids change too, because `sh` and `access` go by them. After an error the process is
/// half-way between two identities, and must end. `from` is `None` if the threads' ids differ.
pub fn switch(from: Option<&User>, to: &User) -> io::Result<()> {
    if !to.has_valid_ids() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    if from.is_none_or(|from| from.groups != to.groups) {
        let groups: Vec<Gid> = to.groups.iter().copied().map(Gid::from_raw).collect();
        unistd::setgroups(&groups)?;
    }
    if from.is_none_or(|from| from.gid != to.gid) {
        let gid = Gid::from_raw(to.gid);
        unistd::setresgid(gid, gid, Gid::from_raw(UNCHANGED))?;
    }
    if from.is_none_or(|from| from.uid != to.uid) {
        let uid = Uid::from_raw(to.uid);
        unistd::setresuid(uid, uid, Uid::from_raw(UNCHANGED))?;
    }
    match from.is_some_and(|from| from.has_ids_of(to)) {
        true => Ok(()),
        false => crate::threads::require_one_identity(),
    }
}

/// Like [`switch`], for the calling thread alone.
pub fn switch_this_thread(to: &User) -> io::Result<()> {
    if !to.has_valid_ids() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let (groups, count) = (to.groups.as_ptr(), to.groups.len());
    // SAFETY: the pointer and the count describe a live list of gids, and the other calls take no
    // pointer.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setgroups, count, groups))?;
        Errno::result(libc::syscall(
            libc::SYS_setresgid,
            to.gid,
            to.gid,
            UNCHANGED,
        ))?;
        Errno::result(libc::syscall(
            libc::SYS_setresuid,
            to.uid,
            to.uid,
            UNCHANGED,
        ))?;
    }
    Ok(())
}

/// Sets the groups, and the real, effective and saved ids, of the calling thread alone. It is
/// async-signal-safe.
pub fn set_ids(user: &User) -> nix::Result<()> {
    if !user.has_valid_ids() {
        return Err(Errno::EINVAL);
    }
    let groups = &user.groups[..];
    // SAFETY: the pointer and the length describe a live slice of gids.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    set_thread_ids(user.uid, user.gid)
}

/// Sets the real, effective and saved ids of the calling thread alone, for a process that has only
/// one. It is async-signal-safe.
pub fn set_thread_ids(uid: u32, gid: u32) -> nix::Result<()> {
    // SAFETY: these calls take no pointer.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, uid, uid, uid)).map(drop)
    }
}

// 32-bit targets number the calls above differently, and cut ids to 16 bits under these numbers.
const _: () = assert!(size_of::<usize>() == 8, "multitrans needs a 64-bit target");
