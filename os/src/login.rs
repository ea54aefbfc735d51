//! The settings that a PAM session gives a process, in a form that another process can take on.

use std::fs;

use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::limits::Limits;

const LOGIN_UID: &str = "/proc/self/loginuid";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Login {
    pub limits: Limits,
    /// `None` leaves a setting as it is.
    pub umask: Option<u32>,
    pub nice: Option<i32>,
    pub login_uid: Option<u32>,
    pub has_user_keyring: bool,
    pub no_new_privileges: bool,
}

impl Login {
    /// For a process that has no session.
    pub fn with_only(limits: Limits) -> Self {
        Self {
            limits,
            umask: None,
            nice: None,
            login_uid: None,
            has_user_keyring: false,
            no_new_privileges: false,
        }
    }

    /// Reads this process's settings. It must have one thread.
    pub fn capture() -> Self {
        let login_uid = fs::read_to_string(LOGIN_UID).ok();
        Self {
            limits: Limits::capture(),
            umask: Some(umask()),
            nice: rustix::process::getpriority_process(None).ok(),
            login_uid: login_uid.and_then(|uid| uid.parse().ok()),
            has_user_keyring: true,
            no_new_privileges: rustix::thread::no_new_privs().unwrap_or(false),
        }
    }

    /// Gives another process the settings that need our privilege, as far as the host allows them.
    pub fn grant_to(&self, process: i32) {
        if let Some(process) = rustix::process::Pid::from_raw(process) {
            self.limits.raise_for(process);
            let _ =
                (self.nice).map(|nice| rustix::process::setpriority_process(Some(process), nice));
        }
    }

    /// Takes on the settings that need no privilege. A hard limit is not raised.
    pub fn take_on(&self) -> rustix::io::Result<()> {
        self.limits.set_as_far_as_allowed()?;
        if let Some(umask) = self.umask {
            rustix::process::umask(Mode::from_raw_mode(umask));
        }
        match self.no_new_privileges {
            true => rustix::thread::set_no_new_privs(true),
            false => Ok(()),
        }
    }

    /// A container may forbid this, and the kernel does once the scheduler has a login uid itself.
    pub(crate) fn set_login_uid(&self) {
        if let Some(uid) = self.login_uid {
            let _ = fs::write(LOGIN_UID, uid.to_string());
        }
    }
}

/// The process must have one thread.
pub(crate) fn umask() -> u32 {
    let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(umask);
    umask.bits()
}
