//! A template's power to change identity: held back during start-up, and given up by each shell.

use std::sync::OnceLock;
use std::{io, mem};

use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
};

use crate::capabilities::{self as switching, SWITCHING};
use crate::identity::{User, set_ids, set_thread_ids};
use crate::keyring;
use crate::login::Login;

/// The scheduler sets this variable for a template.
pub const TEMPLATE_VARIABLE: &str = "MULTITRANS_TEMPLATE";
/// It sets this one too for a template that it starts as root, under no ceiling.
pub const NO_CEILING_VARIABLE: &str = "MULTITRANS_TEMPLATE_NO_CEILING";

/// Whether this process had started another before it first held its capabilities back.
static WAS_EXPOSED: OnceLock<bool> = OnceLock::new();

/// Only ambient capabilities survive the exec of an ordinary program, and those are effective and
/// pass to every program that it runs. So they are held back as soon as this code is loaded.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        if std::env::var_os(TEMPLATE_VARIABLE).is_some() && is_held() {
            // `Shell::start` tries again, and reports a failure.
            let _ = hold_back();
        }
    }
    on_load
};

/// Whether the calling thread may take up the power to change identity.
pub fn is_held() -> bool {
    capabilities(None).is_ok_and(|sets| sets.permitted.contains(SWITCHING))
}

/// Whether this is a template whose power no ceiling bounds.
pub fn can_become_root() -> bool {
    std::env::var_os(NO_CEILING_VARIABLE).is_some() && is_held()
}

/// Leaves the capabilities permitted, but neither effective nor open to any child. Returns false if
/// a child has been started before, with them.
pub fn hold_back() -> io::Result<bool> {
    let was_exposed = *WAS_EXPOSED.get_or_init(has_had_children);
    switching::confine_to_this_process()?;
    set_effective(CapabilitySet::empty())?;
    Ok(!was_exposed)
}

/// The kernel keeps its account of children across an exec, so this sees a wrapper script's too.
fn has_had_children() -> bool {
    // SAFETY: zeroes are a valid `rusage`, and the pointer is to a live one.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    usage.ru_minflt != 0 || crate::children::exist()
}

/// Makes the capabilities effective, as a multi-trans shell needs them.
pub fn take_up() -> io::Result<()> {
    set_effective(SWITCHING)
}

fn set_effective(effective: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets {
        effective,
        ..capabilities(None)?
    };
    Ok(set_capabilities(None, sets)?)
}

pub(super) fn drop_all() -> io::Result<()> {
    Ok(switching::keep_only(CapabilitySet::empty())?)
}

/// Runs `work` as the owner of root's files, if that is in our power. To start a process in a cgroup
/// takes the right to write to `cgroup.procs`, there and in the common ancestor.
pub(super) fn with_root_file_access<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    if !is_held() {
        return Ok(work());
    }
    take_up()?;
    // SAFETY: takes no pointer. A failure shows in `work`.
    unsafe { libc::setfsuid(0) };
    let result = work();
    // SAFETY: takes no pointer, and the effective uid is always allowed.
    unsafe { libc::setfsuid(geteuid().as_raw()) };
    // Any change of id sets this flag to what the sysctl fs.suid_dumpable says.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_effective(CapabilitySet::empty()).map(|()| result)
}

/// Makes a monitor `user` for good, with no capability, and closed to that user's other processes.
pub fn become_user(user: &User, login: &Login) -> io::Result<()> {
    take_up()?;
    // The permitted set must outlast uid 0. While it does, no process without it can trace this one.
    set_keep_capabilities(true)?;
    // The file of the login uid is root's, and root's keyrings count against no user's quota.
    set_thread_ids(0, user.gid)?;
    login.set_login_uid();
    keyring::leave_session(false);
    set_ids(user)?;
    set_keep_capabilities(false)?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop_all()?;
    if login.has_user_keyring {
        keyring::link_user();
    }
    Ok(())
}
