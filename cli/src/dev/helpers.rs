//! The scheduler and the gateway that `multitrans dev` starts for itself.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use multitrans_process::programs::{self, GATEWAY, SCHEDULER};
use multitrans_protocol::control::{SOCKET_VARIABLE, SYSTEM_SOCKET, private_socket};
use multitrans_protocol::diversion::Registered;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

const START_POLL: Duration = Duration::from_millis(2);

/// Dropping this ends them, and removes their files.
pub struct Helpers {
    children: Vec<Child>,
    directory: TempDir,
}

impl Helpers {
    pub fn new() -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("multitrans-dev-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("can't make a temporary directory; check TMPDIR")?;
        Ok(Self {
            children: Vec::new(),
            directory,
        })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.children.iter().map(Pid::from_child).collect()
    }

    /// Returns the scheduler's socket. That is where the user's calls go anyway, unless it would
    /// take them from another scheduler.
    pub fn start_scheduler(&mut self, named: Option<PathBuf>) -> Result<PathBuf> {
        let variable = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
        let usual = match (&named, variable) {
            (Some(named), _) => Some(std::path::absolute(named)?),
            (None, Some(path)) => Some(std::path::absolute(path)?).filter(|path| is_free(path)),
            (None, None) => Some(private_socket(geteuid().as_raw()))
                .filter(|path| !Path::new(SYSTEM_SOCKET).exists() && is_free(path)),
        };
        if let Some(socket) = usual {
            if self.listen_on(&socket)? {
                return Ok(socket);
            }
            ensure!(
                named.is_none(),
                "name another socket or, to use a scheduler that is running, give --divert TP"
            );
        }
        let socket = self.directory().join("socket");
        ensure!(self.listen_on(&socket)?, "the scheduler did not start");
        Ok(socket)
    }

    /// Returns false if the scheduler has ended, and said why.
    fn listen_on(&mut self, socket: &Path) -> Result<bool> {
        let mut command = helper(SCHEDULER)?;
        let state = self.directory().join("state");
        let mut scheduler = command.arg("dev").arg(socket).arg(state).spawn()?;
        while scheduler.try_wait()?.is_none() {
            // Another `multitrans dev` may have been quicker.
            if listener_of(socket) == Some(Pid::from_child(&scheduler)) {
                self.children.push(scheduler);
                return Ok(true);
            }
            std::thread::sleep(START_POLL);
        }
        Ok(false)
    }

    /// Returns the gateway's URL, without a closing slash.
    pub fn start_gateway(&mut self, socket: &Path, port: u16, tp: &Registered) -> Result<String> {
        let mut command = helper(GATEWAY)?;
        command.arg("--socket").arg(socket).arg("dev").arg("--");
        command.args([&port.to_string(), &tp.user, &tp.tp]);
        let mut gateway = command.stdout(Stdio::piped()).spawn()?;
        let output = gateway.stdout.take().expect("it is piped");
        self.children.push(gateway);
        match BufReader::new(output).lines().next() {
            Some(address) => Ok(format!("http://{}", address?)),
            None => bail!("HTTP is not served; choose another port, or any free one with --http 0"),
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        for child in self.children.iter_mut().rev() {
            if matches!(child.try_wait(), Ok(None)) {
                let _ = kill_process(Pid::from_child(child), Signal::TERM);
                let _ = child.wait();
            }
        }
    }
}

/// A helper has a process group of its own, so that Ctrl-C reaches only the TP and its debugger.
fn helper(name: &str) -> Result<Command> {
    let mut command = Command::new(programs::find(name)?);
    command.process_group(0).stdin(Stdio::null());
    command.env_remove("NOTIFY_SOCKET");
    if std::env::var_os("MULTITRANS_LOG").is_none() {
        command.env("MULTITRANS_LOG", "warn");
    }
    Ok(command)
}

fn listener_of(socket: &Path) -> Option<Pid> {
    let connection = UnixStream::connect(socket).ok()?;
    Some(rustix::net::sockopt::socket_peercred(connection).ok()?.pid)
}

/// Whether this user may listen there, and no scheduler does.
fn is_free(socket: &Path) -> bool {
    let directory = socket.parent().and_then(|parent| parent.metadata().ok());
    socket != Path::new(SYSTEM_SOCKET)
        && directory.is_none_or(|it| it.uid() == geteuid().as_raw() || it.mode() & 0o1002 == 0o1002)
        && UnixStream::connect(socket).is_err()
}
