//! A template's limits and umask, which its start-up may change for all of its shells.

use std::io;

use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::login::{self, Login};

#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    pub limits: Limits,
    pub umask: u32,
}

impl Settings {
    /// The process must have one thread.
    pub fn capture() -> Self {
        Self {
            limits: Limits::capture(),
            umask: login::umask(),
        }
    }

    /// Puts into `login` whatever differs here from the settings that the template started with.
    pub fn keep_changes(&self, at_start: &Self, login: &mut Login) {
        login.limits.keep_changes(&at_start.limits, &self.limits);
        if self.umask != at_start.umask {
            login.umask = Some(self.umask);
        }
    }

    /// Any process of the generic ID can change a template's limits, for all later shells. This undoes
    /// that, and fails if it can't.
    pub fn restore_limits(&self) -> io::Result<()> {
        self.require_hard_limits()?;
        Ok(self.limits.restore()?)
    }

    pub fn require_hard_limits(&self) -> io::Result<()> {
        match self.limits.is_any_lowered() {
            true => Err(io::Error::other(
                "another process has lowered the template's hard limits; give the TP a `generic_id` of its own",
            )),
            false => Ok(()),
        }
    }
}
