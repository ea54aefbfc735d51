//! Drops root's privileges permanently.

use std::io;

use multitrans_os::identity::{User, set_ids};
use rustix::process::DumpableBehavior;
use rustix::thread::{self, CapabilitySet};

/// Becomes `user`, if there is one, and drops every capability. Afterwards no other process of the
/// account can read this one's memory, and it dumps no core.
///
/// The process must still have one thread.
pub fn drop_privileges(user: Option<&User>) -> io::Result<()> {
    if let Some(user) = user {
        set_ids(user)?;
    }
    multitrans_os::capabilities::keep_only(CapabilitySet::empty())?;
    thread::set_no_new_privs(true)?;
    Ok(rustix::process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}
