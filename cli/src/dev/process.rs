//! Starts the program, and ends it with all that it has started.
//!
//! It stays in our process group, so that it shares the terminal as if it had been typed there.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use multitrans_os::children;
use multitrans_os::environment::entry;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::{SigSet, Signal::SIGPIPE};
use rustix::process::{Pid, Signal, kill_process};

/// How long a process has to end after SIGTERM, and how long it is waited for in all.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const KILL_WAIT: Duration = Duration::from_secs(5);
const EXIT_POLL: Duration = Duration::from_millis(2);

pub struct Command {
    executable: CString,
    arguments: Vec<CString>,
    environment: Vec<CString>,
}

impl Command {
    /// The program gets our environment, and `variables`.
    pub fn new(
        executable: &Path,
        words: &[OsString],
        variables: &[(&str, OsString)],
    ) -> Result<Self> {
        let is_kept = |name: &OsStr| variables.iter().all(|(ours, _)| name != *ours);
        let kept = std::env::vars_os().filter(|(name, _)| is_kept(name));
        let added = variables
            .iter()
            .map(|(name, value)| entry(name.as_ref(), value));
        Ok(Self {
            executable: CString::new(executable.as_os_str().as_bytes())?,
            arguments: (words.iter().map(|word| CString::new(word.as_bytes())))
                .collect::<Result<_, _>>()?,
            environment: (kept.map(|(name, value)| entry(&name, &value)).chain(added)).collect(),
        })
    }

    /// `std::process::Command` would pass on our blocked signals.
    pub fn spawn(&self) -> nix::Result<Pid> {
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        attributes.set_sigdefault(&SIGPIPE.into())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        let pid = posix_spawn(
            &*self.executable,
            &PosixSpawnFileActions::init()?,
            &attributes,
            &self.arguments,
            &self.environment,
        )?;
        Ok(Pid::from_raw(pid.as_raw()).expect("a child has a pid"))
    }
}

/// Ends and reaps every child but `spared`. We adopt orphans, so that reaches all descendants.
pub fn end_children(spared: &[Pid]) {
    let (began, mut told) = (Instant::now(), Vec::new());
    while began.elapsed() < KILL_WAIT {
        let mut left = children::list().unwrap_or_default();
        left.retain(|child| !spared.contains(child));
        if left.is_empty() {
            return;
        }
        for child in left.into_iter().filter(|&child| !children::reap(child)) {
            if began.elapsed() > GRACE_PERIOD {
                children::kill(child);
            } else if !told.contains(&child) {
                told.push(child);
                let _ = kill_process(child, Signal::TERM);
                let _ = kill_process(child, Signal::CONT);
            }
        }
        std::thread::sleep(EXIT_POLL);
    }
}
