//! Who a process is, and the switch from one identity to another.

use std::io;
use std::path::PathBuf;

use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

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
    /// Whether the kernel can't tell the two apart.
    pub fn has_ids_of(&self, other: &Self) -> bool {
        (self.uid, self.gid, &self.groups) == (other.uid, other.gid, &other.groups)
    }

    /// To the kernel an id of -1 means "leave as it is", so a switch to it would seem to work.
    pub fn has_valid_ids(&self) -> bool {
        self.uid != u32::MAX && self.gid != u32::MAX && !self.groups.contains(&u32::MAX)
    }
}

/// Changes the groups and the real and effective ids of every thread. The saved ids stay.
///
/// The real ids change too, because `sh` and `access` go by them. After an error the process is
/// half-way between two identities, and must end.
pub fn switch(from: &User, to: &User) -> io::Result<()> {
    const UNCHANGED: u32 = u32::MAX;
    if !to.has_valid_ids() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    if from.groups != to.groups {
        let groups: Vec<Gid> = to.groups.iter().copied().map(Gid::from_raw).collect();
        unistd::setgroups(&groups)?;
    }
    if from.gid != to.gid {
        let gid = Gid::from_raw(to.gid);
        unistd::setresgid(gid, gid, Gid::from_raw(UNCHANGED))?;
    }
    if from.uid != to.uid {
        let uid = Uid::from_raw(to.uid);
        unistd::setresuid(uid, uid, Uid::from_raw(UNCHANGED))?;
    }
    match from.has_ids_of(to) {
        true => Ok(()),
        false => crate::threads::require_one_identity(),
    }
}

/// The calls that set all three ids of the calling thread alone, for a child that has only one.
/// Each returns -1 on failure, and is async-signal-safe.
pub(crate) mod this_thread {
    pub fn set_groups(groups: &[u32]) -> libc::c_long {
        // SAFETY: the pointer and the length describe a live slice of gids.
        unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) }
    }

    pub fn set_gid(gid: u32) -> libc::c_long {
        // SAFETY: takes no pointer.
        unsafe { libc::syscall(libc::SYS_setresgid, gid, gid, gid) }
    }

    pub fn set_uid(uid: u32) -> libc::c_long {
        // SAFETY: takes no pointer.
        unsafe { libc::syscall(libc::SYS_setresuid, uid, uid, uid) }
    }
}

// 32-bit targets number the calls above differently, and cut ids to 16 bits under these numbers.
const _: () = assert!(size_of::<usize>() == 8, "multitrans needs a 64-bit target");
