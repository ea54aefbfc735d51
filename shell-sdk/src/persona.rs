//! Makes the process one user or another: ids, environment, working directory and umask.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use multitrans_os::environment::{self, Environment, UserVariables};
use multitrans_os::working_directory::WorkingDirectory;
use multitrans_os::{clock, identity};
use multitrans_protocol::link::Briefing;
use rustix::fs::{Mode, OFlags};

use crate::User;

/// After this the working directory is entered anew, which checks the user's right to it.
const ENTRY_LASTS: Duration = Duration::from_millis(1);

/// One user, with all that a switch to them needs worked out beforehand.
#[derive(Debug)]
pub struct Persona {
    pub user: User,
    variables: UserVariables,
    directory: WorkingDirectory,
}

/// The process's identity, and the way back to the shell's own.
#[derive(Debug)]
pub struct Wardrobe {
    environment: Environment,
    working_directory: Option<PathBuf>,
    umask: Mode,
    own: Arc<Persona>,
    own_directory: OwnedFd,
    own_umask: Mode,
    switches: bool,
    worn: Arc<Persona>,
    /// Whether the surroundings are still the shell's own.
    at_home: bool,
    /// When the working directory was entered, if that was with the ids that are worn.
    entered_at: Option<Duration>,
}

impl Wardrobe {
    /// Takes the environment, working directory and umask as they are now for the shell's own.
    pub fn new(briefing: &Briefing) -> io::Result<Self> {
        let mut environment = Environment::capture();
        let user = briefing.own_user.clone();
        let own = Arc::new(Persona {
            variables: environment.prepare(&user),
            user,
            directory: WorkingDirectory::default(),
        });
        let umask = Mode::from_raw_mode(briefing.umask);
        let own_umask = rustix::process::umask(umask);
        rustix::process::umask(own_umask);
        Ok(Self {
            environment,
            working_directory: briefing.working_directory.clone(),
            umask,
            own_directory: rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            own_umask,
            switches: briefing.switches,
            worn: own.clone(),
            own,
            at_home: true,
            entered_at: None,
        })
    }

    pub fn own(&self) -> &Arc<Persona> {
        &self.own
    }

    pub fn worn(&self) -> &Arc<Persona> {
        &self.worn
    }

    pub fn prepare(&mut self, user: User) -> Arc<Persona> {
        Arc::new(Persona {
            variables: self.environment.prepare(&user),
            directory: WorkingDirectory::new(self.working_directory.as_deref(), &user),
            user,
        })
    }

    /// Changes the ids. If that fails the process is nobody in particular, so it ends.
    pub fn wear(&mut self, persona: &Arc<Persona>) {
        if Arc::ptr_eq(&self.worn, persona) {
            return;
        }
        let (from, to) = (&self.worn.user, &persona.user);
        self.entered_at.take_if(|_| !from.has_ids_of(to));
        let switched = match self.switches {
            true => identity::switch(from, to),
            false if from.uid == to.uid => Ok(()),
            false => Err(io::ErrorKind::PermissionDenied.into()),
        };
        if let Err(error) = switched {
            eprintln!(
                "cannot switch from uid {} to uid {}: {error}",
                from.uid, to.uid
            );
            std::process::abort();
        }
        self.worn = persona.clone();
    }

    /// Changes the ids and the variables that name the user, and nothing else.
    pub fn change_into(&mut self, persona: &Arc<Persona>) {
        environment::exchange(&self.worn.variables, &persona.variables);
        self.wear(persona);
    }

    /// Gives the user who is worn fresh surroundings. The directory is entered with their rights.
    pub fn settle_in(&mut self) -> io::Result<()> {
        if Arc::ptr_eq(&self.worn, &self.own) {
            return self.restore_own();
        }
        self.at_home = false;
        self.environment.reset(&self.worn.variables);
        rustix::process::umask(self.umask);
        let (directory, now) = (&self.worn.directory, clock::now());
        let is_recent = self.entered_at.is_some_and(|at| now < at + ENTRY_LASTS);
        if !(is_recent && directory.is_current()) {
            self.entered_at = None;
            directory.enter()?;
            self.entered_at = Some(now);
        }
        Ok(())
    }

    /// Marks the surroundings as a conversation's, which may change them.
    pub fn expect_changes(&mut self) {
        self.at_home = false;
    }

    /// Returns to the shell's own identity and surroundings.
    pub fn go_home(&mut self) -> io::Result<()> {
        self.wear(&self.own.clone());
        self.restore_own()
    }

    fn restore_own(&mut self) -> io::Result<()> {
        if !self.at_home {
            self.environment.reset(&self.own.variables);
            rustix::process::umask(self.own_umask);
            rustix::process::fchdir(&self.own_directory)
                .or_else(|_| rustix::process::chdir("/"))?;
            (self.at_home, self.entered_at) = (true, None);
        }
        Ok(())
    }
}
