//! The terminal that the program shares with us.

use rustix::process::{getpgrp, test_kill_process_group};
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

/// Whether stdin is a terminal that we can read without being stopped.
pub fn is_ours() -> bool {
    tcgetpgrp(stdin()) == Ok(getpgrp())
}

/// The terminal's modes, if it was ours.
pub struct Modes(Option<Termios>);

impl Modes {
    pub fn capture() -> Self {
        Self(tcgetattr(stdin()).ok().filter(|_| is_ours()))
    }

    /// A debugger that is killed leaves the terminal raw, or with a process group that has gone.
    /// SIGTTOU must be blocked.
    pub fn restore(&self) {
        let Some(modes) = &self.0 else { return };
        if tcgetpgrp(stdin()).is_ok_and(|group| test_kill_process_group(group).is_err()) {
            let _ = tcsetpgrp(stdin(), getpgrp());
        }
        if is_ours() {
            let _ = tcsetattr(stdin(), OptionalActions::Now, modes);
        }
    }
}
