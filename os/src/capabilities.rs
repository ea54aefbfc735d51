//! Keeps a shell's or a template's power to switch identity from reaching its children.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use nix::errno::Errno;
use rustix::process::{DumpableBehavior, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::identity::set_thread_ids;

/// All that a template holds, or a multi-trans shell inside its own user namespace.
pub const SWITCHING: CapabilitySet = CapabilitySet::SETUID.union(CapabilitySet::SETGID);

/// How long a thread may take to run a signal handler.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The next forked child is a shell, and keeps the capabilities.
static PASSES_TO_CHILD: AtomicBool = AtomicBool::new(false);

/// Leaves the calling thread only these capabilities, and makes them ambient, since no others
/// survive the exec of an ordinary program. It is async-signal-safe.
pub fn keep_only(kept: CapabilitySet) -> rustix::io::Result<()> {
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: kept,
    };
    set_capabilities(None, sets)?;
    kept.iter()
        .try_for_each(|one| rustix::thread::configure_capability_in_ambient_set(one, true))
}

pub(crate) fn pass_to_next_child() {
    PASSES_TO_CHILD.store(true, Ordering::Relaxed);
}

/// Closes this process's memory to its callers, and takes every capability from the programs it
/// starts and from the children it forks.
pub fn confine_to_this_process() -> io::Result<()> {
    clear_inheritable()?;
    clear_in_other_threads()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| crate::fork::in_every_child(drop_privileges_in_child));
    Ok(())
}

/// Empties the inheritable set, which empties the ambient set too.
fn clear_inheritable() -> rustix::io::Result<()> {
    let inheritable = CapabilitySet::empty();
    set_capabilities(
        None,
        CapabilitySets {
            inheritable,
            ..capabilities(None)?
        },
    )
}

/// Capabilities belong to a thread, so each thread that already runs is signalled to clear its own.
fn clear_in_other_threads() -> io::Result<()> {
    extern "C" fn on_signal(_: libc::c_int) {
        let _ = clear_inheritable();
    }

    let mut threads = threads_with_inheritable()?;
    if threads.is_empty() {
        return Ok(());
    }
    let signal = libc::SIGRTMAX() - 1;
    // SAFETY: zeroes are a valid `sigaction`, and the handler makes two plain system calls. It
    // stays installed, since a signal sent below may still be pending when we return.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_RESTART;
        Errno::result(libc::sigaction(signal, &action, ptr::null_mut()))?;
    }
    let deadline = Instant::now() + SIGNAL_TIMEOUT;
    while !threads.is_empty() {
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "a thread that blocks all signals would pass the shell's capabilities on to child \
                 programs; start the shell before that thread",
            ));
        }
        for thread in threads {
            // SAFETY: takes no pointer, and reaches only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, signal) };
        }
        thread::sleep(Duration::from_millis(1));
        threads = threads_with_inheritable()?;
    }
    Ok(())
}

fn threads_with_inheritable() -> io::Result<Vec<libc::pid_t>> {
    let mut threads = crate::threads::list()?;
    // A thread that has just ended gives an error, and passes nothing on.
    threads.retain(|&id| capabilities(Some(id)).is_ok_and(|sets| !sets.inheritable.is_empty()));
    Ok(Vec::from_iter(
        threads.into_iter().map(|id| id.as_raw_pid()),
    ))
}

/// Runs in a forked child. One that never execs would otherwise keep the saved ids and the
/// capabilities.
extern "C" fn drop_privileges_in_child() {
    if PASSES_TO_CHILD.swap(false, Ordering::Relaxed) {
        return;
    }
    if set_thread_ids(geteuid().as_raw(), getegid().as_raw()).is_err()
        || keep_only(CapabilitySet::empty()).is_err()
    {
        std::process::abort();
    }
}
