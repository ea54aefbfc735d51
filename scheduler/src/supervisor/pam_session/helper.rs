//! The process that holds one user's PAM session, and starts shells in it.
//!
//! Its stdin is a socket to the scheduler. It reports once whether the session is open, answers
//! each [`Plan`] with a pid, and closes the session when the socket closes.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use multitrans_os::login::Login;
use multitrans_os::socket::{self, Receiver};
use multitrans_process::pam_session::PamSession;
use multitrans_profiles::DEFAULT_UMASK;
use multitrans_protocol::message;
use multitrans_protocol::template::{MAX_PLAN, MAX_STARTED, Started, Variable};
use nix::unistd::Pid;
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};

use super::rules::Rules;
use crate::supervisor::plan::{Command, Descriptors, Plan, SessionSettings, Starter};

/// Why the session is not open. If it is, its settings, or else what it has changed that only a
/// child of the helper can have.
pub type Opened = Result<Result<SessionSettings, String>, String>;

/// The files in /proc/self that show where a process is confined, each with a name for that.
const CONFINEMENTS: [(&str, &str); 7] = [
    ("ns/mnt", "a mount namespace"),
    ("ns/net", "a network namespace"),
    ("ns/ipc", "an IPC namespace"),
    ("ns/uts", "a host name"),
    ("root", "a root directory"),
    ("attr/current", "a security context"),
    ("attr/exec", "a security context"),
];

fn confinement(file: &str) -> Option<(u64, u64, Vec<u8>)> {
    let path = format!("/proc/self/{file}");
    match file.starts_with("attr/") {
        true => fs::read(path).ok().map(|context| (0, 0, context)),
        false => fs::metadata(path)
            .ok()
            .map(|it| (it.dev(), it.ino(), Vec::new())),
    }
}

/// The helper's `main`. `open_files` is the soft limit that the scheduler was started with.
pub fn run(service: &str, user: &str, open_files: Option<u64>) -> anyhow::Result<()> {
    // Programs that modules run must not inherit the socket.
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let before = CONFINEMENTS.map(|(file, what)| (file, what, confinement(file)));
    let opened = open(service, user, open_files);
    let settings = |(_, variables): &(_, Vec<Variable>)| match before
        .iter()
        .find(|(file, _, was)| confinement(file) != *was)
    {
        Some((_, what, _)) => Err(what.to_string()),
        None => Ok(SessionSettings {
            login: Login::capture(),
            variables: variables.clone(),
        }),
    };
    let report: Opened = (opened.as_ref().map(settings)).map_err(|error| format!("{error:#}"));
    (&socket).write_all(&message::encode(&report))?;
    let (_session, variables) = opened?;
    multitrans_process::heap::trim();
    loop {
        let mut receiver = Receiver {
            socket: socket.as_fd(),
            descriptors: Vec::new(),
        };
        let Ok((plan, command, present)) = message::read(&mut receiver, MAX_PLAN) else {
            return Ok(());
        };
        let started: Started = start(&plan, &command, present, receiver.descriptors, &variables)
            .map(Pid::as_raw)
            .map_err(|error| error.raw_os_error().unwrap_or(nix::libc::EINVAL));
        (&socket).write_all(&message::encode(&started))?;
    }
}

fn open(
    service: &str,
    user: &str,
    open_files: Option<u64>,
) -> anyhow::Result<(PamSession, Vec<(OsString, OsString)>)> {
    rustix::thread::set_name(c"multitrans-pam")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // These hold wherever the rules say nothing.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(DEFAULT_UMASK));
    let limit = Rlimit {
        current: open_files,
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit)?;
    let rules = Rules::of(service)?;
    let directory = CString::new(rules.directory.path().as_os_str().as_bytes())?;
    let mut session =
        PamSession::load(&directory, &CString::new(service)?, &CString::new(user)?)
            .context("can't load PAM and its rules; repair them, or set `pam_service = false`")?;
    drop(rules);
    let variables = session.open()?;
    Ok((session, variables))
}

/// `present` says which of the optional descriptors have come.
fn start(
    plan: &Plan,
    command: &Command,
    present: [bool; 2],
    received: Vec<OwnedFd>,
    variables: &[(OsString, OsString)],
) -> io::Result<Pid> {
    let [output, link, lifeline, optional @ ..] = &received[..] else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let mut optional = optional.iter().map(AsFd::as_fd);
    let [program, cgroup] = present.map(|is_present| is_present.then(|| optional.next()).flatten());
    let descriptors = Descriptors {
        output: output.as_fd(),
        link: link.as_fd(),
        lifeline: lifeline.as_fd(),
        program,
        cgroup,
    };
    plan.spawn(command, &descriptors, Starter::PamHelper { variables })
}

/// Has the helper at the other end of `socket` start a shell, which becomes our own child.
pub fn ask_to_start(
    mut socket: &UnixStream,
    plan: &Plan,
    command: &Command,
    descriptors: &Descriptors<'_>,
) -> io::Result<Pid> {
    let optional = [descriptors.program, descriptors.cgroup];
    let frame = message::encode(&(
        plan,
        command,
        optional.map(|descriptor| descriptor.is_some()),
    ));
    // One write carries at most three descriptors.
    let required = [descriptors.output, descriptors.link, descriptors.lifeline];
    let optional = Vec::from_iter(optional.into_iter().flatten());
    let mut exchange = || -> io::Result<Started> {
        socket::send(socket, &frame[..1], &required)?;
        socket::send(socket, &frame[1..2], &optional)?;
        socket.write_all(&frame[2..])?;
        Ok(message::read(&mut socket, MAX_STARTED)?)
    };
    // After half an exchange the socket is of no further use.
    let started = exchange().inspect_err(|_| socket::hang_up(socket))?;
    started
        .map(Pid::from_raw)
        .map_err(io::Error::from_raw_os_error)
}
