//! How the scheduler has a template fork a shell.
//!
//! 1. It sends the template an order: one byte, with a new stream socket and perhaps a cgroup.
//! 2. The template clones a monitor, and answers on the new socket with [`Started`].
//! 3. The scheduler sends the monitor a [`ForkPlan`] there. Three descriptors come with it: the
//!    shell's output, its link and its lifeline.
//! 4. The monitor forks the shell, and answers with [`Started`] too.
//!
//! So nothing about any user passes through the template's memory.

use std::ffi::OsString;

use multitrans_os::identity::User;
use multitrans_os::login::Login;
use multitrans_os::template::Settings;
use multitrans_os::working_directory::WorkingDirectory;
use serde::{Deserialize, Serialize};

/// This is more than the kernel allows a program's arguments and environment.
pub const MAX_PLAN: usize = 16 << 20;

/// The new process's pid, or the number of the error.
pub type Started = Result<i32, i32>;
pub const MAX_STARTED: usize = 64;

pub type Variable = (OsString, OsString);

/// What makes a shell differ from its template.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForkPlan {
    /// Whom the shell becomes for good. With `None` it keeps the template's identity and power.
    pub user: Option<(User, Login)>,
    /// What the template started with. Where start-up has changed one, that wins over the login's.
    pub template_settings: Settings,
    pub directory: Option<WorkingDirectory>,
    /// The variables that are removed, unless start-up has changed them.
    pub template_variables: Vec<Variable>,
    /// These are then set, each unless the name has a value.
    pub default_variables: Vec<Variable>,
    /// These are set in any case.
    pub variables: Vec<Variable>,
}
