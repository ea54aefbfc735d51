//! All that is decided about a shell's process, in a form that another process can carry out.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;

use multitrans_os::environment::entry;
use multitrans_os::identity::User;
use multitrans_os::limits::{Limits, at_most};
use multitrans_os::login::Login;
use multitrans_os::template::Settings;
use multitrans_os::template::privilege::{NO_CEILING_VARIABLE, TEMPLATE_VARIABLE};
use multitrans_os::working_directory::WorkingDirectory;
use multitrans_process::namespace::UserNamespace;
use multitrans_process::spawn::Launch;
use multitrans_profiles::{DEFAULT_UMASK, SEARCH_PATH};
use multitrans_protocol::template::{ForkPlan, Variable};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::launch_spec::LaunchSpec;
use crate::policy::TpKind;

/// A template has these variables, unless the profile sets them, and its shells do not.
const TEMPLATE_VARIABLES: [(&str, &str); 3] = [
    (TEMPLATE_VARIABLE, "1"),
    // Python would run code from the generic ID's home, which other processes of that ID can write to.
    ("PYTHONNOUSERSITE", "1"),
    // pandas loads pyarrow, whose allocator would start a thread.
    ("JE_ARROW_MALLOC_CONF", "background_thread:false"),
];

#[derive(Serialize, Deserialize)]
pub struct Command {
    pub executable: CString,
    pub arguments: Vec<CString>,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// These win over the variables of a PAM session.
    pub variables: Vec<(OsString, OsString)>,
    pub user: User,
    pub directory: WorkingDirectory,
    pub umask: Option<u32>,
    pub no_new_privileges: bool,
    pub oom_score: String,
    /// The profile's `limits.memory`, where no cgroup enforces it.
    pub data_limit: Option<u64>,
    /// The caps that no cgroup enforces. A PAM session may have lower limits.
    pub max_data: Option<u64>,
    pub max_tasks: Option<u64>,
}

/// What a session gives a shell that is forked from a template, and not from the helper.
#[derive(Clone, Serialize, Deserialize)]
pub struct SessionSettings {
    pub login: Login,
    pub variables: Vec<Variable>,
}

pub struct Descriptors<'a> {
    pub output: BorrowedFd<'a>,
    pub link: BorrowedFd<'a>,
    pub lifeline: BorrowedFd<'a>,
    /// The program's file, if it is one of ours.
    pub program: Option<BorrowedFd<'a>>,
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// The process that carries out a plan.
pub enum Starter<'a> {
    Scheduler {
        ceiling: Option<&'a UserNamespace>,
        is_template: bool,
        /// The limit that the scheduler was started with.
        open_files: Rlimit,
    },
    /// The shell inherits what the session's rules have done to the helper.
    PamHelper {
        variables: &'a [(OsString, OsString)],
    },
}

fn exactly(value: u64) -> Rlimit {
    Rlimit {
        current: Some(value),
        maximum: Some(value),
    }
}

fn variable((name, value): (&str, &str)) -> Variable {
    (name.into(), value.into())
}

fn template_variables(can_become_root: bool) -> Vec<Variable> {
    let no_ceiling = can_become_root.then_some((NO_CEILING_VARIABLE, "1"));
    Vec::from_iter(
        TEMPLATE_VARIABLES
            .into_iter()
            .chain(no_ceiling)
            .map(variable),
    )
}

impl Plan {
    pub fn spawn(
        &self,
        command: &Command,
        descriptors: &Descriptors<'_>,
        starter: Starter<'_>,
    ) -> io::Result<Pid> {
        let data_limit = self.data_limit.map(exactly);
        let mut limits = Vec::from_iter(data_limit.map(|limit| (Resource::Data, limit)));
        let (ceiling, is_template, umask, of_session) = match starter {
            Starter::Scheduler {
                ceiling,
                is_template,
                open_files,
            } => {
                limits.push((Resource::Nofile, open_files));
                (
                    ceiling,
                    is_template,
                    self.umask.or(Some(DEFAULT_UMASK)),
                    None,
                )
            }
            Starter::PamHelper { variables } => (None, false, self.umask, Some(variables)),
        };
        if ceiling.is_some() {
            // A core dump would hold all callers' data. A limit of 1, unlike 0, also keeps it from
            // a piped handler.
            limits.push((Resource::Core, exactly(1)));
        }
        let is_root = rustix::process::geteuid().is_root();
        let environment = match is_template {
            true => self.environment(&template_variables(is_root && ceiling.is_none())),
            false => self.environment(of_session.unwrap_or_default()),
        };
        let launch = Launch {
            executable: &command.executable,
            opened: descriptors.program,
            oom_score: &self.oom_score,
            arguments: &command.arguments,
            environment: &environment,
            directory: &self.directory,
            umask,
            user: is_root.then_some(&self.user),
            ceiling,
            switches: ceiling.is_some() || (is_template && is_root),
            no_new_privileges: self.no_new_privileges,
            limits: &limits,
            bounds: &Vec::from_iter(self.bounds()),
            from_pam_helper: of_session.is_some(),
            cgroup: descriptors.cgroup,
            output: descriptors.output,
            link: descriptors.link,
            lifeline: descriptors.lifeline,
        };
        launch.spawn()
    }

    fn bounds(&self) -> impl Iterator<Item = (Resource, u64)> {
        let bounds = [
            self.max_data.map(|bytes| (Resource::Data, bytes)),
            self.max_tasks.map(|tasks| (Resource::Nproc, tasks)),
        ];
        bounds.into_iter().flatten()
    }

    /// What a fork of the TP's template must change, to be the process that [`Self::spawn`] would make.
    pub fn for_fork(
        mut self,
        spec: &LaunchSpec,
        session: Option<SessionSettings>,
        open_files: Rlimit,
    ) -> ForkPlan {
        let mut limits = Limits::capture();
        limits.change(Resource::Nofile, |_| open_files);
        let SessionSettings {
            mut login,
            variables: mut defaults,
        } = session.unwrap_or_else(|| SessionSettings {
            login: Login::with_only(limits.clone()),
            variables: Vec::new(),
        });
        login.umask = self.umask.or(login.umask);
        if let Some(bytes) = self.data_limit {
            for limits in [&mut limits, &mut login.limits] {
                limits.change(Resource::Data, |_| exactly(bytes));
            }
        }
        for (resource, bound) in self.bounds() {
            (login.limits).change(resource, |limit| at_most(limit, Some(bound)));
        }
        let path = variable(("PATH", SEARCH_PATH));
        let mut of_template = template_variables(true);
        of_template.push(path.clone());
        defaults.push(path);
        // The template has the profile's variables already, and start-up may have changed them.
        for list in [&mut of_template, &mut defaults, &mut self.variables] {
            let of_profile = &spec.profile.environment;
            list.retain(|(name, _)| {
                name.to_str()
                    .is_none_or(|name| !of_profile.contains_key(name))
            });
        }
        let is_own = spec.tp.kind != TpKind::Shared;
        ForkPlan {
            user: (is_own && rustix::process::geteuid().is_root()).then_some((self.user, login)),
            template_settings: Settings {
                limits,
                umask: self.umask.unwrap_or(DEFAULT_UMASK),
            },
            directory: is_own.then_some(self.directory),
            template_variables: of_template,
            default_variables: defaults,
            variables: self.variables,
        }
    }

    /// The plan's own variables win over `defaults`.
    fn environment(&self, defaults: &[Variable]) -> Vec<CString> {
        let mut variables = BTreeMap::from([(OsStr::new("PATH"), OsStr::new(SEARCH_PATH))]);
        let given = defaults.iter().chain(&self.variables);
        variables.extend(given.map(|(name, value)| (&**name, &**value)));
        variables
            .into_iter()
            .map(|(name, value)| entry(name, value))
            .collect()
    }
}
